//! Sums and exponentials over rows as wide as a vocabulary, written so that they compile to vectors.

use fearless_simd::{Level, dispatch};

const LANES: usize = 16;

/// Within 2e-7 of `e^x`, relatively, for an `x` of at most 0. Below -87 it is 0, and NaN stays.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding it leaves the nearest integer in a float's low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    // ln 2 in two parts, of which the first multiplies exactly.
    let rest = x - (shifted - ROUNDER) * (355.0 / 512.0) + (shifted - ROUNDER) * 2.121_944_4e-4;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// Of each of the `terms` that a pair of values gives. `terms` must be inlined.
#[inline(always)]
pub fn sums<const N: usize>([a, b]: [&[f32]; 2], terms: impl Fn(f32, f32) -> [f64; N]) -> [f64; N] {
    dispatch!(Level::new(), _ => {
        let (mut sums, (a, a_rest), (b, b_rest)) = ([[0.0; LANES]; N], a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
        for (a, b) in a.iter().zip(b) {
            for lane in 0..LANES {
                let terms = terms(a[lane], b[lane]);
                for which in 0..N {
                    sums[which][lane] += terms[which];
                }
            }
        }
        for (&a, &b) in a_rest.iter().zip(b_rest) {
            sums.iter_mut().zip(terms(a, b)).for_each(|(sums, term)| sums[0] += term);
        }
        sums.map(|it| it.iter().sum())
    })
}

/// It reads on past the first, since a loop that may stop early is not vectorised.
pub fn has_nan(values: &[f32]) -> bool {
    values.iter().fold(false, |any, it| any | it.is_nan())
}

/// NaN is passed over.
pub fn highest(values: &[f32]) -> f32 {
    let ((whole, rest), mut most) = (values.as_chunks::<LANES>(), [f32::NEG_INFINITY; LANES]);
    for values in whole {
        for lane in 0..LANES {
            most[lane] = if values[lane] > most[lane] { values[lane] } else { most[lane] };
        }
    }
    most.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_near_the_library_s() {
        for x in (0..87_000).map(|it| -(it as f32) / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert_eq!([-88.0, -1e30, f32::NEG_INFINITY].map(exp), [0.0; 3]);
        assert!(exp(f32::NAN).is_nan());
    }
}
