//! Softmax and log-softmax of each row.

use anyhow::Result;
use fearless_simd::prelude::*;

use super::isa::Isa;
use super::kernel::Kernel;
use super::math;
use super::memory::Operands;
use super::reduce::reduce_all;
use super::team::Team;
use crate::runtime::plan::Step;
use crate::runtime::program::{Reducer, Scale};

pub struct Softmax<I> {
    isa: I,
    scale: Scale,
    width: usize,
}

impl<I: Isa> Softmax<I> {
    pub fn new(isa: I, step: &Step, scale: Scale) -> Self {
        Self { isa, scale, width: step.inputs[0].layout.shape.last().copied().unwrap_or(1) }
    }

    #[inline(always)]
    fn row(&self, logits: &[f32], results: &mut [f32], powers: &mut [f32]) {
        let isa = self.isa;
        // Shifting by the maximum keeps exp from overflowing, and cancels in the ratio.
        let max = reduce_all(isa, Reducer::Max, logits);
        let mut sums = isa.splat(0.0);
        let (whole, rest) = logits.split_at(logits.len() - logits.len() % I::LANES);
        for (logits, powers) in whole.chunks_exact(I::LANES).zip(powers.chunks_exact_mut(I::LANES))
        {
            let power = math::bounded_exp(isa, isa.load(logits) - max);
            sums += power;
            isa.store(power, powers);
        }
        if !rest.is_empty() {
            let power = math::bounded_exp(isa, isa.load(rest) - max);
            sums += isa.lanes_below(rest.len()).select(power, isa.splat(0.0));
            isa.store(power, &mut powers[whole.len()..]);
        }
        let (sum, results) = (sums.reduce_sum(), results.chunks_mut(I::LANES));
        if self.scale == Scale::Probability {
            for (results, powers) in results.zip(powers.chunks_exact(I::LANES)) {
                isa.store(isa.load(powers) * sum.recip(), results);
            }
        } else {
            let log_sum = sum.ln();
            for (results, logits) in results.zip(logits.chunks(I::LANES)) {
                isa.store(isa.load(logits) - max - log_sum, results);
            }
        }
    }
}

impl<I: Isa> Kernel for Softmax<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (logits, width): (&[f32], _) = (operands.input(0), self.width);
        let rows = logits.len() / width;
        team.deal(
            (rows, rows * (100 + 2 * width)),
            [operands.output()],
            |rows, [results], scratch| {
                let [powers] = scratch.areas([width.next_multiple_of(I::LANES)]);
                self.isa.run(
                    #[inline(always)]
                    || {
                        for (row, results) in rows.zip(results.chunks_mut(width)) {
                            self.row(&logits[row * width..][..width], results, powers);
                        }
                    },
                );
            },
        );
        Ok(())
    }
}
