//! How far a run has come. With its seed, this tells the order of its samples and all its random numbers.

use serde::{Deserialize, Serialize};

use crate::infer::Metrics;

/// How one pass over the training samples went. Loss and accuracy are means over the pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Epoch {
    pub seconds: f64,
    pub loss: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// That of its last update.
    pub lr: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation: Option<Metrics>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub epochs: Vec<Epoch>,
    pub batches: usize,
    pub(super) updates: usize,
    pub(super) rate: f64,
    /// The first epochs, which cannot be the best since their tensors were not kept.
    pub(super) unkept_epochs: usize,
    /// Of the epoch that is under way, as are the rest.
    pub samples: usize,
    pub(super) seconds: f64,
    total_loss: f64,
    correct: f64,
}

impl Progress {
    pub(super) fn add_batch(&mut self, samples: usize, total_loss: f64, correct: f64) {
        self.batches += 1;
        self.samples += samples;
        self.total_loss += total_loss;
        self.correct += correct;
    }

    pub(super) fn end_epoch(&mut self, has_accuracy: bool, validation: Option<Metrics>) {
        let (loss, accuracy) = (
            self.total_loss / self.samples as f64,
            has_accuracy.then(|| self.correct / self.samples as f64),
        );
        self.epochs.push(Epoch {
            seconds: self.seconds,
            loss,
            accuracy,
            lr: self.rate,
            validation,
        });
        (self.samples, self.seconds, self.total_loss, self.correct) = (0, 0.0, 0.0, 0.0);
    }

    pub(super) fn validation_losses(&self) -> impl Iterator<Item = f64> {
        self.epochs.iter().filter_map(|it| Some(it.validation.as_ref()?.loss))
    }
}
