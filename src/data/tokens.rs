//! Texts to tokens and back, by a model's own tokenizer.

use anyhow::{Context, Result, anyhow, bail};
use tokenizers::{DecodeOptions, EncodeOptions, Inputs, TruncationDirection, TruncationParams};

use crate::model::Language;
use crate::runtime::graph::ValueInfo;
use crate::runtime::tensor::Tensor;

/// Tokens that make no character after this many never will.
const MAX_HELD: usize = 16;

pub struct Tokenizer<'a> {
    language: &'a Language,
    inner: tokenizers::Tokenizer,
}

#[derive(Clone, Default)]
pub struct Tokens {
    pub ids: Vec<u32>,
    /// Which text of a pair each is from. Empty if they are all from the first.
    kinds: Vec<u8>,
}

fn failure(cause: tokenizers::Error) -> anyhow::Error {
    anyhow!("its tokenizer fails: {cause}")
}

impl<'a> Tokenizer<'a> {
    pub fn new(language: &'a Language) -> Result<Self> {
        let file = language.tokenizer.as_ref().context(
            "it has no tokenizer that shrew reads; put its tokenizer.json beside it, or give it token ids with --input",
        )?;
        let inner = tokenizers::from_bytes(file.json().context("its tokenizer")?);
        Ok(Self {
            language,
            inner: inner.map_err(|it| anyhow!("its tokenizer cannot be read: {it}"))?,
        })
    }

    /// Whole, and with the tokens that the model expects around it, as is the next.
    pub fn encode(&self, text: &str) -> Result<Tokens> {
        self.encode_texts(&[text], None)
    }

    /// One text or a pair, of which the longer is cut to leave `most` tokens.
    pub fn encode_texts(&self, texts: &[&str], most: Option<usize>) -> Result<Tokens> {
        let Language { prefix, lower_case, .. } = self.language;
        let cased = |text: String| if *lower_case { text.to_lowercase() } else { text };
        let first = cased(format!("{prefix}{}", texts[0]));
        let inputs = match texts.get(1) {
            Some(&second) => (first, cased(second.into())).into(),
            None => first.into(),
        };
        let mut cut = TruncationParams::new(most.unwrap_or_default());
        if self.language.cuts_start {
            cut.direction = TruncationDirection::Left;
        }
        let options = most.map_or(whole(), |_| whole().with_truncation(cut));
        self.run(inputs, &options)
    }

    /// With nothing around it: a chat template writes those tokens itself.
    pub fn encode_bare(&self, text: &str) -> Result<Tokens> {
        self.run(text.into(), &whole().with_add_special_tokens(false))
    }

    fn run(&self, inputs: Inputs, options: &EncodeOptions) -> Result<Tokens> {
        let encodings = self.inner.encode(inputs, options).wait().map_err(failure)?;
        let tokens = encodings.first().map(|it| Tokens {
            ids: it.ids().into(),
            kinds: it.type_ids().unwrap_or_default().into(),
        });
        Ok(tokens.unwrap_or_default())
    }

    /// As the vocabulary spells it.
    pub fn spelling(&self, id: u32) -> String {
        self.inner.id_to_token(id).unwrap_or_default()
    }

    pub fn special(&self, role: &str) -> Option<u32> {
        self.inner.token_to_id(self.language.special_tokens.get(role)?)
    }

    /// For the tokens that follow `prompt`, on which their spaces may depend.
    pub fn speller(&self, prompt: &[u32]) -> Speller {
        Speller {
            inner: self.inner.clone(),
            before: prompt[prompt.len().saturating_sub(MAX_HELD)..].into(),
            held: Vec::new(),
        }
    }
}

/// A `tokenizer.json` may ask for padding and for cutting, which are the caller's business.
fn whole() -> EncodeOptions {
    EncodeOptions::default().without_padding().without_truncation()
}

/// Turns tokens into text as they come. A character may take several.
pub struct Speller {
    inner: tokenizers::Tokenizer,
    /// The latest tokens that were spelt.
    before: Vec<u32>,
    held: Vec<u32>,
}

impl Speller {
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.held.push(id);
        let piece = self.rest()?;
        if piece.is_empty()
            || (piece.ends_with(char::REPLACEMENT_CHARACTER) && self.held.len() < MAX_HELD)
        {
            return Ok(String::new());
        }
        self.before = std::mem::take(&mut self.held);
        Ok(piece)
    }

    /// What has not been spelt, since it is no whole character yet.
    pub fn rest(&self) -> Result<String> {
        let spell =
            |ids: &[u32]| self.inner.decode(ids, &DecodeOptions::default()).map_err(failure);
        let (start, whole) =
            (spell(&self.before)?, spell(&[&self.before[..], &self.held].concat())?);
        // A byte that is no UTF-8 spoils those before it.
        whole.strip_prefix(&start).map_or_else(|| spell(&self.held), |it| Ok(it.into()))
    }
}

/// A row of `length` for each of `texts`, for each of a model's `inputs`.
pub fn padded(texts: &[&Tokens], length: usize, inputs: &[ValueInfo]) -> Result<Vec<Tensor>> {
    let tensors = inputs.iter().map(|info| {
        let value: fn(&Tokens, usize) -> i64 = match &*info.name {
            "input_ids" => |it, at| it.ids.get(at).map_or(0, |&it| it.into()),
            "attention_mask" => |it, at| (at < it.ids.len()).into(),
            "token_type_ids" => |it, at| it.kinds.get(at).map_or(0, |&it| it.into()),
            _ => bail!("it takes {info}, which a tokenizer does not give"),
        };
        let values = texts.iter().flat_map(|text| (0..length).map(move |at| value(text, at)));
        Ok(Tensor::new(&[texts.len(), length], values.collect()).cast(info.dtype))
    });
    tensors.collect()
}
