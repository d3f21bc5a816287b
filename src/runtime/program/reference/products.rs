//! What matrix products, attention and their epilogues mean.

use std::num::Wrapping;
use std::ops::{AddAssign, Mul};

use super::rows;
use crate::runtime::program::{Attention, Epilogue, Levels, Scale, Type};
use crate::runtime::tensor::{Scalar, Tensor};

pub fn decode(factor: &Tensor, levels: Option<Levels>) -> Tensor {
    let Some(Levels { scale, shift }) = levels else { return factor.clone() };
    let values = factor.to_vec::<f32>().into_iter().map(|byte| byte * scale + shift);
    Tensor::new(factor.shape(), values.collect())
}

pub fn matmul(a: &Tensor, b: &Tensor) -> Vec<f64> {
    multiply([a.shape(), b.shape()], [a.to_vec(), b.to_vec()])
}

pub fn wrapping_matmul(a: &Tensor, b: &Tensor, of: &Type) -> Tensor {
    let factors = [a, b].map(|x| Vec::from_iter(x.scalars().map(|it| Wrapping(it.to_int()))));
    let product = multiply([a.shape(), b.shape()], factors);
    Tensor::from_scalars(of.dtype, &of.shape, product.into_iter().map(|it| Scalar::Int(it.0)))
}

fn multiply<T: Copy + Default + AddAssign + Mul<Output = T>>(
    [left, right]: [&[usize]; 2],
    [a, b]: [Vec<T>; 2],
) -> Vec<T> {
    let batch = left.len() - 2;
    let (m, k, n) = (left[batch], left[batch + 1], right[batch + 1]);
    let rows = left[..batch].iter().product::<usize>() * m;
    let mut product = vec![T::default(); rows * n];
    for row in 0..rows {
        for depth in 0..k {
            let b_row = &b[(row / m * k + depth) * n..][..n];
            for (sum, &b) in product[row * n..][..n].iter_mut().zip(b_row) {
                *sum += a[row * k + depth] * b;
            }
        }
    }
    product
}

pub fn attention(Attention { scale, zeroes_nan }: Attention, inputs: &[Tensor]) -> Vec<f64> {
    let mut shape = inputs[0].shape().to_vec();
    shape.splice(shape.len() - 1.., inputs[1].shape().last().copied());
    let bias = inputs.get(3).map_or(vec![0.0], Tensor::to_vec::<f64>);
    let scores = matmul(&inputs[0], &inputs[1]).into_iter().zip(bias.into_iter().cycle());
    let logits = scores.map(|(score, bias)| score * f64::from(scale) + bias);
    let mut weights = rows::softmax(Scale::Probability, &Tensor::new(&shape, logits.collect()));
    weights.iter_mut().filter(|it| zeroes_nan && it.is_nan()).for_each(|it| *it = 0.0);
    matmul(&Tensor::new(&shape, weights), &inputs[2])
}

/// Applies `epilogue`, where `run` values in a row take the same bias.
pub fn finish(mut values: Vec<f64>, epilogue: Epilogue, inputs: &[Tensor], run: usize) -> Vec<f64> {
    let bias = if epilogue.bias { inputs[2].to_vec() } else { vec![0.0] };
    let residual = inputs.last().filter(|_| epilogue.residual).map_or(vec![0.0], Tensor::to_vec);
    let [low, high] = epilogue.clamp.unwrap_or([f32::NEG_INFINITY, f32::INFINITY]).map(f64::from);
    for (index, value) in values.iter_mut().enumerate() {
        *value += bias[index / run % bias.len()] + residual[index % residual.len()];
        *value = value.clamp(low, high);
    }
    values
}
