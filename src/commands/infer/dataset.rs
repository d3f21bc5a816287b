//! Scores a model on a data set.

use anyhow::{Context as _, Result};
use serde::Serialize;

use super::batches::Batches;
use super::job::Job;
use crate::commands::context::Context;
use crate::commands::reading::Reading;
use crate::commands::scores::{Scores, TOP};
use crate::data::{Location, Part, Unit, text};
use crate::infer::{ClassScores, Tally, Task};
use crate::report::Progress;
use crate::runtime::tensor::Tensor;

#[derive(Serialize)]
struct Answer<'a> {
    metrics: &'a Scores,
}

pub fn run(mut job: Job, location: &Location) -> Result<()> {
    let (name, model, args) = (job.name.clone(), job.model, job.args);
    let data = {
        let Context { console, results, .. } = &mut job.context;
        let mut reading = Reading::new(console);
        location
            .read(Part::Test, &mut reading)?
            .dataset(model, results.threads, &mut reading)
            .context(location.name())?
    };
    let (mut batches, vision) = match data.unit {
        Unit::Image => {
            Batches::of_images(job, data.len()).map(|(batches, vision)| (batches, Some(vision)))?
        }
        _ => (Batches::of_columns(job, data.inputs(), data.len()), None),
    };
    let inputs = |samples: &[usize]| {
        let taken =
            data.inputs().iter().map(|it| it.take(samples)).collect::<Result<Vec<Tensor>>>()?;
        let Some(vision) = &vision else { return Ok(taken) };
        let pixels = taken[0].bytes();
        Ok(vec![
            vision
                .input(samples.len(), &Vec::from_iter(pixels.chunks(pixels.len() / samples.len()))),
        ])
    };

    let (all, progress) = (
        Vec::from_iter(0..data.len()),
        Progress::new(&batches.job.context.console, data.len() as u64),
    );
    let mut groups = all.chunks(batches.size);
    let mut next = |batches: &mut Batches| {
        groups.next().map(|it| batches.run(it, inputs).map(|outputs| (it, outputs))).transpose()
    };
    let mut group = next(&mut batches)?;
    let first = group
        .as_ref()
        .and_then(|it| it.1[0].first())
        .with_context(|| format!("{name}: it has no output"))?;
    let (kind, loss) =
        (ClassScores::of(model), model.card.training.as_ref().and_then(|it| it.loss));
    let task = Task::new(first.shape(), &data, loss, &kind).context(name.clone())?;
    if data.unit == Unit::Image {
        batches.check_labels(task.classes())?;
    }
    let mut tally = Tally::new(&task, task.loss, data.scales(&model.card), args.top.unwrap_or(TOP))
        .reading(&kind);
    while let Some((samples, outputs)) = group {
        for (&sample, outputs) in samples.iter().zip(outputs) {
            tally
                .add(&task.arranged(&outputs[0]), &data.target().take(&[sample])?.to_vec())
                .context(name.clone())?;
        }
        progress.advance(samples.len());
        group = next(&mut batches)?;
    }
    if let Some([tokens, targets]) =
        text::remainder(&data).filter(|_| model.card.language.is_some())
    {
        tally
            .add(&batches.job.run(&[tokens])?[0].to_vec(), &targets.to_vec())
            .context(name.clone())?;
    }
    drop(progress);

    let scores = Scores { metrics: tally.metrics(), split: "test" };
    batches.save()?;
    batches.job.report(&scores.text(&model.card, args.confusion), Answer { metrics: &scores })?;
    batches.job.finish()
}
