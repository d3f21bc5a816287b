//! Running sums and products of each row, carried in f64 as the reference carries them.

use anyhow::Result;

use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::program::Function;

/// This many rows advance together, since each step of one waits for the step before.
const ROWS: usize = 4;

pub struct Scan {
    pub function: Function,
    pub width: usize,
}

#[inline(always)]
fn scan(values: &[f32], results: &mut [f32], width: usize, start: f64, step: fn(f64, f64) -> f64) {
    for (values, results) in values.chunks(ROWS * width).zip(results.chunks_mut(ROWS * width)) {
        let mut totals = [start; ROWS];
        for column in 0..width {
            for (row, total) in totals.iter_mut().enumerate() {
                if let Some(&value) = values.get(row * width + column) {
                    *total = step(*total, value.into());
                    results[row * width + column] = *total as f32;
                }
            }
        }
    }
}

impl Kernel for Scan {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (values, width): (&[f32], _) = (operands.input(0), self.width);
        team.deal(
            (values.len() / width, 2 * values.len()),
            [operands.output()],
            |rows, [results], _| {
                let values = &values[rows.start * width..rows.end * width];
                match self.function {
                    Function::Add => {
                        scan(values, results, width, 0.0, |total, value| total + value)
                    }
                    _ => scan(values, results, width, 1.0, |total, value| total * value),
                }
            },
        );
        Ok(())
    }
}
