//! Constant integers with constant scales, as the codes that kernels keep packed.

use super::prelude::*;

use crate::runtime::program::{Activations, Conv, Integer, MAX_INTEGER_DEPTH, Primitive, Type};
use crate::runtime::tensor::{Coded, Scheme};

/// How several scales cover a tensor.
#[derive(Clone, Copy)]
pub enum Spread {
    Along(usize),
    Blocks {
        axis: usize,
        size: usize,
    },
    /// As NumPy would repeat them.
    Broadcast,
}

/// `x - zero` in f32.
pub fn centred(x: Value, zero: Option<Value>) -> Formula {
    zero.map_or(cast(x, DType::F32), |zero| cast(x, DType::F32) - cast(zero, DType::F32))
}

/// The scales and the zero points, if they are constant and the latter whole.
pub fn parameters(
    b: &Builder,
    scales: Option<Value>,
    zeros: Option<Value>,
) -> Option<(Vec<f32>, Vec<i32>)> {
    let known = |it: Value| Some(b.work_out(it).ok()??.to_vec::<f32>());
    let (mut scales, zeros) =
        (scales.map_or(Some(vec![1.0]), known)?, zeros.map_or(Some(vec![]), known)?);
    if let [only] = scales[..] {
        scales.resize(zeros.len().max(1), only);
    }
    let fit = zeros.iter().all(|it| it.fract() == 0.0)
        && (zeros.len() <= 1 || zeros.len() == scales.len());
    fit.then(|| (scales, zeros.into_iter().map(|it| it as i32).collect()))
}

/// `(x - zeros) × scales`, if all are constant and `x` is a matrix or more, of at most 8 bits.
pub fn dequantized(
    b: &Builder,
    x: Value,
    (scales, zeros): (Option<Value>, Option<Value>),
    spread: Spread,
) -> Option<Coded> {
    let known = b.known_now(x).filter(|it| it.shape().len() >= 2 && it.count() > 0)?;
    b.check_workable(x).ok()?;
    let codes = match known.whole_coded().and_then(|it| it.unscaled()) {
        Some(narrow) => narrow,
        None if known.dtype().size_bytes() == 1 && known.dtype() != DType::Bool => {
            (known.dtype().into(), known.bytes())
        }
        None => return None,
    };
    let (shape, parameters) = (known.shape(), parameters(b, scales, zeros)?);
    let grid = scales.map(|it| b.shape(it));
    let scheme = match spread {
        _ if parameters.0.len() == 1 => Scheme::Tensor,
        Spread::Along(axis) => (axis < shape.len()).then_some(Scheme::Channel { axis })?,
        Spread::Blocks { axis, size } => {
            Scheme::Tiles((0..shape.len()).map(|it| if it == axis { size } else { 1 }).collect())
        }
        Spread::Broadcast => {
            let grid = grid.as_ref().filter(|it| it.len() == shape.len())?;
            Scheme::Tiles(
                shape.iter().zip(grid).map(|(&all, &own)| if own == 1 { all } else { 1 }).collect(),
            )
        }
    };
    let fits = match scheme {
        Scheme::Tiles(_) => grid == Some(scheme.scales_shape(shape)),
        _ => scheme.scale_count(shape) == parameters.0.len(),
    };
    fits.then(|| Coded::new(codes, shape, &scheme, parameters))
}

/// `(x - zeros) × scales` in f32, as codes if it can be.
pub fn as_floats(
    b: &mut Builder,
    x: Value,
    (scales, zeros): (Value, Option<Value>),
) -> Result<Value> {
    match dequantized(b, x, (Some(scales), zeros), Spread::Broadcast) {
        Some(coded) => Ok(b.constant(Tensor::from_codes(DType::F32, coded))),
        None => b.eval(centred(x, zeros) * scales),
    }
}

/// The product in i32 of two matrices of bytes, or a convolution, if the primitive can take it.
pub fn bare_sums(
    b: &mut Builder,
    conv: Option<Conv>,
    [x, weights]: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Option<Value>> {
    let (left, right, axis) = (b.shape(x), b.shape(weights), usize::from(conv.is_none()));
    let coded = dequantized(b, weights, (None, zeros[1]), Spread::Along(axis));
    let Some(coded) = coded.filter(Coded::is_integral) else { return Ok(None) };
    let (shape, fits) = match conv {
        Some(conv) => (b.conv_shape(conv, x, weights)?, conv.groups == 1 || right[1] > 1),
        None => (vec![left[0], right[1]], left[1] == right[0]),
    };
    let is_alike = |zero: Value| b.type_of(zero).count() == 1 && b.dtype(zero) == b.dtype(x);
    let depth = b.type_of(weights).count() / right[axis];
    let is_bytes = matches!(b.dtype(x), DType::U8 | DType::I8);
    if !(fits && is_bytes && zeros[0].is_none_or(is_alike) && depth <= MAX_INTEGER_DEPTH) {
        return Ok(None);
    }
    let zero = match zeros[0] {
        Some(zero) => b.reshape(zero, &[]).and_then(|it| b.cast(it, DType::F32))?,
        None => b.eval(0.0)?,
    };
    let inputs = [x, b.constant(Tensor::from_codes(DType::F32, coded)), b.eval(1.0)?, zero];
    let product = Primitive::Integer(Integer::new(conv, Activations::Bytes));
    b.compute(product, &inputs, Type::new(DType::I32, &shape)).map(Some)
}
