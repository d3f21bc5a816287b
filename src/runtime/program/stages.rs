//! Cuts a program into the stages of a pipeline, one for each rank.
//!
//! Every rank cuts the same program and keeps its own stage. A value that another stage reads is
//! sent as soon as it is computed, and received where it is first needed. Sending never waits, and
//! all ranks keep the program's order, so none can wait for a rank that waits for it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::exchanges::receipt;
use super::{Exchange, Instruction, Op, Primitive, Program, Value};

/// The stage of each node.
pub type Stages = HashMap<Arc<str>, usize>;

/// Gives each of `count` stages a run of the nodes in `forward`, with about the same arithmetic.
/// `None` if fewer nodes than that have a product to compute.
pub fn balance(forward: &Program, count: usize) -> Option<Stages> {
    let (mut nodes, mut places) = (Vec::<(Arc<str>, usize)>::new(), HashMap::new());
    for it in forward.instructions.iter().filter(|it| !it.inputs.is_empty()) {
        let shape = |index: usize| &forward.type_of(it.inputs[index]).shape;
        let depth = match it.op {
            Op::Compute(Primitive::MatMul(..)) => shape(0)[shape(0).len() - 1],
            Op::Compute(Primitive::Conv(conv, _)) => {
                shape(1)[1..].iter().chain(conv.pool.iter().flatten()).product()
            }
            _ => 0,
        };
        let place = *places.entry(it.node.clone()).or_insert_with(|| {
            nodes.push((it.node.clone(), 0));
            nodes.len() - 1
        });
        nodes[place].1 += depth * forward.type_of(it.outputs[0]).count();
    }
    let mut layers_left = nodes.iter().filter(|it| it.1 > 0).count();
    (layers_left >= count).then_some(())?;
    let mut work_left: usize = nodes.iter().map(|it| it.1).sum();
    let (mut stage, mut load) = (0, 0);
    let stages = nodes.into_iter().map(|(node, work)| {
        let stages_left = count - stage;
        let is_full =
            load + work / 2 > (load + work_left) / stages_left || layers_left < stages_left;
        if work > 0 && load > 0 && stages_left > 1 && is_full {
            (stage, load) = (stage + 1, 0);
        }
        (load, work_left, layers_left) =
            (load + work, work_left - work, layers_left - usize::from(work > 0));
        (node, stage)
    });
    Some(stages.collect())
}

/// The stage that keeps each updated tensor: the others' copies go stale.
pub type Keepers = BTreeMap<String, usize>;

/// Leaves the stage `own` of `program`. Its outputs stay only if that computes them. `keepers` are
/// those of the other programs that use the same tensors, and are returned with this one's.
pub fn keep(program: &mut Program, stages: &Stages, own: usize, mut keepers: Keepers) -> Keepers {
    let mut homes = homes(program, stages);
    for (name, value) in &program.updates {
        if let Some(home) = &mut homes[value.index()] {
            *home = *keepers.entry(name.clone()).or_insert(*home);
        }
    }
    for it in &program.instructions {
        if let Op::Stored(name) = &it.op {
            homes[it.outputs[0].index()] = keepers.get(name).copied();
        }
    }
    // What has no home is computed by each stage that needs it.
    let mut readers = vec![BTreeSet::new(); homes.len()];
    let all = BTreeSet::from_iter(stages.values().copied());
    for value in program.results().filter(|it| homes[it.index()].is_none()) {
        readers[value.index()] = all.clone();
    }
    let mut workers = vec![BTreeSet::new(); program.instructions.len()];
    for (it, workers) in program.instructions.iter().zip(&mut workers).rev() {
        *workers = match homes[it.outputs[0].index()] {
            Some(home) => [home].into(),
            None => it.outputs.iter().flat_map(|y| readers[y.index()].iter().copied()).collect(),
        };
        it.inputs.iter().for_each(|x| readers[x.index()].extend(workers.iter().copied()));
    }

    let (mut received, mut tags) = (HashSet::new(), HashMap::<Value, usize>::new());
    for (it, workers) in std::mem::take(&mut program.instructions).into_iter().zip(workers) {
        let travels = |y: &&Value| {
            homes[y.index()].is_some_and(|home| readers[y.index()].iter().any(|&it| it != home))
        };
        let travellers = Vec::from_iter(it.outputs.iter().filter(travels).copied());
        for &value in &travellers {
            tags.insert(value, tags.len());
        }
        if !workers.contains(&own) {
            continue;
        }
        let exchange = |exchange, inputs: &[Value], output| {
            Instruction::new(
                Op::Compute(Primitive::Exchange(exchange)),
                inputs,
                output,
                it.node.clone(),
            )
        };
        for &x in &it.inputs {
            if let Some(from) = homes[x.index()].filter(|&home| home != own && received.insert(x)) {
                program.instructions.push(exchange(
                    Exchange::Receive { from, tag: tags[&x] },
                    &[],
                    x,
                ));
            }
        }
        program.instructions.push(it.clone());
        for y in travellers {
            for &to in readers[y.index()].iter().filter(|&&it| it != own) {
                let sent = program.add_value(receipt());
                program.instructions.push(exchange(
                    Exchange::Send { to, tag: tags[&y] },
                    &[y],
                    sent,
                ));
            }
        }
    }
    program.outputs.retain(|it| homes[it.index()].is_none_or(|home| home == own));
    program.updates.retain(|(name, _)| keepers.get(name).is_none_or(|&home| home == own));
    keepers
}

/// The stage that computes each value. Views and sources have none. What belongs to no node, as
/// the optimizer does, goes where its largest input is.
fn homes(program: &Program, stages: &Stages) -> Vec<Option<usize>> {
    let mut homes = vec![None; program.types.len()];
    // As the homes, but a view has that of its source. With the size of that source.
    let mut origins: Vec<Option<(usize, usize)>> = vec![None; program.types.len()];
    for Instruction { op, inputs, outputs, node } in &program.instructions {
        let largest = inputs
            .iter()
            .filter_map(|x| origins[x.index()])
            .max_by_key(|&(size, stage)| (size, usize::MAX - stage));
        for y in outputs {
            if let Op::Compute(_) = op {
                let size = program.type_of(*y).count();
                // A broadcast scalar, such as the factor of clipping, is no reason to move a tensor.
                let near = largest.filter(|it| it.0 >= size).map(|it| it.1);
                homes[y.index()] = stages.get(node).copied().or(near);
                origins[y.index()] = homes[y.index()].map(|home| (size, home));
            } else {
                origins[y.index()] = largest;
            }
        }
    }
    for (_, value) in &program.updates {
        homes[value.index()] = origins[value.index()].map(|it| it.1);
    }
    homes
}
