//! Cuts the right matrix into panels, packs them, and takes a product through them in order.

use super::factor::Factor;
use super::tile::{Ahead, sweep};
use super::{Finish, Left, Target};
use crate::runtime::cpu::copy::Matrix;
use crate::runtime::cpu::isa::Isa;

/// Leaves a quarter of the smallest common L1 cache to the left matrix.
pub const PANEL_FLOATS: usize = 6 << 10;

/// How a right matrix of some shape is cut into panels.
#[derive(Clone, Copy)]
pub struct Panels<I> {
    pub(super) isa: I,
    pub(super) shape: [usize; 2],
    /// The depth and width of a whole panel.
    pub(super) panel: [usize; 2],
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
    pub(super) fn aim<'a>(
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
