//! Matrix products in f64, in loops plain enough for the compiler to vectorise.

use anyhow::Result;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::stack::Stack;
use super::team::Team;
use crate::runtime::plan::Step;
use crate::runtime::program::Epilogue;

/// Of a tile, which is held in registers.
const ROWS: usize = 4;
const COLUMNS: usize = 16;
/// Of a panel of the right matrix, which stays in the L1 cache.
const DEPTH: usize = 128;

type Panel = [[f64; COLUMNS]; DEPTH];

pub struct Doubles<I> {
    isa: I,
    epilogue: Epilogue,
    left: Stack,
    right: Stack,
}

impl<I: Isa> Doubles<I> {
    pub fn new(isa: I, step: &Step, epilogue: Epilogue) -> Self {
        let [left, right] = [0, 1].map(|side| Stack::new(&step.inputs[side].layout, None));
        Self { isa, epilogue, left, right }
    }

    /// Adds the product to `results`, which has a row for each of `left` from its start.
    #[inline(always)]
    fn multiply(&self, left: &[f64], right: &[f64], results: &mut [f64]) {
        let ([k, n], [down, along], [deeper, across]) =
            (self.right.shape, self.left.strides, self.right.strides);
        let mut panel: Panel = [[0.0; COLUMNS]; DEPTH];
        for layer in (0..k).step_by(DEPTH) {
            let panel = &mut panel[..DEPTH.min(k - layer)];
            for first in (0..n).step_by(COLUMNS) {
                let columns = COLUMNS.min(n - first);
                for (depth, row) in (layer..).zip(&mut *panel) {
                    (0..columns)
                        .for_each(|at| row[at] = right[depth * deeper + (first + at) * across]);
                }
                for (results, top) in results.chunks_mut(ROWS * n).zip((0..).step_by(ROWS)) {
                    let (mut tile, last) = ([[0.0; COLUMNS]; ROWS], top + results.len() / n - 1);
                    for (depth, values) in (layer..).zip(&*panel) {
                        for (row, sums) in tile.iter_mut().enumerate() {
                            let factor = left[last.min(top + row) * down + depth * along];
                            sums.iter_mut()
                                .zip(values)
                                .for_each(|(sum, value)| *sum += factor * value);
                        }
                    }
                    for (results, sums) in results.chunks_mut(n).zip(tile) {
                        results[first..][..columns]
                            .iter_mut()
                            .zip(sums)
                            .for_each(|(to, sum)| *to += sum);
                    }
                }
            }
        }
    }
}

impl<I: Isa> Kernel for Doubles<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let ([m, k], n, epilogue) = (self.left.shape, self.right.shape[1], self.epilogue);
        let [left, right, third]: [&[f64]; 3] = [0, 1, 2].map(|index| operands.input(index));
        let (rows, last): (_, &[f64]) = (self.left.starts.count() * m, operands.last_input());
        team.deal(
            (rows, rows * k * n / 4),
            [operands.output()],
            |ours, [results]: [&mut [f64]; 1], _| {
                for (result, at) in results.iter_mut().zip(ours.start * n..) {
                    let bias = if epilogue.bias { third[at % n] } else { 0.0 };
                    *result = bias + if epilogue.residual { last[at] } else { 0.0 };
                }
                for matrix in ours.start / m..ours.end.div_ceil(m) {
                    let (first, end) = (ours.start.max(matrix * m), ours.end.min((matrix + 1) * m));
                    let left = &left
                        [self.left.starts.position_of(matrix) + first % m * self.left.strides[0]..];
                    let right = &right[self.right.starts.position_of(matrix)..];
                    let results = &mut results[(first - ours.start) * n..(end - ours.start) * n];
                    self.isa.run(
                        #[inline(always)]
                        || self.multiply(left, right, results),
                    );
                }
                if let Some([low, high]) = epilogue.clamp {
                    results.iter_mut().for_each(|it| *it = it.clamp(low.into(), high.into()));
                }
            },
        );
        Ok(())
    }
}
