//! The one multiplication kernel, under matrix products, convolutions and their gradients.
//!
//! The right matrix is packed into *panels* a few vectors wide and shallow enough to stay in the L1
//! cache. The left one is read where it lies, through tables of offsets: to this kernel a transposed
//! matrix and the patches of an image look alike. A *tile* of the result is held in registers.

mod factor;
pub mod halves;
pub mod packed;
mod panels;
pub mod sparse;
mod tile;
pub mod weights;

pub use factor::Factor;
pub use panels::{Corner, Panels, strip_width};
pub use tile::Ahead;

use super::isa::Isa;
use super::math;
use super::memory::{Canvas, Operands};
use crate::runtime::program::Epilogue;

/// A multiple of the height of every tile.
pub const TILE_ROWS: usize = 24;
/// This many rows, one panel deep, stay in the L2 cache while the panels pass over them.
pub const BLOCK_ROWS: usize = 11 * TILE_ROWS;
/// This many rows keep a core busy while it streams weights from memory.
pub const ENOUGH_ROWS: usize = 2 * TILE_ROWS;

/// The offsets of `count` things that lie `stride` apart.
pub fn offsets(count: usize, stride: usize) -> Vec<u32> {
    (0..count).map(|index| (index * stride) as u32).collect()
}

#[inline(always)]
pub fn largest(offsets: &[u32]) -> usize {
    offsets.iter().fold(0, |most, &offset| offset.max(most)) as usize
}

/// Element `(i, k)` is `values[rows[i] + depth[k]]`.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub values: &'a [f32],
    pub rows: &'a [u32],
    pub depth: &'a [u32],
}

/// Row `i` of the result starts at `rows[i]`. Rows may overlap when accumulating.
pub struct Target<'a> {
    pub canvas: Canvas<'a>,
    pub rows: &'a [u32],
    /// To be added: laid out as the canvas is, or empty.
    pub residual: &'a [f32],
}

impl<'a> Target<'a> {
    pub fn new(canvas: Canvas<'a>, rows: &'a [u32]) -> Self {
        Self { canvas, rows, residual: &[] }
    }

    pub fn skip(&mut self, count: usize) -> Target<'_> {
        Target {
            canvas: self.canvas.skip(count),
            rows: self.rows,
            residual: self.residual.get(count..).unwrap_or_default(),
        }
    }
}

/// What becomes of a product as it is stored, in this order.
#[derive(Clone, Copy, Default)]
pub struct Finish<'a> {
    /// Adds what the target holds.
    pub accumulate: bool,
    /// One per column, or empty.
    pub bias: &'a [f32],
    pub clamp: Option<[f32; 2]>,
}

impl<'a> Finish<'a> {
    /// Also returns the residual, or nothing.
    pub fn of(epilogue: Epilogue, operands: &Operands<'a>) -> (Self, &'a [f32]) {
        let bias = if epilogue.bias { operands.input(2) } else { &[] };
        (
            Self { accumulate: false, bias, clamp: epilogue.clamp },
            if epilogue.residual { operands.last_input() } else { &[] },
        )
    }

    /// For the columns from `column` on.
    pub fn from(self, column: usize) -> Self {
        Self { bias: self.bias.get(column..).unwrap_or_default(), ..self }
    }

    #[inline(always)]
    pub fn clamped<I: Isa>(self, isa: I, sum: I::Vector) -> I::Vector {
        match self.clamp {
            Some([low, high]) => math::clamp(isa, sum, low, high),
            None => sum,
        }
    }
}
