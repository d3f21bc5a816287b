//! GGUF's tokenizers, to and from `tokenizer.json`: GPT-2's pairs of bytes, and SentencePiece's of letters.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::keys::Keys;
use crate::formats::tokenizer::{Parts, byte_level, vocabulary};
use crate::model::{Card, Language, Sampling, Stored, TokenizerFile};

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;
const TEMPLATE_KEY: &str = "tokenizer.chat_template";
/// Each as templates call it, and as its key does.
const SPECIAL: [[&str; 2]; 4] = [
    ["bos_token", "bos"],
    ["eos_token", "eos"],
    ["unk_token", "unknown"],
    ["pad_token", "padding"],
];
const ENDS: [&str; 3] = ["eos", "eot", "eom"];
/// llama.cpp also stops at these, which many files do not declare.
const USUAL_ENDS: [&str; 5] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];
/// Says that the file's keys name every token that ends a text.
const DECLARED_KEY: &str = "shrew.ends_are_declared";
const SAMPLING: [&str; 4] = [
    "general.sampling.temp",
    "general.sampling.top_k",
    "general.sampling.top_p",
    "general.sampling.penalty_repeat",
];
const MAX_VOCABULARY: usize = 1 << 22;

/// How a text is cut before its bytes are merged: llama.cpp's names for that way, and the pattern
/// that takes the place of GPT-2's.
const CUTS: [(&[&str], Option<&str>); 5] = [
    (&["gpt-2"], None),
    (&["smollm"], None),
    (
        &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        Some(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        &["qwen2", "deepseek-r1-qwen"],
        Some(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        &["tekken"],
        Some(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
];

fn key(end: &str) -> String {
    format!("tokenizer.ggml.{end}")
}

fn id_key(role: &str) -> String {
    key(&format!("{role}_token_id"))
}

/// The pre-tokenizers of one of the `CUTS`.
fn steps((names, pattern): (&[&str], Option<&str>)) -> Vec<Value> {
    let digits =
        (names == ["smollm"]).then(|| json!({"type": "Digits", "individual_digits": true}));
    let split = pattern.map(|it| json!({"type": "Split", "pattern": {"Regex": it}, "behavior": "Isolated", "invert": false}));
    digits.into_iter().chain(split).chain([byte_level(pattern.is_none())]).collect()
}

pub fn describe(keys: &Keys, context: usize, model: &mut Stored) {
    let tokens = keys.texts(&key("tokens"));
    let special = SPECIAL.iter().filter_map(|[name, role]| {
        Some((name.to_string(), tokens.get(keys.count(&id_key(role))?)?.clone()))
    });
    let usual = USUAL_ENDS.iter().filter_map(|end| tokens.iter().position(|it| it == end));
    let mut stop_tokens =
        Vec::from_iter(ENDS.iter().filter_map(|it| keys.count(&id_key(it))).map(|it| it as u32));
    if keys.flag(DECLARED_KEY) != Some(true) {
        stop_tokens.extend(Vec::from_iter(
            usual.map(|it| it as u32).filter(|it| !stop_tokens.contains(it)),
        ));
    }
    let (kind, cut, own) =
        (keys.text(&key("model")).unwrap_or_default(), keys.text(&key("pre")), keys.clone());
    let tokenizer = match (
        &*kind,
        CUTS.into_iter().find(|it| it.0.contains(&cut.as_deref().unwrap_or("gpt-2"))),
    ) {
        ("llama", _) => Some(TokenizerFile::new(move || of_letters(&own).into_json())),
        ("gpt2", Some(cut)) => Some(TokenizerFile::new(move || of_bytes(&own, cut).into_json())),
        ("" | "none" | "no_vocab", _) => None,
        _ => {
            model.warnings.push(format!(
                "its tokenizer ({kind}, {}) is not supported, so it takes only token ids",
                cut.unwrap_or_default()
            ));
            None
        }
    };
    let (special_tokens, chat_template) = (special.collect(), keys.text(TEMPLATE_KEY));
    model.card.language = Some(Language {
        context,
        chat_template,
        special_tokens,
        stop_tokens,
        tokenizer,
        ..Language::default()
    });
    let [temperature, top_k, top_p, repetition_penalty] = SAMPLING.map(|it| keys.number(it));
    let sampling = Sampling {
        temperature,
        top_k: top_k.map(|it| it as usize).filter(|&it| it > 0),
        top_p,
        max_tokens: None,
        repetition_penalty,
    };
    model.card.sampling = Some(sampling).filter(|it| *it != Sampling::default());
}

/// What both kinds have. `adds_first` is for a file that does not say.
fn common(keys: &Keys, tokens: &[String], adds_first: bool) -> Parts {
    let mut parts = Parts { model: json!({"type": "BPE"}), ..Parts::default() };
    parts.model["vocab"] = vocabulary(tokens.iter().map(String::as_str));
    for ((token, kind), id) in tokens.iter().zip(keys.numbers(&key("token_type"))).zip(0..) {
        if [UNKNOWN, CONTROL, USER_DEFINED, UNUSED].contains(&(kind as i32)) {
            parts.add_token(id, token, kind as i32 != USER_DEFINED);
        }
    }
    parts.frame([("bos", adds_first), ("eos", false)].map(|(role, usual)| {
        let id = keys
            .count(&id_key(role))
            .filter(|_| keys.flag(&key(&format!("add_{role}_token"))).unwrap_or(usual))?;
        Some((&**tokens.get(id)?, id as u64))
    }));
    parts
}

fn of_bytes(keys: &Keys, cut: (&[&str], Option<&str>)) -> Parts {
    let takes_whole_words = ["llama-bpe", "tekken"].contains(&cut.0[0]);
    let mut parts = common(keys, &keys.texts(&key("tokens")), takes_whole_words);
    (parts.model["merges"], parts.model["ignore_merges"]) =
        (keys.texts(&key("merges")).into(), takes_whole_words.into());
    if cut.0[0] == "qwen2" {
        parts.normalizer = json!({"type": "NFC"});
    }
    Parts {
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps(cut)}),
        decoder: byte_level(true),
        ..parts
    }
}

/// SentencePiece joins the neighbours that make the token with the best score.
fn of_letters(keys: &Keys) -> Parts {
    let (tokens, scores, kinds) = (
        keys.texts(&key("tokens")),
        keys.numbers(&key("scores")),
        keys.numbers(&key("token_type")),
    );
    let is_plain = |id: &usize| kinds.get(*id).is_none_or(|&it| it as i32 == NORMAL);
    let ids = HashMap::<&str, usize>::from_iter(
        (0..tokens.len()).filter(is_plain).map(|id| (&*tokens[id], id)),
    );
    let mut merges = Vec::new();
    for (token, &id) in &ids {
        let halves = token.char_indices().skip(1).take(256).map(|(at, _)| token.split_at(at));
        let known =
            halves.filter_map(|(left, right)| Some([id, *ids.get(left)?, *ids.get(right)?]));
        merges.extend(known.map(|it| (scores.get(id).copied().unwrap_or(0.0), it)));
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    let mut parts = common(keys, &tokens, true);
    parts.model["merges"] =
        merges.iter().map(|(_, [_, left, right])| json!([tokens[*left], tokens[*right]])).collect();
    parts.model["unk_token"] = json!(tokens.get(keys.count(&id_key("unknown")).unwrap_or(0)));
    (parts.model["byte_fallback"], parts.model["fuse_unk"]) = (true.into(), true.into());
    let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let (mut before, mut after) = (
        vec![replace(" ", "▁")],
        vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})],
    );
    if keys.flag(&key("add_space_prefix")) != Some(false) {
        before.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        after.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Parts {
        normalizer: json!({"type": "Sequence", "normalizers": before}),
        decoder: json!({"type": "Sequence", "decoders": after}),
        ..parts
    }
}

/// A section of a `tokenizer.json`, as a list even if it is no sequence.
fn listed<'a>(section: &'a Value, field: &str) -> &'a [Value] {
    section[field].as_array().map_or(std::slice::from_ref(section), Vec::as_slice)
}

/// For a model that scores `size` tokens.
pub fn put(card: &Card, size: usize, keys: &mut Keys) -> Result<()> {
    let Some((language, file)) =
        card.language.as_ref().and_then(|it| Some((it, it.tokenizer.as_ref()?)))
    else {
        keys.put(&key("model"), "none");
        return Ok(());
    };
    let json: Value = serde_json::from_slice(&file.json()?)?;
    let (model, plain) = (&json["model"], json["model"]["vocab"].as_object());
    let plain = plain
        .filter(|_| model["merges"].is_array())
        .context("gguf holds only those that merge pairs (BPE)")?;
    let (is_of_letters, mut tokens) = (model["byte_fallback"] == true, BTreeMap::new());
    for (token, id) in plain {
        let is_byte = is_of_letters && token.len() == 6 && token.starts_with("<0x");
        tokens.insert(id.as_u64(), (token.clone(), if is_byte { BYTE } else { NORMAL }));
    }
    for added in json["added_tokens"].as_array().into_iter().flatten() {
        let kind = match &added["content"] {
            content if is_of_letters && *content == model["unk_token"] => UNKNOWN,
            _ if added["special"] == true => CONTROL,
            _ => USER_DEFINED,
        };
        tokens.insert(
            added["id"].as_u64(),
            (added["content"].as_str().unwrap_or_default().into(), kind),
        );
    }
    ensure!(
        size <= MAX_VOCABULARY && tokens.keys().all(|it| *it < Some(size as u64)),
        "it has tokens beyond the model's {size}"
    );
    let (tokens, kinds): (Vec<_>, Vec<_>) = (0..size as u64)
        .map(|id| tokens.remove(&Some(id)).unwrap_or((format!("[PAD{id}]"), UNUSED)))
        .unzip();
    let merges = Vec::from_iter(listed(model, "merges").iter().map(|it| {
        it.as_str().map_or_else(
            || [0, 1].map(|side| it[side].as_str().unwrap_or_default()).join(" "),
            String::from,
        )
    }));
    if is_of_letters {
        let ranks = HashMap::<_, _>::from_iter(
            merges.iter().enumerate().rev().map(|(rank, it)| (it.replacen(' ', "", 1), rank)),
        );
        let mut starts = listed(&json["normalizer"], "normalizers")
            .iter()
            .chain(listed(&json["pre_tokenizer"], "pretokenizers"));
        keys.put(&key("model"), "llama");
        keys.put(
            &key("scores"),
            Vec::from_iter(
                tokens.iter().map(|it| -(ranks.get(it).copied().unwrap_or(merges.len()) as f32)),
            ),
        );
        keys.put(
            &key("add_space_prefix"),
            starts.any(|it| {
                it["type"] == "Prepend"
                    || (it["type"] == "Metaspace" && it["prepend_scheme"] != "never")
            }),
        );
    } else {
        keys.put(&key("model"), "gpt2");
        keys.put(&key("pre"), name_of_cut(listed(&json["pre_tokenizer"], "pretokenizers"))?);
        keys.put(&key("merges"), Vec::from_iter(merges.iter().map(String::as_str)));
    }
    keys.put(&key("tokens"), Vec::from_iter(tokens.iter().map(String::as_str)));
    keys.put(&key("token_type"), kinds);
    put_roles(language, (&tokens, &json["post_processor"]), keys);
    let Sampling { temperature, top_k, top_p, repetition_penalty, .. } =
        card.sampling.unwrap_or_default();
    top_k.into_iter().for_each(|it| keys.put(SAMPLING[1], it.min(size) as i32));
    for (key, number) in SAMPLING.into_iter().zip([temperature, None, top_p, repetition_penalty]) {
        number.into_iter().for_each(|it| keys.put(key, it as f32));
    }
    Ok(())
}

fn name_of_cut(found: &[Value]) -> Result<&'static str> {
    let is_like = |(found, known): (&Value, &Value)| {
        let mut fields = known.as_object().into_iter().flatten();
        fields
            .all(|(key, it)| key == "trim_offsets" || found.get(key).unwrap_or(&json!(true)) == it)
    };
    let fits = |cut: &(&[&str], Option<&str>)| {
        steps(*cut).len() == found.len() && found.iter().zip(&steps(*cut)).all(is_like)
    };
    let Some(cut) = CUTS.into_iter().find(fits) else {
        bail!(
            "llama.cpp would cut texts in another way than its pre_tokenizer does; write safetensors"
        )
    };
    Ok(cut.0[0])
}

/// Which tokens begin and end a text.
fn put_roles(language: &Language, (tokens, post_processor): (&[String], &Value), keys: &mut Keys) {
    let frame = listed(post_processor, "processors").iter().find_map(|it| it["single"].as_array());
    let [first, last] = [frame.and_then(|it| it.first()), frame.and_then(|it| it.last())]
        .map(|it| it?["SpecialToken"]["id"].as_str());
    let id_of = |token: &str| tokens.iter().position(|it| it == token).map(|it| it as u32);
    let mut ends = language.stop_tokens.clone();
    ends.retain(|&it| (it as usize) < tokens.len());
    for [name, role] in SPECIAL {
        let named = language.special_tokens.get(name).and_then(|it| id_of(it));
        let id = match role {
            "bos" => first.and_then(id_of).or(named),
            "eos" => named.or(ends.first().copied()).inspect(|id| ends.retain(|it| it != id)),
            _ => named,
        };
        id.into_iter().for_each(|id| keys.put(&id_key(role), id));
    }
    ENDS[1..].iter().zip(&ends).for_each(|(role, &id)| keys.put(&id_key(role), id));
    keys.put(DECLARED_KEY, ends.len() < ENDS.len());
    keys.put(&key("add_bos_token"), first.is_some());
    keys.put(&key("add_eos_token"), last.is_some());
    language.chat_template.iter().for_each(|it| keys.put(TEMPLATE_KEY, it.as_str()));
}
