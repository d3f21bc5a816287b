//! Quantizes one tensor.
//!
//! Its weights are taken in *lines*, each of which holds whole blocks in the order of their scales.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;
use bytes::Bytes;
use fearless_simd::{Level, dispatch};

use super::feedback::{Factor, LANES};
use super::levels::Levels;
use super::moments::Moments;
use super::scheme::{Axes, Family, Granularity, Request};
use super::search::{Fit, Search};
use crate::model::{Code, Encoded, Encoding, Entry, Scheme, copy_bits};
use crate::runtime::tensor::{DType, Layout, Tensor};

/// The weights that a thread takes at once.
const SHARE: usize = 1 << 16;
/// A larger matrix is taken some rows at a time, since the work needs seven times its size as f32.
const MAX_TOGETHER: usize = if cfg!(test) { 1 << 12 } else { 1 << 21 };
/// What is stored for a block of zeros, since a scale of 0 is not allowed everywhere.
const SCALE_OF_ZEROS: f32 = 1.0 / 16384.0;
/// The scales that f16 holds well.
const F16_SCALES: Range<f32> = 1e-6..5e4;
/// One block in this many may have a smaller scale: most tensors have a few dead channels.
const FEW_BLOCKS: usize = 16;
/// Of the mean importance, added to each: an input that calibration never saw may yet come.
const LEAST_IMPORTANCE: f32 = 0.05;

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub entry: &'a Entry,
    pub request: Request,
    pub axes: Axes,
    /// Of the inputs of each product that calibration saw it in.
    pub moments: &'a [Moments],
    /// For each channel, or empty.
    pub least_scales: &'a [f32],
    pub threads: usize,
}

#[derive(Clone)]
pub struct Quantized {
    pub entry: Entry,
    /// The norm of the change in the weights, over that of the weights.
    pub error: f64,
}

struct Part {
    encoding: Encoding,
    encoded: Encoded,
    /// Of the squares of the errors, and of the weights.
    sums: [f64; 2],
}

/// `work` for each number below `count`, compiled for this processor's vectors.
fn in_parallel<T: Send>(count: usize, threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let serve = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let each = |at| (at, dispatch!(Level::new(), _ => work(at)));
        Vec::from_iter(taken.take_while(|&at| at < count).map(each))
    };
    let mut results = thread::scope(|scope| {
        let helpers = Vec::from_iter((1..threads.min(count)).map(|_| scope.spawn(serve)));
        let theirs = helpers.into_iter().flat_map(|it| it.join().expect("a helper panicked"));
        Vec::from_iter(serve().into_iter().chain(theirs))
    });
    results.sort_by_key(|&(at, _)| at);
    results.into_iter().map(|(_, result)| result).collect()
}

struct Lines {
    /// Walks the stored weights line by line.
    layout: Layout,
    length: usize,
    block: usize,
}

impl Lines {
    fn new(scheme: &Scheme, shape: &[usize]) -> Self {
        let (count, mut order) = (shape.iter().product::<usize>(), Vec::from_iter(0..shape.len()));
        let (length, block) = match *scheme {
            Scheme::Block { axis, size } | Scheme::Nf4 { axis, size } => {
                order[axis..].rotate_left(1);
                (shape[axis], size)
            }
            Scheme::Channel { axis } => {
                order[..=axis].rotate_right(1);
                (count / shape[axis], count / shape[axis])
            }
            _ => (count, count),
        };
        Self { layout: Layout::row_major(shape).permuted(&order), length, block }
    }

    fn gather(&self, stored: Vec<f32>) -> Vec<f32> {
        if stored.is_empty() || self.layout.is_row_major() {
            return stored;
        }
        let mut lines = Vec::with_capacity(stored.len());
        self.layout.positions().for_each(|at| lines.push(stored[at]));
        lines
    }

    fn suit_f16(&self, values: &[f32], levels: Levels) -> bool {
        let mut small = 0;
        for block in values.chunks(self.length).flat_map(|line| line.chunks(self.block)) {
            let scale = block.iter().fold(0.0, |most, it| it.abs().max(most)) / levels.top();
            if scale > F16_SCALES.end {
                return false;
            }
            small += usize::from(0.0 < scale && scale < F16_SCALES.start);
        }
        small * FEW_BLOCKS <= self.block_count()
    }

    fn block_count(&self) -> usize {
        self.layout.count() / self.length * self.length.div_ceil(self.block)
    }

    #[inline(always)]
    fn weights_of(&self, block: usize) -> Range<usize> {
        let per_line = self.length.div_ceil(self.block);
        let (line, start) = (block / per_line * self.length, block % per_line * self.block);
        line + start..line + self.length.min(start + self.block)
    }

    #[inline(always)]
    fn block_of(&self, weight: usize) -> usize {
        weight / self.length * self.length.div_ceil(self.block) + weight % self.length / self.block
    }
}

/// In the order of its lines.
struct Weights {
    lines: Lines,
    values: Vec<f32>,
    levels: Levels,
    fits: Vec<Fit>,
}

impl Job<'_> {
    /// The weights must be finite, and at least one.
    pub fn run(&self) -> Result<Quantized> {
        let mut parts = self.in_parts(false)?;
        if parts.iter().any(|it| it.encoding != parts[0].encoding) {
            parts = self.in_parts(true)?;
        }
        let joined = |pick: fn(&Encoded) -> &Bytes| {
            Vec::from_iter(parts.iter().map(|it| &pick(&it.encoded)[..])).concat().into()
        };
        let encoded = Encoded {
            codes: joined(|it| &it.codes),
            scales: joined(|it| &it.scales),
            zero_points: joined(|it| &it.zero_points),
        };
        let [errors, squares] = [0, 1].map(|at| parts.iter().map(|it| it.sums[at]).sum::<f64>());
        let mut entry =
            Entry::new(parts[0].encoding.clone(), &self.entry.shape, move || Ok(encoded.clone()))?;
        (entry.dtype, entry.role) = (self.entry.dtype, self.entry.role);
        Ok(Quantized { entry, error: if squares > 0.0 { (errors / squares).sqrt() } else { 0.0 } })
    }

    /// Runs of rows, if those are apart from one another; or else one part.
    fn in_parts(&self, needs_f32_scales: bool) -> Result<Vec<Part>> {
        let shape = &self.entry.shape;
        let are_apart = shape.len() == 2
            && self.axes == Axes { depth: 1, channel: 0 }
            && self.request.granularity != Granularity::Tensor
            && self.least_scales.is_empty()
            && self.moments.iter().all(|it| it.is_by_rows(shape));
        if !are_apart || self.entry.count() <= MAX_TOGETHER {
            return Ok(vec![self.part(needs_f32_scales)?]);
        }
        let (all, most) =
            (self.entry.decoded()?, MAX_TOGETHER.div_ceil(shape[1]).next_multiple_of(LANES));
        let parts = (0..shape[0]).step_by(most).map(|first| {
            let count = most.min(shape[0] - first);
            let entry = &Entry::of(all.view(all.layout().sliced(0, first, count)));
            let moments = &Vec::from_iter(self.moments.iter().map(|it| it.of_rows(count)));
            Job { entry, moments, ..*self }.part(needs_f32_scales)
        });
        parts.collect()
    }

    fn part(&self, needs_f32_scales: bool) -> Result<Part> {
        let (Request { family, granularity, is_asymmetric }, shape) =
            (self.request, &self.entry.shape);
        let (mut encoding, levels) = (self.request.encoding(self.axes), Levels::of(self.request));
        let scaling = encoding.scaling.as_mut().expect("every request scales");
        let lines = Lines::new(&scaling.scheme, shape);
        let values = lines.gather(floats_of(self.entry)?);
        if scaling.scale == DType::F16.into()
            && (needs_f32_scales || !lines.suit_f16(&values, levels))
        {
            scaling.scale = DType::F32.into();
        }
        let is_signed = family == Family::Int4
            || (family == Family::Int8 && matches!(granularity, Granularity::Block(_)));
        let search = Search { levels, scale: scaling.scale, is_asymmetric, is_signed };
        let fits = self.search(&search, &lines, &values);
        let weights = Weights { lines, values, levels, fits };

        let mut rounded = weights.nearest(self.threads);
        self.moments.iter().for_each(|it| weights.feed_back(it, &mut rounded, self.threads));
        let (codes, sums) = weights.encode(encoding.code, &rounded, self.threads);
        let scales =
            weights.fits.iter().map(|it| if it.scale == 0.0 { SCALE_OF_ZEROS } else { it.scale });
        let scales: Bytes = match scaling.scale {
            Code::E8M0 => scales.map(|it| (it.to_bits() >> 23) as u8).collect(),
            other => {
                Tensor::new(&[weights.fits.len()], scales.collect()).cast(other.dtype()).bytes()
            }
        };
        let zeros = weights.fits.iter().filter(|_| is_asymmetric);
        let zero_points = zeros.flat_map(|it| (it.zero as i32).to_le_bytes()).collect();
        Ok(Part { encoding, encoded: Encoded { codes, scales, zero_points }, sums })
    }

    fn search(&self, search: &Search, lines: &Lines, values: &[f32]) -> Vec<Fit> {
        let mut importance = vec![0.0; if self.moments.is_empty() { 0 } else { values.len() }];
        self.moments.iter().for_each(|it| it.add_importance(&mut importance));
        importance.iter_mut().for_each(|it| *it += LEAST_IMPORTANCE);
        let importance = lines.gather(importance);
        let (blocks, share) = (lines.block_count(), SHARE.div_ceil(lines.block));
        let shares = in_parallel(
            blocks.div_ceil(share),
            self.threads,
            #[inline(always)]
            |at| {
                let mut fits = Vec::with_capacity(share);
                for block in at * share..blocks.min((at + 1) * share) {
                    let own = lines.weights_of(block);
                    fits.push(
                        search.best(&values[own.clone()], importance.get(own).unwrap_or_default()),
                    );
                }
                fits
            },
        );
        let mut fits = shares.concat();
        for (channel, &least) in self.least_scales.iter().enumerate() {
            let Fit { scale, .. } = &mut fits[channel.min(blocks - 1)];
            if *scale != 0.0 || least > SCALE_OF_ZEROS {
                *scale = scale.max(least);
            }
        }
        fits
    }
}

pub fn floats_of(entry: &Entry) -> Result<Vec<f32>> {
    let mut values = Vec::with_capacity(entry.count());
    let mut buffer = Vec::new();
    for piece in entry.pieces()? {
        buffer.clear();
        Entry::of(piece).converted(DType::F32).write_codes(&mut buffer)?;
        values.extend(buffer.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)));
    }
    Ok(values)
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
    fn nearest(&self, threads: usize) -> Vec<f32> {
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
    fn feed_back(&self, moments: &Moments, rounded: &mut [f32], threads: usize) {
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

    /// The packed codes in their stored order, and the sums for a [`Part`].
    fn encode(&self, code: Code, rounded: &[f32], threads: usize) -> (Bytes, [f64; 2]) {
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
