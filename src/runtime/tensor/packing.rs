//! Blocks that each hold some weights together with their scales, and are read where they lie.

use std::ops::Range;

use super::Code;

/// The most weights in a block, and the most scales.
const MAX_LENGTH: usize = 256;
const MAX_GROUPS: usize = 16;

pub struct Packing {
    pub name: &'static str,
    /// The weights in a block.
    pub length: usize,
    pub size_bytes: usize,
    /// How many of them share a scale.
    pub group: usize,
    /// `i4` or `i8`: what holds the levels once the offsets are [absorbed](Unpacked::absorb_offsets).
    pub code: Code,
    /// Whether f16 holds each scale exactly.
    pub has_half_scales: bool,
    pub unpack: fn(&[u8], &mut Unpacked),
}

/// A weight is `level × scale - offset`.
pub struct Unpacked {
    pub levels: [i8; MAX_LENGTH],
    pub scales: [f32; MAX_GROUPS],
    pub offsets: [f32; MAX_GROUPS],
}

impl Packing {
    /// Visits the blocks that the weights `numbers` lie in.
    pub fn each(&self, bytes: &[u8], numbers: Range<usize>, mut visit: impl FnMut(&mut Unpacked)) {
        let blocks = numbers.start / self.length..numbers.end.div_ceil(self.length);
        let mut unpacked = Unpacked {
            levels: [0; MAX_LENGTH],
            scales: [0.0; MAX_GROUPS],
            offsets: [0.0; MAX_GROUPS],
        };
        let own = &bytes[blocks.start * self.size_bytes..blocks.end * self.size_bytes];
        for block in own.chunks_exact(self.size_bytes) {
            (self.unpack)(block, &mut unpacked);
            visit(&mut unpacked);
        }
    }

    pub fn values(&self, bytes: &[u8], numbers: Range<usize>) -> Vec<f32> {
        let mut values = Vec::with_capacity(numbers.len() + 2 * self.length);
        self.each(bytes, numbers.clone(), |it| {
            let groups = it.levels[..self.length].chunks(self.group);
            for (levels, (scale, offset)) in groups.zip(it.scales.iter().zip(it.offsets)) {
                values.extend(levels.iter().map(|&level| f32::from(level) * scale - offset));
            }
        });
        values.drain(..numbers.start % self.length);
        values.truncate(numbers.len());
        values
    }
}

impl Unpacked {
    /// Integer products know no offsets, so a group that has one is rounded anew, to whole bytes.
    /// That moves a weight by at most 1/254 of the group's largest.
    pub fn absorb_offsets(&mut self, packing: &Packing) {
        let groups = self.levels[..packing.length].chunks_mut(packing.group);
        for (levels, (scale, offset)) in groups.zip(self.scales.iter_mut().zip(&mut self.offsets)) {
            if *offset == 0.0 {
                continue;
            }
            let value = |level: i8| f32::from(level) * *scale - *offset;
            let step = levels.iter().fold(0.0, |most, &it| value(it).abs().max(most)) / 127.0;
            // Shifted to be positive, a plain cast rounds to the nearest, and is far faster than `round`.
            levels.iter_mut().for_each(|it| *it = ((value(*it) / step + 128.5) as u8 ^ 128) as i8);
            (*scale, *offset) = (step, 0.0);
        }
    }
}
