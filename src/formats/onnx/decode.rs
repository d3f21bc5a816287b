//! From protobuf to a graph. Whatever a graph cannot hold is an error, never dropped.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message;

use super::encode::declared_code;
use super::proto::*;
use super::tensors::{TensorReader, dtype, sizes, type_number};
use super::{functions, order};
use crate::model::{Entries, Entry};
use crate::runtime::graph::{Attribute, Dim, Graph, Node, Opsets, Subgraph, ValueInfo};
use crate::runtime::lower::Unsupported;
use crate::runtime::tensor::element_count;

/// A graph without data. Every initializer must be among `tensors`, as it is declared.
pub fn decode_graph(bytes: Bytes, tensors: &Entries) -> Result<Graph> {
    let model = ModelProto::decode(bytes)?;
    for declared in &model.graph.as_ref().context(NO_GRAPH)?.initializer {
        check_initializer(declared, tensors)
            .with_context(|| format!("tensor {:?}", declared.name()))?;
    }
    graph(model, tensors, &TensorReader::default())
}

pub const NO_GRAPH: &str = "the ONNX model has no graph";

fn check_initializer(declared: &TensorProto, tensors: &Entries) -> Result<()> {
    ensure!(declared.raw_data.is_none(), "data inside an initializer is not supported");
    let stored = tensors.get(declared.name()).context("it is missing from the file")?;
    let (shape, taken) = (
        sizes(&declared.dims)?,
        dtype(declared.data_type()).map_or("another type", |it| it.name()),
    );
    ensure!(
        type_number(declared_code(stored)) == declared.data_type && stored.shape == shape,
        "the graph takes {taken} {shape:?}, but the file holds {stored:?}"
    );
    Ok(())
}

pub fn initializers<'a>(
    proto: &'a GraphProto,
    reader: &TensorReader,
) -> Result<Vec<(&'a str, Entry)>> {
    let dense = proto.initializer.iter().map(|it| (it.name(), reader.entry(it)));
    let sparse = proto
        .sparse_initializer
        .iter()
        .map(|it| (it.values.as_ref().map_or("", TensorProto::name), reader.sparse(it)));
    dense
        .chain(sparse)
        .map(|(name, tensor)| Ok((name, tensor.with_context(|| format!("tensor {name:?}"))?)))
        .collect()
}

fn domain(name: &str) -> String {
    if name == "ai.onnx" { String::new() } else { name.into() }
}

pub fn graph(model: ModelProto, tensors: &Entries, reader: &TensorReader) -> Result<Graph> {
    let mut proto = model.graph.context(NO_GRAPH)?;
    functions::inline(&mut proto, &model.functions)?;
    // The model's own versions come last, and so win.
    let imports = model.functions.iter().flat_map(|it| &it.opset_import).chain(&model.opset_import);
    // An input that has an initializer is a weight, as old exporters list them.
    proto.input.retain(|input| !tensors.contains_key(input.name()));
    let graph = Graph {
        name: proto.name().into(),
        inputs: value_infos(&proto.input, "input")?,
        outputs: value_infos(&proto.output, "output")?,
        nodes: nodes(&proto, Vec::new(), reader)?,
        opsets: Opsets(imports.map(|it| (domain(it.domain()), it.version())).collect()),
    };
    order::check_names(&graph, tensors)?;
    Ok(graph)
}

fn nodes(proto: &GraphProto, mut nodes: Vec<Node>, reader: &TensorReader) -> Result<Vec<Node>> {
    for proto in &proto.node {
        nodes.push(
            node(proto, reader)
                .with_context(|| format!("node {:?} ({})", proto.name(), proto.op_type()))?,
        );
    }
    order::sorted(nodes)
}

fn subgraph(proto: &GraphProto, reader: &TensorReader) -> Result<Subgraph> {
    let constants = initializers(proto, reader)?.into_iter().map(|(name, entry)| {
        type_number(entry.encoding.code).map(dtype).transpose()?;
        Ok(Node {
            op_type: "Constant".into(),
            outputs: vec![name.into()],
            attributes: [("value".into(), Attribute::Tensor(reader.for_node(&entry)?))].into(),
            ..Node::default()
        })
    });
    let names = |infos: &[ValueInfoProto]| infos.iter().map(|it| it.name().into()).collect();
    Ok(Subgraph {
        name: proto.name().into(),
        inputs: names(&proto.input),
        outputs: names(&proto.output),
        declared: proto.input.iter().chain(&proto.output).flat_map(value_info).collect(),
        nodes: nodes(proto, constants.collect::<Result<_>>()?, reader)?,
    })
}

pub fn node(proto: &NodeProto, reader: &TensorReader) -> Result<Node> {
    let mut attributes = BTreeMap::new();
    for proto in &proto.attribute {
        let name = if proto.name() == "sparse_value" { "value" } else { proto.name() };
        let value = attribute(proto, reader).with_context(|| format!("attribute {name:?}"))?;
        ensure!(attributes.insert(name.into(), value).is_none(), "{name:?} is given twice");
    }
    Ok(Node {
        name: proto.name().into(),
        domain: domain(proto.domain()),
        op_type: proto.op_type().into(),
        inputs: proto.input.clone(),
        outputs: proto.output.clone(),
        attributes,
    })
}

fn attribute(proto: &AttributeProto, reader: &TensorReader) -> Result<Attribute> {
    const EMPTY: &str = "it is empty";
    let text = |bytes: &[u8]| {
        str::from_utf8(bytes).map(String::from).context(Unsupported("it is not text".into()))
    };
    Ok(match proto.r#type() {
        AttributeType::Int => Attribute::Int(proto.i()),
        AttributeType::Ints => Attribute::Ints(proto.ints.clone()),
        AttributeType::Float => Attribute::Float(proto.f()),
        AttributeType::Floats => Attribute::Floats(proto.floats.clone()),
        AttributeType::String => Attribute::String(text(proto.s())?),
        AttributeType::Strings => {
            Attribute::Strings(proto.strings.iter().map(|it| text(it)).collect::<Result<_>>()?)
        }
        AttributeType::Tensor => Attribute::Tensor(reader.dense(proto.t.as_ref().context(EMPTY)?)?),
        AttributeType::SparseTensor => {
            let entry = reader.sparse(proto.sparse_tensor.as_ref().context(EMPTY)?)?;
            Attribute::Tensor(reader.for_node(&entry)?)
        }
        AttributeType::Graph => {
            Attribute::Graph(subgraph(proto.g.as_ref().context(EMPTY)?, reader)?)
        }
        AttributeType::Undefined => {
            bail!(Unsupported("its type is missing or not supported".into()))
        }
    })
}

fn value_infos(protos: &[ValueInfoProto], side: &str) -> Result<Vec<ValueInfo>> {
    protos
        .iter()
        .map(|proto| value_info(proto).with_context(|| format!("{side} {:?}", proto.name())))
        .collect()
}

fn value_info(proto: &ValueInfoProto) -> Result<ValueInfo> {
    let tensor_type = proto.r#type.as_ref().and_then(|of| of.tensor_type.as_ref());
    let tensor_type =
        tensor_type.context(Unsupported("values other than tensors are not supported".into()))?;
    let shape = tensor_type.shape.as_ref().map(|shape| shape.dim.iter().map(dimension).collect());
    let info =
        ValueInfo { name: proto.name().into(), dtype: dtype(tensor_type.elem_type())?, shape };
    let smallest = info.dims().iter().map(|dim| if let Dim::Fixed(size) = dim { *size } else { 1 });
    element_count(&smallest.collect::<Vec<_>>()).map(|_| info)
}

/// Some exporters write -1, or an empty name, for any size.
fn dimension(proto: &Dimension) -> Dim {
    match &proto.value {
        Some(DimensionValue::Value(size @ 0..)) => Dim::Fixed(*size as usize),
        Some(DimensionValue::Param(name)) if !name.is_empty() => Dim::Symbolic(name.clone()),
        _ => Dim::Unknown,
    }
}
