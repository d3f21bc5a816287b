//! Products with constant weights, whose panels are packed once.
//!
//! Weights stream from main memory, so each panel is fetched while the one before it is used.

use std::ops::Range;

use super::panels::Panels;
use super::tile::Ahead;
use super::{Finish, Left, Target};
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::team::{Team, share};

/// The part of the left matrix that is used again for every panel must stay in the L2 cache.
const LEFT_FLOATS: usize = 100 << 10;

/// A matrix as a file holds it, which may be unaligned. Element `(k, n)` is at
/// `rows[k] + n × column_stride`.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub values: &'a [[u8; 4]],
    pub rows: &'a [usize],
    pub column_stride: usize,
}

impl<I: Isa> Panels<I> {
    /// `packed` must be zeroed.
    pub fn pack_stored(&self, team: &mut Team, stored: Stored, packed: &mut [f32]) {
        let (layers, width) = (self.layers().count(), self.width());
        team.deal(
            (packed.len() / self.panel_floats(), packed.len()),
            [packed],
            |ours, [panels], _| {
                for (index, panel) in ours.zip(panels.chunks_mut(self.panel_floats())) {
                    let (rows, first) =
                        (&stored.rows[index % layers * self.depth()..], index / layers * width);
                    let (rows, columns) =
                        (&rows[..rows.len().min(self.depth())], width.min(self.shape[1] - first));
                    let values = &stored.values[first * stored.column_stride..];
                    if stored.column_stride == 1 {
                        for (to, &row) in panel.chunks_mut(width).zip(rows) {
                            bytemuck::cast_slice_mut(&mut to[..columns])
                                .copy_from_slice(&values[row..][..columns]);
                        }
                        continue;
                    }
                    for column in 0..columns {
                        let values = &values[column * stored.column_stride..];
                        for (to, &row) in panel.chunks_exact_mut(width).zip(rows) {
                            to[column] = f32::from_ne_bytes(values[row]);
                        }
                    }
                }
            },
        );
    }

    /// Computes `columns` of the product, which start at a panel's edge. `target` is for all columns.
    /// `next` is what will be multiplied afterwards.
    pub fn multiply_packed(
        &self,
        left: Left,
        [packed, next]: [&[f32]; 2],
        columns: Range<usize>,
        target: &mut Target,
        finish: Finish,
    ) {
        let (layers, floats) = (self.layers().count(), self.panel_floats());
        let passes = (left.rows.len() * self.shape[0]).div_ceil(LEFT_FLOATS).clamp(1, layers);
        let strips =
            columns.start / self.width()..columns.end.min(self.shape[1]).div_ceil(self.width());
        let in_pass = |pass| {
            strips
                .clone()
                .flat_map(move |strip| share(layers, pass, passes).map(move |layer| (strip, layer)))
        };
        let mut order = (0..passes).flat_map(in_pass).peekable();
        while let Some((strip, layer)) = order.next() {
            let ahead = match order.peek() {
                Some((strip, layer)) => &packed[(strip * layers + layer) * floats..],
                None => next.get(strips.start * layers * floats..).unwrap_or_default(),
            };
            let (corner, panel) = (
                [layer * self.depth(), strip * self.width()],
                &packed[(strip * layers + layer) * floats..][..floats],
            );
            self.multiply(
                left,
                corner,
                (panel, Ahead(&ahead[..floats.min(ahead.len())])),
                target,
                finish,
            );
        }
    }

    /// As [`region`].
    pub fn region(
        &self,
        rows: usize,
        enough_rows: usize,
        part: usize,
        parts: usize,
    ) -> [Range<usize>; 2] {
        region(rows, [self.shape[1], self.width()], enough_rows, part, parts)
    }
}

/// The rows and columns of a product that fall to `part`, in whole strips of `width`. Parts that
/// share columns each read those weights, which takes `enough_rows` to repay.
pub fn region(
    rows: usize,
    [columns, width]: [usize; 2],
    enough_rows: usize,
    part: usize,
    parts: usize,
) -> [Range<usize>; 2] {
    let strips = columns.div_ceil(width);
    let ways = || (1..=parts).filter(|&down| parts.is_multiple_of(down) && parts / down <= strips);
    let down = ways().rfind(|down| rows >= down * enough_rows).or(ways().next()).unwrap_or(parts);
    let ours = share(strips, part % (parts / down), parts / down);
    [share(rows, part / (parts / down), down), ours.start * width..columns.min(ours.end * width)]
}
