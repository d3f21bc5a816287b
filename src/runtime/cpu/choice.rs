//! Which kernel runs a step.

use anyhow::Result;

use super::constants::Workshop;
use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Span;
use super::pairs::{self, Fold, Paired};
use super::repacked::{Repacked, Shared};
use super::{
    attention, conv, copy, dots, doubles, eigen, indexing, integer, linear, map, matmul, noise,
    normalize, pool, reduce, scan, softmax, top,
};
use crate::runtime::plan::{Operand, Step};
use crate::runtime::program::{Integer, Primitive};
use crate::runtime::tensor::{DType, Tensor};

/// Kernels keep tables of 32-bit offsets, and take no care over empty operands.
fn is_of_usual_size(step: &Step) -> bool {
    let is_table = |index: usize| index == 0 && matches!(step.primitive, Primitive::Gather { .. });
    let fits = |(index, it): (usize, &Operand)| {
        it.layout.count() > 0
            && (it.layout.extent() - it.layout.offset < 1 << 31 || is_table(index))
    };
    let is_addressable = match &step.primitive {
        Primitive::Conv(conv, _)
        | Primitive::Integer(Integer { conv: Some(conv), .. })
        | Primitive::ConvInputGrad(conv)
        | Primitive::ConvWeightGrad(conv) => conv::is_addressable(conv, step),
        _ => true,
    };
    step.operands().enumerate().all(fits) && is_addressable
}

/// The kernel that has `weights`, the step's constant table or second factor, built in, if there is one.
pub fn with_weights<I: Isa>(
    isa: I,
    step: &Step,
    weights: &Tensor,
    workshop: &mut Workshop,
) -> Result<Option<Box<dyn Kernel>>> {
    Ok(Some(match step.primitive {
        _ if !is_of_usual_size(step) => return Ok(None),
        Primitive::Gather { axis } => match indexing::GatherCodes::new(weights, axis) {
            Some(kernel) => Box::new(kernel),
            None => return Ok(None),
        },
        _ if weights.dtype() != DType::F32 => return Ok(None),
        Primitive::Integer(product) => integer::kernel(isa, step, product, weights, workshop)?,
        Primitive::MatMul([None, None], epilogue) if weights.shape().len() == 2 => {
            Box::new(linear::Linear::new(isa, step, epilogue, weights, workshop)?)
        }
        Primitive::Conv(conv, epilogue) if conv.pool.is_none() => {
            conv::with_weights(isa, step, epilogue, weights, workshop)?
        }
        _ => return Ok(None),
    }))
}

/// One kernel for an elementwise step, whose operands lie at `spans`, and the reduction of its output.
pub fn reducing<I: Isa>(
    isa: I,
    [terms, step]: [&Step; 2],
    spans: &[Span],
) -> Option<Box<dyn Kernel>> {
    match (&terms.primitive, &step.primitive) {
        (Primitive::Map(expression), Primitive::Reduce { reducer, axes })
            if is_of_usual_size(terms) =>
        {
            let map = map::Map::new(isa, terms, expression, spans)?;
            Some(Box::new(reduce::Reduce::new(isa, step, *reducer, axes).of(map)?))
        }
        _ => None,
    }
}

/// The tuned kernel for `step`, if there is one. `spans` are those of its operands.
pub fn tuned<I: Isa>(
    isa: I,
    step: &Step,
    spans: &[Span],
    shared: Option<Shared>,
) -> Result<Option<Box<dyn Kernel>>> {
    let first = step.inputs.first().unwrap_or(&step.outputs[0]);
    let is_copy = step.inputs.len() == 1
        && step.primitive == Primitive::copy(first.dtype)
        && !spans[0].overlaps(spans[1]);
    let width = first.layout.shape.last().copied().unwrap_or(1);
    Ok(Some(match step.primitive {
        _ if !is_of_usual_size(step) => return Ok(None),
        _ if is_copy => Box::new(copy::Copies::new(isa, step, None)),
        Primitive::Concat { axis } => Box::new(copy::Copies::new(isa, step, Some(axis))),
        Primitive::Map(ref expression) => match map::Map::new(isa, step, expression, spans) {
            Some(narrow) => Box::new(narrow),
            None => Box::new(map::Wide::new(step, expression)),
        },
        Primitive::Gather { axis } => Box::new(indexing::Gather::new(first, axis)),
        Primitive::Scatter(None) => {
            Box::new(indexing::Scatter { table_rows: first.layout.shape[0], combine: None })
        }
        Primitive::Integer(_) | Primitive::Exchange(_) => return Ok(None),
        Primitive::MaxPool(window) if matches!(first.dtype, DType::U8 | DType::I8) => {
            Box::new(pool::MaxPool::new(isa, step, window)?)
        }
        Primitive::Eigen => Box::new(eigen::Eigen { isa, side: width }),
        Primitive::Random { stream, first } => Box::new(noise::Noise { isa, stream, first }),
        Primitive::MatMul(_, epilogue) if first.dtype == DType::F64 => {
            Box::new(doubles::Doubles::new(isa, step, epilogue))
        }
        _ if first.dtype != DType::F32
            && !matches!(step.primitive, Primitive::MatMul([Some(_), _], _)) =>
        {
            return Ok(None);
        }
        Primitive::Scatter(combine) => {
            Box::new(indexing::Scatter { table_rows: first.layout.shape[0], combine })
        }
        Primitive::Scan(function) => Box::new(scan::Scan { function, width }),
        Primitive::Reduce { reducer, ref axes } => {
            Box::new(reduce::Reduce::new(isa, step, reducer, axes))
        }
        Primitive::Softmax(scale) => Box::new(softmax::Softmax::new(isa, step, scale)),
        Primitive::Normalize(settings) => Box::new(normalize::Normalize { isa, settings, width }),
        Primitive::Top(direction) => Box::new(top::Top { direction, width }),
        Primitive::Resample { axis, ref taps } => {
            Box::new(indexing::Resample::new(isa, first, axis, taps))
        }
        Primitive::MatMul(levels, epilogue) => {
            match dots::Dots::new(isa, step, epilogue).filter(|_| levels == [None; 2]) {
                Some(dots) => Box::new(dots),
                None if levels == [None; 2] => product(isa, step, shared),
                None => Box::new(matmul::MatMul::new(isa, step, levels, epilogue)),
            }
        }
        Primitive::Attention(settings) => Box::new(attention::Attention::new(isa, step, settings)),
        Primitive::Conv(..) | Primitive::ConvInputGrad(_) | Primitive::ConvWeightGrad(_) => {
            conv::by_winograd(isa, step).unwrap_or_else(|| conv::direct(isa, step))
        }
        Primitive::MaxPool(window) => Box::new(pool::MaxPool::new(isa, step, window)?),
        Primitive::MaxPoolGrad(_) => Box::new(pool::MaxPoolGrad::new(step)),
    }))
}

/// For a matrix product or a convolution of any kind, of floats or of pairs.
fn product<I: Isa>(isa: I, step: &Step, shared: Option<Shared>) -> Box<dyn Kernel> {
    match step.primitive {
        Primitive::MatMul(_, epilogue) if Repacked::<I>::suits(step, &shared) => {
            Box::new(Repacked::new(isa, step, epilogue, shared))
        }
        Primitive::MatMul(levels, epilogue) => {
            Box::new(matmul::MatMul::new(isa, step, levels, epilogue))
        }
        _ => conv::direct(isa, step),
    }
}

/// `step` with both of its factors folded, if it is a product that allows that.
fn folded(step: &Step) -> Option<(Step, [Fold; 2])> {
    let (axes, mut step) = (pairs::depth_axes(step)?, step.clone());
    (is_of_usual_size(&step) && step.inputs[0].dtype == DType::F32).then_some(())?;
    let [left, right] = [0, 1].map(|side| {
        let fold;
        (fold, step.inputs[side].layout) = Fold::new(&step.inputs[side].layout, axes[side])?;
        Some(fold)
    });
    Some((step, [left?, right?]))
}

/// The kernel that multiplies in bf16, where that is faster than in f32.
pub fn paired<I: Isa>(isa: I, step: &Step, shared: Option<Shared>) -> Option<Box<dyn Kernel>> {
    /// With fewer rows or columns, folding a factor takes longer than it saves.
    const LEAST_SIDE: usize = 32;
    if const { !I::MAY_PAIR } {
        return None;
    }
    let (pairs, (halved, [left, right])) = (isa.pairs()?, folded(step)?);
    if let Some(kernel) = conv::by_winograd(pairs, step) {
        return Some(kernel);
    }
    let mut sides =
        step.outputs[0].layout.shape.iter().rev().take(if shared.is_some() { 1 } else { 2 });
    (step.primitive.slides_a_window() || sides.all(|&it| it >= LEAST_SIDE)).then_some(())?;
    let right = shared.as_ref().is_none_or(|it| it.is_first).then_some(right);
    Some(Box::new(Paired {
        isa: pairs,
        folds: [Some(left), right],
        kernel: product(pairs, &halved, shared),
    }))
}

/// Likewise with constant `weights`, which are folded once. Winograd's method in f32 is faster still.
pub fn paired_with_weights<I: Isa>(
    isa: I,
    step: &Step,
    weights: &Tensor,
    workshop: &mut Workshop,
) -> Result<Option<Box<dyn Kernel>>> {
    if const { !I::MAY_PAIR } {
        return Ok(None);
    }
    let Some((pairs, (halved, [left, right]))) =
        isa.pairs().zip(folded(step)).filter(|_| weights.coded().is_none())
    else {
        return Ok(None);
    };
    let mut fold = || right.constant(pairs, workshop.team, weights, &halved.inputs[1].layout);
    let kernel: Box<dyn Kernel> = match step.primitive {
        Primitive::MatMul(_, epilogue) if weights.shape().len() == 2 => {
            Box::new(linear::Linear::new(pairs, &halved, epilogue, &fold()?, workshop)?)
        }
        Primitive::Conv(conv, epilogue)
            if conv.pool.is_none() && !conv::suits_winograd::<I>(step) =>
        {
            Box::new(conv::Direct::new(
                pairs,
                conv::Geometry::of(&halved),
                epilogue,
                &fold()?,
                workshop,
            )?)
        }
        _ => return Ok(None),
    };
    Ok(Some(Box::new(Paired { isa: pairs, folds: [Some(left), None], kernel })))
}
