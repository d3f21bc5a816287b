//! The builder's operations that move elements without computing on them, with their shape rules.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::formula::{Formula, cast};
use super::limits::table_length;
use super::{Builder, Function, Op, Primitive, Type, Value, View};
use crate::runtime::tensor::{DType, Tensor, broadcast_shapes, element_count};

impl Builder {
    fn view(&mut self, view: View, x: Value, shape: &[usize]) -> Result<Value> {
        Ok(self.push(Op::View(view), &[x], &[Type::new(self.dtype(x), shape)])?[0])
    }

    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        let from = self.type_of(x);
        if from.shape == shape {
            return Ok(x);
        }
        let (have, want) = (from.count(), element_count(shape)?);
        ensure!(have == want, "cannot reshape {:?} to {shape:?}: {have} ≠ {want}", from.shape);
        self.view(View::Reshape, x, shape)
    }

    pub fn broadcast(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        let from = self.shape(x);
        if from == shape {
            return Ok(x);
        }
        ensure!(broadcast_shapes(&from, shape)? == shape, "cannot broadcast {from:?} to {shape:?}");
        self.view(View::Broadcast, x, shape)
    }

    pub fn permute(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let from = self.shape(x);
        let complete = axes.len() == from.len() && (0..from.len()).all(|axis| axes.contains(&axis));
        ensure!(complete, "{axes:?} is not an order of the axes of {from:?}");
        if axes.is_sorted() {
            return Ok(x);
        }
        let shape: Vec<usize> = axes.iter().map(|&axis| from[axis]).collect();
        self.view(View::Permute(axes.to_vec()), x, &shape)
    }

    pub fn swap_axes(&mut self, x: Value, first: usize, second: usize) -> Result<Value> {
        let mut axes: Vec<usize> = (0..self.rank(x)).collect();
        ensure!(first.max(second) < axes.len(), "{:?} has too few axes", self.shape(x));
        axes.swap(first, second);
        self.permute(x, &axes)
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self, x: Value) -> Result<Value> {
        let rank = self.rank(x);
        ensure!(rank >= 2, "cannot transpose {:?}: it has fewer than two axes", self.shape(x));
        self.swap_axes(x, rank - 2, rank - 1)
    }

    pub fn slice(&mut self, x: Value, axis: usize, start: usize, size: usize) -> Result<Value> {
        self.slice_by(x, axis, start, size, 1)
    }

    /// `size` elements that lie `step` apart.
    pub fn slice_by(
        &mut self,
        x: Value,
        axis: usize,
        start: usize,
        size: usize,
        step: usize,
    ) -> Result<Value> {
        let mut shape = self.shape(x);
        let (start, step) = (if size > 0 { start } else { 0 }, if size > 1 { step } else { 1 });
        let end = start
            .saturating_add(size.saturating_sub(1).saturating_mul(step))
            .saturating_add(size.min(1));
        ensure!(
            shape.get(axis).is_some_and(|&all| end <= all),
            "{start}..{end} is outside axis {axis} of {shape:?}"
        );
        if std::mem::replace(&mut shape[axis], size) == size {
            return Ok(x);
        }
        self.view(View::Slice { axis, start, step }, x, &shape)
    }

    /// Into `N` equal parts.
    pub fn split<const N: usize>(&mut self, x: Value, axis: usize) -> Result<[Value; N]> {
        let (shape, mut parts) = (self.shape(x), [x; N]);
        let size = shape.get(axis).filter(|size| size.is_multiple_of(N));
        let size = size.with_context(|| format!("cannot cut axis {axis} of {shape:?} in {N}"))? / N;
        for (index, part) in parts.iter_mut().enumerate() {
            *part = self.slice(x, axis, index * size, size)?;
        }
        Ok(parts)
    }

    /// One place of `axis`, without the axis.
    pub fn pick(&mut self, x: Value, axis: usize, place: usize) -> Result<Value> {
        let one = self.slice(x, axis, place, 1)?;
        self.regroup(one, axis..axis + 1, &[])
    }

    /// Replaces `axes` by axes of `sizes`.
    pub fn regroup(&mut self, x: Value, axes: Range<usize>, sizes: &[usize]) -> Result<Value> {
        let from = self.shape(x);
        ensure!(axes.end <= from.len(), "{from:?} has too few axes");
        self.reshape(x, &[&from[..axes.start], sizes, &from[axes.end..]].concat())
    }

    /// Makes one axis of `axes`, or a new one if they are none.
    pub fn merge(&mut self, x: Value, axes: Range<usize>) -> Result<Value> {
        let size = self.shape(x).get(axes.clone()).unwrap_or_default().iter().product();
        self.regroup(x, axes, &[size])
    }

    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut axes: Vec<usize> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        axes.insert(to.min(axes.len()), from);
        self.permute(x, &axes)
    }

    pub fn reinterpret(&mut self, x: Value, dtype: DType) -> Result<Value> {
        let from = self.dtype(x);
        ensure!(from.size_bytes() == dtype.size_bytes(), "{from} and {dtype} differ in size");
        Ok(self.push(Op::View(View::Reinterpret), &[x], &[Type { dtype, shape: self.shape(x) }])?
            [0])
    }

    pub fn detach(&mut self, x: Value) -> Result<Value> {
        self.view(View::Detach, x, &self.shape(x))
    }

    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let first = self.shape(*parts.first().context("there is nothing to join")?);
        let mut shape = first.clone();
        *shape.get_mut(axis).with_context(|| format!("{first:?} has no axis {axis}"))? = 0;
        for &part in parts {
            let sizes = self.shape(part);
            let fits = sizes.len() == first.len()
                && (0..first.len()).all(|other| other == axis || sizes[other] == first[other]);
            ensure!(fits, "cannot join {first:?} and {sizes:?} along axis {axis}");
            shape[axis] += sizes[axis];
        }
        let dtype = self.shared_dtype(parts)?;
        let filled: Vec<Value> =
            parts.iter().copied().filter(|&it| self.shape(it)[axis] > 0).collect();
        match filled[..] {
            [] => Ok(parts[0]),
            [only] => Ok(only),
            _ => self.compute(Primitive::Concat { axis }, &filled, Type { dtype, shape }),
        }
    }

    /// Joins `parts` along a new axis.
    pub fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts =
            parts.iter().map(|&part| self.merge(part, axis..axis)).collect::<Result<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    /// Puts this many of the scalar `fill` before and after `x` along `axis`.
    pub fn pad(
        &mut self,
        x: Value,
        axis: usize,
        [before, after]: [usize; 2],
        fill: impl Into<Formula>,
    ) -> Result<Value> {
        let (fill, mut shape) = (self.eval(cast(fill, self.dtype(x)))?, self.shape(x));
        let mut margin = |size| {
            *shape.get_mut(axis).context("there is no such axis")? = size;
            self.broadcast(fill, &shape)
        };
        let parts = [margin(before)?, x, margin(after)?];
        self.concat(&parts, axis)
    }

    /// Replaces `axis` of `table` by the axes of `indices`.
    pub fn gather(&mut self, table: Value, axis: usize, indices: Value) -> Result<Value> {
        let (Type { dtype, mut shape }, flat) = (self.type_of(table), self.index_vector(indices)?);
        *shape.get_mut(axis).context("cannot pick from a scalar")? = self.shape(flat)[0];
        let picked =
            self.compute(Primitive::Gather { axis }, &[table, flat], Type { dtype, shape })?;
        self.regroup(picked, axis..axis + 1, &self.shape(indices))
    }

    /// The `places` of `axis`.
    pub fn take(
        &mut self,
        x: Value,
        axis: usize,
        places: impl ExactSizeIterator<Item = usize>,
    ) -> Result<Value> {
        let count = table_length(&[places.len()])?;
        let indices = self.constant(Tensor::new(&[count], places.map(|it| it as i64).collect()));
        self.gather(x, axis, indices)
    }

    pub fn flip(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.take(x, axis, (0..self.shape(x)[axis]).rev())
    }

    /// `rows` has the axes of `indices`, then those of `table` but the first.
    pub fn scatter(
        &mut self,
        table: Value,
        indices: Value,
        rows: Value,
        combine: Option<Function>,
    ) -> Result<Value> {
        let (of, rank) = (self.type_of(table), self.rank(indices));
        let expected =
            [&self.shape(indices)[..], of.shape.get(1..).context("a scalar has no rows")?].concat();
        ensure!(
            self.shape(rows) == expected,
            "the updates must be {expected:?}, not {:?}",
            self.shape(rows)
        );
        if expected.contains(&0) {
            return Ok(table);
        }
        self.shared_dtype(&[table, rows])?;
        let inputs = [table, self.index_vector(indices)?, self.merge(rows, 0..rank)?];
        self.compute(Primitive::Scatter(combine), &inputs, of)
    }

    fn index_vector(&mut self, indices: Value) -> Result<Value> {
        let dtype = self.dtype(indices);
        ensure!(!dtype.is_float(), "indices must be integers, not {dtype}");
        let indices = self.cast(indices, DType::I64)?;
        self.merge(indices, 0..self.rank(indices))
    }

    pub(super) fn shared_dtype(&self, values: &[Value]) -> Result<DType> {
        let first = self.dtype(values[0]);
        for &value in values {
            let other = self.dtype(value);
            ensure!(other == first, "operands must share a type, but are {first} and {other}");
        }
        Ok(first)
    }
}
