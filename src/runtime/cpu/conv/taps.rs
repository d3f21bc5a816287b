//! Convolution with constant weights that would spend much of its time on padding, as one with a
//! wide dilation or a tiny image does. Each tap is a product of its own, over the places where it
//! falls inside the image.

use std::sync::Arc;

use anyhow::Result;

use super::Geometry;
use crate::runtime::cpu::constants::Workshop;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Block, Canvas, Operands};
use crate::runtime::cpu::product::packed::Stored;
use crate::runtime::cpu::product::{BLOCK_ROWS, Finish, Left, Panels, Target, offsets};
use crate::runtime::cpu::team::{Team, blocks};
use crate::runtime::program::Epilogue;
use crate::runtime::tensor::Tensor;

pub struct ByTaps<I> {
    isa: I,
    geometry: Geometry,
    panels: Panels<I>,
    epilogue: Epilogue,
    /// Tap after tap.
    packed: Arc<Block>,
    channels: Vec<u32>,
    /// For each tap, where the pixels that it meets start, and where their results do.
    taps: Vec<[Vec<u32>; 2]>,
    all_results: Vec<u32>,
}

impl<I: Isa> ByTaps<I> {
    pub fn suits(g: &Geometry) -> bool {
        let inside = |axis: usize| {
            let taps: usize =
                (0..g.places[axis]).map(|place| g.taps_inside(axis, place).len()).sum();
            taps as f64 / (g.places[axis] * g.conv.window.kernel[axis]) as f64
        };
        g.conv.groups == 1 && g.channels >= 64 && inside(0) * inside(1) < 0.85
    }

    pub fn new(
        isa: I,
        g: Geometry,
        epilogue: Epilogue,
        weights: &Tensor,
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let (panels, window) = (Panels::new(isa, g.channels, g.filters), g.conv.window);
        let floats = window.kernel[0] * window.kernel[1] * panels.total_floats();
        let packed =
            workshop.form(weights, ("panels by tap", [0; 2]), floats, |team, packed| {
                pack_by_tap(panels, team, weights, packed)
            })?;
        let mut taps = vec![[Vec::new(), Vec::new()]; window.kernel[0] * window.kernel[1]];
        for (tap, [pixels, results]) in taps.iter_mut().enumerate() {
            for place in 0..g.all_places() {
                let (row, column) = (place / g.places[1], place % g.places[1]);
                let y = window.pixel(0, row % g.places[0], tap / window.kernel[1], g.size[0]);
                if let Some((y, x)) =
                    y.zip(window.pixel(1, column, tap % window.kernel[1], g.size[1]))
                {
                    pixels.push(
                        (row / g.places[0] * g.image_floats() + (y * g.size[1] + x) * g.channels)
                            as u32,
                    );
                    results.push((place * g.filters) as u32);
                }
            }
        }
        Ok(Self {
            isa,
            panels,
            epilogue,
            packed,
            channels: offsets(g.channels, 1),
            taps,
            all_results: offsets(g.all_places(), g.filters),
            geometry: g,
        })
    }
}

/// Packs the `[channels, filters]` of each tap in turn.
pub fn pack_by_tap<I: Isa>(
    panels: Panels<I>,
    team: &mut Team,
    weights: &Tensor,
    packed: &mut [f32],
) {
    let (bytes, shape, strides) =
        (weights.stored_bytes(), weights.shape(), &weights.layout().strides);
    for (tap, packed) in packed.chunks_mut(panels.total_floats()).enumerate() {
        let start = tap / shape[3] * strides[2] + tap % shape[3] * strides[3];
        let rows: Vec<usize> = (0..shape[1]).map(|channel| start + channel * strides[1]).collect();
        panels.pack_stored(
            team,
            Stored { values: bytes.as_chunks().0, rows: &rows, column_stride: strides[0] },
            packed,
        );
    }
}

impl<I: Isa> Kernel for ByTaps<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, values): (_, &[f32]) = (&self.geometry, operands.input(0));
        let (finish, residual) = Finish::of(self.epilogue, &operands);
        let (output, accumulate) =
            (Canvas::new(operands.output()), Finish { accumulate: true, ..Finish::default() });
        // A product of no depth stores zeros, or finishes what is there.
        let nothing = Panels::new(self.isa, 0, g.filters);
        let parts = team.parts(g.all_places(), g.cycles::<I>());
        team.run(parts, |part, scratch| {
            // SAFETY: the parts' regions are disjoint.
            let mut output = unsafe { output.share() };
            let ([places, columns], [unread]) = (
                self.panels.region(g.all_places(), BLOCK_ROWS, part, parts),
                scratch.areas([nothing.total_floats()]),
            );
            for places in blocks(places, BLOCK_ROWS) {
                let rows = &self.all_results[places];
                let sweep = |canvas: Canvas, residual, finish| {
                    let left = Left { values, rows, depth: &[] };
                    nothing.multiply_packed(
                        left,
                        [unread, &[]],
                        columns.clone(),
                        &mut Target { canvas, rows, residual },
                        finish,
                    );
                };
                sweep(output.skip(0), &[], Finish::default());
                for (tap, [pixels, results]) in self.taps.iter().enumerate() {
                    let ours = results.partition_point(|&it| it < rows[0])
                        ..results.partition_point(|&it| it <= rows[rows.len() - 1]);
                    let packed = [tap, tap + 1]
                        .map(|it| &self.packed.floats()[it * self.panels.total_floats()..]);
                    let left = Left { values, rows: &pixels[ours.clone()], depth: &self.channels };
                    self.panels.multiply_packed(
                        left,
                        packed,
                        columns.clone(),
                        &mut Target::new(output.skip(0), &results[ours]),
                        accumulate,
                    );
                }
                sweep(output.skip(0), residual, Finish { accumulate: true, ..finish });
            }
        });
        Ok(())
    }
}
