//! One node, as a lowering rule sees it. An input that the rule leaves unread is an error.

mod known;
mod modes;

use anyhow::{Context, Result, bail, ensure};

use super::attributes::Attributes;
use super::operators::rule_for;
use super::{Deferred, Lowering, Unsupported};
use crate::runtime::graph::{Node, Subgraph};
use crate::runtime::program::{Builder, Value};
use crate::runtime::tensor::{MAX_RANK, element_count};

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
        let inputs: Vec<Option<Value>> = inputs.collect::<Result<_>>()?;
        // Rules count on these limits, which the builder checks only of what it computes.
        for &input in inputs.iter().flatten() {
            element_count(&lowering.b.shape(input))?;
        }
        lowering.b.check_length()?;
        Ok(Self {
            inputs,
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

    /// The attribute `axis`, as an axis of `x`.
    pub fn axis(&mut self, x: Value, default: i64) -> Result<usize> {
        resolve_axis(self.attributes.int("axis")?.unwrap_or(default), self.rank(x))
    }

    /// Writes `subgraph` in place, and returns its outputs.
    pub fn inline(&mut self, subgraph: &'a Subgraph, inputs: &[Value]) -> Result<Vec<Value>> {
        let (wanted, given) = (subgraph.inputs.len(), inputs.len());
        ensure!(wanted == given, "its subgraph takes {wanted} inputs, not {given}");
        let made = subgraph.nodes.iter().flat_map(|node| &node.outputs);
        let own = subgraph.inputs.iter().chain(made).map(String::as_str);
        let hidden =
            Vec::from_iter(own.map(|name| (name, self.lowering.values.get(name).copied())));
        self.lowering
            .values
            .extend(subgraph.inputs.iter().map(String::as_str).zip(inputs.iter().copied()));
        let written = subgraph.nodes.iter().try_for_each(|node| self.lowering.node(node));
        let outputs = written
            .and_then(|()| subgraph.outputs.iter().map(|it| self.lowering.value(it)).collect());
        for (name, outer) in hidden {
            match outer {
                Some(value) => self.lowering.values.insert(name, value),
                None => self.lowering.values.remove(name),
            };
        }
        outputs
            .map_err(|error| if error.is::<Deferred>() { Deferred::Control.into() } else { error })
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }
}

/// Negative axes count from the end.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&resolved), "there is no axis {axis} among {rank}");
    Ok(resolved as usize)
}

pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(axes.len() <= MAX_RANK, "{} axes are more than the {MAX_RANK} allowed", axes.len());
    let resolved = axes.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    ensure!(
        (0..resolved.len()).all(|at| !resolved[..at].contains(&resolved[at])),
        "the axes {axes:?} repeat"
    );
    Ok(resolved)
}
