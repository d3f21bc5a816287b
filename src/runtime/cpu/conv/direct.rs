//! Convolution with constant weights: patches times packed panels, a block of places at a time.

use std::ops::Range;

use anyhow::Result;

use super::Geometry;
use crate::runtime::cpu::constants::Workshop;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Canvas, Operands};
use crate::runtime::cpu::product::weights::Weights;
use crate::runtime::cpu::product::{BLOCK_ROWS, ENOUGH_ROWS, Finish, Left, Target, offsets};
use crate::runtime::cpu::team::{Team, blocks};
use crate::runtime::plan::CHANNELS_LAST;
use crate::runtime::program::Epilogue;
use crate::runtime::tensor::Tensor;

pub struct Direct<I> {
    geometry: Geometry,
    weights: Weights<I>,
    epilogue: Epilogue,
    patch: Vec<u32>,
    target_rows: Vec<u32>,
}

impl<I: Isa> Direct<I> {
    pub fn new(
        isa: I,
        g: Geometry,
        epilogue: Epilogue,
        weights: &Tensor,
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let layout = weights.layout().permuted(&CHANNELS_LAST);
        Ok(Self {
            weights: Weights::new(isa, (weights, &layout), g.conv.groups, workshop)?,
            epilogue,
            patch: g.patch(),
            target_rows: offsets(BLOCK_ROWS.min(g.all_places()), g.filters),
            geometry: g,
        })
    }

    fn pad(&self, images: &[f32], rows: Range<usize>, padded: &mut [f32]) {
        let (g, mut row) = (&self.geometry, rows.start);
        while row < rows.end {
            let (sample, y) = (row / g.padded[0], row % g.padded[0]);
            let count = (g.padded[0] - y).min(rows.end - row);
            g.pad(
                &images[sample * g.image_floats()..],
                y..y + count,
                &mut padded[(row - rows.start) * g.padded[1] * g.channels..],
            );
            row += count;
        }
    }
}

impl<I: Isa> Kernel for Direct<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, images): (_, &[f32]) = (&self.geometry, operands.input(0));
        let (finish, residual) = Finish::of(self.epilogue, &operands);
        let (output, row_floats) = (Canvas::new(operands.output()), g.padded[1] * g.channels);
        let panels = &self.weights.panels;
        let parts = team.parts(g.all_places().max(panels.columns().count()), g.cycles::<I>());
        team.run(parts, |part, scratch| {
            // SAFETY: the parts' regions are disjoint.
            let mut output = unsafe { output.share() };
            let [places, columns] = panels.region(g.all_places(), ENOUGH_ROWS, part, parts);
            for places in blocks(places, BLOCK_ROWS) {
                let (rows, is_padded) = (g.rows_under(&places), g.padded != g.size);
                let [padded, corners, working] = scratch.areas([
                    if is_padded { rows.len() * row_floats } else { 0 },
                    places.len(),
                    self.weights.working_floats(),
                ]);
                let corners = bytemuck::cast_slice_mut(corners);
                g.find_corners(places.clone(), corners);
                if is_padded {
                    self.pad(images, rows.clone(), padded);
                }
                let values = if is_padded { &*padded } else { &images[rows.start * row_floats..] };
                for group in 0..g.conv.groups {
                    let filter = group * g.group_filters();
                    let left = Left {
                        values: &values[group * g.depth()..],
                        rows: corners,
                        depth: &self.patch,
                    };
                    let mut whole = Target {
                        canvas: output.skip(0),
                        rows: &self.target_rows[..places.len()],
                        residual,
                    };
                    let target =
                        (&mut whole.skip(places.start * g.filters + filter), finish.from(filter));
                    self.weights.multiply(left, (group, columns.clone()), target, working);
                }
            }
        });
        Ok(())
    }
}
