//! How a repository's texts are read and written: its tokenizer, its chat template and its sampling.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Folder;
use crate::formats::tokenizer::{Parts, byte_level, vocabulary};
use crate::model::{Card, Language, Purpose, Sampling, Settings, TokenizerFile};

const GENERATION: &str = "generation_config.json";
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "cls_token", "sep_token", "mask_token"];
/// Ways to choose tokens that shrew lacks, each with the number that turns it off.
const OTHER_WAYS: [(&str, f64); 7] = [
    ("num_beams", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("min_new_tokens", 0.0),
    ("suppress_tokens", 0.0),
    ("bad_words_ids", 0.0),
];

pub fn describe(
    folder: &mut Folder,
    (config, family): (&Value, &Settings),
    card: &mut Card,
) -> Result<()> {
    let (own, named) =
        (folder.json("tokenizer_config.json")?, folder.json("special_tokens_map.json")?);
    let special_tokens = BTreeMap::from_iter(SPECIAL_TOKENS.iter().filter_map(|&key| {
        let token = own.get(key).unwrap_or(&named[key]);
        Some((key.to_owned(), token.get("content").unwrap_or(token).as_str()?.to_owned()))
    }));
    let purpose = match (
        Purpose::deserialize(&family["purpose"]).context("its family's purpose")?,
        config["problem_type"].as_str(),
    ) {
        (Purpose::Classes, Some("multi_label_classification")) => Purpose::Answers,
        (Purpose::Classes, Some("regression")) => Purpose::Numbers,
        (Purpose::Classes, _) if family.get("num_labels") == Some(&json!(1)) => Purpose::Numbers,
        (purpose, _) => purpose,
    };
    let context = family
        .get("context")
        .and_then(Value::as_u64)
        .filter(|&it| it > 0)
        .context("it has no context length")?;
    // sentence-transformers keeps its limit there.
    let stated =
        own["model_max_length"].as_u64().filter(|&it| it > 0 && purpose != Purpose::Generation);
    let tokenizer = tokenizer(folder, &own, &special_tokens)?;
    let context = context.min(stated.unwrap_or(context)) as usize;
    let mut language =
        Language { purpose, context, special_tokens, tokenizer, ..Language::default() };
    if purpose == Purpose::Generation {
        let listed = own["chat_template"]
            .as_array()
            .and_then(|all| all.iter().find(|it| it["name"] == "default"));
        let template = listed.map_or(&own["chat_template"], |it| &it["template"]).as_str();
        language.chat_template = folder.text("chat_template.jinja")?.or(template.map(String::from));
        let generation = Some(folder.json(GENERATION)?)
            .filter(Value::is_object)
            .unwrap_or_else(|| config.clone());
        let ends = generation.get("eos_token_id").unwrap_or(&config["eos_token_id"]);
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        language.stop_tokens = ends.iter().filter_map(|it| it.as_u64()?.try_into().ok()).collect();
        card.sampling = Some(sampling(&generation, &mut folder.warnings))
            .filter(|it| *it != Sampling::default());
    }
    card.language = Some(language);
    Ok(())
}

fn sampling(generation: &Value, warnings: &mut Vec<String>) -> Sampling {
    for (key, _) in
        OTHER_WAYS.iter().filter(|(key, off)| !generation[key].is_null() && generation[key] != *off)
    {
        warnings.push(format!("its {GENERATION} sets {key}, which shrew does not apply"));
    }
    let number = |key: &str| generation[key].as_f64().filter(|&it| it > 0.0);
    Sampling {
        temperature: if generation["do_sample"] == false {
            Some(0.0)
        } else {
            number("temperature")
        },
        top_k: number("top_k").map(|it| it as usize),
        top_p: number("top_p"),
        max_tokens: None,
        repetition_penalty: number("repetition_penalty").filter(|&it| it != 1.0),
    }
}

/// Older repositories have only the vocabulary of BERT's tokenizer, or of GPT-2's.
fn tokenizer(
    folder: &mut Folder,
    own: &Value,
    special: &BTreeMap<String, String>,
) -> Result<Option<TokenizerFile>> {
    if let Some(json) = folder.bytes("tokenizer.json")? {
        return Ok(Some(TokenizerFile::new(move || Ok(json.clone()))));
    }
    let (own, special) = (own.clone(), special.clone());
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

/// Those in `special` that are in the vocabulary, and those that `own` lists.
fn add_tokens<'a>(parts: &mut Parts, own: &Value, special: impl Iterator<Item = &'a str>) {
    let mut all = BTreeMap::from_iter(
        special.filter_map(|it| Some((parts.model["vocab"][it].as_u64()?, (it.to_owned(), true)))),
    );
    for (id, token) in own["added_tokens_decoder"].as_object().into_iter().flatten() {
        all.extend(
            id.parse()
                .ok()
                .zip(token["content"].as_str().map(|it| (it.to_owned(), token["special"] == true))),
        );
    }
    all.into_iter()
        .for_each(|(id, (content, is_special))| parts.add_token(id, &content, is_special));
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
    anyhow::ensure!(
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
    add_tokens(&mut parts, own, special.values().map(String::as_str).chain(["<|endoftext|>"]));
    Ok(parts)
}
