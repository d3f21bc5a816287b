//! Plain loops that define each primitive, for every element type.
//!
//! Tests hold the tuned kernels against these. They also fold constants, and run the types that a
//! back end has no kernel for. Sums of products are taken in f64 and rounded once.

pub mod eigen;
mod indexing;
mod integer;
mod products;
mod program;
mod rows;
mod scalar;
mod window;

use anyhow::Result;
pub use indexing::place_of;
use products::{attention, decode, finish, matmul, wrapping_matmul};
pub use program::{Store, interpret};
pub use rows::compare;
pub use scalar::{apply, identity, special};

use super::{Argument, Expression, Primitive, Reducer, Type};
use crate::runtime::random;
use crate::runtime::tensor::{Layout, Scalar, Tensor};

/// The results of `primitive`, which are of `types`.
pub fn compute(primitive: &Primitive, inputs: &[Tensor], types: &[Type]) -> Result<Vec<Tensor>> {
    let (of, shape) = (&types[0], &types[0].shape[..]);
    if of.count() == 0 && !matches!(primitive, Primitive::Map(_)) {
        return Ok(types.iter().map(|of| Tensor::filled(of.dtype, &of.shape, 0.0)).collect());
    }
    let floats = match primitive {
        Primitive::Map(expression) => return Ok(map(expression, inputs, types)),
        Primitive::Reduce { reducer, .. } => return Ok(vec![reduce(*reducer, &inputs[0], of)]),
        Primitive::Concat { axis } => return Ok(vec![indexing::concat(inputs, *axis, of)?]),
        Primitive::Gather { axis } => {
            return Ok(vec![indexing::gather(&inputs[0], &inputs[1], *axis, of)?]);
        }
        Primitive::Scatter(combine) => return Ok(vec![indexing::scatter(*combine, inputs, of)?]),
        Primitive::Scan(function) => return Ok(vec![rows::scan(*function, &inputs[0])]),
        Primitive::Top(direction) => return Ok(vec![rows::top(*direction, &inputs[0], of)]),
        Primitive::Resample { axis, taps } => vec![indexing::resample(&inputs[0], *axis, taps)],
        Primitive::Softmax(scale) => vec![rows::softmax(*scale, &inputs[0])],
        Primitive::Normalize(normalize) => vec![rows::normalize(*normalize, inputs)],
        Primitive::MatMul(..) if !of.dtype.is_float() => {
            return Ok(vec![wrapping_matmul(&inputs[0], &inputs[1], of)]);
        }
        Primitive::MatMul(levels, epilogue) => {
            let product = matmul(&decode(&inputs[0], levels[0]), &decode(&inputs[1], levels[1]));
            vec![finish(product, *epilogue, inputs, 1)]
        }
        Primitive::Integer(product) => vec![integer::product(product, inputs, of)],
        Primitive::Attention(settings) => vec![attention(*settings, inputs)],
        Primitive::Conv(conv, epilogue) => {
            let mut results = window::conv(conv, &inputs[0], &inputs[1]);
            let maps = std::mem::take(&mut results[0]);
            results[0] = finish(maps, *epilogue, inputs, shape[2] * shape[3]);
            results
        }
        Primitive::ConvInputGrad(conv) => vec![window::conv_input_grad(conv, inputs, shape)],
        Primitive::ConvWeightGrad(conv) => vec![window::conv_weight_grad(conv, inputs, shape)],
        Primitive::MaxPool(pool) => window::max_pool(pool, &inputs[0].to_vec(), inputs[0].shape()),
        Primitive::MaxPoolGrad(_) => {
            vec![window::unpool(&inputs[0], &inputs[1], shape[2] * shape[3])]
        }
        Primitive::Eigen => vec![eigen::decompose(inputs[0].to_vec(), shape[1])],
        Primitive::Exchange(_) => anyhow::bail!("there are no other ranks"),
        Primitive::Random { stream, first } => {
            let key = random::key(inputs[0].to_vec::<u64>()[0], *stream);
            vec![
                (0..of.count())
                    .map(|index| random::uniform(key, first.wrapping_add(index as u32)).into())
                    .collect(),
            ]
        }
    };
    let stored = floats.into_iter().zip(types).map(|(values, of)| {
        Tensor::from_scalars(of.dtype, &of.shape, values.into_iter().map(Scalar::Float))
    });
    Ok(stored.collect())
}

fn map(expression: &Expression, inputs: &[Tensor], types: &[Type]) -> Vec<Tensor> {
    let inputs: Vec<Vec<Scalar>> = inputs.iter().map(|input| input.scalars().collect()).collect();
    let mut outputs = vec![Vec::with_capacity(types[0].count()); types.len()];
    let (mut results, mut arguments) = (Vec::new(), Vec::new());
    for element in 0..types[0].count() {
        results.clear();
        for term in &expression.terms {
            arguments.clear();
            arguments.extend(term.arguments.iter().map(|argument| match *argument {
                Argument::Input(input) => inputs[input].as_slice()[element],
                Argument::Term(earlier) => results[earlier],
                Argument::Constant(value) => value,
            }));
            results.push(term.dtype.round(apply(term.function, &arguments)));
        }
        for (output, &term) in outputs.iter_mut().zip(&expression.outputs) {
            output.push(results[term]);
        }
    }
    let stored = outputs.into_iter().zip(types);
    stored.map(|(values, of)| Tensor::from_scalars(of.dtype, &of.shape, values)).collect()
}

fn reduce(reducer: Reducer, x: &Tensor, of: &Type) -> Tensor {
    let mut results: Vec<Option<Scalar>> = vec![None; of.count()];
    let targets = Layout::row_major(&of.shape).broadcast(x.shape());
    for (target, value) in targets.positions().zip(x.scalars()) {
        let combine = |so_far| apply(reducer.function(), &[so_far, value]);
        results[target] = Some(results[target].map_or(value, combine));
    }
    let of_nothing = identity(reducer.function(), of.dtype);
    Tensor::from_scalars(of.dtype, &of.shape, results.iter().map(|it| it.unwrap_or(of_nothing)))
}
