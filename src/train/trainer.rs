//! The loop: epochs of updates, each of one or more steps.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::feed::{Batch, Feed};
use super::optimizer::{self, Phase};
use super::schedule::{self, Moment, Staleness};
use super::sharing::{self, Sharing};
use super::step::{self, Setup, Step};
use super::{Epoch, Job, Progress, store};
use crate::data::Dataset;
use crate::infer::{Metrics, Predictor};
use crate::model::{ImagePreprocessing, Recipe};
use crate::runtime::graph::NamedTensors;
use crate::runtime::{Session, random};

/// The uses of the seed, each with numbers of its own. The split has the first.
const SHUFFLE_STREAM: u64 = 1;
const STEP_STREAM: u64 = 2;

/// The steps that a device with memory of its own takes before the host waits for it.
const QUEUED_STEPS: usize = 64;

/// A data set's own mean and deviation, which have four places, never make a pixel larger.
const MAX_SANE_PIXEL: f64 = 1e4;

pub trait Observer {
    /// A step has learnt from `samples` more samples, whose mean loss was `loss`.
    fn step(&mut self, samples: usize, loss: f64);
    /// It is asked between updates.
    fn wants_a_pause(&self) -> bool;
}

pub struct Trainer<'a> {
    pub(super) setup: Setup<'a>,
    pub(super) step: Step,
    /// For all but the last batch of an update, and for an epoch's last if that is short.
    accumulating_step: Option<Step>,
    short_step: Option<Step>,
    /// How many steps are queued before the host waits.
    queued: usize,
    /// The samples as they were last shuffled, and how often that was done.
    order: (Vec<usize>, usize),
    shuffler: ChaCha8Rng,
    /// Those of the best epoch, where that is to be the result.
    pub(super) best: Option<NamedTensors>,
    pub progress: Progress,
    /// Over all epochs, for the schedule; and over those that may be the best, for patience.
    pub(super) staleness: Staleness,
    pub(super) kept_staleness: Staleness,
    predictor: Predictor<'a>,
}

impl<'a> Trainer<'a> {
    /// Makes all that a run needs, so that what is wrong with the model shows before any work.
    pub fn new(job: Job<'a>, session: &mut Session) -> Result<Self> {
        let Job { forward, task, recipe, data, split, seed, ranks, micro_batches, .. } = job;
        store(&forward.model.tensors, session)?;
        let sharing = Sharing { rank: ranks.rank(), ranks: ranks.size(), micro_batches };
        // A model that fixes its batch size gathers an update from as many steps as that takes.
        let size =
            forward.fixed_batch().map_or(recipe.batch_size, |it| it * sharing.passes_per_step());
        // It may refuse batches larger than those that it trains on.
        let predictor = Predictor::new(
            (forward, task),
            data,
            size.div_ceil(sharing.passes_per_step()),
            session,
        )?;
        let accumulates = recipe.samples_per_update() > size;
        let mut setup = Setup {
            job,
            sharing,
            accumulates,
            feed: Feed::new(data, recipe.augment, sharing, session)?,
            stages: None,
            keepers: Default::default(),
        };
        setup.stages = (micro_batches.is_some() && ranks.size() > 1)
            .then(|| setup.balance(size))
            .transpose()?;
        let step = setup.compile(size, Phase::Update, session)?;
        let accumulating_step =
            accumulates.then(|| setup.compile(size, Phase::Accumulate, session)).transpose()?;
        let short = Some(split.training.len() % size)
            .filter(|&it| it > 0 && forward.fixed_batch().is_none());
        let short_step = short.and_then(|it| setup.compile(it, Phase::Update, session).ok());
        let has_short_step = ranks.all(short_step.is_some());
        Ok(Self {
            step,
            accumulating_step,
            short_step: short_step.filter(|_| has_short_step),
            queued: if ranks.all(session.backend().free_bytes().is_some()) {
                QUEUED_STEPS
            } else {
                1
            },
            order: (split.training.clone(), 0),
            shuffler: ChaCha8Rng::seed_from_u64(random::key(seed, SHUFFLE_STREAM)),
            best: None,
            progress: Progress::default(),
            staleness: Staleness::of([], recipe),
            kept_staleness: Staleness::of([], recipe),
            setup,
            predictor,
        })
    }

    /// The parameters that have no influence on the loss, and so stay as they are.
    pub fn idle_parameters(&self) -> &[String] {
        &self.step.learnt.idle_parameters
    }

    pub fn is_done(&self) -> bool {
        let Recipe { epochs, patience, .. } = *self.setup.job.recipe;
        self.progress.epochs.len() >= epochs
            || patience.is_some_and(|it| self.kept_staleness.epochs >= it)
    }

    /// Trains to the end of the epoch, which it returns, unless `observer` wants a pause before.
    pub fn advance(
        &mut self,
        session: &mut Session,
        observer: &mut impl Observer,
    ) -> Result<Option<&Epoch>> {
        let (start, Job { recipe, split, .. }) = (Instant::now(), self.setup.job);
        while self.order.1 <= self.progress.epochs.len() {
            self.order.0.shuffle(&mut self.shuffler);
            self.order.1 += 1;
        }
        let mut progress = std::mem::take(&mut self.progress);
        self.learn(&mut progress, session, observer)?;
        progress.seconds += start.elapsed().as_secs_f64();
        self.progress = progress;
        self.gather_stages(session)?;
        if self.progress.samples < split.training.len() {
            return Ok(None);
        }
        let validation =
            (!split.validation.is_empty()).then(|| self.validate(session)).transpose()?;
        if let Some(Metrics { loss, .. }) = validation {
            self.staleness.add(loss, recipe);
            self.kept_staleness.add(loss, recipe);
        }
        self.progress.end_epoch(self.setup.counts_correct(), validation);
        if recipe.patience.is_some() && self.kept_staleness.epochs == 0 {
            self.best = Some(self.averaged(session)?);
        }
        Ok(self.progress.epochs.last())
    }

    /// Those that the epoch has left.
    fn batches(&self, progress: &Progress) -> impl Iterator<Item = Batch<'_>> + Send + use<'_> {
        let (Job { recipe, seed, .. }, order) = (self.setup.job, &self.order.0[..]);
        let (size, short) = (self.step.size, self.short_step.as_ref().map(|it| it.size));
        let parts =
            order[progress.samples..].chunks(recipe.samples_per_update()).flat_map(move |update| {
                update.chunks(size).zip(1..).map(move |(samples, number)| {
                    (samples, update.len(), number * size >= update.len())
                })
            });
        parts.zip(progress.batches..).map(move |((samples, total, ends_update), number)| Batch {
            samples,
            size: short.filter(|&it| it == samples.len()).unwrap_or(size),
            fillers: order,
            total,
            ends_update,
            key: random::key(random::key(seed, STEP_STREAM), number as u64),
        })
    }

    /// To the end of the epoch, or of the update at which any rank wants a pause.
    fn learn(
        &self,
        progress: &mut Progress,
        session: &mut Session,
        observer: &mut impl Observer,
    ) -> Result<()> {
        let (Job { recipe, ranks, .. }, samples) = (self.setup.job, self.order.0.len());
        let updates = recipe.updates(samples);
        thread::scope(|scope| {
            let (mut batches, mut queued) =
                (self.setup.feed.all(self.batches(progress), scope).peekable(), Vec::new());
            while let Some((batch, inputs)) = batches.next() {
                let moment =
                    Moment { update: progress.updates, updates, epoch: progress.epochs.len() };
                progress.rate = schedule::rate(recipe, moment, self.staleness);
                let mut inputs = inputs?;
                inputs.push(optimizer::rates(recipe, progress.rate, progress.updates));
                let special =
                    if batch.ends_update { &self.short_step } else { &self.accumulating_step };
                let step =
                    special.as_ref().filter(|it| it.size == batch.size).unwrap_or(&self.step);
                session.enqueue(&step.executable, &inputs, self.queued)?;
                progress.updates += usize::from(batch.ends_update);
                queued.push(batch);
                // The ranks can agree on a pause only where they all wait.
                let waits_early = batch.ends_update
                    && (self.setup.accumulates || ranks.size() == 1 && observer.wants_a_pause());
                if queued.len() < self.queued && !waits_early && batches.peek().is_some() {
                    continue;
                }
                let mut outcomes =
                    Vec::from_iter(session.collect()?.iter().flat_map(|it| step::outcome(it)));
                outcomes.push((batch.ends_update && observer.wants_a_pause()).into());
                ranks.sum(&mut outcomes);
                for (Batch { samples, total, .. }, outcome) in
                    queued.drain(..).zip(outcomes.chunks(2))
                {
                    let (loss, step) = (outcome[0] * total as f64, progress.batches + 1);
                    ensure!(
                        loss.is_finite(),
                        "the loss became {loss} at step {step}. {}",
                        self.diagnosis(step)
                    );
                    progress.add_batch(samples.len(), loss, outcome[1]);
                    observer.step(samples.len(), loss / samples.len() as f64);
                }
                if outcomes.last() != Some(&0.0) {
                    break;
                }
            }
            Ok(())
        })
    }

    fn validate(&self, session: &mut Session) -> Result<Metrics> {
        let Job { recipe, data, split, .. } = self.setup.job;
        let live = recipe.ema.map(|_| self.tensors(session)).transpose()?;
        if live.is_some() {
            store(&self.averaged(session)?, session)?;
        }
        let metrics =
            Metrics { confusion: Vec::new(), ..self.evaluate(session, data, &split.validation)? };
        live.map_or(Ok(()), |it| store(&it, session)).map(|()| metrics)
    }

    /// The ranks share the work.
    pub fn evaluate(
        &self,
        session: &mut Session,
        data: &Dataset,
        samples: &[usize],
    ) -> Result<Metrics> {
        let Job { ranks, top, .. } = self.setup.job;
        let own = &samples[sharing::part(samples.len(), ranks.rank(), ranks.size())];
        let tally = self.predictor.tally(session, data, own, top);
        let mut tally =
            tally.with_context(|| format!("training diverged. {}", self.diagnosis(usize::MAX)))?;
        ranks.sum(&mut tally.sums);
        Ok(tally.metrics())
    }

    pub(super) fn diagnosis(&self, steps_done: usize) -> String {
        const SUSPECTS: &str = "a log, sqrt, exp or division whose argument is out of range";
        let Job { forward, recipe, .. } = self.setup.job;
        let levels = forward
            .image
            .iter()
            .flat_map(|(ImagePreprocessing { mean, std, .. }, _)| mean.iter().zip(std));
        let largest_pixel =
            levels.map(|(mean, std)| mean.abs().max((1.0 - mean).abs()) / std).fold(0.0, f64::max);
        let range = if recipe.precision.dtype().limits()[1].to_f64() < 1e6 {
            ". Also, f16 ends at 65,504: try --precision bf16"
        } else {
            ""
        };
        match steps_done {
            _ if largest_pixel > MAX_SANE_PIXEL => format!(
                "Standardising makes pixels as large as {largest_pixel:.0e}: give a --mean and a --std \
                 that suit pixels from 0 to 1"
            ),
            1 => format!(
                "Nothing was trained yet, so the cause is in the data or the network: look for {SUSPECTS}{range}"
            ),
            _ => format!(
                "The learning rate may be too high: try --lr {:.0e}, or --clip 1. If that fails, look \
                 in the network for {SUSPECTS}{range}",
                (recipe.optimizer.lr / 10.0).min(0.01)
            ),
        }
    }
}
