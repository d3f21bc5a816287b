//! Filters that each see one channel of bytes. Their few products are exact in f32.

use anyhow::Result;
use fearless_simd::prelude::*;

use super::Types;
use super::sink::Sink;
use super::staging::Source;
use crate::runtime::cpu::conv::Geometry;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::Operands;
use crate::runtime::cpu::product::largest;
use crate::runtime::cpu::team::{Team, blocks, share};
use crate::runtime::program::Integer;
use crate::runtime::tensor::Tensor;

/// Places whose sums are in registers together, and those that are staged together.
const TILE: usize = 4;
const BLOCK: usize = 256;
const VECTORS: usize = 2;

pub struct Depthwise<I> {
    isa: I,
    geometry: Geometry,
    product: Integer,
    types: Types,
    /// By strip of channels, then by tap.
    weights: Vec<f32>,
    patch: Vec<u32>,
}

impl<I: Isa> Depthwise<I> {
    const WIDTH: usize = VECTORS * I::LANES;

    pub fn new(
        isa: I,
        geometry: Geometry,
        product: Integer,
        types: Types,
        weights: &Tensor,
    ) -> Self {
        let (taps, filters) = (geometry.patch_floats(), weights.to_vec::<f32>());
        let mut weights = vec![0.0; geometry.channels.next_multiple_of(Self::WIDTH) * taps];
        for (at, weight) in filters.into_iter().enumerate() {
            let (channel, tap) = (at / taps, at % taps);
            weights[(channel / Self::WIDTH * taps + tap) * Self::WIDTH + channel % Self::WIDTH] =
                weight;
        }
        Self { isa, patch: geometry.patch(), geometry, product, types, weights }
    }

    /// The sums for one strip of channels, which `bytes` starts at, at each of `corners`.
    #[inline(always)]
    fn sum(&self, bytes: &[u8], zero: f32, corners: &[u32], weights: &[f32], sums: &mut [f32]) {
        let isa = self.isa;
        assert!(largest(corners) + largest(&self.patch) + Self::WIDTH <= bytes.len());
        for (corners, sums) in
            corners.chunks_exact(TILE).zip(sums.chunks_exact_mut(TILE * Self::WIDTH))
        {
            let mut tile = [[isa.splat(0.0); VECTORS]; TILE];
            for (&offset, weights) in self.patch.iter().zip(weights.chunks_exact(Self::WIDTH)) {
                for (&corner, tile) in corners.iter().zip(&mut tile) {
                    for (vector, sum) in tile.iter_mut().enumerate() {
                        let at = (corner + offset) as usize + vector * I::LANES;
                        // SAFETY: the furthest of these was checked above.
                        let levels =
                            isa.load_bytes(unsafe { bytes.get_unchecked(at..at + I::LANES) });
                        let weights = isa.load(&weights[vector * I::LANES..]);
                        *sum = (isa.to_floats(levels) - zero).mul_add(weights, *sum);
                    }
                }
            }
            for (sum, to) in tile.as_flattened().iter().zip(sums.chunks_exact_mut(I::LANES)) {
                sum.store_slice(to);
            }
        }
    }
}

impl<I: Isa> Kernel for Depthwise<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, isa) = (&self.geometry, self.isa);
        let source = Source::new(isa, team, &self.product, (&operands, self.types.input), g.batch);
        let sink = Sink::new(&self.product, self.types, &mut operands, g.filters);
        let (parts, affine) = (team.parts(g.all_places(), 2 * g.cycles::<I>()), source.affine(0));
        let zero = source.unsigned_zero(affine).into();
        team.run(parts, |part, scratch| {
            for places in blocks(share(g.all_places(), part, parts), BLOCK) {
                let (rows, count) = (g.rows_under(&places), places.len().next_multiple_of(TILE));
                let staged_bytes = rows.len() * g.padded[1] * g.channels + Self::WIDTH;
                let [staged, corners, sums] =
                    scratch.areas([staged_bytes.div_ceil(4), count, count * Self::WIDTH]);
                let (staged, corners) =
                    (bytemuck::cast_slice_mut(staged), bytemuck::cast_slice_mut(corners));
                source.stage(isa, g, rows, affine, (staged, &mut []));
                g.find_corners(places.clone(), &mut corners[..places.len()]);
                corners[places.len()..].fill(0);
                let strips = self.weights.chunks(self.patch.len() * Self::WIDTH);
                for (channel, weights) in (0..).step_by(Self::WIDTH).zip(strips) {
                    isa.run(
                        #[inline(always)]
                        || self.sum(&staged[channel..], zero, corners, weights, sums),
                    );
                    let sink = sink.at(
                        places.start,
                        channel,
                        Self::WIDTH.min(g.channels - channel),
                        affine,
                    );
                    sink.store::<I, VECTORS>(isa, 0, &sums[..places.len() * Self::WIDTH]);
                }
            }
        });
        Ok(())
    }
}
