//! The steps of a plan that pass tensors between ranks: on the devices where the back end can, and
//! otherwise through the host and the [`Link`].

use std::rc::Rc;

use anyhow::Result;

use super::backend::Link;
use super::backend::{Backend, Piece};
use super::program::Exchange;

/// An exchange, without its receipts.
pub struct Transfer {
    pub exchange: Exchange,
    pub inputs: Vec<Piece>,
    pub outputs: Vec<Piece>,
}

pub struct Peers {
    link: Rc<dyn Link>,
    /// Buffers to use again: fresh memory costs more than the copy into it.
    spare: Vec<Vec<f32>>,
}

/// That of a sum which is finished as soon as it is started.
const AT_ONCE: usize = usize::MAX;

impl Peers {
    pub fn new(link: Rc<dyn Link>) -> Self {
        Self { link, spare: Vec::new() }
    }

    pub fn run(&mut self, transfer: &Transfer, backend: &mut dyn Backend) -> Result<()> {
        let Transfer { exchange, inputs, outputs } = transfer;
        match *exchange {
            Exchange::Sum => self.sum(inputs, outputs, backend),
            Exchange::StartSum { tag } => self.start(tag, inputs, backend),
            Exchange::FinishSum { tag } => self.finish(tag, outputs, backend),
            Exchange::Send { to, tag } => {
                let mut bytes = vec![0; inputs[0].1];
                backend.read(inputs[0].0, &mut bytes).map(|()| self.link.send(to, tag, bytes))
            }
            Exchange::Receive { from, tag } => {
                let mut bytes = vec![0; outputs[0].1];
                self.link.receive(from, tag, &mut bytes);
                backend.write(outputs[0].0, &bytes)
            }
        }
    }

    fn sum(
        &mut self,
        inputs: &[Piece],
        outputs: &[Piece],
        backend: &mut dyn Backend,
    ) -> Result<()> {
        if let Some(sums) = backend.sums() {
            return sums.start(AT_ONCE, inputs).and_then(|()| sums.finish(AT_ONCE, outputs));
        }
        let mut values = self.gather(inputs, backend)?;
        let half = values.len() / 2;
        let (terms, sums) = values.split_at_mut(half);
        self.link.sum_floats(terms, sums);
        scatter(sums, outputs, backend).map(|()| self.spare.push(values))
    }

    fn start(&mut self, tag: usize, pieces: &[Piece], backend: &mut dyn Backend) -> Result<()> {
        if let Some(sums) = backend.sums() {
            return sums.start(tag, pieces);
        }
        self.gather(pieces, backend).map(|values| self.link.start_sum(tag, values))
    }

    fn finish(&mut self, tag: usize, pieces: &[Piece], backend: &mut dyn Backend) -> Result<()> {
        if let Some(sums) = backend.sums() {
            return sums.finish(tag, pieces);
        }
        let values = self.link.finish_sum(tag);
        scatter(&values[values.len() / 2..], pieces, backend).map(|()| self.spare.push(values))
    }

    /// A buffer that has `pieces` in its first half.
    fn gather(&mut self, pieces: &[Piece], backend: &mut dyn Backend) -> Result<Vec<f32>> {
        let count = 2 * pieces.iter().map(|it| it.1).sum::<usize>() / size_of::<f32>();
        let spare = self.spare.iter().position(|it| it.len() == count);
        let mut values = spare.map_or_else(|| vec![0.0; count], |at| self.spare.swap_remove(at));
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        for &(address, size_bytes) in pieces {
            backend
                .read(address, rest.split_off_mut(..size_bytes).expect("it has room for all"))?;
        }
        Ok(values)
    }
}

fn scatter(values: &[f32], pieces: &[Piece], backend: &mut dyn Backend) -> Result<()> {
    let mut rest: &[u8] = bytemuck::cast_slice(values);
    pieces.iter().try_for_each(|&(address, size_bytes)| {
        backend.write(address, rest.split_off(..size_bytes).expect("they were gathered"))
    })
}
