//! A tensor's weights as *lines*, each of which holds whole blocks in the order of their scales.

use std::ops::Range;

use super::levels::Levels;
use crate::model::Scheme;
use crate::runtime::tensor::Layout;

/// The scales that f16 holds well.
const F16_SCALES: Range<f32> = 1e-6..5e4;
/// One block in this many may have a smaller scale: most tensors have a few dead channels.
const FEW_BLOCKS: usize = 16;

pub struct Lines {
    /// Walks the stored weights line by line.
    pub layout: Layout,
    length: usize,
    pub block: usize,
}

impl Lines {
    pub fn new(scheme: &Scheme, shape: &[usize]) -> Self {
        let (count, mut order) = (shape.iter().product::<usize>(), Vec::from_iter(0..shape.len()));
        let (length, block) = match *scheme {
            Scheme::Block { axis, size } | Scheme::Nf4 { axis, size } => {
                order[axis..].rotate_left(1);
                (shape[axis], size)
            }
            Scheme::Channel { axis } => {
                order[..=axis].rotate_right(1);
                (count / shape[axis], count / shape[axis])
            }
            _ => (count, count),
        };
        Self { layout: Layout::row_major(shape).permuted(&order), length, block }
    }

    pub fn gather(&self, stored: Vec<f32>) -> Vec<f32> {
        if stored.is_empty() || self.layout.is_row_major() {
            return stored;
        }
        let mut lines = Vec::with_capacity(stored.len());
        self.layout.positions().for_each(|at| lines.push(stored[at]));
        lines
    }

    pub fn suit_f16(&self, values: &[f32], levels: Levels) -> bool {
        let mut small = 0;
        for block in values.chunks(self.length).flat_map(|line| line.chunks(self.block)) {
            let scale = block.iter().fold(0.0, |most, it| it.abs().max(most)) / levels.top();
            if scale > F16_SCALES.end {
                return false;
            }
            small += usize::from(0.0 < scale && scale < F16_SCALES.start);
        }
        small * FEW_BLOCKS <= self.block_count()
    }

    pub fn block_count(&self) -> usize {
        self.layout.count() / self.length * self.length.div_ceil(self.block)
    }

    #[inline(always)]
    pub fn weights_of(&self, block: usize) -> Range<usize> {
        let per_line = self.length.div_ceil(self.block);
        let (line, start) = (block / per_line * self.length, block % per_line * self.block);
        line + start..line + self.length.min(start + self.block)
    }

    #[inline(always)]
    pub fn block_of(&self, weight: usize) -> usize {
        weight / self.length * self.length.div_ceil(self.block) + weight % self.length / self.block
    }
}
