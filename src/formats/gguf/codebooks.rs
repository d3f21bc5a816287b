//! ggml's types that store the number of a point for each 4 or 8 weights, in blocks of 256.

use half::f16;

use super::blocks::half;
use crate::runtime::tensor::Unpacked;

const TWO_BITS: &[i8] = &[8, 25, 43];
/// In eighths, since a block shifts them by one of those.
const ONE_BIT: &[i8] = &[-8, 0, 8];

const IQ1: Book = Book::new(include_bytes!("../../../assets/gguf/iq1_s.txt"), 8, ONE_BIT);
const IQ2_XXS: Book = Book::new(include_bytes!("../../../assets/gguf/iq2_xxs.txt"), 8, TWO_BITS);
const IQ2_XS: Book = Book::new(include_bytes!("../../../assets/gguf/iq2_xs.txt"), 8, TWO_BITS);
const IQ2_S: Book = Book::new(include_bytes!("../../../assets/gguf/iq2_s.txt"), 8, TWO_BITS);
const IQ3_XXS: Book = Book::new(
    include_bytes!("../../../assets/gguf/iq3_xxs.txt"),
    4,
    &[4, 12, 20, 28, 36, 44, 52, 62],
);
const IQ3_S: Book =
    Book::new(include_bytes!("../../../assets/gguf/iq3_s.txt"), 4, &[1, 3, 5, 7, 9, 11, 13, 15]);

struct Book {
    /// Words of `width` digits, each with one character after it.
    text: &'static [u8],
    width: usize,
    levels: &'static [i8],
}

impl Book {
    const fn new(text: &'static [u8], width: usize, levels: &'static [i8]) -> Self {
        Self { text, width, levels }
    }

    /// `point` gives the number of each point, and `change` takes a weight's place and its level.
    fn fill(
        &self,
        to: &mut Unpacked,
        point: impl Fn(usize) -> usize,
        change: impl Fn(usize, i8) -> i8,
    ) {
        for (at, levels) in to.levels.chunks_exact_mut(self.width).enumerate() {
            let digits = &self.text[point(at) * (self.width + 1)..];
            for (place, (level, digit)) in (at * self.width..).zip(levels.iter_mut().zip(digits)) {
                *level = change(place, self.levels[usize::from(digit - b'0')]);
            }
        }
    }
}

/// The `count` bits from number `first` on, lowest first. They lie within two bytes.
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let pair = u16::from_le_bytes([bytes[first / 8], bytes[(first + count - 1) / 8]]);
    usize::from(pair) >> (first % 8) & ((1 << count) - 1)
}

fn signed(level: i8, is_negative: usize) -> i8 {
    if is_negative == 1 { -level } else { level }
}

/// Seven bits hold the signs of eight weights, of which an even number are negative.
fn evenly_signed(level: i8, seven: usize, place: usize) -> i8 {
    signed(level, (seven | (seven.count_ones() as usize) << 7) >> (place % 8) & 1)
}

/// Each scale is an odd multiple of `unit`.
fn odd_scales(to: &mut Unpacked, (unit, count): (f32, usize), field: impl Fn(usize) -> usize) {
    for (group, scale) in to.scales[..count].iter_mut().enumerate() {
        *scale = unit * (2 * field(group) + 1) as f32;
    }
}

/// Each 32 weights have 8 bytes: four points, their signs, and a scale.
pub fn iq2_xxs(block: &[u8], to: &mut Unpacked) {
    let groups = &block[2..];
    odd_scales(to, (half(block) / 8.0, 8), |it| bits(groups, it * 64 + 60, 4));
    let signs = |place| bits(groups, place / 32 * 64 + 32 + place / 8 % 4 * 7, 7);
    IQ2_XXS.fill(
        to,
        |it| groups[it / 4 * 8 + it % 4].into(),
        |at, it| evenly_signed(it, signs(at), at),
    );
}

/// Each 8 weights have 16 bits: a point and its signs.
pub fn iq2_xs(block: &[u8], to: &mut Unpacked) {
    let (words, scales) = block[2..].split_at(64);
    odd_scales(to, (half(block) / 8.0, 16), |it| bits(scales, it * 4, 4));
    let signs = |place| bits(words, place / 8 * 16 + 9, 7);
    IQ2_XS.fill(to, |it| bits(words, it * 16, 9), |at, it| evenly_signed(it, signs(at), at));
}

pub fn iq2_s(block: &[u8], to: &mut Unpacked) {
    let [low, signs, high, scales] = [2, 34, 66, 74].map(|it| &block[it..]);
    odd_scales(to, (half(block) / 8.0, 16), |it| bits(scales, it * 4, 4));
    let point = |it: usize| usize::from(low[it]) | bits(high, it * 2, 2) << 8;
    IQ2_S.fill(to, point, |at, it| signed(it, bits(signs, at, 1)));
}

/// After the points, each 32 weights have 4 bytes: their signs and a scale.
pub fn iq3_xxs(block: &[u8], to: &mut Unpacked) {
    let (points, groups) = block[2..].split_at(64);
    odd_scales(to, (half(block) / 4.0, 8), |it| bits(groups, it * 32 + 28, 4));
    let signs = |place| bits(groups, place / 32 * 32 + place / 8 % 4 * 7, 7);
    IQ3_XXS.fill(to, |it| points[it].into(), |at, it| evenly_signed(it, signs(at), at));
}

pub fn iq3_s(block: &[u8], to: &mut Unpacked) {
    let [low, high, signs, scales] = [2, 66, 74, 106].map(|it| &block[it..]);
    odd_scales(to, (half(block), 8), |it| bits(scales, it * 4, 4));
    let point = |it: usize| usize::from(low[it]) | bits(high, it, 1) << 8;
    IQ3_S.fill(to, point, |at, it| signed(it, bits(signs, at, 1)));
}

/// Each 32 weights have 16 bits: the tops of four points, a scale, and the sign of their shift.
pub fn iq1_s(block: &[u8], to: &mut Unpacked) {
    let (low, groups) = block[2..].split_at(32);
    odd_scales(to, (half(block) / 8.0, 8), |it| bits(groups, it * 16 + 12, 3));
    let point = |it: usize| usize::from(low[it]) | bits(groups, it / 4 * 16 + it % 4 * 3, 3) << 8;
    IQ1.fill(to, point, |at, it| it + signed(1, bits(groups, at / 32 * 16 + 15, 1)));
}

/// Each point has a nibble for its top and its shift. The block's f16 lies a nibble at a time among the scales.
pub fn iq1_m(block: &[u8], to: &mut Unpacked) {
    let [low, nibbles, scales] = [0, 32, 48].map(|it| &block[it..]);
    let unit: usize = (0..4).map(|it| bits(scales, it * 16 + 12, 4) << (4 * it)).sum();
    let unit = f16::from_bits(unit as u16).to_f32() / 8.0;
    odd_scales(to, (unit, 16), |it| bits(scales, it / 4 * 16 + it % 4 * 3, 3));
    let point = |it: usize| usize::from(low[it]) | bits(nibbles, it * 4, 3) << 8;
    IQ1.fill(to, point, |at, it| it + signed(1, bits(nibbles, at / 8 * 4 + 3, 1)));
}
