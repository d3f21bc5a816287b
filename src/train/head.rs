//! Gives a model a new last layer, for other classes or numbers than it was made for.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use crate::formats::sw::Init;
use crate::model::{Model, Recipe};
use crate::runtime::graph::{Attribute, Dim, NamedTensor, Node, Role};
use crate::runtime::tensor::Tensor;

/// How many times as fast as the rest a new layer learns: rates that are gentle enough for trained
/// layers would hardly move it. Ten times, but to no more than Adam's usual rate.
pub fn haste(recipe: &Recipe) -> f64 {
    (1e-3 / recipe.optimizer.lr).clamp(1.0, 10.0)
}

/// These may follow the last layer, and do not depend on its width.
const PASSING: [&str; 15] = [
    "Cast",
    "Dropout",
    "Flatten",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "AveragePool",
    "Identity",
    "LogSoftmax",
    "ReduceMean",
    "Relu",
    "Sigmoid",
    "Softmax",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];
/// Small weights leave the layers below alone until the new one has learnt something.
const START: Init = Init::Normal { mean: 0.0, std: 0.001 };

/// These keep an output within a range, where a quantity need not lie.
const BOUNDING: [&str; 4] = ["LogSoftmax", "Relu", "Sigmoid", "Softmax"];

#[derive(Clone, Copy, PartialEq)]
pub enum Gives {
    Scores,
    Quantities,
}

/// Whether it is of a family, and ends in an embedding.
pub fn is_missing(model: &Model) -> bool {
    let first = model.graph.as_ref().and_then(|it| it.outputs.first());
    model.card.family.is_some() && first.is_some_and(|it| it.name == "embedding")
}

/// Makes scores for `classes`, from an embedding of `width`, its only output. Returns the names of
/// the new tensors, as does the next.
pub fn add(model: &mut Model, [width, classes]: [usize; 2], seed: u64) -> Result<Vec<String>> {
    let Model { graph: Some(graph), tensors, .. } = model else { bail!("it has no graph") };
    graph.outputs.truncate(1);
    let mut source = graph.outputs[0].name.clone();
    // Of unit length, it would take a long time to give large scores.
    for node in graph
        .nodes
        .iter()
        .rev()
        .filter(|it| ["Identity", "LpNormalization"].contains(&&*it.op_type))
    {
        if node.outputs[0] == source {
            source.clone_from(&node.inputs[0]);
        }
    }
    graph.outputs[0].name.clone_from(&source);
    graph.prune(|_| false);
    let uses = graph.use_counts();
    tensors.retain(|name, _| uses.contains_key(name.as_str()));
    let (names, output) =
        (["classifier.weight", "classifier.bias"].map(String::from), &mut graph.outputs[0]);
    for (name, (init, shape)) in
        names.iter().zip([(START, &[classes, width][..]), (Init::Fill(0.0), &[classes])])
    {
        tensors.insert(
            name.clone(),
            NamedTensor {
                tensor: init.tensor(output.dtype, shape, seed, name),
                role: Role::Parameter,
            },
        );
    }
    output.name = "logits".into();
    output.shape.iter_mut().flat_map(|it| it.last_mut()).for_each(|it| *it = Dim::Fixed(classes));
    graph.nodes.push(Node {
        name: "classifier".into(),
        op_type: "Gemm".into(),
        inputs: [&[source][..], &names].concat(),
        outputs: vec!["logits".into()],
        attributes: [("transB".into(), Attribute::Int(1))].into(),
        ..Node::default()
    });
    Ok(names.into())
}

pub fn replace(
    model: &mut Model,
    [old, new]: [usize; 2],
    gives: Gives,
    seed: u64,
) -> Result<Vec<String>> {
    let Model { graph: Some(graph), tensors, .. } = model else { bail!("it has no graph") };
    let uses = HashMap::<String, usize>::from_iter(
        graph.use_counts().into_iter().map(|(name, count)| (name.into(), count)),
    );
    let output = graph.outputs.first_mut().context("it has no output")?;
    let axis =
        output.shape.iter_mut().flatten().skip(1).filter(|it| **it == Dim::Fixed(old)).last();
    axis.into_iter().for_each(|it| *it = Dim::Fixed(new));
    // One output for each sample may have lost its axis.
    let flat = output.shape.as_mut().filter(|it| it.len() == 1);
    let is_flat = flat.map(|it| it.push(Dim::Fixed(new))).is_some();

    let (mut value, mut fresh) = (output.name.clone(), Vec::new());
    // A tensor that other nodes read stays for them.
    let mut renew = |name: &mut String, make: &dyn Fn(&Tensor, &str) -> Option<NamedTensor>| {
        let made = make(&tensors.get(name)?.tensor, name)?;
        while uses.get(name).is_some_and(|&it| it > 1) {
            name.push_str(".new");
        }
        fresh.extend((made.role == Role::Parameter).then(|| name.clone()));
        tensors.insert(name.clone(), made);
        Some(())
    };
    let resized = |axis: Option<usize>, init: Init| {
        move |tensor: &Tensor, name: &str| {
            let mut shape = tensor.shape().to_vec();
            let axis = axis.or(shape.iter().rposition(|&it| it == old))?;
            *shape.get_mut(axis).filter(|it| **it == old)? = new;
            Some(NamedTensor {
                tensor: init.tensor(tensor.dtype(), &shape, seed, name),
                role: Role::Parameter,
            })
        }
    };
    let target_shape = |tensor: &Tensor| {
        let mut sizes = tensor.to_vec::<i64>();
        *sizes.iter_mut().skip(1).rfind(|it| **it == old as i64)? = new as i64;
        Some(Tensor::new(tensor.shape(), sizes))
    };
    // Weights may reach their product through a transposition.
    let mut weights: Option<(String, usize)> = None;
    for node in graph.nodes.iter_mut().rev().filter(|it| !it.outputs.is_empty()) {
        if let Some((name, axis)) = &weights {
            if node.outputs[0] == *name
                && node.op_type == "Transpose"
                && renew(&mut node.inputs[0], &resized(Some(1 - axis), START)).is_some()
            {
                return Ok(fresh);
            }
            continue;
        }
        if node.outputs[0] != value || node.inputs.is_empty() {
            continue;
        }
        let stand_in = match &*node.op_type {
            it if BOUNDING.contains(&it) && (gives == Gives::Quantities || old == 1) => {
                Some("Identity")
            }
            "Squeeze" | "Reshape" if is_flat => Some("Flatten"),
            _ => None,
        };
        if let Some(op_type) = stand_in {
            (node.op_type, node.attributes) = (op_type.into(), Default::default());
            node.inputs.truncate(1);
        }
        let (mut next, is_transposed) =
            (0, node.attributes.get("transB") == Some(&Attribute::Int(1)));
        match (&*node.op_type, &mut node.inputs[..]) {
            ("Gemm" | "MatMul" | "Conv", [_, weight, bias @ ..]) => {
                let axis = usize::from(node.op_type != "Conv" && !is_transposed);
                bias.iter_mut().for_each(|it| _ = renew(it, &resized(None, Init::Fill(0.0))));
                if renew(weight, &resized(Some(axis), START)).is_some() {
                    return Ok(fresh);
                }
                weights = Some((weight.clone(), axis));
            }
            ("Add", inputs @ [_, _]) => {
                let bias = (0..2)
                    .find(|&it| renew(&mut inputs[it], &resized(None, Init::Fill(0.0))).is_some());
                next = 1 - bias.context("it ends in a sum of several layers")?;
            }
            ("Reshape", [_, sizes]) => {
                _ = renew(sizes, &|it, _| {
                    Some(NamedTensor { tensor: target_shape(it)?, role: Role::Constant })
                })
            }
            (other, _) if PASSING.contains(&other) => {}
            (other, _) => bail!("it ends in {other}, and not in a linear layer or a convolution"),
        }
        value = node.inputs[next].clone();
    }
    bail!("the weights of its last layer cannot be found")
}
