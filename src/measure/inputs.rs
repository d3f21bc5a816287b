//! Makes up tensors that a model will accept, from its inputs' names and what reads them.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};

use super::shapes::{mentions, sequence_length};
use crate::model::Model;
use crate::runtime::graph::{Attribute, Node, ValueInfo};
use crate::runtime::random;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::{DType, Scalar, Tensor, element_count};

const SAMPLE_RATE: usize = 16_000;
/// Operators whose output holds elements of their first input.
const CARRIERS: [&str; 13] = [
    "Cast",
    "Concat",
    "DequantizeLinear",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filling {
    Same(usize),
    /// Counts up along the last axis.
    CountFrom(usize),
    /// Random whole numbers.
    Below(usize),
    /// Random, from 0 to 1, where every function is defined.
    Fractions,
    /// Random, from -1 to 1.
    Signed,
}

/// One for each input of the graph: the one in `given`, or else one that is made up.
pub fn complete(
    model: &Model,
    shapes: &[Vec<usize>],
    mut given: BTreeMap<String, Tensor>,
    seed: u64,
) -> Result<Vec<Tensor>> {
    let graph = model.graph()?;
    let (nodes, inputs) = (graph.all_nodes(), || graph.inputs.iter().zip(shapes));
    let sequence = sequence_length(&graph.inputs, shapes);
    let mask = inputs().find(|(it, _)| it.name == "attention_mask");
    let total = mask.and_then(|(_, shape)| shape.last().copied()).or(sequence);
    let past = total.zip(sequence).map_or(0, |(total, new)| total.saturating_sub(new));
    let longest = total.or(shapes.first().and_then(|it| it.iter().max().copied())).unwrap_or(1);
    let tensors = (0..).zip(inputs()).map(|(stream, (input, shape))| {
        given.remove(&input.name).map(Ok).unwrap_or_else(|| {
            let filling = filling(input, rows_indexed(model, &nodes, &input.name), past, longest);
            filled(input.dtype, shape, filling, random::key(seed, stream))
                .with_context(|| format!("the input {:?}", input.name))
        })
    });
    tensors.collect()
}

fn filling(input: &ValueInfo, rows: Option<usize>, past: usize, longest: usize) -> Filling {
    let is = |words: &[&str]| mentions(&input.name, words);
    match (input.dtype, rows) {
        // PyTorch's padding masks mark what to leave out.
        _ if is(&["padding_mask", "use_cache"]) => Filling::Same(0),
        _ if is(&["mask"]) => Filling::Same(1),
        (DType::Bool, _) => Filling::Same(1),
        (dtype, None) if dtype.is_float() => Filling::Fractions,
        _ if is(&["token_type", "segment"]) => Filling::Same(0),
        _ if is(&["position"]) => Filling::CountFrom(past),
        (_, Some(rows)) => Filling::Below(rows),
        _ if is(&["past"]) => Filling::Same(past),
        _ if is(&["seqlens_k"]) => Filling::Same(longest.saturating_sub(1)),
        _ if is(&["length", "lens", "_len"]) => Filling::Same(longest),
        _ if is(&["sample_rate", "sampling_rate"]) || input.name == "sr" => {
            Filling::Same(SAMPLE_RATE)
        }
        (DType::U8 | DType::I8, _) => Filling::Below(128),
        _ if is(&["ind", "idx", "label", "target"]) => Filling::Same(0),
        // It serves as a count, a size or a divisor.
        _ => Filling::Same(1),
    }
}

/// The length of the shortest table that the elements of `input` pick from.
fn rows_indexed(model: &Model, nodes: &[&Node], input: &str) -> Option<usize> {
    let mut carrying = HashSet::from([input]);
    let mut lengths = Vec::new();
    for node in nodes {
        let carries = |at: usize| node.inputs.get(at).is_some_and(|it| carrying.contains(&**it));
        let table = match node.op_type.as_str() {
            "Gather" | "GatherBlockQuantized" if carries(1) => node.inputs.first(),
            "EmbedLayerNormalization" if carries(0) => node.inputs.get(2),
            _ => None,
        };
        lengths.extend(table.and_then(|table| {
            let shape = table_shape(model, nodes, table)?;
            let axis = match node.attributes.get("axis") {
                Some(Attribute::Int(axis)) => axis.checked_rem_euclid(shape.len() as i64)?,
                _ => 0,
            };
            shape.get(axis as usize).copied()
        }));
        let is_chosen = node.op_type == "Where" && (carries(1) || carries(2));
        if is_chosen || carries(0) && CARRIERS.contains(&node.op_type.as_str()) {
            carrying.extend(node.outputs.iter().map(String::as_str));
        }
    }
    lengths.into_iter().min()
}

fn table_shape<'a>(model: &'a Model, nodes: &[&'a Node], mut name: &'a str) -> Option<&'a [usize]> {
    for node in nodes.iter().rev() {
        if node.outputs.first().is_some_and(|output| output == name) {
            match (node.op_type.as_str(), node.attributes.get("value")) {
                ("Constant", Some(Attribute::Tensor(table))) => return Some(table.shape()),
                ("Cast" | "DequantizeLinear" | "Identity", _) => name = node.inputs.first()?,
                _ => return None,
            }
        }
    }
    Some(model.tensors.get(name)?.tensor.shape())
}

pub fn filled(dtype: DType, shape: &[usize], filling: Filling, key: u64) -> Result<Tensor> {
    let count = element_count(shape)?;
    // Other floats are made from those of f32.
    let passing = if dtype.is_float() && dtype != DType::F32 { size_of::<f32>() } else { 0 };
    ensure_room(count * (dtype.size_bytes() + passing))
        .with_context(|| format!("{dtype} {shape:?} does not fit in memory; make it smaller"))?;
    let fraction = |index: usize| random::uniform(key, index as u32);
    let whole = |number: &dyn Fn(usize) -> usize| {
        Tensor::from_scalars(dtype, shape, (0..count).map(|it| Scalar::Int(number(it) as i128)))
    };
    let floats = |[low, high]: [f32; 2]| {
        Tensor::new(shape, (0..count).map(|it| low + (high - low) * fraction(it)).collect())
            .cast(dtype)
    };
    Ok(match filling {
        Filling::Same(value) => whole(&|_| value),
        Filling::CountFrom(first) => whole(&|it| first + it % shape.last().unwrap_or(&1)),
        Filling::Below(limit) => whole(&|it| {
            let number = (f64::from(fraction(it)) * limit as f64).floor();
            // A narrow float may round it up to the limit.
            if dtype.round(Scalar::Float(number)).to_f64() < limit as f64 {
                number as usize
            } else {
                0
            }
        }),
        Filling::Fractions => floats([0.0, 1.0]),
        Filling::Signed => floats([-1.0, 1.0]),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::graph::{Graph, NamedTensor, Role};

    #[test]
    fn narrow_floats_stay_below_their_limit() {
        let ids = filled(DType::BF16, &[5000], Filling::Below(4096), 0).unwrap().to_vec::<f32>();
        assert_eq!(ids.into_iter().fold(0.0, f32::max), 4080.0);
    }

    #[test]
    fn the_inputs_of_a_language_model_are_valid() {
        let node = |op_type: &str, inputs: &[&str], output: &str| Node {
            op_type: op_type.into(),
            inputs: inputs.iter().map(|it| it.to_string()).collect(),
            outputs: vec![output.into()],
            ..Node::default()
        };
        let inputs = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
            .map(|name| ValueInfo { name: name.into(), dtype: DType::I64, shape: None });
        let nodes = vec![
            node("Flatten", &["input_ids"], "flat"),
            node("Cast", &["table"], "wide"),
            node("Where", &["is_negative", "end", "flat"], "safe"),
            node("Gather", &["wide", "safe"], "y"),
        ];
        let table = Tensor::filled(DType::F16, &[3, 8], 0.0);
        let model = Model {
            graph: Some(Graph { inputs: inputs.into(), nodes, ..Graph::default() }),
            tensors: [("table".into(), NamedTensor { tensor: table, role: Role::Parameter })]
                .into(),
            ..Model::default()
        };
        let shapes = [vec![50, 2], vec![1, 5], vec![1, 2], vec![2, 2]];
        let made = complete(&model, &shapes, BTreeMap::new(), 0).unwrap();
        let made: Vec<Vec<i64>> = made.iter().map(Tensor::to_vec).collect();
        assert_eq!(HashSet::from_iter(made[0].clone()), HashSet::from([0, 1, 2]));
        assert_eq!(made[1..], [&[1; 5][..], &[0; 2], &[3, 4, 3, 4]]);
    }
}
