//! 3 × 3 convolution by Winograd's F(4×4, 3×3), which takes a quarter of the multiplications (Lavin
//! and Gray, "Fast Algorithms for Convolutional Neural Networks").
//!
//! A *tile* is 4 × 4 results, from 6 × 6 pixels. Tiles and filters are each transformed into 36
//! *planes*, the planes are multiplied as matrices over the channels, and the products are
//! transformed back.

mod planes;
mod transforms;
mod weight_grad;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use planes::{Square, plane_stride};
use transforms::{FromPixels, FromTaps, PLANES, ToResults, Transform};
pub use weight_grad::WeightGrad;

use super::Geometry;
use super::taps::pack_by_tap;
use crate::runtime::cpu::constants::Workshop;
use crate::runtime::cpu::copy::{Matrix, block_starts};
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Block, Canvas, Operands};
use crate::runtime::cpu::product::{Corner, Factor, Finish, Left, Panels, Target, offsets};
use crate::runtime::cpu::team::{Team, blocks, share};
use crate::runtime::program::{Conv, Epilogue, Window};
use crate::runtime::tensor::Tensor;

/// The planes of a block of tiles should fit the L2 cache, but each block reads all the weights.
const BLOCK_FLOATS: usize = 112 << 10;
const BLOCK_TILES: Range<usize> = 30..60;
/// Fewer tiles do not repay weights that are four times as large.
const MIN_TILES: usize = 12;
/// Fewer do not repay the transforms. Integer convolutions, which must not round, come in pieces
/// of fewer than this too.
const MIN_CHANNELS: usize = 32;

pub struct Winograd<I> {
    isa: I,
    geometry: Geometry,
    panels: Panels<I>,
    epilogue: Epilogue,
    filters: Filters,
    channels: Vec<u32>,
    input_rows: Vec<u32>,
    product_rows: Vec<u32>,
}

enum Filters {
    /// Plane after plane.
    Constant(Arc<Block>),
    /// The second input, which is transformed in each run.
    Changing,
    /// The first input, of the convolution whose gradient this is: turned round, with its channels
    /// as the filters.
    Reversed,
}

/// The rows and columns of tiles in an image.
fn tiles(g: &Geometry) -> [usize; 2] {
    g.places.map(|size| size.div_ceil(4))
}

fn tile_count(g: &Geometry) -> usize {
    g.batch * tiles(g)[0] * tiles(g)[1]
}

/// The sample of a tile, and the row and column of its first result.
fn locate(g: &Geometry, tile: usize) -> [usize; 3] {
    let [down, across] = tiles(g);
    [tile / (down * across), tile / across % down * 4, tile % across * 4]
}

/// How many terms of a sum one lane holds.
const fn fold<I: Isa>() -> usize {
    1 + I::IS_PAIRED as usize
}

/// What lies under a tile in `maps` of some size, padding and channels. `zeros` stand in for the
/// padding, and for a tile past the last.
fn window_of<'a, const SIDE: usize>(
    g: &Geometry,
    tile: usize,
    (size, pad, channels): ([usize; 2], [usize; 2], usize),
    [maps, zeros]: [&'a [f32]; 2],
) -> Square<'a, SIDE> {
    let [sample, top, left] = locate(g, tile);
    let at = |axis: usize, padded: usize| {
        padded.checked_sub(pad[axis]).filter(|&it| it < size[axis] && sample < g.batch)
    };
    Square::new(channels, |down, across| {
        at(0, top + down)
            .zip(at(1, left + across))
            .map_or(zeros, |(y, x)| &maps[((sample * size[0] + y) * size[1] + x) * channels..])
    })
}

fn pixels_of<'a>(g: &Geometry, tile: usize, sources: [&'a [f32]; 2]) -> Square<'a, 6> {
    window_of(g, tile, (g.size, g.conv.window.pad_before, g.channels), sources)
}

/// For all three passes, each of which must also repay transforming the weights.
pub fn suits_training<I: Isa>(g: &Geometry) -> bool {
    let Window { pad_before, pad_after, .. } = g.conv.window;
    Winograd::<I>::suits(g)
        && g.conv.pool.is_none()
        && g.channels.is_multiple_of(I::LANES)
        && tile_count(g) >= 2 * MIN_TILES
        && pad_before.iter().chain(&pad_after).all(|&it| it <= 2)
}

impl<I: Isa> Winograd<I> {
    pub fn suits(g: &Geometry) -> bool {
        let (window, count) = (g.conv.window, tile_count(g));
        [window.kernel, window.stride, window.dilation] == [[3; 2], [1; 2], [1; 2]]
            && g.conv.groups == 1
            && g.channels.min(g.filters) >= MIN_CHANNELS
            && g.filters.is_multiple_of(I::LANES)
            && count >= MIN_TILES
            // Tiles that hang far over the edge waste their gain.
            && count * PLANES * 3 <= g.all_places() * 9 * 2
    }

    pub fn forward(isa: I, g: Geometry, epilogue: Epilogue) -> Self {
        let depth = g.channels / fold::<I>();
        let [input_rows, product_rows] =
            [depth, g.filters].map(|stride| offsets(BLOCK_TILES.end, stride));
        let (panels, channels) = (Panels::new(isa, depth, g.filters), offsets(depth, 1));
        Self {
            isa,
            panels,
            epilogue,
            filters: Filters::Changing,
            channels,
            input_rows,
            product_rows,
            geometry: g,
        }
    }

    /// The gradient of the images of `g`.
    pub fn backward(isa: I, g: &Geometry) -> Self {
        let [pad_before, pad_after] =
            [g.conv.window.pad_before, g.conv.window.pad_after].map(|pads| pads.map(|it| 2 - it));
        let conv = Conv { window: Window { pad_before, pad_after, ..g.conv.window }, ..g.conv };
        let reverse =
            Geometry::new(conv, &[g.batch, g.filters, g.places[0], g.places[1]], g.channels);
        Self { filters: Filters::Reversed, ..Self::forward(isa, reverse, Epilogue::default()) }
    }

    /// With constant `weights`.
    pub fn new(
        isa: I,
        g: Geometry,
        epilogue: Epilogue,
        weights: &Tensor,
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let it = Self::forward(isa, g, epilogue);
        let (panels, floats) = (it.panels, it.panels.total_floats());
        let packed = workshop.form(
            weights,
            ("winograd", [0; 2]),
            PLANES * plane_stride(floats),
            |team, planes| {
                let mut taps = vec![0.0; 9 * floats];
                pack_by_tap(panels, team, weights, &mut taps);
                it.transform_filters(team, planes, |tap, corner, panel| {
                    panel.copy_from_slice(
                        &taps[tap * floats + panels.place(corner)..][..panel.len()],
                    );
                });
            },
        )?;
        Ok(Self { filters: Filters::Constant(packed), ..it })
    }

    /// `pack` fills a panel with one tap of the filters.
    fn transform_filters(
        &self,
        team: &mut Team,
        planes: &mut [f32],
        pack: impl Fn(usize, Corner, &mut [f32]) + Sync,
    ) {
        let (floats, all) = (self.panels.panel_floats(), self.panels.total_floats());
        let (parts, planes) = (team.parts(all / floats, planes.len()), Canvas::new(planes));
        team.run(parts, |part, scratch| {
            // SAFETY: each part writes its own panels of every plane.
            let (mut planes, ours) = (unsafe { planes.share() }, share(all / floats, part, parts));
            let [taps] = scratch.areas([9 * fold::<I>() * plane_stride(floats)]);
            for (index, [row, column]) in ours.clone().zip(self.panels.corners().skip(ours.start)) {
                for (at, panel) in taps.chunks_mut(plane_stride(floats)).enumerate() {
                    pack(
                        at % 9,
                        [row + at / 9 * self.channels.len(), column],
                        &mut panel[..floats],
                    );
                }
                let filled =
                    self.panels.depth().min(self.channels.len() - row) * self.panels.width();
                let squares = [0, fold::<I>() - 1].map(|half| {
                    Square::new(filled, |down, across| {
                        &taps[(half * 9 + down * 3 + across) * plane_stride(floats)..]
                    })
                });
                let moves = (0..filled).step_by(I::LANES).map(|it| [it, index * floats + it]);
                planes::write::<I, FromTaps, 3>(
                    self.isa,
                    squares.each_ref(),
                    moves,
                    (&mut planes, plane_stride(all)),
                );
            }
        });
    }

    /// Turns the start of each plane into `filters` of the tile's results.
    fn finish_tile(
        &self,
        tile: usize,
        (planes, plane_floats): (&[f32], usize),
        filters: Range<usize>,
        target: &mut Target,
        finish: Finish,
    ) {
        let (isa, g, [sample, top, left]) =
            (self.isa, &self.geometry, locate(&self.geometry, tile));
        let ([tall, wide], row_floats) = (
            [(0, top), (1, left)].map(|(axis, first)| (g.places[axis] - first).min(4)),
            g.places[1] * g.filters,
        );
        let mut target = target.skip((sample * g.places[0] + top) * row_floats + left * g.filters);
        let (maps, residual) =
            (target.canvas.reach((tall - 1) * row_floats + wide * g.filters), target.residual);
        let planes = planes[..(PLANES - 1) * plane_floats + g.filters].as_ptr();
        assert!(filters.end <= g.filters && filters.len().is_multiple_of(I::LANES));
        isa.run(
            #[inline(always)]
            move || {
                for filter in filters.step_by(I::LANES) {
                    let bias = if finish.bias.is_empty() {
                        isa.splat(0.0)
                    } else {
                        isa.load(&finish.bias[filter..][..I::LANES])
                    };
                    ToResults::apply(
                        isa,
                        #[inline(always)]
                        |down, across| {
                            // SAFETY: the last plane was checked to have all the filters.
                            unsafe {
                                isa.read(planes.add((down * 6 + across) * plane_floats + filter))
                            }
                        },
                        #[inline(always)]
                        |down, across, value| {
                            if down < tall && across < wide {
                                let (at, mut sum) =
                                    (down * row_floats + across * g.filters + filter, value + bias);
                                if !residual.is_empty() {
                                    sum += isa.load(&residual[at..][..I::LANES]);
                                }
                                // SAFETY: the canvas reaches past the tile's last result.
                                unsafe { isa.write(finish.clamped(isa, sum), maps.add(at)) };
                            }
                        },
                    );
                }
            },
        );
    }

    fn convolve(&self, team: &mut Team, mut operands: Operands, [images, filters]: [&[f32]; 2]) {
        let (g, depth, filter_floats) =
            (&self.geometry, self.channels.len(), plane_stride(self.panels.total_floats()));
        let (finish, residual) = Finish::of(self.epilogue, &operands);
        let (output, count) = (Canvas::new(operands.output()), tile_count(g));
        let most =
            (BLOCK_FLOATS / PLANES / (depth + g.filters)).clamp(BLOCK_TILES.start, BLOCK_TILES.end);
        let parts = team.parts(count, g.cycles::<I>() / 4);
        team.run(parts, |part, scratch| {
            // SAFETY: the parts' regions are disjoint.
            let mut target = Target { canvas: unsafe { output.share() }, rows: &[], residual };
            let [ours, columns] = self.panels.region(count, 2 * MIN_TILES, part, parts);
            for block in blocks(ours, most) {
                let [input_floats, product_floats] =
                    [depth, g.filters].map(|it| plane_stride(block.len() * it));
                let [inputs, products, zeros] =
                    scratch.areas([PLANES * input_floats, PLANES * product_floats, g.channels]);
                zeros.fill(0.0);
                for (row, tile) in block.clone().enumerate() {
                    let pixels = pixels_of(g, tile, [images, zeros]);
                    let moves = block_starts(depth, I::LANES).map(|it| [it, row * depth + it]);
                    let others = if I::IS_PAIRED { &pixels.skip(depth) } else { &pixels };
                    planes::write::<I, FromPixels, 6>(
                        self.isa,
                        [&pixels, others],
                        moves,
                        (&mut Canvas::new(inputs), input_floats),
                    );
                }
                for (plane, (values, products)) in
                    inputs.chunks(input_floats).zip(products.chunks_mut(product_floats)).enumerate()
                {
                    let left = Left {
                        values,
                        rows: &self.input_rows[..block.len()],
                        depth: &self.channels,
                    };
                    let packed =
                        [plane, (plane + 1) % PLANES].map(|it| &filters[it * filter_floats..]);
                    let mut target =
                        Target::new(Canvas::new(products), &self.product_rows[..block.len()]);
                    self.panels.multiply_packed(
                        left,
                        packed,
                        columns.clone(),
                        &mut target,
                        Finish::default(),
                    );
                }
                for (row, tile) in block.enumerate() {
                    self.finish_tile(
                        tile,
                        (&products[row * g.filters..], product_floats),
                        columns.clone(),
                        &mut target,
                        finish,
                    );
                }
            }
        });
    }
}

impl<I: Isa> Kernel for Winograd<I> {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        let (g, inputs): (_, [&[f32]; 2]) = (&self.geometry, [0, 1].map(|it| operands.input(it)));
        let (shape, is_reversed) =
            ([g.channels, g.filters], matches!(self.filters, Filters::Reversed));
        if let Filters::Constant(packed) = &self.filters {
            self.convolve(team, operands, [inputs[0], packed.floats()]);
            return Ok(());
        }
        team.with_common(|team, common| {
            let [planes] = common.areas([PLANES * plane_stride(self.panels.total_floats())]);
            self.transform_filters(team, planes, |tap, corner, panel| {
                let matrix = match is_reversed {
                    true => Matrix {
                        values: &inputs[0][(8 - tap) * g.filters..],
                        shape,
                        strides: [9 * g.filters, 1],
                    },
                    false => Matrix {
                        values: &inputs[1][tap * g.channels..],
                        shape,
                        strides: [1, 9 * g.channels],
                    },
                };
                self.panels.pack(Factor::Floats(matrix), corner, panel);
            });
            self.convolve(team, operands, [inputs[usize::from(is_reversed)], planes]);
        });
        Ok(())
    }
}
