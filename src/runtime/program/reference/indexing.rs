//! What the primitives that pick and place elements mean.

use anyhow::{Result, ensure};

use super::scalar::apply;
use crate::runtime::program::{Function, Taps, Type};
use crate::runtime::tensor::{Scalar, Tensor};

/// The place among `size` that `index` names.
pub fn place_of(index: i64, size: usize) -> Result<usize> {
    let place = if index < 0 { index + size as i64 } else { index };
    ensure!((0..size as i64).contains(&place), "index {index} is outside a table of {size} rows");
    Ok(place as usize)
}

/// The elements before `axis`, and after it.
fn around(shape: &[usize], axis: usize) -> (usize, usize) {
    (shape[..axis].iter().product(), shape[axis + 1..].iter().product())
}

pub fn concat(parts: &[Tensor], axis: usize, of: &Type) -> Result<Tensor> {
    let (outer, inner) = around(&of.shape, axis);
    let runs =
        parts.iter().map(|it| (it.bytes(), it.shape()[axis] * inner * of.dtype.size_bytes()));
    let (runs, mut joined) = (runs.collect::<Vec<_>>(), Vec::with_capacity(of.size_bytes()));
    for layer in 0..outer {
        runs.iter()
            .for_each(|(bytes, run)| joined.extend_from_slice(&bytes[layer * run..][..*run]));
    }
    Tensor::from_bytes(of.dtype, &of.shape, joined.into())
}

pub fn gather(table: &Tensor, indices: &Tensor, axis: usize, of: &Type) -> Result<Tensor> {
    let ((outer, inner), size) = (around(table.shape(), axis), table.shape()[axis]);
    let (bytes, run) = (table.bytes(), inner * of.dtype.size_bytes());
    let (indices, mut picked) = (indices.to_vec(), Vec::with_capacity(of.size_bytes()));
    for layer in 0..outer {
        for &index in &indices {
            picked
                .extend_from_slice(&bytes[(layer * size + place_of(index, size)?) * run..][..run]);
        }
    }
    Tensor::from_bytes(of.dtype, &of.shape, picked.into())
}

pub fn scatter(combine: Option<Function>, inputs: &[Tensor], of: &Type) -> Result<Tensor> {
    let (_, width) = around(&of.shape, 0);
    let (mut table, mut values) =
        (inputs[0].scalars().collect::<Vec<Scalar>>(), inputs[2].scalars());
    for index in inputs[1].to_vec() {
        let row = &mut table[place_of(index, of.shape[0])? * width..][..width];
        for (old, new) in row.iter_mut().zip(&mut values) {
            *old = combine.map_or(new, |function| apply(function, &[*old, new]));
        }
    }
    Ok(Tensor::from_scalars(of.dtype, &of.shape, table))
}

pub fn resample(x: &Tensor, axis: usize, taps: &Taps) -> Vec<f64> {
    let ((outer, inner), size) = (around(x.shape(), axis), x.shape()[axis]);
    let (values, mut results) = (x.to_vec::<f64>(), Vec::new());
    for layer in 0..outer {
        for taps in taps.iter() {
            let term = |at, &(place, weight): &(usize, f64)| {
                weight * values[(layer * size + place) * inner + at]
            };
            results.extend((0..inner).map(|at| taps.iter().map(|tap| term(at, tap)).sum::<f64>()));
        }
    }
    results
}
