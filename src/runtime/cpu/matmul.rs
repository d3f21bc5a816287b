//! Matrix products of any strides, in batches.

use anyhow::Result;

use super::copy::Matrix;
use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::{Canvas, Operands, Scratch};
use super::product::sparse::{self, Lists, Zeros};
use super::product::{
    Ahead, BLOCK_ROWS, ENOUGH_ROWS, Factor, Finish, Left, Panels, Target, offsets,
};
use super::stack::Stack;
use super::team::Team;
use crate::runtime::plan::Step;
use crate::runtime::program::{Epilogue, Levels};

pub struct MatMul<I> {
    isa: I,
    panels: Panels<I>,
    epilogue: Epilogue,
    left: Stack,
    right: Stack,
    /// Offsets for a block of the left matrix: where it lies, or where a layer of it is decoded.
    left_rows: Vec<u32>,
    left_depth: Vec<u32>,
    target_rows: Vec<u32>,
    /// The offsets in a copy of a layer, if the left matrix is better read from one.
    copied_depth: Option<Vec<u32>>,
}

/// Columns that lie a multiple of this apart fall into few sets of the L1 cache.
const CONFLICTING_STRIDE: usize = 128;
/// The distance between those of a copy: an odd number of cache lines.
const COPY_STRIDE: usize = (BLOCK_ROWS.div_ceil(16) | 1) * 16;

/// Some rows and columns of one product.
struct Block<'a> {
    left: Factor<'a>,
    right: Factor<'a>,
    target: Target<'a>,
    finish: Finish<'a>,
}

impl<I: Isa> MatMul<I> {
    pub fn new(isa: I, step: &Step, levels: [Option<Levels>; 2], epilogue: Epilogue) -> Self {
        let [left, right] = [0, 1].map(|side| Stack::new(&step.inputs[side].layout, levels[side]));
        let (rows, [k, n]) = (left.shape[0].min(BLOCK_ROWS), right.shape);
        let panels = Panels::new(isa, k, n);
        let (left_rows, left_depth) = match left.levels {
            Some(_) => (
                offsets(rows, panels.depth()),
                (0..k).map(|at| (at % panels.depth()) as u32).collect(),
            ),
            None => (offsets(rows, left.strides[0]), offsets(k, left.strides[1])),
        };
        let conflicts = left.levels.is_none()
            && left.strides[0] == 1
            && left.strides[1].is_multiple_of(CONFLICTING_STRIDE);
        let copied_depth = (conflicts && n > panels.width())
            .then(|| (0..k).map(|at| (at % panels.depth() * COPY_STRIDE) as u32).collect());
        Self {
            copied_depth,
            isa,
            panels,
            epilogue,
            left,
            right,
            left_rows,
            left_depth,
            target_rows: offsets(rows, n),
        }
    }

    /// Counted through the batch.
    fn rows(&self) -> usize {
        self.left.starts.count() * self.left.shape[0]
    }

    fn locate<'a>(&'a self, values: &'a [f32], rows: usize) -> Left<'a> {
        Left { values, rows: &self.left_rows[..rows], depth: &self.left_depth }
    }

    fn multiply(&self, block: Block, scratch: &mut Scratch) {
        let Factor::Floats(matrix) = block.left else { return self.multiply_dense(block, scratch) };
        let left = self.locate(matrix.values, matrix.shape[0]);
        match !I::IS_PAIRED && sparse::pays(left, block.right.shape()[1] / I::LANES) {
            true => self.multiply_sparse(left, block, scratch),
            false => self.multiply_dense(block, scratch),
        }
    }

    fn multiply_dense(&self, mut block: Block, scratch: &mut Scratch) {
        let ([rows, _], [k, columns]) = (block.left.shape(), block.right.shape());
        let (panels, n) = (self.panels.narrowed(columns), self.right.shape[1]);
        // Parts that share rows would take lines from each other at every layer.
        let sums_apart = columns < n && panels.depth() < k;
        let [panel, decoded, sums] = scratch.areas([
            panels.panel_floats(),
            if self.left.levels.is_some() || self.copied_depth.is_some() {
                COPY_STRIDE * panels.depth()
            } else {
                0
            },
            if sums_apart { rows * n } else { 0 },
        ]);
        let mut target = block.target.skip(0);
        if sums_apart {
            target.canvas = Canvas::new(sums);
        }
        for layer in panels.layers() {
            let part = block.left.block([0, layer], [rows, panels.depth()]);
            part.prefetch(self.isa);
            let left = match (block.left, part, &self.copied_depth) {
                (_, Factor::Floats(Matrix { values, shape, strides }), Some(depth)) => {
                    let columns = Matrix {
                        values,
                        shape: [shape[1], shape[0]],
                        strides: [strides[1], strides[0]],
                    };
                    columns.copy_to(self.isa, Canvas::new(decoded), COPY_STRIDE);
                    Left { depth, ..self.locate(decoded, rows) }
                }
                (Factor::Floats(matrix), ..) => self.locate(matrix.values, rows),
                (Factor::Bytes(..), ..) => {
                    part.decode(self.isa, decoded, panels.depth());
                    self.locate(decoded, rows)
                }
            };
            for corner in panels.columns().map(|column| [layer, column]) {
                panels.pack(block.right, corner, panel);
                panels.multiply(left, corner, (panel, Ahead::default()), &mut target, block.finish);
            }
        }
        if sums_apart {
            let sums = Matrix { values: &*sums, shape: [rows, columns], strides: [n, 1] };
            sums.copy_to(self.isa, block.target.canvas, n);
        }
    }

    fn multiply_sparse(&self, left: Left, mut block: Block, scratch: &mut Scratch) {
        let panels = Panels::for_lists(self.isa, block.right.shape());
        let [entries, ends] = Lists::floats(left.rows.len());
        let [panel, entries, ends] = scratch.areas([panels.panel_floats(), entries, ends]);
        let mut lists = Lists::new(entries, ends);
        for layer in panels.layers() {
            let mut listed = None;
            for corner in panels.columns().map(|column| [layer, column]) {
                let packed = panels.pack(block.right, corner, panel);
                let is_finite = self.right.levels.is_some() || panels.is_finite(packed);
                let zeros = if is_finite { Zeros::Skip } else { Zeros::Keep };
                if listed.replace(zeros) != Some(zeros) {
                    panels.list(left, layer, zeros, &mut lists);
                }
                // SAFETY: these panels have just listed the rows of `left`, which are the target's.
                unsafe {
                    panels.multiply_lists(&lists, corner, panel, &mut block.target, block.finish)
                };
            }
        }
    }
}

impl<I: Isa> Kernel for MatMul<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let ([m, k], [_, n], rows) = (self.left.shape, self.right.shape, self.rows());
        let (left, right) = (operands.input(0), operands.input(1));
        let (finish, residual) = Finish::of(self.epilogue, &operands);
        // Parts that share columns each pack them, which takes many rows to repay if it transposes.
        let enough_rows = if self.right.strides[1] == 1 { ENOUGH_ROWS } else { BLOCK_ROWS };
        let enough_rows = if rows > m { enough_rows.min(m) } else { enough_rows };
        let output = Canvas::new(operands.output());
        let parts = team.parts(rows.max(n / self.panels.width()), rows.max(8) * k * n / I::LANES);
        team.run(parts, |part, scratch| {
            // SAFETY: the parts' regions are disjoint.
            let mut output = unsafe { output.share() };
            let [mut rows, columns] = self.panels.region(rows, enough_rows, part, parts);
            while !rows.is_empty() {
                let (matrix, first) = (rows.start / m, rows.start % m);
                let count = rows.len().min(BLOCK_ROWS).min(m - first);
                let mut whole =
                    Target { canvas: output.skip(0), rows: &self.target_rows[..count], residual };
                let block = Block {
                    left: self.left.matrix(left, matrix).block([first, 0], [count, k]),
                    right: self
                        .right
                        .matrix(right, matrix)
                        .block([0, columns.start], [k, columns.len()]),
                    target: whole.skip(rows.start * n + columns.start),
                    finish: finish.from(columns.start),
                };
                self.multiply(block, scratch);
                rows.start += count;
            }
        });
        Ok(())
    }
}
