//! A model's parameters, bits and operators, from its headers alone.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::model::{Entry, Stored};
use crate::runtime::graph::{Attribute, Graph, Role};

/// Without a graph, every tensor counts. With one, integer matrices do too, as quantized weights.
pub fn parameters(model: &Stored) -> usize {
    let packed = model
        .graph
        .iter()
        .flat_map(Graph::all_nodes)
        .filter(|it| it.op_type == "MatMulNBits")
        .filter_map(|node| {
            let [Attribute::Int(k), Attribute::Int(n)] =
                [node.attributes.get("K")?, node.attributes.get("N")?]
            else {
                return None;
            };
            Some((node.inputs.get(1)?, usize::try_from(k.checked_mul(*n)?).ok()?))
        });
    let packed: HashMap<&String, usize> = packed.collect();
    let nodes = model
        .graph
        .iter()
        .flat_map(Graph::all_nodes)
        .filter(|it| ["MatMulNBits", "DequantizeLinear"].contains(&&*it.op_type));
    let zero_points: BTreeSet<&String> = nodes.flat_map(|it| it.inputs.iter().skip(2)).collect();
    let is_quantized = |name: &String, it: &Entry| {
        it.shape.len() >= 2
            && it.encoding.code.bits() <= 8
            && it.type_name() != "bool"
            && !zero_points.contains(&name)
    };
    let weights = model.entries.iter().filter(|(name, it)| {
        model.graph.is_none() || it.role == Role::Parameter || is_quantized(name, it)
    });
    weights
        .map(|(name, it)| packed.get(name).map_or(it.count(), |&count| count.min(8 * it.count())))
        .sum()
}

/// With scales, zero points, indices and whatever else the weights come with.
pub fn bits_per_weight(model: &Stored) -> Option<f64> {
    let counted = model.entries.values().filter(|it| it.refusal().is_none());
    let (size_bytes, count) = (counted.map(|it| it.file_bytes).sum::<usize>(), parameters(model));
    (count > 0).then(|| 8.0 * size_bytes as f64 / count as f64)
}

/// The most used first.
pub fn operators(graph: &Graph) -> Vec<(String, usize)> {
    let mut counts = BTreeMap::new();
    for node in graph.all_nodes() {
        *counts
            .entry(format!("{}.{}", node.domain, node.op_type).trim_start_matches('.').to_owned())
            .or_insert(0) += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts
}
