//! The Llama family in llama.cpp's terms: its keys for the settings, and its names for the tensors.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::keys::Keys;
use super::{tensors, vocabulary};
use crate::formats::repository::family;
use crate::model::{Entries, Entry, Settings, Stored};
use crate::runtime::tensor::{DType, Tensor};

const ARCHITECTURE_KEY: &str = "general.architecture";
const DIVISORS: &str = "rope_freqs.weight";
const MAX_HEAD_SIZE: usize = 1 << 16;
/// Each setting with its key, after the architecture's name.
const COUNTS: [[&str; 2]; 9] = [
    ["num_hidden_layers", "block_count"],
    ["max_position_embeddings", "context_length"],
    ["hidden_size", "embedding_length"],
    ["intermediate_size", "feed_forward_length"],
    ["num_attention_heads", "attention.head_count"],
    ["num_key_value_heads", "attention.head_count_kv"],
    ["head_dim", "attention.key_length"],
    ["head_dim", "rope.dimension_count"],
    ["vocab_size", "vocab_size"],
];
const NUMBERS: [[&str; 2]; 2] =
    [["rms_norm_eps", "attention.layer_norm_rms_epsilon"], ["rope_theta", "rope.freq_base"]];
/// Keys that change nothing, or are dealt with one by one.
const OTHER_KEYS: [&str; 6] = [
    "attention.value_length",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    "rope.scale_linear",
];
const NAMES: [[&str; 2]; 13] = [
    ["embed_tokens", "token_embd"],
    ["norm", "output_norm"],
    ["lm_head", "output"],
    ["rope_freqs", "rope_freqs"],
    ["input_layernorm", "attn_norm"],
    ["self_attn.q_proj", "attn_q"],
    ["self_attn.k_proj", "attn_k"],
    ["self_attn.v_proj", "attn_v"],
    ["self_attn.o_proj", "attn_output"],
    ["post_attention_layernorm", "ffn_norm"],
    ["mlp.gate_proj", "ffn_gate"],
    ["mlp.up_proj", "ffn_up"],
    ["mlp.down_proj", "ffn_down"],
];

/// `model.layers.3.mlp.up_proj.weight` is `blk.3.ffn_up.weight`, and so is that.
fn name_for(name: &str) -> Option<String> {
    let (path, kind) = name.strip_prefix("model.").unwrap_or(name).rsplit_once('.')?;
    let (layer, part) = match path.strip_prefix("layers.").or(path.strip_prefix("blk.")) {
        Some(rest) => {
            rest.split_once('.').map(|(number, part)| (format!("blk.{number}."), part))?
        }
        None => (String::new(), path),
    };
    Some(format!("{layer}{}.{kind}", NAMES.iter().find(|it| it.contains(&part))?[1]))
}

/// `model`, with a graph and a card.
pub fn described(keys: &Keys, mut model: Stored) -> Result<Stored> {
    let architecture = keys
        .text(ARCHITECTURE_KEY)
        .context("it names no architecture, so it holds only weights")?;
    ensure!(
        ["llama", "qwen2"].contains(&&*architecture),
        "of GGUF's architectures shrew runs llama and qwen2, not {architecture:?}"
    );
    ensure!(
        keys.count("split.count") <= Some(1),
        "it is one of several parts; join them with llama-gguf-split --merge"
    );
    let (key, has) = (
        |end: &str| format!("{architecture}.{end}"),
        |name: &str| model.entries.contains_key(name),
    );
    let is_known = |end: &str| {
        OTHER_KEYS.contains(&end) || COUNTS.iter().chain(&NUMBERS).any(|it| it[1] == end)
    };
    // A model without experts may still count them.
    let others = keys.0.iter().map(|it| &*it.0).filter(|it| !it.contains("expert"));
    let (mut asked, start) = (others.chain(keys.not_zero()), key(""));
    if let Some(key) = asked.find(|it| it.strip_prefix(&start).is_some_and(|it| !is_known(it))) {
        bail!("its key {key} is not supported");
    }
    let counts = COUNTS
        .iter()
        .filter(|it| it[1] != "rope.dimension_count")
        .map(|it| (it[0], keys.count(&key(it[1])).into()));
    let numbers = NUMBERS.iter().map(|it| (it[0], keys.number(&key(it[1])).into()));
    let factor = ["rope.scaling.factor", "rope.scale_linear"]
        .iter()
        .find_map(|it| keys.number(&key(it)))
        .filter(|&it| it != 0.0);
    let scaling = keys.text(&key("rope.scaling.type")).unwrap_or("linear".into());
    let others = [
        ("model_type", json!(architecture)),
        (
            "vocab_size",
            json!(model.entries.get("token_embd.weight").and_then(|it| it.shape.first())),
        ),
        ("tie_word_embeddings", json!(!has("output.weight"))),
        ("attention_bias", json!(has("blk.0.attn_output.bias"))),
        ("qkv_bias", json!(has("blk.0.attn_q.bias"))),
        ("mlp_bias", json!(has("blk.0.ffn_up.bias"))),
        ("has_divisors", json!(has(DIVISORS))),
        ("pairs_are_neighbours", json!(architecture == "llama")),
        ("rope_type", json!(factor.and(Some(scaling)).filter(|it| it != "none"))),
        ("factor", json!(factor)),
        (
            "original_max_position_embeddings",
            json!(keys.count(&key("rope.scaling.original_context_length"))),
        ),
    ];
    let settings =
        counts.chain(numbers).chain(others).map(|(name, it): (&str, Value)| (name.to_owned(), it));
    let source = family::find(&settings.collect())?;
    let settings = source.settings();
    let turned = keys.count(&key("rope.dimension_count"));
    ensure!(
        turned.is_none_or(|it| settings["head_dim"] == it),
        "{} must be a head's whole size",
        key("rope.dimension_count")
    );
    family::apply(&source, &mut model, |key, entries| {
        name_for(key).filter(|it| entries.contains_key(it))
    })?;
    vocabulary::describe(keys, family::context(&settings)?, &mut model);
    Ok(model)
}

/// Fails unless llama.cpp could run `model` from a GGUF file.
pub fn check_writable(model: &Stored) -> Result<()> {
    let is_llama = |it: &Settings| it.contains_key("pairs_are_neighbours");
    ensure!(
        !model.gguf_keys.is_empty()
            || (model.graph.is_some() && model.card.family.as_ref().is_some_and(is_llama)),
        "only models of the Llama family are written as gguf{}; name a .safetensors, .onnx or .hrry file",
        model.graph_refusal.as_ref().map(|it| format!(", and {it}")).unwrap_or_default()
    );
    Ok(())
}

/// Leaves it keys and tensors alone, and returns warnings.
pub fn adapt(model: &mut Stored) -> Result<Vec<String>> {
    check_writable(model)?;
    model.drop_spare_tensors();
    let (settings, mut warnings) = (Value::from(model.card.family.take()), Vec::new());
    let number =
        |name: &str| settings[name].as_f64().with_context(|| format!("its settings lack {name}"));
    ensure!(
        settings["hidden_act"] == "silu" || settings["hidden_act"] == "swish",
        "llama.cpp has no hidden_act but silu for it"
    );
    let architecture = if settings["model_type"] == "qwen2" { "qwen2" } else { "llama" };
    let (mut keys, key) = (Keys::default(), |end: &str| format!("{architecture}.{end}"));
    keys.put(ARCHITECTURE_KEY, architecture);
    keys.put("general.quantization_version", 2_u32);
    let window = settings["sliding_window"].as_f64().filter(|_| settings["has_window"] == true);
    for [name, end] in COUNTS.into_iter().chain([["head_dim", "attention.value_length"]]) {
        let shorter = window
            .filter(|&it| end == "context_length" && number(name).is_ok_and(|whole| it < whole));
        warnings.extend(shorter.map(|it| {
            format!("llama.cpp has no sliding window for it, so its context becomes {it} tokens")
        }));
        keys.put(&key(end), shorter.unwrap_or(number(name)?) as u32);
    }
    for [name, end] in NUMBERS {
        keys.put(&key(end), number(name)? as f32);
    }

    let (mut entries, size) = (Entries::new(), number("head_dim")? as usize);
    ensure!(
        (2..=MAX_HEAD_SIZE).contains(&size),
        "its head_dim is {size}, and must be from 2 to {MAX_HEAD_SIZE}"
    );
    match settings["rope_type"].as_str().unwrap_or_default() {
        kind @ ("linear" | "yarn") => {
            let usual = [
                ("beta_fast", 32.0),
                ("beta_slow", 1.0),
                ("attention_factor", 1.0 + 0.1 * number("factor")?.ln()),
            ];
            let is_usual = usual
                .iter()
                .all(|(name, usual)| number(name).is_ok_and(|it| (it - usual).abs() < 1e-6));
            ensure!(
                kind == "linear" || (is_usual && settings["truncate"] == true),
                "gguf holds yarn only with its usual settings"
            );
            keys.put(&key("rope.scaling.type"), kind);
            keys.put(&key("rope.scaling.factor"), number("factor")? as f32);
            keys.put(
                &key("rope.scaling.original_context_length"),
                number("original_max_position_embeddings")? as u32,
            );
        }
        "llama3" => {
            let [base, context, factor, low, high] = [
                "rope_theta",
                "original_max_position_embeddings",
                "factor",
                "low_freq_factor",
                "high_freq_factor",
            ]
            .map(number);
            let (base, context, factor, low, high) = (base?, context?, factor?, low?, high?);
            let divisors = (0..size / 2).map(|pair| {
                let turns = context / TAU / base.powf((2 * pair) as f64 / size as f64);
                let share = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (share + (1.0 - share) / factor).recip() as f32
            });
            entries
                .insert(DIVISORS.into(), Entry::of(Tensor::new(&[size / 2], divisors.collect())));
        }
        _ => {}
    }
    let is_reordered = architecture == "llama" && settings["pairs_are_neighbours"] != true;
    for (old, mut entry) in std::mem::take(&mut model.entries) {
        let name = name_for(&old)
            .with_context(|| format!("llama.cpp has no name for the tensor {old:?}"))?;
        if is_reordered && (name.contains(".attn_q.") || name.contains(".attn_k.")) {
            ensure!(
                entry.shape.first().is_some_and(|&it| it > 0 && it % size == 0),
                "{old:?} is not whole heads"
            );
            entry = if tensors::holds(&entry) { entry } else { entry.converted(DType::F32) };
            entry = tensors::with_rows(&entry, move |row| {
                row / size * size + row % 2 * (size / 2) + row % size / 2
            })?;
        }
        entries.insert(name, entry);
    }
    vocabulary::put(&model.card, number("vocab_size")? as usize, &mut keys)
        .context("its tokenizer")?;
    (model.graph, model.entries, model.gguf_keys) = (None, entries, keys.0);
    Ok(warnings)
}
