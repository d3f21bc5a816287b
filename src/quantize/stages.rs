//! Cuts a large model into *stages* of a layer or so, of which one is in memory at a time.
//!
//! A stage's outputs are the next one's inputs. Between two, each batch waits in a temporary file.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;

use crate::formats::spool::Spool;
use crate::model::{Entry, Model};
use crate::runtime::graph::{Graph, ValueInfo};
use crate::runtime::lower::infer_types;
use crate::runtime::program::Type;
use crate::runtime::tensor::Tensor;

/// A model with fewer weights is one stage. Tests cut even theirs.
const MIN_CUT_WEIGHTS: usize = if cfg!(test) { 1 << 12 } else { 1 << 25 };
/// A stage has at least this share of those.
const MIN_STAGE_WEIGHTS: usize = MIN_CUT_WEIGHTS / 16;

pub fn is_large(model: &Model) -> bool {
    model.tensors.values().map(|it| it.tensor.count()).sum::<usize>() >= MIN_CUT_WEIGHTS
}

/// In order. `inputs` are any that `model` takes. Unless `may_cut`, there is one.
pub fn of(model: &Model, inputs: &[Tensor], may_cut: bool) -> Result<Vec<Graph>> {
    let whole = model.graph()?;
    if !may_cut || !is_large(model) {
        return Ok(vec![whole.clone()]);
    }
    let (types, _) =
        infer_types(whole, &model.tensors, &Vec::from_iter(inputs.iter().map(Type::of)));
    // What depends on both the inputs and the weights is *carried*. Any stage works out the rest anew.
    let mut from_inputs = HashSet::<&str>::from_iter(whole.inputs.iter().map(|it| &*it.name));
    let mut from_weights = HashMap::<&str, usize>::from_iter(
        model.tensors.iter().map(|(name, it)| (&**name, it.tensor.count())),
    );
    from_weights.retain(|name, _| model.tensors[*name].tensor.shape().len() > 1);
    let (mut last_reads, mut weights) = (HashMap::new(), Vec::new());
    for (index, node) in whole.nodes.iter().enumerate() {
        let reads = node.reads();
        let varies = reads.iter().any(|it| from_inputs.contains(it));
        let own = reads.iter().filter_map(|it| from_weights.get(it).copied()).reduce(|a, b| a + b);
        from_inputs.extend(node.outputs.iter().map(String::as_str).filter(|_| varies));
        from_weights.extend(own.into_iter().flat_map(|own| {
            node.outputs.iter().map(move |it| (&**it, if varies { 0 } else { own }))
        }));
        last_reads.extend(reads.into_iter().map(|it| (it, index)));
        weights.push(own.filter(|_| varies).unwrap_or(0));
    }
    last_reads.extend(whole.outputs.iter().map(|it| (&*it.name, usize::MAX)));

    let (mut cuts, mut live, mut since, mut left) =
        (Vec::new(), BTreeSet::new(), 0, weights.iter().sum::<usize>());
    for (index, node) in whole.nodes.iter().enumerate() {
        live.extend(
            node.outputs
                .iter()
                .map(String::as_str)
                .filter(|it| from_inputs.contains(it) && from_weights.contains_key(it)),
        );
        live.retain(|it| last_reads.get(it) > Some(&index));
        (since, left) = (since + weights[index], left - weights[index]);
        if let Some((&name, of)) = live.first().and_then(|it| types.get_key_value(it))
            && live.len() == 1
            && since.min(left) >= MIN_STAGE_WEIGHTS
        {
            cuts.push(ValueInfo { name: name.into(), dtype: of.dtype, shape: None });
            since = 0;
        }
    }

    // From the last to the first, since each hands on the model's inputs that later ones read.
    let mut stages: Vec<Graph> = Vec::new();
    for cut in cuts.into_iter().rev().map(Some).chain([None]) {
        let outputs = stages.last().map_or(&whole.outputs, |it| &it.inputs).clone();
        let mut stage = Graph { outputs, ..whole.clone() };
        if let Some(cut) = &cut {
            stage.nodes.retain(|it| !it.outputs.contains(&cut.name));
        }
        stage.prune(|_| false);
        let used = HashSet::<String>::from_iter(stage.use_counts().into_keys().map(String::from));
        stage.inputs.retain(|it| cut.is_none() || used.contains(&it.name));
        stage.inputs.extend(cut);
        stages.push(stage);
    }
    stages.reverse();
    Ok(stages)
}

/// The values that some batches have come to between two stages.
pub struct Held {
    spool: Spool,
    batches: Vec<Vec<Entry>>,
}

impl Held {
    pub fn new() -> Result<Self> {
        Ok(Self { spool: Spool::new()?, batches: Vec::new() })
    }

    pub fn push(&mut self, tensors: Vec<Tensor>) -> Result<()> {
        let kept =
            tensors.into_iter().map(|it| self.spool.keep(&Entry::of(it))).collect::<Result<_>>()?;
        self.batches.push(kept);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.batches.len()
    }

    pub fn get(&self, batch: usize) -> Result<Vec<Tensor>> {
        self.batches[batch].iter().map(Entry::decoded).collect()
    }
}
