//! Integer weights as the tiles read them.
//!
//! A *quad* is four weights of a column that meet four neighbouring bytes, and fills one lane. A
//! *piece* is some quads that share their scales. A *panel* is a few vectors of columns, over as many
//! pieces as stay in the L1 cache. Codes of four bits stay packed until their panel is needed.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use fearless_simd::prelude::*;
use half::f16;

use super::multiplier::Multiplier;
use super::staging::Left;
use crate::runtime::cpu::constants::{RELEASED_TOGETHER, Workshop};
use crate::runtime::cpu::conv::Geometry;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::math::from_f16;
use crate::runtime::cpu::memory::Block;
use crate::runtime::cpu::product::strip_width;
use crate::runtime::tensor::{CodedColumn, CodedMatrix, Tensor};

/// As much as a panel of floats takes.
const PANEL_WORDS: usize = 6 << 10;
/// The sum of this many bytes fits 16 bits.
const MAX_SHORT_SUM: usize = 256;
pub const EACH_BYTE: u32 = 0x0101_0101;

pub struct Piece {
    pub quads: Range<usize>,
    /// Of the weights' blocks.
    pub block: usize,
    /// Where its words start in a strip: the codes, the scales, and then as the fields say.
    pub start: usize,
    /// Where its scales are, which an earlier piece may hold.
    scales_start: usize,
    /// How far f16 scales must be shifted to be the upper halves of their words.
    shift: u32,
}

pub struct Panels {
    pub width: usize,
    /// The rows of the weights in each. One that only fills up a pair has none.
    pub quads: Vec<Range<usize>>,
    pub pieces: Vec<Piece>,
    /// The pieces of each panel.
    pub layers: Vec<Range<usize>>,
    /// Whether some quad reads bytes that are not its own.
    pub overruns: bool,
    /// Each byte then has a code of one quad and of the next. Otherwise the sums of the codes are kept.
    pub has_nibbles: bool,
    /// Whether a zero point for each column is kept.
    pub has_zeros: bool,
    /// Whether signed bytes cannot hold the weights, so that tiles must take the zero points off.
    pub has_offsets: bool,
    /// Whether scales stay f16. Each then shares its word with the next piece's, or with its sum of bytes.
    has_half_scales: bool,
    strips: usize,
    strip_words: usize,
    words: Option<Arc<Block>>,
}

/// A panel with all that its tiles need.
pub struct Ready<'a> {
    pub width: usize,
    pub pieces: &'a [Piece],
    pub is_last: bool,
    pub has_offsets: bool,
    /// How many pieces come before these, and how many there are in all.
    pub piece_counts: [usize; 2],
    strip: &'a [u32],
    /// The signed bytes, if they are not in the strip.
    unpacked: &'a [u32],
    starts: &'a [u32],
    /// As f32, if they are not so in the strip.
    widened: &'a [u32],
    has_nibbles: bool,
    /// What to fetch meanwhile.
    pub ahead: &'a [u32],
}

impl<'a> Ready<'a> {
    /// Of piece `index`: its codes, what its sums start from, and its scales with what follows them.
    #[inline(always)]
    pub fn piece(&self, index: usize) -> [&'a [u32]; 3] {
        let (Piece { quads, start, .. }, width) = (&self.pieces[index], self.width);
        let (words, own) = (quads.len() * width, &self.strip[*start..]);
        let starts = &self.starts[index * width..][..width];
        let (codes, rest) = match self.has_nibbles {
            true => {
                let first = (quads.start - self.pieces[0].quads.start) * width;
                (&self.unpacked[first..][..words], &own[words / 2..])
            }
            false => own.split_at(words),
        };
        [codes, starts, if self.widened.is_empty() { rest } else { &self.widened[index * width..] }]
    }
}

impl Panels {
    pub fn new<I: Isa>(
        multiplier: Multiplier<I>,
        g: &Geometry,
        (weights, matrix): (&Tensor, &CodedMatrix),
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let (blocks, coded) = (matrix.blocks(), matrix.coded);
        let middle = coded.lowest_level() + coded.levels.len() as i32 / 2;
        let has_nibbles = coded.levels.len() <= 16;
        let has_zeros = !coded.has_only_zero_point(middle);
        let mut it = Self {
            width: strip_width::<I>(g.group_filters()).min(multiplier.widest()),
            quads: Vec::new(),
            pieces: Vec::new(),
            layers: Vec::new(),
            overruns: false,
            has_nibbles,
            has_zeros: has_zeros || (has_nibbles && coded.levels.len() < 16),
            has_offsets: has_zeros && !has_nibbles,
            has_half_scales: coded.has_half_scales()
                && !has_zeros
                && (coded.levels.len() == 16
                    || (!has_nibbles && blocks.iter().all(|it| it.len() <= MAX_SHORT_SUM))),
            strips: 0,
            strip_words: 0,
            words: None,
        };
        blocks
            .into_iter()
            .enumerate()
            .for_each(|(block, rows)| it.cut(block, rows, g.run_floats()));
        it.strips = g.group_filters().div_ceil(it.width);

        let (strips, form) =
            (g.conv.groups * it.strips, ("quads", [g.conv.groups, g.run_floats()]));
        let words = workshop.form(weights, form, strips * it.strip_words, |team, all| {
            team.deal((strips, 8 * all.len()), [all], |ours, [words], _| {
                let mut kept = None;
                for (strip, words) in ours.zip(words.chunks_mut(it.strip_words)) {
                    let (group, first) = (strip / it.strips, strip % it.strips * it.width);
                    let count = it.width.min(g.group_filters() - first);
                    let first = group * g.group_filters() + first;
                    it.pack(matrix, first..first + count, bytemuck::cast_slice_mut(words));
                    let start = *kept.get_or_insert(first);
                    if (first - start) * matrix.shape()[0] > RELEASED_TOGETHER {
                        matrix.release(start..first);
                        kept = Some(first);
                    }
                }
            });
        })?;
        Ok(Self { words: Some(words), ..it })
    }

    /// Adds a block's `rows`. The bytes that they meet lie side by side only within each `run`.
    fn cut(&mut self, block: usize, rows: Range<usize>, run: usize) {
        let (first, mut row) = (self.quads.len(), rows.start);
        while row < rows.end {
            let end = rows.end.min(row + 4).min((row + 1).next_multiple_of(run));
            self.overruns |= end - row < 4;
            self.quads.push(row..end);
            row = end;
        }
        if self.has_nibbles && self.quads.len() % 2 == 1 {
            self.quads.push(rows.start..rows.start);
        }
        let (most, count) = (self.layer_quads(), self.quads.len() - first);
        let size = count.div_ceil(count.div_ceil(most)).next_multiple_of(2);
        for start in (first..first + count).step_by(size) {
            let quads = start..self.quads.len().min(start + size);
            let index = self.pieces.len();
            match self.layers.last_mut() {
                Some(layer) if quads.end - self.pieces[layer.start].quads.start <= most => {
                    layer.end += 1
                }
                _ => self.layers.push(index..index + 1),
            }
            let (start, codes) = (self.strip_words, quads.len() >> u8::from(self.has_nibbles));
            let sharing = self
                .pieces
                .last()
                .filter(|it| self.has_half_scales && self.has_nibbles && it.shift == 0);
            let (scales_start, shift, others) = match sharing {
                Some(earlier) => (earlier.scales_start, 16, 0),
                None => (
                    start + codes * self.width,
                    0,
                    1 + usize::from(!self.has_nibbles && !self.has_half_scales),
                ),
            };
            self.pieces.push(Piece { quads, block, start, scales_start, shift });
            self.strip_words += (codes + others + usize::from(self.has_zeros)) * self.width;
        }
    }

    fn layer_quads(&self) -> usize {
        (PANEL_WORDS / self.width).min(256) & !1
    }

    pub fn working_words(&self) -> usize {
        3 * self.layer_quads() * self.width
    }

    /// Nibbles count from the lowest level, and bytes from the middle one.
    fn pack(&self, matrix: &CodedMatrix, columns: Range<usize>, strip: &mut [u32]) {
        let (coded, width) = (matrix.coded, self.width);
        let origin = coded.lowest_level() + if self.has_nibbles { 0 } else { 128 };
        let mut bytes = [0; 256];
        bytes.iter_mut().zip(&coded.levels).for_each(|(to, &it)| *to = (it as i32 - origin) as u8);
        let mut column = CodedColumn::default();
        for (lane, index) in columns.enumerate() {
            matrix.read(index, &mut column);
            column.codes.iter_mut().for_each(|it| *it = bytes[usize::from(*it)]);
            for Piece { quads, start, block, scales_start, shift } in &self.pieces {
                let (quads, at) = (&self.quads[quads.clone()], scales_start + lane);
                let (scale, zero) = column.scales[*block];
                let zero = zero - origin;
                let quad = |rows: &Range<usize>| {
                    let own = &column.codes[rows.clone()];
                    u32::from_le_bytes(own.try_into().unwrap_or_else(|_| {
                        let mut quad = [if self.has_nibbles { zero as u8 } else { 0 }; 4];
                        quad[..own.len()].copy_from_slice(own);
                        quad
                    }))
                };
                let words = strip[start + lane..].iter_mut().step_by(width);
                if self.has_nibbles {
                    let pairs = words.zip(quads.as_chunks().0);
                    pairs.for_each(|(word, [low, high])| *word = quad(low) | quad(high) << 4);
                } else {
                    words.zip(quads).for_each(|(word, rows)| *word = quad(rows));
                    let own = &column.codes[quads[0].start..quads[quads.len() - 1].end];
                    let total: i32 = own.iter().map(|&it| i32::from(it as i8)).sum();
                    match self.has_half_scales {
                        true => strip[at] = u32::from((total + 32768) as u16),
                        false => {
                            strip[at + (1 + usize::from(self.has_zeros)) * width] = total as u32
                        }
                    }
                }
                match self.has_half_scales {
                    true => strip[at] |= u32::from(f16::from_f32(scale).to_bits()) << (16 - shift),
                    false => strip[at] = scale.to_bits(),
                }
                if self.has_zeros {
                    strip[at + width] = zero as u32;
                }
            }
        }
    }

    /// The words of the strip that starts at `column` of `group`, and of all that follow it.
    pub fn strip(&self, group: usize, column: usize) -> &[u32] {
        let all: &[u32] = bytemuck::cast_slice(self.words.as_ref().map_or(&[], |it| it.floats()));
        &all[(group * self.strips + column / self.width) * self.strip_words..]
    }

    /// One vector of a piece's scales. `words` start at that vector's place in the strip, as for the next.
    #[inline(always)]
    pub fn scales<I: Isa>(&self, isa: I, piece: &Piece, words: &[u32]) -> I::Vector {
        let words = isa.load_bits(&words[piece.scales_start..]);
        if self.has_half_scales {
            from_f16(isa, words << piece.shift)
        } else {
            I::Vector::from_bits(words)
        }
    }

    /// One vector of the sums of a piece's bytes.
    #[inline(always)]
    pub fn totals<I: Isa>(&self, isa: I, piece: &Piece, words: &[u32]) -> I::Bits {
        match self.has_half_scales {
            true => (isa.load_bits(&words[piece.scales_start..]) & 0xffff) - 32768,
            false => isa.load_bits(
                &words[piece.scales_start + (1 + usize::from(self.has_zeros)) * self.width..],
            ),
        }
    }

    /// For each row and piece, the sum of the bytes less their `zero`.
    pub fn sum_rows(&self, left: Left, zero: u8, totals: &mut [u32]) {
        for (&corner, totals) in left.rows.iter().zip(totals.chunks_mut(self.pieces.len())) {
            for (Piece { quads, .. }, total) in self.pieces.iter().zip(totals) {
                let sums = quads.clone().map(|quad| {
                    let bytes = &left.bytes[(corner + left.depth[quad]) as usize..];
                    let own = bytes[..self.quads[quad].len()].iter();
                    own.map(|&it| i32::from(it) - i32::from(zero)).sum::<i32>()
                });
                *total = sums.sum::<i32>() as u32;
            }
        }
    }

    /// The panel of a group, a first column and a layer, for bytes whose zero point is `zero`.
    pub fn ready<'a, I: Isa>(
        &'a self,
        multiplier: Multiplier<I>,
        [group, column, layer]: [usize; 3],
        zero: u8,
        working: &'a mut [u32],
    ) -> Ready<'a> {
        let strip = self.strip(group, column);
        let (own, width) = (self.layers[layer].clone(), self.width);
        let (pieces, isa) = (&self.pieces[own.clone()], multiplier.isa);
        let (unpacked, rest) = working.split_at_mut(working.len() / 3);
        let (starts, rest) = rest.split_at_mut(rest.len() / 2);
        let widened = &mut rest[..if self.has_half_scales { pieces.len() * width } else { 0 }];
        isa.run(
            #[inline(always)]
            || {
                let minus_zero = u32::from(zero).wrapping_neg();
                for (piece, scales) in pieces.iter().zip(widened.chunks_exact_mut(width)) {
                    for (at, scales) in
                        (0..).step_by(I::LANES).zip(scales.chunks_exact_mut(I::LANES))
                    {
                        self.scales(isa, piece, &strip[at..]).to_bits().store_slice(scales);
                    }
                }
                for (piece, starts) in pieces.iter().zip(starts.chunks_exact_mut(width)) {
                    let (words, count) = (&strip[piece.start..], piece.quads.len());
                    let first = (piece.quads.start - pieces[0].quads.start) * width;
                    for (at, starts) in
                        (0..).step_by(I::LANES).zip(starts.chunks_exact_mut(I::LANES))
                    {
                        let totals = match self.has_nibbles {
                            true => self.unpack(
                                multiplier,
                                &words[at..],
                                count / 2,
                                &mut unpacked[first + at..],
                            ),
                            false => self.totals(isa, piece, &strip[at..]),
                        };
                        (totals * minus_zero).store_slice(starts);
                    }
                }
            },
        );
        let end = self.pieces.get(own.end).map_or(self.strip_words, |it| it.start);
        let ahead = &strip[end..];
        Ready {
            width,
            pieces,
            is_last: own.end == self.pieces.len(),
            has_offsets: self.has_offsets,
            piece_counts: [own.start, self.pieces.len()],
            strip,
            unpacked,
            starts,
            widened,
            has_nibbles: self.has_nibbles,
            ahead: &ahead[..ahead.len().min(end - pieces[0].start)],
        }
    }

    /// One vector of a piece's columns becomes signed bytes. Returns their sums.
    #[inline(always)]
    fn unpack<I: Isa>(
        &self,
        multiplier: Multiplier<I>,
        words: &[u32],
        pairs: usize,
        unpacked: &mut [u32],
    ) -> I::Bits {
        let (isa, width) = (multiplier.isa, self.width);
        let zeros = match self.has_zeros {
            true => isa.load_bits(&words[(pairs + 1) * width..]),
            false => isa.splat_bits(8),
        };
        // Counted from 128, no byte borrows from the next.
        let shift = (isa.splat_bits(128) - zeros) * EACH_BYTE;
        let mut totals = isa.splat_bits(0);
        for pair in 0..pairs {
            let both = isa.load_bits(&words[pair * width..]);
            let (low, high) = (both & (15 * EACH_BYTE), (both >> 4) & (15 * EACH_BYTE));
            for (at, nibbles) in [(2 * pair, low), (2 * pair + 1, high)] {
                let signed = (nibbles + shift) ^ (128 * EACH_BYTE);
                signed.store_slice(&mut unpacked[at * width..][..I::LANES]);
            }
            totals = isa.dot(totals, isa.splat_bits(EACH_BYTE), low + high);
        }
        totals - zeros * (8 * pairs as u32)
    }
}
