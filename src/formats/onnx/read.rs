//! Whole ONNX files, and files of one tensor.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;

use super::decode::{NO_GRAPH, graph, initializers};
use super::proto::{ModelProto, TensorProto};
use super::tensors::TensorReader;
use super::{constants, extras};
use crate::model::Stored;
use crate::runtime::lower::Unsupported;
use crate::runtime::tensor::Tensor;

/// An ONNX file. `folder` is where its external data is. The tensors share the file's bytes.
pub fn read(bytes: Bytes, folder: Option<&Path>) -> Result<Stored> {
    // A cut between two fields leaves valid protobuf, but none of the last that a model must have.
    let proto = ModelProto::decode(bytes)
        .ok()
        .filter(|it| it.graph.is_some() && !it.opset_import.is_empty());
    let proto =
        proto.context("this ONNX file is cut short or damaged; download or export it again")?;
    let (reader, mut model) = (TensorReader::new(folder), Stored::default());
    for (name, entry) in initializers(proto.graph.as_ref().context(NO_GRAPH)?, &reader)? {
        ensure!(model.entries.insert(name.into(), entry).is_none(), "{name:?} is defined twice");
    }
    let producer = format!("{} {}", proto.producer_name(), proto.producer_version());
    model.facts.push(("Version", format!("IR {}", proto.ir_version())));
    model.facts.extend((producer != " ").then(|| ("Producer", producer.trim().into())));
    model.facts.extend(
        (!proto.functions.is_empty())
            .then(|| ("Functions", format!("{}, inlined", proto.functions.len()))),
    );
    // Before IR 4, every initializer had to be listed as an input.
    let inputs = proto.graph.iter().filter(|_| proto.ir_version() >= 4).flat_map(|it| &it.input);
    model.optional_inputs =
        inputs.map(|it| it.name().to_owned()).filter(|it| model.entries.contains_key(it)).collect();
    let (metadata, is_ours) = (extras::metadata(&proto), proto.producer_name() == "shrew");
    match graph(proto, &model.entries, &reader) {
        Err(error) if error.is::<Unsupported>() => model.graph_refusal = Some(format!("{error:#}")),
        graph => model.graph = Some(graph?),
    }
    if let Some(graph) = model.graph.as_mut().filter(|_| !is_ours) {
        constants::hoist(graph, &mut model.entries);
    }
    model.further_files = reader.external_files();
    extras::apply(metadata, &mut model).map(|()| model)
}

/// A file of one `TensorProto`, with its name, which may be empty.
pub fn read_tensor(bytes: Bytes) -> Result<(String, Tensor)> {
    let proto = TensorProto::decode(bytes)
        .ok()
        .filter(|it| it.data_type.is_some())
        .context("it is not an ONNX tensor")?;
    Ok((proto.name().into(), TensorReader::default().dense(&proto)?))
}
