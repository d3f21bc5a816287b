//! Products in bf16, on the kernels that are written for f32.
//!
//! A *pair* is two bf16 in the place of one f32, and one instruction multiplies two pairs and adds
//! both products. The axis that a product sums over is folded in half, each element of the first
//! half pairing with its place in the second. What is left looks like a product half as deep.

use anyhow::Result;

use super::isa::{Isa, Pairs};
use super::kernel::Kernel;
use super::memory::{self, Operands, Span};
use super::team::Team;
use crate::runtime::plan::Step;
use crate::runtime::program::Primitive;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::{Layout, Tensor};

/// The axis of each factor that a product sums over.
pub fn depth_axes(step: &Step) -> Option<[usize; 2]> {
    let rank = step.inputs.first()?.layout.shape.len();
    match step.primitive {
        Primitive::MatMul([None, None], _) => Some([rank - 1, rank - 2]),
        Primitive::Conv(conv, _) if conv.groups == 1 => Some([1, 1]),
        Primitive::ConvInputGrad(conv) if conv.groups == 1 && conv.pool.is_none() => Some([0, 1]),
        Primitive::ConvWeightGrad(conv) if conv.groups == 1 && conv.pool.is_none() => Some([0, 0]),
        _ => None,
    }
}

/// How one dense factor is folded: it is `runs` runs of `whole` floats, which each become `half`.
#[derive(Clone, Copy)]
pub struct Fold {
    runs: usize,
    whole: usize,
    half: usize,
}

impl Fold {
    /// With the layout of the result.
    pub fn new(layout: &Layout, axis: usize) -> Option<(Self, Layout)> {
        (layout.is_dense() && layout.shape[axis] > 1).then_some(())?;
        let (mut shape, inner) = (layout.shape.clone(), layout.strides[axis]);
        let whole = shape[axis] * inner;
        shape[axis] = shape[axis].div_ceil(2);
        Some((
            Self { runs: layout.count() / whole, whole, half: shape[axis] * inner },
            Layout::dense(&shape, &layout.order()),
        ))
    }

    fn floats(self) -> usize {
        self.runs * self.half
    }

    fn apply<I: Isa>(self, isa: Pairs<I>, team: &mut Team, from: &[f32], to: &mut [f32]) {
        let Self { whole, half, .. } = self;
        team.deal((to.len(), to.len() / 2), [to], |ours, [mut to], _| {
            isa.run(
                #[inline(always)]
                move || {
                    let (mut runs, mut start) =
                        (from[ours.start / half * whole..].chunks(whole), ours.start % half);
                    while let Some((run, pairs)) = runs
                        .next()
                        .zip(to.split_off_mut(..to.len().min(half - start)))
                        .filter(|it| !it.1.is_empty())
                    {
                        let (lows, highs) =
                            (&run[start..half], run.get(half + start..).unwrap_or_default());
                        for (pairs, at) in pairs.chunks_mut(I::LANES).zip((0..).step_by(I::LANES)) {
                            isa.store(
                                isa.pair(
                                    isa.load(&lows[at..]),
                                    isa.load(highs.get(at..).unwrap_or_default()),
                                ),
                                pairs,
                            );
                        }
                        start = 0;
                    }
                },
            );
        });
    }

    /// Of constant `weights`, whose fold has `layout`.
    pub fn constant<I: Isa>(
        self,
        isa: Pairs<I>,
        team: &mut Team,
        weights: &Tensor,
        layout: &Layout,
    ) -> Result<Tensor> {
        let floats = memory::aligned(weights.stored_bytes())?;
        ensure_room(self.floats() * size_of::<f32>())?;
        let mut pairs = vec![0.0_f32; self.floats()];
        self.apply(isa, team, bytemuck::cast_slice(&floats), &mut pairs);
        weights.release();
        Ok(Tensor::new(&[pairs.len()], pairs).view(layout.clone()))
    }
}

/// Folds the factors for a kernel that takes pairs.
pub struct Paired<I> {
    pub isa: Pairs<I>,
    /// `None` for a factor that the kernel does not read.
    pub folds: [Option<Fold>; 2],
    pub kernel: Box<dyn Kernel>,
}

impl<I: Isa> Kernel for Paired<I> {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        team.with_common(|team, common| {
            let mut areas = common.areas(self.folds.map(|it| it.map_or(0, Fold::floats)));
            for (side, (fold, area)) in self.folds.iter().zip(&mut areas).enumerate() {
                fold.iter().for_each(|it| it.apply(self.isa, team, operands.input(side), area));
            }
            let (given, outputs) = operands.into_spans();
            let mut inputs = [Span::over(&[]); 4];
            inputs[..given.len()].copy_from_slice(given);
            inputs[..2].copy_from_slice(&areas.map(|it| Span::over(bytemuck::cast_slice(it))));
            // SAFETY: they are this step's operands, but for two areas that nothing else has now.
            self.kernel.run(team, unsafe { Operands::new(&inputs[..given.len()], outputs) })
        })
    }
}
