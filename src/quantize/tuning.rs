//! Measures what each weight costs the outputs, and gives more bits to those that need them.

use anyhow::Result;

use super::Watcher;
use super::draft::{Draft, Weight};
use super::likeness::{Likeness, Tally};
use super::samples::{Batch, Samples};
use super::stages::Held;
use super::tensor::floats_of;
use crate::infer::ClassScores;
use crate::model::Model;
use crate::runtime::graph::Graph;
use crate::runtime::tensor::{Layout, Tensor};
use crate::runtime::{Runner, Session};

/// Each weight is tried on a few batches: as many as this over the model's weights and its layers,
/// and as hold this many values.
const PROBE_WORK: usize = 8_000_000_000;
const PROBE_VALUES: usize = 1 << 19;
const PROBES: [usize; 2] = [2, 8];
/// For a language model, it is the starts of a few passages.
const PASSAGES: usize = 3;
const PASSAGE_TOKENS: usize = 128;
/// The distance of the outputs that no one weight may cause, at fewer than 8 bits and at 8. Each is
/// ten or more times what rounding an ordinary layer gives.
const HARMFUL: [f64; 2] = [0.05, 0.005];
/// Below this distance there is nothing worth spending on.
const NEGLIGIBLE: f64 = 1e-4;
/// How many times the model's mean loss per byte a weight must have for the budget to go to it.
const WORTHWHILE: f64 = 2.0;
/// Raw features whose weights differ this much in size surely differ as much themselves.
const MAX_FEATURE_RATIO: f32 = 100.0;
/// Wider inputs are pixels or signals, which share a range.
const MAX_FEATURES: usize = 256;

pub struct Tuner<'a> {
    original: &'a Model,
    stages: &'a [Graph],
    probes: Vec<Batch>,
    /// For each weight, how it does alone on its rung.
    alone: Vec<Option<Likeness>>,
}

impl<'a> Tuner<'a> {
    pub fn new(
        (original, stages): (&'a Model, &'a [Graph]),
        draft: &Draft,
        samples: &Samples,
    ) -> Result<Self> {
        let work = draft.weights.len()
            * draft.weights.iter().map(|it| draft.entry(it).count()).sum::<usize>();
        let writes = original.card.generating().is_some();
        let most =
            if writes { PASSAGES } else { (PROBE_WORK / work.max(1)).clamp(PROBES[0], PROBES[1]) };
        let (mut probes, mut values) = (Vec::new(), 0);
        for batch in samples.cut_to(PASSAGE_TOKENS, original).batches(original).take(most) {
            let batch = batch?;
            values += batch.inputs.iter().map(Tensor::count).sum::<usize>();
            if probes.len() >= PROBES[0] && values > PROBE_VALUES {
                break;
            }
            probes.push(batch);
        }
        Ok(Self { original, stages, probes, alone: vec![None; draft.weights.len()] })
    }

    /// How the model does with only each of these sets of weights quantized. All the trials go through
    /// a stage while it is in memory, each from the first that reads one of its weights.
    fn try_out(
        &self,
        draft: &Draft,
        trials: &[&[Weight]],
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Likeness>> {
        let (count, scores) = (self.probes.len(), ClassScores::of(self.original));
        let mut tallies = Vec::from_iter(trials.iter().map(|_| Tally::default()));
        // Where in `held` each trial's batches start. The original's come first.
        let (mut held, mut starts): (Option<Held>, _) = (None, vec![0; trials.len()]);
        watcher.begin("Measuring layers", self.stages.len() * trials.len());
        for (at, stage) in self.stages.iter().enumerate() {
            let run = |runner: &mut Runner, start: usize, probe: usize, session: &mut Session| {
                let inputs = held
                    .as_ref()
                    .map_or(Ok(self.probes[probe].inputs.clone()), |it| it.get(start + probe))?;
                runner.run(session, &inputs)
            };
            // It keeps the original's packed weights alive, for every trial to share.
            let mut plain = Runner::new(stage, &self.original.tensors, 0)?;
            let expected =
                (0..count).map(|it| run(&mut plain, 0, it, session)).collect::<Result<Vec<_>>>()?;
            let uses = stage.use_counts();
            let mut next = (at + 1 < self.stages.len()).then(Held::new).transpose()?;
            next.iter_mut()
                .try_for_each(|next| expected.iter().try_for_each(|it| next.push(it.clone())))?;
            for ((weights, start), tally) in trials.iter().zip(&mut starts).zip(&mut tallies) {
                watcher.advance(1);
                let is_read = weights.iter().any(|it| uses.contains_key(&*it.layer.name));
                if !is_read && *start == 0 {
                    continue;
                }
                let model = is_read.then(|| draft.trial(self.original, weights)).transpose()?;
                let own = model.as_ref().map(|it| {
                    Runner::new(
                        if self.stages.len() == 1 { it.graph()? } else { stage },
                        &it.tensors,
                        0,
                    )
                });
                let (mut own, old) = (
                    own.transpose()?,
                    std::mem::replace(start, next.as_ref().map_or(0, Held::count)),
                );
                for (probe, (batch, expected)) in self.probes.iter().zip(&expected).enumerate() {
                    let found = match &mut own {
                        Some(own) => run(own, old, probe, session)?,
                        None => run(&mut plain, old, probe, session)?,
                    };
                    match &mut next {
                        Some(next) => next.push(found)?,
                        None => tally.add(&scores, batch, [expected, &found]),
                    }
                }
                own.into_iter().for_each(|it| it.close(session));
            }
            plain.close(session);
            held = next;
        }
        Ok(tallies.iter().map(Tally::likeness).collect())
    }

    /// Tries each weight alone on its rung, unless that is done.
    fn measure(
        &mut self,
        draft: &mut Draft,
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        let is_unknown =
            |&it: &usize| self.alone[it].is_none() && draft.weights[it].request().is_some();
        let unknown = Vec::from_iter((0..draft.weights.len()).filter(is_unknown));
        if unknown.is_empty() {
            return Ok(());
        }
        let trials = Vec::from_iter(unknown.iter().map(|&it| &draft.weights[it..=it]));
        for (found, index) in
            self.try_out(draft, &trials, session, watcher)?.into_iter().zip(unknown)
        {
            draft.weights[index].loss.get_or_insert(found.loss());
            self.alone[index] = Some(found);
        }
        Ok(())
    }

    fn raise(&mut self, draft: &mut Draft, index: usize, reason: &str) -> Result<()> {
        let weight = &mut draft.weights[index];
        weight.raise(weight.rung + 1, reason);
        self.alone[index] = None;
        draft.make(index)
    }

    /// The weights that can be raised, each with its loss and the bytes that raising adds, best first.
    fn ranked(
        &mut self,
        draft: &mut Draft,
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<Vec<(usize, f64, usize)>> {
        self.measure(draft, session, watcher)?;
        let mut ranked = Vec::new();
        for (index, (weight, alone)) in draft.weights.iter().zip(&self.alone).enumerate() {
            let loss = alone.as_ref().map_or(0.0, Likeness::loss);
            let [now, next] =
                [0, 1].map(|up| weight.size_bytes(draft.entry(weight), weight.rung + up));
            ranked.extend(weight.request().map(|_| (index, loss, next.saturating_sub(now).max(1))));
        }
        ranked.sort_by(|a, b| (b.1 / b.2 as f64).total_cmp(&(a.1 / a.2 as f64)));
        Ok(ranked)
    }

    /// Raises the weights that do harm alone, and then spends `budget`, a share of the size.
    /// Only real data can show that a weight must stay as it is, or deserves the budget.
    pub fn tune(
        &mut self,
        draft: &mut Draft,
        (is_real, budget): (bool, f64),
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        // Random tokens show nothing of what a language model needs, and trying its layers takes minutes.
        if !is_real && self.original.card.generating().is_some() {
            return Ok(());
        }
        let narrowest =
            draft.weights.iter().filter_map(|it| it.request()).map(|it| it.family.bits()).min();
        let (is_narrow, size) = (narrowest < Some(8), draft.size_bytes());
        let (harmful, budget) =
            (HARMFUL[usize::from(!is_narrow)], if is_narrow && is_real { budget } else { 0.0 });
        let distance = self.try_out(draft, &[&draft.weights], session, watcher)?[0].distance();
        if distance < if budget > 0.0 { NEGLIGIBLE } else { harmful } {
            return Ok(());
        }
        loop {
            self.measure(draft, session, watcher)?;
            let does_harm = |&it: &usize| {
                let Weight { rung, ladder, .. } = &draft.weights[it];
                self.alone[it].as_ref().is_some_and(|it| it.distance() > harmful)
                    && (is_real || rung + 1 < ladder.len())
            };
            let worst = Vec::from_iter((0..draft.weights.len()).filter(does_harm));
            if worst.is_empty() {
                break;
            }
            worst.into_iter().try_for_each(|it| {
                self.raise(draft, it, "with fewer bits it alone spoils the outputs")
            })?;
        }
        let ranked = self.ranked(draft, session, watcher)?;
        let (usual, mut room) = (
            ranked.iter().map(|it| it.1).sum::<f64>() / size as f64,
            (budget * size as f64) as usize,
        );
        for (index, loss, cost) in ranked {
            let weight = &draft.weights[index];
            let stays_quantized =
                weight.rung == 0 && weight.ladder.len() > 1 && weight.ladder[0].family.bits() < 8;
            if stays_quantized && cost <= room && loss / cost as f64 > WORTHWHILE * usual {
                room -= cost;
                self.raise(draft, index, "it matters most for its size")?;
            }
        }
        Ok(())
    }

    /// Raises the weights that give the most for their bytes, until about `share` of the loss is gone.
    /// Says whether there was any to raise.
    pub fn raise_worst(
        &mut self,
        draft: &mut Draft,
        share: f64,
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<bool> {
        let ranked = self.ranked(draft, session, watcher)?;
        let mut owed = share * ranked.iter().map(|it| it.1).sum::<f64>();
        for &(index, loss, _) in &ranked {
            self.raise(draft, index, "--min-agreement needs it")?;
            owed -= loss;
            if owed.is_nan() || owed <= 0.0 {
                break;
            }
        }
        Ok(!ranked.is_empty())
    }
}

/// Without data to measure on, leaves alone a first layer whose inputs could not share a scale.
pub fn spare_raw_features(draft: &mut Draft) -> Result<()> {
    for index in 0..draft.weights.len() {
        let weight = &draft.weights[index];
        let (entry, depth) = (draft.entry(weight), weight.layer.axes.depth);
        if !weight.layer.is_first || entry.shape[depth] > MAX_FEATURES {
            continue;
        }
        let (mut sizes, stride) =
            (vec![0.0_f32; entry.shape[depth]], Layout::row_major(&entry.shape).strides[depth]);
        for (at, value) in floats_of(entry)?.into_iter().enumerate() {
            let size = &mut sizes[at / stride % entry.shape[depth]];
            *size = size.max(value.abs());
        }
        let largest = sizes.iter().copied().fold(0.0, f32::max);
        // The weights of a feature that training has dropped are smaller still.
        if sizes.iter().any(|size| (1e-12..1.0 / MAX_FEATURE_RATIO).contains(&(size / largest))) {
            let weight = &mut draft.weights[index];
            weight.raise(weight.ladder.len(), "its inputs seem too different in range to share a scale; --calibrate would measure it");
        }
    }
    Ok(())
}
