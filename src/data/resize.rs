//! Resizes 8-bit pictures to the same bytes as Pillow's `Image.resize`, which most vision models
//! were trained through: a filter widened by the reduction, in fixed point, one axis at a time. PyTorch
//! does the same with fewer bits.

use std::f64::consts::PI;
use std::ops::Range;

use crate::model::{Interpolation, Resizer};

/// Leaves 8 bits of an i32 for the level, and 2 for the sign and a filter's overshoot.
const FRACTION_BITS: u32 = 22;

/// Rows of pixels, each with its channels side by side.
pub struct Pixels {
    pub bytes: Vec<u8>,
    /// Height and width.
    pub size: [usize; 2],
    pub channels: usize,
}

/// The pixels along one axis that make one new pixel.
struct Taps {
    first: usize,
    weights: Vec<f64>,
}

impl Pixels {
    /// The part within `window` of the picture resized to `size`. The rest is never computed.
    pub fn resized(
        self,
        size: [usize; 2],
        window: [Range<usize>; 2],
        (by, like): (Interpolation, Resizer),
    ) -> Self {
        let [rows_lost, columns_lost] =
            [0, 1].map(|axis| self.size[axis].saturating_sub(size[axis]));
        // Each pass rounds, so their order shows. This is Pillow 13's.
        let axes = if rows_lost > 2 * columns_lost && like != Resizer::Transformers {
            [0, 1]
        } else {
            [1, 0]
        };
        axes.into_iter().fold(self, |picture, axis| {
            let old = picture.size[axis];
            let taps = |at| Taps::new(at, old, size[axis], by);
            let bits = match like {
                Resizer::Pillow | Resizer::Timm => FRACTION_BITS,
                // As many as leave the largest weight of the whole axis within an i16.
                Resizer::Transformers => {
                    let largest =
                        (0..size[axis]).flat_map(|at| taps(at).weights).fold(0.0, f64::max);
                    let overflows = |bits: &u32| largest * f64::from(2 << bits) + 0.5 >= 32768.0;
                    (1..FRACTION_BITS).find(overflows).unwrap_or(FRACTION_BITS)
                }
            };
            picture.filtered(axis, &Vec::from_iter(window[axis].clone().map(taps)), bits)
        })
    }

    fn filtered(self, axis: usize, taps: &[Taps], bits: u32) -> Self {
        let fixed = |weight: &f64| (weight * f64::from(1 << bits)).round() as i32;
        let taps = Vec::from_iter(
            taps.iter().map(|it| (it.first, Vec::from_iter(it.weights.iter().map(fixed)))),
        );
        // Along either axis, a line is a sequence of runs of bytes: rows, or pixels.
        let run = self.channels * if axis == 0 { self.size[1] } else { 1 };
        let (mut bytes, mut sums) = (Vec::new(), vec![0; run]);
        for line in self.bytes.chunks(self.size[axis] * run) {
            for (first, weights) in &taps {
                sums.fill(1_i32 << (bits - 1));
                for (levels, weight) in line[first * run..].chunks_exact(run).zip(weights) {
                    for (sum, &level) in sums.iter_mut().zip(levels) {
                        *sum += i32::from(level) * weight;
                    }
                }
                bytes.extend(sums.iter().map(|sum| (sum >> bits).clamp(0, 255) as u8));
            }
        }
        let mut size = self.size;
        size[axis] = taps.len();
        Self { bytes, size, ..self }
    }

    /// One channel after another.
    pub fn planes(&self) -> Vec<u8> {
        let plane = |channel| self.bytes.iter().skip(channel).step_by(self.channels).copied();
        (0..self.channels).flat_map(plane).collect()
    }
}

impl Taps {
    /// For pixel `at` of an axis that goes from `old` pixels to `new`.
    fn new(at: usize, old: usize, new: usize, interpolation: Interpolation) -> Self {
        let (radius, filter): (f64, fn(f64) -> f64) = match interpolation {
            Interpolation::Bilinear => (1.0, |x| 1.0 - x),
            Interpolation::Bicubic => (2.0, cubic),
            Interpolation::Lanczos => (3.0, |x| sinc(x) * sinc(x / 3.0)),
        };
        let scale = old as f64 / new as f64;
        let (centre, widening) = ((at as f64 + 0.5) * scale, scale.max(1.0));
        let [first, end] = [-radius, radius].map(|it| (centre + it * widening + 0.5) as usize);
        let weight = |pixel: usize| {
            let distance = ((pixel as f64 - centre + 0.5) * widening.recip()).abs();
            if distance < radius { filter(distance) } else { 0.0 }
        };
        let weights: Vec<f64> = (first..end.min(old)).map(weight).collect();
        let total: f64 = weights.iter().sum();
        Self { first, weights: weights.iter().map(|it| it / total).collect() }
    }
}

/// Keys' kernel, with a = -0.5.
fn cubic(x: f64) -> f64 {
    if x < 1.0 { (1.5 * x - 2.5) * x * x + 1.0 } else { (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 }
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes are Pillow's.
    #[test]
    fn shrinking_one_axis_and_growing_the_other_matches_pillow() {
        for (interpolation, expected) in [
            (Interpolation::Bilinear, [48, 97, 103, 61, 117, 129, 74, 136, 155]),
            (Interpolation::Bicubic, [43, 99, 98, 58, 122, 128, 72, 144, 157]),
            (Interpolation::Lanczos, [41, 102, 91, 57, 127, 125, 72, 151, 158]),
        ] {
            let bytes = (0..14).map(|index| (index * index * 37 % 256) as u8).collect();
            let picture = Pixels { bytes, size: [2, 7], channels: 1 };
            assert_eq!(
                picture.resized([3, 3], [0..3, 0..3], (interpolation, Resizer::Pillow)).bytes,
                expected
            );
        }
    }

    #[test]
    fn a_tall_picture_is_shortened_first_as_in_pillow() {
        let bytes = (0..14).map(|index| (index * index * 37 % 256) as u8).collect();
        let picture = Pixels { bytes, size: [7, 2], channels: 1 };
        let resized =
            picture.resized([3, 3], [0..3, 0..3], (Interpolation::Lanczos, Resizer::Pillow));
        assert_eq!(resized.bytes, [82, 77, 72, 62, 89, 116, 141, 135, 128]);
    }
}
