//! What the card says of a model whose texts become tokens by a tokenizer.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Language {
    pub purpose: Purpose,
    /// The most tokens that it takes at once.
    pub context: usize,
    /// In Jinja.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// By the names that templates know them by, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    /// Each ends a text that the model writes.
    pub stop_tokens: Vec<u32>,
    /// What is put before every text.
    pub prefix: String,
    /// Whether texts are put in lower case first.
    pub lower_case: bool,
    /// Whether a text that is cut loses its start, and not its end.
    pub cuts_start: bool,
    /// How many tokens of a long text it learns from at a time, or is scored on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passage: Option<usize>,
    /// Those of the table that it learnt from: one of texts, or two, and then the classes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// Files hold it beside the card.
    #[serde(skip)]
    pub tokenizer: Option<TokenizerFile>,
}

/// What the first output is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    /// Scores for the token after each.
    #[default]
    Generation,
    Embedding,
    /// Scores of which one is right.
    Classes,
    /// Scores that are each a yes or a no.
    Answers,
    Numbers,
    /// Scores for the class of each token.
    Tags,
}

/// The text of a `tokenizer.json`, which takes megabytes and so is produced on demand.
#[derive(Clone)]
pub struct TokenizerFile(Arc<dyn Fn() -> Result<Bytes> + Send + Sync>);

impl TokenizerFile {
    pub fn new(read: impl Fn() -> Result<Bytes> + Send + Sync + 'static) -> Self {
        Self(Arc::new(read))
    }

    pub fn json(&self) -> Result<Bytes> {
        self.0()
    }
}

impl PartialEq for TokenizerFile {
    fn eq(&self, other: &Self) -> bool {
        self.json().ok() == other.json().ok()
    }
}

impl fmt::Debug for TokenizerFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("tokenizer.json")
    }
}
