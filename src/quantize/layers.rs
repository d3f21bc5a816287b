//! Which tensors of a model are weights to quantize, and why the others are not.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::scheme::Axes;
use crate::model::{Entry, Statistics, Stored};
use crate::runtime::graph::{Attribute, Graph, Node};
use crate::runtime::program::MAX_INTEGER_DEPTH;
use crate::runtime::tensor::DType;

pub struct Layer {
    pub name: String,
    pub axes: Axes,
    /// The nodes that have it as their second factor, if other runtimes can give them static scales.
    /// An index is among the graph's own nodes.
    pub products: Vec<usize>,
    /// Whether one of those multiplies it by an input of the model.
    pub is_first: bool,
}

#[derive(Default)]
pub struct Survey {
    pub layers: Vec<Layer>,
    /// The other tensors, each with the reason.
    pub left: BTreeMap<String, String>,
}

/// Whether `node` belongs to a model that is quantized already.
pub fn is_quantized(node: &Node) -> bool {
    ["Quantize", "quantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention"]
        .iter()
        .any(|it| node.op_type.contains(it))
}

/// The axes of the input at `index`, which has `rank` of them, if `node` takes it as weights.
pub fn axes_in(node: &Node, index: usize, rank: usize) -> Option<Axes> {
    let number =
        |name: &str| if let Some(&Attribute::Int(it)) = node.attributes.get(name) { it } else { 0 };
    let (last, before) = (rank.checked_sub(1)?, rank.checked_sub(2)?);
    let (depth, channel) = match (&*node.op_type, index) {
        ("MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm", 0 | 1) => {
            let is_transposed = number(["transA", "transB"][index]) != 0;
            if (index == 1) == is_transposed { (last, before) } else { (before, last) }
        }
        ("Attention", 1) if !node.domain.is_empty() => (before, last),
        ("Conv" | "FusedConv", 1) => (1, 0),
        ("ConvTranspose", 1) => (0, 1),
        ("RNN" | "GRU" | "LSTM", 1 | 2) => (last, before),
        ("Gather", 0) if number("axis") == 0 => (last, 0),
        ("EmbedLayerNormalization", 2..=4) => (last, 0),
        ("Einsum", _) => einsum_axes(node, index).filter(|it| it.0.max(it.1) < rank)?,
        _ => return None,
    };
    Some(Axes { depth, channel })
}

fn einsum_axes(node: &Node, index: usize) -> Option<(usize, usize)> {
    let Attribute::String(equation) = node.attributes.get("equation")? else { return None };
    let (given, result) = equation.split_once("->").filter(|_| node.inputs.len() == 2)?;
    let own = given.split(',').nth(index).filter(|it| !it.contains('.'))?.trim();
    Some((own.rfind(|it| !result.contains(it))?, own.rfind(|it| result.contains(it))?))
}

/// The tensor that `value` is, perhaps transposed or cast, with the stored axis of each of its own.
pub fn source<'a>(
    model: &'a Stored,
    producers: &HashMap<&str, &'a Node>,
    mut value: &'a str,
) -> Option<(&'a str, Vec<usize>)> {
    let mut transposes = Vec::new();
    while !model.entries.contains_key(value) {
        let node = producers.get(value)?;
        match &*node.op_type {
            "Transpose" => transposes.push(node.attributes.get("perm")),
            "Identity" => {}
            "Cast" if matches!(node.attributes.get("to"), Some(&Attribute::Int(to)) if DType::from_onnx_code(to).is_some_and(DType::is_float)) =>
                {}
            _ => return None,
        }
        value = node.inputs.first()?;
    }
    let mut axes = Vec::from_iter(0..model.entries[value].shape.len());
    for order in transposes.into_iter().rev() {
        axes = match order {
            Some(Attribute::Ints(order)) => {
                order.iter().map(|&it| axes.get(it as usize).copied()).collect::<Option<_>>()?
            }
            _ => axes.into_iter().rev().collect(),
        };
    }
    Some((value, axes))
}

/// Those of the last matrix product.
pub fn last_weights<'a>(model: &'a Stored, graph: &'a Graph) -> Option<&'a str> {
    let last = graph.nodes.iter().rfind(|it| ["MatMul", "Gemm"].contains(&&*it.op_type))?;
    Some(source(model, &producers(graph), last.inputs.get(1)?)?.0)
}

/// Gives the constants that are added to the result of a node, by itself or by the next.
pub fn biases<'a>(model: &'a Stored, graph: &'a Graph) -> impl Fn(&Node) -> Vec<Entry> + 'a {
    let (producers, mut sums) = (producers(graph), HashMap::<_, Vec<_>>::new());
    for sum in graph.nodes.iter().filter(|it| it.op_type == "Add") {
        sum.inputs.iter().for_each(|it| sums.entry(it).or_default().push(sum));
    }
    move |node| {
        let sums = node.outputs.iter().filter_map(|it| sums.get(it)).flatten();
        let terms = node.inputs.get(2).into_iter().chain(sums.flat_map(|it| &it.inputs));
        terms.filter_map(|it| constant(model, &producers, it)).collect()
    }
}

/// The one that `name` has its values from.
fn constant<'a>(
    model: &Stored,
    producers: &HashMap<&str, &'a Node>,
    mut name: &'a str,
) -> Option<Entry> {
    while !model.entries.contains_key(name) {
        let maker = producers.get(name)?;
        match (&*maker.op_type, maker.attributes.get("value")) {
            ("Constant", Some(Attribute::Tensor(it))) => return Some(Entry::of(it.clone())),
            ("Cast" | "Expand" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze", _) => {
                name = maker.inputs.first()?
            }
            _ => return None,
        }
    }
    Some(model.entries[name].clone())
}

pub fn producers(graph: &Graph) -> HashMap<&str, &Node> {
    graph
        .all_nodes()
        .into_iter()
        .flat_map(|node| node.outputs.iter().map(move |it| (&**it, node)))
        .collect()
}

/// Why `entry` cannot be quantized, whatever reads it.
pub fn objection(entry: &Entry) -> Result<Option<&'static str>> {
    Ok(Some(match entry {
        _ if !entry.encoding.dtype().is_float() || entry.encoding.code.is_complex() => {
            "it is not of real floats"
        }
        _ if entry.shape.len() < 2 => "it has fewer than two axes",
        _ if entry.count() == 0 => "it is empty",
        _ => match Statistics::of(entry.pieces()?) {
            it if it.nan + it.inf > 0 => "it holds NaN or infinity",
            it if it.max.max(-it.min) > 1e30 => "it holds values as large as a mask's",
            _ => return Ok(None),
        },
    }))
}

/// `kept` are to stay as they are.
pub fn survey(model: &Stored, kept: &BTreeSet<String>) -> Result<Survey> {
    let (mut found, mut readers) = (HashMap::<&str, (Layer, bool)>::new(), HashMap::new());
    if let Some(graph) = &model.graph {
        let (producers, mut unfit) = (producers(graph), BTreeSet::new());
        for (at, node) in graph.all_nodes().into_iter().enumerate() {
            for (index, input) in node.inputs.iter().enumerate() {
                let Some((name, order)) = source(model, &producers, input) else { continue };
                readers.insert(name, &node.op_type);
                let Some(own) = axes_in(node, index, order.len()) else { continue };
                let (axes, is_table) = (
                    Axes { depth: order[own.depth], channel: order[own.channel] },
                    node.op_type == "Gather",
                );
                let new = Layer { name: name.into(), axes, products: Vec::new(), is_first: false };
                let (layer, is_only_table) = found.entry(name).or_insert((new, is_table));
                // Rows can be picked from any blocks, but a product is fast only along its own.
                if *is_only_table && !is_table {
                    (layer.axes, *is_only_table) = (axes, false);
                }
                let shape = &model.entries[name].shape;
                let is_too_deep =
                    shape.iter().product::<usize>() > MAX_INTEGER_DEPTH * shape[axes.channel];
                if !is_table
                    && (axes != layer.axes
                        || is_too_deep
                        || (node.op_type == "MatMul" && shape.len() > 2))
                {
                    unfit.insert(name);
                }
                let is_product = index == 1 && ["Conv", "Gemm", "MatMul"].contains(&&*node.op_type);
                layer.products.extend((is_product && at < graph.nodes.len()).then_some(at));
                layer.is_first |= is_product
                    && node.op_type != "Conv"
                    && graph.inputs.iter().any(|it| it.name == node.inputs[0]);
            }
        }
        found
            .iter_mut()
            .filter(|it| unfit.contains(it.0))
            .for_each(|(_, (layer, _))| layer.products.clear());
    }
    let mut survey = Survey::default();
    for (name, entry) in model.in_order() {
        let layer = match &model.graph {
            Some(_) => found.remove(&**name).map(|it| it.0),
            None => Some(Layer {
                name: name.clone(),
                axes: usual_axes(&entry.shape),
                products: Vec::new(),
                is_first: false,
            }),
        };
        let is_output = model.graph.iter().flat_map(|it| &it.outputs).any(|it| it.name == *name);
        let reason = match (objection(entry)?, layer, readers.get(&**name)) {
            _ if kept.contains(name) => "--keep names it".into(),
            (Some(reason), ..) => reason.into(),
            _ if is_output => "it is an output".into(),
            (_, Some(layer), _) => {
                survey.layers.push(layer);
                continue;
            }
            (_, _, Some(op_type)) => format!("{op_type} reads it, not as a layer's weights"),
            _ => "nothing reads it".into(),
        };
        survey.left.insert(name.clone(), reason);
    }
    Ok(survey)
}

/// As PyTorch stores weights: the channels first, and a window's few taps after the depth.
fn usual_axes(shape: &[usize]) -> Axes {
    let last = shape.len().saturating_sub(1);
    let is_window = shape.len() > 2 && shape[last] < super::scheme::USUAL_BLOCK;
    Axes {
        depth: if is_window { 1 } else { last },
        channel: shape[..last].iter().position(|&it| it > 1).unwrap_or(0),
    }
}
