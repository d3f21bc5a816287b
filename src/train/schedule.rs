//! The learning rate at each step.

use std::f64::consts::PI;

use crate::model::{Recipe, ScheduleKind};

/// One cycle starts this far below its peak, and ends `END_DIVISOR` below that, as in PyTorch.
const START_DIVISOR: f64 = 25.0;
const END_DIVISOR: f64 = 1e4;
const RISING_SHARE: f64 = 0.3;

/// A validation loss is progress if it is lower than the best by this share, as in PyTorch.
const LEAST_PROGRESS: f64 = 1e-4;

/// Where a run stands.
#[derive(Clone, Copy)]
pub struct Moment {
    /// Counted from 0, of `updates`.
    pub update: usize,
    pub updates: usize,
    pub epoch: usize,
}

/// How the validation loss has gone.
#[derive(Clone, Copy)]
pub struct Staleness {
    best: f64,
    /// Those that have passed since the last progress.
    pub epochs: usize,
    /// How often `plateau` has cut the rate.
    cuts: usize,
}

impl Staleness {
    pub fn of(losses: impl IntoIterator<Item = f64>, recipe: &Recipe) -> Self {
        let mut it = Self { best: f64::INFINITY, epochs: 0, cuts: 0 };
        losses.into_iter().for_each(|loss| it.add(loss, recipe));
        it
    }

    pub fn add(&mut self, loss: f64, recipe: &Recipe) {
        if loss < self.best * (1.0 - LEAST_PROGRESS) {
            (self.best, self.epochs) = (loss, 0);
        } else {
            let step_size = recipe.schedule.cuts(recipe.epochs).map_or(1, |it| it.1);
            self.epochs += 1;
            self.cuts += usize::from(self.epochs.is_multiple_of(step_size));
        }
    }
}

pub fn rate(
    recipe: &Recipe,
    Moment { update, updates, epoch }: Moment,
    staleness: Staleness,
) -> f64 {
    let (schedule, peak) = (recipe.schedule, recipe.optimizer.lr);
    let (at, warm, last) = (update as f64, schedule.warmup_steps as f64, updates as f64 - 1.0);
    let progress =
        |from: f64, to: f64| if to > from { ((at - from) / (to - from)).min(1.0) } else { 0.0 };
    // Half a cosine from one `(update, rate)` to another.
    let ease = |from: (f64, f64), to: (f64, f64)| {
        to.1 + (from.1 - to.1) * (1.0 + (PI * progress(from.0, to.0)).cos()) / 2.0
    };
    let (gamma, step_size) = schedule.cuts(recipe.epochs).unwrap_or((1.0, 1));
    let cut = |times: usize| (peak * gamma.powf(times as f64)).max(schedule.min_lr);
    match schedule.kind {
        _ if at < warm => peak * (at + 1.0) / warm,
        ScheduleKind::Constant => peak,
        ScheduleKind::Step | ScheduleKind::Exponential => cut(epoch / step_size),
        ScheduleKind::Plateau => cut(staleness.cuts),
        // It would reach its floor one update after the last, so that each does something.
        ScheduleKind::Linear => peak + (schedule.min_lr - peak) * progress(warm, last + 1.0),
        ScheduleKind::Cosine => ease((warm, peak), (last, schedule.min_lr)),
        ScheduleKind::OneCycle => {
            let (start, top) =
                (peak / START_DIVISOR, (RISING_SHARE * updates as f64 - 1.0).max(0.0));
            if at < top {
                ease((0.0, start), (top, peak))
            } else {
                ease((top, peak), (last, start / END_DIVISOR))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Schedule;

    /// With one update in each epoch.
    #[track_caller]
    fn assert_rates(schedule: Schedule, losses: &[f64], expected: &[f64]) {
        let mut recipe = Recipe { schedule, epochs: expected.len(), ..Recipe::default() };
        recipe.optimizer.lr = 1.0;
        for (epoch, expected_rate) in expected.iter().enumerate() {
            let moment = Moment { update: epoch, updates: expected.len(), epoch };
            let found =
                rate(&recipe, moment, Staleness::of(losses.iter().copied().take(epoch), &recipe));
            assert!((found - expected_rate).abs() < 1e-6, "epoch {epoch}: {found}");
        }
    }

    #[test]
    fn rates_match_pytorch() {
        let cycle =
            [0.04, 0.52, 1.0, 0.950485, 0.811746, 0.611262, 0.388742, 0.188258, 0.049519, 4e-06];
        assert_rates(Schedule::new(ScheduleKind::OneCycle), &[], &cycle);
        assert_rates(Schedule::new(ScheduleKind::Step), &[], &[1.0, 1.0, 0.1, 0.1, 0.01]);
        assert_rates(Schedule::new(ScheduleKind::Exponential), &[], &[1.0, 0.9, 0.81]);
        assert_rates(Schedule::new(ScheduleKind::Linear), &[], &[1.0, 0.75, 0.5, 0.25]);
        let plateau =
            Schedule { step_size: Some(2), min_lr: 0.05, ..Schedule::new(ScheduleKind::Plateau) };
        let losses = [5.0, 4.0, 4.5, 3.9999, 3.0, 3.0, 3.0];
        assert_rates(plateau, &losses, &[1.0, 1.0, 1.0, 1.0, 0.1, 0.1, 0.1, 0.05]);
    }

    #[test]
    fn cosine_warms_up_and_ends_at_its_floor() {
        let schedule =
            Schedule { warmup_steps: 2, min_lr: 0.2, ..Schedule::new(ScheduleKind::Cosine) };
        assert_rates(schedule, &[], &[0.5, 1.0, 1.0, 0.6, 0.2]);
    }

    #[test]
    fn a_single_step_still_learns() {
        ScheduleKind::ALL
            .into_iter()
            .for_each(|kind| assert_rates(Schedule::new(kind), &[], &[1.0]));
    }
}
