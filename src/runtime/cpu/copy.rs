//! Copies between layouts.

use anyhow::Result;
use bytemuck::Pod;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::{Canvas, Operands};
use super::team::{Team, share};
use crate::runtime::plan::Step;
use crate::runtime::tensor::{Layout, coalesce};

const LINE_BYTES: usize = 64;
/// Rows are dealt out in blocks of at least this many elements, and to be transposed, this many rows.
const BLOCK_ROWS: usize = 32;
const BLOCK_ELEMENTS: usize = 2048;

/// Strided elements that start at the first of `values`.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T = f32> {
    pub values: &'a [T],
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

/// Covers `size` with whole blocks: a last one that would be partial overlaps its neighbour.
#[inline(always)]
pub fn block_starts(size: usize, block: usize) -> impl Iterator<Item = usize> {
    (0..size.div_ceil(block)).map(move |index| (index * block).min(size - block))
}

impl<T> Matrix<'_, T> {
    /// The part of at most `shape` whose first element is at `corner`.
    pub fn block(self, corner: [usize; 2], shape: [usize; 2]) -> Self {
        let start = corner[0] * self.strides[0] + corner[1] * self.strides[1];
        let shape = [0, 1].map(|axis| shape[axis].min(self.shape[axis] - corner[axis]));
        Self { values: self.values.get(start..).unwrap_or_default(), shape, ..self }
    }

    /// Does nothing unless rows or columns are runs.
    pub fn prefetch<I: Isa>(self, isa: I) {
        let Some(along) = self.strides.iter().rposition(|&stride| stride == 1) else { return };
        let run_bytes = self.shape[along] * size_of::<T>();
        for run in 0..self.shape[1 - along] {
            let start =
                self.values.as_ptr().wrapping_add(run * self.strides[1 - along]).cast::<u8>();
            for line in 0..(start.addr() % LINE_BYTES + run_bytes).div_ceil(LINE_BYTES) {
                isa.prefetch(start.wrapping_add(line * LINE_BYTES));
            }
        }
    }
}

impl Matrix<'_> {
    /// Writes the rows to `to`, each `to_stride` after the one before.
    pub fn copy_to<I: Isa>(self, isa: I, mut to: Canvas, to_stride: usize) {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        if rows == 0 || columns == 0 {
            return;
        }
        assert!((rows - 1) * down + (columns - 1) * across < self.values.len());
        let (from, to) = (self.values.as_ptr(), to.reach((rows - 1) * to_stride + columns));
        // SAFETY: both matrices were checked to fit, and every access is to their elements.
        isa.run(
            #[inline(always)]
            move || unsafe {
                if across == 1 && columns >= I::LANES {
                    for row in 0..rows {
                        for column in block_starts(columns, I::LANES) {
                            isa.write(
                                isa.read(from.add(row * down + column)),
                                to.add(row * to_stride + column),
                            );
                        }
                    }
                } else if across == 0 && columns >= I::LANES {
                    for row in 0..rows {
                        std::slice::from_raw_parts_mut(to.add(row * to_stride), columns)
                            .fill(*from.add(row * down));
                    }
                } else if down == 1 && rows >= 8 && columns >= 8 {
                    for column in block_starts(columns, 8) {
                        for row in block_starts(rows, 8) {
                            let target = to.add(row * to_stride + column);
                            isa.transpose(
                                from.add(column * across + row),
                                across,
                                target,
                                to_stride,
                            );
                        }
                    }
                } else if down == 1 && columns == 3 && to_stride == 3 {
                    // The planes of a colour image, which the compiler can interleave in vectors.
                    for row in 0..rows {
                        for column in 0..3 {
                            *to.add(row * 3 + column) = *from.add(row + column * across);
                        }
                    }
                } else {
                    for row in 0..rows {
                        for column in 0..columns {
                            *to.add(row * to_stride + column) =
                                *from.add(row * down + column * across);
                        }
                    }
                }
            },
        );
    }
}

/// Copies each input to its place in the output: the whole of it, or a slice along an axis.
pub struct Copies<I> {
    isa: I,
    element_bytes: usize,
    moves: Vec<Move>,
}

/// A stack of matrices, and where they go.
struct Move {
    from: Layout,
    to: Layout,
    shape: [usize; 2],
    from_strides: [usize; 2],
    to_stride: usize,
}

impl<I: Isa> Copies<I> {
    pub fn new(isa: I, step: &Step, axis: Option<usize>) -> Self {
        let whole = Layout { offset: 0, ..step.outputs[0].layout.clone() };
        let mut start = 0;
        let moves = step.inputs.iter().map(|input| {
            let mut place = whole.clone();
            if let Some(axis) = axis {
                place = whole.sliced(axis, start, input.layout.shape[axis]);
                start += input.layout.shape[axis];
            }
            Move::new(&Layout { offset: 0, ..input.layout.clone() }, &place)
        });
        Self { isa, element_bytes: step.outputs[0].dtype.size_bytes(), moves: moves.collect() }
    }

    /// For elements of any size, of which there are seldom many.
    fn run_plainly<T: Pod>(&self, mut operands: Operands) {
        let output: &mut [T] = operands.output();
        for (index, it) in self.moves.iter().enumerate() {
            let (values, [down, across]): (&[T], _) = (operands.input(index), it.from_strides);
            for ((from, to), row) in it
                .from
                .positions()
                .zip(it.to.positions())
                .flat_map(|at| (0..it.shape[0]).map(move |row| (at, row)))
            {
                let (from, to) = (
                    &values[from + row * down..],
                    &mut output[to + row * it.to_stride..][..it.shape[1]],
                );
                match across {
                    1 => to.copy_from_slice(&from[..to.len()]),
                    _ => to
                        .iter_mut()
                        .enumerate()
                        .for_each(|(column, to)| *to = from[column * across]),
                }
            }
        }
    }
}

impl Move {
    fn new(from: &Layout, to: &Layout) -> Self {
        let order = to.order();
        let [mut from, mut to] = coalesce([&from.permuted(&order), &to.permuted(&order)]);
        let last = to.strides.iter().position(|&stride| stride == 1);
        let take = |axis: Option<usize>, from: &mut Layout, to: &mut Layout| {
            axis.map_or((1, 0, 0), |axis| {
                from.shape.remove(axis);
                (to.shape.remove(axis), from.strides.remove(axis), to.strides.remove(axis))
            })
        };
        let (columns, across, _) = take(last, &mut from, &mut to);
        let contiguous = from.strides.iter().position(|&stride| stride == 1);
        let next = contiguous.or(from.shape.len().checked_sub(1));
        let (rows, down, to_stride) = take(next, &mut from, &mut to);
        Self { from, to, shape: [rows, columns], from_strides: [down, across], to_stride }
    }
}

impl<I: Isa> Kernel for Copies<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        if self.element_bytes != size_of::<f32>() {
            match self.element_bytes {
                1 => self.run_plainly::<u8>(operands),
                2 => self.run_plainly::<u16>(operands),
                _ => self.run_plainly::<u64>(operands),
            }
            return Ok(());
        }
        let (isa, output) = (self.isa, Canvas::new(operands.output()));
        for (index, it) in self.moves.iter().enumerate().filter(|(_, it)| !it.shape.contains(&0)) {
            let least_rows = if it.from_strides[1] == 1 { 1 } else { BLOCK_ROWS };
            let block_rows = least_rows.max(BLOCK_ELEMENTS / it.shape[1]);
            let (values, blocks) = (operands.input(index), it.shape[0].div_ceil(block_rows));
            let items = it.from.count() * blocks;
            let parts = team.parts(items, it.from.count() * it.shape[0] * it.shape[1] * 2);
            team.run(parts, |part, _| {
                // SAFETY: each block of rows is in one part, and has elements of its own.
                let mut output = unsafe { output.share() };
                for item in share(items, part, parts) {
                    let (layer, row) = (item / blocks, item % blocks * block_rows);
                    let values = &values[it.from.position_of(layer)..];
                    let matrix = Matrix { values, shape: it.shape, strides: it.from_strides };
                    let target = output.skip(it.to.position_of(layer) + row * it.to_stride);
                    matrix.block([row, 0], [block_rows, usize::MAX]).copy_to(
                        isa,
                        target,
                        it.to_stride,
                    );
                }
            });
        }
        Ok(())
    }
}
