//! Answers for texts: an embedding, a class, or a class for each token.

use anyhow::{Context as _, Result, anyhow, ensure};
use console::{Alignment, measure_text_width, pad_str};
use serde::Serialize;

use super::guess::Guess;
use super::job::Job;
use crate::commands::exit::usage;
use crate::data::read_text;
use crate::data::tokens::{Tokenizer, Tokens, padded};
use crate::infer::batching::BATCH_TOKENS;
use crate::infer::{ClassScores, Prediction, lanes, outputs};
use crate::model::{Language, Purpose};
use crate::report::text::{counted, printable};
use crate::report::{self, Progress};
use crate::runtime::tensor::Tensor;

/// So many texts are sorted by length together, and answered before more are read.
const GROUP: usize = 4096;
/// On a terminal.
const TEXT_COLUMN: usize = 40;
const SHOWN_VALUES: usize = 3;

#[derive(Serialize)]
struct Answer<'a> {
    input: &'a str,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Embedding(Vec<f32>),
    Top(Vec<Guess>),
    Values(Vec<f32>),
    Tokens(Vec<Tag>),
    Error(String),
}

#[derive(Serialize)]
struct Tag {
    token: String,
    #[serde(flatten)]
    guess: Guess,
}

struct Reader<'a> {
    job: Job<'a>,
    language: &'a Language,
    tokenizer: Tokenizer<'a>,
    cut: usize,
}

pub fn run(job: Job) -> Result<()> {
    let (name, flags, card) = (job.name.clone(), &job.args.texts, &job.model.card);
    let language = match &card.language {
        Some(language) if language.purpose != Purpose::Generation => language,
        None if card.text.is_none() => {
            return Err(usage(format!("{name} has no tokenizer, so it takes no text")));
        }
        _ => {
            return Err(usage(format!(
                "{name} writes text; give it a --prompt, or a --dataset for its perplexity"
            )));
        }
    };
    ensure!(
        job.output.is_none() || language.purpose != Purpose::Tags,
        usage("its scores have a row for each token, so they are not saved; use --json")
    );
    ensure!(
        flags.query.is_none() || language.purpose != Purpose::Embedding,
        usage(format!(
            "{name} gives embeddings, and --query is for a reranker; embed it with --text"
        ))
    );
    let file = flags.lines.as_deref().map(read_text).transpose()?.unwrap_or_default();
    let texts =
        Vec::from_iter(flags.text.iter().map(String::as_str).chain(file.trim_end().lines()));
    let widest = texts.iter().take(GROUP).map(|it| measure_text_width(&printable(it))).max();
    let column = job.context.results.is_terminal().then(|| widest.unwrap_or(0).min(TEXT_COLUMN));
    let progress = Progress::of_answers(&job.context.console, texts.len() as u64);
    let mut reader = Reader {
        job,
        language,
        tokenizer: Tokenizer::new(language).context(name.clone())?,
        cut: 0,
    };

    let (mut kept, mut is_whole) = (Vec::new(), true);
    for (first, texts) in (1..).step_by(GROUP).zip(texts.chunks(GROUP)) {
        let tokens =
            Vec::from_iter((first..).zip(texts).map(|(number, text)| reader.tokens(number, text)));
        let results = reader.results(&Vec::from_iter(tokens.iter().flatten()), &progress)?;
        kept.extend(results.iter().filter(|_| reader.job.output.is_some()).cloned());
        let mut results = results.into_iter();
        progress.aside(|| {
            texts.iter().zip(tokens).try_for_each(|(input, tokens)| {
                let outcome = match tokens {
                    Ok(tokens) => reader
                        .outcome(&tokens, results.next().expect("one for each that was read"))?,
                    Err(error) => {
                        report::console::error(&error);
                        is_whole = false;
                        Outcome::Error(format!("{error:#}"))
                    }
                };
                let line = if reader.job.output.is_some() {
                    String::new()
                } else {
                    reader.line(input, &outcome, column)
                };
                reader.job.report(&line, Answer { input, outcome: &outcome })
            })
        })?;
    }
    drop(progress);

    let Reader { mut job, cut, .. } = reader;
    if cut > 0 {
        let texts = counted(cut, "text was", "texts were");
        job.context
            .console
            .warn(format!("{texts} cut to the {} tokens that {name} takes", language.context));
    }
    if !is_whole {
        return job.fail();
    }
    if job.output.is_some() {
        job.save(&[outputs::stack(&kept)?])?;
    }
    job.finish()
}

/// Each length and batch size needs a plan, so they come from a short list: four for each doubling.
fn rounded_up(count: usize) -> usize {
    count.max(1).next_multiple_of((count.next_power_of_two() / 8).max(1))
}

impl Reader<'_> {
    fn tokens(&mut self, number: usize, text: &str) -> Result<Tokens> {
        let (flags, context) = (&self.job.args.texts, self.language.context);
        let texts = Vec::from_iter(flags.query.as_deref().into_iter().chain([text]));
        let whole = self.tokenizer.encode_texts(&texts, None)?;
        match whole.ids.len() {
            count if count <= context => Ok(whole),
            _ if flags.truncate => {
                self.cut += 1;
                self.tokenizer.encode_texts(&texts, Some(context))
            }
            count => Err(anyhow!(
                "{} {number} has {count} tokens, but the model takes at most {context}; split it, or let --truncate cut it",
                if flags.lines.is_some() { "line" } else { "text" }
            )),
        }
    }

    /// The first output for each, in order. Texts of like length run together.
    fn results(&mut self, texts: &[&Tokens], progress: &Progress) -> Result<Vec<Tensor>> {
        let has_mask = self.job.graph.inputs.iter().any(|it| it.name == "attention_mask");
        let context = self.language.context;
        let length = |&at: &usize| {
            if has_mask {
                rounded_up(texts[at].ids.len()).min(context)
            } else {
                texts[at].ids.len()
            }
        };
        let (mut order, mut results) = (Vec::from_iter(0..texts.len()), vec![None; texts.len()]);
        order.sort_by_key(length);
        for mut alike in order.chunk_by(|a, b| length(a) == length(b)) {
            let length = length(&alike[0]);
            while !alike.is_empty() {
                let batch = alike
                    .split_off(..1 << alike.len().min(BATCH_TOKENS / length.max(1)).max(1).ilog2())
                    .expect("it has as many");
                let inputs = padded(
                    &Vec::from_iter(batch.iter().map(|&it| texts[it])),
                    length,
                    &self.job.graph.inputs,
                );
                let output = self.job.run(&inputs.context(self.job.name.clone())?)?.swap_remove(0);
                ensure!(
                    output.shape().first() == Some(&batch.len()),
                    "{}: its first output has no row for each text",
                    self.job.name
                );
                for (row, &at) in batch.iter().enumerate() {
                    results[at] = Some(output.view(output.layout().sliced(0, row, 1)));
                }
                progress.advance(batch.len());
            }
        }
        Ok(results.into_iter().flatten().collect())
    }

    fn outcome(&self, tokens: &Tokens, output: Tensor) -> Result<Outcome> {
        let values: Vec<f32> = output.to_vec();
        ensure!(!lanes::has_nan(&values), "{}: it gives NaN", self.job.name);
        Ok(match self.language.purpose {
            Purpose::Embedding => Outcome::Embedding(values),
            Purpose::Numbers | Purpose::Generation => Outcome::Values(values),
            Purpose::Classes | Purpose::Answers => Outcome::Top(Guess::best(
                &self.job,
                &ClassScores::of(self.job.model).prediction(&values),
            )),
            Purpose::Tags => {
                let width = output.shape().last().map_or(1, |&it| it.max(1));
                let tags = tokens.ids.iter().zip(values.chunks(width)).map(|(&id, scores)| Tag {
                    token: self.tokenizer.spelling(id),
                    guess: Guess::best(&self.job, &Prediction::from_logits(scores)).swap_remove(0),
                });
                Outcome::Tokens(tags.collect())
            }
        })
    }

    /// `column` is the width of the texts, where the answers are to be aligned.
    fn line(&self, input: &str, outcome: &Outcome, column: Option<usize>) -> String {
        let (input, gap) = (printable(input), if column.is_some() { "  " } else { "\t" });
        let numbers = |values: &[f32]| Vec::from_iter(values.iter().map(f32::to_string)).join(" ");
        let answer = match outcome {
            Outcome::Error(_) => return String::new(),
            Outcome::Embedding(all) if column.is_some() && all.len() > SHOWN_VALUES => {
                let first =
                    String::from_iter(all[..SHOWN_VALUES].iter().map(|it| format!("{it:7.4} ")));
                format!("{gap}{first}… {} values", all.len())
            }
            Outcome::Embedding(all) | Outcome::Values(all) => format!("{gap}{}", numbers(all)),
            Outcome::Top(top) => Guess::cells(top, column.unwrap_or(0), &self.job),
            Outcome::Tokens(tags) => {
                let tags = Vec::from_iter(
                    tags.iter().map(|it| printable(&format!("{}/{}", it.token, it.guess.label))),
                );
                format!("{gap}{}", tags.join(" "))
            }
        };
        column.map_or(input.clone(), |it| pad_str(&input, it, Alignment::Left, Some("…")).into())
            + &answer
    }
}
