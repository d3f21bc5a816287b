//! Quantizes one tensor: searches its scales, has it rounded, and joins the result into an entry.

use anyhow::Result;
use bytes::Bytes;

use super::feedback::LANES;
use super::levels::Levels;
use super::lines::Lines;
use super::moments::Moments;
use super::parallel::{SHARE, in_parallel};
use super::rounding::Weights;
use super::scheme::{Axes, Family, Granularity, Request};
use super::search::{Fit, Search};
use crate::model::{Code, Encoded, Encoding, Entry};
use crate::runtime::tensor::{DType, Tensor};

/// A larger matrix is taken some rows at a time, since the work needs seven times its size as f32.
const MAX_TOGETHER: usize = if cfg!(test) { 1 << 12 } else { 1 << 21 };
/// What is stored for a block of zeros, since a scale of 0 is not allowed everywhere.
const SCALE_OF_ZEROS: f32 = 1.0 / 16384.0;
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
