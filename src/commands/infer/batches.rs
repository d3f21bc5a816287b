//! Runs a model on many samples, a batch at a time.

use anyhow::{Context, Result, ensure};

use super::job::Job;
use super::saving::Saved;
use crate::commands::exit::usage;
use crate::data::Column;
use crate::infer::batching::{self, per_sample};
use crate::infer::vision::Vision;
use crate::infer::{ClassScores, Prediction, fixed_batch, lanes, outputs};
use crate::runtime::tensor::Tensor;

pub struct Batches<'a> {
    pub job: Job<'a>,
    pub size: usize,
    is_fixed: bool,
    scores: ClassScores<'a>,
    /// Each output for every sample so far, if they are to be saved.
    kept: Vec<Vec<Tensor>>,
    has_checked_labels: bool,
}

impl<'a> Batches<'a> {
    /// `samples` is about how many there will be.
    pub fn of_images(job: Job<'a>, samples: usize) -> Result<(Self, Vision<'a>)> {
        let vision = Vision::new(job.model).context(job.name.clone())?;
        let flags = &job.args.preprocessing;
        if vision.takes_bytes() && !(flags.mean.is_empty() && flags.std.is_empty()) {
            return Err(usage(format!("{}: it takes bytes, so drop --mean and --std", job.name)));
        }
        Ok((Self::new(job, vision.batch_size(samples), vision.fixed_batch().is_some()), vision))
    }

    pub fn of_columns(job: Job<'a>, inputs: &[Column], samples: usize) -> Self {
        let batch_axis = job.graph.inputs.first().and_then(|it| it.dims().first());
        let size =
            batching::size(job.model, batch_axis, inputs.iter().map(|it| it.type_of(1)), samples);
        let is_fixed = fixed_batch(job.graph).is_some();
        Self::new(job, size, is_fixed)
    }

    fn new(job: Job<'a>, size: usize, is_fixed: bool) -> Self {
        let kept = if matches!(job.output, Some((_, Saved::Tensors(_)))) {
            job.graph.outputs.len()
        } else {
            0
        };
        Self {
            size,
            is_fixed,
            scores: ClassScores::of(job.model),
            kept: vec![Vec::new(); kept],
            has_checked_labels: false,
            job,
        }
    }

    /// The outputs for each sample. `inputs` joins as many as make a batch.
    pub fn run<T: Copy>(
        &mut self,
        samples: &[T],
        inputs: impl Fn(&[T]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Vec<Tensor>>> {
        let mut results: Vec<Vec<Tensor>> = Vec::new();
        while results.len() < samples.len() {
            let batch =
                Vec::from_iter(samples[results.len()..].iter().copied().cycle().take(self.size));
            match self.run_batch(&inputs(&batch)?) {
                Ok(batch) => results.extend(batch),
                // A batch axis that has a name may still take only some sizes.
                Err(_) if self.size > 1 && !self.is_fixed => self.size = 1,
                Err(error) => return Err(error),
            }
        }
        results.truncate(samples.len());
        for (index, kept) in self.kept.iter_mut().enumerate() {
            kept.extend(results.iter().map(|outputs| outputs[index].clone()));
        }
        Ok(results)
    }

    fn run_batch(&mut self, inputs: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        per_sample(self.job.run(inputs)?, self.size).with_context(|| {
            format!(
                "{}: it takes {} samples at once, but its outputs have no axis for them; give it tensors with --input",
                self.job.name, self.size
            )
        })
    }

    /// The classes in one sample's `outputs`, or `None` if the model is not a classifier.
    pub fn prediction(&mut self, outputs: &[Tensor]) -> Result<Option<Prediction>> {
        let first =
            outputs.first().filter(|it| it.dtype().is_float() && self.scores.fit_one(it.shape()));
        let prediction = first.map(|it| self.scores.prediction(&it.to_vec()));
        let scores = prediction.as_ref().map(Prediction::log_probabilities);
        ensure!(
            !scores.is_some_and(lanes::has_nan),
            "{}: it gives NaN instead of scores; check --mean and --std, or train it again if its weights hold NaN",
            self.job.name
        );
        if !std::mem::replace(&mut self.has_checked_labels, true) {
            self.check_labels(scores.map(<[f32]>::len))?;
        }
        Ok(prediction)
    }

    pub fn check_labels(&mut self, classes: Option<usize>) -> Result<()> {
        let Job { args, name, model, context, .. } = &mut self.job;
        let Some(classes) = classes else {
            if args.top.is_some() || args.preprocessing.labels.is_some() {
                context.console.warn(format!(
                    "{name}: its first output is not a score per class, so --top and --labels do nothing"
                ));
            }
            return Ok(());
        };
        args.preprocessing.check_labels(&model.card, classes)?;
        let labels = model.card.labels.len();
        if labels != 0 && labels != classes {
            context.console.warn(format!(
                "{name}: it holds {labels} labels for {classes} classes; name them all with --labels"
            ));
        }
        Ok(())
    }

    /// Writes the outputs of all the samples, if `-o` asks for them.
    pub fn save(&self) -> Result<()> {
        let stacked = self.kept.iter().zip(&self.job.graph.outputs).map(|(parts, info)| {
            outputs::stack(parts)
                .with_context(|| format!("{}: output {:?}", self.job.name, info.name))
        });
        self.job.save(&stacked.collect::<Result<Vec<_>>>()?)
    }
}
