//! What the integer product means: a float product of the values that its bytes stand for.

use super::products::matmul;
use super::window;
use crate::runtime::program::{Activations, Affine, Integer, Steps, Type};
use crate::runtime::tensor::{Scalar, Tensor};

/// `run` as its bytes stand for it, by the scale that `affine` gives for its least and greatest.
fn rounded(run: &[f32], affine: fn(f32, f32) -> Affine) -> impl Iterator<Item = f64> {
    let [low, high] = match run.iter().any(|it| it.is_nan()) {
        true => [f32::NAN; 2],
        false => [f32::min, f32::max].map(|pick| run.iter().copied().fold(0.0, pick)),
    };
    let Affine { scale, zero } = affine(low, high);
    run.iter().map(move |x| {
        let steps = (x * scale.recip()).round_ties_even().clamp(-zero, 255.0 - zero);
        f64::from(steps) * f64::from(scale)
    })
}

fn decoded(bytes: &Tensor, Affine { scale, zero }: Affine) -> Vec<f64> {
    bytes.scalars().map(|it| (it.to_f64() - f64::from(zero)) * f64::from(scale)).collect()
}

pub fn product(it: &Integer, inputs: &[Tensor], of: &Type) -> Vec<f64> {
    let (x, shape) = (inputs[0].to_vec::<f32>(), inputs[0].shape());
    let samples = x.chunks((x.len() / shape[0]).max(1));
    let x: Vec<f64> = match it.input {
        Activations::Bytes => {
            let [scale, zero] = [0, 1].map(|at| inputs[it.scale_input() + at].to_vec()[0]);
            decoded(&inputs[0], Affine { scale, zero })
        }
        Activations::Rows { block } => samples
            .flat_map(|row| row.chunks(block))
            .flat_map(|run| rounded(run, |low, high| Affine::symmetric(high.max(-low))))
            .collect(),
        Activations::Images => samples.flat_map(|it| rounded(it, Affine::spanning)).collect(),
    };
    let x = Tensor::new(shape, x);
    let sums = match &it.conv {
        Some(conv) => window::conv(conv, &x, &inputs[1]).remove(0),
        None => matmul(&x, &inputs[1]),
    };

    let bias = if it.epilogue.bias { inputs[2].to_vec() } else { vec![0.0] };
    let residual = match (inputs.last().filter(|_| it.epilogue.residual), it.residual) {
        (Some(bytes), Some(affine)) => decoded(bytes, affine),
        (floats, _) => floats.map_or(vec![0.0], Tensor::to_vec),
    };
    let [low, high] = it.epilogue.clamp.unwrap_or([f32::NEG_INFINITY, f32::INFINITY]);
    let ([least, most], run) =
        (of.dtype.limits().map(Scalar::to_f64), of.shape[2..].iter().product::<usize>());
    let finished = sums.into_iter().enumerate().map(|(index, sum)| {
        let mut value = sum + bias[index / run % bias.len()];
        if let Some(Steps { scale, limits: [low, high] }) = it.rounding {
            let steps = (value / f64::from(scale)).round_ties_even();
            value = steps.clamp(low.into(), high.into()) * f64::from(scale);
        }
        let value = (value + residual[index % residual.len()]).clamp(low.into(), high.into());
        it.output.map_or(value, |Affine { scale, zero }| {
            ((value / f64::from(scale)).round_ties_even() + f64::from(zero)).clamp(least, most)
        })
    });
    finished.collect()
}
