//! The one multiplication kernel, under matrix products, convolutions and their gradients.
//!
//! The right matrix is packed into *panels* a few vectors wide and shallow enough to stay in the L1
//! cache. The left one is read where it lies, through tables of offsets: to this kernel a transposed
//! matrix and the patches of an image look alike. A *tile* of the result is held in registers.

mod factor;
pub mod halves;
pub mod packed;
pub mod sparse;
pub mod weights;

pub use factor::Factor;

use super::copy::Matrix;
use super::isa::Isa;
use super::math;
use super::memory::{Canvas, Operands};
use crate::runtime::program::Epilogue;

/// Leaves a quarter of the smallest common L1 cache to the left matrix.
const PANEL_FLOATS: usize = 6 << 10;
/// A multiple of the height of every tile.
pub const TILE_ROWS: usize = 24;
/// This many rows, one panel deep, stay in the L2 cache while the panels pass over them.
pub const BLOCK_ROWS: usize = 11 * TILE_ROWS;
/// This many rows keep a core busy while it streams weights from memory.
pub const ENOUGH_ROWS: usize = 2 * TILE_ROWS;

/// The offsets of `count` things that lie `stride` apart.
pub fn offsets(count: usize, stride: usize) -> Vec<u32> {
    (0..count).map(|index| (index * stride) as u32).collect()
}

/// Element `(i, k)` is `values[rows[i] + depth[k]]`.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub values: &'a [f32],
    pub rows: &'a [u32],
    pub depth: &'a [u32],
}

/// Row `i` of the result starts at `rows[i]`. Rows may overlap when accumulating.
pub struct Target<'a> {
    pub canvas: Canvas<'a>,
    pub rows: &'a [u32],
    /// To be added: laid out as the canvas is, or empty.
    pub residual: &'a [f32],
}

impl<'a> Target<'a> {
    pub fn new(canvas: Canvas<'a>, rows: &'a [u32]) -> Self {
        Self { canvas, rows, residual: &[] }
    }

    pub fn skip(&mut self, count: usize) -> Target<'_> {
        Target {
            canvas: self.canvas.skip(count),
            rows: self.rows,
            residual: self.residual.get(count..).unwrap_or_default(),
        }
    }
}

/// The panel that comes next, if it is worth fetching ahead.
#[derive(Clone, Copy, Default)]
pub struct Ahead<'a>(&'a [f32]);

/// What becomes of a product as it is stored, in this order.
#[derive(Clone, Copy, Default)]
pub struct Finish<'a> {
    /// Adds what the target holds.
    pub accumulate: bool,
    /// One per column, or empty.
    pub bias: &'a [f32],
    pub clamp: Option<[f32; 2]>,
}

impl<'a> Finish<'a> {
    /// Also returns the residual, or nothing.
    pub fn of(epilogue: Epilogue, operands: &Operands<'a>) -> (Self, &'a [f32]) {
        let bias = if epilogue.bias { operands.input(2) } else { &[] };
        (
            Self { accumulate: false, bias, clamp: epilogue.clamp },
            if epilogue.residual { operands.last_input() } else { &[] },
        )
    }

    /// For the columns from `column` on.
    pub fn from(self, column: usize) -> Self {
        Self { bias: self.bias.get(column..).unwrap_or_default(), ..self }
    }

    #[inline(always)]
    pub fn clamped<I: Isa>(self, isa: I, sum: I::Vector) -> I::Vector {
        match self.clamp {
            Some([low, high]) => math::clamp(isa, sum, low, high),
            None => sum,
        }
    }
}

/// How a right matrix of some shape is cut into panels.
#[derive(Clone, Copy)]
pub struct Panels<I> {
    isa: I,
    shape: [usize; 2],
    /// The depth and width of a whole panel.
    panel: [usize; 2],
}

/// One panel: its first row and column in the right matrix.
pub type Corner = [usize; 2];

/// How many of `columns` a tile should take.
pub fn strip_width<I: Isa>(columns: usize) -> usize {
    let vectors = columns.div_ceil(I::LANES);
    // Each width with the cost of one vector at that width: narrow tiles wait on their loads.
    let widths: &[(usize, usize)] = match I::REGISTERS {
        32 => &[(4, 20), (3, 20), (2, 21), (1, 36)],
        _ => &[(2, 20), (3, 21), (1, 36)],
    };
    let best = widths.iter().min_by_key(|(width, cost)| vectors.next_multiple_of(*width) * cost);
    best.map_or(1, |&(width, _)| width) * I::LANES
}

impl<I: Isa> Panels<I> {
    pub fn new(isa: I, depth: usize, columns: usize) -> Self {
        let width = strip_width::<I>(columns);
        let layers = depth.div_ceil((PANEL_FLOATS / width).max(128)).max(1);
        Self { isa, shape: [depth, columns], panel: [depth.div_ceil(layers).max(1), width] }
    }

    /// The same cut, of fewer columns.
    pub fn narrowed(self, columns: usize) -> Self {
        Self { shape: [self.shape[0], columns], ..self }
    }

    /// As [`Self::multiply_all`], by only the first rows and columns of what was packed.
    pub fn multiply_first(
        &self,
        shape: [usize; 2],
        left: Left,
        packed: &[f32],
        mut target: Target,
    ) {
        let part = Self { shape, ..*self };
        for corner in part.corners() {
            let panel = (&packed[self.place(corner)..], Ahead::default());
            part.multiply(left, corner, panel, &mut target, Finish::default());
        }
    }

    pub fn depth(&self) -> usize {
        self.panel[0]
    }

    pub fn width(&self) -> usize {
        self.panel[1]
    }

    pub fn panel_floats(&self) -> usize {
        self.panel[0] * self.panel[1]
    }

    pub fn total_floats(&self) -> usize {
        self.layers().count() * self.columns().count() * self.panel_floats()
    }

    /// The first row of each layer of panels. Even an empty product has one, to store its zeros.
    pub fn layers(&self) -> impl Iterator<Item = usize> + use<I> {
        (0..self.shape[0].max(1)).step_by(self.panel[0])
    }

    /// The first column of each panel in a layer.
    pub fn columns(&self) -> impl Iterator<Item = usize> + use<I> {
        (0..self.shape[1]).step_by(self.width())
    }

    /// Where element `(row, column)` lies once all is packed.
    pub fn place(&self, [row, column]: Corner) -> usize {
        let ([depth, width], layers) = (self.panel, self.shape[0].max(1).div_ceil(self.panel[0]));
        (column / width * layers + row / depth) * self.panel_floats()
            + row % depth * width
            + column % width
    }

    /// In the order in which they are packed.
    pub fn corners(&self) -> impl Iterator<Item = Corner> {
        self.columns().flat_map(|column| self.layers().map(move |row| [row, column]))
    }

    /// Returns the rows of `panel` that it has filled.
    pub fn pack<'a>(&self, right: Factor, corner: Corner, panel: &'a mut [f32]) -> &'a [f32] {
        let block = right.block(corner, self.panel);
        if block.shape()[1] < self.width() {
            // The surplus lanes are never stored, but subnormal leftovers in them would be slow.
            panel.fill(0.0);
        }
        block.decode(self.isa, panel, self.width());
        &panel[..block.shape()[0] * self.width()]
    }

    pub fn pack_all(&self, right: Matrix, packed: &mut [f32]) {
        for (corner, panel) in self.corners().zip(packed.chunks_mut(self.panel_floats())) {
            self.pack(Factor::Floats(right), corner, panel);
        }
    }

    pub fn multiply_all(&self, left: Left, packed: &[f32], mut target: Target, finish: Finish) {
        for (corner, panel) in self.corners().zip(packed.chunks(self.panel_floats())) {
            self.multiply(left, corner, (panel, Ahead::default()), &mut target, finish);
        }
    }

    /// The part of `target` that a panel adds to, its columns, and what the panel does of `finish`.
    fn aim<'a>(
        &self,
        [row, column]: Corner,
        target: &'a mut Target,
        finish: Finish<'a>,
    ) -> (Target<'a>, usize, Finish<'a>) {
        let is_last = row + self.panel[0] >= self.shape[0];
        let columns = self.width().min(self.shape[1] - column);
        let finish = Finish {
            accumulate: finish.accumulate || row > 0,
            bias: finish.bias.get(column..column + columns).filter(|_| is_last).unwrap_or_default(),
            clamp: finish.clamp.filter(|_| is_last),
        };
        let target = target.skip(column);
        (
            Target { residual: if is_last { target.residual } else { &[] }, ..target },
            columns,
            finish,
        )
    }

    /// Does one panel's share of the product. The layers of a column must come in order.
    pub fn multiply(
        &self,
        left: Left,
        corner: Corner,
        panel: (&[f32], Ahead),
        target: &mut Target,
        finish: Finish,
    ) {
        let layer = corner[0]..self.shape[0].min(corner[0] + self.panel[0]);
        let left = Left { depth: &left.depth[layer], ..left };
        let (target, columns, finish) = self.aim(corner, target, finish);
        let sweep = match self.width() / I::LANES {
            1 => sweep::<I, 8, 1>,
            2 if I::REGISTERS == 32 => sweep::<I, 8, 2>,
            3 if I::REGISTERS == 32 => sweep::<I, 8, 3>,
            4 if I::REGISTERS == 32 => sweep::<I, 6, 4>,
            2 => sweep::<I, 6, 2>,
            _ => sweep::<I, 4, 3>,
        };
        sweep(self.isa, left, panel, target, columns, finish);
    }
}

/// Multiplies all of `left` by one panel, in tiles of `ROWS` × `VECTORS`.
fn sweep<I: Isa, const ROWS: usize, const VECTORS: usize>(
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
struct Sink<'a> {
    result: *mut f32,
    residual: Option<*const f32>,
    columns: usize,
    finish: Finish<'a>,
}

impl<'a> Sink<'a> {
    /// For rows that start at `furthest` or before.
    #[inline(always)]
    fn new(target: &mut Target, furthest: usize, columns: usize, finish: Finish<'a>) -> Self {
        let residual =
            (!target.residual.is_empty()).then(|| target.residual[..furthest + columns].as_ptr());
        Self { result: target.canvas.reach(furthest + columns), residual, columns, finish }
    }

    /// # Safety
    /// None of `starts` may be further than the sink was made for, and its target must be live.
    #[inline(always)]
    unsafe fn store<I: Isa, const ROWS: usize, const VECTORS: usize>(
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
fn load_bias<I: Isa, const VECTORS: usize>(isa: I, finish: Finish) -> [I::Vector; VECTORS] {
    let mut bias = [isa.splat(0.0); VECTORS];
    for (vector, values) in bias.iter_mut().zip(finish.bias.chunks(I::LANES)) {
        *vector = isa.load(values);
    }
    bias
}

#[inline(always)]
pub fn largest(offsets: &[u32]) -> usize {
    offsets.iter().fold(0, |most, &offset| offset.max(most)) as usize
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
