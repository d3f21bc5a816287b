//! `If`, `Loop` and `Scan`: each pass through a subgraph is a run of its segments.

use anyhow::{Context, Result, bail, ensure};

use super::{Runner, Scope, bind};
use crate::runtime::Session;
use crate::runtime::graph::{Dim, Node, Subgraph};
use crate::runtime::lower::{Attributes, resolve_axis};
use crate::runtime::program::Type;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::{DType, Scalar, Tensor, element_count};

/// Of all the loops and scans in one run together, since they may nest.
const MAX_PASSES: usize = 10_000_000;

/// A node being run.
struct Control<'a, 'r> {
    runner: &'r mut Runner<'a>,
    session: &'r mut Session,
    attributes: Attributes<'a>,
    inputs: Vec<Option<Tensor>>,
    /// The values around the node that its subgraphs read.
    outer: Scope<'a>,
}

impl<'a> Runner<'a> {
    pub(super) fn control(
        &mut self,
        session: &mut Session,
        node: &'a Node,
        scope: &Scope<'a>,
    ) -> Result<Vec<Tensor>> {
        let inputs = node
            .inputs
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.look_up(name, scope)).transpose());
        let inputs = inputs.collect::<Result<_>>()?;
        let outer = node
            .reads()
            .into_iter()
            .filter_map(|name| Some((name, scope.get(name)?.clone())))
            .collect();
        let is_batched = self.graph.opsets.0.get("") < Some(&9);
        let mut it =
            Control { runner: self, session, attributes: Attributes::of(node), inputs, outer };
        let outputs = match node.op_type.as_str() {
            "If" => it.branch(),
            "Loop" => it.repeat(),
            _ if is_batched => it.scan_each_sequence(),
            _ => it.scan(it.required(0)?),
        }?;
        it.attributes.finish()?;
        ensure!(outputs.len() >= node.outputs.len(), "its subgraph gives too few outputs");
        Ok(outputs)
    }
}

fn check_passes(passes: i128) -> Result<()> {
    ensure!(
        passes <= MAX_PASSES as i128,
        "the model's loops make more than the {MAX_PASSES} passes allowed"
    );
    Ok(())
}

/// Whether the body of a loop gives its condition back as it came, so that only the count can end it.
fn keeps_condition(body: &Subgraph) -> bool {
    let (given, returned) = (body.inputs.get(1), body.outputs.first());
    let passes_it_on = |it: &Node| {
        it.op_type == "Identity" && (it.inputs.first(), it.outputs.first()) == (given, returned)
    };
    given == returned || body.nodes.iter().any(passes_it_on)
}

fn single(tensor: &Tensor) -> Result<Scalar> {
    tensor
        .scalars()
        .next()
        .filter(|_| tensor.count() == 1)
        .context("a condition or a count must be a single value")
}

/// The `index`th along `axis`, without that axis.
fn slice(tensor: &Tensor, axis: usize, index: usize) -> Tensor {
    let mut layout = tensor.layout().sliced(axis, index, 1);
    layout.shape.remove(axis);
    layout.strides.remove(axis);
    tensor.view(layout)
}

/// With 0 for each size that is not stated.
fn declared_type(body: &Subgraph, name: &str) -> Type {
    let declared = body.declared.iter().find(|it| it.name == name);
    let dims = declared.iter().flat_map(|it| it.dims());
    let shape = dims.map(|dim| if let Dim::Fixed(size) = dim { *size } else { 0 }).collect();
    Type { dtype: declared.map_or(DType::F32, |it| it.dtype), shape }
}

/// Joins along a new `axis` what `body` gave as its output `index` in each pass.
fn stack(parts: &[Tensor], axis: i64, body: &Subgraph, index: usize) -> Result<Tensor> {
    let of = parts.first().map_or_else(|| declared_type(body, &body.outputs[index]), Type::of);
    ensure!(
        parts.iter().all(|it| Type::of(it) == of),
        "{:?} changes its shape from pass to pass",
        body.outputs[index]
    );
    let shape = [&[parts.len()], &of.shape[..]].concat();
    ensure_room(element_count(&shape)? * of.dtype.size_bytes())?;
    let bytes = parts.iter().map(Tensor::bytes).collect::<Vec<_>>().concat();
    let stacked = Tensor::from_bytes(of.dtype, &shape, bytes.into())?;
    let mut order: Vec<usize> = (1..=of.shape.len()).collect();
    order.insert(resolve_axis(axis, of.shape.len() + 1)?, 0);
    Ok(stacked.view(stacked.layout().permuted(&order)))
}

impl<'a> Control<'a, '_> {
    /// The inputs from the `first` on.
    fn required(&self, first: usize) -> Result<Vec<Tensor>> {
        self.inputs.iter().skip(first).map(|it| it.clone().context("an input is missing")).collect()
    }

    fn count_passes(&mut self, passes: usize) -> Result<()> {
        self.runner.passes += passes;
        check_passes(self.runner.passes as i128)
    }

    fn call(&mut self, body: &'a Subgraph, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        ensure!(
            inputs.len() == body.inputs.len(),
            "its subgraph takes {} inputs, not {}",
            body.inputs.len(),
            inputs.len()
        );
        let (mut scope, outputs) =
            (self.outer.clone(), body.outputs.iter().map(String::as_str).collect::<Vec<_>>());
        bind(&mut scope, &body.inputs, inputs);
        self.runner.run_nodes(self.session, &body.nodes, &outputs, scope)
    }

    fn branch(&mut self) -> Result<Vec<Tensor>> {
        let (yes, no) =
            (self.attributes.graph("then_branch")?, self.attributes.graph("else_branch")?);
        let condition = single(self.required(0)?.first().context("it has no condition")?)?;
        self.call(if condition.is_true() { yes } else { no }, Vec::new())
    }

    fn repeat(&mut self) -> Result<Vec<Tensor>> {
        let (body, mut carried) = (self.attributes.graph("body")?, self.required(2)?);
        let [count, condition] = [0, 1].map(|index| self.inputs.get(index).cloned().flatten());
        let count = count.as_ref().map(single).transpose()?.map_or(i128::MAX, Scalar::to_int);
        let mut goes_on = condition.unwrap_or(Tensor::filled(DType::Bool, &[], 1.0));
        let kept = 1 + carried.len();
        let mut collected =
            vec![
                Vec::new();
                body.outputs.len().checked_sub(kept).context("its body gives too few outputs")?
            ];
        if keeps_condition(body) && single(&goes_on)?.is_true() {
            check_passes(count)?;
        }
        for pass in (0_i64..).take_while(|&pass| i128::from(pass) < count) {
            if !single(&goes_on)?.is_true() {
                break;
            }
            self.count_passes(1)?;
            carried =
                self.call(body, [vec![Tensor::new(&[], vec![pass]), goes_on], carried].concat())?;
            collected.iter_mut().zip(carried.split_off(kept)).for_each(|(all, one)| all.push(one));
            goes_on = carried.remove(0);
        }
        let stacked =
            collected.iter().zip(kept..).map(|(parts, index)| stack(parts, 0, body, index));
        carried.into_iter().map(Ok).chain(stacked).collect()
    }

    fn scan(&mut self, mut states: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (body, scanned) =
            (self.attributes.graph("body")?, self.attributes.count("num_scan_inputs", None)?);
        let kept = states
            .len()
            .checked_sub(scanned)
            .filter(|&it| it <= body.outputs.len())
            .context("its inputs do not fit its body")?;
        let mut list = |name| {
            let list = self.attributes.ints(name)?.unwrap_or_default();
            anyhow::Ok(move |at: usize| list.get(at).copied().unwrap_or(0))
        };
        let (input_axis, input_direction, old_direction) =
            (list("scan_input_axes")?, list("scan_input_directions")?, list("directions")?);
        let (output_axis, output_direction) =
            (list("scan_output_axes")?, list("scan_output_directions")?);
        let sequences = states.split_off(kept);
        let axes = sequences
            .iter()
            .enumerate()
            .map(|(at, it)| resolve_axis(input_axis(at), it.shape().len()));
        let axes = axes.collect::<Result<Vec<_>>>()?;
        let steps = sequences[0].shape()[axes[0]];
        ensure!(
            (0..scanned).all(|at| sequences[at].shape()[axes[at]] == steps),
            "its sequences differ in length"
        );

        self.count_passes(steps)?;
        let mut collected = vec![Vec::new(); body.outputs.len() - kept];
        for step in 0..steps {
            let place = |at| {
                if [input_direction(at), old_direction(at)] == [0, 0] {
                    step
                } else {
                    steps - 1 - step
                }
            };
            states.extend((0..scanned).map(|at| slice(&sequences[at], axes[at], place(at))));
            states = self.call(body, states)?;
            collected.iter_mut().zip(states.split_off(kept)).for_each(|(all, one)| all.push(one));
        }
        for (at, mut parts) in collected.into_iter().enumerate() {
            if output_direction(at) != 0 {
                parts.reverse();
            }
            states.push(stack(&parts, output_axis(at), body, kept + at)?);
        }
        Ok(states)
    }

    /// In opset 8 everything has a batch axis, after an input for the sequences' lengths.
    fn scan_each_sequence(&mut self) -> Result<Vec<Tensor>> {
        let (inputs, body) = (self.required(1)?, self.attributes.graph("body")?);
        let batch = inputs.first().and_then(|it| it.shape().first().copied());
        let Some(batch) = batch.filter(|&it| {
            self.inputs[0].is_none()
                && inputs.iter().all(|input| input.shape().first() == Some(&it))
        }) else {
            bail!("it needs one batch of sequences of one length");
        };
        self.count_passes(batch)?;
        let mut collected = vec![Vec::new(); body.outputs.len()];
        for sequence in 0..batch {
            let outputs = self.scan(inputs.iter().map(|it| slice(it, 0, sequence)).collect())?;
            collected.iter_mut().zip(outputs).for_each(|(all, one)| all.push(one));
        }
        collected.iter().enumerate().map(|(index, parts)| stack(parts, 0, body, index)).collect()
    }
}
