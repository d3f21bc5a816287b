//! How a repository's texts are read and written: its tokenizer, its chat template and its sampling.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Folder, family, tokenizers};
use crate::model::{Card, Language, Purpose, Sampling, Settings};

const GENERATION: &str = "generation_config.json";
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "cls_token", "sep_token", "mask_token"];
/// Ways to choose tokens that shrew lacks, each with the number that turns it off.
const OTHER_WAYS: [(&str, f64); 11] = [
    ("num_beams", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("min_new_tokens", 0.0),
    ("min_length", 0.0),
    ("suppress_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("forced_eos_token_id", -1.0),
    ("stop_strings", 0.0),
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
    let context = family::context(family)?;
    // sentence-transformers keeps its limit there.
    let stated =
        own["model_max_length"].as_u64().filter(|&it| it > 0 && purpose != Purpose::Generation);
    let tokenizer = tokenizers::read(folder, &own, &special_tokens)?;
    let context = stated.map_or(context, |it| context.min(it as usize));
    let cuts_start = own["truncation_side"] == "left";
    let mut language =
        Language { purpose, context, special_tokens, cuts_start, tokenizer, ..Language::default() };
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
    let is_on = |it: &Value, off: f64| !it.is_null() && *it != off && *it != json!([]);
    for (key, _) in OTHER_WAYS.iter().filter(|(key, off)| is_on(&generation[key], *off)) {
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
        max_tokens: number("max_new_tokens").map(|it| it.ceil() as usize),
        repetition_penalty: number("repetition_penalty").filter(|&it| it != 1.0),
    }
}
