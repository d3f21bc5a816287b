//! Max pooling and its gradient, on channels-last images.

use anyhow::Result;
use bytemuck::Pod;
use fearless_simd::prelude::*;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Operands;
use super::product::Finish;
use super::team::Team;
use crate::runtime::plan::Step;
use crate::runtime::program::Window;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::DType;

/// So many at a time stay in the L1 cache for all their channels.
const WINDOWS: usize = 8;

/// A pixel that may hold a window's maximum.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// Where its channels start.
    pub offset: u32,
    /// What to record if it wins.
    pub pixel: u32,
}

/// Room for the results of some windows. Winners are integers that travel as the bits of floats.
pub struct Pooled<'a> {
    pub maxima: &'a mut [f32],
    /// Empty if they are not wanted.
    pub winners: &'a mut [f32],
    pub channels: usize,
    /// Added to every winner.
    pub first_pixel: u32,
}

impl Pooled<'_> {
    /// Each window has an equal share of `candidates`.
    pub fn fill<I: Isa>(self, isa: I, values: &[f32], candidates: &[Candidate], finish: Finish) {
        let per_window = candidates.len() * self.channels / self.maxima.len();
        let furthest = candidates.iter().fold(0, |most, candidate| candidate.offset.max(most));
        assert!(furthest as usize + self.channels <= values.len());
        isa.run(
            #[inline(always)]
            || match per_window {
                _ if self.winners.is_empty() => {
                    self.fill_maxima(isa, values, candidates, per_window, finish)
                }
                // The usual windows, unrolled.
                4 => self.fill_windows(isa, values, candidates, 4, finish),
                9 => self.fill_windows(isa, values, candidates, 9, finish),
                _ => self.fill_windows(isa, values, candidates, per_window, finish),
            },
        );
    }

    /// Without winners, no comparison has to wait for the one before.
    #[inline(always)]
    fn fill_maxima<I: Isa>(
        self,
        isa: I,
        values: &[f32],
        candidates: &[Candidate],
        per_window: usize,
        finish: Finish,
    ) {
        for (window, maxima) in
            candidates.chunks_exact(per_window).zip(self.maxima.chunks_mut(self.channels))
        {
            for (maxima, channel) in maxima.chunks_mut(I::LANES).zip((0..).step_by(I::LANES)) {
                let mut best = isa.splat(f32::NEG_INFINITY);
                let mut is_nan = best.is_nan();
                for candidate in window {
                    let at = candidate.offset as usize + channel;
                    // SAFETY: all channels of every candidate were checked to lie within `values`.
                    let value = isa.load(unsafe { values.get_unchecked(at..at + maxima.len()) });
                    (best, is_nan) = (isa.at_least(best, value), is_nan | value.is_nan());
                }
                let bias = isa.load(finish.bias.get(channel..).unwrap_or_default());
                let best = is_nan.select(isa.splat(f32::NAN), best + bias);
                isa.store(finish.clamped(isa, best), maxima);
            }
        }
    }

    #[inline(always)]
    fn fill_windows<I: Isa>(
        self,
        isa: I,
        values: &[f32],
        candidates: &[Candidate],
        per_window: usize,
        finish: Finish,
    ) {
        for channel in (0..self.channels).step_by(I::LANES) {
            let lanes = I::LANES.min(self.channels - channel);
            let bias = isa.load(finish.bias.get(channel..).unwrap_or_default());
            for (index, window) in candidates.chunks_exact(per_window).enumerate() {
                let (mut best, mut winner) = (isa.splat(0.0), isa.splat(0.0));
                for (rank, candidate) in window.iter().enumerate() {
                    let at = candidate.offset as usize + channel;
                    // SAFETY: all channels of every candidate were checked to lie within `values`.
                    let value = isa.load(unsafe { values.get_unchecked(at..at + lanes) });
                    let pixel = isa.splat(f32::from_bits(candidate.pixel));
                    let wins = value.simd_gt(best) | value.is_nan();
                    (best, winner) = match rank {
                        0 => (value, pixel),
                        _ => (wins.select(value, best), wins.select(pixel, winner)),
                    };
                }
                let (at, best) = (index * self.channels + channel, best + bias);
                isa.store(finish.clamped(isa, best), &mut self.maxima[at..][..lanes]);
                let winner = I::Vector::from_bits(winner.to_bits() + self.first_pixel);
                isa.store(winner, &mut self.winners[at..][..lanes]);
            }
        }
    }
}

pub struct MaxPool<I> {
    isa: I,
    channels: usize,
    batch: usize,
    rows: usize,
    taps: usize,
    dtype: DType,
    /// Those of every window of an image. A tap on the padding repeats the tap before it.
    candidates: Vec<Candidate>,
}

impl<I: Isa> MaxPool<I> {
    pub fn new(isa: I, step: &Step, window: Window) -> Result<Self> {
        let shape = &step.inputs[0].layout.shape;
        let (channels, size) = (shape[1], [shape[2], shape[3]]);
        let [rows, columns] = window.output(size);
        let taps = window.kernel[0].saturating_mul(window.kernel[1]);
        let count = taps.saturating_mul(rows * columns);
        ensure_room(count.saturating_mul(size_of::<Candidate>()))?;
        let mut candidates = Vec::with_capacity(count);
        for place in 0..rows * columns {
            let seen = |axis: usize, place| {
                (0..window.kernel[axis])
                    .filter_map(move |tap| window.pixel(axis, place, tap, size[axis]))
            };
            let pixels = seen(0, place / columns)
                .flat_map(|y| seen(1, place % columns).map(move |x| y * size[1] + x));
            candidates.extend(
                pixels.map(|at| Candidate { offset: (at * channels) as u32, pixel: at as u32 }),
            );
            candidates.resize((place + 1) * taps, candidates[candidates.len() - 1]);
        }
        let dtype = step.inputs[0].dtype;
        Ok(Self { isa, channels, batch: shape[0], rows, taps, dtype, candidates })
    }

    /// Bytes have no winners.
    fn pool_bytes<T: Pod + Ord + Send + Sync>(&self, team: &mut Team, mut operands: Operands) {
        let (images, windows): (&[T], _) = (operands.input(0), self.candidates.len() / self.taps);
        let (channels, size) = (self.channels, images.len() / self.batch);
        team.deal(
            (self.batch * windows, images.len() / 8),
            [operands.output()],
            |ours, [maxima], _| {
                self.isa.run(
                    #[inline(always)]
                    || {
                        for (place, maxima) in ours.zip(maxima.chunks_exact_mut(channels)) {
                            let image = &images[place / windows * size..];
                            let window =
                                &self.candidates[place % windows * self.taps..][..self.taps];
                            let pixel = |it: &Candidate| &image[it.offset as usize..][..channels];
                            let (runs, rest) = maxima.as_chunks_mut::<32>();
                            for (run, at) in runs.iter_mut().zip((0..).step_by(32)) {
                                let of =
                                    |it| *pixel(it)[at..].first_chunk::<32>().expect("a whole run");
                                let mut best = of(&window[0]);
                                for values in window[1..].iter().map(of) {
                                    (0..32)
                                        .for_each(|lane| best[lane] = best[lane].max(values[lane]));
                                }
                                *run = best;
                            }
                            for (best, at) in rest.iter_mut().zip(channels / 32 * 32..) {
                                *best = window
                                    .iter()
                                    .map(|it| pixel(it)[at])
                                    .fold(pixel(&window[0])[at], T::max);
                            }
                        }
                    },
                );
            },
        );
    }
}

impl<I: Isa> Kernel for MaxPool<I> {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        if self.dtype != DType::F32 {
            let pool = if self.dtype == DType::U8 {
                Self::pool_bytes::<u8>
            } else {
                Self::pool_bytes::<i8>
            };
            pool(self, team, operands);
            return Ok(());
        }
        let (images, channels): (&[f32], _) = (operands.input(0), self.channels);
        let (image_floats, per_row) =
            (images.len() / self.batch, self.candidates.len() / self.rows);
        let work = (self.batch * self.rows, images.len() / 2);
        team.deal(work, [operands.output(), operands.output()], |rows, [maxima, winners], _| {
            let row_floats = maxima.len() / rows.len();
            let mut winners = winners.chunks_mut(row_floats);
            for (row, maxima) in rows.zip(maxima.chunks_mut(row_floats)) {
                let winners = winners.next().unwrap_or_default();
                let image = &images[row / self.rows * image_floats..];
                let candidates = &self.candidates[row % self.rows * per_row..][..per_row];
                let (mut winners, floats) =
                    (winners.chunks_mut(WINDOWS * channels), WINDOWS * channels);
                for (maxima, candidates) in
                    maxima.chunks_mut(floats).zip(candidates.chunks(WINDOWS * self.taps))
                {
                    let winners = winners.next().unwrap_or_default();
                    let pooled = Pooled { maxima, winners, channels, first_pixel: 0 };
                    pooled.fill(self.isa, image, candidates, Finish::default());
                }
            }
        });
        Ok(())
    }
}

pub struct MaxPoolGrad {
    batch: usize,
    channels: usize,
}

impl MaxPoolGrad {
    pub fn new(step: &Step) -> Self {
        let shape = &step.outputs[0].layout.shape;
        Self { batch: shape[0], channels: shape[1] }
    }
}

impl Kernel for MaxPoolGrad {
    fn run(&mut self, team: &mut Team, mut operands: Operands) -> Result<()> {
        let (upstream, winners): (&[f32], &[u32]) = (operands.input(0), operands.input(1));
        let (channels, pooled) = (self.channels, upstream.len() / self.batch);
        team.deal((self.batch, upstream.len() * 3), [operands.output()], |samples, [images], _| {
            let image_floats = images.len() / samples.len();
            for (sample, image) in samples.zip(images.chunks_mut(image_floats)) {
                image.fill(0.0_f32);
                for start in (sample * pooled..(sample + 1) * pooled).step_by(channels) {
                    let found = upstream[start..][..channels].iter().zip(&winners[start..]);
                    for (channel, (gradient, &pixel)) in found.enumerate() {
                        image[pixel as usize * channels + channel] += gradient;
                    }
                }
            }
        });
        Ok(())
    }
}
