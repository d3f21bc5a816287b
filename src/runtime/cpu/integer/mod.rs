//! Products of bytes and integer weights: convolutions, and matrix products as those of 1 × 1 images.
//!
//! A block of places is *staged* as unsigned bytes with its padding, multiplied in tiles, and sent
//! through a sink that does all that follows the product.

mod depthwise;
mod multiplier;
mod panels;
mod row;
mod sink;
mod staging;
mod tile;

use std::ops::Range;

use anyhow::{Context, Result};
use multiplier::Multiplier;
use panels::Panels;
use row::Row;
use sink::Sink;
use staging::{Left, Source};

use super::constants::Workshop;
use super::conv::Geometry;
use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::{Operands, Scratch};
use super::product::packed::region;
use super::product::{BLOCK_ROWS, ENOUGH_ROWS};
use super::team::{Team, blocks};
use crate::runtime::plan::{CHANNELS_LAST, Step};
use crate::runtime::program::{Activations, Affine, Conv, Integer, Window};
use crate::runtime::tensor::{DType, Tensor};

/// A quad that starts at a run's last byte reads this many more, which meet weights of zero.
const SLACK_BYTES: usize = 3;

pub fn kernel<I: Isa>(
    isa: I,
    step: &Step,
    product: Integer,
    weights: &Tensor,
    workshop: &mut Workshop,
) -> Result<Box<dyn Kernel>> {
    let (x, layout) = (&step.inputs[0].layout.shape, weights.layout());
    let (geometry, layout) = match product.conv {
        Some(conv) => (Geometry::new(conv, x, layout.shape[0]), layout.permuted(&CHANNELS_LAST)),
        None => {
            let conv = Conv { window: Window::tiling([1, 1]), groups: 1, pool: None };
            (Geometry::new(conv, &[x[0], x[1], 1, 1], layout.shape[1]), layout.permuted(&[1, 0]))
        }
    };
    let types = Types {
        input: step.inputs[0].dtype,
        residual: step.inputs[step.inputs.len() - 1].dtype,
        output: step.outputs[0].dtype,
    };
    if geometry.conv.groups > 1 && geometry.depth() == 1 {
        return Ok(Box::new(depthwise::Depthwise::new(isa, geometry, product, types, weights)));
    }
    let matrix = weights.coded().and_then(|it| it.matrix(&layout)).context("no integer weights")?;
    let multiplier = Multiplier { isa, has_dot: workshop.has_dot };
    let panels = Panels::new(multiplier, &geometry, (weights, &matrix), workshop)?;
    let patch = geometry.patch();
    let depth = panels.quads.iter().map(|quad| patch[quad.start]).collect();
    let is_one_row = matches!(product.input, Activations::Rows { .. })
        && geometry.all_places() == 1
        && Row::suits(&panels);
    Ok(Box::new(Product { multiplier, geometry, product, types, panels, depth, is_one_row }))
}

#[derive(Clone, Copy)]
struct Types {
    input: DType,
    residual: DType,
    output: DType,
}

struct Product<I> {
    multiplier: Multiplier<I>,
    geometry: Geometry,
    product: Integer,
    types: Types,
    panels: Panels,
    /// The offset of each quad from the corner of its patch.
    depth: Vec<u32>,
    is_one_row: bool,
}

impl<I: Isa> Product<I> {
    fn multiply_row(
        &self,
        source: &Source,
        columns: Range<usize>,
        sink: &Sink,
        scratch: &mut Scratch,
    ) {
        let (g, panels, affine) = (&self.geometry, &self.panels, source.affine(0));
        let [quads, starts, scales] =
            scratch.areas([panels.quads.len(), panels.pieces.len(), panels.pieces.len()]);
        source.stage(
            self.multiplier.isa,
            g,
            0..1,
            affine,
            (bytemuck::cast_slice_mut(quads), scales),
        );
        let [quads, starts] = [quads, starts].map(bytemuck::cast_slice_mut);
        let row = Row::new(panels, quads, starts, scales);
        for column in columns.step_by(panels.width) {
            let sink = sink.at(0, column, panels.width.min(g.filters - column), affine);
            row.multiply(self.multiplier, panels, column, &sink);
        }
    }

    /// `columns` are counted within a group, and `places` share `affine`.
    fn multiply(
        &self,
        (source, affine): (&Source, Affine),
        [places, columns]: [Range<usize>; 2],
        sink: &Sink,
        scratch: &mut Scratch,
    ) {
        let (g, panels, isa) = (&self.geometry, &self.panels, self.multiplier.isa);
        let (rows, row_bytes) = (g.rows_under(&places), g.padded[1] * g.channels);
        let is_in_place = self.types.input == DType::U8 && g.padded == g.size && !panels.overruns;
        let blocks = match self.product.input {
            Activations::Rows { block } => g.channels.div_ceil(block),
            _ => 0,
        };
        let staged_bytes = if is_in_place { 0 } else { rows.len() * row_bytes + SLACK_BYTES };
        let [staged, corners, scales, totals, sums, panel] = scratch.areas([
            staged_bytes.div_ceil(4),
            places.len(),
            places.len() * blocks,
            if panels.has_offsets { places.len() * panels.pieces.len() } else { 0 },
            places.len() * panels.width,
            panels.working_words(),
        ]);
        let [corners, totals, panel] = [corners, totals, panel].map(bytemuck::cast_slice_mut);
        g.find_corners(places.clone(), corners);
        let bytes = if is_in_place {
            &source.values[rows.start * row_bytes..]
        } else {
            let staged = bytemuck::cast_slice_mut(staged);
            source.stage(isa, g, rows, affine, (staged, scales));
            &*staged
        };
        let zero = source.unsigned_zero(affine);
        for group in 0..g.conv.groups {
            let mut left = Left {
                bytes: &bytes[group * g.depth()..],
                rows: corners,
                depth: &self.depth,
                scales,
                totals: &[],
            };
            if panels.has_offsets {
                panels.sum_rows(left, zero, totals);
                left.totals = totals;
            }
            for column in columns.clone().step_by(panels.width) {
                let count = panels.width.min(g.group_filters() - column);
                let sink = sink.at(places.start, group * g.group_filters() + column, count, affine);
                for layer in 0..panels.layers.len() {
                    let ready = panels.ready(self.multiplier, [group, column, layer], zero, panel);
                    self.multiplier.sweep(left, &ready, sums, &sink);
                }
            }
        }
    }
}

impl<I: Isa> Kernel for Product<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, isa) = (&self.geometry, self.multiplier.isa);
        let source = Source::new(isa, team, &self.product, (&operands, self.types.input), g.batch);
        let sink = Sink::new(&self.product, self.types, &mut operands, g.filters);
        let (all, shape) = (g.all_places(), [g.group_filters(), self.panels.width]);
        let cycles = all.max(8) * g.filters * g.patch_floats() / (4 * I::LANES);
        let parts = team.parts(all.max(shape[0].div_ceil(shape[1])), cycles);
        // Places share a block only if they share a zero point.
        let together = if self.product.input == Activations::Images { all / g.batch } else { all };
        team.run(parts, |part, scratch| {
            let [mut places, columns] = region(all, shape, ENOUGH_ROWS, part, parts);
            if self.is_one_row {
                return self.multiply_row(&source, columns, &sink, scratch);
            }
            while !places.is_empty() {
                let end = places.end.min((places.start + 1).next_multiple_of(together));
                let affine = source.affine(places.start / together);
                for block in blocks(places.start..end, BLOCK_ROWS) {
                    self.multiply((&source, affine), [block, columns.clone()], &sink, scratch);
                }
                places.start = end;
            }
        });
        Ok(())
    }
}
