//! Picking, placing and blending along an axis. A *run* is the elements after that axis.

use std::sync::Arc;

use anyhow::Result;
use fearless_simd::prelude::*;

use super::copy::block_starts;
use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::plan::Operand;
use crate::runtime::program::reference::place_of;
use crate::runtime::program::{Function, Taps};
use crate::runtime::tensor::{Coded, DType, Layout, Tensor};

/// For any element type.
pub struct Gather {
    size: usize,
    run_bytes: usize,
}

impl Gather {
    pub fn new(table: &Operand, axis: usize) -> Self {
        Self {
            size: table.layout.shape[axis],
            run_bytes: table.layout.strides[axis] * table.dtype.size_bytes(),
        }
    }

    /// With `run_bytes` a constant, the copy of a short run is one move.
    #[inline(always)]
    fn pick(
        &self,
        table: &[u8],
        indices: &[i64],
        first: usize,
        picked: &mut [u8],
        run_bytes: usize,
    ) {
        let (mut layer, mut skipped, mut picked) =
            (first / indices.len(), first % indices.len(), picked.chunks_exact_mut(run_bytes));
        while picked.len() > 0 {
            let table = &table[layer * self.size * run_bytes..];
            for (&index, run) in indices[skipped..].iter().zip(&mut picked) {
                run.copy_from_slice(&table[wrap(index, self.size) * run_bytes..][..run_bytes]);
            }
            (layer, skipped) = (layer + 1, 0);
        }
    }
}

impl Kernel for Gather {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (table, indices, picked): (&[u8], &[i64], &mut [u8]) =
            (operands.input(0), operands.input(1), operands.output());
        check(indices, self.size)?;
        let runs = picked.len() / self.run_bytes;
        team.deal((runs, 2 * runs + picked.len() / 16), [picked], |ours, [picked], _| {
            match self.run_bytes {
                1 => self.pick(table, indices, ours.start, picked, 1),
                4 => self.pick(table, indices, ours.start, picked, 4),
                8 => self.pick(table, indices, ours.start, picked, 8),
                other => self.pick(table, indices, ours.start, picked, other),
            }
        });
        Ok(())
    }
}

/// Rows of a quantized table, which are decoded as they are picked.
pub struct GatherCodes {
    table: Arc<Coded>,
    /// Of the table as it is viewed.
    layout: Layout,
}

impl GatherCodes {
    pub fn new(table: &Tensor, axis: usize) -> Option<Self> {
        let layout = table.layout().clone();
        let suits = axis == 0 && layout.is_row_major() && table.dtype() == DType::F32;
        Some(Self { table: table.coded().filter(|_| suits)?.clone(), layout })
    }
}

impl Kernel for GatherCodes {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (indices, picked): (&[i64], &mut [f32]) = (operands.input(1), operands.output());
        let (rows, width) = (self.layout.shape[0], picked.len() / indices.len());
        check(indices, rows)?;
        team.deal((indices.len(), 2 * picked.len()), [picked], |ours, [picked], _| {
            for (&index, row) in indices[ours].iter().zip(picked.chunks_mut(width)) {
                self.table.decode(self.layout.offset + wrap(index, rows) * width, row);
            }
        });
        Ok(())
    }
}

/// In place, it is given no old table.
pub struct Scatter {
    pub table_rows: usize,
    /// For f32 rows. Without it, rows of any type replace the old.
    pub combine: Option<Function>,
}

impl Kernel for Scatter {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (old, indices, values): (&[u8], &[i64], &[u8]) =
            (operands.input(0), operands.input(1), operands.input(2));
        let (rows, width) = (self.table_rows, values.len() / indices.len());
        check(indices, rows)?;
        // Each part owns some rows of the table, so every row is changed in the order of the indices.
        team.deal(
            (rows, (values.len() + old.len()) / 16),
            [operands.output()],
            |ours, [table], _| {
                if !old.is_empty() {
                    table.copy_from_slice(&old[ours.start * width..ours.end * width]);
                }
                for (&index, values) in indices
                    .iter()
                    .zip(values.chunks(width))
                    .filter(|&(&it, _)| ours.contains(&wrap(it, rows)))
                {
                    let row = &mut table[(wrap(index, rows) - ours.start) * width..][..width];
                    match self.combine {
                        None => row.copy_from_slice(values),
                        Some(Function::Add) => combine(row, values, |old, new| old + new),
                        Some(Function::Mul) => combine(row, values, |old, new| old * new),
                        Some(Function::Max) => {
                            combine(
                                row,
                                values,
                                |old, new| if new > old || new.is_nan() { new } else { old },
                            )
                        }
                        Some(_) => {
                            combine(
                                row,
                                values,
                                |old, new| if new < old || new.is_nan() { new } else { old },
                            )
                        }
                    }
                }
            },
        );
        Ok(())
    }
}

#[inline(always)]
fn combine(row: &mut [u8], values: &[u8], function: impl Fn(f32, f32) -> f32) {
    let (row, values): (&mut [f32], &[f32]) =
        (bytemuck::cast_slice_mut(row), bytemuck::cast_slice(values));
    row.iter_mut().zip(values).for_each(|(old, &new)| *old = function(*old, new));
}

fn check(indices: &[i64], size: usize) -> Result<()> {
    indices.iter().try_for_each(|&index| place_of(index, size).map(drop))
}

fn wrap(index: i64, size: usize) -> usize {
    (if index < 0 { index + size as i64 } else { index }) as usize
}

pub struct Resample<I> {
    isa: I,
    size: usize,
    run: usize,
    /// For each result, where each of its runs starts, and its weight.
    taps: Vec<Vec<(usize, f32)>>,
}

impl<I: Isa> Resample<I> {
    pub fn new(isa: I, input: &Operand, axis: usize, taps: &Taps) -> Self {
        let run = input.layout.strides[axis];
        let taps = taps
            .iter()
            .map(|taps| taps.iter().map(|&(place, weight)| (place * run, weight as f32)).collect());
        Self { isa, size: input.layout.shape[axis], run, taps: taps.collect() }
    }

    #[inline(always)]
    fn blend<const VECTORS: usize>(
        &self,
        values: &[f32],
        taps: &[(usize, f32)],
        results: &mut [f32],
    ) {
        let (isa, width) = (self.isa, VECTORS * I::LANES);
        for at in block_starts(self.run, width) {
            let mut sums = [isa.splat(0.0); VECTORS];
            for &(start, weight) in taps {
                for (sum, values) in
                    sums.iter_mut().zip(values[start + at..][..width].chunks_exact(I::LANES))
                {
                    *sum = isa.load(values).mul_add(weight, *sum);
                }
            }
            for (sum, results) in
                sums.into_iter().zip(results[at..][..width].chunks_exact_mut(I::LANES))
            {
                isa.store(sum, results);
            }
        }
    }
}

impl<I: Isa> Kernel for Resample<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (values, results): (&[f32], &mut [f32]) = (operands.input(0), operands.output());
        let work =
            (results.len() / self.run, results.len() * (1 + self.taps[0].len()) / self.run.min(8));
        team.deal(work, [results], |ours, [results], _| {
            self.isa.run(
                #[inline(always)]
                || {
                    let (mut layer, mut place) =
                        (ours.start / self.taps.len(), ours.start % self.taps.len());
                    for results in results.chunks_exact_mut(self.run) {
                        let (values, taps) =
                            (&values[layer * self.size * self.run..], &self.taps[place]);
                        match self.run / I::LANES {
                            4.. => self.blend::<4>(values, taps, results),
                            1.. => self.blend::<1>(values, taps, results),
                            0 => {
                                for (at, result) in results.iter_mut().enumerate() {
                                    *result = taps
                                        .iter()
                                        .map(|&(start, weight)| values[start + at] * weight)
                                        .sum();
                                }
                            }
                        }
                        (layer, place) = if place + 1 == self.taps.len() {
                            (layer + 1, 0)
                        } else {
                            (layer, place + 1)
                        };
                    }
                },
            );
        });
        Ok(())
    }
}
