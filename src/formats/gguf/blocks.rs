//! ggml's quantized types. Each says where a block keeps its levels, its scales and its offsets.

use half::f16;

use super::codebooks;
use crate::runtime::tensor::{Code, DType, Packing, Unpacked};

const NIBBLES: Code = Code::I4;
const BYTES: Code = Code::Plain(DType::I8);
/// What the codes of IQ4_NL and IQ4_XS stand for.
const CURVED: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice what e2m1's do.
const E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub const Q4_0: u32 = 2;
pub const Q8_0: u32 = 8;

const fn packing(
    name: &'static str,
    [length, size_bytes, group]: [usize; 3],
    code: Code,
    unpack: fn(&[u8], &mut Unpacked),
) -> Packing {
    let has_half_scales = matches!(name.as_bytes(), b"Q4_0" | b"Q5_0" | b"Q8_0" | b"IQ4_NL");
    Packing { name, length, size_bytes, group, code, has_half_scales, unpack }
}

/// Each with its number.
pub static PACKINGS: [(u32, Packing); 27] = [
    (
        Q4_0,
        packing("Q4_0", [32, 18, 32], NIBBLES, |b, to| {
            to.scales[0] = half(b);
            spread(&b[2..], 4, 16, &mut to.levels[..32], |_, it| it - 8);
        }),
    ),
    (
        3,
        packing("Q4_1", [32, 20, 32], BYTES, |b, to| {
            (to.scales[0], to.offsets[0]) = (half(b), -half(&b[2..]));
            spread(&b[4..], 4, 16, &mut to.levels[..32], |_, it| it);
        }),
    ),
    (
        6,
        packing("Q5_0", [32, 22, 32], BYTES, |b, to| {
            to.scales[0] = half(b);
            spread(&b[6..], 4, 16, &mut to.levels[..32], |_, it| it - 16);
            spread(&b[2..], 1, 1, &mut to.levels[..32], |low, high| low + 16 * high);
        }),
    ),
    (
        7,
        packing("Q5_1", [32, 24, 32], BYTES, |b, to| {
            (to.scales[0], to.offsets[0]) = (half(b), -half(&b[2..]));
            spread(&b[8..], 4, 16, &mut to.levels[..32], |_, it| it);
            spread(&b[4..], 1, 1, &mut to.levels[..32], |low, high| low + 16 * high);
        }),
    ),
    (Q8_0, packing("Q8_0", [32, 34, 32], BYTES, |b, to| bytes(half(b), &b[2..], to))),
    (9, packing("Q8_1", [32, 36, 32], BYTES, |b, to| bytes(half(b), &b[4..], to))),
    (
        10,
        packing("Q2_K", [256, 84, 16], BYTES, |b, to| {
            for (group, &both) in b[..16].iter().enumerate() {
                to.scales[group] = half(&b[80..]) * f32::from(both & 15);
                to.offsets[group] = half(&b[82..]) * f32::from(both >> 4);
            }
            spread(&b[16..], 2, 32, &mut to.levels, |_, it| it);
        }),
    ),
    (
        11,
        packing("Q3_K", [256, 110, 16], NIBBLES, |b, to| {
            let mut scales = [0; 16];
            spread(&b[96..], 4, 8, &mut scales, |_, it| it - 32);
            spread(&b[104..], 2, 4, &mut scales, |low, high| low + 16 * high);
            to.scales = scales.map(|it| half(&b[108..]) * f32::from(it));
            spread(&b[32..], 2, 32, &mut to.levels, |_, it| it - 4);
            spread(b, 1, 32, &mut to.levels, |low, high| low + 4 * high);
        }),
    ),
    (
        12,
        packing("Q4_K", [256, 144, 32], BYTES, |b, to| {
            six_bit_scales(b, to);
            spread(&b[16..], 4, 32, &mut to.levels, |_, it| it);
        }),
    ),
    (
        13,
        packing("Q5_K", [256, 176, 32], BYTES, |b, to| {
            six_bit_scales(b, to);
            spread(&b[48..], 4, 32, &mut to.levels, |_, it| it);
            spread(&b[16..], 1, 32, &mut to.levels, |low, high| low + 16 * high);
        }),
    ),
    (
        14,
        packing("Q6_K", [256, 210, 16], BYTES, |b, to| {
            to.scales =
                std::array::from_fn(|group| half(&b[208..]) * f32::from(b[192 + group] as i8));
            spread(b, 4, 64, &mut to.levels, |_, it| it - 32);
            spread(&b[128..], 2, 32, &mut to.levels, |low, high| low + 16 * high);
        }),
    ),
    (
        15,
        packing("Q8_K", [256, 292, 256], BYTES, |b, to| {
            bytes(f32::from_le_bytes([b[0], b[1], b[2], b[3]]), &b[4..260], to)
        }),
    ),
    (
        20,
        packing("IQ4_NL", [32, 18, 32], BYTES, |b, to| {
            to.scales[0] = half(b);
            spread(&b[2..], 4, 16, &mut to.levels[..32], |_, it| CURVED[it as usize]);
        }),
    ),
    (
        23,
        packing("IQ4_XS", [256, 136, 32], BYTES, |b, to| {
            let mut scales = [0; 16];
            spread(&b[4..], 4, 1, &mut scales[..8], |_, it| it - 32);
            spread(&b[2..], 2, 1, &mut scales[..8], |low, high| low + 16 * high);
            to.scales = scales.map(|it| half(b) * f32::from(it));
            spread(&b[8..], 4, 16, &mut to.levels, |_, it| CURVED[it as usize]);
        }),
    ),
    (
        34,
        packing("TQ1_0", [256, 54, 256], NIBBLES, |b, to| {
            to.scales[0] = half(&b[52..]);
            // A byte is a fraction in base 3, whose digits come out as it is multiplied.
            let runs = [(&b[..32], 5), (&b[32..48], 5), (&b[48..52], 4)];
            let digits = runs.into_iter().flat_map(|(run, count)| {
                (0..count).flat_map(move |place| {
                    run.iter().map(move |it| (u16::from(it.wrapping_mul(3_u8.pow(place))) * 3) >> 8)
                })
            });
            to.levels.iter_mut().zip(digits).for_each(|(level, digit)| *level = digit as i8 - 1);
        }),
    ),
    (
        35,
        packing("TQ2_0", [256, 66, 256], NIBBLES, |b, to| {
            to.scales[0] = half(&b[64..]);
            spread(b, 2, 32, &mut to.levels, |_, it| it - 1);
        }),
    ),
    (
        39,
        packing("MXFP4", [32, 17, 32], BYTES, |b, to| {
            to.scales[0] = 2_f64.powi(i32::from(b[0]) - 128) as f32;
            spread(&b[1..], 4, 16, &mut to.levels[..32], |_, it| E2M1[it as usize]);
        }),
    ),
    (
        40,
        packing("NVFP4", [64, 36, 16], BYTES, |b, to| {
            for (scale, &byte) in to.scales.iter_mut().zip(&b[..4]) {
                // Half of an e4m3 without a sign, whose NaN counts as 0.
                let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
                let whole = if exponent == 0 { 2.0 * fraction } else { 8.0 + fraction };
                *scale = if byte == 0x7f { 0.0 } else { whole * 2_f32.powi(exponent - 11) };
            }
            spread(&b[4..], 4, 8, &mut to.levels[..64], |_, it| E2M1[it as usize]);
        }),
    ),
    (
        41,
        packing("Q1_0", [128, 18, 128], NIBBLES, |b, to| {
            to.scales[0] = half(b);
            spread(&b[2..], 1, 1, &mut to.levels[..128], |_, it| 2 * it - 1);
        }),
    ),
    (
        42,
        packing("Q2_0", [64, 18, 64], NIBBLES, |b, to| {
            to.scales[0] = half(b);
            spread(&b[2..], 2, 1, &mut to.levels[..64], |_, it| it - 1);
        }),
    ),
    (16, packing("IQ2_XXS", [256, 66, 32], BYTES, codebooks::iq2_xxs)),
    (17, packing("IQ2_XS", [256, 74, 16], BYTES, codebooks::iq2_xs)),
    (22, packing("IQ2_S", [256, 82, 16], BYTES, codebooks::iq2_s)),
    (18, packing("IQ3_XXS", [256, 98, 32], BYTES, codebooks::iq3_xxs)),
    (21, packing("IQ3_S", [256, 110, 32], BYTES, codebooks::iq3_s)),
    (19, packing("IQ1_S", [256, 50, 32], BYTES, codebooks::iq1_s)),
    (29, packing("IQ1_M", [256, 56, 16], BYTES, codebooks::iq1_m)),
];

#[inline(always)]
pub fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

fn bytes(scale: f32, levels: &[u8], to: &mut Unpacked) {
    to.scales[0] = scale;
    to.levels[..levels.len()].copy_from_slice(bytemuck::cast_slice(levels));
}

/// Reads fields of `bits`: the lowest of each byte in a `run`, then the next of each, and so on to the
/// next run. `join` takes a level so far and its field.
#[inline(always)]
fn spread(bytes: &[u8], bits: usize, run: usize, levels: &mut [i8], join: impl Fn(i8, i8) -> i8) {
    for (levels, bytes) in levels.chunks_exact_mut(run * 8 / bits).zip(bytes.chunks_exact(run)) {
        for (field, levels) in levels.chunks_exact_mut(run).enumerate() {
            for (level, byte) in levels.iter_mut().zip(bytes) {
                *level = join(*level, (byte >> (field * bits) & ((1 << bits) - 1)) as i8);
            }
        }
    }
}

/// Two f16, and then 12 bytes: four scales, four offsets, and the low nibbles of four more of each,
/// whose top bits are those that the first eight bytes have left.
fn six_bit_scales(block: &[u8], to: &mut Unpacked) {
    let (units, packed) = ([half(block), half(&block[2..])], &block[4..16]);
    for (side, all) in [&mut to.scales, &mut to.offsets].into_iter().enumerate() {
        for at in 0..4 {
            let (first, nibble) = (packed[4 * side + at], packed[8 + at] >> (4 * side) & 15);
            all[at] = units[side] * f32::from(first & 63);
            all[4 + at] = units[side] * f32::from(nibble | first >> 6 << 4);
        }
    }
}
