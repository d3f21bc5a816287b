//! Quantized tensors as the nodes and plain tensors that ONNX Runtime takes, and back.
//!
//! Matrix products become `MatMulNBits`, and tables `GatherBlockQuantized`. Any other reader gets the
//! floats from a `DequantizeLinear`, or from nodes that a runtime works out as it loads. A note in the
//! metadata lets reading undo all this, as long as nobody has changed the graph.

mod expander;
mod uses;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use expander::{Expander, integer_biases};
use prost::Message;
use serde::{Deserialize, Serialize};
use uses::uses;

use super::proto::NodeProto;
use super::rows::{self, Rows};
use super::tensors::TensorReader;
use super::{decode, encode};
use crate::formats::scales::joined;
use crate::model::{Code, Encoding, Entry, Scaling, Scheme, Stored};
use crate::runtime::graph::{MICROSOFT_DOMAIN, Node};
use crate::runtime::tensor::DType;

pub const NOTE_KEY: &str = "shrew.quantized";
/// Starts the name of every value and tensor that is added.
const PREFIX: &str = "shrew.q:";

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Note {
    tensors: BTreeMap<String, Listing>,
    /// The nodes that were replaced, each by one with the same output: protobuf in base64.
    nodes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    code: String,
    shape: Vec<usize>,
    scheme: Scheme,
    has_zero_points: bool,
    dtype: String,
    /// What its rows run across, if it is in rows.
    channel: Option<usize>,
}

/// Whether it is quantized in a way that nodes can stand for.
pub fn holds(entry: &Entry) -> bool {
    rows::holds(&entry.encoding) && entry.count() > 0 && !entry.shape.is_empty()
}

fn added(tensor: &str, what: &str) -> String {
    format!("{PREFIX}{tensor}:{what}")
}

/// `model` with no quantized entries, and the note that undoes it, if there were any.
pub fn expand(model: &Stored) -> Result<(Stored, Option<Note>)> {
    let graph = model.graph.as_ref().context("it has no graph")?;
    let (mut expanded, mut note, mut first) = (model.clone(), Note::default(), Vec::new());
    let (mut uses, counts, mut replacements, mut floats) =
        (uses(model, graph), graph.use_counts(), HashMap::new(), HashMap::new());
    let all = graph.all_nodes();
    let mut makers = HashMap::<&str, Vec<&Node>>::new();
    all.iter().for_each(|&node| {
        node.outputs.iter().for_each(|it| makers.entry(it).or_default().push(node))
    });
    for (name, entry) in &model.entries {
        let Some(scaling) = entry.encoding.scaling.as_ref().filter(|_| holds(entry)) else {
            continue;
        };
        let mut own = uses.remove(&**name).unwrap_or_default();
        let channel = own.first().map_or(0, |it| 1 - it.depth);
        let rows = Rows::new(&entry.encoding, &entry.shape, channel);
        let is_whole = rows.length == rows.blocks * rows.block;
        own.retain(|it| {
            rows.order[1] == it.depth
                && (it.node.op_type != "Gather" || (is_whole && rows.order[0] == 0))
        });

        // A transpose that only replaced nodes read goes too.
        let mut reads = HashMap::<&str, usize>::new();
        own.iter().for_each(|it| {
            *reads.entry(&it.node.inputs[usize::from(it.node.op_type != "Gather")]).or_default() +=
                1
        });
        let mut idle = Vec::from_iter(
            reads
                .iter()
                .filter(|it| *it.0 != name && counts[it.0] == *it.1)
                .flat_map(|it| &makers[it.0]),
        );
        idle.sort_by_key(|it| &it.outputs);
        let is_read = counts.get(&**name).copied().unwrap_or(0)
            > reads.get(&**name).unwrap_or(&0) + idle.len();
        let is_linear = own.is_empty()
            && rows.bits() == 8
            && scaling.scale == DType::F32.into()
            && !matches!(scaling.scheme, Scheme::Block { .. });

        let opset = graph.opsets.0.get("").copied().unwrap_or(0);
        let mut it = Expander::new((name, entry), opset, (&mut first, &mut expanded.entries));
        let parts = if is_linear { Vec::new() } else { it.blocks(&rows)? };
        if is_linear || is_read {
            floats.insert(
                name.clone(),
                if is_linear { it.dequantize(scaling)? } else { it.decode(&rows, &parts) },
            );
        }
        let unread = idle.into_iter().map(|&node| {
            (
                node,
                Node {
                    op_type: "Identity".into(),
                    inputs: vec![added(name, "scale")],
                    attributes: BTreeMap::new(),
                    ..node.clone()
                },
            )
        });
        for (old, new) in
            own.iter().map(|own| (own.node, it.replacement(own.node, &rows, &parts))).chain(unread)
        {
            replacements.entry(&old.outputs[0]).or_insert_with(Vec::new).push((old, new));
        }
        let (code, dtype) = (entry.encoding.code.name().into(), entry.dtype.name().into());
        let Scaling { scheme, has_zero_points, .. } = scaling.clone();
        let listing = Listing {
            code,
            shape: entry.shape.clone(),
            scheme,
            has_zero_points,
            dtype,
            channel: (!is_linear).then_some(channel),
        };
        note.tensors.insert(name.clone(), listing);
    }
    let biases = integer_biases(model, graph, &floats, (&mut first, &mut expanded.entries));
    let Some(graph) = expanded.graph.as_mut().filter(|_| !note.tensors.is_empty()) else {
        return Ok((expanded, None));
    };
    graph.change_nodes(|node| {
        let bias = node.outputs.first().and_then(|it| biases.get(it));
        if let Some((input, bias)) = node.inputs.get_mut(2).zip(bias) {
            input.clone_from(bias);
        }
        let candidates = node.outputs.first().and_then(|it| replacements.get(it));
        match candidates.into_iter().flatten().find(|(old, _)| *old == node) {
            Some((old, new)) => {
                note.nodes.push(BASE64_STANDARD.encode(encode::node(old).encode_to_vec()));
                *node = new.clone();
            }
            None => node
                .inputs
                .iter_mut()
                .for_each(|it| floats.get(it).into_iter().for_each(|new| it.clone_from(new))),
        }
    });
    graph.nodes.splice(..0, first);
    if graph.all_nodes().iter().any(|it| it.domain == MICROSOFT_DOMAIN) {
        graph.opsets.0.entry(MICROSOFT_DOMAIN.into()).or_insert(1);
    }
    Ok((expanded, Some(note)))
}

/// The model that `expanded` was made of. `None` if expanding that would not give it again.
pub fn restore(expanded: &Stored, note: &str) -> Option<Stored> {
    let (note, mut model): (Note, _) = (serde_json::from_str(note).ok()?, expanded.clone());
    model.entries.retain(|name, _| !name.starts_with(PREFIX));
    for (name, listing) in note.tensors {
        let (codes, [scales, zeros]) = (
            expanded.entries.get(&name)?.clone(),
            ["scale", "zero"].map(|it| expanded.entries.get(&added(&name, it)).cloned()),
        );
        let Listing { code, shape, scheme, has_zero_points, dtype, channel } = listing;
        let scaling =
            Some(Scaling { scheme, scale: scales.as_ref()?.encoding.code, has_zero_points });
        let encoding = Encoding { code: Code::all().find(|it| it.name() == code)?, scaling };
        let declared =
            Entry::new(encoding.clone(), &shape, || Ok(Default::default())).ok().filter(holds)?;
        let mut entry = match channel {
            Some(channel) if channel < declared.shape.len() => {
                Rows::new(&encoding, &shape, channel).join(encoding, (codes, scales?, zeros))
            }
            _ => joined(
                encoding,
                &shape,
                [
                    Some(codes),
                    scales,
                    zeros.filter(|_| has_zero_points).map(|it| it.converted(DType::I32)),
                ],
            ),
        };
        entry.as_mut().ok()?.dtype = DType::from_name(&dtype).filter(|it| it.is_float())?;
        model.entries.insert(name, entry.ok()?);
    }

    let graph = model.graph.as_mut()?;
    graph.nodes.retain(|node| !node.outputs.iter().any(|it| it.starts_with(PREFIX)));
    let originals = note.nodes.iter().map(|text| {
        decode::node(
            &NodeProto::decode(&*BASE64_STANDARD.decode(text).ok()?).ok()?,
            &TensorReader::default(),
        )
        .ok()
    });
    let mut originals = originals.collect::<Option<Vec<_>>>()?.into_iter().peekable();
    graph.change_nodes(|node| {
        let is_replacement = node.inputs.iter().any(|it| it.starts_with(PREFIX));
        if let Some(original) = originals.next_if(|it| is_replacement && it.outputs == node.outputs)
        {
            *node = original;
        }
        for input in &mut node.inputs {
            if let Some((name, _)) = input.strip_prefix(PREFIX).and_then(|it| it.rsplit_once(':')) {
                *input = name.into();
            }
        }
    });
    if graph.all_nodes().iter().all(|it| it.domain != MICROSOFT_DOMAIN) {
        graph.opsets.0.remove(MICROSOFT_DOMAIN);
    }

    let (again, _) = expand(&model).ok()?;
    let is_same = |((name, a), (other, b)): ((&String, &Entry), (&String, &Entry))| {
        (name, &a.encoding, &a.shape) == (other, &b.encoding, &b.shape)
    };
    let holds = again.graph == expanded.graph && again.entries.len() == expanded.entries.len();
    (holds && again.entries.iter().zip(&expanded.entries).all(is_same)).then_some(model)
}
