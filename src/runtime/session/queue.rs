//! Runs whose outputs wait on the device, so that the host need not wait for each.

use anyhow::{Context, Result};
use bytes::BytesMut;

use super::{Executable, Resident, Session};
use crate::runtime::backend::{Address, Memory};
use crate::runtime::program::Type;
use crate::runtime::tensor::Tensor;

#[derive(Default)]
pub struct Queue {
    /// With its size.
    room: Option<(Memory, usize)>,
    used_bytes: usize,
    /// The outputs of each.
    runs: Vec<Vec<Type>>,
}

impl Session {
    /// Runs without waiting for the device, and keeps the outputs there for [`Self::collect`]. There
    /// is room for `most` runs like the first.
    pub fn enqueue(
        &mut self,
        executable: &Executable,
        inputs: &[Tensor],
        most: usize,
    ) -> Result<()> {
        let needed: usize = executable.outputs.iter().map(|it| it.of.size_bytes()).sum();
        if self.queue.runs.is_empty()
            && self.queue.room.is_none_or(|(_, size)| size < most * needed)
        {
            self.queue.room = Some((self.backend.allocate(most * needed)?, most * needed));
        }
        let room = self.queue.room.filter(|(_, size)| self.queue.used_bytes + needed <= *size);
        let (memory, _) = room.context("the queue is full")?;
        self.start(executable, inputs)?;
        for Resident { address, of, .. } in &executable.outputs {
            let to = Address { memory, offset_bytes: self.queue.used_bytes };
            self.backend.copy(*address, to, of.size_bytes())?;
            self.queue.used_bytes += of.size_bytes();
        }
        self.queue.runs.push(executable.outputs.iter().map(|it| it.of.clone()).collect());
        Ok(())
    }

    /// The outputs of each run that has been queued since the last call.
    pub fn collect(&mut self) -> Result<Vec<Vec<Tensor>>> {
        let (runs, mut bytes) = (
            std::mem::take(&mut self.queue.runs),
            BytesMut::zeroed(std::mem::take(&mut self.queue.used_bytes)),
        );
        if let Some((memory, _)) = self.queue.room {
            self.backend.read(Address { memory, offset_bytes: 0 }, &mut bytes)?;
        }
        let mut next = |of: &Type| {
            Tensor::from_bytes(of.dtype, &of.shape, bytes.split_to(of.size_bytes()).freeze())
        };
        runs.iter().map(|outputs| outputs.iter().map(&mut next).collect()).collect()
    }
}
