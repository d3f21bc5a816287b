//! Whole ONNX files. Tensors are written one at a time, between pieces of protobuf.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::encode::{initializer, model_proto};
use super::extras::{self, CAST_PREFIX};
use super::proto::{StringStringEntryProto, TensorProto};
use super::quantized::{self, NOTE_KEY};
use super::tensors::EXTERNAL;
use crate::formats::output::Output;
use crate::model::{Entry, Stored};
use crate::runtime::graph::{Attribute, Node, SHREW_DOMAIN};
use crate::runtime::tensor::DType;

/// Protobuf's limit.
pub const MAX_FILE_BYTES: usize = i32::MAX as usize;
/// Smaller tensors stay in the model, since runtimes need such as shapes before they load the rest.
const MIN_EXTERNAL_BYTES: usize = 1024;
/// So that a runtime can map the data.
const ALIGNMENT: usize = 4096;

const GRAPH_FIELD: u32 = 7;
const INITIALIZER_FIELD: u32 = 5;
const RAW_DATA_FIELD: u32 = 9;

/// Replaces shrew's own operators, which only pass their input on. Returns a warning, if any.
pub fn make_standard(model: &mut Stored) -> Result<Option<String>> {
    let graph = model.graph.as_mut().context("it has no graph")?;
    let has_assertions =
        graph.nodes.iter().any(|it| it.domain == SHREW_DOMAIN && it.op_type == "Assert");
    for node in graph.nodes.iter_mut().filter(|it| it.domain == SHREW_DOMAIN) {
        (node.domain, node.op_type, node.attributes) =
            (String::new(), "Identity".into(), BTreeMap::new());
    }
    graph.opsets.0.remove(SHREW_DOMAIN);
    if graph.name.is_empty() {
        graph.name = "model".into();
    }
    let has_bf16 = model
        .entries
        .values()
        .any(|it| it.encoding == DType::BF16.into() && it.dtype != DType::BF16);
    ensure!(
        !has_bf16 || graph.opsets.0.get("") >= Some(&13),
        "ONNX has bf16 only from opset 13, and this model is older; use f16"
    );
    Ok(has_assertions
        .then(|| "onnx has no place for the assertions that are checked as it runs".into()))
}

/// What starts a field of `size_bytes`.
fn heading(field: u32, size_bytes: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut bytes);
    encode_varint(size_bytes as u64, &mut bytes);
    bytes
}

/// Bytes, and the tensor that follows them.
type Piece = (Vec<u8>, Option<(String, Entry)>);

fn size_bytes(pieces: &[Piece]) -> usize {
    pieces
        .iter()
        .map(|(bytes, data)| bytes.len() + data.as_ref().map_or(0, |(_, it)| it.codes_bytes()))
        .sum()
}

fn write(pieces: Vec<Piece>, out: &mut dyn Write) -> Result<()> {
    for (bytes, data) in pieces {
        out.write_all(&bytes)?;
        data.iter().try_for_each(|(name, it)| {
            it.write_codes(out).with_context(|| format!("tensor {name:?}"))
        })?;
    }
    Ok(())
}

/// The model, after a file of its data if it would take more than `most_bytes`.
pub fn outputs<'a>(
    model: &'a Stored,
    file_name: &str,
    most_bytes: usize,
) -> Result<Vec<Output<'a>>> {
    let [whole, _] = pieces(model, None)?;
    if size_bytes(&whole) <= most_bytes {
        return Ok(vec![Output::new(file_name, |out| write(whole, out))]);
    }
    let data_name = format!("{file_name}.data");
    let [rest, data] = pieces(model, Some(&data_name))?;
    ensure!(size_bytes(&rest) <= MAX_FILE_BYTES, "its graph alone is over ONNX's limit of 2 GiB");
    Ok(vec![
        Output::new(&data_name, |out| write(data, out)),
        Output::new(file_name, |out| write(rest, out)),
    ])
}

/// Of the model's file, and of the data's, if that has a name.
fn pieces(original: &Stored, data_name: Option<&str>) -> Result<[Vec<Piece>; 2]> {
    let (model, note) = quantized::expand(original)?;
    let mut graph = model.graph.clone().context("it has no graph")?;
    // A tensor that is stored in another type than the graph takes gets a node to convert it.
    let converted =
        Vec::from_iter(model.entries.iter().filter(|(_, it)| it.dtype != it.encoding.dtype()));
    graph.rename(&HashMap::from_iter(
        converted.iter().map(|(name, _)| (name.to_string(), format!("{CAST_PREFIX}{name}"))),
    ));
    let casts = converted.iter().map(|(name, entry)| Node {
        name: format!("{CAST_PREFIX}{name}"),
        op_type: "Cast".into(),
        inputs: vec![name.to_string()],
        outputs: vec![format!("{CAST_PREFIX}{name}")],
        attributes: [("to".into(), Attribute::Int(entry.dtype.onnx_code().into()))].into(),
        ..Node::default()
    });
    graph.nodes.splice(..0, casts);

    let mut proto = model_proto(&graph);
    extras::put(original, &mut proto)?;
    if let Some(note) = note {
        let (key, value) = (Some(NOTE_KEY.into()), Some(serde_json::to_string(&note)?));
        proto.metadata_props.push(StringStringEntryProto { key, value });
    }
    let (mut inside, mut outside) =
        (vec![(proto.graph.take().unwrap_or_default().encode_to_vec(), None)], Vec::new());
    let mut end = 0_usize;
    for (name, entry) in model.in_order() {
        let named = (name.clone(), entry.clone());
        let (declared, size) =
            (initializer(name, entry.encoding.code, &entry.shape), entry.codes_bytes());
        let (fields, data) = match data_name.filter(|_| size >= MIN_EXTERNAL_BYTES) {
            None => {
                ([declared.encode_to_vec(), heading(RAW_DATA_FIELD, size)].concat(), Some(named))
            }
            Some(location) => {
                let start = end.next_multiple_of(ALIGNMENT);
                outside.push((vec![0; start - end], Some(named)));
                end = start + size;
                let pairs = [
                    ("location", location.into()),
                    ("offset", start.to_string()),
                    ("length", size.to_string()),
                ];
                let external_data = pairs
                    .map(|(key, value)| StringStringEntryProto {
                        key: Some(key.into()),
                        value: Some(value),
                    })
                    .into();
                (
                    TensorProto { external_data, data_location: Some(EXTERNAL), ..declared }
                        .encode_to_vec(),
                    None,
                )
            }
        };
        inside.push((
            [heading(INITIALIZER_FIELD, fields.len() + data.as_ref().map_or(0, |_| size)), fields]
                .concat(),
            data,
        ));
    }
    // The graph goes last, so that a file that is cut anywhere fails to parse.
    inside.insert(
        0,
        ([proto.encode_to_vec(), heading(GRAPH_FIELD, size_bytes(&inside))].concat(), None),
    );
    Ok([inside, outside])
}
