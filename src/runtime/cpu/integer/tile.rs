//! Multiplies bytes by a panel, a tile of sums in registers at a time.

use fearless_simd::prelude::*;

use super::multiplier::Multiplier;
use super::panels::Ready;
use super::sink::Sink;
use super::staging::Left;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::product::{TILE_ROWS, largest};

impl<I: Isa> Multiplier<I> {
    /// Adds a panel's share to `sums`, which go to `sink` after the last.
    pub fn sweep(self, left: Left, panel: &Ready, sums: &mut [f32], sink: &Sink) {
        let sweep = match panel.width / I::LANES {
            1 if I::REGISTERS == 32 => sweep::<I, 8, 1, false>,
            2 if I::REGISTERS == 32 => sweep::<I, 8, 2, false>,
            3 if I::REGISTERS == 32 => sweep::<I, 8, 3, false>,
            _ if I::REGISTERS == 32 => sweep::<I, 6, 4, false>,
            1 if self.has_dot => sweep::<I, 8, 1, true>,
            _ if self.has_dot => sweep::<I, 6, 2, true>,
            1 => sweep::<I, 6, 1, false>,
            _ => sweep::<I, 4, 2, false>,
        };
        // SAFETY: the native instruction is used only where the processor has it.
        unsafe { sweep(self.isa, left, panel, sums, sink) }
    }
}

/// # Safety
/// If `NATIVE`, the processor must have [`Isa::native_dot`].
unsafe fn sweep<I: Isa, const ROWS: usize, const VECTORS: usize, const NATIVE: bool>(
    isa: I,
    left: Left,
    panel: &Ready,
    sums: &mut [f32],
    sink: &Sink,
) {
    isa.run(
        #[inline(always)]
        move || {
            let (rows, width) = (left.rows.len(), VECTORS * I::LANES);
            let quads = panel.pieces[0].quads.start..panel.pieces[panel.pieces.len() - 1].quads.end;
            assert!(largest(left.rows) + largest(&left.depth[quads.clone()]) + 4 <= left.bytes.len());
            assert!(panel.width == width);
            // The tiles share the fetching between their steps, at most a line at each.
            let fetch_bytes =
                size_of_val(panel.ahead).div_ceil(rows.div_ceil(ROWS) * quads.len()).min(64);
            let mut ahead = (panel.ahead.as_ptr().cast::<u8>(), fetch_bytes);
            // With one panel, the same few sums serve again and stay in the L1 cache.
            let is_alone = panel.is_last && panel.piece_counts[0] == 0;
            for first in (0..rows).step_by(TILE_ROWS) {
                let (end, mut row) = (rows.min(first + TILE_ROWS), first);
                let sums = &mut sums[if is_alone { 0 } else { first * width }..][..(end - first) * width];
                macro_rules! tile {
                    ($height:expr) => {{
                        let sums = &mut sums[(row - first) * width..][..$height * width];
                        // SAFETY: the offsets were checked above, and the caller vouches for the rest.
                        unsafe {
                            tile::<I, { $height }, VECTORS, NATIVE>(isa, (&left, row), panel, (sums, sink.is_raw()), &mut ahead)
                        };
                        row += $height;
                    }};
                }
                while row < end {
                    match end - row {
                        1 => tile!(1),
                        rest if rest < ROWS => tile!(2),
                        _ => tile!(ROWS),
                    }
                }
                if panel.is_last {
                    sink.store::<I, VECTORS>(isa, first, sums);
                }
            }
        },
    );
}

/// Raw sums are integers that travel as the bits of floats. The others are scaled.
///
/// # Safety
/// Every quad of the rows must lie within the bytes, and as for [`sweep`].
#[inline(always)]
unsafe fn tile<I: Isa, const ROWS: usize, const VECTORS: usize, const NATIVE: bool>(
    isa: I,
    (left, first): (&Left, usize),
    panel: &Ready,
    (totals, is_raw): (&mut [f32], bool),
    (fetched, fetch_bytes): &mut (*const u8, usize),
) {
    let width = VECTORS * I::LANES;
    let mut rows = [left.bytes.as_ptr(); ROWS];
    for (row, &offset) in rows.iter_mut().zip(&left.rows[first..][..ROWS]) {
        *row = row.wrapping_add(offset as usize);
    }
    // Opaque pointers stay in registers of their own; otherwise each is summed anew at every step.
    let rows = std::hint::black_box(rows);
    let blocks = left.scales.len() / left.rows.len();
    let vectors = |words: &[u32]| {
        let (mut vectors, words) = ([isa.splat_bits(0); VECTORS], &words[..width]);
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = isa.load_bits(&words[index * I::LANES..]);
        }
        vectors
    };
    for (index, piece) in panel.pieces.iter().enumerate() {
        let ([codes, starts, scales], [before, all]) = (panel.piece(index), panel.piece_counts);
        let mut sums = [vectors(starts); ROWS];
        if panel.has_offsets {
            let offsets = vectors(&scales[width..]);
            for (row, sums) in sums.iter_mut().enumerate() {
                let total = left.totals[(first + row) * all + before + index];
                for (sum, offset) in sums.iter_mut().zip(offsets) {
                    *sum -= offset * total;
                }
            }
        }
        for (&offset, codes) in
            left.depth[piece.quads.clone()].iter().zip(codes.chunks_exact(width))
        {
            isa.prefetch(*fetched);
            *fetched = fetched.wrapping_add(*fetch_bytes);
            let right = vectors(codes);
            for (row, sums) in rows.iter().zip(&mut sums) {
                // SAFETY: the caller's promise.
                let quad = isa
                    .splat_bits(unsafe { row.add(offset as usize).cast::<u32>().read_unaligned() });
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = match NATIVE {
                        // SAFETY: the caller's promise.
                        true => unsafe { isa.native_dot(*sum, quad, right) },
                        false => isa.dot(*sum, quad, right),
                    };
                }
            }
        }

        let scales = vectors(scales);
        /// Sets each total to `$result`, from the `$old` one and the piece's sum and scale.
        macro_rules! flush {
            ($row:ident, $old:ident, $sum:ident, $scale:ident => $result:expr) => {
                for $row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let total = &mut totals[$row * width + vector * I::LANES..][..I::LANES];
                        let ($old, $sum) = (isa.load(total), sums[$row][vector]);
                        let $scale = I::Vector::from_bits(scales[vector]);
                        isa.store($result, total);
                    }
                }
            };
        }
        let mut gains = [1.0; ROWS];
        if blocks > 0 {
            let scales = &left.scales[first * blocks + piece.block..];
            gains.iter_mut().enumerate().for_each(|(row, gain)| *gain = scales[row * blocks]);
        }
        match (before + index == 0, is_raw, blocks > 0) {
            (true, true, _) => flush!(row, _old, sum, _scale => I::Vector::from_bits(sum)),
            (_, true, _) => {
                flush!(row, old, sum, _scale => I::Vector::from_bits(old.to_bits() + sum))
            }
            (true, _, false) => flush!(row, _old, sum, scale => isa.to_floats(sum) * scale),
            (true, _, true) => {
                flush!(row, _old, sum, scale => isa.to_floats(sum) * (scale * gains[row]))
            }
            (_, _, false) => flush!(row, old, sum, scale => isa.to_floats(sum).mul_add(scale, old)),
            _ => {
                flush!(row, old, sum, scale => isa.to_floats(sum).mul_add(scale * gains[row], old))
            }
        }
    }
}
