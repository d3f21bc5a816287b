//! How many samples run at once, and how their answers are told apart.

use crate::model::Model;
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::program::Type;
use crate::runtime::tensor::{DType, Tensor};

/// Small samples run faster together: this is 128 of MNIST's, which stay in the cache.
const BATCH_VALUES: usize = 128 * 28 * 28;
/// Likewise for tokens, each of which becomes many numbers.
pub const BATCH_TOKENS: usize = 512;
/// Scores for a whole vocabulary are so many that they decide instead.
pub const BATCH_OUTPUTS: usize = 1 << 22;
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
    let (mut values, mut tokens, mut longest) = (0, 0, 1);
    for it in inputs {
        match it.dtype.is_float() || it.dtype == DType::U8 {
            true => values += it.count(),
            // Masks and positions are of the same tokens.
            false => tokens = tokens.max(it.count()),
        }
        longest = it.shape.into_iter().fold(longest, usize::max);
    }
    // An axis that an output leaves open is taken to follow the inputs' longest.
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { longest };
    let count = |it: &ValueInfo| it.dims().iter().skip(1).map(size).fold(1, usize::saturating_mul);
    let outputs = model.graph.iter().flat_map(|it| &it.outputs).map(count).fold(1, usize::max);
    let bounds =
        [BATCH_VALUES / values.max(1), BATCH_TOKENS / tokens.max(1), BATCH_OUTPUTS / outputs];
    bounds.into_iter().fold(samples, usize::min).clamp(1, MAX_BATCH)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::graph::Graph;

    #[test]
    fn a_large_vocabulary_makes_the_batch_small() {
        let [batch, length] = ["N", "T"].map(|it| Dim::Symbolic(it.into()));
        let size_for = |vocabulary| {
            let shape = Some(vec![batch.clone(), length.clone(), Dim::Fixed(vocabulary)]);
            let outputs = vec![ValueInfo { name: "scores".into(), dtype: DType::F32, shape }];
            let model =
                Model { graph: Some(Graph { outputs, ..Graph::default() }), ..Model::default() };
            size(&model, Some(&batch), [Type::new(DType::I64, &[1, 64])], 1000)
        };
        assert_eq!([256, 30_000, 150_000].map(size_for), [8, 2, 1]);
    }
}
