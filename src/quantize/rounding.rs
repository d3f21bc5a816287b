//! Rounds a tensor's weights to levels under scales that are settled, and packs their codes.

use std::ops::Range;

use bytes::Bytes;

use super::feedback::{Factor, LANES};
use super::levels::Levels;
use super::lines::Lines;
use super::moments::Moments;
use super::parallel::{SHARE, in_parallel};
use super::search::Fit;
use crate::model::{Code, copy_bits};

/// In the order of its lines.
pub struct Weights {
    pub lines: Lines,
    pub values: Vec<f32>,
    pub levels: Levels,
    pub fits: Vec<Fit>,
}

impl Weights {
    /// `work` for runs of whole blocks, each with its fit, in order.
    fn by_blocks<T: Send>(
        &self,
        threads: usize,
        start: impl Fn() -> T + Sync,
        work: impl Fn(&mut T, Range<usize>, Fit) + Sync,
    ) -> Vec<T> {
        let (blocks, share) = (self.fits.len(), SHARE.div_ceil(self.lines.block));
        in_parallel(
            blocks.div_ceil(share),
            threads,
            #[inline(always)]
            |at| {
                let mut result = start();
                for block in at * share..blocks.min((at + 1) * share) {
                    work(&mut result, self.lines.weights_of(block), self.fits[block]);
                }
                result
            },
        )
    }

    /// The level of each weight, counted from its zero point.
    pub fn nearest(&self, threads: usize) -> Vec<f32> {
        let shares = self.by_blocks(
            threads,
            Vec::new,
            #[inline(always)]
            |rounded, own, fit| {
                let (levels, per_unit) = (self.levels.from(fit.zero), fit.per_unit());
                rounded.extend(self.values[own].iter().map(|x| levels.nearest([x * per_unit])[0]));
            },
        );
        let mut all = Vec::with_capacity(self.values.len());
        shares.into_iter().for_each(|it| all.extend(it));
        all
    }

    /// Rounds again the weights that `moments` are for.
    pub fn feed_back(&self, moments: &Moments, rounded: &mut [f32], threads: usize) {
        let mut places = vec![0; self.values.len()];
        self.lines.layout.positions().enumerate().for_each(|(place, at)| places[at] = place);
        let parts = moments.parts();
        let factors = in_parallel(
            parts.len(),
            threads,
            #[inline(always)]
            |at| {
                Factor::new(
                    parts[at].moments,
                    [parts[at].inputs.len(), moments.width],
                    moments.samples,
                )
            },
        );
        let tasks = parts
            .iter()
            .zip(&factors)
            .flat_map(|it| it.0.channels.chunks(LANES).map(move |own| (it, own)));
        for tasks in Vec::from_iter(tasks).chunks(8 * threads) {
            let changes = in_parallel(
                tasks.len(),
                threads,
                #[inline(always)]
                |at| {
                    let ((part, factor), channels) = tasks[at];
                    let own = |input: usize| {
                        channels.iter().map(move |it| it + part.inputs[input]).map(|at| places[at])
                    };
                    let mut changes = Vec::with_capacity(channels.len() * part.inputs.len());
                    let weights = |input| {
                        let mut weights = [0.0; LANES];
                        weights
                            .iter_mut()
                            .zip(own(input))
                            .for_each(|(to, at)| *to = self.values[at]);
                        weights
                    };
                    factor.round(weights, |input, mut wanted| {
                        for (x, at) in wanted.iter_mut().zip(own(input)) {
                            let fit = self.fits[self.lines.block_of(at)];
                            let [level] = self.levels.from(fit.zero).nearest([*x * fit.per_unit()]);
                            changes.push((at, level));
                            *x = level * fit.scale;
                        }
                        wanted
                    });
                    changes
                },
            );
            changes.into_iter().flatten().for_each(|(at, level)| rounded[at] = level);
        }
    }

    /// The packed codes in their stored order, and the sums of the squares of the errors and of
    /// the weights.
    pub fn encode(&self, code: Code, rounded: &[f32], threads: usize) -> (Bytes, [f64; 2]) {
        let coder = self.levels.coder(code);
        let shares = self.by_blocks(
            threads,
            || (Vec::new(), [0.0; 2]),
            |(codes, sums), own, fit| {
                codes.extend(rounded[own.clone()].iter().map(|level| coder(level + fit.zero)));
                for (&x, level) in self.values[own.clone()].iter().zip(&rounded[own]) {
                    *sums = [
                        sums[0] + f64::from(x - level * fit.scale).powi(2),
                        sums[1] + f64::from(x).powi(2),
                    ];
                }
            },
        );
        let (mut packed, bits) = (vec![0; code.size_bytes(rounded.len())], code.bits());
        let mut codes = shares.iter().flat_map(|(codes, _)| codes);
        self.lines.layout.positions().for_each(|at| {
            copy_bits(
                bits,
                codes.next().map_or(&[0], std::slice::from_ref),
                0,
                &mut packed,
                at * bits,
            )
        });
        (packed.into(), [0, 1].map(|at| shares.iter().map(|it| it.1[at]).sum()))
    }
}
