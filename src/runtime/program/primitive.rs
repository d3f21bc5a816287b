//! The primitives: all that a back end has to compute.
//!
//! Images are `[batch, channels, height, width]` and convolution weights are
//! `[filters, channels / groups, height, width]`, however a plan lays them out.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{Expression, Function, Integer};
use crate::runtime::tensor::DType;

#[derive(Clone, Debug, PartialEq)]
pub enum Primitive {
    /// Inputs and outputs all have one shape.
    Map(Expression),
    /// The reduced axes stay, with size 1.
    Reduce {
        reducer: Reducer,
        axes: Vec<usize>,
    },
    /// Along the last axis, as are the next three.
    Softmax(Scale),
    /// `(x[, gain[, bias]])`, the last two with one value per column.
    Normalize(Normalize),
    /// Running sums or products.
    Scan(Function),
    /// The i64 indices of the first few in order. NaN is largest, and of equals the earlier leads.
    Top(Direction),
    /// `[..., m, k]` times `[..., k, n]`, with equal leading axes. A factor with levels is `u8`.
    MatMul([Option<Levels>; 2], Epilogue),
    /// `(a, b, values[, bias])` gives `softmax(a × b × scale + bias) × values`. Only the planner
    /// makes it, so it needs no gradient.
    Attention(Attention),
    /// `(images, weights)` gives the feature maps, and their *winners* too if it pools.
    Conv(Conv, Epilogue),
    /// Either of those products, in integers. It has no gradient.
    Integer(Integer),
    /// `(weights, output gradient[, winners])` gives the gradient of the images.
    ConvInputGrad(Conv),
    /// `(images, output gradient[, winners])` gives the gradient of the weights.
    ConvWeightGrad(Conv),
    /// Gives the maxima and their *winners*: the `y * width + x`, as i32, at which each was found.
    /// Of equal values the first wins, and NaN beats any number.
    MaxPool(Window),
    /// `(output gradient, winners)` gives the gradient of the images.
    MaxPoolGrad(Window),
    Concat {
        axis: usize,
    },
    /// `(table, indices)` picks along `axis` by a vector of i64; negative ones count from the end.
    Gather {
        axis: usize,
    },
    /// `(table, indices, rows)` puts each row in its place in the table, in turn: over the old
    /// one, or combined with it by the function.
    Scatter(Option<Function>),
    /// Each place along `axis` becomes a weighted sum of some of the input's.
    Resample {
        axis: usize,
        taps: Taps,
    },
    /// A symmetric `[n, n]` of f64 gives `[1 + n, n]`: its eigenvalues, the largest first, and
    /// then a row for the vector of each.
    Eigen,
    /// Uniform f32 in `[0, 1)`: a function of the i64 key that is its input, `stream`, and the
    /// index counted from `first`.
    Random {
        stream: u64,
        first: u32,
    },
    /// The session does these, between the routines of its back end.
    Exchange(Exchange),
}

/// What passes between the ranks of a job. A *receipt* is a value that means nothing, and only
/// puts what reads it later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    /// Of an f32 tensor, over all the ranks.
    Sum,
    /// The same of several, in two halves with other work between. This one gives a receipt.
    StartSum {
        tag: usize,
    },
    /// Takes that receipt, and gives the sums.
    FinishSum {
        tag: usize,
    },
    /// Gives a receipt at once.
    Send {
        to: usize,
        tag: usize,
    },
    Receive {
        from: usize,
        tag: usize,
    },
}

impl Primitive {
    /// Changes nothing but the layout.
    pub fn copy(dtype: DType) -> Self {
        Self::Map(Expression::single(Function::Cast, 1, dtype))
    }

    /// Whether this is a convolution, a pooling or a gradient of one.
    pub fn slides_a_window(&self) -> bool {
        use Primitive::{Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad};
        matches!(
            self,
            Conv(..) | ConvInputGrad(_) | ConvWeightGrad(_) | MaxPool(_) | MaxPoolGrad(_)
        ) || matches!(self, Self::Integer(Integer { conv: Some(_), .. }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reducer {
    Sum,
    /// NaN if any element is.
    Max,
    Min,
    Product,
}

impl Reducer {
    pub fn function(self) -> Function {
        match self {
            Self::Sum => Function::Add,
            Self::Max => Function::Max,
            Self::Min => Function::Min,
            Self::Product => Function::Mul,
        }
    }
}

/// For each result, the places that it sums and their weights.
pub type Taps = Arc<[Vec<(usize, f64)>]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Largest,
    Smallest,
}

/// Divides by `sqrt(mean square + epsilon)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    /// Subtracts the mean first.
    pub centre: bool,
    pub epsilon: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    Probability,
    LogProbability,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub scale: f32,
    /// A softmax that is NaN, as that of a row all masked is, counts as zeros.
    pub zeroes_nan: bool,
}

/// Each byte stands for the finite f32 `byte × scale + shift`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Levels {
    pub scale: f32,
    pub shift: f32,
}

/// What happens to a product before it is stored, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epilogue {
    /// Adds a third input, which has one value per column or filter.
    pub bias: bool,
    /// Adds a last input, which has the result's shape.
    pub residual: bool,
    /// The lowest and highest result. NaN stays.
    pub clamp: Option<[f32; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    pub window: Window,
    pub groups: usize,
    /// Keeps only the maximum of each tile of this size, before the epilogue. The other results
    /// are never stored and get no gradient, which spares most of the backward pass.
    pub pool: Option<[usize; 2]>,
}

/// A window sliding over an image. Each pair is `[vertical, horizontal]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub pad_before: [usize; 2],
    pub pad_after: [usize; 2],
}

impl Window {
    /// Windows of size `kernel` that neither overlap nor leave gaps.
    pub fn tiling(kernel: [usize; 2]) -> Self {
        Self { kernel, stride: kernel, dilation: [1, 1], pad_before: [0, 0], pad_after: [0, 0] }
    }

    /// The pixels from the first tap to the last.
    pub fn span(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilation[axis] + 1
    }

    pub fn padded(&self, size: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| self.pad_before[axis] + size[axis] + self.pad_after[axis])
    }

    /// Fails unless the window fits an image of `size` at least once.
    pub fn check(&self, size: [usize; 2]) -> Result<()> {
        const LIMIT: usize = 1 << 16;
        let steps = [self.kernel, self.stride, self.dilation].concat();
        let pads = [self.pad_before, self.pad_after].concat();
        ensure!(
            steps.iter().all(|step| (1..=LIMIT).contains(step)) && pads.iter().all(|&p| p <= LIMIT),
            "kernel sizes, strides and dilations must be from 1 to {LIMIT}, and pads no larger"
        );
        let ([height, width], span) = (self.padded(size), [self.span(0), self.span(1)]);
        ensure!(
            span[0] <= height && span[1] <= width,
            "a window of {}×{} does not fit an image of {height}×{width}",
            span[0],
            span[1]
        );
        Ok(())
    }

    /// How many places the window takes on an image of `size`.
    pub fn output(&self, size: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| (self.padded(size)[axis] - self.span(axis)) / self.stride[axis] + 1)
    }

    /// Whether the window has a pixel under it at each of its places on an image of `size`.
    pub fn always_meets(&self, size: [usize; 2]) -> bool {
        [0, 1].into_iter().all(|axis| {
            let (places, stride) = (self.output(size)[axis], self.stride[axis]);
            let meets = |place: usize| {
                let padding = self.pad_before[axis].saturating_sub(place * stride);
                let tap = padding.div_ceil(self.dilation[axis]);
                tap < self.kernel[axis] && self.pixel(axis, place, tap, size[axis]).is_some()
            };
            // The places between these start on a pixel.
            (0..places.min(self.pad_before[axis].div_ceil(stride))).chain([places - 1]).all(meets)
        })
    }

    /// The pixel under `tap` when the window is at `place`, unless that is padding.
    #[inline]
    pub fn pixel(&self, axis: usize, place: usize, tap: usize, size: usize) -> Option<usize> {
        let padded = place * self.stride[axis] + tap * self.dilation[axis];
        padded.checked_sub(self.pad_before[axis]).filter(|&pixel| pixel < size)
    }
}
