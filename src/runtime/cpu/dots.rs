//! A matrix product with one row or one column, as dot products. Packing would cost more than the
//! arithmetic, and a lone column would fill one lane of each vector.

use anyhow::Result;
use fearless_simd::prelude::*;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::product::Finish;
use super::stack::Stack;
use super::team::Team;
use crate::runtime::plan::Step;
use crate::runtime::program::Epilogue;

/// Longer products are summed in pieces, which threads can share and which round less.
const PIECE: usize = 1 << 14;

pub struct Dots<I> {
    isa: I,
    epilogue: Epilogue,
    left: Stack,
    right: Stack,
    pieces: Vec<f32>,
}

impl<I: Isa> Dots<I> {
    /// `None` unless it has that shape, and both factors are dense along the depth.
    pub fn new(isa: I, step: &Step, epilogue: Epilogue) -> Option<Self> {
        let [left, right] = [0, 1].map(|side| Stack::new(&step.inputs[side].layout, None));
        let suits = left.shape[0].min(right.shape[1]) == 1
            && left.shape[1] >= 2 * I::LANES
            && [left.strides[1], right.strides[0]] == [1, 1];
        let pieces = step.outputs[0].layout.count() * left.shape[1].div_ceil(PIECE);
        suits.then(|| Self { isa, epilogue, left, right, pieces: vec![0.0; pieces] })
    }
}

#[inline(always)]
pub fn dot<I: Isa>(isa: I, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [isa.splat(0.0); 4];
    let (a, b) = (a.chunks_exact(4 * I::LANES), b.chunks_exact(4 * I::LANES));
    for (a, b) in a.remainder().chunks(I::LANES).zip(b.remainder().chunks(I::LANES)) {
        sums[0] = isa.load(a).mul_add(isa.load(b), sums[0]);
    }
    for (a, b) in a.zip(b) {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = isa.load(&a[index * I::LANES..]).mul_add(isa.load(&b[index * I::LANES..]), *sum);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum()
}

impl<I: Isa> Kernel for Dots<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let Self { isa, epilogue, ref left, ref right, ref mut pieces } = *self;
        let ([m, k], n) = (left.shape, right.shape[1]);
        let (factors, per_result) = ([0, 1].map(|side| operands.input(side)), k.div_ceil(PIECE));
        let work = (pieces.len(), pieces.len() * (20 + 2 * k.min(PIECE) / I::LANES));
        team.deal(work, [pieces], |ours, [sums], _| {
            isa.run(
                #[inline(always)]
                || {
                    for (piece, sum) in ours.zip(sums) {
                        let (result, start) = (piece / per_result, piece % per_result * PIECE);
                        let (matrix, depth) = (result / (m * n), start..k.min(start + PIECE));
                        let row = &left.floats(factors[0], matrix).values
                            [result / n % m * left.strides[0]..];
                        let column = &right.floats(factors[1], matrix).values
                            [result % n * right.strides[1]..];
                        *sum = dot(isa, &row[depth.clone()], &column[depth]);
                    }
                },
            );
        });
        let (Finish { bias, clamp, .. }, residual) = Finish::of(epilogue, &operands);
        let results: &mut [f32] = operands.output();
        for (at, (result, pieces)) in results.iter_mut().zip(pieces.chunks(per_result)).enumerate()
        {
            let sum: f32 = pieces.iter().chain(bias.get(at % n)).chain(residual.get(at)).sum();
            *result = clamp.map_or(sum, |[low, high]| sum.clamp(low, high));
        }
        Ok(())
    }
}
