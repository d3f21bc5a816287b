//! `tokenizer.json`: compressed, as model files hold it, and put together for a vocabulary that comes without one.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::model::TokenizerFile;

/// Eight times the largest in common use.
const MAX_JSON_BYTES: u64 = 256 << 20;

pub fn compress(file: &TokenizerFile) -> Result<Bytes> {
    let mut out = GzEncoder::new(Vec::new(), Compression::default());
    out.write_all(&file.json()?)?;
    Ok(out.finish()?.into())
}

pub fn from_compressed(bytes: Bytes) -> TokenizerFile {
    TokenizerFile::new(move || {
        let mut json = Vec::new();
        GzDecoder::new(&*bytes)
            .take(MAX_JSON_BYTES + 1)
            .read_to_end(&mut json)
            .context("it is damaged")?;
        ensure!(
            json.len() as u64 <= MAX_JSON_BYTES,
            "it is over the limit of {} MiB",
            MAX_JSON_BYTES >> 20
        );
        Ok(json.into())
    })
}

/// The sections of the file.
#[derive(Default)]
pub struct Parts {
    pub added_tokens: Vec<Value>,
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub post_processor: Value,
    pub decoder: Value,
    pub model: Value,
}

impl Parts {
    /// A token that is found in a text before anything else is done to that.
    pub fn add_token(&mut self, id: u64, content: &str, is_special: bool) -> &mut Value {
        let at = self.added_tokens.len();
        self.added_tokens.push(json!({
            "id": id, "content": content, "special": is_special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }));
        &mut self.added_tokens[at]
    }

    /// Puts the tokens `first` and `last`, each with its id, around every text.
    pub fn frame(&mut self, [first, last]: [Option<(&str, u64)>; 2]) {
        let token = |it: Option<(&str, u64)>, kind| {
            it.map(|it| json!({"SpecialToken": {"id": it.0, "type_id": kind}}))
        };
        let text = |name, kind| Some(json!({"Sequence": {"id": name, "type_id": kind}}));
        let all = [token(first, 0), text("A", 0), token(last, 0), text("B", 1), token(last, 1)];
        let [single, pair] = [&all[..3], &all].map(|it| Vec::from_iter(it.iter().flatten()));
        let named = [first, last].into_iter().flatten();
        let tokens = Value::from_iter(
            named.map(|(name, id)| (name, json!({"id": name, "ids": [id], "tokens": [name]}))),
        );
        self.post_processor = json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens});
    }

    pub fn into_json(self) -> Result<Bytes> {
        let Self { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model } = self;
        let sections = [
            ("version", "1.0".into()),
            ("added_tokens", added_tokens.into()),
            ("normalizer", normalizer),
            ("pre_tokenizer", pre_tokenizer),
            ("post_processor", post_processor),
            ("decoder", decoder),
            ("model", model),
        ];
        Ok(serde_json::to_vec(&Value::from_iter(sections))?.into())
    }
}

/// GPT-2's letters for bytes, as a pre-tokenizer or a decoder. `splits_words` cuts by its pattern first.
pub fn byte_level(splits_words: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": splits_words})
}

/// Each token with its place as its id. Of equal ones the first counts.
pub fn vocabulary<'a>(
    tokens: impl DoubleEndedIterator<Item = &'a str> + ExactSizeIterator,
) -> Value {
    tokens.enumerate().rev().map(|(id, token)| (token, id)).collect()
}
