//! What the primitives that work along the last axis mean.

use std::cmp::Ordering;

use super::scalar::apply;
use crate::runtime::program::{Direction, Function, Normalize, Scale, Type};
use crate::runtime::tensor::{Scalar, Tensor};

fn width(shape: &[usize]) -> usize {
    shape.last().map_or(1, |&size| size.max(1))
}

pub fn softmax(scale: Scale, x: &Tensor) -> Vec<f64> {
    let mut values = x.to_vec::<f64>();
    for row in values.chunks_mut(width(x.shape())) {
        // Shifting by the maximum keeps exp from overflowing, and cancels in the ratio.
        let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = row.iter().map(|value| (value - max).exp()).sum::<f64>().ln();
        for value in row {
            let log = *value - max - log_sum;
            *value = if scale == Scale::Probability { log.exp() } else { log };
        }
    }
    values
}

pub fn normalize(Normalize { centre, epsilon }: Normalize, inputs: &[Tensor]) -> Vec<f64> {
    let (mut values, width) = (inputs[0].to_vec::<f64>(), width(inputs[0].shape()));
    let [gain, bias] = [(1, 1.0), (2, 0.0)]
        .map(|(at, none)| inputs.get(at).map_or(vec![none; width], Tensor::to_vec));
    for row in values.chunks_mut(width) {
        let mean = if centre { row.iter().sum::<f64>() / width as f64 } else { 0.0 };
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
        for (at, x) in row.iter_mut().enumerate() {
            *x = (*x - mean) / (variance + epsilon).sqrt() * gain[at] + bias[at];
        }
    }
    values
}

pub fn scan(function: Function, x: &Tensor) -> Tensor {
    let mut values: Vec<Scalar> = x.scalars().collect();
    for row in values.chunks_mut(width(x.shape())) {
        for at in 1..row.len() {
            row[at] = apply(function, &row[at - 1..=at]);
        }
    }
    Tensor::from_scalars(x.dtype(), x.shape(), values)
}

/// A total order in which NaN is largest, and the two zeros are equal.
pub fn compare(a: Scalar, b: Scalar) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.to_f64().is_nan().cmp(&b.to_f64().is_nan()))
}

pub fn top(direction: Direction, x: &Tensor, of: &Type) -> Tensor {
    let (values, mut indices) = (x.scalars().collect::<Vec<_>>(), Vec::new());
    for row in values.chunks(width(x.shape())) {
        let mut order: Vec<usize> = (0..row.len()).collect();
        order.sort_by(|&a, &b| match direction {
            Direction::Smallest => compare(row[a], row[b]),
            Direction::Largest => compare(row[b], row[a]),
        });
        indices.extend(order[..of.shape[of.shape.len() - 1]].iter().map(|&index| index as i64));
    }
    Tensor::new(&of.shape, indices)
}
