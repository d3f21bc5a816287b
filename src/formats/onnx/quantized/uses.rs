//! Finds the products and the lookups that can read a quantized matrix as it is.

use std::collections::{HashMap, HashSet};

use super::holds;
use crate::model::Stored;
use crate::runtime::graph::{Attribute, Graph, Node};
use crate::runtime::tensor::DType;

/// A node that one of the operators on blocks can stand for.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub node: &'a Node,
    /// The axis of the matrix that the node sums over, or that it picks whole rows along.
    pub depth: usize,
}

/// The uses of each matrix.
pub fn uses<'a>(model: &'a Stored, graph: &'a Graph) -> HashMap<&'a str, Vec<Use<'a>>> {
    let nodes = Vec::from_iter(
        graph.all_nodes().into_iter().filter(|it| it.domain.is_empty() && it.outputs.len() == 1),
    );
    let is_matrix = |name: &str| {
        model.entries.get(name).is_some_and(|it| {
            holds(it) && it.shape.len() == 2 && matches!(it.dtype, DType::F32 | DType::F16)
        })
    };
    let flips = nodes.iter().filter(|it| {
        it.op_type == "Transpose"
            && it.attributes.values().all(|it| *it == Attribute::Ints(vec![1, 0]))
    });
    let flips = HashMap::<&str, &str>::from_iter(
        flips.filter_map(|it| Some((&*it.outputs[0], &**it.inputs.first()?))),
    );
    // Those belong with standard nodes, which a runtime joins into a product of bytes.
    let static_inputs = graph.all_nodes().into_iter().filter(|it| it.op_type == "DequantizeLinear");
    let static_inputs = HashSet::<&String>::from_iter(static_inputs.flat_map(|it| &it.outputs));
    let mut found = HashMap::<_, Vec<_>>::new();
    for node in nodes {
        let is_plain =
            |name: &str| node.attributes.get(name).is_none_or(|it| *it == Attribute::Float(1.0));
        let (name, depth) = match (&*node.op_type, &node.inputs[..]) {
            ("Gather", [table, _]) if number(node, "axis") == 0 => (table, 1),
            (_, [x, ..]) if static_inputs.contains(x) => continue,
            ("MatMul", [_, weights]) => (weights, 0),
            ("Gemm", [_, weights, ..])
                if number(node, "transA") == 0 && is_plain("alpha") && is_plain("beta") =>
            {
                (weights, usize::from(number(node, "transB") != 0))
            }
            _ => continue,
        };
        let (name, depth) = flips.get(&**name).map_or((&**name, depth), |&it| (it, 1 - depth));
        let is_bias = |it: &String| {
            model
                .entries
                .get(it)
                .is_some_and(|it| it.shape == [model.entries[name].shape[1 - depth]])
        };
        if is_matrix(name) && node.inputs.get(2).is_none_or(is_bias) {
            found.entry(name).or_default().push(Use { node, depth });
        }
    }
    found
}

fn number(node: &Node, name: &str) -> i64 {
    if let Some(&Attribute::Int(it)) = node.attributes.get(name) { it } else { 0 }
}
