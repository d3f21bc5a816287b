//! Jacobi's method for a symmetric matrix of f64.
//!
//! Each *round* rotates pairs of neighbouring rows and columns, and swaps them. Rounds take the
//! even and the odd pairs by turns, so that every two meet once in a *sweep*, and all the
//! rotations of a round can be done at once, on memory that lies together.

use anyhow::Result;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::program::reference::eigen::{MAX_SWEEPS, in_order, is_diagonal, rotation};

pub struct Eigen<I> {
    pub isa: I,
    pub side: usize,
}

#[inline(always)]
fn turn(p: &mut f64, q: &mut f64, [cos, sin]: [f64; 2]) {
    (*p, *q) = (sin * *p + cos * *q, cos * *p - sin * *q);
}

#[inline(always)]
fn turn_columns(row: &mut [f64], rotations: &[[f64; 2]]) {
    row.as_chunks_mut()
        .0
        .iter_mut()
        .zip(rotations)
        .for_each(|([p, q], &rotation)| turn(p, q, rotation));
}

impl<I: Isa> Eigen<I> {
    /// The pairs start at `first`.
    fn round(&self, team: &mut Team, matrix: &mut [f64], vectors: &mut [f64], first: usize) {
        let (n, pairs) = (self.side, (self.side - first) / 2);
        let corner = |p: usize| {
            rotation(matrix[p * n + p], matrix[p * n + p + 1], matrix[(p + 1) * (n + 1)])
        };
        let rotations = Vec::from_iter((0..pairs).map(|pair| corner(first + 2 * pair)));
        let paired = first * n..(first + 2 * pairs) * n;
        for row in (0..first).chain(first + 2 * pairs..n) {
            turn_columns(&mut matrix[row * n + first..(row + 1) * n], &rotations);
        }
        team.deal(
            (pairs, n * n),
            [&mut matrix[paired.clone()], &mut vectors[paired]],
            |ours, [matrix, vectors], _| {
                self.isa.run(
                    #[inline(always)]
                    || {
                        for (pair, (rows, vectors)) in
                            ours.zip(matrix.chunks_mut(2 * n).zip(vectors.chunks_mut(2 * n)))
                        {
                            for both in [&mut *rows, vectors] {
                                let (p, q) = both.split_at_mut(n);
                                p.iter_mut().zip(q).for_each(|(p, q)| turn(p, q, rotations[pair]));
                            }
                            rows.chunks_mut(n).for_each(
                                #[inline(always)]
                                |row| turn_columns(&mut row[first..], &rotations),
                            );
                        }
                    },
                );
            },
        );
    }
}

impl<I: Isa> Kernel for Eigen<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (n, mut matrix) = (self.side, operands.input::<f64>(0).to_vec());
        let mut vectors = Vec::from_iter((0..n * n).map(|at| f64::from(at % (n + 1) == 0)));
        for sweep in 0..MAX_SWEEPS {
            if is_diagonal(&matrix, n) {
                break;
            }
            (sweep * n..(sweep + 1) * n)
                .for_each(|round| self.round(team, &mut matrix, &mut vectors, round % 2));
        }
        operands.output().copy_from_slice(&in_order(&matrix, &vectors, n));
        Ok(())
    }
}
