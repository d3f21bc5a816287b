//! From a card and its `tokenizer.json` to a file's keys.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    BYTE, CONTROL, CUTS, DECLARED_KEY, ENDS, NORMAL, SAMPLING, SPECIAL, TEMPLATE_KEY, UNKNOWN,
    UNUSED, USER_DEFINED, id_key, key, steps,
};
use crate::formats::gguf::keys::Keys;
use crate::model::{Card, Language, Sampling};

const MAX_VOCABULARY: usize = 1 << 22;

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
