//! A class that a model gives, with its score.

use console::{Alignment, measure_text_width, pad_str, style};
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

    /// As many as `--top` asks for, to follow `indent` columns. On a terminal, those that do not fit
    /// go on further lines.
    pub fn cells(all: &[Self], indent: usize, job: &Job) -> String {
        let cells = all.iter().take(job.args.top.unwrap_or(1)).map(|it| it.cell(job.label_column));
        let Some(width) = job.width else { return cells.collect() };
        beside_or_below(cells, indent, width)
    }

    /// `column` is the width of the labels, where they are to be aligned.
    fn cell(&self, column: Option<usize>) -> String {
        let (label, score) = (printable(&self.label), self.score);
        match column.map(|width| pad_str(&label, width, Alignment::Left, None)) {
            Some(label) => format!("  {} {:>7}", style(label).bold(), percent(score.into())),
            None => format!("\t{label}\t{score:.4}"),
        }
    }
}

fn beside_or_below(cells: impl Iterator<Item = String>, indent: usize, width: usize) -> String {
    let (mut text, mut used) = (String::new(), indent);
    for cell in cells {
        let size = measure_text_width(&cell);
        if used + size > width {
            used = if indent + size > width { 0 } else { indent };
            text += &format!("\n{:used$}", "");
        }
        used += size;
        text += &cell;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_that_does_not_fit_goes_below_the_first() {
        let after =
            |indent| beside_or_below([" a", " b", " c"].map(String::from).into_iter(), indent, 6);
        assert_eq!([after(2), after(9)], [" a b\n   c", "\n a b c"]);
    }
}
