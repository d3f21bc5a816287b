//! What a rule does differently in training: random numbers, and the statistics of a batch.

use anyhow::Result;

use super::Site;
use crate::runtime::graph::Role;
use crate::runtime::lower::{Lowering, Mode, PASS, Share};
use crate::runtime::program::{Primitive, Type, Value};
use crate::runtime::random;
use crate::runtime::tensor::{DType, Tensor, element_count};

impl Site<'_, '_> {
    /// Whether the graph must become one program, as it must to have a gradient.
    pub fn is_whole(&self) -> bool {
        !matches!(self.lowering.mode, Mode::Inference { .. })
    }

    pub fn is_training(&self) -> bool {
        self.share().is_some()
    }

    fn share(&self) -> Option<Share> {
        if let Mode::Training { share, .. } = self.lowering.mode { Some(share) } else { None }
    }

    /// The mean over `axes`, of which the batch's is one, with the samples of other ranks too.
    pub fn batch_mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let mean = self.mean(x, axes)?;
        let Some(Share { count, pooled: Some(total), .. }) = self.share() else { return Ok(mean) };
        self.scale(mean, count as f64 / total as f64).and_then(|it| self.sum_over_ranks(it))
    }

    /// Uniform in `[0, 1)`, and new at each training step or pass of a loop. `draw` tells a node's draws apart.
    pub fn noise(&mut self, shape: &[usize], draw: u64) -> Result<Value> {
        let own_seed = self
            .attributes
            .optional_float("seed")
            .or_else(|_| self.attributes.int("seed").map(|it| it.map(|it| it as f64)))?;
        let mut fixed = |seed: u64| {
            let bytes = self.node.outputs.iter().flat_map(|name| name.bytes());
            let key = own_seed.map_or_else(
                || bytes.fold(seed, |key, byte| random::key(key, byte.into())),
                f64::to_bits,
            );
            self.lowering.b.constant(Tensor::new(&[], vec![key as i64]))
        };
        let key = match self.lowering.mode {
            Mode::Training { key, .. } => key,
            Mode::Inference { seed } => fixed(seed),
            Mode::Evaluation => fixed(0),
        };
        let pass = self.lowering.values.get(PASS).copied();
        let key = pass.map_or(Ok(key), |pass| self.add(key, pass))?;
        let stream = self.lowering.nodes_done + (draw << 32);
        let count = element_count(shape)?;
        let first = self.share().map_or(0, |it| it.first * (count / it.count.max(1))) as u32;
        self.compute(Primitive::Random { stream, first }, &[key], Type::new(DType::F32, shape))
    }

    /// Whether this is training, and input `index` is state for it to keep up.
    pub fn tracks(&self, index: usize) -> bool {
        let named = self.lowering.tensors.get(&self.node.inputs[index]);
        self.is_training() && named.is_some_and(|named| named.role == Role::State)
    }

    /// Moves the state at input `index` towards `observed`.
    pub fn track(&mut self, index: usize, observed: Value, keep: f64) -> Result<()> {
        let (name, stored) = (&self.node.inputs[index], self.input(index)?);
        let Lowering { b, updated, .. } = &mut *self.lowering;
        let latest = b.widen(updated.get(name).copied().unwrap_or(stored))?;
        let observed = b.reshape(observed, &b.shape(stored))?;
        let blended = b.blend(latest, observed, keep)?;
        let blended = b.cast(blended, b.dtype(stored))?;
        updated.insert(name.clone(), blended);
        b.update(name, blended);
        Ok(())
    }
}
