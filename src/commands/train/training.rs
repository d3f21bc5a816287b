//! Runs the training that has been settled, and reports and saves its result.

use std::time::Instant;

use anyhow::{Context as _, Error, Result, anyhow, ensure};
use serde::Serialize;

use super::keeping::{Resumed, Run};
use super::outputs::Outputs;
use super::start::{self, Started};
use super::watcher::Watcher;
use super::{Args, settings};
use crate::commands::context::{Context, Saver};
use crate::commands::exit;
use crate::commands::input::Network;
use crate::commands::scores::{Scores, TOP};
use crate::data::{Dataset, Split, Unit};
use crate::formats::export::Target;
use crate::formats::wording::some_of;
use crate::infer::{Forward, Goal, Metrics, Task};
use crate::model::{Model, Recipe, Stored};
use crate::report::Console;
use crate::report::text::{counted, grouped, printable};
use crate::runtime::backend::OutOfMemory;
use crate::runtime::room::NoRoom;
use crate::train::{Epoch, Job, Ranks, Sharing, Trainer};

/// With fewer samples to validate on, one of them moves the accuracy by over a tenth.
const LEAST_VALIDATION: usize = 10;

pub struct Training<'a> {
    pub args: &'a Args,
    pub ranks: &'a Ranks,
    pub network: &'a Network,
    pub started: &'a Started,
    pub split: Split,
    pub test: Option<Dataset>,
    /// The name of the data, if it is a built-in set as shrew has it.
    pub set: Option<String>,
    pub recipe: Recipe,
    pub run: Run,
    pub resumed: Option<Resumed>,
    pub outputs: Outputs,
}

#[derive(Serialize)]
struct Summary<'a> {
    output: &'a str,
    metrics: &'a Scores,
    epochs: &'a [Epoch],
    model: &'a str,
    parameters: usize,
    labels: &'a [String],
    recipe: &'a Recipe,
    seed: u64,
    ranks: usize,
}

impl Training<'_> {
    pub fn run(mut self, context: &mut Context) -> Result<()> {
        let (args, ranks, Started { model, data, .. }) = (self.args, self.ranks, self.started);
        let forward = Forward::new(model, data.unit).context(self.run.model.clone())?;
        args.fit(
            &mut self.recipe,
            &forward,
            (data.unit, self.split.training.len()),
            &mut context.console,
        );
        let micro_batches = args.sharing.pipeline.then(|| {
            args.sharing.micro_batches.unwrap_or(Sharing::usual_micro_batches(ranks.size()))
        });
        let pass = self.recipe.batch_size.div_ceil(micro_batches.unwrap_or(ranks.size()));
        let task = args.task(
            &mut self.recipe,
            (self.network, &forward),
            (data, pass),
            &mut context.console,
        );
        let task = task.map_err(|it| self.explain(it))?;
        context.session.precision = self.recipe.precision.dtype();
        self.check_ranks()?;

        let Self { recipe, split, run, .. } = &self;
        let top = args.data.top.unwrap_or(TOP);
        let job = Job {
            forward: &forward,
            task: &task,
            recipe,
            frozen: &run.frozen,
            fresh: &run.fresh,
            data,
            split,
            seed: run.seed,
            ranks,
            micro_batches,
            top,
        };
        let mut trainer = Trainer::new(job, &mut context.session).map_err(|it| self.explain(it))?;
        let mut trained = self.described(&task, &mut context.console)?;
        if let idle @ [_, ..] = trainer.idle_parameters() {
            context.console.warn(format!(
                "these parameters do not affect the output, so they stay untrained: {}",
                some_of(idle)
            ));
        }
        self.announce(micro_batches, context);
        // A passage is scored on each of its tokens.
        if (1..LEAST_VALIDATION).contains(&split.validation.len()) && data.unit != Unit::Passage {
            let [one, many] = data.unit.names();
            context.console.warn(format!("the validation part is only {}, so its score means little; add data, or raise --validation", counted(split.validation.len(), one, many)));
        }
        if let Some(Resumed { name, run, state }) = &self.resumed {
            trainer
                .resume(run.progress.clone(), state, &mut context.session)
                .context(name.clone())?;
        }
        exit::uninterrupted(|| self.learn(&mut trainer, &trained, context))?;

        if let Some(best) = trainer.best_epoch() {
            context
                .console
                .note(&format!("Keeping epoch {best}, whose validation loss was the best"));
        }
        trained.tensors = trainer.finish(&mut context.session)?;
        let (data, samples, split) = match &self.test {
            Some(test) => (test, &Vec::from_iter(0..test.len()), "test"),
            None if split.validation.is_empty() => (data, &split.training, "training"),
            None => (data, &split.validation, "validation"),
        };
        let scores =
            Scores { metrics: trainer.evaluate(&mut context.session, data, samples)?, split };
        if is_guessing(&scores.metrics, data) {
            context.console.warn(
                "the model does little better than guessing; try another --lr, or more --epochs",
            );
        }
        self.conclude(&trained, &scores, &trainer.progress.epochs, context)
    }

    fn explain(&self, error: Error) -> Error {
        let (name, batch) = (&self.run.model, self.recipe.batch_size);
        if let Some((full, batch)) =
            error.downcast_ref::<OutOfMemory>().and_then(|it| Some((it, it.fitting_batch(batch)?)))
        {
            return anyhow!("{name}: {full}. Try --batch-size {batch}");
        }
        if error.is::<NoRoom>() && batch > 1 {
            return anyhow!("{name}: {error:#}. Try a smaller --batch-size, with --accumulate");
        }
        start::error_at_batch_size(self.network, &self.started.model, batch)
            .unwrap_or_else(|| error.context(name.clone()))
    }

    /// Ranks that start from different places would make nonsense together, or wait for ever.
    fn check_ranks(&self) -> Result<()> {
        if self.ranks.size() == 1 {
            return Ok(());
        }
        let settings = (
            &self.recipe,
            self.run.checksum,
            self.run.seed,
            self.resumed.as_ref().map(|it| it.run.progress.batches),
        );
        let start = crc32c::crc32c(&serde_json::to_vec(&settings)?);
        let own = self
            .started
            .model
            .tensors
            .values()
            .fold(start, |so_far, it| crc32c::crc32c_append(so_far, &it.tensor.bytes()));
        ensure!(
            self.ranks.gather(own.into()).iter().all(|&it| it == f64::from(own)),
            "the ranks differ in their model, data, checkpoint or flags; give them all the same files"
        );
        Ok(())
    }

    /// The model with the card that it will be saved with.
    fn described(&self, task: &Task, console: &mut Console) -> Result<Model> {
        let (Started { model, data, .. }, name) = (self.started, &self.run.model);
        let mut trained = model.clone();
        (trained.card.dataset, trained.card.training) =
            (self.set.clone(), Some(self.recipe.clone()));
        let Some(classes) = task
            .classes()
            .filter(|_| task.rows == 1 && !(task.goal == Goal::Answers && task.width > 1))
        else {
            return Ok(trained);
        };
        if let Some(highest) =
            self.test.as_ref().and_then(|it| it.classes).filter(|&it| it > classes)
        {
            let folder = self.args.data.data_dir.as_ref().unwrap_or(&self.args.dataset).display();
            return Err(anyhow!(
                "{folder}: the test labels go up to {} but the training labels only to {}; take both from the same data set",
                highest - 1,
                classes - 1
            ));
        }
        self.args.preprocessing.check_labels(&model.card, classes)?;
        let labels = model.card.labels.len();
        match data.classes.filter(|&it| it < classes && data.unit != Unit::Sample) {
            Some(fewer) if labels <= fewer => console.warn(format!(
                "the model gives {classes} scores, but the data has only {fewer} classes"
            )),
            _ if labels != 0 && labels != classes => console.warn(format!(
                "{name} has {labels} labels for {classes} classes; name them all with --labels"
            )),
            _ => {}
        }
        trained.card.labels = (0..classes).map(|class| model.card.label(class)).collect();
        Ok(trained)
    }

    fn announce(&self, micro_batches: Option<usize>, context: &Context) {
        let ([one, many], Split { training, validation }) =
            (self.started.data.unit.names(), &self.split);
        let kept_back = if validation.is_empty() {
            String::new()
        } else {
            format!(", with {} kept back", grouped(validation.len()))
        };
        let ranks = match (self.ranks.size(), micro_batches) {
            (1, _) => String::new(),
            (size, None) => format!(", on each of {size} ranks"),
            (size, Some(parts)) => format!(
                ", on each of {size} stages, with {}",
                counted(parts.min(self.recipe.batch_size), "micro-batch", "micro-batches")
            ),
        };
        context.console.note(&format!(
            "Training {} ({} parameters) on {}{kept_back}\n{}\n{}{ranks}",
            self.run.model,
            grouped(self.started.model.parameter_count()),
            counted(training.len(), one, many),
            settings::describe(&self.recipe, self.run.seed),
            context.machine(),
        ));
        if let Some(Resumed { name, run, .. }) = &self.resumed {
            let (epochs, samples) = (
                counted(run.progress.epochs.len(), "epoch", "epochs"),
                counted(run.progress.samples, one, many),
            );
            context.console.note(&format!("Going on from {name}, after {epochs} and {samples}"));
            if self.args.model.is_some() {
                context.console.note("Its network, weights and recipe are the checkpoint's; the model is not read again");
            }
        }
    }

    /// `model` is what a checkpoint holds, but for its tensors.
    fn learn(&self, trainer: &mut Trainer, model: &Model, context: &mut Context) -> Result<()> {
        let (Context { session, console, results, .. }, start) = (context, Instant::now());
        let mut watcher = Watcher::new(
            console,
            results,
            self.recipe.epochs,
            self.split.training.len(),
            &trainer.progress,
        );
        loop {
            let epoch = if trainer.is_done() {
                None
            } else {
                trainer.advance(session, &mut watcher)?.cloned()
            };
            let tensors = || {
                Ok((
                    Model { tensors: trainer.tensors(session)?, ..model.clone() },
                    trainer.state(session)?,
                ))
            };
            watcher.aside(|| {
                self.outputs.keeper.save(
                    (&self.run, &trainer.progress, start),
                    tensors,
                    self.ranks,
                    &Saver { console },
                )
            })?;
            epoch.map_or(Ok(()), |it| watcher.epoch(&it, trainer.is_done()))?;
            if trainer.is_done() {
                watcher.finish();
                return Ok(());
            }
        }
    }

    fn conclude(
        &self,
        trained: &Model,
        scores: &Scores,
        epochs: &[Epoch],
        context: &mut Context,
    ) -> Result<()> {
        let Some((place, format)) = &self.outputs.model else { return Ok(()) };
        let (target, mut stored) = (Target::from(*format), Stored::from(trained));
        target.fit(&mut stored)?.into_iter().for_each(|it| context.console.warn(it));
        let files = target.outputs(&stored, &place.file_name())?;
        let destinations =
            place.all(files.iter().map(|it| &*it.file_name), &self.outputs.inputs())?;
        context
            .saver()
            .save_all(destinations.iter().zip(files.into_iter().map(|it| it.fill)), 0)?;

        let path = place.main.path().to_string_lossy();
        let summary = Summary {
            output: &path,
            metrics: scores,
            epochs,
            model: &self.run.model,
            parameters: trained.parameter_count(),
            labels: &trained.card.labels,
            recipe: &self.recipe,
            seed: self.run.seed,
            ranks: self.ranks.size(),
        };
        context.conclude(summary, &scores.text(&trained.card, self.args.data.confusion))?;
        if place.main.is_stdout() {
            Ok(())
        } else {
            context.results.text(&format!("Wrote {}", printable(&path)))
        }
    }
}

fn is_guessing(metrics: &Metrics, data: &Dataset) -> bool {
    let chance = 1.0 / data.classes.unwrap_or(2) as f64;
    let edge = metrics.classes.map(|it| (it.recall - chance) / (1.0 - chance));
    edge.or(metrics.errors.map(|it| it.r2 * 2.0)).is_some_and(|it| it < 0.1)
}
