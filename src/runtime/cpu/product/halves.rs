//! Constant weights of f16 or bf16, which stay that small and are widened as they are used.
//!
//! A *word* holds a column's weights from two neighbouring rows. A strip of columns is its rows of
//! words, in order.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use fearless_simd::prelude::*;

use super::panels::Panels;
use super::tile::{Ahead, Sink, load_bias};
use super::{Finish, Left, Target};
use crate::runtime::cpu::constants::{RELEASED_TOGETHER, Workshop};
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::math::from_f16;
use crate::runtime::cpu::memory::Block;
use crate::runtime::tensor::{DType, Tensor, mapping};

pub struct Halves<I> {
    pub panels: Panels<I>,
    words: Arc<Block>,
    strip_words: usize,
    is_f16: bool,
}

impl<I: Isa> Halves<I> {
    /// `None` unless the matrix `weights` is stored so.
    pub fn new(isa: I, weights: &Tensor, workshop: &mut Workshop) -> Result<Option<Self>> {
        let Some((dtype, bytes)) = weights.coded().and_then(|it| it.halves()) else {
            return Ok(None);
        };
        let (layout, halves) = (weights.layout(), bytes.as_chunks::<2>().0);
        let ([depth, columns], [down, across]) =
            ([layout.shape[0], layout.shape[1]], [layout.strides[0], layout.strides[1]]);
        let panels = Panels::new(isa, depth, columns);
        let (width, strips) = (panels.width(), panels.columns().count());
        let strip_words = depth.div_ceil(2) * width;
        let words =
            workshop.form(weights, ("halves", [0; 2]), strips * strip_words, |team, all| {
                team.deal((strips, 4 * all.len()), [all], |ours, [words], _| {
                    let mut kept = layout.offset + ours.start * width * across;
                    for (strip, words) in ours.zip(words.chunks_mut(strip_words)) {
                        let words: &mut [[[u8; 2]; 2]] = bytemuck::cast_slice_mut(words);
                        let (first, count) = (
                            layout.offset + strip * width * across,
                            width.min(columns - strip * width),
                        );
                        for (pair, words) in words.chunks_exact_mut(width).enumerate() {
                            let (row, is_whole) =
                                (&halves[first + 2 * pair * down..], 2 * pair + 1 < depth);
                            for (lane, word) in words[..count].iter_mut().enumerate() {
                                let next =
                                    if is_whole { row[lane * across + down] } else { [0; 2] };
                                *word = [row[lane * across], next];
                            }
                        }
                        if first - kept > RELEASED_TOGETHER {
                            mapping::release(halves[kept..first].as_flattened());
                            kept = first;
                        }
                    }
                });
            })?;
        Ok(Some(Self { panels, words, strip_words, is_f16: dtype == DType::F16 }))
    }

    /// A panel may start and end in the middle of a word.
    pub fn working_floats(&self) -> usize {
        (self.panels.depth() + 2) * self.panels.width()
    }

    /// As [`Panels::multiply_packed`].
    pub fn multiply(
        &self,
        left: Left,
        columns: Range<usize>,
        (target, finish): (&mut Target, Finish),
        working: &mut [f32],
    ) {
        let (panels, width) = (&self.panels, self.panels.width());
        for column in columns.step_by(width) {
            let words = &self.words.floats()[column / width * self.strip_words..];
            if left.rows.len() == 1 {
                let whole = Panels { panel: [panels.shape[0], width], ..*panels };
                let multiply = match width / I::LANES {
                    1 => Self::multiply_row::<1>,
                    2 => Self::multiply_row::<2>,
                    3 => Self::multiply_row::<3>,
                    _ => Self::multiply_row::<4>,
                };
                multiply(
                    self,
                    left,
                    bytemuck::cast_slice(words),
                    whole.aim([0, column], target, finish),
                );
                continue;
            }
            for row in panels.layers() {
                let end = panels.shape[0].min(row + panels.depth()).div_ceil(2) * width;
                let (own, next) = (&words[row / 2 * width..end], &words[end..]);
                self.widen_rows(bytemuck::cast_slice(own), working);
                let panel =
                    (&working[row % 2 * width..], Ahead(&next[..own.len().min(next.len())]));
                panels.multiply(left, [row, column], panel, target, finish);
            }
        }
    }

    /// The earlier row's weights, and the later one's.
    #[inline(always)]
    fn widen(&self, words: &[u32]) -> [I::Vector; 2] {
        let words = self.panels.isa.load_bits(words);
        let (low, high) = (words << 16, words & 0xffff_0000);
        match self.is_f16 {
            true => [from_f16(self.panels.isa, low), from_f16(self.panels.isa, high)],
            false => [I::Vector::from_bits(low), I::Vector::from_bits(high)],
        }
    }

    fn widen_rows(&self, words: &[u32], panel: &mut [f32]) {
        let (isa, width) = (self.panels.isa, self.panels.width());
        isa.run(
            #[inline(always)]
            || {
                for (words, rows) in
                    words.chunks_exact(width).zip(panel.chunks_exact_mut(2 * width))
                {
                    for at in (0..width).step_by(I::LANES) {
                        let [low, high] = self.widen(&words[at..]);
                        isa.store(low, &mut rows[at..]);
                        isa.store(high, &mut rows[width + at..]);
                    }
                }
            },
        );
    }

    /// Each weight is used once, so none goes through a panel.
    fn multiply_row<const VECTORS: usize>(
        &self,
        left: Left,
        words: &[u32],
        (mut target, columns, finish): (Target, usize, Finish),
    ) {
        let (isa, values) = (self.panels.isa, &left.values[left.rows[0] as usize..]);
        isa.run(
            #[inline(always)]
            move || {
                let (mut even, mut odd) =
                    (load_bias::<I, VECTORS>(isa, finish), [isa.splat(0.0); VECTORS]);
                for (pair, words) in
                    left.depth.chunks(2).zip(words.chunks_exact(VECTORS * I::LANES))
                {
                    isa.stream(words);
                    let first = isa.splat(values[pair[0] as usize]);
                    let second =
                        isa.splat(if let [_, at] = *pair { values[at as usize] } else { 0.0 });
                    for vector in 0..VECTORS {
                        let [low, high] = self.widen(&words[vector * I::LANES..]);
                        even[vector] = first.mul_add(low, even[vector]);
                        odd[vector] = second.mul_add(high, odd[vector]);
                    }
                }
                for vector in 0..VECTORS {
                    even[vector] += odd[vector];
                }
                let starts = &target.rows[..1];
                let sink = Sink::new(&mut target, starts[0] as usize, columns, finish);
                // SAFETY: the sink was made for this very row, and its target is borrowed.
                unsafe { sink.store::<I, 1, VECTORS>(isa, [even], starts) };
            },
        );
    }
}
