//! A repository's tokenizer, as transformers puts it together from its files and its settings.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde_json::{Value, json};

use super::Folder;
use crate::formats::tokenizer::{Parts, byte_level, vocabulary};
use crate::model::TokenizerFile;

/// Older repositories have only the vocabulary of BERT's tokenizer, or of GPT-2's.
pub fn read(
    folder: &mut Folder,
    own: &Value,
    special: &BTreeMap<String, String>,
) -> Result<Option<TokenizerFile>> {
    ensure!(
        own["split_special_tokens"] != true,
        "tokenizer_config.json: split_special_tokens is not supported"
    );
    let (mut own, special) =
        (if own.is_object() { own.clone() } else { json!({}) }, special.clone());
    if let Some(json) = folder.bytes("tokenizer.json")? {
        return Ok(Some(TokenizerFile::new(move || overruled(&json, &own))));
    }
    if !own["added_tokens_decoder"].is_object() {
        let added = folder.json("added_tokens.json")?;
        let added = added.as_object().into_iter().flatten();
        own["added_tokens_decoder"] =
            added.map(|(token, id)| (id.to_string(), json!({"content": token}))).collect();
    }
    if let Some(words) = folder.text("vocab.txt")? {
        return Ok(Some(TokenizerFile::new(move || {
            word_pieces(&words, &own, &special)?.into_json()
        })));
    }
    let Some((words, merges)) = folder.text("vocab.json")?.zip(folder.text("merges.txt")?) else {
        return Ok(None);
    };
    Ok(Some(TokenizerFile::new(move || byte_pairs([&words, &merges], &own, &special)?.into_json())))
}

/// For BERT and GPT-2, some settings count for more than `tokenizer.json` does.
fn overruled(file: &Bytes, own: &Value) -> Result<Bytes> {
    let kind = own["tokenizer_class"].as_str();
    let is = |name| kind.is_none_or(|it| it.starts_with(name));
    let settings = [
        ("do_lower_case", "/normalizer/lowercase", is("Bert")),
        ("strip_accents", "/normalizer/strip_accents", is("Bert")),
        ("tokenize_chinese_chars", "/normalizer/handle_chinese_chars", is("Bert")),
        (
            "add_prefix_space",
            "/pre_tokenizer/add_prefix_space",
            is("GPT2") && own["add_prefix_space"] == true,
        ),
    ];
    let mut given = settings.iter().filter(|it| it.2 && own[it.0].is_boolean()).peekable();
    if given.peek().is_none() {
        return Ok(file.clone());
    }
    let mut json: Value =
        serde_json::from_slice(file).context("tokenizer.json is not valid JSON")?;
    for (key, place, _) in given {
        json.pointer_mut(place).into_iter().for_each(|it| *it = own[key].clone());
    }
    Ok(serde_json::to_vec(&json)?.into())
}

/// Those in `special` that are in the vocabulary, and those that `own` lists.
fn add_tokens<'a>(parts: &mut Parts, own: &Value, special: impl Iterator<Item = &'a str>) {
    let mut all = BTreeMap::from_iter(
        special.filter_map(|it| Some((parts.model["vocab"][it].as_u64()?, (it.to_owned(), true)))),
    );
    for (id, token) in own["added_tokens_decoder"].as_object().into_iter().flatten() {
        all.extend(
            id.parse()
                .ok()
                .filter(|id| !all.contains_key(id))
                .zip(token["content"].as_str().map(|it| (it.to_owned(), token["special"] == true))),
        );
    }
    for (id, (content, is_special)) in all {
        parts.add_token(id, &content, is_special)["normalized"] = (!is_special).into();
    }
}

fn word_pieces(words: &str, own: &Value, special: &BTreeMap<String, String>) -> Result<Parts> {
    let usual = [
        ("unk_token", "[UNK]"),
        ("cls_token", "[CLS]"),
        ("sep_token", "[SEP]"),
        ("pad_token", "[PAD]"),
        ("mask_token", "[MASK]"),
    ];
    let tokens @ [unknown, first, last, ..] =
        usual.map(|(key, usual)| special.get(key).map_or(usual, String::as_str));
    let mut parts = Parts {
        normalizer: json!({
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": own["tokenize_chinese_chars"] != false,
            "strip_accents": own["strip_accents"], "lowercase": own["do_lower_case"] != false,
        }),
        pre_tokenizer: json!({"type": "BertPreTokenizer"}),
        decoder: json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
        model: json!({"type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}),
        ..Parts::default()
    };
    parts.model["vocab"] = vocabulary(Vec::from_iter(words.lines()).into_iter());
    let [first, last] = [first, last].map(|it| {
        parts.model["vocab"][it]
            .as_u64()
            .map(|id| Some((it, id)))
            .with_context(|| format!("vocab.txt lacks {it}"))
    });
    parts.frame([first?, last?]);
    add_tokens(&mut parts, own, tokens.into_iter());
    Ok(parts)
}

fn byte_pairs(
    [words, merges]: [&str; 2],
    own: &Value,
    special: &BTreeMap<String, String>,
) -> Result<Parts> {
    let kind = own["tokenizer_class"].as_str().unwrap_or("GPT2Tokenizer");
    ensure!(
        kind.starts_with("GPT2"),
        "{kind} needs a tokenizer.json; saving it with transformers writes one"
    );
    let merges =
        Vec::from_iter(merges.lines().filter(|it| !it.starts_with("#version") && !it.is_empty()));
    let model = json!({"type": "BPE", "merges": merges});
    let mut parts = Parts {
        pre_tokenizer: byte_level(true),
        decoder: byte_level(true),
        model,
        ..Parts::default()
    };
    parts.model["vocab"] = serde_json::from_str(words).context("vocab.json is not valid JSON")?;
    parts.pre_tokenizer["add_prefix_space"] = (own["add_prefix_space"] == true).into();
    if own["add_bos_token"] == true {
        let first = special.get("bos_token").map_or("<|endoftext|>", String::as_str);
        let id = parts.model["vocab"][first]
            .as_u64()
            .with_context(|| format!("vocab.json lacks {first}"))?;
        parts.frame([Some((first, id)), None]);
    }
    add_tokens(&mut parts, own, special.values().map(String::as_str).chain(["<|endoftext|>"]));
    Ok(parts)
}
