//! The table of tensors, in which those that differ only in a layer's number share a line.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

use crate::model::{DYNAMIC, Entry, Stored, natural_order};
use crate::report::table::Table;
use crate::report::text::printable;
use crate::report::units::bytes;

/// With more tensors than this, descriptors are left to `--tensor`.
const MAX_DESCRIBED: usize = 8;

/// Runs of digits and of other characters, by turns.
fn runs(name: &str) -> Vec<&str> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| str::from_utf8(run).expect("a digit is a whole character")).collect()
}

/// A number that is part of a word, as in `fc1`, tells different things apart.
fn is_index(runs: &[&str], at: usize) -> bool {
    runs[at].as_bytes()[0].is_ascii_digit()
        && (at == 0 || runs[at - 1].ends_with(['.', '_', '/', ':', '-']))
}

/// `layers.{0..31}.bias`, from names in their natural order.
fn joint_name(names: &[&str]) -> String {
    let all = Vec::from_iter(names.iter().map(|it| runs(it)));
    let part = |at: usize| {
        let values = Vec::from_iter(
            BTreeSet::from_iter(all.iter().map(|it| (it[at].len(), it[at])))
                .into_iter()
                .map(|it| it.1),
        );
        let (first, last) = (values[0], values[values.len() - 1]);
        let span = last
            .parse::<usize>()
            .ok()
            .zip(first.parse::<usize>().ok())
            .and_then(|(last, first)| last.checked_sub(first));
        match values.len() {
            1 => first.into(),
            count if count > 2 && span == Some(count - 1) => format!("{{{first}..{last}}}"),
            2..=4 => format!("{{{}}}", values.join(",")),
            _ => format!("{{{first},{},…,{last}}}", values[1]),
        }
    };
    (0..all[0].len()).map(part).collect()
}

pub fn shape(entry: &Entry) -> String {
    let sizes =
        entry.shape.iter().map(|&it| if it == DYNAMIC { "?".into() } else { it.to_string() });
    format!("[{}]", Vec::from_iter(sizes).join(", "))
}

/// Its layout, device and memory class, where they are not the usual ones.
fn placement(entry: &Entry) -> String {
    let buffer = entry.details.get("buffers").map_or(&Value::Null, |it| &it[0]);
    let words = [entry.details.get("layout"), buffer.get("device"), buffer.get("memory_class")]
        .into_iter()
        .flatten();
    Vec::from_iter(
        words.filter_map(Value::as_str).filter(|it| !["row-major", "cpu", "standard"].contains(it)),
    )
    .join(", ")
}

fn in_words(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => {
            (number.as_f64().unwrap_or_default() as f32).to_string()
        }
        Value::Object(fields) => Vec::from_iter(
            fields
                .iter()
                .filter(|(key, _)| *key != "details")
                .map(|(key, it)| format!("{key} {}", in_words(it))),
        )
        .join(", "),
        Value::Array(items) if items.iter().any(Value::is_object) => {
            Vec::from_iter(items.iter().map(in_words)).join("; ")
        }
        other => other.to_string(),
    }
}

/// Lines that each start with a line break.
pub fn descriptor(entry: &Entry) -> String {
    let line = |(key, value): (&String, &Value)| match value
        .as_array()
        .filter(|it| it.iter().all(Value::is_object))
    {
        Some(items) => items
            .iter()
            .map(|it| format!("\n  {:<15}{}", key.trim_end_matches('s'), printable(&in_words(it))))
            .collect(),
        None => format!("\n  {key:<15}{}", printable(&in_words(value))),
    };
    entry.details.iter().map(line).collect()
}

pub fn table(model: &Stored, is_grouped: bool, width: Option<usize>) -> String {
    // Those of one pattern stand together, whatever their types.
    let (mut groups, mut patterns) = (BTreeMap::<_, (Vec<&str>, usize)>::new(), HashMap::new());
    for (name, entry) in model.in_order() {
        let (runs, cells) = (runs(name), [entry.stored_type(), shape(entry), placement(entry)]);
        let pattern = Vec::from_iter(
            (0..runs.len()).map(|at| if is_grouped && is_index(&runs, at) { "" } else { runs[at] }),
        );
        let next = patterns.len();
        let group = groups.entry((*patterns.entry(pattern).or_insert(next), cells)).or_default();
        group.0.push(name);
        group.1 += entry.file_bytes;
    }
    let mut table = Table::new(&["tensor", ">count", "type", "shape", "stored", ">size"]);
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_cached_key(|((pattern, _), (names, _))| (*pattern, natural_order(names[0])));
    for ((_, [dtype, shape, placement]), (names, size_bytes)) in groups {
        let count = if names.len() > 1 { format!("×{}", names.len()) } else { String::new() };
        table.add([joint_name(&names), count, dtype, shape, placement, bytes(size_bytes as u64)]);
    }
    let mut text = if model.entries.is_empty() { String::new() } else { table.render(width) };
    let described = model.in_order().into_iter().filter(|(_, it)| !it.details.is_empty());
    match Vec::from_iter(described) {
        few if few.len() <= MAX_DESCRIBED => text.extend(
            few.iter().map(|(name, it)| format!("\n\n{}{}", printable(name), descriptor(it))),
        ),
        _ => text += "\n\n--tensor NAME shows a tensor's whole descriptor, and --json every one.",
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_vary_become_ranges_or_lists() {
        assert_eq!(joint_name(&["h.9.fc1", "h.10.fc1", "h.11.fc1"]), "h.{9..11}.fc1");
        assert_eq!(joint_name(&["a.0.b_1", "a.4.b_1"]), "a.{0,4}.b_1");
    }
}
