//! Goes on with a text, a token at a time.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::job::Job;
use super::writer::{self, Alphabet, Prompt};
use crate::data::read_text;
use crate::infer::{Decoder, Sampler};
use crate::report::text::{counted, printable};
use crate::report::units::figures;

const USUAL_TOKENS: usize = 256;

#[derive(Serialize)]
struct Answer {
    text: String,
    tokens: Vec<u32>,
    stop: Stop,
    prompt_tokens: usize,
    prompt_tokens_per_second: f64,
    tokens_per_second: f64,
}

/// Why the text ends.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Stop {
    Token,
    Text,
    MaxTokens,
    Context,
}

/// The new text, of which an end that may be the start of a stop text is held back.
struct Written<'a> {
    text: String,
    printed_bytes: usize,
    stops: &'a [String],
}

impl Written<'_> {
    /// Says whether a stop text has come, which is then cut off.
    fn add(&mut self, piece: &str) -> bool {
        self.text += piece;
        let first =
            self.stops.iter().filter_map(|it| self.text[self.printed_bytes..].find(it)).min();
        first.inspect(|at| self.text.truncate(self.printed_bytes + at)).is_some()
    }

    /// What is safe to print and has not been.
    fn fresh(&mut self) -> &str {
        let rest = &self.text[self.printed_bytes..];
        let mut starts = rest.char_indices().map(|it| it.0);
        let safe = starts
            .find(|&at| self.stops.iter().any(|it| it.starts_with(&rest[at..])))
            .unwrap_or(rest.len());
        self.printed_bytes += safe;
        &rest[..safe]
    }
}

pub fn run(mut job: Job) -> Result<()> {
    let (flags, model) = (&job.args.generation, job.model);
    let text = flags
        .prompt_file
        .as_deref()
        .map(read_text)
        .transpose()?
        .or(flags.prompt.clone())
        .unwrap_or_default();
    let Prompt { mut tokens, mut alphabet, context, is_chat } = Prompt::new(&mut job, &text)?;
    let (sampling, prompt_tokens) =
        (flags.sampling(model.card.sampling.unwrap_or_default()), tokens.len());
    let (mut sampler, asked) = (
        Sampler::new(sampling, job.args.machine.seed.unwrap_or(0)),
        sampling.max_tokens.unwrap_or(USUAL_TOKENS),
    );
    // A model of bytes goes on from the latest that it can see. The last token is never read.
    let (length, most) = match alphabet {
        Alphabet::Bytes(_) => (context, asked),
        Alphabet::Tokens(_) => {
            (context.min(prompt_tokens + asked), asked.min(context + 1 - prompt_tokens))
        }
    };
    let stepwise = writer::stepwise(&job, length);
    let mut decoder = stepwise.as_ref().map(|it| Decoder::new(it, model)).transpose()?;
    if job.context.results.is_terminal() && !is_chat {
        job.context.results.piece(&console::style(shown(&text)).dim().to_string())?;
    }

    let ends = model.card.generating().map_or(&[][..], |it| &it.stop_tokens);
    let (mut written, mut seconds) =
        (Written { text: String::new(), printed_bytes: 0, stops: &flags.stop }, Vec::new());
    let stop = loop {
        if seconds.len() == most {
            break if most < asked { Stop::Context } else { Stop::MaxTokens };
        }
        let (start, planned) = (Instant::now(), job.context.session.planning);
        let token = sampler
            .draw(writer::next_scores(&mut job, decoder.as_mut(), &tokens, length)?, &tokens);
        tokens.push(token);
        // Planning packs the weights, and so belongs to loading.
        seconds.push(
            start.elapsed().saturating_sub(job.context.session.planning - planned).as_secs_f64(),
        );
        if ends.contains(&token) {
            break Stop::Token;
        }
        if written.add(&alphabet.spell(token)?) {
            break Stop::Text;
        }
        job.context.results.piece(&shown(written.fresh()))?;
    };
    if stop != Stop::Text {
        written.text += &alphabet.rest()?;
    }
    job.context.results.piece(&(shown(&written.text[written.printed_bytes..]) + "\n"))?;

    let later = if seconds.len() > 1 { &seconds[1..] } else { &seconds };
    let answer = Answer {
        text: written.text,
        tokens: tokens.split_off(prompt_tokens),
        stop,
        prompt_tokens,
        prompt_tokens_per_second: prompt_tokens.min(context) as f64
            / seconds.first().unwrap_or(&f64::INFINITY),
        tokens_per_second: later.len() as f64 / later.iter().sum::<f64>(),
    };
    if stop == Stop::Context {
        job.context.console.warn(format!(
            "{}: the text ends here, since the model takes at most {context} tokens",
            job.name
        ));
    }
    if model.card.language.is_some() {
        job.context.console.note(&answer.speeds());
    }
    job.report("", answer)?;
    job.finish()
}

impl Answer {
    fn speeds(&self) -> String {
        let [read, written] =
            [self.prompt_tokens, self.tokens.len()].map(|it| counted(it, "token", "tokens"));
        let [reading, writing] =
            [self.prompt_tokens_per_second, self.tokens_per_second].map(figures);
        let more = if self.stop == Stop::MaxTokens { "; --max-tokens allows more" } else { "" };
        format!("Read {read} at {reading}/s, wrote {written} at {writing}/s{more}")
    }
}

/// Lines and tabs stay.
fn shown(text: &str) -> String {
    text.chars()
        .map(|it| {
            if matches!(it, '\n' | '\t') {
                it.into()
            } else {
                printable(it.encode_utf8(&mut [0; 4]))
            }
        })
        .collect()
}
