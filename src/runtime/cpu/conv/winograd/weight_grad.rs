//! The gradient of the weights. Tiles of the images and of the results' gradient become planes, each
//! plane sums their products over the tiles, and the sums are transformed back into taps.

use std::ops::Range;

use anyhow::Result;

use super::planes::{self, plane_stride};
use super::transforms::{FromPixels, FromResults, PLANES, ToTaps, Transform};
use super::{fold, pixels_of, tile_count, window_of};
use crate::runtime::cpu::conv::Geometry;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Canvas, Operands};
use crate::runtime::cpu::product::{Finish, Left, Panels, Target, offsets};
use crate::runtime::cpu::team::{Team, share};

/// Each *chunk* of tiles reads and writes all the sums, so wide layers take more at once.
const LEAST_CHUNK: usize = 64;
/// With no more sums in a plane, each thread keeps its own, and no tile passes between the cores.
const MAX_COPIED_SUMS: usize = 128 * 128;
const TILES_AHEAD: usize = 2;

pub struct WeightGrad<I> {
    isa: I,
    geometry: Geometry,
    /// Of the images' planes: a row for each tile of a chunk, or each pair of them.
    panels: Panels<I>,
    /// Between the planes of the images, of the gradient, and of the sums.
    strides: [usize; 3],
    /// In the planes of the gradient.
    filters: Vec<u32>,
    tiles: Vec<u32>,
    target_rows: Vec<u32>,
}

impl<I: Isa> WeightGrad<I> {
    pub fn new(isa: I, g: Geometry) -> Self {
        let all = tile_count(&g).div_ceil(fold::<I>());
        let rows = all.div_ceil(all.div_ceil(g.channels.min(g.filters).max(LEAST_CHUNK)));
        let panels = Panels::new(isa, rows, g.channels);
        let floats =
            [panels.total_floats(), rows * plane_stride(g.filters), g.filters * g.channels];
        Self {
            isa,
            panels,
            strides: floats.map(plane_stride),
            filters: offsets(g.filters, 1),
            tiles: offsets(rows, plane_stride(g.filters)),
            target_rows: offsets(g.filters, g.channels),
            geometry: g,
        }
    }

    fn add_taps(&self, sums: &[f32], gradient: &mut [f32]) {
        let (isa, channels, stride) = (self.isa, self.geometry.channels, self.strides[2]);
        isa.run(
            #[inline(always)]
            move || {
                for (filter, taps) in gradient.chunks_mut(9 * channels).enumerate() {
                    for channel in (0..channels).step_by(I::LANES) {
                        ToTaps::apply(
                            isa,
                            #[inline(always)]
                            |down, across| {
                                isa.load(
                                    &sums[(down * 6 + across) * stride
                                        + filter * channels
                                        + channel..][..I::LANES],
                                )
                            },
                            #[inline(always)]
                            |down, across, value| {
                                let tap = &mut taps[(down * 3 + across) * channels + channel..]
                                    [..I::LANES];
                                isa.store(isa.load(tap) + value, tap);
                            },
                        );
                    }
                }
            },
        );
    }

    /// Fills `rows` of the planes of the chunk that starts at the tile `first`.
    fn transform(
        &self,
        [images, upstream, zeros]: [&[f32]; 3],
        first: usize,
        rows: Range<usize>,
        [mut rights, mut lefts]: [Canvas; 2],
    ) {
        let (isa, g) = (self.isa, &self.geometry);
        let results_of =
            |tile| window_of::<4>(g, tile, (g.places, [0; 2], g.filters), [upstream, zeros]);
        for row in rows {
            let tiles = [first + row, first + row + self.tiles.len() * (fold::<I>() - 1)];
            for tile in tiles[..fold::<I>()].iter().map(|it| it + TILES_AHEAD) {
                pixels_of(g, tile, [images, zeros]).prefetch(isa);
                results_of(tile).prefetch(isa);
            }
            let pixels = tiles.map(|tile| pixels_of(g, tile, [images, zeros]));
            let moves =
                (0..g.channels).step_by(I::LANES).map(|it| [it, self.panels.place([row, it])]);
            planes::write::<I, FromPixels, 6>(
                isa,
                pixels.each_ref(),
                moves,
                (&mut rights, self.strides[0]),
            );
            let results = tiles.map(results_of);
            let moves =
                (0..g.filters).step_by(I::LANES).map(|it| [it, self.tiles[row] as usize + it]);
            planes::write::<I, FromResults, 4>(
                isa,
                results.each_ref(),
                moves,
                (&mut lefts, self.strides[1]),
            );
        }
    }

    /// `sums` are those of `planes`.
    fn multiply(
        &self,
        planes: Range<usize>,
        [rights, lefts]: [&[f32]; 2],
        sums: &mut [f32],
        accumulate: bool,
    ) {
        let [right_stride, left_stride, sum_stride] = self.strides;
        for (plane, sums) in planes.zip(sums.chunks_mut(sum_stride)) {
            let left = Left {
                values: &lefts[plane * left_stride..],
                rows: &self.filters,
                depth: &self.tiles,
            };
            let packed = [plane, (plane + 1) % PLANES].map(|it| &rights[it * right_stride..]);
            let mut target = Target::new(Canvas::new(sums), &self.target_rows);
            let finish = Finish { accumulate, ..Finish::default() };
            self.panels.multiply_packed(
                left,
                packed,
                0..self.geometry.channels,
                &mut target,
                finish,
            );
        }
    }
}

impl<I: Isa> Kernel for WeightGrad<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, rows, [right_floats, left_floats, sum_floats]) =
            (&self.geometry, self.tiles.len(), self.strides.map(|it| PLANES * it));
        let (images, upstream, gradient): (&[f32], &[f32], &mut [f32]) =
            (operands.input(0), operands.input(1), operands.output());
        let (chunk, is_narrow) = (rows * fold::<I>(), g.channels * g.filters <= MAX_COPIED_SUMS);
        let chunks = tile_count(g).div_ceil(chunk);
        let copies = if is_narrow { team.parts(chunks, usize::MAX) } else { 1 };
        team.with_common(|team, common| {
            let [rights, lefts, sums, zeros] = common.areas([
                right_floats,
                left_floats,
                copies * sum_floats,
                g.channels.max(g.filters),
            ]);
            zeros.fill(0.0);
            let sources = [images, upstream, zeros];
            if is_narrow {
                team.deal((copies, usize::MAX), [&mut *sums], |copy, [sums], scratch| {
                    let ([rights, lefts], ours) = (
                        scratch.areas([right_floats, left_floats]),
                        share(chunks, copy.start, copies),
                    );
                    for index in ours.clone() {
                        self.transform(
                            sources,
                            index * chunk,
                            0..rows,
                            [Canvas::new(rights), Canvas::new(lefts)],
                        );
                        self.multiply(0..PLANES, [rights, lefts], sums, index > ours.start);
                    }
                });
            } else {
                for index in 0..chunks {
                    let (canvases, parts) =
                        ([Canvas::new(rights), Canvas::new(lefts)], team.parts(rows, usize::MAX));
                    team.run(parts, |part, _| {
                        // SAFETY: each part writes the rows of its own tiles.
                        let canvases = canvases.each_ref().map(|it| unsafe { it.share() });
                        self.transform(sources, index * chunk, share(rows, part, parts), canvases);
                    });
                    team.deal((PLANES, usize::MAX), [&mut *sums], |ours, [sums], _| {
                        self.multiply(ours, [rights, lefts], sums, index > 0)
                    });
                }
            }
            team.deal((g.filters, sums.len()), [gradient], |ours, [gradient], _| {
                gradient.fill(0.0);
                sums.chunks(sum_floats)
                    .for_each(|it| self.add_taps(&it[ours.start * g.channels..], gradient));
            });
        });
        Ok(())
    }
}
