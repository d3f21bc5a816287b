//! The forward pass with weights that may change: patches times weights, a *band* of the result's rows at a time.
//!
//! With pooling, a band's products go to scratch and only their maxima reach memory.

use anyhow::Result;

use super::Geometry;
use crate::runtime::cpu::copy::Matrix;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Canvas, Operands};
use crate::runtime::cpu::pool::{Candidate, Pooled};
use crate::runtime::cpu::product::{Finish, Left, Panels, Target, offsets};
use crate::runtime::cpu::team::Team;
use crate::runtime::program::Epilogue;

/// Enough places to repay bringing each panel into the L1 cache, and few enough to stay near it.
const BAND_PLACES: usize = 192;

pub struct Forward<I> {
    isa: I,
    geometry: Geometry,
    panels: Panels<I>,
    epilogue: Epilogue,
    band_rows: usize,
    /// The places of a band, with those of each pooling tile together.
    corners: Vec<u32>,
    candidates: Vec<Candidate>,
    target_rows: Vec<u32>,
    patch: Vec<u32>,
}

impl<I: Isa> Forward<I> {
    pub fn new(isa: I, geometry: Geometry, epilogue: Epilogue) -> Self {
        let ([tall, wide], [height, width]) = (geometry.tile(), geometry.output());
        let band_rows = (BAND_PLACES / (tall * wide * width)).clamp(1, height);
        let places = (0..band_rows * width * tall * wide).map(|index| {
            let (tile, member) = (index / (tall * wide), index % (tall * wide));
            let (y, x) = (tile / width * tall + member / wide, tile % width * wide + member % wide);
            y * geometry.places[1] + x
        });
        let target_rows = offsets(places.len(), geometry.filters);
        let candidates = places.clone().zip(&target_rows);
        Self {
            isa,
            panels: Panels::new(isa, geometry.patch_floats(), geometry.group_filters()),
            epilogue,
            band_rows,
            corners: places.map(|place| geometry.corner(place)).collect(),
            candidates: candidates
                .map(|(place, &offset)| Candidate { offset, pixel: place as u32 })
                .collect(),
            target_rows,
            patch: geometry.patch(),
            geometry,
        }
    }

    /// The rows of the padded image under `rows` rows of the result.
    fn rows_under(&self, rows: usize) -> usize {
        let window = self.geometry.conv.window;
        (rows * self.geometry.tile()[0] - 1) * window.stride[0] + window.span(0)
    }

    fn multiply(
        &self,
        padded: &[f32],
        places: usize,
        packed: &[f32],
        (to, residual): (&mut [f32], &[f32]),
        finish: Finish,
    ) {
        let (depth, filters) = (self.geometry.depth(), self.geometry.group_filters());
        for (group, packed) in packed.chunks(packed.len() / self.geometry.conv.groups).enumerate() {
            let left = Left {
                values: &padded[group * depth..],
                rows: &self.corners[..places],
                depth: &self.patch,
            };
            let mut whole = Target { canvas: Canvas::new(to), rows: &self.target_rows, residual };
            self.panels.multiply_all(
                left,
                packed,
                whole.skip(group * filters),
                finish.from(group * filters),
            );
        }
    }
}

impl<I: Isa> Kernel for Forward<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let g = &self.geometry;
        let (images, weights): (&[f32], &[f32]) = (operands.input(0), operands.input(1));
        let (finish, residual) = Finish::of(self.epilogue, &operands);
        let ([height, width], [tall, wide]) = (g.output(), g.tile());
        let (patch, row_floats) = (g.patch_floats(), width * g.filters);
        let work = (g.batch * height, g.cycles::<I>() * tall * wide);
        team.deal(
            work,
            [operands.output(), operands.output()],
            |ours, [maps, winners], scratch| {
                let [packed, padded, products] = scratch.areas([
                    self.panels.total_floats() * g.conv.groups,
                    self.rows_under(self.band_rows) * g.padded[1] * g.channels,
                    g.conv.pool.map_or(0, |_| self.corners.len() * g.filters),
                ]);
                let groups = weights.chunks(g.group_filters() * patch);
                for (values, packed) in groups.zip(packed.chunks_mut(self.panels.total_floats())) {
                    let transposed =
                        Matrix { values, shape: [patch, g.group_filters()], strides: [1, patch] };
                    self.panels.pack_all(transposed, packed);
                }
                let mut row = ours.start;
                while row < ours.end {
                    let (sample, y) = (row / height, row % height);
                    let rows = self.band_rows.min(height - y).min(ours.end - row);
                    let band =
                        (row - ours.start) * row_floats..(row - ours.start + rows) * row_floats;
                    let (top, places) =
                        (y * tall * g.conv.window.stride[0], rows * width * tall * wide);
                    g.pad(
                        &images[sample * g.image_floats()..],
                        top..top + self.rows_under(rows),
                        padded,
                    );
                    if g.conv.pool.is_some() {
                        self.multiply(padded, places, packed, (products, &[]), Finish::default());
                        let pooled = Pooled {
                            maxima: &mut maps[band.clone()],
                            winners: &mut winners[band],
                            channels: g.filters,
                            first_pixel: (y * tall * g.places[1]) as u32,
                        };
                        pooled.fill(self.isa, products, &self.candidates[..places], finish);
                    } else {
                        let residual = residual.get(row * row_floats..).unwrap_or_default();
                        self.multiply(padded, places, packed, (&mut maps[band], residual), finish);
                    }
                    row += rows;
                }
            },
        );
        Ok(())
    }
}
