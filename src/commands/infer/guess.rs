//! A class that a model gives, with its score.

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

    pub fn cell(&self, is_for_terminal: bool) -> String {
        let (label, score) = (printable(&self.label), self.score);
        match is_for_terminal {
            true => format!("  {} {:>7}", console::style(label).bold(), percent(score.into())),
            false => format!("\t{label}\t{score:.4}"),
        }
    }
}
