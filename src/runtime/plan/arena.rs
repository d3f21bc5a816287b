//! Gives each temporary buffer an offset in one arena.
//!
//! A buffer is *live* from the step that writes it through the last step that reads it; inputs are
//! live from the start and outputs to the end. Buffers that are live together share no bytes,
//! except that an elementwise step may write over an input that nothing else will read.

use std::collections::{BTreeMap, BTreeSet};

use super::{Buffer, BufferId, Plan, Step};
use crate::runtime::program::Primitive;

/// A cache line, and the widest vector.
const ALIGNMENT_BYTES: usize = 64;

pub fn place(plan: &mut Plan) {
    let mut last_use = vec![0; plan.buffers.len()];
    for (index, step) in plan.steps.iter().enumerate() {
        step.operands().for_each(|operand| last_use[operand.buffer.0] = index);
    }
    plan.outputs.iter().for_each(|output| last_use[output.buffer.0] = usize::MAX);

    let mut arena = Arena::default();
    plan.inputs.iter().for_each(|input| arena.admit(&mut plan.buffers, input.buffer));
    for (index, step) in plan.steps.iter().enumerate() {
        let is_spent = |buffer: BufferId| last_use[buffer.0] == index;
        let reused = overwritable(step, &plan.buffers).find(|&buffer| is_spent(buffer));
        match reused {
            Some(input) => plan.buffers[step.outputs[0].buffer.0] = plan.buffers[input.0].clone(),
            None => step.outputs.iter().for_each(|it| arena.admit(&mut plan.buffers, it.buffer)),
        }
        let buffers = step.operands().map(|operand| operand.buffer);
        for buffer in buffers.filter(|&buffer| is_spent(buffer) && Some(buffer) != reused) {
            arena.release(&plan.buffers, buffer);
        }
    }
    plan.arena_bytes = arena.peak_bytes;
}

/// The buffers that `step` reads only element for element with its one output.
fn overwritable(step: &Step, buffers: &[Buffer]) -> impl Iterator<Item = BufferId> {
    let size = |buffer: BufferId| match buffers[buffer.0] {
        Buffer::Arena { size_bytes, .. } => Some(size_bytes),
        _ => None,
    };
    let output = &step.outputs[0];
    let is_possible = matches!(step.primitive, Primitive::Map(_))
        && step.outputs.len() == 1
        && size(output.buffer).is_some();
    step.inputs.iter().map(|input| input.buffer).filter(move |&buffer| {
        let mut reads = step.inputs.iter().filter(|input| input.buffer == buffer);
        is_possible
            && size(buffer) == size(output.buffer)
            && reads.all(|input| input.layout == output.layout && input.dtype == output.dtype)
    })
}

#[derive(Default)]
struct Arena {
    /// The start and end of each live buffer.
    live: BTreeMap<usize, usize>,
    /// The size and start of each gap before a live buffer.
    gaps: BTreeSet<(usize, usize)>,
    peak_bytes: usize,
}

impl Arena {
    fn admit(&mut self, buffers: &mut [Buffer], buffer: BufferId) {
        if let Buffer::Arena { offset_bytes, size_bytes } = &mut buffers[buffer.0] {
            *offset_bytes = self.take((*size_bytes).max(1).next_multiple_of(ALIGNMENT_BYTES));
        }
    }

    fn release(&mut self, buffers: &[Buffer], buffer: BufferId) {
        if let Buffer::Arena { offset_bytes, .. } = buffers[buffer.0] {
            self.free(offset_bytes);
        }
    }

    /// Takes the first gap that fits: low addresses were used last, so they are still in the cache.
    fn take(&mut self, size: usize) -> usize {
        // Gaps may be many, but they come in few sizes.
        let first_of = |least: usize| self.gaps.range((least, 0)..).next().copied();
        let firsts = std::iter::successors(first_of(size), |&(room, _)| first_of(room + 1));
        let start = match firsts.min_by_key(|&(_, start)| start) {
            Some((room, start)) => {
                self.gaps.remove(&(room, start));
                self.gaps.extend((room > size).then_some((room - size, start + size)));
                start
            }
            None => self.end_before(usize::MAX),
        };
        self.live.insert(start, start + size);
        self.peak_bytes = self.peak_bytes.max(start + size);
        start
    }

    fn free(&mut self, start: usize) {
        let Some(end) = self.live.remove(&start) else { return };
        let before = self.end_before(start);
        self.gaps.remove(&(start - before, before));
        if let Some((&after, _)) = self.live.range(end..).next() {
            self.gaps.remove(&(after - end, end));
            self.gaps.insert((after - before, before));
        }
    }

    /// Where the last live buffer that starts before `offset` ends.
    fn end_before(&self, offset: usize) -> usize {
        self.live.range(..offset).next_back().map_or(0, |(_, &end)| end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::runtime::seeded_cases;

    proptest! {
        #![proptest_config(seeded_cases(200))]

        #[test]
        fn a_buffer_takes_the_lowest_free_bytes(
            moves in prop::collection::vec((1..6_usize, 0..40_usize), 1..80),
        ) {
            let (mut arena, mut taken, mut live) = (Arena::default(), [false; 500], Vec::new());
            for (size, victim) in moves {
                let start = taken.windows(size).position(|it| !it.contains(&true)).unwrap();
                prop_assert_eq!(arena.take(size), start);
                taken[start..start + size].fill(true);
                live.push(start..start + size);
                if victim < live.len() {
                    let bytes = live.swap_remove(victim);
                    arena.free(bytes.start);
                    taken[bytes].fill(false);
                }
            }
        }
    }
}
