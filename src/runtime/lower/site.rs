//! One node, as a lowering rule sees it. An input that the rule leaves unread is an error.

use anyhow::{Context, Result, bail, ensure};

use super::attributes::{Attributes, to_size};
use super::operators::rule_for;
use super::{Deferred, Lowering, Mode, Share, Unsupported};
use crate::runtime::graph::{Node, Role, Subgraph};
use crate::runtime::program::{Builder, Primitive, Type, Value};
use crate::runtime::random;
use crate::runtime::tensor::{DType, Tensor};

pub struct Site<'a, 'l> {
    lowering: &'l mut Lowering<'a>,
    pub attributes: Attributes<'a>,
    /// Of the operator's domain.
    pub version: i64,
    node: &'a Node,
    inputs: Vec<Option<Value>>,
    inputs_read: usize,
    outputs: Vec<Option<Value>>,
}

/// Rules mostly write, so a site is also its builder.
impl std::ops::Deref for Site<'_, '_> {
    type Target = Builder;
    fn deref(&self) -> &Builder {
        &self.lowering.b
    }
}

impl std::ops::DerefMut for Site<'_, '_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.lowering.b
    }
}

impl<'a, 'l> Site<'a, 'l> {
    pub fn new(lowering: &'l mut Lowering<'a>, node: &'a Node) -> Result<Self> {
        let inputs = node
            .inputs
            .iter()
            .map(|name| (!name.is_empty()).then(|| lowering.value(name)).transpose());
        Ok(Self {
            inputs: inputs.collect::<Result<_>>()?,
            version: *lowering
                .opsets
                .0
                .get(&node.domain)
                .context("the model does not give its opset")?,
            attributes: Attributes::of(node),
            outputs: vec![None; node.outputs.len()],
            inputs_read: 0,
            lowering,
            node,
        })
    }

    /// Returns each output with its name.
    pub fn lower(mut self) -> Result<Vec<(&'a str, Value)>> {
        let first = rule_for(self.node).context("the operator is not supported")?(&mut self)?;
        self.set_output(0, first);
        self.attributes.finish()?;
        if let Some(index) =
            (self.inputs_read..self.inputs.len()).find(|&it| self.inputs[it].is_some())
        {
            bail!(Unsupported(format!("its input {} is not supported", index + 1)));
        }
        let named = self.node.outputs.iter().zip(self.outputs).filter(|(name, _)| !name.is_empty());
        let unsupported = |name| Unsupported(format!("its output {name:?} is not supported"));
        named
            .map(|(name, value)| Ok((name.as_str(), value.with_context(|| unsupported(name))?)))
            .collect()
    }

    /// What `make` gives, or gave an earlier node with the same `description`. It may read no
    /// attribute or input of the node.
    pub fn shared(
        &mut self,
        description: String,
        make: impl FnOnce(&mut Builder) -> Result<Value>,
    ) -> Result<Value> {
        if let Some(&value) = self.lowering.shared.get(&description) {
            return Ok(value);
        }
        let value = make(self)?;
        self.lowering.shared.insert(description, value);
        Ok(value)
    }

    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    /// The rule returns the first.
    pub fn set_output(&mut self, index: usize, value: Value) {
        if let Some(output) = self.outputs.get_mut(index) {
            *output = Some(value);
        }
    }

    /// Sets all the outputs, and returns the first.
    pub fn give(&mut self, values: impl IntoIterator<Item = Value>) -> Result<Value> {
        let values: Vec<Value> = values.into_iter().collect();
        values.iter().enumerate().for_each(|(index, &value)| self.set_output(index, value));
        values.first().copied().context("it has no outputs")
    }

    pub fn optional(&mut self, index: usize) -> Option<Value> {
        self.inputs_read = self.inputs_read.max(index + 1);
        self.inputs.get(index).copied().flatten()
    }

    pub fn input(&mut self, index: usize) -> Result<Value> {
        self.optional(index).with_context(|| format!("input {} is missing", index + 1))
    }

    /// For a rule that goes on as another operator's. The node must have that input.
    pub fn replace_input(&mut self, index: usize, value: Option<Value>) {
        if let Some(input) = self.inputs.get_mut(index) {
            *input = value;
        }
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&mut self) -> Result<[Value; N]> {
        let mut inputs = [self.input(0)?; N];
        for (index, input) in inputs.iter_mut().enumerate() {
            *input = self.input(index)?;
        }
        Ok(inputs)
    }

    /// At least one.
    pub fn all_inputs(&mut self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Fails if there is an input at any of these places.
    pub fn refuse_inputs(&mut self, places: impl IntoIterator<Item = usize>) -> Result<()> {
        for index in places {
            ensure!(
                self.optional(index).is_none(),
                Unsupported(format!("its input {} is not supported", index + 1))
            );
        }
        Ok(())
    }

    /// The shape of `x`, which must have `N` axes.
    pub fn dims<const N: usize>(&self, x: Value) -> Result<[usize; N]> {
        self.shape(x)
            .try_into()
            .or_else(|shape| bail!("it needs a tensor of {N} axes, not {shape:?}"))
    }

    /// An input whose elements shape the program, such as a list of axes.
    pub fn known(&mut self, index: usize) -> Result<Option<Tensor>> {
        let Some(value) = self.optional(index) else { return Ok(None) };
        Ok(Some(
            self.work_out(value)?
                .ok_or_else(|| Deferred::Shape(self.node.inputs[index].clone()))?,
        ))
    }

    /// An input of an operator that is worked out here and now, since its shape depends on data.
    pub fn data(&mut self, index: usize) -> Result<Tensor> {
        let value = self.input(index)?;
        Ok(self.work_out(value)?.ok_or_else(|| Deferred::Data(self.node.inputs[index].clone()))?)
    }

    pub fn known_ints(&mut self, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.known(index)?.map(|known| known.to_vec()))
    }

    pub fn known_sizes(&mut self, index: usize) -> Result<Vec<usize>> {
        self.input(index)?;
        let sizes = self.known_ints(index)?.into_iter().flatten();
        sizes.map(|size| to_size(&self.node.inputs[index], size)).collect()
    }

    pub fn known_size(&mut self, index: usize) -> Result<usize> {
        match self.known_sizes(index)?[..] {
            [size] => Ok(size),
            _ => bail!("input {} must be a single number", index + 1),
        }
    }

    pub fn known_number(&mut self, index: usize) -> Result<Option<f64>> {
        match self.known(index)?.map(|known| known.to_vec()).as_deref() {
            None => Ok(None),
            Some(&[number]) => Ok(Some(number)),
            _ => bail!("input {} must be a single number", index + 1),
        }
    }

    /// A list that was an attribute until opset `since` made it the input at `index`.
    pub fn moved_ints(&mut self, name: &str, index: usize, since: i64) -> Result<Option<Vec<i64>>> {
        match self.version < since {
            true => Ok(self.attributes.ints(name)?.map(<[i64]>::to_vec)),
            false => self.known_ints(index),
        }
    }

    /// The attribute `axis`, as an axis of `x`.
    pub fn axis(&mut self, x: Value, default: i64) -> Result<usize> {
        resolve_axis(self.attributes.int("axis")?.unwrap_or(default), self.rank(x))
    }

    /// Writes `subgraph` in place, and returns its outputs.
    pub fn inline(&mut self, subgraph: &'a Subgraph, inputs: &[Value]) -> Result<Vec<Value>> {
        let (wanted, given) = (subgraph.inputs.len(), inputs.len());
        ensure!(wanted == given, "its subgraph takes {wanted} inputs, not {given}");
        let outer = (!inputs.is_empty()).then(|| self.lowering.values.clone());
        self.lowering
            .values
            .extend(subgraph.inputs.iter().map(String::as_str).zip(inputs.iter().copied()));
        let written = subgraph.nodes.iter().try_for_each(|node| self.lowering.node(node));
        let outputs = written
            .and_then(|()| subgraph.outputs.iter().map(|it| self.lowering.value(it)).collect());
        for name in subgraph.nodes.iter().flat_map(|node| &node.outputs) {
            self.lowering.values.remove(name.as_str());
        }
        self.lowering.values = outer.unwrap_or_else(|| std::mem::take(&mut self.lowering.values));
        outputs
            .map_err(|error| if error.is::<Deferred>() { Deferred::Control.into() } else { error })
    }

    /// Whether the graph must become one program, as it must to have a gradient.
    pub fn is_whole(&self) -> bool {
        !matches!(self.lowering.mode, Mode::Inference { .. })
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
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

    /// Uniform in `[0, 1)`, and new at each training step. `draw` tells a node's draws apart.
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
        let stream = self.lowering.nodes_done + (draw << 32);
        let per_sample = |it: Share| shape.iter().product::<usize>() / it.count.max(1);
        let first = self.share().map_or(0, |it| it.first * per_sample(it)) as u32;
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

/// Negative axes count from the end.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&resolved), "there is no axis {axis} among {rank}");
    Ok(resolved as usize)
}

pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let resolved = axes.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    ensure!(
        (0..resolved.len()).all(|at| !resolved[..at].contains(&resolved[at])),
        "the axes {axes:?} repeat"
    );
    Ok(resolved)
}
