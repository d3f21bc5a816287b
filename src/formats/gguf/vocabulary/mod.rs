//! GGUF's tokenizers, to and from `tokenizer.json`: GPT-2's pairs of bytes, and SentencePiece's of letters.

mod read;
mod write;

pub use read::describe;
use serde_json::{Value, json};
pub use write::put;

use crate::formats::tokenizer::byte_level;

// The types of tokens.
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
/// Says that the file's keys name every token that ends a text.
const DECLARED_KEY: &str = "shrew.ends_are_declared";
const SAMPLING: [&str; 4] = [
    "general.sampling.temp",
    "general.sampling.top_k",
    "general.sampling.top_p",
    "general.sampling.penalty_repeat",
];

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
