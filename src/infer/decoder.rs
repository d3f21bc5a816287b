//! Scores the next token of a text, from a cache of the keys and values of those before.

use anyhow::{Result, ensure};

use crate::model::Model;
use crate::runtime::graph::Graph;
use crate::runtime::tensor::Tensor;
use crate::runtime::{Runner, Session};

/// The tokens that are read at once: enough to repay a pass over the weights.
const CHUNK: usize = 512;

/// A model's graph, as it goes on from a cache.
pub struct Stepwise {
    pub graph: Graph,
    /// The same for tokens whose scores nobody wants.
    filling: Graph,
    capacity: usize,
}

impl Stepwise {
    /// For texts of up to `capacity` tokens. `None` if `model` does not allow it.
    pub fn of(model: &Model, capacity: usize) -> Option<Self> {
        let graph = model
            .graph
            .as_ref()
            .filter(|_| model.card.generating().is_some())?
            .stepwise(capacity)?;
        Some(Self { filling: Graph { outputs: Vec::new(), ..graph.clone() }, graph, capacity })
    }
}

pub struct Decoder<'a> {
    stepwise: &'a Stepwise,
    scoring: Runner<'a>,
    filling: Runner<'a>,
    /// How many tokens of each text the cache holds. It may be set back.
    pub position: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(stepwise: &'a Stepwise, model: &'a Model) -> Result<Self> {
        let [scoring, filling] =
            [&stepwise.graph, &stepwise.filling].map(|it| Runner::new(it, &model.tensors, 0));
        Ok(Self { stepwise, scoring: scoring?, filling: filling?, position: 0 })
    }

    /// Adds to each text, all by as many tokens and at least one. Gives `[texts, 1, vocabulary]`.
    pub fn read(&mut self, session: &mut Session, texts: &[&[u32]]) -> Result<Tensor> {
        let (count, capacity) = (texts[0].len(), self.stepwise.capacity);
        ensure!(
            self.position + count <= capacity,
            "the text is longer than the {capacity} tokens of its cache"
        );
        let inputs = |start: usize, end: usize| {
            let ids = texts.iter().flat_map(|it| &it[start..end]).map(|&it| i64::from(it));
            let positions = (self.position + start..self.position + end).map(|it| it as i64);
            let ids = Tensor::new(&[texts.len(), end - start], ids.collect())
                .cast(self.stepwise.graph.inputs[0].dtype);
            [ids, Tensor::new(&[end - start], positions.collect())]
        };
        for start in (0..count - 1).step_by(CHUNK) {
            self.filling.run(session, &inputs(start, (count - 1).min(start + CHUNK)))?;
        }
        let scores = self.scoring.run(session, &inputs(count - 1, count))?.swap_remove(0);
        self.position += count;
        Ok(scores)
    }
}
