//! What a model file holds, whatever its format: named tensors, a graph and a card.
//!
//! A [`Stored`] model describes a file. Loading it gives a [`Model`], whose tensors can be computed on.

mod card;
mod edit;
mod entry;
mod language;
mod recipe;
mod statistics;
mod stored;

use std::path::PathBuf;

use anyhow::{Context, Result};
pub use card::{
    Card, Feature, Fit, ImagePreprocessing, Interpolation, Resize, Resizer, Sampling, Scaled,
    Settings, TableEncoding, TableTarget, TextWindow,
};
pub use entry::{DYNAMIC, Entry, ScaleTensor, check_expansion, write_bytes, zeroed};
pub use language::{Language, Purpose, TokenizerFile};
pub use recipe::{
    Augmentation, Loss, Optimizer, OptimizerKind, Precision, Recipe, Schedule, ScheduleKind,
};
pub use statistics::Statistics;
pub use stored::{
    Checkpoint, Entries, OptimizerState, Progress, Stored, entries_of, natural_order,
};

use crate::runtime::graph::{Dim, Graph, NamedTensors, Role};
pub use crate::runtime::tensor::{Code, Encoded, Encoding, Scaling, Scheme, copy_bits, read_bits};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    /// Absent from a file of weights alone.
    pub graph: Option<Graph>,
    pub tensors: NamedTensors,
    pub card: Card,
    /// What was read for it besides its own file. No output may replace these.
    pub further_files: Vec<PathBuf>,
    /// What its files have that was passed over.
    pub warnings: Vec<String>,
}

impl Model {
    pub fn graph(&self) -> Result<&Graph> {
        self.graph.as_ref().context(
            "it holds weights but no graph, so nothing says what to compute; \
             name its folder if that has a config.json, or else its .sw program, and these with --weights",
        )
    }

    /// How many tokens a language model scores, if its graph says.
    pub fn vocabulary(&self) -> Option<usize> {
        match self.graph.as_ref()?.outputs.first()?.dims().last()? {
            &Dim::Fixed(count @ 1..) => Some(count),
            _ => None,
        }
    }

    /// How many numbers training can change by their gradients.
    pub fn parameter_count(&self) -> usize {
        let parameters = self.tensors.values().filter(|named| named.role == Role::Parameter);
        parameters.map(|named| named.tensor.count()).sum()
    }
}
