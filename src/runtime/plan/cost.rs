//! What a step asks of a machine, whichever way its kernel goes about it.

use super::{Plan, Step};
use crate::runtime::program::{Function, Integer, Primitive};

impl Step {
    /// Two for a multiply-add, and one for any other function of an element.
    pub fn flops(&self) -> u64 {
        let count = |index: usize| self.inputs[index].layout.count() as u64;
        let last = |shape: &[usize]| shape.last().map_or(1, |&size| size as u64);
        let results = self.outputs[0].layout.count() as u64;
        let patch = |weights: &[usize]| weights[1..].iter().product::<usize>() as u64;
        match &self.primitive {
            Primitive::Map(it) => {
                results * it.terms.iter().filter(|it| it.function != Function::Cast).count() as u64
            }
            Primitive::MatMul(..) | Primitive::Integer(Integer { conv: None, .. }) => {
                2 * results * last(&self.inputs[0].layout.shape)
            }
            Primitive::Attention(_) => {
                let keys = last(&self.inputs[1].layout.shape);
                let queries = results / last(&self.outputs[0].layout.shape).max(1);
                (2 * (count(0) + results) + 5 * queries) * keys
            }
            Primitive::Conv(conv, _) | Primitive::Integer(Integer { conv: Some(conv), .. }) => {
                let pooled = conv.pool.map_or(1, |[tall, wide]| (tall * wide) as u64);
                (2 * results * pooled).saturating_mul(patch(&self.inputs[1].layout.shape))
            }
            Primitive::ConvInputGrad(_) => 2 * count(1) * patch(&self.inputs[0].layout.shape),
            Primitive::ConvWeightGrad(_) => 2 * count(1) * patch(&self.outputs[0].layout.shape),
            Primitive::MaxPool(window) => {
                results.saturating_mul((window.kernel[0] * window.kernel[1]) as u64)
            }
            Primitive::Resample { taps, .. } => {
                2 * results / taps.len().max(1) as u64
                    * taps.iter().map(Vec::len).sum::<usize>() as u64
            }
            // That of a usual ten sweeps.
            Primitive::Eigen => 90 * count(0) * last(&self.inputs[0].layout.shape),
            Primitive::Softmax(_) | Primitive::Normalize(_) => 5 * results,
            Primitive::Reduce { .. }
            | Primitive::Scan(_)
            | Primitive::Top(_)
            | Primitive::MaxPoolGrad(_) => count(0),
            Primitive::Scatter(Some(_)) => count(2),
            Primitive::Scatter(None)
            | Primitive::Concat { .. }
            | Primitive::Gather { .. }
            | Primitive::Exchange(_)
            | Primitive::Random { .. } => 0,
        }
    }

    /// Each element that it reads or writes, once.
    pub fn bytes(&self, plan: &Plan) -> u64 {
        let sizes = self.operands().map(|it| {
            let distinct =
                it.layout.axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size });
            let code = plan.constant(it).and_then(|it| Some(it.coded()?.code));
            code.unwrap_or(it.dtype.into()).size_bytes(distinct.product()) as u64
        });
        let mut sizes: Vec<u64> = sizes.collect();
        if let Primitive::Gather { .. } = self.primitive {
            sizes[0] = sizes[0].min(sizes[2]);
        }
        if self.is_in_place() {
            (sizes[0], sizes[3]) = (0, sizes[2]);
        }
        sizes.iter().sum()
    }

    /// A word for what it does.
    pub fn kind(&self) -> &'static str {
        match &self.primitive {
            it if self.inputs.len() == 1 && *it == Primitive::copy(self.inputs[0].dtype) => "copy",
            Primitive::Map(_) => "elementwise",
            Primitive::Reduce { .. } => "reduce",
            Primitive::Softmax(_) => "softmax",
            Primitive::Normalize(_) => "normalize",
            Primitive::Scan(_) => "scan",
            Primitive::Top(_) => "sort",
            Primitive::MatMul(..) => "matmul",
            Primitive::Attention(_) => "attention",
            Primitive::Conv(..) => "conv",
            Primitive::Integer(Integer { conv: None, .. }) => "integer matmul",
            Primitive::Integer(_) => "integer conv",
            Primitive::ConvInputGrad(_) => "conv input gradient",
            Primitive::ConvWeightGrad(_) => "conv weight gradient",
            Primitive::MaxPool(_) => "max pool",
            Primitive::MaxPoolGrad(_) => "max pool gradient",
            Primitive::Concat { .. } => "concat",
            Primitive::Gather { .. } => "gather",
            Primitive::Scatter(_) => "scatter",
            Primitive::Resample { .. } => "resample",
            Primitive::Eigen => "eigen",
            Primitive::Random { .. } => "random",
            Primitive::Exchange(_) => "exchange",
        }
    }
}
