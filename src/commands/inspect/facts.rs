//! What a file's header says of the model as a whole.

use std::collections::BTreeMap;

use console::{measure_text_width, truncate_str};

use super::counts::{bits_per_weight, operators, parameters};
use crate::commands::input::File;
use crate::commands::preprocessing::as_flags;
use crate::formats::wording::some_of;
use crate::model::{Fit, Stored};
use crate::report::Console;
use crate::report::text::{counted, grouped, printable};
use crate::report::units::{bytes, figures};
use crate::runtime::graph::ValueInfo;

const TITLE_WIDTH: usize = 14;
/// Of inputs, of outputs and of metadata. The JSON has all.
const MAX_LINES: usize = 12;
const MAX_LINE_WIDTH: usize = 200;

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

pub fn text(name: &str, File { format, size_bytes, model }: &File, width: Option<usize>) -> String {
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
