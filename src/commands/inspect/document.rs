//! The JSON that every view adds to.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::counts::{bits_per_weight, operators, parameters};
use crate::commands::input::File;
use crate::model::{DYNAMIC, Entry};
use crate::runtime::graph::{Dim, ValueInfo};

fn port(info: &ValueInfo) -> Value {
    let dim =
        |dim: &Dim| if let Dim::Fixed(size) = dim { json!(size) } else { json!(dim.to_string()) };
    json!({"name": info.name, "dtype": info.dtype.name(), "shape": info.shape.as_ref().map(|it| Vec::from_iter(it.iter().map(dim)))})
}

pub fn tensor(name: &str, entry: &Entry) -> Value {
    let shape = Vec::from_iter(
        entry.shape.iter().map(|&it| if it == DYNAMIC { json!("?") } else { json!(it) }),
    );
    let role = format!("{:?}", entry.role).to_lowercase();
    let mut tensor = json!({"name": name, "dtype": entry.type_name(), "shape": shape, "bytes": entry.file_bytes, "role": role});
    if let Some(it) = &entry.encoding.scaling {
        tensor["quantization"] = json!({"scheme": it.scheme, "scale_dtype": it.scale.name(), "zero_points": it.has_zero_points});
    }
    if let Some(reason) = entry.refusal() {
        tensor["error"] = json!(reason);
    }
    if !entry.details.is_empty() {
        tensor["descriptor"] = json!(entry.details);
    }
    tensor
}

pub fn of(File { format, size_bytes, model }: &File, chosen: &BTreeSet<String>) -> Value {
    let (graph, card) = (model.graph.as_ref(), &model.card);
    let tensors = model.in_order().into_iter().filter(|(name, _)| chosen.contains(*name));
    let progress = model.progress.as_ref().map(|it| {
        let optimizer = it.optimizer.as_ref().map(|it| json!({"name": it.name, "settings": BTreeMap::from_iter(it.scalars.clone())}));
        json!({"epoch": it.epoch, "step": it.step, "best_loss": it.best_loss, "losses": it.losses, "optimizer": optimizer})
    });
    json!({
        "format": format.name(),
        "bytes": size_bytes,
        "parameters": parameters(model),
        "bits_per_weight": bits_per_weight(model),
        "inputs": Vec::from_iter(graph.iter().flat_map(|it| &it.inputs).map(port)),
        "outputs": Vec::from_iter(graph.iter().flat_map(|it| &it.outputs).map(port)),
        "opsets": graph.map(|it| &it.opsets.0),
        "operators": BTreeMap::from_iter(graph.into_iter().flat_map(operators)),
        "preprocessing": card.image,
        "table": card.table,
        "text": card.text,
        "language": card.language,
        "family": card.family,
        "labels": card.labels,
        "recipe": card.training,
        "progress": progress,
        "metadata": card.metadata,
        "file": BTreeMap::from_iter(model.facts.iter().map(|(title, fact)| (title.to_lowercase(), fact))),
        "tensors": Vec::from_iter(tensors.map(|(name, entry)| tensor(name, entry))),
    })
}
