//! `If`, `Loop` and `Scan`: each pass through a subgraph is a run of its segments.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::{Binding, Runner, Scope, bind};
use crate::runtime::Session;
use crate::runtime::graph::{Dim, Node, Subgraph};
use crate::runtime::lower::{Attributes, PASS, draws, resolve_axis};
use crate::runtime::program::Type;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::{DType, Scalar, Tensor, element_count};

/// Of all the loops and scans in one run together, since they may nest.
const MAX_PASSES: usize = 10_000_000;
/// A larger tensor may be a broadcast, which comparing would spell out.
const MAX_COMPARED: usize = 1 << 24;

/// A node being run.
struct Control<'a, 'r> {
    runner: &'r mut Runner<'a>,
    session: &'r mut Session,
    attributes: Attributes<'a>,
    inputs: Vec<Option<Tensor>>,
    /// The values around the node that its subgraphs read.
    outer: Scope<'a>,
    /// Whether they may draw random numbers.
    draws: bool,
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
        let mut it = Control {
            runner: self,
            session,
            attributes: Attributes::of(node),
            inputs,
            outer,
            draws: draws(node),
        };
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

/// Those inputs of a loop's body that its condition depends on, in this pass or a later one.
fn deciding_inputs(body: &Subgraph) -> Vec<usize> {
    let mut sources: HashMap<&str, Vec<&str>> = HashMap::new();
    for node in &body.nodes {
        let mut reads = node.reads();
        // Random numbers change with the pass, as its count does.
        reads.extend(body.inputs.first().filter(|_| draws(node)).map(String::as_str));
        sources.extend(node.outputs.iter().map(|it| (it.as_str(), reads.clone())));
    }
    // The first input counts the passes, and each of the rest is an output of the pass before.
    let carried = body.inputs.iter().skip(1).zip(&body.outputs);
    sources.extend(carried.map(|(input, output)| (input.as_str(), vec![output.as_str()])));
    let (mut reached, mut pending) =
        (HashSet::new(), Vec::from_iter(body.outputs.first().map(String::as_str)));
    while let Some(name) = pending.pop() {
        if reached.insert(name) {
            pending.extend(sources.get(name).into_iter().flatten());
        }
    }
    (0..body.inputs.len()).filter(|&it| reached.contains(body.inputs[it].as_str())).collect()
}

/// Whether a pass has changed nothing that could end its loop. Each list holds the body's inputs.
fn is_stuck(body: &Subgraph, before: &[Tensor], after: &[Tensor]) -> bool {
    // By their bits, since NaN is what a search that never settles often holds.
    let is_same = |(a, b): (&Tensor, &Tensor)| {
        Type::of(a) == Type::of(b) && a.count() <= MAX_COMPARED && a.bytes() == b.bytes()
    };
    deciding_inputs(body)
        .into_iter()
        .all(|it| before.get(it).zip(after.get(it)).is_some_and(is_same))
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
        self.runner.calls += 1;
        if self.draws {
            let tensor = Tensor::new(&[], vec![self.runner.calls]);
            scope.insert(PASS, Binding { tensor, is_fixed: false });
        }
        self.runner.run_nodes(self.session, &body.nodes, &outputs, scope)
    }

    fn branch(&mut self) -> Result<Vec<Tensor>> {
        let (yes, no) =
            (self.attributes.graph("then_branch")?, self.attributes.graph("else_branch")?);
        let condition = single(self.required(0)?.first().context("it has no condition")?)?;
        self.call(if condition.is_true() { yes } else { no }, Vec::new())
    }

    fn repeat(&mut self) -> Result<Vec<Tensor>> {
        let (body, carried) = (self.attributes.graph("body")?, self.required(2)?);
        let [count, condition] = [0, 1].map(|index| self.inputs.get(index).cloned().flatten());
        let count = count.as_ref().map(single).transpose()?.map_or(i128::MAX, Scalar::to_int);
        let goes_on = condition.unwrap_or(Tensor::filled(DType::Bool, &[], 1.0));
        let kept = 1 + carried.len();
        let mut collected =
            vec![
                Vec::new();
                body.outputs.len().checked_sub(kept).context("its body gives too few outputs")?
            ];
        let counter = |pass: usize| Tensor::new(&[], vec![pass as i64]);
        let mut state = [vec![counter(0), goes_on], carried].concat();
        for pass in (0_usize..).take_while(|&pass| (pass as i128) < count) {
            if !single(&state[1])?.is_true() {
                break;
            }
            self.count_passes(1)?;
            let before =
                (count > MAX_PASSES as i128 && (pass + 1).is_power_of_two()).then(|| state.clone());
            state = self.call(body, state)?;
            collected.iter_mut().zip(state.split_off(kept)).for_each(|(all, one)| all.push(one));
            state.insert(0, counter(pass + 1));
            if before.is_some_and(|it| is_stuck(body, &it, &state)) && single(&state[1])?.is_true()
            {
                check_passes(count)?;
            }
        }
        let stacked =
            collected.iter().zip(kept..).map(|(parts, index)| stack(parts, 0, body, index));
        state.into_iter().skip(2).map(Ok).chain(stacked).collect()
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
