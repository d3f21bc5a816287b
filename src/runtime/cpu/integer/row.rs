//! One row times integer weights, as when a language model writes a token.
//!
//! Each weight is used once, so the time goes to reading them: nibbles are multiplied as they lie,
//! and never unpacked into a panel.

use fearless_simd::prelude::*;

use super::multiplier::Multiplier;
use super::panels::{EACH_BYTE, Panels};
use super::sink::Sink;
use crate::runtime::cpu::isa::Isa;

/// A row of bytes that count from 128, ready for every strip.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// For each quad. Signed if they meet nibbles.
    quads: &'a [u32],
    /// For each piece of nibbles: what its sums start from, since those count from -8.
    starts: &'a [u32],
    /// For each block.
    scales: &'a [f32],
}

impl<'a> Row<'a> {
    /// Whether a row's quads lie side by side, and the weights have no zero points.
    pub fn suits(panels: &Panels) -> bool {
        !panels.has_zeros && panels.quads.iter().all(|it| it.len() == 4)
    }

    /// `starts` has room for each piece.
    pub fn new(
        panels: &Panels,
        quads: &'a mut [u32],
        starts: &'a mut [u32],
        scales: &'a [f32],
    ) -> Self {
        if panels.has_nibbles {
            quads.iter_mut().for_each(|it| *it ^= 128 * EACH_BYTE);
            for (piece, start) in panels.pieces.iter().zip(&mut *starts) {
                let own: &[i8] = bytemuck::cast_slice(&quads[piece.quads.clone()]);
                *start = (-8 * own.iter().map(|&it| i32::from(it)).sum::<i32>()) as u32;
            }
        }
        Self { quads, starts, scales }
    }

    /// By the strip that starts at `column`.
    pub fn multiply<I: Isa>(
        self,
        multiplier: Multiplier<I>,
        panels: &Panels,
        column: usize,
        sink: &Sink,
    ) {
        let strip = match panels.width / I::LANES {
            1 if I::REGISTERS == 32 => strip::<I, 1, false>,
            2 if I::REGISTERS == 32 => strip::<I, 2, false>,
            3 if I::REGISTERS == 32 => strip::<I, 3, false>,
            _ if I::REGISTERS == 32 => strip::<I, 4, false>,
            1 if multiplier.has_dot => strip::<I, 1, true>,
            _ if multiplier.has_dot => strip::<I, 2, true>,
            1 => strip::<I, 1, false>,
            _ => strip::<I, 2, false>,
        };
        // SAFETY: the native instruction is used only where the processor has it.
        unsafe { strip(multiplier.isa, self, panels, panels.strip(0, column), sink) }
    }
}

/// # Safety
/// If `NATIVE`, the processor must have [`Isa::native_dot`].
unsafe fn strip<I: Isa, const VECTORS: usize, const NATIVE: bool>(
    isa: I,
    row: Row,
    panels: &Panels,
    words: &[u32],
    sink: &Sink,
) {
    isa.run(
        #[inline(always)]
        move || {
            let (width, mut totals) = (VECTORS * I::LANES, [isa.splat(0.0); VECTORS]);
            macro_rules! dot {
                ($plain:ident, $sums:expr, $unsigned:expr, $signed:expr) => {
                    match NATIVE {
                        // SAFETY: the caller's promise.
                        true => unsafe { isa.native_dot($sums, $unsigned, $signed) },
                        false => isa.$plain($sums, $unsigned, $signed),
                    }
                };
            }
            for (piece, &start) in panels.pieces.iter().zip(row.starts) {
                let quads = &row.quads[piece.quads.clone()];
                let count = quads.len() >> u8::from(panels.has_nibbles);
                let (codes, rest) = words[piece.start..].split_at(count * width);
                let mut sums = [isa.splat_bits(start); VECTORS];
                if panels.has_nibbles {
                    for (&[low, high], codes) in
                        quads.as_chunks().0.iter().zip(codes.chunks_exact(width))
                    {
                        isa.stream(codes);
                        let (low, high) = (isa.splat_bits(low), isa.splat_bits(high));
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            let both = isa.load_bits(&codes[vector * I::LANES..]);
                            *sum = dot!(nibble_dot, *sum, both & (15 * EACH_BYTE), low);
                            *sum = dot!(nibble_dot, *sum, (both >> 4) & (15 * EACH_BYTE), high);
                        }
                    }
                } else {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = isa.splat_bits(0)
                            - (panels.totals(isa, piece, &words[vector * I::LANES..]) << 7);
                    }
                    for (&quad, codes) in quads.iter().zip(codes.chunks_exact(width)) {
                        isa.stream(codes);
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            *sum = dot!(
                                dot,
                                *sum,
                                isa.splat_bits(quad),
                                isa.load_bits(&codes[vector * I::LANES..])
                            );
                        }
                    }
                }
                let gain = row.scales[piece.block];
                isa.stream(&rest[..width.min(rest.len())]);
                for (vector, total) in totals.iter_mut().enumerate() {
                    let scale = panels.scales(isa, piece, &words[vector * I::LANES..]);
                    *total = isa.to_floats(sums[vector]).mul_add(scale * gain, *total);
                }
            }
            let mut results = [0.0; 64];
            for (vector, total) in totals.into_iter().enumerate() {
                isa.store(total, &mut results[vector * I::LANES..]);
            }
            sink.store::<I, VECTORS>(isa, 0, &results[..width]);
        },
    );
}
