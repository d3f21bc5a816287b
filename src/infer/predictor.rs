//! Scores a model as training has left it in a session.

use anyhow::Result;

use super::batching::{BATCH_OUTPUTS, MAX_BATCH};
use super::{Forward, Tally, Task};
use crate::data::Dataset;
use crate::model::{Loss, Scaled};
use crate::runtime::lower::Mode;
use crate::runtime::program::Builder;
use crate::runtime::{Executable, Session};

pub struct Predictor<'a> {
    task: &'a Task,
    loss: Loss,
    scales: &'a [Scaled],
    executable: Executable,
    batch: usize,
}

impl<'a> Predictor<'a> {
    /// For data like `data`, at most `samples` at a time.
    pub fn new(
        (forward, task): (&Forward<'a>, &'a Task),
        data: &Dataset,
        samples: usize,
        session: &mut Session,
    ) -> Result<Self> {
        let (mut b, batch) = (
            Builder::default(),
            forward.fixed_batch().unwrap_or(
                samples.min(BATCH_OUTPUTS / (task.rows * task.width)).clamp(1, MAX_BATCH),
            ),
        );
        let inputs = Vec::from_iter(data.inputs().iter().map(|it| b.input(it.type_of(batch))));
        let (output, loss) = forward.output(&mut b, &inputs, Mode::Evaluation, task)?;
        let scales = data.scales(&forward.model.card);
        Ok(Self { task, loss, scales, executable: session.compile(b.finish(&[output]))?, batch })
    }

    /// `k` is that of top-k accuracy.
    pub fn tally(
        &self,
        session: &mut Session,
        data: &Dataset,
        samples: &[usize],
        k: usize,
    ) -> Result<Tally<'a>> {
        let mut tally = Tally::new(self.task, self.loss, self.scales, k);
        for samples in samples.chunks(self.batch) {
            let filled = Vec::from_iter(samples.iter().copied().cycle().take(self.batch));
            let inputs =
                data.inputs().iter().map(|it| it.take(&filled)).collect::<Result<Vec<_>>>()?;
            tally.add(
                &session.run(&self.executable, &inputs)?[0].to_vec(),
                &data.target().take(samples)?.to_vec(),
            )?;
        }
        Ok(tally)
    }
}
