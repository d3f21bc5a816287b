//! How well outputs meet their targets.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{ClassScores, Goal, Prediction, Task, best_class, lanes};
use crate::model::{Loss, Scaled};

/// A matrix of more would be of no use to a reader.
const MAX_CONFUSED: usize = 100;
/// R² is taken over all the numbers together if a row has more.
const MAX_COLUMNS: usize = 256;
/// PyTorch's BCE lets no logarithm fall below this.
const LEAST_LOG: f64 = -100.0;

/// Those that do not suit the task are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics {
    /// A mean, with no smoothing.
    pub loss: f64,
    pub samples: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    #[serde(flatten)]
    pub top: Option<Top>,
    #[serde(flatten)]
    pub classes: Option<ByClass>,
    /// The true class picks the row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub confusion: Vec<Vec<usize>>,
    #[serde(flatten)]
    pub errors: Option<Errors>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
}

/// How often the true class is among the best `k`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Top {
    pub k: usize,
    pub top_k: f64,
}

/// Plain means over the classes that are in the data or among the answers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ByClass {
    pub precision: f64,
    pub recall: f64,
    pub f1: f64,
}

/// In the target's own units. R² is the mean over its columns.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Errors {
    pub mae: f64,
    pub rmse: f64,
    pub r2: f64,
}

/// Sums over samples. Those of several tallies may be added.
pub struct Tally<'a> {
    task: &'a Task,
    /// What the outputs are, if they may be probabilities where the loss takes logits.
    scores: Option<&'a ClassScores<'a>>,
    loss: Loss,
    scales: &'a [Scaled],
    k: usize,
    /// `HEAD` of them, and then a table with a row for each class or column.
    pub sums: Vec<f64>,
}

const HEAD: usize = 3;
const SAMPLES: usize = 0;
const LOSS: usize = 1;
const AMONG_TOP: usize = 2;
/// A row for a class has its samples, the answers that name it, the right ones, and then any confusion.
/// One for a column has the errors' sizes and squares, and the targets and their squares.
const CELLS: usize = 4;

impl<'a> Tally<'a> {
    /// `scales` give the units of numbers that were scaled.
    pub fn new(task: &'a Task, loss: Loss, scales: &'a [Scaled], k: usize) -> Self {
        let mut it = Self { task, scores: None, loss, scales, k, sums: Vec::new() };
        it.sums = vec![0.0; HEAD + it.table_rows() * it.table_width()];
        it
    }

    /// For outputs just as the model gives them.
    pub fn reading(self, scores: &'a ClassScores) -> Self {
        let loss =
            if self.loss.is_binary() && scores.ends_in_sigmoid() { Loss::Bce } else { self.loss };
        Self { scores: Some(scores), loss, ..self }
    }

    fn table_rows(&self) -> usize {
        self.task.classes().unwrap_or(if self.task.width <= MAX_COLUMNS {
            self.task.width
        } else {
            1
        })
    }

    fn table_width(&self) -> usize {
        CELLS + self.task.classes().filter(|&it| it <= MAX_CONFUSED).unwrap_or(0)
    }

    fn row(&mut self, index: usize) -> &mut [f64] {
        let width = self.table_width();
        &mut self.sums[HEAD + index * width..][..width]
    }

    /// `outputs` are [arranged](Task::arranged). Any that are left over when `targets` end do not count.
    pub fn add(&mut self, outputs: &[f32], targets: &[f32]) -> Result<()> {
        ensure!(!lanes::has_nan(outputs), "the model gives NaN instead of scores");
        let (&Task { goal, rows, width, .. }, mut wanted) = (self.task, Vec::new());
        self.sums[SAMPLES] += targets.len() as f64 / (rows * self.task.target_width()) as f64;
        for (output, target) in outputs.chunks(width).zip(targets.chunks(self.task.target_width()))
        {
            // A vocabulary is too wide for a row of wanted values, and has no use for the rest.
            if self.task.is_text && self.loss == Loss::CrossEntropy {
                self.sums[LOSS] -=
                    f64::from(self.prediction(output).log_probabilities()[target[0] as usize])
                        / rows as f64;
                self.count(target[0] as usize, best_class(output));
                continue;
            }
            wanted.clear();
            match goal {
                Goal::Class => {
                    wanted.extend((0..width).map(|it| f32::from(it == target[0] as usize)))
                }
                _ => wanted.extend(target),
            }
            self.sums[LOSS] += self.loss_of(output, &wanted) / rows as f64;
            match goal {
                Goal::Class | Goal::Distribution => {
                    let class = best_class(&wanted);
                    let is_before = |&(other, &score): &(usize, &f32)| {
                        score > output[class] || (score == output[class] && other < class)
                    };
                    self.sums[AMONG_TOP] +=
                        f64::from(output.iter().enumerate().filter(is_before).count() < self.k);
                    self.count(class, best_class(output));
                }
                Goal::Answers => {
                    let threshold = if self.loss == Loss::BceWithLogits { 0.0 } else { 0.5 };
                    output.iter().zip(target).for_each(|(&y, &t)| {
                        self.count(usize::from(t > 0.5), usize::from(y > threshold))
                    });
                }
                Goal::Numbers => {
                    for (column, (&y, &t)) in output.iter().zip(target).enumerate() {
                        let (unit, t) =
                            (self.scales.get(column).map_or(1.0, |it| it.std), f64::from(t));
                        let (error, t) = ((f64::from(y) - t) * unit, t * unit);
                        let sums = self.row(column % self.table_rows()).iter_mut();
                        sums.zip([error.abs(), error * error, t, t * t])
                            .for_each(|(sum, term)| *sum += term);
                    }
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, class: usize, answer: usize) {
        self.row(answer)[1] += 1.0;
        let row = self.row(class);
        (row[0], row[2]) = (row[0] + 1.0, row[2] + f64::from(class == answer));
        row.get_mut(CELLS + answer).into_iter().for_each(|it| *it += 1.0);
    }

    fn prediction(&self, output: &[f32]) -> Prediction {
        self.scores.map_or_else(|| Prediction::from_logits(output), |it| it.prediction(output))
    }

    fn loss_of(&self, output: &[f32], wanted: &[f32]) -> f64 {
        let pairs = |output: &[f32], term: fn(f64, f64) -> f64| -> f64 {
            output.iter().zip(wanted).map(|(&y, &t)| term(y.into(), t.into())).sum()
        };
        let surprise: fn(f64, f64) -> f64 = |y, t| if t == 0.0 { 0.0 } else { -y * t };
        let term: fn(f64, f64) -> f64 = match self.loss {
            Loss::CrossEntropy => {
                return pairs(self.prediction(output).log_probabilities(), surprise);
            }
            Loss::Nll => return pairs(output, surprise),
            Loss::Mse => |y, t| (y - t).powi(2),
            Loss::L1 => |y, t| (y - t).abs(),
            Loss::SmoothL1 => {
                |y, t| if (y - t).abs() < 1.0 { (y - t).powi(2) / 2.0 } else { (y - t).abs() - 0.5 }
            }
            Loss::Bce => {
                |y, t| -t * y.ln().max(LEAST_LOG) - (1.0 - t) * (1.0 - y).ln().max(LEAST_LOG)
            }
            Loss::BceWithLogits => |y, t| y.max(0.0) - y * t + (-y.abs()).exp().ln_1p(),
        };
        pairs(output, term) / output.len() as f64
    }

    pub fn metrics(&self) -> Metrics {
        let (samples, table) = (self.sums[SAMPLES], self.sums[HEAD..].chunks(self.table_width()));
        let total = |cell: usize| table.clone().map(|row| row[cell]).sum::<f64>();
        let plain = Metrics {
            loss: self.sums[LOSS] / samples,
            samples: samples.ceil() as usize,
            ..Metrics::default()
        };
        let Some(classes) = self.task.classes() else {
            let count = samples * (self.task.rows * self.task.width) as f64;
            let explained = table.clone().map(|row| {
                let spread = row[3] - row[2] * row[2] * self.table_rows() as f64 / count;
                if spread > 1e-12 * row[3] {
                    1.0 - row[1] / spread
                } else {
                    f64::from(row[1] == 0.0)
                }
            });
            let r2 = explained.sum::<f64>() / self.table_rows() as f64;
            return Metrics {
                errors: Some(Errors { mae: total(0) / count, rmse: (total(1) / count).sqrt(), r2 }),
                ..plain
            };
        };
        let accuracy = Some(total(2) / total(0));
        if self.task.is_text {
            return Metrics { accuracy, perplexity: Some(plain.loss.exp()), ..plain };
        }
        let present = table.clone().filter(|row| row[0] + row[1] > 0.0);
        let mean = |of: fn(&[f64]) -> f64| {
            present.clone().map(of).sum::<f64>() / present.clone().count() as f64
        };
        Metrics {
            accuracy,
            top: (self.task.goal != Goal::Answers && self.k < classes)
                .then(|| Top { k: self.k, top_k: self.sums[AMONG_TOP] / total(0) }),
            classes: Some(ByClass {
                precision: mean(|row| row[2] / row[1].max(1.0)),
                recall: mean(|row| row[2] / row[0].max(1.0)),
                f1: mean(|row| 2.0 * row[2] / (row[0] + row[1])),
            }),
            confusion: table
                .clone()
                .filter(|row| row.len() > CELLS)
                .map(|row| row[CELLS..].iter().map(|&it| it as usize).collect())
                .collect(),
            ..plain
        }
    }
}
