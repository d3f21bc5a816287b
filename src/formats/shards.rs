//! A model in several files, with a JSON index that says which holds each tensor; and model folders.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::description::{self, Flat};
use super::identify::{Signature, identify};
use super::metadata::OUR_PREFIX;
use super::output::Output;
use super::text::without_byte_order_mark;
use super::{Content, Format, GET_IT_AGAIN, parse, read_beside, safetensors};
use crate::model::{Stored, natural_order};

/// The ends of the names that a folder's model may have, in ranks from the likeliest.
const ENDINGS: [&[&str]; 7] = [
    &["/model.safetensors"],
    &[".safetensors.index.json"],
    &["/pytorch_model.bin", ".bin.index.json"],
    &[".safetensors", ".onnx", ".hrry", ".shrew"],
    &[".pt", ".pth", ".ckpt"],
    &[".bin", ".npz"],
    &[".gguf"],
];

#[derive(Serialize, Deserialize)]
struct Index {
    #[serde(default)]
    metadata: BTreeMap<String, Value>,
    weight_map: BTreeMap<String, String>,
}

/// The file to open for `folder`.
pub fn model_in(folder: &Path) -> Result<PathBuf> {
    let names = fs::read_dir(folder)?.map(|it| Ok(it?.file_name().to_string_lossy().into_owned()));
    let names = names.collect::<Result<BTreeSet<String>>>()?;
    Ok(folder.join(model_among(names.iter().map(String::as_str))?))
}

/// Whether a file of this name is one that a `config.json` would describe.
pub fn holds_weights_alone(name: &str) -> bool {
    ![".onnx", ".gguf"].iter().any(|it| name.ends_with(it))
}

/// The shards that an index names.
pub fn names_in(json: &[u8]) -> BTreeSet<String> {
    serde_json::from_slice(json)
        .map(|it: Index| it.weight_map.into_values().collect())
        .unwrap_or_default()
}

/// The one to open of a folder's files.
pub fn model_among<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Result<&'a str> {
    for endings in ENDINGS {
        let found = Vec::from_iter(
            names
                .clone()
                .filter(|it| endings.iter().any(|ending| format!("/{it}").ends_with(ending))),
        );
        ensure!(
            !found.iter().any(|it| it.contains("-of-0") && holds_weights_alone(it)),
            "it has shards, but their index.json is missing; download it too"
        );
        match found[..] {
            [] => {}
            [name] => return Ok(name),
            _ => bail!("it holds several models; name one of {}", found.join(", ")),
        }
    }
    bail!("it is a folder with no model file in it")
}

pub fn read(json: &[u8], folder: Option<&Path>) -> Result<(Format, Stored)> {
    let index = serde_json::from_slice(without_byte_order_mark(json));
    let Index { metadata, weight_map } = match index {
        Err(cause) if cause.is_eof() => bail!("it is JSON that is cut short; {GET_IT_AGAIN}"),
        other => other.ok().context(
            "it is JSON, but not the index of a model's shards; name the model's file or folder",
        )?,
    };
    let (mut whole, mut further_files, mut format) =
        (Flat::default(), Vec::new(), Format::Safetensors);
    let (shards, mut warnings) = (BTreeSet::from_iter(weight_map.values()), Vec::new());
    for &shard in &shards {
        let (path, bytes) = read_beside(folder, shard)?;
        let read = || match identify(&bytes)? {
            Signature::Safetensors => safetensors::read(bytes),
            Signature::Zip | Signature::Pickle => {
                let Content::Model(model) = parse(bytes, None)?.content else {
                    unreachable!("it is not text")
                };
                format = Format::PyTorch;
                warnings.extend(model.warnings);
                Ok(Flat { metadata: model.card.metadata, entries: model.entries })
            }
            _ => bail!("it is not safetensors or a PyTorch checkpoint"),
        };
        let Flat { metadata, entries } = read().with_context(|| format!("the shard {shard}"))?;
        whole.metadata.extend(metadata);
        whole.entries.extend(
            entries
                .into_iter()
                .filter(|(name, _)| weight_map.get(name).is_none_or(|it| it == shard)),
        );
        further_files.push(path);
    }
    // A PyTorch shard's scales have joined their weights by now.
    let is_missing = |name: &String| {
        !whole.entries.contains_key(name) && (format != Format::PyTorch || !name.contains("scale"))
    };
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| is_missing(name)) {
        bail!("the shard {shard} lacks the tensor {name:?}; download the model again");
    }
    let ours = metadata.into_iter().filter(|(key, _)| key.starts_with(OUR_PREFIX));
    whole.metadata.extend(ours.filter_map(|(key, value)| Some((key, value.as_str()?.into()))));
    let mut model = description::assemble(whole)?;
    model.further_files = further_files;
    model.warnings.extend(warnings);
    model.facts.push(("Shards", shards.len().to_string()));
    Ok((format, model))
}

/// Shards of at most `most_bytes`, but for a larger tensor, and then their index. A model that fits
/// one is a single file.
pub fn outputs(model: &Stored, file_name: &str, most_bytes: usize) -> Result<Vec<Output<'static>>> {
    let Flat { metadata, entries } = description::flatten(model, safetensors::holds)?;
    let mut entries = Vec::from_iter(entries);
    entries.sort_by(|a, b| natural_order(&a.0).cmp(&natural_order(&b.0)));
    let (mut shards, mut used, mut total) = (vec![Flat::default()], 0, 0);
    for (name, entry) in entries {
        if used > 0 && used + entry.codes_bytes() > most_bytes {
            shards.push(Flat::default());
            used = 0;
        }
        (used, total) = (used + entry.codes_bytes(), total + entry.codes_bytes());
        shards.last_mut().expect("there is one").entries.insert(name, entry);
    }
    if let [only] = &mut shards[..] {
        let flat = Flat { metadata, entries: only.entries.split_off("") };
        return Ok(vec![Output::new(file_name, move |out| safetensors::write_flat(&flat, out))]);
    }

    let (ours, free_form): (BTreeMap<_, _>, _) =
        metadata.into_iter().partition(|(key, _)| key.starts_with(OUR_PREFIX));
    let metadata = ours
        .into_iter()
        .map(|(key, text)| (key, text.into()))
        .chain([("total_size".into(), total.into())]);
    let mut index = Index { metadata: metadata.collect(), weight_map: BTreeMap::new() };
    let (stem, count, mut outputs) =
        (file_name.trim_end_matches(".safetensors"), shards.len(), Vec::new());
    for (number, mut shard) in (1..).zip(shards) {
        let name = format!("{stem}-{number:05}-of-{count:05}.safetensors");
        index.weight_map.extend(shard.entries.keys().map(|tensor| (tensor.clone(), name.clone())));
        shard.metadata.clone_from(&free_form);
        outputs.push(Output::new(&name, move |out| safetensors::write_flat(&shard, out)));
    }
    let json = serde_json::to_string_pretty(&index)?;
    outputs.push(Output::new(&format!("{stem}.safetensors.index.json"), move |out| {
        Ok(writeln!(out, "{json}")?)
    }));
    Ok(outputs)
}
