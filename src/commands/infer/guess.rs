//! A class that a model gives, with its score.

use console::{Alignment, pad_str, style};
use serde::Serialize;

use super::job::Job;
use crate::infer::Prediction;
use crate::report::text::{percent, printable};

const JSON_TOP: usize = 5;

#[derive(Serialize)]
pub struct Guess {
    pub label: String,
    index: usize,
    pub score: f32,
}

impl Guess {
    pub fn best(job: &Job, prediction: &Prediction) -> Vec<Self> {
        let guess = |(index, score)| Self { label: job.model.card.label(index), index, score };
        prediction.top(job.args.top.unwrap_or(JSON_TOP)).into_iter().map(guess).collect()
    }

    /// `column` is the width of the labels, where they are to be aligned.
    pub fn cell(&self, column: Option<usize>) -> String {
        let (label, score) = (printable(&self.label), self.score);
        match column.map(|width| pad_str(&label, width, Alignment::Left, None)) {
            Some(label) => format!("  {} {:>7}", style(label).bold(), percent(score.into())),
            None => format!("\t{label}\t{score:.4}"),
        }
    }
}
