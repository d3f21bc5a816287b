//! A matrix times constant weights.

use std::ops::Range;

use anyhow::Result;

use super::constants::Workshop;
use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::{Canvas, Operands, Scratch};
use super::product::halves::Halves;
use super::product::weights::Weights;
use super::product::{BLOCK_ROWS, ENOUGH_ROWS, Finish, Left, Panels, Target, offsets};
use super::team::{Team, blocks};
use crate::runtime::plan::Step;
use crate::runtime::program::Epilogue;
use crate::runtime::tensor::Tensor;

pub struct Linear<I> {
    weights: Packed<I>,
    rows: Rows,
}

enum Packed<I> {
    Halves(Halves<I>),
    Other(Weights<I>),
}

/// Deals out the rows of a product whose right matrix is packed already.
pub struct Rows {
    epilogue: Epilogue,
    /// The rows and columns of the result.
    shape: [usize; 2],
    row_stride: usize,
    left_rows: Vec<u32>,
    left_depth: Vec<u32>,
    target_rows: Vec<u32>,
}

impl Rows {
    pub fn new(step: &Step, epilogue: Epilogue) -> Self {
        let left = &step.inputs[0].layout;
        let (m, k, n) = (left.shape[0], left.shape[1], step.outputs[0].layout.shape[1]);
        let [left_rows, target_rows] =
            [left.strides[0], n].map(|stride| offsets(m.min(BLOCK_ROWS), stride));
        Self {
            epilogue,
            shape: [m, n],
            row_stride: left.strides[0],
            left_rows,
            left_depth: offsets(k, left.strides[1]),
            target_rows,
        }
    }

    /// `multiply` computes some columns for a block of rows.
    pub fn run<I: Isa>(
        &self,
        team: &mut Team,
        mut operands: Operands,
        panels: &Panels<I>,
        multiply: impl Fn(Left, Range<usize>, &mut Target, Finish, &mut Scratch) + Sync,
    ) {
        let ([m, n], values): (_, &[f32]) = (self.shape, operands.input(0));
        let (finish, residual) = Finish::of(self.epilogue, &operands);
        let output = Canvas::new(operands.output());
        let parts = team.parts(
            m.max(panels.columns().count()),
            m.max(8) * self.left_depth.len() * n / I::LANES,
        );
        team.run(parts, |part, scratch| {
            // SAFETY: the parts' regions are disjoint.
            let mut output = unsafe { output.share() };
            let [rows, columns] = panels.region(m, ENOUGH_ROWS, part, parts);
            for rows in blocks(rows, BLOCK_ROWS) {
                let left = Left {
                    values: &values[rows.start * self.row_stride..],
                    rows: &self.left_rows[..rows.len()],
                    depth: &self.left_depth,
                };
                let mut whole = Target {
                    canvas: output.skip(0),
                    rows: &self.target_rows[..rows.len()],
                    residual,
                };
                multiply(left, columns.clone(), &mut whole.skip(rows.start * n), finish, scratch);
            }
        });
    }
}

impl<I: Isa> Linear<I> {
    pub fn new(
        isa: I,
        step: &Step,
        epilogue: Epilogue,
        weights: &Tensor,
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let layout = weights.layout().permuted(&[1, 0]);
        let weights = match Halves::new(isa, weights, workshop)? {
            Some(halves) => Packed::Halves(halves),
            None => Packed::Other(Weights::new(isa, (weights, &layout), 1, workshop)?),
        };
        Ok(Self { weights, rows: Rows::new(step, epilogue) })
    }
}

impl<I: Isa> Kernel for Linear<I> {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        match &self.weights {
            Packed::Halves(it) => self.rows.run(
                team,
                operands,
                &it.panels,
                |left, columns, target, finish, scratch| {
                    let [working] = scratch.areas([it.working_floats()]);
                    it.multiply(left, columns, (target, finish), working);
                },
            ),
            Packed::Other(it) => self.rows.run(
                team,
                operands,
                &it.panels,
                |left, columns, target, finish, scratch| {
                    let [working] = scratch.areas([it.working_floats()]);
                    it.multiply(left, (0, columns), (target, finish), working);
                },
            ),
        }
        Ok(())
    }
}
