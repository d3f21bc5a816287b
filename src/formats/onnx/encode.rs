//! From a graph to protobuf bytes.

use std::collections::HashMap;

use prost::Message;

use super::proto::*;
use super::tensors::{holds, type_number};
use crate::model::{Code, Entries, Entry};
use crate::runtime::graph::{Attribute, Dim, Graph, Node, Subgraph, ValueInfo};

/// Declares each of `entries` as an initializer without data.
pub fn encode_graph(graph: &Graph, entries: &Entries) -> Vec<u8> {
    let mut model = model_proto(graph);
    let initializers =
        entries.iter().map(|(name, it)| initializer(name, declared_code(it), &it.shape));
    model.graph.get_or_insert_default().initializer.extend(initializers);
    model.encode_to_vec()
}

/// The type that the graph takes an entry for.
pub fn declared_code(entry: &Entry) -> Code {
    let is_as_stored = holds(entry) && entry.dtype == entry.encoding.dtype();
    if is_as_stored { entry.encoding.code } else { entry.dtype.into() }
}

/// Without its data.
pub fn initializer(name: &str, code: Code, shape: &[usize]) -> TensorProto {
    TensorProto {
        name: Some(name.to_owned()).filter(|it| !it.is_empty()),
        data_type: type_number(code),
        dims: shape.iter().map(|&size| size as i64).collect(),
        ..Default::default()
    }
}

/// Without initializers.
pub fn model_proto(graph: &Graph) -> ModelProto {
    // The one that came with the opset, from 21 on. A newer one would shut out older readers for nothing.
    let ir_version = match graph.opsets.0.get("").copied().unwrap_or(0) {
        ..=22 => 10,
        23 => 11,
        24 => 12,
        _ => 13,
    };
    let operator_sets = graph.opsets.0.iter().map(|(domain, &version)| OperatorSetIdProto {
        domain: Some(domain.into()),
        version: Some(version),
    });
    let graph = GraphProto {
        name: Some(graph.name.clone()),
        input: graph.inputs.iter().map(value_info).collect(),
        output: graph.outputs.iter().map(value_info).collect(),
        node: graph.nodes.iter().map(node).collect(),
        ..Default::default()
    };
    ModelProto {
        ir_version: Some(ir_version),
        producer_name: Some("shrew".into()),
        opset_import: operator_sets.collect(),
        graph: Some(graph),
        ..Default::default()
    }
}

pub fn node(node: &Node) -> NodeProto {
    NodeProto {
        name: Some(node.name.clone()),
        domain: Some(node.domain.clone()),
        op_type: Some(node.op_type.clone()),
        input: node.inputs.clone(),
        output: node.outputs.clone(),
        attribute: node.attributes.iter().map(|(name, value)| attribute(name, value)).collect(),
        overload: None,
    }
}

fn subgraph(graph: &Subgraph) -> GraphProto {
    let declared = HashMap::<_, _>::from_iter(graph.declared.iter().rev().map(|it| (&it.name, it)));
    let port = |name: &String| {
        let declared = declared.get(name).copied();
        declared.map_or(ValueInfoProto { name: Some(name.clone()), r#type: None }, value_info)
    };
    GraphProto {
        name: Some(graph.name.clone()),
        input: graph.inputs.iter().map(port).collect(),
        output: graph.outputs.iter().map(port).collect(),
        node: graph.nodes.iter().map(node).collect(),
        ..Default::default()
    }
}

fn attribute(name: &str, value: &Attribute) -> AttributeProto {
    let of_type = |kind: AttributeType| AttributeProto {
        name: Some(name.into()),
        r#type: Some(kind.into()),
        ..Default::default()
    };
    match value {
        Attribute::Int(int) => AttributeProto { i: Some(*int), ..of_type(AttributeType::Int) },
        Attribute::Ints(ints) => {
            AttributeProto { ints: ints.clone(), ..of_type(AttributeType::Ints) }
        }
        Attribute::Float(float) => {
            AttributeProto { f: Some(*float), ..of_type(AttributeType::Float) }
        }
        Attribute::String(text) => {
            AttributeProto { s: Some(text.clone().into()), ..of_type(AttributeType::String) }
        }
        Attribute::Floats(floats) => {
            AttributeProto { floats: floats.clone(), ..of_type(AttributeType::Floats) }
        }
        Attribute::Strings(texts) => AttributeProto {
            strings: texts.iter().map(|it| it.clone().into()).collect(),
            ..of_type(AttributeType::Strings)
        },
        Attribute::Graph(graph) => {
            AttributeProto { g: Some(subgraph(graph)), ..of_type(AttributeType::Graph) }
        }
        Attribute::Tensor(tensor) => {
            let tensor = TensorProto {
                raw_data: Some(tensor.bytes()),
                ..initializer("", tensor.dtype().into(), tensor.shape())
            };
            AttributeProto { t: Some(tensor), ..of_type(AttributeType::Tensor) }
        }
    }
}

fn value_info(info: &ValueInfo) -> ValueInfoProto {
    let tensor_type = TensorTypeProto {
        elem_type: Some(info.dtype.onnx_code()),
        shape: info
            .shape
            .as_ref()
            .map(|it| TensorShapeProto { dim: it.iter().map(dimension).collect() }),
    };
    ValueInfoProto {
        name: Some(info.name.clone()),
        r#type: Some(TypeProto { tensor_type: Some(tensor_type) }),
    }
}

fn dimension(dim: &Dim) -> Dimension {
    let value = match dim {
        Dim::Fixed(size) => Some(DimensionValue::Value(*size as i64)),
        Dim::Symbolic(name) => Some(DimensionValue::Param(name.clone())),
        Dim::Unknown => None,
    };
    Dimension { value }
}
