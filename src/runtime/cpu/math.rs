//! Functions of a vector, good to a few units in the last place. NaN gives NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LN_2, LOG2_E};

use fearless_simd::prelude::*;

use super::isa::Isa;

/// Adding it leaves the nearest integer in a float's low bits, in two's complement.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

const LEAST_EXPONENT: f32 = -87.3;

#[inline(always)]
pub fn relu<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    isa.at_least(x, isa.splat(0.0))
}

#[inline(always)]
pub fn clamp<I: Isa>(isa: I, x: I::Vector, low: f32, high: f32) -> I::Vector {
    isa.at_most(isa.at_least(x, isa.splat(low)), isa.splat(high))
}

#[inline(always)]
pub fn max<I: Isa>(a: I::Vector, b: I::Vector) -> I::Vector {
    (b.simd_gt(a) | b.is_nan()).select(b, a)
}

#[inline(always)]
pub fn min<I: Isa>(a: I::Vector, b: I::Vector) -> I::Vector {
    (b.simd_lt(a) | b.is_nan()).select(b, a)
}

/// `eˣ` as two factors: one near 1, and `2ⁿ` with `n` from -127 (which gives 0) to 128 (infinity).
#[inline(always)]
fn exp_factors<I: Isa>(isa: I, x: I::Vector) -> (I::Vector, I::Vector) {
    // ln 2 in two parts, the first of which multiplies by a small integer exactly.
    const PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    // Fitted for the least relative error within ±ln 2 / 2.
    const SERIES: [[f32; 2]; 3] =
        [[0.008290283, 0.041898098], [0.16667637, 0.49999148], [0.9999997, 1.0]];
    let rounded = x.mul_add(LOG2_E, ROUNDER + 127.0);
    let n = rounded - (ROUNDER + 127.0);
    let rest = n.mul_add(-PARTS[1], n.mul_add(-PARTS[0], x));
    // In pairs, since one long chain of multiply-adds leaves the processor waiting.
    let square = rest * rest;
    let series = (polynomial(isa, &SERIES[0], rest)
        .mul_add(square, polynomial(isa, &SERIES[1], rest)))
    .mul_add(square, polynomial(isa, &SERIES[2], rest));
    (series, I::Vector::from_bits(rounded.to_bits() << 23))
}

/// Results too small to be normal are zero, since subnormal numbers slow all that they touch.
#[inline(always)]
pub fn exp<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    // Near the top the power of two is halved, so that it overflows only if the result does.
    let is_large = x.simd_gt(80.0);
    let (series, power) = exp_factors(isa, isa.at_most(x, isa.splat(89.0)));
    let halved = I::Vector::from_bits(power.to_bits() - (1 << 23));
    let result = is_large.select(series + series, series) * is_large.select(halved, power);
    x.simd_lt(LEAST_EXPONENT).select(isa.splat(0.0), result)
}

/// As [`exp`], for `x` below 88.
#[inline(always)]
pub fn bounded_exp<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    let (series, power) = exp_factors(isa, x);
    x.simd_lt(LEAST_EXPONENT).select(isa.splat(0.0), series * power)
}

#[inline(always)]
pub fn sigmoid<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    let (series, power) = exp_factors(isa, clamp(isa, -x, -30.0, 88.7));
    isa.splat(1.0) / series.mul_add(power, 1.0)
}

#[inline(always)]
pub fn tanh<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    const TAYLOR: [f32; 6] = [-1382. / 155_925., 62. / 2835., -17. / 315., 2. / 15., -1. / 3., 1.];
    let (series, power) = exp_factors(isa, isa.at_most(x.abs() * 2.0, isa.splat(20.0)));
    let far = isa.splat(1.0) - isa.splat(2.0) / series.mul_add(power, 1.0);
    // Near zero that difference cancels.
    x.abs().simd_lt(0.3).select(polynomial(isa, &TAYLOR, x * x) * x, far.copysign(x))
}

/// `x P(x²) / Q(x²)`, fitted for the least relative error up to where erf rounds to 1.
#[inline(always)]
pub fn erf<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    const P: [f32; 6] = [
        2.050_041_3e-6,
        2.848_803e-4,
        3.765_635_4e-3,
        0.052_748_762,
        0.190_407_25,
        std::f32::consts::FRAC_2_SQRT_PI,
    ];
    const Q: [f32; 6] =
        [3.809_112_2e-5, 1.162_534_9e-3, 0.014_969_252, 0.114_109_375, 0.502_076_8, 1.0];
    let square = x * x;
    let near = polynomial(isa, &P, square) * x / polynomial(isa, &Q, square);
    square.simd_gt(3.9 * 3.9).select(isa.splat(1.0).copysign(x), near)
}

#[inline(always)]
pub fn log<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    const SERIES: [f32; 5] = [2. / 9., 2. / 7., 2. / 5., 2. / 3., 2.];
    let is_tiny = x.simd_lt(f32::MIN_POSITIVE);
    // x = 2ⁿ m with m from √½ to √2, and log m = 2 atanh((m - 1) / (m + 1)).
    let bits = is_tiny.select(x * (1 << 24) as f32, x).to_bits()
        + (1.0_f32.to_bits() - FRAC_1_SQRT_2.to_bits());
    let n = I::Vector::from_bits((bits >> 23) + ROUNDER.to_bits())
        - is_tiny.select(isa.splat(ROUNDER + 151.0), isa.splat(ROUNDER + 127.0));
    let m = I::Vector::from_bits((bits & 0x7f_ffff) + FRAC_1_SQRT_2.to_bits());
    let ratio = (m - 1.0) / (m + 1.0);
    let finite = n.mul_add(LN_2, polynomial(isa, &SERIES, ratio * ratio) * ratio);
    let at_edge = x.simd_eq(0.0).select(isa.splat(f32::NEG_INFINITY), isa.splat(f32::NAN));
    x.simd_gt(0.0).select(x.simd_eq(f32::INFINITY).select(x, finite), at_edge)
}

/// The rounding of `1 + x` cancels in the ratio.
#[inline(always)]
pub fn log_1p<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    let sum = x + 1.0;
    (sum.simd_eq(1.0) | sum.simd_eq(f32::INFINITY)).select(x, log(isa, sum) * (x / (sum - 1.0)))
}

/// Whether [`sine`] takes them all.
#[inline(always)]
pub fn are_small_angles<I: Isa>(isa: I, angles: &[I::Vector]) -> bool {
    let mut largest = isa.splat(0.0);
    for angle in angles {
        largest = isa.at_least(largest, angle.abs());
    }
    largest.reduce_max() <= 8192.0
}

/// Of `x` plus `quarters` of a turn, good to 1e-7.
#[inline(always)]
pub fn sine<I: Isa>(isa: I, x: I::Vector, quarters: u32) -> I::Vector {
    // π/2 in three parts, the first two of which multiply by a small integer exactly.
    const PARTS: [f32; 3] = [201.0 / 128.0, 2029.0 / 4_194_304.0, 7.549_79e-8];
    const SINE: [f32; 5] = [1. / 362_880., -1. / 5040., 1. / 120., -1. / 6., 1.];
    const COSINE: [f32; 6] = [-1. / 3_628_800., 1. / 40320., -1. / 720., 1. / 24., -0.5, 1.];
    let rounded = x.mul_add(FRAC_2_PI, ROUNDER);
    let (n, quadrant) = (rounded - ROUNDER, rounded.to_bits() + quarters);
    let rest = n.mul_add(-PARTS[2], n.mul_add(-PARTS[1], n.mul_add(-PARTS[0], x)));
    let is_even = I::Vector::from_bits((quadrant & 1) << 29).simd_eq(0.0);
    let size = is_even
        .select(polynomial(isa, &SINE, rest * rest) * rest, polynomial(isa, &COSINE, rest * rest));
    I::Vector::from_bits(size.to_bits() ^ ((quadrant & 2) << 30))
}

#[inline(always)]
pub fn round_to_f16<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    // Adding this leaves just the bits that f16 has at the size of `x`.
    let power = clamp(isa, I::Vector::from_bits(x.to_bits() & 0x7f80_0000), 1.0 / 16384.0, 65536.0);
    let rounder = power * (1.5 * 8192.0);
    let size = (x.abs() + rounder) - rounder;
    size.simd_gt(65504.0).select(isa.splat(f32::INFINITY), size).copysign(x)
}

/// As a cast to the integers from `low` to `high`: it truncates and wraps, and NaN gives 0.
#[inline(always)]
pub fn wrap<I: Isa>(isa: I, x: I::Vector, low: f32, high: f32) -> I::Vector {
    // The reference saturates at 128 bits, where all its bits are set.
    let whole = x.simd_ge(i128::MAX as f32).select(isa.splat(-1.0), x.trunc());
    let range = high - low + 1.0;
    let rest = whole - (whole * range.recip()).floor() * range;
    rest.is_nan().select(isa.splat(0.0), rest.simd_gt(high).select(rest - range, rest))
}

/// `coefficients` start from the highest power.
#[inline(always)]
fn polynomial<I: Isa>(isa: I, coefficients: &[f32], x: I::Vector) -> I::Vector {
    let mut sum = isa.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// Of the f16 in each lane's upper half.
#[inline(always)]
pub fn from_f16<I: Isa>(isa: I, halves: I::Bits) -> I::Vector {
    let size = (halves & 0x7fff_0000) >> 3;
    // Read as normal, a subnormal has gained a leading one, and lost half of its fraction.
    let normal = I::Vector::from_bits(size + (112 << 23));
    let finite = isa.at_most(normal, normal.mul_add(2.0, isa.splat(-1.0 / 16384.0)));
    let size = finite.simd_lt(65536.0).select(finite, I::Vector::from_bits(size | 0x7f80_0000));
    I::Vector::from_bits(size.to_bits() | (halves & 0x8000_0000))
}
