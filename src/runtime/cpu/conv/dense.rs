//! The gradients of a convolution without pooling, as products on the multiplication kernel.

use std::ops::Range;

use anyhow::Result;

use super::Geometry;
use super::weight_grad::{Batch, Sums};
use crate::runtime::cpu::copy::Matrix;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::kernel::Kernel;
use crate::runtime::cpu::memory::{Canvas, Operands, Scratch};
use crate::runtime::cpu::product::{Finish, Left, Panels, Target, offsets};
use crate::runtime::cpu::team::{Team, blocks};

const ACCUMULATE: Finish = Finish { accumulate: true, bias: &[], clamp: None };
/// Each product reads and writes all the sums, so small images are taken several at a time.
const ENOUGH_PLACES: usize = 256;

/// `[places, filters] × [filters, run]`, added to each run of each patch in the padded image.
pub struct InputGrad<I> {
    geometry: Geometry,
    panels: Panels<I>,
    places: Vec<u32>,
    filters: Vec<u32>,
    corners: Vec<u32>,
    /// Each run of each group.
    runs: Vec<Run>,
}

struct Run {
    first_filter: usize,
    first_weight: usize,
    image_offset: usize,
}

impl<I: Isa> InputGrad<I> {
    pub fn new(isa: I, g: Geometry) -> Self {
        let (patch, mut runs) = (g.patch(), Vec::new());
        for group in 0..g.conv.groups {
            let first_filter = group * g.group_filters();
            runs.extend((0..patch.len()).step_by(g.run_floats()).map(|start| Run {
                first_filter,
                first_weight: first_filter * patch.len() + start,
                image_offset: group * g.depth() + patch[start] as usize,
            }));
        }
        Self {
            panels: Panels::new(isa, g.group_filters(), g.run_floats()),
            places: offsets(g.places[0] * g.places[1], g.filters),
            filters: offsets(g.group_filters(), 1),
            corners: g.corners(),
            runs,
            geometry: g,
        }
    }
}

impl<I: Isa> Kernel for InputGrad<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (g, run_packed) = (&self.geometry, self.panels.total_floats());
        let (weights, upstream): (&[f32], &[f32]) = (operands.input(0), operands.input(1));
        team.deal((g.batch, g.cycles::<I>()), [operands.output()], |samples, [images], scratch| {
            let [packed, padded] = scratch.areas([self.runs.len() * run_packed, g.padded_floats()]);
            let (shape, strides) = ([g.group_filters(), g.run_floats()], [g.patch_floats(), 1]);
            for (run, packed) in self.runs.iter().zip(packed.chunks_mut(run_packed)) {
                self.panels.pack_all(
                    Matrix { values: &weights[run.first_weight..], shape, strides },
                    packed,
                );
            }
            for (sample, image) in samples.zip(images.chunks_mut(g.image_floats())) {
                padded.fill(0.0);
                for (run, packed) in self.runs.iter().zip(packed.chunks(run_packed)) {
                    let values = &upstream[sample * g.output_floats() + run.first_filter..];
                    let left = Left { values, rows: &self.places, depth: &self.filters };
                    let canvas = Canvas::new(&mut padded[run.image_offset..]);
                    self.panels.multiply_all(
                        left,
                        packed,
                        Target::new(canvas, &self.corners),
                        ACCUMULATE,
                    );
                }
                g.unpad(padded, image);
            }
        });
        Ok(())
    }
}

/// `[patch, places] × [places, filters]`.
pub struct WeightSums<I> {
    isa: I,
    geometry: Geometry,
    patch: Vec<u32>,
    /// Of as many samples as are taken together.
    corners: Vec<u32>,
    target_rows: Vec<u32>,
}

impl<I: Isa> WeightSums<I> {
    pub fn new(isa: I, g: Geometry) -> Self {
        let (corners, samples) =
            (g.corners(), (ENOUGH_PLACES / (g.places[0] * g.places[1])).clamp(1, g.batch));
        let images = offsets(samples, g.padded_floats());
        Self {
            isa,
            patch: g.patch(),
            corners: images
                .iter()
                .flat_map(|image| corners.iter().map(move |it| image + it))
                .collect(),
            target_rows: offsets(g.patch_floats(), g.filters),
            geometry: g,
        }
    }
}

impl<I: Isa> Sums for WeightSums<I> {
    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn cycles(&self) -> usize {
        self.geometry.cycles::<I>()
    }

    fn floats(&self) -> usize {
        self.patch.len() * self.geometry.filters
    }

    fn layout(&self) -> (usize, Vec<u32>) {
        (1, self.target_rows.clone())
    }

    fn add(&self, batch: Batch, samples: Range<usize>, sums: &mut [f32], scratch: &mut Scratch) {
        let g = &self.geometry;
        let places = g.places[0] * g.places[1];
        for together in blocks(samples, self.corners.len() / places) {
            let (shape, strides) = ([together.len() * places, g.group_filters()], [g.filters, 1]);
            let (panels, first) = (Panels::new(self.isa, shape[0], shape[1]), together.start);
            let [packed, padded] =
                scratch.areas([panels.total_floats(), together.len() * g.padded_floats()]);
            for (sample, padded) in together.zip(padded.chunks_mut(g.padded_floats())) {
                g.pad(&batch.images[sample * g.image_floats()..], 0..g.padded[0], padded);
            }
            for group in 0..g.conv.groups {
                let first_filter = group * g.group_filters();
                let values = &batch.upstream[first * g.output_floats() + first_filter..];
                panels.pack_all(Matrix { values, shape, strides }, packed);
                let left = Left {
                    values: &padded[group * g.depth()..],
                    rows: &self.patch,
                    depth: &self.corners[..shape[0]],
                };
                let canvas = Canvas::new(&mut sums[first_filter..]);
                panels.multiply_all(
                    left,
                    packed,
                    Target::new(canvas, &self.target_rows),
                    ACCUMULATE,
                );
            }
        }
    }
}
