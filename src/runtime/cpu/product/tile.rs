//! Multiplies by one panel, a tile of sums in registers at a time, and stores the sums.

use super::{Finish, Left, Target, largest};
use crate::runtime::cpu::isa::Isa;

/// The panel that comes next, if it is worth fetching ahead.
#[derive(Clone, Copy, Default)]
pub struct Ahead<'a>(pub(super) &'a [f32]);

/// Multiplies all of `left` by one panel, in tiles of `ROWS` × `VECTORS`.
pub fn sweep<I: Isa, const ROWS: usize, const VECTORS: usize>(
    isa: I,
    left: Left,
    (panel, ahead): (&[f32], Ahead),
    mut target: Target,
    columns: usize,
    finish: Finish,
) {
    isa.run(
        #[inline(always)]
        move || {
            let (rows, depth) = (left.rows.len(), left.depth.len());
            assert!(
                rows == 0
                    || depth == 0
                    || largest(left.rows) + largest(left.depth) < left.values.len()
            );
            assert!(depth * VECTORS * I::LANES <= panel.len());
            let target_rows = &target.rows[..rows];
            let sink = Sink::new(&mut target, largest(target_rows), columns, finish);
            let bias = load_bias::<I, VECTORS>(isa, finish);
            // The tiles share the fetching between their steps, at most a line at each.
            let fetch_bytes =
                size_of_val(ahead.0).div_ceil((rows.div_ceil(ROWS) * depth).max(1)).min(64);
            let (mut done, mut fetched) = (0, ahead.0.as_ptr().cast::<u8>());
            if ahead.0.is_empty() {
                fetched = panel.as_ptr().cast();
            }
            macro_rules! tile {
                ($height:expr) => {{
                    let (left, target_rows) = (
                        Left { rows: &left.rows[done..][..$height], ..left },
                        &target_rows[done..][..$height],
                    );
                    // SAFETY: the offsets, the panel and the sink were checked above.
                    unsafe {
                        let tile = multiply_tile::<I, { $height }, VECTORS>(
                            isa,
                            left,
                            panel,
                            bias,
                            (fetched, fetch_bytes),
                        );
                        sink.store(isa, tile, target_rows);
                    }
                    (done, fetched) = (done + $height, fetched.wrapping_add(depth * fetch_bytes));
                }};
            }
            while done < rows {
                match rows - done {
                    1 => tile!(1),
                    2 => tile!(2),
                    // A last tile of one row would wait on its own sums.
                    rest if rest < ROWS || rest == ROWS + 1 => tile!(3),
                    _ => tile!(ROWS),
                }
            }
        },
    );
}

/// Where rows of sums go, and what happens to them on the way.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    result: *mut f32,
    residual: Option<*const f32>,
    columns: usize,
    finish: Finish<'a>,
}

impl<'a> Sink<'a> {
    /// For rows that start at `furthest` or before.
    #[inline(always)]
    pub fn new(target: &mut Target, furthest: usize, columns: usize, finish: Finish<'a>) -> Self {
        let residual =
            (!target.residual.is_empty()).then(|| target.residual[..furthest + columns].as_ptr());
        Self { result: target.canvas.reach(furthest + columns), residual, columns, finish }
    }

    /// # Safety
    /// None of `starts` may be further than the sink was made for, and its target must be live.
    #[inline(always)]
    pub unsafe fn store<I: Isa, const ROWS: usize, const VECTORS: usize>(
        self,
        isa: I,
        tile: [[I::Vector; VECTORS]; ROWS],
        starts: &[u32],
    ) {
        let starts = &starts[..ROWS];
        if self.columns < VECTORS * I::LANES {
            let spilled = tile;
            // SAFETY: the caller's promise.
            return unsafe { self.store_narrow(isa, spilled.as_flattened(), starts) };
        }
        // Row by row, since rows may overlap.
        for (mut sums, &start) in tile.into_iter().zip(starts) {
            for addend in
                [self.finish.accumulate.then_some(self.result.cast_const()), self.residual]
            {
                let Some(addend) = addend else { continue };
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *sum += unsafe { isa.read(addend.add(start as usize + index * I::LANES)) };
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    isa.write(
                        self.finish.clamped(isa, sum),
                        self.result.add(start as usize + index * I::LANES),
                    )
                };
            }
        }
    }

    /// # Safety
    /// As for [`Self::store`].
    #[inline(never)]
    unsafe fn store_narrow<I: Isa>(self, isa: I, tile: &[I::Vector], starts: &[u32]) {
        isa.run(
            #[inline(always)]
            move || {
                for (sums, &start) in tile.chunks_exact(tile.len() / starts.len()).zip(starts) {
                    for (&sum, column) in sums.iter().zip((0..self.columns).step_by(I::LANES)) {
                        let (at, lanes) = (start as usize + column, self.columns - column);
                        // SAFETY: the caller's promise, and no two of these slices live at once.
                        let out =
                            unsafe { std::slice::from_raw_parts_mut(self.result.add(at), lanes) };
                        let mut sum =
                            if self.finish.accumulate { sum + isa.load(out) } else { sum };
                        if let Some(residual) = self.residual {
                            // SAFETY: the caller's promise.
                            sum += isa.load(unsafe {
                                std::slice::from_raw_parts(residual.add(at), lanes)
                            });
                        }
                        isa.store(self.finish.clamped(isa, sum), out);
                    }
                }
            },
        );
    }
}

#[inline(always)]
pub fn load_bias<I: Isa, const VECTORS: usize>(isa: I, finish: Finish) -> [I::Vector; VECTORS] {
    let mut bias = [isa.splat(0.0); VECTORS];
    for (vector, values) in bias.iter_mut().zip(finish.bias.chunks(I::LANES)) {
        *vector = isa.load(values);
    }
    bias
}

/// Each step also prefetches at `fetched`, and moves that on by `fetch_bytes`.
///
/// # Safety
/// Every element of `left` must lie within its values, and `panel` must have a row per depth.
#[inline(always)]
unsafe fn multiply_tile<I: Isa, const ROWS: usize, const VECTORS: usize>(
    isa: I,
    left: Left,
    panel: &[f32],
    start: [I::Vector; VECTORS],
    (mut fetched, fetch_bytes): (*const u8, usize),
) -> [[I::Vector; VECTORS]; ROWS] {
    let mut rows = [left.values.as_ptr(); ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = row.wrapping_add(left.rows[index] as usize);
    }
    // Opaque pointers stay in registers of their own; otherwise each is summed anew at every step.
    let rows = std::hint::black_box(rows);
    let (mut sums, mut right) = ([start; ROWS], start);
    for (k, &offset) in left.depth.iter().enumerate() {
        isa.prefetch(fetched);
        fetched = fetched.wrapping_add(fetch_bytes);
        for (index, vector) in right.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *vector = unsafe { isa.read(panel.as_ptr().add((k * VECTORS + index) * I::LANES)) };
        }
        for (row, sums) in rows.iter().zip(&mut sums) {
            // SAFETY: the caller's promise.
            let factor = isa.splat(unsafe { *row.add(offset as usize) });
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = isa.multiply_add(factor, right, *sum);
            }
        }
    }
    sums
}
