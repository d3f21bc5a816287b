//! The model families: `.sw` programs in `assets/families/`, whose `@config` a model's settings fill in.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use globset::Glob;

use crate::formats::sw::{Parameter, Source};
use crate::formats::wording::some_of;
use crate::model::{Entries, Settings, Stored};
use crate::runtime::graph::Role;

/// Each file's name and text.
const FAMILIES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/families.rs"));
/// What older checkpoints call the tensors of a layer norm.
const OLD_ENDINGS: [[&str; 2]; 2] = [[".weight", ".gamma"], [".bias", ".beta"]];

/// A list in its `@model`.
fn listed(source: &Source, field: &str) -> Result<Vec<String>> {
    let list = serde_json::from_str(source.described(field).unwrap_or("[]"));
    list.with_context(|| format!("`{field}` must be a list of strings"))
}

/// That for the `model_type` in `settings`, filled in.
pub fn find(settings: &Settings) -> Result<Source> {
    let wanted = settings.get("model_type").and_then(|it| it.as_str());
    let (wanted, mut known) = (wanted.context("its config.json has no model_type")?, Vec::new());
    for (name, text) in FAMILIES {
        let types = listed(&Source::parse(name, text.as_bytes(), None)?, "types")?;
        if types.iter().any(|it| it == wanted) {
            return Source::parse_with(name, text.as_bytes(), None, settings).map_err(unsupported);
        }
        known.extend(types.into_iter().take(3));
    }
    bail!(
        "shrew does not know the architecture {wanted:?}; it runs {} and their like. Any other can run as an ONNX file",
        known.join(", ")
    )
}

/// The most tokens that a family with these settings takes.
pub fn context(settings: &Settings) -> Result<usize> {
    let tokens = settings.get("context").and_then(|it| it.as_f64()).filter(|&it| it >= 1.0);
    Ok(tokens.context("it has no context length")?.round() as usize)
}

/// The place in the program stays, for whoever wrote it, but not the lines that show it.
fn unsupported(cause: anyhow::Error) -> anyhow::Error {
    let text = cause.to_string();
    let headline = text.lines().next().unwrap_or_default();
    let (place, message) = headline.split_once(": ").unwrap_or_default();
    anyhow!("its settings are not supported: {message} ({place})")
}

/// Gives `model` the graph of `source`. `name_of` finds the tensor that stands for a parameter.
pub fn apply(
    source: &Source,
    model: &mut Stored,
    name_of: impl Fn(&str, &Entries) -> Option<String>,
) -> Result<()> {
    let (mut graph, parameters) = source.outline().map_err(unsupported)?;
    let (mut names, mut missing) = (HashMap::new(), Vec::new());
    for (key, Parameter { dtype, shape, role, .. }) in parameters {
        let Some(name) = name_of(&key, &model.entries) else {
            missing.push(key);
            continue;
        };
        let entry = model.entries.get_mut(&name).expect("it was found there");
        if let Some(reason) = entry.refusal() {
            bail!("tensor {name:?} cannot be read: {reason}");
        }
        ensure!(
            entry.shape == shape && entry.dtype.is_float() == dtype.is_float(),
            "tensor {name:?} is {} {:?}, but its settings call for {dtype} {shape:?}",
            entry.type_name(),
            entry.shape
        );
        (entry.dtype, entry.role) = (dtype, role);
        names.insert(key, name);
    }
    ensure!(
        missing.is_empty(),
        "its settings call for tensors that it lacks: {}",
        some_of(&missing)
    );

    // Weights that nothing reads mean another architecture than the settings tell of.
    let spare =
        listed(source, "spare")?.into_iter().map(|it| Ok(Glob::new(&it)?.compile_matcher()));
    let (spare, used) = (spare.collect::<Result<Vec<_>>>()?, BTreeSet::from_iter(names.values()));
    let mut strange = Vec::new();
    for (name, entry) in model.entries.iter_mut().filter(|it| !used.contains(it.0)) {
        entry.role = Role::Constant;
        strange.extend((!spare.iter().any(|it| it.is_match(name))).then_some(name));
    }
    ensure!(
        strange.is_empty(),
        "it has tensors that its settings have no use for: {}",
        some_of(&strange)
    );
    graph.rename(&names);
    let settings = source.settings();
    model.facts.extend(
        settings.get("model_type").and_then(|it| it.as_str()).map(|it| ("Family", it.into())),
    );
    (model.graph, model.card.family) = (Some(graph), Some(settings));
    Ok(())
}

/// A model that was saved without its head lacks the first part of each name, as in `bert.`.
pub fn name_among(key: &str, entries: &Entries) -> Option<String> {
    let old =
        OLD_ENDINGS.iter().filter_map(|[new, old]| Some(key.strip_suffix(new)?.to_owned() + old));
    let spellings = Vec::from_iter([key.to_owned()].into_iter().chain(old));
    let bare = spellings.iter().filter_map(|it| Some(it.split_once('.')?.1));
    spellings
        .iter()
        .map(String::as_str)
        .chain(bare)
        .find(|it| entries.contains_key(*it))
        .map(String::from)
}
