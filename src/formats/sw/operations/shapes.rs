//! Operations that rearrange, join, count or pick elements.

use anyhow::{Context, Result, ensure};

use super::{Site, Table, check_limits, resolve_axis, shared_dtype};
use crate::formats::sw::builder::Builder;
use crate::formats::sw::limits::MAX_RANGE;
use crate::formats::sw::size::{Size, show};
use crate::formats::sw::value::{Operand, Value};
use crate::runtime::graph::Attribute;
use crate::runtime::tensor::DType;

pub const TABLE: Table = &[
    (&["transpose"], transpose),
    (&["permute"], permute),
    (&["flatten"], flatten),
    (&["reshape"], reshape),
    (&["concat", "cat"], concat),
    (&["slice"], slice),
    (&["broadcast"], broadcast),
    (&["range"], range),
    (&["embedding", "Embedding"], embedding),
];

impl Builder {
    /// Fails now if the shapes cannot be equal, or in a run where they turn out not to be.
    pub fn require_shape(&mut self, found: &[Size], wanted: &[Size], message: &str) -> Result<()> {
        ensure!(found.len() == wanted.len(), "{message}");
        for (found, wanted) in found.iter().zip(wanted).filter(|(found, wanted)| found != wanted) {
            ensure!(!found.differs_from(wanted), "{message}");
            let (found, wanted) = (self.size(found), self.size(wanted));
            let agree = self.elementwise("==", &found, &wanted)?;
            self.assert(&agree, message.into());
        }
        Ok(())
    }

    pub(super) fn permute(&mut self, x: &Operand, axes: &[usize]) -> Operand {
        let shape: Vec<Size> = axes.iter().map(|&axis| x.shape[axis].clone()).collect();
        let perm = Attribute::Ints(axes.iter().map(|&axis| axis as i64).collect());
        self.node("Transpose", &[x], &[("perm", perm)], x.dtype, &shape)
    }

    pub(super) fn reshape(&mut self, x: &Operand, shape: &[Size]) -> Operand {
        if x.shape == shape {
            return x.clone();
        }
        // To ONNX, a size of 0 means the size that the axis had.
        let codes = shape.iter().enumerate().map(|(axis, size)| {
            let kept = (x.shape.get(axis) == Some(size)).then_some(0);
            size.fixed().map(|fixed| fixed as i64).or(kept)
        });
        let sizes = match codes.collect::<Option<Vec<i64>>>() {
            Some(codes) => self.ints(&codes),
            None => self.sizes(shape),
        };
        self.node("Reshape", &[x, &sizes], &[], x.dtype, shape)
    }

    /// The i64 vector that holds `shape`.
    fn sizes(&mut self, shape: &[Size]) -> Operand {
        let scalars: Vec<Operand> = shape.iter().map(|size| self.size(size)).collect();
        let parts: Vec<Operand> = scalars.iter().map(|it| self.append_axis(it)).collect();
        self.concat(&parts, 0, &[shape.len().into()])
    }

    pub(super) fn expand(&mut self, x: &Operand, shape: &[Size]) -> Operand {
        let sizes = self.sizes(shape);
        self.node("Expand", &[x, &sizes], &[], x.dtype, shape)
    }

    fn concat(&mut self, parts: &[Operand], axis: usize, shape: &[Size]) -> Operand {
        let parts: Vec<&Operand> = parts.iter().collect();
        self.node("Concat", &parts, &[("axis", Attribute::Int(axis as i64))], parts[0].dtype, shape)
    }

    pub(super) fn append_axis(&mut self, x: &Operand) -> Operand {
        let (last, shape) = (self.ints(&[-1]), [&x.shape[..], &[1.into()]].concat());
        self.node("Unsqueeze", &[x, &last], &[], x.dtype, &shape)
    }

    fn range(&mut self, bounds: [&Value; 3], count: Size) -> Result<Operand> {
        ensure!(count.factor <= MAX_RANGE, "a range may hold at most {MAX_RANGE} numbers");
        let [start, end, step] = bounds.map(|bound| self.operand(bound, DType::I64));
        Ok(self.node("Range", &[&start?, &end?, &step?], &[], DType::I64, &[count]))
    }

    /// From 0 up to, but without, `count`.
    pub(super) fn indices(&mut self, count: &Size) -> Result<Operand> {
        self.range([&Value::Int(0), &count.clone().into(), &Value::Int(1)], count.clone())
    }

    /// The rows of `table` that `ids` name.
    pub(super) fn look_up(&mut self, table: &Operand, ids: &Operand) -> Result<Operand> {
        ensure!(!ids.dtype.is_float(), "the ids must be integers, but are {ids}");
        // Gather would count a negative id from the end; moved past the end, it is refused.
        let (ids, zero) = (self.cast(ids, DType::I64), self.float(DType::I64, 0.0));
        let (is_negative, end) = (self.elementwise("<", &ids, &zero)?, self.size(&table.shape[0]));
        let ids = self.node("Where", &[&is_negative, &end, &ids], &[], DType::I64, &ids.shape);
        let shape = [&ids.shape[..], &table.shape[1..]].concat();
        Ok(self.node("Gather", &[table, &ids], &[], table.dtype, &shape))
    }
}

fn transpose(site: &mut Site) -> Result<Value> {
    let x: Operand = site.next("x")?;
    ensure!(x.rank() >= 2, "{x} has no two axes to swap");
    let mut axes: Vec<usize> = (0..x.rank()).collect();
    axes.swap(x.rank() - 2, x.rank() - 1);
    Ok(Value::Tensor(site.b.permute(&x, &axes)))
}

fn permute(site: &mut Site) -> Result<Value> {
    let x: Operand = site.next("x")?;
    let axes = site.options.get_with("dims", |dims: Vec<i64>| {
        let axes = dims.iter().map(|&dim| resolve_axis(dim, &x)).collect::<Result<Vec<_>>>()?;
        let is_complete = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
        ensure!(is_complete, "{dims:?} must name each axis of {x} once");
        Ok(axes)
    })?;
    Ok(Value::Tensor(site.b.permute(&x, &axes.context("the option `dims` is missing")?)))
}

fn flatten(site: &mut Site) -> Result<Value> {
    let x: Operand = site.next("x")?;
    let (kept, merged) = x.shape.split_at(site.axis(&x, 1)?);
    Ok(Value::Tensor(site.b.reshape(&x, &[kept, &[Size::product(merged)]].concat())))
}

fn reshape(site: &mut Site) -> Result<Value> {
    let x: Operand = site.next("x")?;
    let asked = site.options.get_with("shape", |sizes: Vec<Value>| {
        let is_free = |size: &Value| *size == Value::Int(-1);
        ensure!(sizes.iter().filter(|it| is_free(it)).count() <= 1, "only one size may be -1");
        let given = sizes.iter().filter(|it| !is_free(it)).map(Value::to);
        let shape = given.collect::<Result<Vec<Size>>>()?;
        check_limits(&shape)?;
        Ok((shape, sizes.iter().position(is_free), show(&sizes)))
    })?;
    let (mut shape, free, asked) = asked.context("the option `shape` is missing")?;
    let (count, refusal) = (Size::product(&x.shape), format!("cannot reshape {x} to {asked}"));
    if let Some(axis) = free {
        let rest = site.b.resize(&count, "/", Size::product(&shape).into());
        shape.insert(axis, rest.ok().context(refusal.clone())?);
    }
    ensure!(!count.differs_from(&Size::product(&shape)), "{refusal}");
    Ok(Value::Tensor(site.b.reshape(&x, &shape)))
}

fn concat(site: &mut Site) -> Result<Value> {
    let mut parts: Vec<Operand> = vec![site.next("a")?];
    while site.read < site.positional.len() {
        parts.extend(site.optional()?);
    }
    let (first, axis) = (&parts[0], site.axis(&parts[0], 0)?);
    let mut shape = first.shape.clone();
    for part in &parts[1..] {
        shared_dtype(&[first, part])?;
        let fits =
            |index: usize| index == axis || !first.shape[index].differs_from(&part.shape[index]);
        let joins = part.rank() == first.rank() && (0..first.rank()).all(fits);
        ensure!(joins, "cannot join {first} and {part} along axis {axis}");
        shape[axis] = site.b.resize(&shape[axis], "+", part.shape[axis].clone().into())?;
    }
    Ok(Value::Tensor(site.b.concat(&parts, axis, &shape)))
}

fn slice(site: &mut Site) -> Result<Value> {
    let x: Operand = site.next("x")?;
    let (axis, start): (_, usize) = (site.axis(&x, -1)?, site.options.get("start")?.unwrap_or(0));
    let size = site.options.count("size")?.context("the option `size` is missing")?;
    let (end, mut shape) = (start.saturating_add(size), x.shape.clone());
    let refusal = format!("{x} has no {size} places from {start} along axis {axis}");
    ensure!(end <= shape[axis].fixed().unwrap_or(MAX_RANGE), "{refusal}");
    if end > shape[axis].factor {
        let [needed, found] = [&end.into(), &shape[axis]].map(|it| site.b.size(it));
        let fits = site.b.elementwise("<=", &needed, &found)?;
        site.b.assert(&fits, refusal);
    }
    shape[axis] = size.into();
    let [start, end, axis] = [start, end, axis].map(|it| site.b.ints(&[it as i64]));
    Ok(Value::Tensor(site.b.node("Slice", &[&x, &start, &end, &axis], &[], x.dtype, &shape)))
}

fn broadcast(site: &mut Site) -> Result<Value> {
    let (x, shape): (Operand, Option<Vec<Size>>) = (site.next("x")?, site.options.get("shape")?);
    let shape = shape.filter(|it| !it.is_empty()).context("the option `shape` is missing")?;
    check_limits(&shape)?;
    let shape = site.b.broadcast(&x.shape, &shape)?;
    Ok(Value::Tensor(site.b.expand(&x, &shape)))
}

fn range(site: &mut Site) -> Result<Value> {
    let (start, end): (Value, Value) = match (site.next("end")?, site.optional()?) {
        (start, Some(end)) => (start, end),
        (end, None) => (Value::Int(0), end),
    };
    for bound in [&start, &end] {
        ensure!(matches!(bound, Value::Int(_) | Value::Size(_)), bound.is_not("an integer"));
    }
    let (step, b): (i64, _) = (site.optional()?.unwrap_or(1), &mut *site.b);
    ensure!(step != 0, "the step is zero");
    let span = b.binary("-", &end, &start)?;
    let rounded_up = b.binary("+", &span, &Value::Int(step - step.signum()))?;
    let count = b.binary("/", &rounded_up, &Value::Int(step))?.to().ok().context("it is empty")?;
    b.range([&start, &end, &Value::Int(step)], count).map(Value::Tensor)
}

fn embedding(site: &mut Site) -> Result<Value> {
    let (ids, table): (Operand, Operand) = (site.next("ids")?, site.next("table")?);
    ensure!(!ids.dtype.is_float(), "the ids come first and must be integers, but are {ids}");
    ensure!(table.rank() == 2, "the table must be [rows, width], but is {table}");
    site.b.look_up(&table, &ids).map(Value::Tensor)
}
