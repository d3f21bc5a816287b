//! Layer norm and RMS norm of each row.

use anyhow::Result;
use fearless_simd::prelude::*;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::program;

/// A long row is summed in pieces of this size, which keeps rounding errors from growing.
const PIECE: usize = 4096;

pub struct Normalize<I> {
    pub isa: I,
    pub settings: program::Normalize,
    pub width: usize,
}

impl<I: Isa> Normalize<I> {
    /// The mean of `(x - centre)²` if `SQUARED`, or else of `x - centre`.
    #[inline(always)]
    fn mean<const SQUARED: bool>(&self, row: &[f32], centre: f32) -> f64 {
        let (isa, mut total) = (self.isa, 0.0);
        for piece in row.chunks(PIECE) {
            let (mut sums, mut blocks) = ([isa.splat(0.0); 4], piece.chunks_exact(4 * I::LANES));
            for block in &mut blocks {
                for (sum, values) in sums.iter_mut().zip(block.chunks_exact(I::LANES)) {
                    let x = isa.load(values) - centre;
                    *sum = if SQUARED { x.mul_add(x, *sum) } else { x + *sum };
                }
            }
            let mut sum = sums[0] + sums[1] + (sums[2] + sums[3]);
            for values in blocks.remainder().chunks(I::LANES) {
                let x =
                    isa.lanes_below(values.len()).select(isa.load(values) - centre, isa.splat(0.0));
                sum = if SQUARED { x.mul_add(x, sum) } else { x + sum };
            }
            total += f64::from(sum.reduce_sum());
        }
        total / row.len() as f64
    }

    #[inline(always)]
    fn row(&self, row: &[f32], [gain, bias]: [&[f32]; 2], results: &mut [f32]) {
        let isa = self.isa;
        let mean = if self.settings.centre { self.mean::<false>(row, 0.0) as f32 } else { 0.0 };
        let scale = (self.mean::<true>(row, mean) + self.settings.epsilon).sqrt().recip() as f32;
        for at in (0..row.len()).step_by(I::LANES) {
            let mut x = (isa.load(&row[at..]) - mean) * scale;
            if !gain.is_empty() {
                x *= isa.load(&gain[at..]);
            }
            if !bias.is_empty() {
                x += isa.load(&bias[at..]);
            }
            isa.store(x, &mut results[at..]);
        }
    }
}

impl<I: Isa> Kernel for Normalize<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (values, affine): (&[f32], _) =
            (operands.input(0), [operands.input(1), operands.input(2)]);
        let rows = values.len() / self.width;
        team.deal(
            (rows, rows * 80 + values.len() / 2),
            [operands.output()],
            |rows, [results], _| {
                self.isa.run(
                    #[inline(always)]
                    || {
                        for (row, results) in values[rows.start * self.width..]
                            .chunks_exact(self.width)
                            .zip(results.chunks_exact_mut(self.width))
                        {
                            self.row(row, affine, results);
                        }
                    },
                );
            },
        );
        Ok(())
    }
}
