//! Answers for image files, one after another.

use anyhow::Result;
use console::{Alignment, measure_text_width, pad_str};
use serde::Serialize;
use serde_json::Value;

use super::batches::Batches;
use super::guess::Guess;
use super::job::Job;
use super::summary::{Summary, summaries};
use crate::data::files::Entry;
use crate::data::image;
use crate::report::text::printable;
use crate::report::{self, Progress};
use crate::runtime::tensor::Tensor;

/// A longer path pushes its own row out of line, not every row.
const MAX_PATH_COLUMN: usize = 56;

#[derive(Serialize)]
struct Answer<'a> {
    input: &'a str,
    #[serde(flatten)]
    outcome: Outcome<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome<'a> {
    Classes {
        top: Vec<Guess>,
    },
    Outputs {
        /// Those of the first output.
        #[serde(skip_serializing_if = "Option::is_none")]
        values: Option<Vec<Value>>,
        outputs: Vec<Summary<'a>>,
    },
    Failed {
        error: String,
    },
}

pub fn run(mut job: Job, entries: Vec<Entry>) -> Result<()> {
    if entries.is_empty() {
        job.context.console.warn("the list names no files");
    }
    let shown = |entry: &Entry| measure_text_width(&printable(&entry.path.to_string_lossy()));
    let widest = entries.iter().map(shown).filter(|&width| width <= MAX_PATH_COLUMN).max();
    let column = job.context.results.is_terminal().then_some(widest.unwrap_or(0));
    let progress = Progress::of_answers(&job.context.console, entries.len() as u64);
    let threads = job.context.results.threads;
    let (mut batches, vision) = Batches::of_images(job, entries.len())?;

    let (mut entries, mut all_read) = (entries.into_iter().peekable(), true);
    while entries.peek().is_some() {
        // Enough to keep every thread decoding, in whole batches.
        let group = Vec::from_iter(entries.by_ref().take(threads.next_multiple_of(batches.size)));
        let inputs: Vec<String> = group.iter().map(|it| it.path.to_string_lossy().into()).collect();
        let samples = image::read_all(group, vision.image, threads);
        let readable: Vec<&[u8]> = samples.iter().flatten().map(Vec::as_slice).collect();
        all_read &= readable.len() == samples.len();
        let mut results =
            batches.run(&readable, |it| Ok(vec![vision.input(it.len(), it)]))?.into_iter();
        progress.advance(samples.len());
        progress.aside(|| {
            inputs.iter().zip(samples).try_for_each(|(input, sample)| {
                let outputs = sample.map(|_| results.next().expect("one per readable image"));
                answer(&mut batches, input, outputs, column)
            })
        })?;
    }
    drop(progress);

    if !all_read {
        return batches.job.fail();
    }
    batches.save()?;
    batches.job.finish()
}

/// `column` is the width of the paths, where the answers are to be aligned.
fn answer(
    batches: &mut Batches,
    input: &str,
    outputs: Result<Vec<Tensor>>,
    column: Option<usize>,
) -> Result<()> {
    let outputs = match outputs {
        Ok(outputs) => outputs,
        Err(error) => {
            report::console::error(&error);
            let outcome = Outcome::Failed { error: format!("{error:#}") };
            return batches.job.report("", Answer { input, outcome });
        }
    };
    let (prediction, job) = (batches.prediction(&outputs)?, &mut batches.job);
    let mut line =
        pad_str(&printable(input), column.unwrap_or(0), Alignment::Left, None).into_owned();
    let outcome = if let Some(prediction) = prediction {
        let top = Guess::best(job, &prediction);
        line += &Guess::cells(&top, measure_text_width(&line), job);
        Outcome::Classes { top }
    } else {
        let outputs = summaries(job.graph, &outputs);
        line.extend(outputs.iter().map(|output| format!("\t{output}")));
        Outcome::Outputs { values: outputs.first().and_then(|it| it.values.clone()), outputs }
    };
    job.report(&line, Answer { input, outcome })
}
