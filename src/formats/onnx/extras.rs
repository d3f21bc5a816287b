//! What a model has beyond its graph and tensors, and where an ONNX file keeps it.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::proto::{ModelProto, StringStringEntryProto};
use super::quantized::{self, NOTE_KEY};
use crate::formats::metadata::{Metadata, StoredRole, TOKENIZER_KEY, card_in, of_card};
use crate::model::{Entries, Stored};
use crate::runtime::graph::{Attribute, Graph, Role};
use crate::runtime::tensor::DType;

/// Starts the name of a node, and of its output, that only widens a stored tensor.
pub const CAST_PREFIX: &str = "shrew.cast:";
/// The roles that are not those that [`usual_roles`] gives.
const ROLES_KEY: &str = "shrew.roles";
/// The keys under which the card has three fields of ONNX's own.
const FIELD_KEYS: [&str; 3] = ["onnx.doc_string", "onnx.domain", "onnx.model_version"];

/// Among the weights, exporters leave floats that are not learnt by gradient.
fn usual_roles<'a>(graph: Option<&Graph>, entries: &'a Entries) -> BTreeMap<&'a str, Role> {
    let (settings, statistics) =
        graph.map(|it| (it.settings(), it.statistics())).unwrap_or_default();
    let roles = entries.iter().map(|(name, entry)| match name.as_str() {
        name if statistics.contains(name) => (name, Role::State),
        name if entry.dtype.is_float() && entry.count() > 1 && !settings.contains(name) => {
            (name, Role::Parameter)
        }
        name => (name, Role::Constant),
    });
    roles.collect()
}

pub fn put(model: &Stored, proto: &mut ModelProto) -> Result<()> {
    let (mut metadata, tokenizer) = of_card(&model.card, "{}".into(), true)?;
    metadata.extend(tokenizer.map(|it| (TOKENIZER_KEY.into(), BASE64_STANDARD.encode(it))));
    let usual = usual_roles(model.graph.as_ref(), &model.entries);
    let unusual = model.entries.iter().filter(|(name, it)| usual[name.as_str()] != it.role);
    let roles = BTreeMap::from_iter(unusual.map(|(name, it)| (name, StoredRole::from(it.role))));
    if !roles.is_empty() {
        metadata.insert(ROLES_KEY.into(), serde_json::to_string(&roles)?);
    }
    let [doc_string, domain, version] = FIELD_KEYS.map(|key| metadata.remove(key));
    (proto.doc_string, proto.domain, proto.model_version) =
        (doc_string, domain, version.and_then(|it| it.parse().ok()));
    let pairs = metadata
        .into_iter()
        .map(|(key, value)| StringStringEntryProto { key: Some(key), value: Some(value) });
    proto.metadata_props = pairs.collect();
    Ok(())
}

pub fn metadata(proto: &ModelProto) -> Metadata {
    let version = proto.model_version.filter(|&it| it != 0).map(|it| it.to_string());
    let fields =
        FIELD_KEYS.into_iter().zip([proto.doc_string.clone(), proto.domain.clone(), version]);
    let fields =
        fields.filter_map(|(key, text)| Some((key.into(), text.filter(|it| !it.is_empty())?)));
    proto
        .metadata_props
        .iter()
        .map(|it| (it.key().into(), it.value().into()))
        .chain(fields)
        .collect()
}

/// Gives `model` its card and its roles, and takes out the nodes that writing added.
pub fn apply(mut metadata: Metadata, model: &mut Stored) -> Result<()> {
    let roles = metadata
        .remove(ROLES_KEY)
        .map(|it| serde_json::from_str(&it))
        .transpose()
        .context(ROLES_KEY)?;
    let roles: BTreeMap<String, StoredRole> = roles.unwrap_or_default();
    let note = metadata.remove(NOTE_KEY);
    model.card = card_in(metadata, None)?.0;

    if let Some(graph) = &mut model.graph {
        let mut originals = HashMap::new();
        graph.nodes.retain(|node| {
            let mut absorb = || {
                let ([input], [output], "Cast") =
                    (&node.inputs[..], &node.outputs[..], &*node.op_type)
                else {
                    return None;
                };
                let &Attribute::Int(to) = node.attributes.get("to")? else { return None };
                let entry = model
                    .entries
                    .get_mut(output.strip_prefix(CAST_PREFIX).filter(|it| it == input)?)?;
                entry.dtype = DType::from_onnx_code(to).filter(|it| it.is_float())?;
                originals.insert(output.clone(), input.clone());
                Some(())
            };
            absorb().is_none()
        });
        graph.rename(&originals);
    }
    if let Some(restored) = note.and_then(|it| quantized::restore(model, &it)) {
        *model = restored;
    }
    let usual = Vec::from_iter(usual_roles(model.graph.as_ref(), &model.entries).into_values());
    for ((name, entry), usual) in model.entries.iter_mut().zip(usual) {
        entry.role = roles.get(name).map_or(usual, |&it| it.into());
    }
    Ok(())
}
