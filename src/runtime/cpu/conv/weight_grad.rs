//! The gradient of the weights: each part sums over its samples, and the parts are added in order.

use std::ops::Range;

use anyhow::Result;

use super::Geometry;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Operands, Scratch};
use crate::runtime::cpu::team::{Team, share};

#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub images: &'a [f32],
    pub upstream: &'a [f32],
    pub winners: &'a [u32],
}

/// One way to sum, into a layout of its own choice.
pub trait Sums: Sync {
    fn geometry(&self) -> &Geometry;
    fn cycles(&self) -> usize;
    fn floats(&self) -> usize;
    /// The distance between filters, and where each weight of the first filter lies.
    fn layout(&self) -> (usize, Vec<u32>);
    fn add(&self, batch: Batch, samples: Range<usize>, sums: &mut [f32], scratch: &mut Scratch);
}

pub struct WeightGrad<S> {
    sums: S,
    filter_stride: usize,
    weights: Vec<u32>,
    partial_sums: Scratch,
}

impl<S: Sums> WeightGrad<S> {
    pub fn new(sums: S) -> Self {
        let (filter_stride, weights) = sums.layout();
        Self { sums, filter_stride, weights, partial_sums: Scratch::default() }
    }
}

impl<S: Sums> Kernel for WeightGrad<S> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let Self { sums, filter_stride, weights, partial_sums } = self;
        let (g, floats) = (sums.geometry(), sums.floats().next_multiple_of(16));
        let batch = Batch {
            images: operands.input(0),
            upstream: operands.input(1),
            winners: operands.input(2),
        };
        let parts = team.parts(g.batch, sums.cycles());
        let [partials] = partial_sums.areas([parts * floats]);
        team.deal((parts, usize::MAX), [partials], |ours, [partial], scratch| {
            partial.fill(0.0);
            sums.add(batch, share(g.batch, ours.start, parts), partial, scratch);
        });
        team.deal((g.filters, parts * floats), [operands.output()], |filters, [gradient], _| {
            gradient.fill(0.0_f32);
            for (filter, totals) in filters.zip(gradient.chunks_mut(weights.len())) {
                for partial in partials.chunks(floats) {
                    let partial = &partial[filter * *filter_stride..];
                    totals
                        .iter_mut()
                        .zip(&*weights)
                        .for_each(|(total, &at)| *total += partial[at as usize]);
                }
            }
        });
        Ok(())
    }
}
