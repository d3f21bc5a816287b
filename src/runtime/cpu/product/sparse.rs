//! Products whose left matrix is mostly zeros, as what passes through a ReLU is, in either direction.
//!
//! Each row's other elements go into a list, and only they are multiplied. A row of the result is
//! then a whole tile, so panels are wider and shallower than for dense products.

use fearless_simd::prelude::*;

use super::panels::{Corner, Panels};
use super::tile::{Sink, load_bias};
use super::{Finish, Left, Target, largest};
use crate::runtime::cpu::isa::Isa;

/// A panel of this depth stays in the L1 cache.
const DEPTH: usize = 64;
/// How many elements are looked at to judge a matrix.
const PROBES: usize = 128;

/// The offset of a row in a panel, and the bits of its factor.
type Entry = [u32; 2];

#[derive(Clone, Copy, PartialEq)]
pub enum Zeros {
    Skip,
    /// Zero times infinity is NaN, so zeros count against a panel that is not finite.
    Keep,
}

/// The elements of a left matrix that meet one layer of panels, row after row.
pub struct Lists<'a> {
    entries: &'a mut [Entry],
    ends: &'a mut [u32],
}

impl<'a> Lists<'a> {
    /// The sizes of the two areas that `rows` rows need.
    pub fn floats(rows: usize) -> [usize; 2] {
        [rows * DEPTH * 2, rows]
    }

    pub fn new(entries: &'a mut [f32], ends: &'a mut [f32]) -> Self {
        Self { entries: bytemuck::cast_slice_mut(entries), ends: bytemuck::cast_slice_mut(ends) }
    }
}

/// Whether lists would multiply `left` by this many vectors of columns sooner than tiles.
pub fn pays(left: Left, vectors: usize) -> bool {
    let (rows, depth) = (left.rows.len(), left.depth.len());
    if vectors < 12 || rows < 16 || depth < DEPTH / 2 {
        return false;
    }
    // A prime stride scatters the probes over the columns.
    let probe = |i: usize| left.rows[i * rows / PROBES] + left.depth[i * 7919 % depth];
    let filled = (0..PROBES).filter(|&i| left.values[probe(i) as usize] != 0.0).count();
    // Measured: a listed element costs 1.4 times a tile's, and listing as much as 3 vectors.
    1.4 * filled as f32 / PROBES as f32 + 3.0 / (vectors as f32) < 0.95
}

impl<I: Isa> Panels<I> {
    pub fn for_lists(isa: I, [depth, columns]: [usize; 2]) -> Self {
        let vectors = columns.div_ceil(I::LANES);
        let width = if vectors.div_ceil(7) == vectors.div_ceil(8) { 7 } else { 8 };
        let layers = depth.div_ceil(DEPTH).max(1);
        Self {
            isa,
            shape: [depth, columns],
            panel: [depth.div_ceil(layers).max(1), width * I::LANES],
        }
    }

    /// Lists what meets the layer that starts at `row`.
    pub fn list(&self, left: Left, row: usize, zeros: Zeros, lists: &mut Lists) {
        let depth = &left.depth[row..self.shape[0].min(row + self.panel[0])];
        assert!(largest(left.rows) + largest(depth) < left.values.len());
        let (mut count, width) = (0, self.width() as u32);
        // Without its sign, only a zero's bits are below 1.
        let least = u32::from(zeros == Zeros::Skip);
        for (&start, end) in left.rows.iter().zip(&mut *lists.ends) {
            let (list, mut length) = (&mut lists.entries[count..][..depth.len()], 0);
            for (k, &offset) in depth.iter().enumerate() {
                // SAFETY: the offsets were checked above, and `length` is at most `k`.
                unsafe {
                    let bits =
                        left.values.get_unchecked(start as usize + offset as usize).to_bits();
                    // Writing regardless costs less than a branch that cannot be predicted.
                    *list.get_unchecked_mut(length) = [k as u32 * width, bits];
                    length += usize::from(bits << 1 >= least);
                }
            }
            count += length;
            *end = count as u32;
        }
    }

    pub fn is_finite(&self, panel: &[f32]) -> bool {
        self.isa.run(
            #[inline(always)]
            || {
                panel.iter().fold(0, |most, x| most.max(x.to_bits() << 1))
                    < f32::INFINITY.to_bits() << 1
            },
        )
    }

    /// As [`Self::multiply`], for the lists that [`Self::list`] made of this panel's layer.
    ///
    /// # Safety
    /// `lists` must have been filled by these panels, for as many rows as `target` has.
    pub unsafe fn multiply_lists(
        &self,
        lists: &Lists,
        corner: Corner,
        panel: &[f32],
        target: &mut Target,
        finish: Finish,
    ) {
        assert!(panel.len() >= self.panel_floats());
        let (target, columns, finish) = self.aim(corner, target, finish);
        let sweep = if self.width() == 7 * I::LANES { sweep::<I, 7> } else { sweep::<I, 8> };
        // SAFETY: by the caller's promise, each entry is the start of a row of a whole panel.
        unsafe { sweep(self.isa, lists, panel, target, columns, finish) };
    }
}

/// # Safety
/// `VECTORS` vectors must lie in `panel` at the offset of each entry.
unsafe fn sweep<I: Isa, const VECTORS: usize>(
    isa: I,
    lists: &Lists,
    panel: &[f32],
    mut target: Target,
    columns: usize,
    finish: Finish,
) {
    isa.run(
        #[inline(always)]
        || {
            let furthest = largest(target.rows);
            let sink = Sink::new(&mut target, furthest, columns, finish);
            let (bias, mut start) = (load_bias::<I, VECTORS>(isa, finish), 0);
            for (&target_row, &end) in target.rows.iter().zip(&*lists.ends) {
                let mut sums = bias;
                for &[offset, factor] in &lists.entries[start..end as usize] {
                    let factor = isa.splat(f32::from_bits(factor));
                    let row = panel.as_ptr().wrapping_add(offset as usize);
                    for (index, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: the caller's promise.
                        *sum = factor.mul_add(unsafe { isa.read(row.add(index * I::LANES)) }, *sum);
                    }
                }
                start = end as usize;
                // SAFETY: the sink was made for the furthest of these rows.
                unsafe { sink.store(isa, [sums], &[target_row]) };
            }
        },
    );
}
