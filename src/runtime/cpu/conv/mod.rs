//! Convolution and its gradients, directly on channels-last images.
//!
//! A *place* is a position of the window, and its *patch* is what one filter sees there. Each image
//! is first copied to scratch with its padding, so every patch lies at the same offsets from its
//! corner and no inner loop tests for an edge.

mod dense;
mod depthwise;
mod direct;
mod forward;
mod geometry;
mod sparse;
mod taps;
mod weight_grad;
mod winograd;

use anyhow::Result;
use depthwise::Depthwise;
pub use direct::Direct;
use forward::Forward;
pub use geometry::Geometry;
use taps::ByTaps;
use weight_grad::WeightGrad;
use winograd::Winograd;

use super::constants::Workshop;
use super::isa::Isa;
use super::kernel::Kernel;
use crate::runtime::plan::Step;
use crate::runtime::program::{Conv, Epilogue, Primitive};
use crate::runtime::tensor::Tensor;

/// The forward pass with constant `weights`.
pub fn with_weights<I: Isa>(
    isa: I,
    step: &Step,
    epilogue: Epilogue,
    weights: &Tensor,
    workshop: &mut Workshop,
) -> Result<Box<dyn Kernel>> {
    Ok(match Geometry::of(step) {
        g if Depthwise::<I>::suits(&g) => {
            Box::new(Depthwise::new(isa, g, epilogue, weights, workshop)?)
        }
        // The others would store quantized weights as floats.
        g if weights.coded().is_some() => {
            Box::new(Direct::new(isa, g, epilogue, weights, workshop)?)
        }
        g if Winograd::<I>::suits(&g) => {
            Box::new(Winograd::new(isa, g, epilogue, weights, workshop)?)
        }
        g if ByTaps::<I>::suits(&g) => Box::new(ByTaps::new(isa, g, epilogue, weights, workshop)?),
        g => Box::new(Direct::new(isa, g, epilogue, weights, workshop)?),
    })
}

/// Any pass, with weights that may change.
pub fn direct<I: Isa>(isa: I, step: &Step) -> Box<dyn Kernel> {
    let g = Geometry::of(step);
    match (&step.primitive, g.conv.pool.is_some() && !I::IS_PAIRED) {
        (&Primitive::Conv(_, epilogue), _) => Box::new(Forward::new(isa, g, epilogue)),
        (Primitive::ConvInputGrad(_), true) => Box::new(sparse::InputGrad::new(isa, g)),
        (Primitive::ConvInputGrad(_), false) => Box::new(dense::InputGrad::new(isa, g)),
        (_, true) => Box::new(WeightGrad::new(sparse::WeightSums::new(isa, g))),
        (_, false) => Box::new(WeightGrad::new(dense::WeightSums::new(isa, g))),
    }
}

pub fn suits_winograd<I: Isa>(step: &Step) -> bool {
    Winograd::<I>::suits(&Geometry::of(step))
}

/// The same by Winograd's method, if `step` is a convolution that it suits. It takes floats, and
/// makes its own pairs.
pub fn by_winograd<I: Isa>(isa: I, step: &Step) -> Option<Box<dyn Kernel>> {
    let g = step
        .primitive
        .slides_a_window()
        .then(|| Geometry::of(step))
        .filter(winograd::suits_training::<I>)?;
    Some(match step.primitive {
        Primitive::Conv(_, epilogue) => Box::new(Winograd::forward(isa, g, epilogue)),
        Primitive::ConvInputGrad(_) => Box::new(Winograd::backward(isa, &g)),
        _ => Box::new(winograd::WeightGrad::new(isa, g)),
    })
}

/// Whether every offset into the padded images and their feature maps fits 32 bits.
pub fn is_addressable(conv: &Conv, step: &Step) -> bool {
    let [images, maps] = match step.primitive {
        Primitive::ConvInputGrad(_) => [&step.outputs[0], &step.inputs[1]],
        Primitive::ConvWeightGrad(_) => [&step.inputs[0], &step.inputs[1]],
        _ => [&step.inputs[0], &step.outputs[0]],
    }
    .map(|it| &it.layout.shape);
    let [height, width] = conv.window.padded([images[2], images[3]]);
    [images[0], images[1].max(maps[1]), width].into_iter().fold(height, usize::saturating_mul)
        < 1 << 32
}
