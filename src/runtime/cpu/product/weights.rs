//! Constant weights, packed once as floats or, if they are quantized, as their codes.
//!
//! Codes become floats a panel at a time, so they take no more memory than in their file.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::packed::Stored;
use super::panels::{PANEL_FLOATS, Panels};
use super::tile::Ahead;
use super::{Finish, Left, Target};
use crate::runtime::cpu::constants::Workshop;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::memory::Block;
use crate::runtime::tensor::{CodedColumn, CodedMatrix, Layout, Tensor};

/// With shorter blocks, the scales would take nearly as much as floats.
const MIN_BLOCK: usize = 4;

pub struct Weights<I> {
    pub panels: Panels<I>,
    packed: Arc<Block>,
    codes: Option<Codes>,
}

/// How a strip of columns lies: for each block its scales and zero points, and then all the codes.
struct Codes {
    /// What each byte stands for. One of eight bits uses only the first.
    levels: Box<[[f32; 2]; 256]>,
    per_byte: usize,
    has_zero_points: bool,
    /// For each row.
    blocks: Vec<u32>,
    codes_start: usize,
    strip_floats: usize,
}

/// The matrix that `layout` makes of `weights`, if its codes are worth keeping.
fn as_codes<'a>(weights: &'a Tensor, layout: &Layout) -> Option<CodedMatrix<'a>> {
    let matrix = weights.coded()?.matrix(layout)?;
    (matrix.blocks().len() * MIN_BLOCK <= matrix.shape()[0]).then_some(matrix)
}

impl<I: Isa> Weights<I> {
    /// The first axis of `layout` runs along the columns of all the `groups`, and the rest down the rows.
    pub fn new(
        isa: I,
        (weights, layout): (&Tensor, &Layout),
        groups: usize,
        workshop: &mut Workshop,
    ) -> Result<Self> {
        let (columns, depth) = (layout.shape[0] / groups, layout.count() / layout.shape[0]);
        let (panels, form) = (Panels::new(isa, depth, columns), ("panels", [groups, 0]));
        let Some(matrix) = as_codes(weights, layout) else {
            let packed =
                workshop.form(weights, form, groups * panels.total_floats(), |team, all| {
                    let (bytes, column_stride) = (weights.stored_bytes(), layout.strides[0]);
                    let rows = Vec::from_iter(
                        layout.sliced(0, 0, 1).positions().map(|it| it - layout.offset),
                    );
                    for (group, packed) in all.chunks_mut(panels.total_floats()).enumerate() {
                        let values = &bytes.as_chunks().0[group * columns * column_stride..];
                        panels.pack_stored(
                            team,
                            Stored { values, rows: &rows, column_stride },
                            packed,
                        );
                    }
                })?;
            return Ok(Self { panels, packed, codes: None });
        };
        let (codes, strips) = (Codes::new(&matrix, panels.width()), panels.columns().count());
        let packed =
            workshop.form(weights, form, groups * strips * codes.strip_floats, |team, all| {
                team.deal((groups * strips, 16 * all.len()), [all], |ours, [packed], _| {
                    for (strip, packed) in ours.zip(packed.chunks_mut(codes.strip_floats)) {
                        let (start, first) =
                            (strip / strips * columns, strip % strips * panels.width());
                        let own = start + first..start + columns.min(first + panels.width());
                        codes.pack(&matrix, own, panels.width(), packed);
                    }
                });
            })?;
        Ok(Self { panels, packed, codes: Some(codes) })
    }

    pub fn working_floats(&self) -> usize {
        self.codes.as_ref().map_or(0, |_| PANEL_FLOATS.max(self.panels.panel_floats()))
    }

    /// As [`Panels::multiply_packed`], by the weights of one group.
    pub fn multiply(
        &self,
        left: Left,
        (group, columns): (usize, Range<usize>),
        (target, finish): (&mut Target, Finish),
        working: &mut [f32],
    ) {
        let (panels, packed) = (&self.panels, self.packed.floats());
        let Some(codes) = &self.codes else {
            let own = &packed[group * panels.total_floats()..];
            return panels.multiply_packed(
                left,
                [own, &own[panels.total_floats()..]],
                columns,
                target,
                finish,
            );
        };
        for column in columns.step_by(panels.width()) {
            let strip = group * panels.columns().count() + column / panels.width();
            for row in panels.layers() {
                let rows = row..codes.blocks.len().min(row + panels.depth());
                codes.decode(
                    panels.isa,
                    &packed[strip * codes.strip_floats..],
                    rows,
                    panels.width(),
                    working,
                );
                panels.multiply(left, [row, column], (working, Ahead::default()), target, finish);
            }
        }
    }
}

impl Codes {
    fn new(matrix: &CodedMatrix, width: usize) -> Self {
        let (coded, runs) = (matrix.coded, matrix.blocks());
        let (per_byte, has_zero_points) =
            (if coded.levels.len() <= 16 { 2 } else { 1 }, !coded.has_only_zero_point(0));
        let level = |code: usize| coded.levels.get(code).copied().unwrap_or(0.0);
        let levels = std::array::from_fn(|byte| match per_byte {
            2 => [level(byte & 15), level(byte >> 4)],
            _ => [level(byte), 0.0],
        });
        let codes_start = runs.len() * width * (1 + usize::from(has_zero_points));
        let blocks = runs.into_iter().zip(0..).flat_map(|(rows, block)| rows.map(move |_| block));
        Self {
            levels: levels.into(),
            per_byte,
            has_zero_points,
            blocks: blocks.collect(),
            codes_start,
            strip_floats: codes_start + (matrix.shape()[0] * width / per_byte).div_ceil(4),
        }
    }

    fn scales_start(&self, row: usize, width: usize) -> usize {
        self.blocks[row] as usize * width * (1 + usize::from(self.has_zero_points))
    }

    fn pack(&self, matrix: &CodedMatrix, columns: Range<usize>, width: usize, strip: &mut [f32]) {
        let (scales, codes) = strip.split_at_mut(self.codes_start);
        let codes: &mut [u8] = bytemuck::cast_slice_mut(codes);
        let mut column = CodedColumn::default();
        for (lane, index) in columns.enumerate() {
            matrix.read(index, &mut column);
            for (row, &code) in column.codes.iter().enumerate() {
                let at = row * width + lane;
                if self.per_byte == 2 {
                    codes[at / 2] |= code << (at % 2 * 4)
                } else {
                    codes[at] = code
                }
            }
            let blocks = scales.chunks_mut(width * (1 + usize::from(self.has_zero_points)));
            for (own, &(scale, zero)) in blocks.zip(&column.scales) {
                own[lane] = scale;
                if self.has_zero_points {
                    own[width + lane] = zero as f32;
                }
            }
        }
    }

    fn decode<I: Isa>(
        &self,
        isa: I,
        strip: &[f32],
        rows: Range<usize>,
        width: usize,
        panel: &mut [f32],
    ) {
        let codes: &[u8] = bytemuck::cast_slice(&strip[self.codes_start..]);
        let codes = &codes[rows.start * width / self.per_byte..rows.end * width / self.per_byte];
        let levels = codes.iter().map(|&byte| self.levels[usize::from(byte)]);
        match self.per_byte {
            2 => panel.as_chunks_mut().0.iter_mut().zip(levels).for_each(|(to, pair)| *to = pair),
            _ => panel.iter_mut().zip(levels).for_each(|(to, [level, _])| *to = level),
        }
        isa.run(
            #[inline(always)]
            || {
                for (row, values) in rows.zip(panel.chunks_exact_mut(width)) {
                    let scales = &strip[self.scales_start(row, width)..];
                    for (at, values) in
                        (0..).step_by(I::LANES).zip(values.chunks_exact_mut(I::LANES))
                    {
                        let zeros = if self.has_zero_points {
                            isa.load(&scales[width + at..])
                        } else {
                            isa.splat(0.0)
                        };
                        isa.store((isa.load(values) - zeros) * isa.load(&scales[at..]), values);
                    }
                }
            },
        );
    }
}
