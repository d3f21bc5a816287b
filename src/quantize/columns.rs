//! Cuts a file of tensors into samples. Unlike training, it needs no target, and one input may serve
//! for all samples.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use crate::data::TARGET;
use crate::runtime::graph::{Dim, Graph, ValueInfo};
use crate::runtime::lower::check_inputs;
use crate::runtime::program::Type;
use crate::runtime::tensor::Tensor;

pub struct Columns {
    /// One for each of the model's.
    pub inputs: Vec<Column>,
    pub classes: Option<Column>,
    /// Whether several samples may go in one batch.
    pub may_share: bool,
    pub count: usize,
}

/// The values of one input for all samples.
pub struct Column {
    /// Its first axis is for the samples, unless one serves for all.
    all: Tensor,
    /// Of one sample, as the model takes it.
    pub of: Type,
}

impl Columns {
    pub fn new(found: Vec<(String, Tensor)>, graph: &Graph) -> Result<Self> {
        let mut found = BTreeMap::from_iter(found);
        let target =
            graph.inputs.iter().all(|it| it.name != TARGET).then(|| found.remove(TARGET)).flatten();
        let (held, is_alone) = (
            Vec::from_iter(found.keys().cloned()).join(", "),
            graph.inputs.len() == 1 && found.len() == 1,
        );
        let inputs = graph.inputs.iter().map(|info| {
            let tensor =
                if is_alone { found.pop_first().map(|it| it.1) } else { found.remove(&info.name) };
            Column::new(
                info,
                tensor.with_context(|| {
                    format!("it has no tensor for the input {info}, only [{held}]")
                })?,
            )
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let count = inputs.iter().map(Column::count).max().unwrap_or(0);
        ensure!(count > 0, "it holds no samples");
        if let Some((info, short)) =
            graph.inputs.iter().zip(&inputs).find(|it| it.1.count() > 1 && it.1.count() != count)
        {
            bail!(
                "it holds {} samples of {:?}, but {count} of another input",
                short.count(),
                info.name
            );
        }
        // A fixed first axis may be that of time, so its rows stay together, and those left over go.
        let own_rows = inputs[0].of.shape.first().map_or(1, |&it| it.max(1));
        let target = target.map(|it| match it.shape().first() {
            Some(rows) if rows / own_rows == count => {
                it.view(it.layout().sliced(0, 0, count * own_rows))
            }
            _ => it,
        });
        let rows = target.as_ref().and_then(|it| it.shape().first().copied()).unwrap_or(count);
        ensure!(rows % count == 0, "it holds {count} samples, but {rows} rows of {TARGET:?}");
        let classes = target
            .filter(|it| it.count() >= count && it.scalars().all(|it| it.to_f64().fract() == 0.0));
        let classes = classes.and_then(|it| {
            let (dtype, shape) = (it.dtype(), Some(vec![Dim::Fixed(it.count() / count)]));
            Column::new(
                &ValueInfo { name: TARGET.into(), dtype, shape },
                it.reshaped(&[it.count()]),
            )
            .ok()
        });
        let batch_axis = graph.inputs[0].dims().first().filter(|it| matches!(it, Dim::Symbolic(_)));
        let may_share = batch_axis.is_some()
            && graph.inputs.iter().chain(&graph.outputs).all(|it| it.dims().first() == batch_axis)
            && inputs.iter().all(|it| it.of.shape.first() == Some(&1));
        Ok(Self { inputs, classes, may_share, count })
    }
}

impl Column {
    /// A sample is a row, or as many rows as the model fixes, or an index of an axis that it lacks.
    fn new(info: &ValueInfo, tensor: Tensor) -> Result<Self> {
        let (shape, mut one) = (tensor.shape(), tensor.shape().to_vec());
        let rows = match info.dims().first() {
            _ if info.shape.as_ref().is_some_and(|it| it.len() + 1 == shape.len()) => {
                one.remove(0);
                None
            }
            Some(&Dim::Fixed(size @ 1..)) => Some(size),
            _ => Some(1),
        };
        one.iter_mut().zip(rows).for_each(|(size, rows)| *size = rows.min(*size));
        let is_alike = tensor.dtype().is_float() == info.dtype.is_float();
        let of = Type::new(if is_alike { info.dtype } else { tensor.dtype() }, &one);
        check_inputs(std::slice::from_ref(info), std::slice::from_ref(&of)).or_else(|_| {
            bail!("the model takes {info}, but it holds {} {shape:?}; put the samples along the first axis", tensor.dtype())
        })?;
        let count = tensor.count() / of.count().max(1);
        let whole = tensor.reshaped(&[tensor.count()]);
        let all = whole
            .view(whole.layout().sliced(0, 0, count * of.count()))
            .reshaped(&[count, of.count()]);
        Ok(Self { all, of })
    }

    fn count(&self) -> usize {
        self.all.shape()[0]
    }

    pub fn bytes(&self, sample: usize) -> Vec<u8> {
        if self.count() == 0 {
            return Vec::new();
        }
        let row = self.all.view(self.all.layout().sliced(0, sample % self.count(), 1));
        let bytes = row.cast(self.of.dtype).bytes().to_vec();
        // Reading a page maps those around it too.
        self.all.release();
        bytes
    }

    pub fn join(&self, samples: &[usize]) -> Result<Tensor> {
        let mut shape = self.of.shape.clone();
        shape.iter_mut().take(1).for_each(|it| *it *= samples.len());
        let bytes = Vec::from_iter(samples.iter().map(|&it| self.bytes(it))).concat();
        Tensor::from_bytes(self.of.dtype, &shape, bytes.into())
    }
}
