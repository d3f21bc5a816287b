//! Coded weights as the right factor of a product, which kernels pack a column at a time.

use std::ops::Range;

use super::code::read_bits;
use super::{Coded, Layout, Scales, mapping};

/// Where an element's code and scale are, or how far they are from another's.
#[derive(Clone, Copy, Default)]
struct Place {
    code: usize,
    scale: usize,
}

pub struct CodedMatrix<'a> {
    pub coded: &'a Coded,
    /// From the top of a column.
    rows: Vec<Place>,
    columns: Vec<Place>,
    blocks: Vec<Range<usize>>,
    /// Whether a column's codes lie side by side.
    is_run: bool,
}

#[derive(Default)]
pub struct CodedColumn {
    /// One for each row.
    pub codes: Vec<u8>,
    /// For each of the [blocks](CodedMatrix::blocks), with its zero point.
    pub scales: Vec<(f32, i32)>,
}

impl Coded {
    /// The first axis of `layout` runs along the columns and the others down the rows. `None` if the
    /// view mixes the two within one stored axis, if the codes are wider than a byte, or if they
    /// are packed and a column is not whole blocks.
    pub fn matrix(&self, layout: &Layout) -> Option<CodedMatrix<'_>> {
        (self.bits <= 8 && layout.count() > 0).then_some(())?;
        let strides = Layout::row_major(self.shape()).strides;
        let places = |part: Layout| {
            let mut varied = 0_u32;
            let places = part.positions().map(|code| {
                for (axis, (stride, size)) in strides.iter().zip(self.shape()).enumerate() {
                    let moves = code / stride % size != layout.offset / stride % size;
                    varied |= u32::from(moves) << axis;
                }
                Place { code, scale: self.block_at(code).0 }
            });
            (Vec::from_iter(places), varied)
        };
        let across = (1..layout.shape.len()).fold(layout.clone(), |it, axis| it.sliced(axis, 0, 1));
        let ((mut rows, down), (columns, across)) =
            (places(layout.sliced(0, 0, 1)), places(across));
        let (top, mut end) = (rows[0], 0);
        for row in &mut rows {
            *row = Place { code: row.code - top.code, scale: row.scale.wrapping_sub(top.scale) };
        }
        let blocks = rows.chunk_by(|a, b| a.scale == b.scale).map(|run| {
            end += run.len();
            end - run.len()..end
        });
        let is_run = rows.iter().enumerate().all(|(index, it)| it.code == index);
        let is_readable = match self.scales {
            Scales::Packed(packing) => {
                let mut edges = columns.iter().map(|it| it.code).chain([rows.len()]);
                is_run && edges.all(|it| it.is_multiple_of(packing.length))
            }
            _ => true,
        };
        let blocks = blocks.collect();
        (down & across == 0 && is_readable).then_some(CodedMatrix {
            coded: self,
            rows,
            columns,
            blocks,
            is_run,
        })
    }
}

impl CodedMatrix<'_> {
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.columns.len()]
    }

    /// The runs of rows that share their scales.
    pub fn blocks(&self) -> Vec<Range<usize>> {
        self.blocks.clone()
    }

    /// Gives back the pages of some columns' codes, if each is a run and they are mapped.
    pub fn release(&self, columns: Range<usize>) {
        let [first, last] = [columns.start, columns.end - 1].map(|it| self.columns[it].code);
        let offset_bytes = |number: usize| match self.coded.scales {
            Scales::Packed(packing) => number / packing.length * packing.size_bytes,
            _ => number * self.coded.bits / 8,
        };
        if self.is_run && first < last {
            mapping::release(&self.coded.codes[offset_bytes(first)..offset_bytes(last)]);
        }
    }

    pub fn read(&self, column: usize, CodedColumn { codes, scales }: &mut CodedColumn) {
        let (coded, top, count) = (self.coded, self.columns[column], self.rows.len());
        let (stored, bits) = (&coded.codes[..], coded.bits);
        codes.clear();
        scales.clear();
        if let Scales::Packed(packing) = coded.scales {
            return packing.each(stored, top.code..top.code + count, |it| {
                it.absorb_offsets(packing);
                let levels = it.levels[..packing.length].iter();
                codes.extend(levels.map(|&level| level as u8 & (u8::MAX >> (8 - bits))));
                scales
                    .extend(it.scales[..packing.length / packing.group].iter().map(|&it| (it, 0)));
            });
        }
        let places = self.rows.iter().map(|row| top.code + row.code);
        match bits {
            8 if self.is_run => codes.extend_from_slice(&stored[top.code..][..count]),
            4 if self.is_run && (top.code | count).is_multiple_of(2) => {
                codes.resize(count, 0);
                for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(&stored[top.code / 2..])
                {
                    *pair = [byte & 15, byte >> 4];
                }
            }
            8 => codes.extend(places.map(|at| stored[at])),
            4 => codes.extend(places.map(|at| stored[at / 2] >> (at % 2 * 4) & 15)),
            _ => codes.extend(places.map(|at| read_bits(stored, at * bits, bits))),
        }
        let own = self.blocks.iter().map(|it| top.scale.wrapping_add(self.rows[it.start].scale));
        scales.extend(own.map(|which| (coded.scale(which), coded.zero_point(which))));
    }
}
