//! Holds a device against the reference, on small programs.

mod cases;

use anyhow::{Result, ensure};
pub use cases::cases;

use crate::runtime::Session;
use crate::runtime::program::reference::{Store, interpret};
use crate::runtime::program::{Program, Type};
use crate::runtime::tensor::Tensor;

pub struct Case {
    pub name: String,
    /// For [`Self::difference`].
    pub tolerance: f64,
    program: Program,
    inputs: Vec<Tensor>,
}

impl Case {
    /// The largest in any output, over that output's largest value. Where one side has NaN or an
    /// infinity and the other has not, it is infinite.
    pub fn difference(&self, session: &mut Session) -> Result<f64> {
        let expected = interpret(&self.program, &self.inputs, &mut Store::new())?;
        let (executable, mut worst) = (session.compile(self.program.clone())?, 0.0_f64);
        // A GPU launches a plan's first run kernel by kernel, and later ones as a graph.
        for _ in 0..2 {
            for (found, expected) in session.run(&executable, &self.inputs)?.iter().zip(&expected) {
                ensure!(Type::of(found) == Type::of(expected), "an output has another type");
                worst = worst.max(difference(&found.to_vec(), &expected.to_vec()));
            }
        }
        session.discard(executable);
        Ok(worst)
    }
}

fn difference(found: &[f64], expected: &[f64]) -> f64 {
    let largest = expected
        .iter()
        .filter(|it| it.is_finite())
        .fold(f64::MIN_POSITIVE, |most, it| it.abs().max(most));
    let gaps = found.iter().zip(expected).map(|(x, y)| match (x - y).abs() {
        _ if x == y || (x.is_nan() && y.is_nan()) => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap / largest,
    });
    gaps.fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_or_a_new_nan_is_as_far_off_as_can_be() {
        assert_eq!(
            difference(&[f64::NAN, 1.0, f64::INFINITY], &[f64::NAN, 2.0, f64::INFINITY]),
            0.5
        );
        for [found, expected] in [[f64::NAN, 1.0], [1.0, f64::NAN], [1.0, f64::INFINITY]] {
            assert_eq!(difference(&[found], &[expected]), f64::INFINITY);
        }
    }
}
