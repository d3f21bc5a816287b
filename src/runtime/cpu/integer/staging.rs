//! The left factor of an integer product, which becomes unsigned bytes some rows at a time.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::runtime::cpu::conv::Geometry;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::math::{self, ROUNDER};
use crate::runtime::cpu::memory::Operands;
use crate::runtime::cpu::team::Team;
use crate::runtime::program::{Activations, Affine, Integer};
use crate::runtime::tensor::DType;

/// The runs of an image whose ranges threads find apart.
const RUNS: usize = 16;

/// Quad `q` of row `i` is the four bytes from `rows[i] + depth[q]`.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub bytes: &'a [u8],
    pub rows: &'a [u32],
    pub depth: &'a [u32],
    /// For each row and block. Empty if all have one, which the sink then applies.
    pub scales: &'a [f32],
    /// For each row and piece, if the weights have offsets.
    pub totals: &'a [u32],
}

pub struct Source<'a> {
    pub values: &'a [u8],
    input: Activations,
    /// What makes a signed byte unsigned.
    flip: u8,
    /// One for each image, or for all.
    affines: Vec<Affine>,
}

impl<'a> Source<'a> {
    pub fn new<I: Isa>(
        isa: I,
        team: &mut Team,
        product: &Integer,
        (operands, dtype): (&Operands<'a>, DType),
        batch: usize,
    ) -> Self {
        let affines = match product.input {
            Activations::Bytes => {
                let [scale, zero] = [0, 1].map(|at| operands.input(product.scale_input() + at)[0]);
                vec![Affine { scale, zero }]
            }
            Activations::Rows { .. } => vec![Affine { scale: 1.0, zero: 128.0 }],
            Activations::Images => spans(isa, team, operands.input(0), batch),
        };
        let flip = if dtype == DType::I8 { 128 } else { 0 };
        Self { values: operands.input(0), input: product.input, flip, affines }
    }

    pub fn affine(&self, image: usize) -> Affine {
        self.affines[image]
    }

    pub fn unsigned_zero(&self, affine: Affine) -> u8 {
        affine.zero as i32 as u8 ^ self.flip
    }

    /// Writes padded `rows`, counted through the batch, and their scales if they have their own.
    pub fn stage<I: Isa>(
        &self,
        isa: I,
        g: &Geometry,
        rows: Range<usize>,
        affine: Affine,
        (staged, scales): (&mut [u8], &mut [f32]),
    ) {
        let ([top, left], count) = (g.conv.window.pad_before, g.size[1] * g.channels);
        let (zero, mut scales) = (self.unsigned_zero(affine), scales.iter_mut());
        let floats = |start: usize| &bytemuck::cast_slice(self.values)[start..][..count];
        isa.run(
            #[inline(always)]
            || {
                for (row, staged) in rows.zip(staged.chunks_exact_mut(g.padded[1] * g.channels)) {
                    let y = (row % g.padded[0]).checked_sub(top).filter(|&y| y < g.size[0]);
                    let Some(y) = y else {
                        staged.fill(zero);
                        continue;
                    };
                    let start = (row / g.padded[0] * g.size[0] + y) * count;
                    let (before, rest) = staged.split_at_mut(left * g.channels);
                    let (bytes, after) = rest.split_at_mut(count);
                    [before, after]
                        .into_iter()
                        .filter(|it| !it.is_empty())
                        .for_each(|it| it.fill(zero));
                    match self.input {
                        Activations::Bytes => {
                            let from = &self.values[start..][..count];
                            bytes
                                .iter_mut()
                                .zip(from)
                                .for_each(|(to, from)| *to = from ^ self.flip);
                        }
                        Activations::Images => round(isa, floats(start), affine, bytes),
                        Activations::Rows { block } => {
                            let runs = floats(start).chunks(block).zip(bytes.chunks_mut(block));
                            for ((floats, bytes), scale) in runs.zip(&mut scales) {
                                let affine = Affine::symmetric(largest(isa, floats));
                                round(isa, floats, affine, bytes);
                                *scale = affine.scale;
                            }
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn round<I: Isa>(isa: I, floats: &[f32], Affine { scale, zero }: Affine, bytes: &mut [u8]) {
    let per_unit = scale.recip();
    for (floats, bytes) in floats.chunks(I::LANES).zip(bytes.chunks_mut(I::LANES)) {
        let steps = math::clamp(isa, isa.load(floats) * per_unit, -zero, 255.0 - zero);
        isa.store_bytes((steps + ROUNDER).to_bits() + zero as u32, bytes);
    }
}

/// The largest magnitude. As integers, the bits of NaN exceed those of any number.
#[inline(always)]
fn largest<I: Isa>(isa: I, floats: &[f32]) -> f32 {
    let mut most = isa.splat_bits(0);
    for floats in floats.chunks(I::LANES) {
        most = most.max(isa.load(floats).abs().to_bits());
    }
    f32::from_bits(most.reduce_max())
}

fn spans<I: Isa>(isa: I, team: &mut Team, images: &[f32], batch: usize) -> Vec<Affine> {
    let size = images.len() / batch;
    let (runs, mut ranges) =
        if batch > 1 { (1, vec![[0.0; 2]; batch]) } else { (RUNS, vec![[0.0; 2]; RUNS]) };
    team.deal((ranges.len(), images.len() / 8), [&mut ranges], |ours, [ranges], _| {
        isa.run(
            #[inline(always)]
            || {
                for (at, range) in ours.zip(ranges) {
                    // By their bits, negative floats are in the order of their sizes, above the rest.
                    let [mut below, mut above] = [isa.splat_bits(0); 2];
                    for floats in images[at * size / runs..(at + 1) * size / runs].chunks(I::LANES)
                    {
                        let bits = isa.load(floats).to_bits();
                        (below, above) = (below.max(bits), above.max(bits ^ (1 << 31)));
                    }
                    *range = [below.reduce_max(), above.reduce_max()]
                        .map(|it| f32::from_bits(it.saturating_sub(1 << 31)));
                }
            },
        );
    });
    let spans = ranges.chunks(runs).map(|ranges| {
        let [below, above] =
            [0, 1].map(|side| ranges.iter().map(|it| it[side].to_bits()).fold(0, u32::max));
        Affine::spanning(-f32::from_bits(below), f32::from_bits(above))
    });
    spans.collect()
}
