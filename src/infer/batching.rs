//! How many samples run at once, and how their answers are told apart.

use crate::model::Model;
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::program::Type;
use crate::runtime::tensor::Tensor;

/// Small samples run faster together: this is 128 of MNIST's, which stay in the cache.
const BATCH_VALUES: usize = 128 * 28 * 28;
/// A token counts as the many numbers that it becomes.
const VALUES_PER_TOKEN: usize = 64;
pub const MAX_BATCH: usize = 128;

/// For so many `samples`, each of which has these `inputs`.
pub fn size(
    model: &Model,
    batch_axis: Option<&Dim>,
    inputs: impl IntoIterator<Item = Type>,
    samples: usize,
) -> usize {
    if let Some(&Dim::Fixed(size)) = batch_axis {
        return size.max(1);
    }
    let is_per_sample = |output: &ValueInfo| output.dims().first() == batch_axis;
    let may_share = model.graph.as_ref().is_some_and(|graph| {
        // These take one range for the whole batch, so an answer would depend on the other samples.
        let mixes = graph.all_nodes().iter().any(|it| it.op_type.starts_with("DynamicQuantize"));
        !mixes
            && (model.card.training.is_some()
                || (batch_axis != Some(&Dim::Unknown) && graph.outputs.iter().all(is_per_sample)))
    });
    // A score for every token of a vocabulary leaves room for one passage.
    if !may_share || model.card.generating().is_some() {
        return 1;
    }
    let values = |it: Type| it.count() * if it.dtype.is_float() { 1 } else { VALUES_PER_TOKEN };
    let values: usize = inputs.into_iter().map(values).sum();
    samples.min(BATCH_VALUES / values.max(1)).clamp(1, MAX_BATCH)
}

/// The `outputs` of a batch, for each sample in it. `None` if they have no axis for the batch.
pub fn per_sample(outputs: Vec<Tensor>, batch: usize) -> Option<Vec<Vec<Tensor>>> {
    if batch == 1 {
        return Some(vec![outputs]);
    }
    let sample = |at| outputs.iter().map(|it| it.view(it.layout().sliced(0, at, 1))).collect();
    let has_batch_axis = outputs.iter().all(|output| output.shape().first() == Some(&batch));
    has_batch_axis.then(|| (0..batch).map(sample).collect())
}
