//! What a file's header says of the model as a whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use console::{measure_text_width, truncate_str};
use serde_json::{Value, json};

use crate::commands::infer::as_flags;
use crate::commands::input::File;
use crate::formats::export::some_of;
use crate::model::{DYNAMIC, Entry, Fit, Stored};
use crate::report::Console;
use crate::report::text::{counted, grouped, printable};
use crate::report::units::{bytes, figures};
use crate::runtime::graph::{Attribute, Dim, Graph, Role, ValueInfo};

const TITLE_WIDTH: usize = 14;
/// Of inputs, of outputs and of metadata. The JSON has all.
const MAX_LINES: usize = 12;
const MAX_LINE_WIDTH: usize = 200;

/// Without a graph, every tensor counts. With one, integer matrices do too, as quantized weights.
fn parameters(model: &Stored) -> usize {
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
fn bits_per_weight(model: &Stored) -> Option<f64> {
    let counted = model.entries.values().filter(|it| it.refusal().is_none());
    let (size_bytes, count) = (counted.map(|it| it.file_bytes).sum::<usize>(), parameters(model));
    (count > 0).then(|| 8.0 * size_bytes as f64 / count as f64)
}

/// The most used first.
fn operators(graph: &Graph) -> Vec<(String, usize)> {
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

pub fn document(File { format, size_bytes, model }: &File, chosen: &BTreeSet<String>) -> Value {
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

pub fn warn(model: &Stored, console: &mut Console) {
    model.warnings.iter().for_each(|warning| console.warn(warning));
    model
        .graph_refusal
        .iter()
        .for_each(|reason| console.warn(format!("its graph cannot be read: {reason}")));
    let mut refused = BTreeMap::<_, Vec<_>>::new();
    for (name, reason) in model.entries.iter().filter_map(|(name, it)| Some((name, it.refusal()?)))
    {
        refused.entry(reason).or_default().push(name);
    }
    refused.iter().for_each(|(reason, names)| {
        console.warn(format!("{} cannot be read: {reason}", some_of(names)))
    });
}

/// Joins `items` with commas, in lines of at most `room`.
fn wrapped(items: impl Iterator<Item = String>, room: usize) -> Vec<String> {
    items.fold(Vec::new(), |mut lines: Vec<String>, item| {
        match lines.last_mut().filter(|line| measure_text_width(line) + item.len() + 2 <= room) {
            Some(line) => *line += &format!(", {item}"),
            None => lines.push(item),
        }
        lines
    })
}

pub fn facts(
    name: &str,
    File { format, size_bytes, model }: &File,
    width: Option<usize>,
) -> String {
    let (room, card) =
        (width.unwrap_or(MAX_LINE_WIDTH).saturating_sub(TITLE_WIDTH).max(20), &model.card);
    let mut text = printable(name);
    let mut add = |title: &str, mut lines: Vec<String>| {
        if lines.len() > MAX_LINES + 1 {
            let rest = lines.split_off(MAX_LINES).len();
            lines.push(format!("and {rest} more; --json lists all"));
        }
        for (index, line) in lines.iter().enumerate() {
            let (title, line) = (if index == 0 { title } else { "" }, printable(line));
            text += &format!("\n  {title:<0$}{1}", TITLE_WIDTH - 2, truncate_str(&line, room, "…"));
        }
    };
    let kind = if model.graph.is_some() || model.graph_refusal.is_some() {
        ""
    } else {
        ", weights without a graph"
    };
    add("Format", vec![format!("{}{kind}", format.name())]);
    model.facts.iter().for_each(|(title, fact)| add(title, vec![fact.clone()]));
    add("Size", Vec::from_iter((*size_bytes > 0).then(|| bytes(*size_bytes))));
    let bits = bits_per_weight(model)
        .map(|it| format!(", at {} bits each", figures(it)))
        .unwrap_or_default();
    add(
        "Parameters",
        vec![format!(
            "{}{bits}; {}",
            grouped(parameters(model)),
            counted(model.entries.len(), "tensor", "tensors")
        )],
    );
    if let Some(graph) = &model.graph {
        add("Inputs", graph.inputs.iter().map(ValueInfo::to_string).collect());
        add("Outputs", graph.outputs.iter().map(ValueInfo::to_string).collect());
        add(
            "Opsets",
            wrapped(
                graph
                    .opsets
                    .0
                    .iter()
                    .map(|(domain, version)| format!("{domain} {version}").trim().into()),
                room,
            ),
        );
        add(
            "Operators",
            wrapped(
                operators(graph).into_iter().map(|(name, count)| format!("{name} {count}")),
                room,
            ),
        );
    }
    let flags = card.image.iter().map(as_flags).flat_map(|it| {
        Vec::from_iter(it.split(" --").map(|it| it.trim_start_matches('-').to_owned()))
    });
    let framing =
        card.image.iter().filter(|it| it.fit == Fit::Glyph).map(|_| "one character, framed".into());
    add("Images", wrapped(framing.chain(flags), room));
    add(
        "Columns",
        wrapped(card.table.iter().flat_map(|it| &it.features).map(|it| it.column().into()), room),
    );
    add("Predicts", Vec::from_iter(card.table.iter().map(|it| it.target.columns().join(", "))));
    add(
        "Text",
        Vec::from_iter(card.text.map(|it| format!("bytes, up to {} at a time", it.context))),
    );
    add(
        "Labels",
        Vec::from_iter(
            card.labels
                .first()
                .map(|_| format!("{}: {}", card.labels.len(), card.labels.join(", "))),
        ),
    );
    add("Trained on", card.dataset.iter().cloned().collect());
    if let Some(it) = &model.progress {
        add(
            "Progress",
            vec![format!("epoch {}, step {}, best loss {}", it.epoch, it.step, it.best_loss)],
        );
        add(
            "Optimizer",
            wrapped(
                it.optimizer.iter().flat_map(|it| {
                    [it.name.clone()]
                        .into_iter()
                        .chain(it.scalars.iter().map(|(key, value)| format!("{key} {value}")))
                }),
                room,
            ),
        );
    }
    add(
        "Metadata",
        card.metadata
            .iter()
            .map(|(key, value)| format!("{key}: {value:.MAX_LINE_WIDTH$}"))
            .collect(),
    );
    text
}
