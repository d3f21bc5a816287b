//! A folder as Hugging Face's libraries save one. Its `config.json` picks a family and fills that in,
//! which gives the weights a graph; its other files give them a card.

mod embedding;
pub mod family;
mod images;
mod texts;
mod tokenizers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde_json::Value;

use super::read_beside;
use super::sw::Source;
use super::text::{check_not_lfs_pointer, without_byte_order_mark};
use crate::model::{Entry, Settings, Stored};

pub const CONFIG: &str = "config.json";
/// sentence-transformers' list of what follows the model.
pub const MODULES: &str = "modules.json";
/// Those that may be read besides the weights and the tokenizer, at any depth.
pub const SETTINGS_FILES: [&str; 11] = [
    CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "added_tokens.json",
    MODULES,
    OWN_FAMILY,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];
/// The first of these sets that a repository has whole makes its tokenizer.
pub const TOKENIZER_FILES: [&[&str]; 3] =
    [&["tokenizer.json"], &["vocab.txt"], &["vocab.json", "merges.txt"]];
/// A program of this name in the folder is its family.
pub const OWN_FAMILY: &str = "model.sw";
/// Labels take about a megabyte for 20,000 classes.
const MAX_SETTINGS_BYTES: usize = 64 << 20;
const IMAGENET_LABELS: &str = include_str!("../../../assets/imagenet/labels.txt");

struct Folder<'a> {
    path: &'a Path,
    read: Vec<PathBuf>,
    warnings: Vec<String>,
}

impl<'a> Folder<'a> {
    fn new(path: &'a Path) -> Self {
        Self { path, read: Vec::new(), warnings: Vec::new() }
    }

    /// Without any byte-order mark. `None` if there is no such file.
    fn bytes(&mut self, name: &str) -> Result<Option<Bytes>> {
        if !self.path.join(name).is_file() {
            return Ok(None);
        }
        let (path, bytes) = read_beside(Some(self.path), name)?;
        check_not_lfs_pointer(&bytes).with_context(|| name.to_owned())?;
        self.read.push(path);
        Ok(Some(bytes.slice_ref(without_byte_order_mark(&bytes))))
    }

    fn text(&mut self, name: &str) -> Result<Option<String>> {
        let Some(bytes) = self.bytes(name)? else { return Ok(None) };
        ensure!(
            bytes.len() <= MAX_SETTINGS_BYTES,
            "{name} is over the limit of {} MiB",
            MAX_SETTINGS_BYTES >> 20
        );
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "{name} is not UTF-8 text");
        Ok(Some(text.replace("\r\n", "\n")))
    }

    /// Null if there is no such file.
    fn json(&mut self, name: &str) -> Result<Value> {
        let Some(text) = self.text(name)? else { return Ok(Value::Null) };
        serde_json::from_str(&quote_non_finite(&text))
            .with_context(|| format!("{name} is not valid JSON"))
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As strings, they are refused only by a
/// family that needs a number there.
fn quote_non_finite(json: &str) -> String {
    let mut is_escaped = false;
    let pieces = json.split(|letter| {
        let is_quote = letter == '"' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        is_quote
    });
    // Every second piece is the inside of a string.
    let pieces = pieces.enumerate().map(|(at, it)| match at % 2 {
        0 => it.replace("NaN", "\"NaN\"").replace("Infinity", "\"Infinity\"").replace("-\"", "\"-"),
        _ => it.into(),
    });
    Vec::from_iter(pieces).join("\"")
}

/// If that fails, the weights stay as they are, and `model` has the cause.
pub fn describe(path: &Path, model: &mut Stored) {
    if model.graph.is_some() || model.graph_refusal.is_some() || !path.join(CONFIG).is_file() {
        return;
    }
    let mut folder = Folder::new(path);
    match described(&mut folder, model.clone()) {
        Ok(whole) => *model = whole,
        Err(cause) => model.graph_refusal = Some(format!("{cause:#}")),
    }
    model.further_files.extend(folder.read);
    model.warnings.extend(folder.warnings);
}

/// Fails if `config` names a model that shrew has no family for, which shows without its weights.
pub fn check_family(path: &Path) -> Result<()> {
    family_of(path).map(drop)
}

/// Whether its answers would depend on [`MODULES`].
pub fn may_have_modules(path: &Path) -> bool {
    family_of(path).is_ok_and(|it| {
        let it = Value::from(it.settings());
        it["purpose"] == "embedding" && it["head"] == ""
    })
}

fn family_of(path: &Path) -> Result<Source> {
    family::find(&settings_of(&Folder::new(path).json(CONFIG)?)?)
}

/// transformers leaves the table of the scores untied if the file has one with values of its own.
fn has_own_head(model: &Stored) -> bool {
    let Some(head) = model.entries.get("lm_head.weight") else { return false };
    let start = |it: &Entry| Some(it.pieces().ok()?.next()?.to_vec::<f32>());
    let alike = model.entries.values().filter(|it| it.shape == head.shape);
    let own = start(head);
    alike.filter(|it| start(it) == own).count() == 1
}

fn described(folder: &mut Folder, mut model: Stored) -> Result<Stored> {
    let config = folder.json(CONFIG)?;
    let mut settings = settings_of(&config)?;
    if config["tie_word_embeddings"] != false && has_own_head(&model) {
        settings.insert("tie_word_embeddings".into(), false.into());
    }
    let sentences = embedding::Modules::read(folder)?;
    sentences.iter().for_each(|it| it.fill_in(&mut settings));
    let source = match folder.bytes(OWN_FAMILY)? {
        Some(text) => Source::parse_with(OWN_FAMILY, &text, Some(folder.path), &settings)?,
        None => family::find(&settings)?,
    };
    folder.read.extend_from_slice(source.further_files());
    family::apply(&source, &mut model, family::name_among).map_err(|cause| {
        match config.get("quantization_config") {
            Some(it) => cause.context(format!(
                "it is quantized by {}, which shrew cannot run; use the original model",
                it["quant_method"]
            )),
            None => cause,
        }
    })?;

    let (settings, card) = (source.settings(), &mut model.card);
    if settings.contains_key("purpose") {
        texts::describe(folder, (&config, &settings), card)?;
    } else {
        card.image = images::preprocessing(folder, &config, &settings)?;
    }
    if let Some(sentences) = sentences {
        sentences.describe(card)?;
    }
    let gives_classes =
        model.graph.iter().flat_map(|it| it.outputs.first()).all(|it| it.name == "logits");
    if gives_classes && card.generating().is_none() {
        card.labels = labels(&config);
    }
    Ok(model)
}

/// The keys of `config`, with the few that the libraries spell in several ways under one name.
fn settings_of(config: &Value) -> Result<Settings> {
    let Some(mut settings) = config.as_object().cloned() else {
        bail!("{CONFIG} holds no settings")
    };
    for rope in ["rope_parameters", "rope_scaling"].iter().flat_map(|it| config[it].as_object()) {
        ensure!(
            !rope.values().any(Value::is_object),
            "{CONFIG}: rope_parameters for each kind of layer are not supported"
        );
        settings.extend(rope.get("type").map(|it| ("rope_type".into(), it.clone())));
        settings.extend(rope.clone());
    }
    // Any other null stands for the default.
    settings
        .entry("sliding_window")
        .and_modify(|it| *it = if it.is_null() { 0.into() } else { it.take() });
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let head = match class.rsplit_once("For") {
        Some((_, head)) => head,
        None if class.ends_with("LMHeadModel") => "CausalLM",
        None if class.contains("Heads") => class,
        None => "",
    };
    let timm = &config["pretrained_cfg"];
    let labels = config["id2label"].as_object().map(|it| it.len().into());
    let derived = [
        ("head", head.into()),
        ("model_type", config["architecture"].clone()),
        (
            "num_labels",
            labels.unwrap_or_else(|| {
                config.get("num_classes").unwrap_or(&timm["num_classes"]).clone()
            }),
        ),
        ("num_channels", timm["input_size"][0].clone()),
    ];
    settings
        .extend(derived.into_iter().filter(|it| !it.1.is_null()).map(|(key, it)| (key.into(), it)));
    Ok(settings)
}

fn labels(config: &Value) -> Vec<String> {
    let text = |it: &Value| it.as_str().map_or_else(|| it.to_string(), String::from);
    if let Some(names) = config["id2label"].as_object() {
        return (0..names.len())
            .map(|it| it.to_string())
            .map(|id| names.get(&id).map_or(id, text))
            .collect();
    }
    let timm = &config["pretrained_cfg"];
    match config.get("label_names").unwrap_or(&timm["label_names"]).as_array() {
        Some(names) => {
            let described =
                names.iter().map(|it| config["label_descriptions"].get(text(it)).unwrap_or(it));
            described.map(text).collect()
        }
        // timm takes any thousand classes to be those.
        None if config.get("num_classes").unwrap_or(&timm["num_classes"]) == 1000 => {
            IMAGENET_LABELS.lines().map(String::from).collect()
        }
        None => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_only_python_writes_become_strings() {
        let written = r#"{"a\"NaN\\": [-1, NaN, Infinity, -Infinity], "b": "Infinity"}"#;
        let expected = r#"{"a\"NaN\\": [-1, "NaN", "Infinity", "-Infinity"], "b": "Infinity"}"#;
        assert_eq!(quote_non_finite(written), expected);
    }
}
