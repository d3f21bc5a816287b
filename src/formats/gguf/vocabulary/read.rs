//! From a file's keys to the card's language, with a `tokenizer.json` that is made on demand.

use std::collections::HashMap;

use serde_json::json;

use super::{
    CONTROL, CUTS, DECLARED_KEY, ENDS, NORMAL, SAMPLING, SPECIAL, TEMPLATE_KEY, UNKNOWN, UNUSED,
    USER_DEFINED, id_key, key, steps,
};
use crate::formats::gguf::keys::Keys;
use crate::formats::tokenizer::{Parts, byte_level, vocabulary};
use crate::model::{Language, Sampling, Stored, TokenizerFile};

/// llama.cpp also stops at these, which many files do not declare.
const USUAL_ENDS: [&str; 5] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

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
