//! What going on with a text needs of a model: its tokens, the scores of the next, and their spelling.

use anyhow::{Context as _, Result, ensure};

use super::job::Job;
use crate::commands::exit::usage;
use crate::commands::feed::EngineName;
use crate::data::tokens::{Speller, Tokenizer};
use crate::data::{chat, text};
use crate::infer::{ClassScores, Decoder, Stepwise, fixed_batch, lanes};
use crate::runtime::tensor::Tensor;

const BYTES: usize = 256;

pub enum Alphabet {
    Bytes(encoding_rs::Decoder),
    Tokens(Box<Speller>),
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub alphabet: Alphabet,
    /// The most tokens that the model sees at once.
    pub context: usize,
    pub is_chat: bool,
}

impl Prompt {
    pub fn new(job: &mut Job, text: &str) -> Result<Self> {
        let (name, flags, card) = (&job.name, &job.args.generation, &job.model.card);
        let template =
            card.generating().and_then(|it| it.chat_template.as_ref()).filter(|_| !flags.raw);
        if flags.system.is_some() && template.is_none() {
            return Err(usage(format!("{name} has no chat template, so it takes no --system")));
        }
        let Some(language) = card.generating() else { return Self::of_bytes(job, text) };
        let tokenizer = Tokenizer::new(language).context(name.clone())?;
        let tokens = match template {
            Some(template) => chat::render(template, language, flags.system.as_deref(), text)
                .and_then(|it| tokenizer.encode_bare(&it)),
            None => tokenizer.encode(text),
        };
        let (mut tokens, context) = (tokens.context(name.clone())?.ids, language.context);
        if tokens.is_empty() {
            let first = tokenizer.special("bos_token").or(language.stop_tokens.first().copied());
            tokens.push(first.with_context(|| {
                format!("{name} has no token to start a text with; give it a prompt")
            })?);
        }
        ensure!(
            tokens.len() <= context,
            "{name}: the prompt has {} tokens, but the model takes at most {context}; shorten it",
            tokens.len()
        );
        let alphabet = Alphabet::Tokens(tokenizer.speller(&tokens).into());
        Ok(Self { tokens, alphabet, context, is_chat: template.is_some() })
    }

    fn of_bytes(job: &mut Job, text: &str) -> Result<Self> {
        let (name, card) = (&job.name, &job.model.card);
        let other = if card.language.is_some() { "; give it --text" } else { "" };
        let window = card.text.ok_or_else(|| {
            usage(format!(
                "{name} was not trained on a text to go on with, so it takes no --prompt{other}"
            ))
        })?;
        let input = text::input_of(&job.graph.inputs).context(name.clone())?;
        let context = text::fixed_length(input).unwrap_or(window.context).max(1);
        // With nothing before it, a text starts as a line does.
        let tokens =
            Vec::from_iter(if text.is_empty() { "\n" } else { text }.bytes().map(u32::from));
        if tokens.len() > context {
            job.context.console.warn(format!(
                "{name} sees only the last {context} of the prompt's {} bytes",
                tokens.len()
            ));
        }
        let alphabet = Alphabet::Bytes(encoding_rs::UTF_8.new_decoder_without_bom_handling());
        Ok(Self { tokens, alphabet, context, is_chat: false })
    }
}

impl Alphabet {
    /// The characters that `token` completes.
    pub fn spell(&mut self, token: u32) -> Result<String> {
        match self {
            Self::Tokens(speller) => speller.push(token),
            Self::Bytes(decoder) => {
                let mut piece = String::with_capacity(16);
                let _ = decoder.decode_to_string(&[token as u8], &mut piece, false);
                Ok(piece)
            }
        }
    }

    pub fn rest(&self) -> Result<String> {
        if let Self::Tokens(speller) = self { speller.rest() } else { Ok(String::new()) }
    }
}

/// `None` where each token must take a run on the whole text, as tract's do.
pub fn stepwise(job: &Job, capacity: usize) -> Option<Stepwise> {
    Stepwise::of(job.model, capacity)
        .filter(|_| !job.args.verify && !matches!(job.args.engine, EngineName::Tract))
}

/// The logits of the token after `tokens`, of which the model sees at most `length`.
pub fn next_scores(
    job: &mut Job,
    decoder: Option<&mut Decoder>,
    tokens: &[u32],
    length: usize,
) -> Result<Vec<f32>> {
    let scores = match decoder {
        Some(decoder) => decoder
            .read(&mut job.context.session, &[&tokens[decoder.position..]])
            .context(job.name.clone())?
            .to_vec(),
        None => from_window(job, &tokens[tokens.len().saturating_sub(length)..], length)?,
    };
    ensure!(!lanes::has_nan(&scores), "{}: it gives NaN instead of scores", job.name);
    Ok(scores)
}

fn from_window(job: &mut Job, seen: &[u32], length: usize) -> Result<Vec<f32>> {
    let (input, batch) = (
        text::input_of(&job.graph.inputs).context(job.name.clone())?,
        fixed_batch(job.graph).unwrap_or(1),
    );
    // What follows a token cannot change its scores, so one plan serves every length.
    let row = seen.iter().copied().chain(std::iter::repeat(seen[0])).take(length);
    let ids =
        Tensor::new(&[batch, length], row.cycle().take(batch * length).collect()).cast(input.dtype);
    let output = job.run(&[ids])?.swap_remove(0);
    let width = output.count() / (batch * length);
    ensure!(
        output.shape().last() == Some(&width),
        "{}: it does not give scores of shape [N, length, tokens]",
        job.name
    );
    let rows = output.reshaped(&[batch * length, width]);
    let last = rows.view(rows.layout().sliced(0, seen.len() - 1, 1)).to_vec::<f32>();
    Ok(match job.model.card.language {
        Some(_) => last,
        None => ClassScores::of(job.model)
            .prediction(&last[..width.min(BYTES)])
            .log_probabilities()
            .into(),
    })
}
