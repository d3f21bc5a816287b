//! Runs the original and the quantized model on the same samples, and times them on the first.

use std::time::Duration;

use anyhow::{Context, Result};

use super::Watcher;
use super::likeness::{Likeness, Tally};
use super::samples::{Batch, Samples};
use super::stages::{self, Held};
use crate::infer::ClassScores;
use crate::measure::timing::{self, Budget};
use crate::model::Model;
use crate::runtime::graph::Graph;
use crate::runtime::tensor::Tensor;
use crate::runtime::{Runner, Session};

/// A language model's scores are made for this many positions at a time.
const POSITIONS: usize = 64;

/// A model that has run as far as its last stage.
struct Side {
    last: Graph,
    /// That stage's inputs for each batch, unless they are the model's own; and for the timed sample.
    held: Option<Held>,
    timed: Vec<Tensor>,
    /// What that sample has taken so far.
    ms: f64,
}

impl Side {
    fn new(
        model: &Model,
        (samples, timed): (&Samples, &[Tensor]),
        may_cut: bool,
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let mut stages = stages::of(model, timed, may_cut)?;
        let mut it = Self {
            last: stages.pop().expect("there is one"),
            held: None,
            timed: timed.into(),
            ms: 0.0,
        };
        if !stages.is_empty() {
            watcher.begin("Comparing", stages.len());
        }
        for stage in &stages {
            let (mut runner, mut next) = (Runner::new(stage, &model.tensors, 0)?, Held::new()?);
            for inputs in samples.inputs(model, it.held.as_ref()) {
                next.push(runner.run(session, &inputs?)?)?;
            }
            let outputs = runner.run(session, &it.timed)?;
            it.ms += timing::timed(|| runner.run(session, &it.timed))?;
            (it.held, it.timed) = (Some(next), outputs);
            runner.close(session);
            watcher.advance(1);
        }
        Ok(it)
    }

    /// Whether all that is left is to score each position of one text on its own.
    fn is_by_position(&self, model: &Model) -> bool {
        let mixes = self.last.nodes.iter().any(|it| it.op_type == "Attention");
        model.card.generating().is_some()
            && self.held.is_some()
            && self.last.inputs.len() == 1
            && !mixes
    }
}

/// Also gives the times before and after.
pub fn compare(
    models: [&Model; 2],
    samples: &Samples,
    may_cut: bool,
    session: &mut Session,
    watcher: &dyn Watcher,
) -> Result<(Likeness, [f64; 2])> {
    // A file may hold a shorter context than the original has: GGUF has no sliding window.
    let context = models[1].card.generating().map_or(usize::MAX, |it| it.context);
    let samples = &samples.cut_to(context, models[0]);
    let failures =
        [format!("it does not run on {}", samples.name), "the quantized model does not run".into()];
    let mut first = samples.clone();
    first.split_off(1);
    let timed = first.batches(models[0]).next().context("there are no samples")??.inputs;
    let [before, after] = [0, 1].map(|at| {
        Side::new(models[at], (samples, &timed), may_cut, session, watcher)
            .context(failures[at].clone())
    });
    let sides = [before?, after?];
    let [before, after] = [0, 1].map(|at| Runner::new(&sides[at].last, &models[at].tensors, 0));
    let (mut runners, mut tally, scores) =
        ([before?, after?], Tally::default(), ClassScores::of(models[0]));
    let is_by_position = [0, 1].iter().all(|&at| sides[at].is_by_position(models[at]));
    let pieces = |inputs: Vec<Tensor>| match &inputs[..] {
        [states] if is_by_position && states.shape().len() == 3 && states.shape()[0] == 1 => {
            let (length, layout) = (states.shape()[1], states.layout());
            let starts = (0..length).step_by(POSITIONS);
            Vec::from_iter(
                starts
                    .map(|at| vec![states.view(layout.sliced(1, at, POSITIONS.min(length - at)))]),
            )
        }
        _ => vec![inputs],
    };

    watcher.begin("Comparing", samples.count());
    for (index, batch) in samples.batches(models[0]).enumerate() {
        let batch = batch?;
        let [before, after] = sides.each_ref().map(|it| {
            it.held.as_ref().map_or(Ok(batch.inputs.clone()), |it| it.get(index)).map(pieces)
        });
        let (before, after) = (before?, after?);
        let mut classes =
            batch.classes.chunks(if before.len() > 1 { POSITIONS } else { usize::MAX });
        for inputs in before.into_iter().zip(after).map(<[_; 2]>::from) {
            let [before, after] = [0, 1]
                .map(|at| runners[at].run(session, &inputs[at]).context(failures[at].clone()));
            let piece = Batch {
                inputs: Vec::new(),
                classes: classes.next().unwrap_or_default().into(),
                ..batch
            };
            tally.add(&scores, &piece, [&before?, &after?]);
        }
        watcher.advance(batch.counts[0]);
    }
    // By turns, so that both meet the same moods of the machine.
    let mut times = [Vec::new(), Vec::new()];
    for side in [0, 1].repeat(3) {
        let (budget, inputs) =
            (Budget::new(Duration::from_millis(50), 2, 200), pieces(sides[side].timed.clone()));
        let mut run = || inputs.iter().try_for_each(|it| runners[side].run(session, it).map(drop));
        times[side].extend(budget.repeat(|| timing::timed(&mut run))?);
    }
    runners.into_iter().for_each(|it| it.close(session));
    Ok((tally.likeness(), [0, 1].map(|at| sides[at].ms + timing::median(&times[at]))))
}
