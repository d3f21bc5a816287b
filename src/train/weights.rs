//! The tensors of a run: the latest, their running average, the best, and what a checkpoint needs.

use anyhow::{Context, Result, bail, ensure};

use super::optimizer::{STATE_PREFIX, average_of};
use super::schedule::Staleness;
use super::{Progress, Trainer, first_not_finite, store};
use crate::model::{Entries, Entry};
use crate::runtime::Session;
use crate::runtime::graph::{NamedTensors, Role};
use crate::runtime::tensor::Tensor;

/// Starts the names of the best epoch's tensors in a checkpoint.
const BEST_PREFIX: &str = "best.";

impl Trainer<'_> {
    /// Gives every rank of a pipeline what the other stages have learnt.
    pub(super) fn gather_stages(&self, session: &mut Session) -> Result<()> {
        let Some(link) = &self.setup.job.ranks.link else { return Ok(()) };
        for (name, &keeper) in &self.setup.keepers {
            let own = session.fetch(name)?;
            let mut bytes = own.bytes().to_vec();
            link.broadcast(keeper, &mut bytes);
            session.store(name, &Tensor::from_bytes(own.dtype(), own.shape(), bytes.into())?)?;
        }
        Ok(())
    }

    /// The model's tensors as training has left them.
    pub fn tensors(&self, session: &mut Session) -> Result<NamedTensors> {
        let mut tensors = self.setup.job.forward.model.tensors.clone();
        let changes = |name: &String, role| {
            role != Role::Constant
                && !(role == Role::Parameter && self.setup.job.frozen.contains(name))
        };
        for (name, named) in tensors.iter_mut().filter(|(name, named)| changes(name, named.role)) {
            named.tensor = session.fetch(name)?;
        }
        if let Some(name) = first_not_finite(&tensors) {
            bail!("{name:?} became NaN or infinite. {}", self.diagnosis(usize::MAX));
        }
        Ok(tensors)
    }

    /// With their running averages in place of those that have one.
    pub(super) fn averaged(&self, session: &mut Session) -> Result<NamedTensors> {
        let mut tensors = self.tensors(session)?;
        for (name, named) in &mut tensors {
            if session.holds(&average_of(name)) {
                named.tensor = session.fetch(&average_of(name))?.cast(named.tensor.dtype());
            }
        }
        Ok(tensors)
    }

    /// Counted from 1, if its tensors are to be the result.
    pub fn best_epoch(&self) -> Option<usize> {
        self.best.as_ref().map(|_| self.progress.epochs.len() - self.kept_staleness.epochs)
    }

    /// Ends the run: puts its result in `session`, to be evaluated, and returns it.
    pub fn finish(&mut self, session: &mut Session) -> Result<NamedTensors> {
        let result = self.best.take().map_or_else(|| self.averaged(session), Ok)?;
        store(&result, session).map(|()| result)
    }

    /// The tensors that a checkpoint needs besides the model's.
    pub fn state(&self, session: &mut Session) -> Result<Entries> {
        let best = self.best.iter().flatten().filter(|it| it.1.role != Role::Constant);
        let best = best
            .map(|(name, it)| Ok((format!("{BEST_PREFIX}{name}"), Entry::of(it.tensor.clone()))));
        let own =
            self.step.learnt.state.iter().map(|name| {
                Ok((name[STATE_PREFIX.len()..].into(), Entry::of(session.fetch(name)?)))
            });
        own.chain(best).collect()
    }

    /// Goes on from `progress`. What `state` lacks, since a flag now asks for more, starts from here.
    pub fn resume(
        &mut self,
        progress: Progress,
        state: &Entries,
        session: &mut Session,
    ) -> Result<()> {
        ensure!(
            progress.samples < self.setup.job.split.training.len(),
            "the checkpoint is damaged"
        );
        for name in &self.step.learnt.state {
            if let Some(entry) = state.get(&name[STATE_PREFIX.len()..]) {
                session.store(name, &entry.tensor()?)?;
            }
        }
        if self.setup.job.recipe.patience.is_some()
            && state.keys().any(|it| it.starts_with(BEST_PREFIX))
        {
            let best = self.best.insert(self.setup.job.forward.model.tensors.clone());
            for (name, named) in best.iter_mut().filter(|it| it.1.role != Role::Constant) {
                let entry = state.get(&format!("{BEST_PREFIX}{name}"));
                named.tensor = entry
                    .with_context(|| format!("it lacks the best epoch's {name:?}"))?
                    .tensor()?;
            }
        }
        let unkept_epochs =
            if self.best.is_some() { progress.unkept_epochs } else { progress.epochs.len() };
        let recipe = self.setup.job.recipe;
        self.staleness = Staleness::of(progress.validation_losses(), recipe);
        self.kept_staleness =
            Staleness::of(progress.validation_losses().skip(unkept_epochs), recipe);
        self.progress = progress;
        self.progress.unkept_epochs = unkept_epochs;
        Ok(())
    }
}
