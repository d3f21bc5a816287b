//! A language model's two kinds of work, on made-up tokens: reading a prompt, and writing after it.

use anyhow::Result;

use crate::infer::{Decoder, Stepwise};
use crate::model::Model;
use crate::runtime::{Session, random};

const USUAL_COUNTS: [usize; 2] = [512, 128];

pub struct Phases {
    pub stepwise: Stepwise,
    pub prompt: Vec<u32>,
    pub written: Vec<u32>,
}

impl Phases {
    /// `counts` are the tokens of the prompt and those after it. `None` if `model` has no cache.
    pub fn of(model: &Model, counts: [Option<usize>; 2], seed: u64) -> Result<Option<Self>> {
        let (Some(language), Some(vocabulary)) = (model.card.generating(), model.vocabulary())
        else {
            return Ok(None);
        };
        let context = language.context;
        let new = counts[1].unwrap_or(
            USUAL_COUNTS[1].min(context.saturating_sub(counts[0].unwrap_or(context / 2))).max(1),
        );
        let read = counts[0].unwrap_or(USUAL_COUNTS[0].min(context.saturating_sub(new)).max(1));
        anyhow::ensure!(
            read.saturating_add(new) <= context,
            "it takes at most {context} tokens, not {read} and {new} more"
        );
        let mut prompt = Vec::from_iter(
            (0..read + new).map(|at| (random::key(seed, at as u64) % vocabulary as u64) as u32),
        );
        let written = prompt.split_off(read);
        Ok(Stepwise::of(model, read + new).map(|stepwise| Self { stepwise, prompt, written }))
    }

    pub fn read(&self, decoder: &mut Decoder, session: &mut Session) -> Result<()> {
        decoder.position = 0;
        decoder.read(session, &[&self.prompt]).map(drop)
    }

    /// The first `count` tokens after the prompt, which must have been read.
    pub fn write(&self, count: usize, decoder: &mut Decoder, session: &mut Session) -> Result<()> {
        decoder.position = self.prompt.len();
        self.written[..count]
            .chunks(1)
            .try_for_each(|token| decoder.read(session, &[token]).map(drop))
    }
}
