//! Sums, products, maxima and minima over the middle axis of `[outer, length, inner]`.
//!
//! A long axis is reduced in *blocks*, and then the blocks' results are. That spreads the work over
//! the threads, and keeps rounding errors from growing with the length.

use anyhow::Result;
use fearless_simd::prelude::*;

use super::isa::Isa;
use super::kernel::Kernel;
use super::map::Map;
use super::math;
use super::memory::{Operands, Span};
use super::team::Team;
use crate::runtime::plan::{Plan, Step};
use crate::runtime::program::{Primitive, Reducer};
use crate::runtime::tensor::DType;

/// How many terms one lane takes before its result is set aside.
const BLOCK_TERMS: usize = 128;
/// A block of them fits the L2 cache.
const MAX_COMPUTED_TERMS: usize = 1 << 17;

pub struct Reduce<I> {
    isa: I,
    reducer: Reducer,
    length: usize,
    inner: usize,
    results: usize,
    map: Option<Map<I>>,
}

impl<I: Isa> Reduce<I> {
    pub fn new(isa: I, step: &Step, reducer: Reducer, axes: &[usize]) -> Self {
        let layout = &step.inputs[0].layout;
        let length = axes.iter().map(|&axis| layout.shape[axis]).product();
        let inner = axes.iter().map(|&axis| layout.strides[axis]).min().unwrap_or(1);
        Self { isa, reducer, length, inner, results: step.outputs[0].layout.count(), map: None }
    }

    fn block(&self) -> usize {
        let least = if self.inner == 1 { BLOCK_TERMS * I::LANES } else { BLOCK_TERMS };
        least.max(self.length.isqrt())
    }

    /// Takes its terms from `map`, a block at a time, so that they never go to memory. The operands
    /// are then the inputs of `map`, and the result.
    pub fn of(self, map: Map<I>) -> Option<Self> {
        // The result may lie where those inputs do, so it must wait for a second pass.
        let is_worthwhile =
            self.length > self.block() && self.block() * self.inner <= MAX_COMPUTED_TERMS;
        is_worthwhile.then_some(Self { map: Some(map), ..self })
    }

    fn pass(
        &self,
        team: &mut Team,
        terms: Terms<I>,
        [length, block]: [usize; 2],
        results: &mut [f32],
    ) {
        let (Self { isa, reducer, inner, .. }, blocks) = (self, length.div_ceil(block));
        let (isa, items) = (*isa, results.len() / inner);
        team.deal((items, results.len() * block / 4), [results], |items, [results], scratch| {
            for (item, results) in items.zip(results.chunks_mut(*inner)) {
                let (outer, first) = (item / blocks, item % blocks * block);
                let start = (outer * length + first) * inner;
                let elements = start..start + block.min(length - first) * inner;
                let rows = match terms {
                    Terms::Stored(values) => &values[elements],
                    // SAFETY: they are its inputs, and this pass writes only to memory of its own.
                    Terms::Computed(map, inputs) => unsafe {
                        map.evaluate(elements, inputs, scratch)
                    },
                };
                isa.run(
                    #[inline(always)]
                    || match reducer {
                        Reducer::Sum => reduce_rows(isa, Reducer::Sum, rows, results),
                        Reducer::Max => reduce_rows(isa, Reducer::Max, rows, results),
                        Reducer::Min => reduce_rows(isa, Reducer::Min, rows, results),
                        Reducer::Product => reduce_rows(isa, Reducer::Product, rows, results),
                    },
                );
            }
        });
    }
}

enum Terms<'a, I> {
    Stored(&'a [f32]),
    Computed(&'a Map<I>, &'a [Span]),
}

impl<I: Isa> Kernel for Reduce<I> {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        let ((inputs, outputs), block) = (operands.into_spans(), self.block());
        let terms = match &self.map {
            Some(map) => Terms::Computed(map, inputs),
            // SAFETY: it is this step's input, which the result does not overlap.
            None => Terms::Stored(unsafe { inputs[0].as_slice() }),
        };
        // SAFETY: it is this step's output, and is taken only when no input that it may overlap is in use.
        let results = || unsafe { outputs[0].as_mut_slice() };
        match self.length.div_ceil(block) {
            1 => self.pass(team, terms, [self.length; 2], results()),
            blocks => team.with_common(|team, common| {
                let [partial] = common.areas([self.results * blocks]);
                self.pass(team, terms, [self.length, block], partial);
                self.pass(team, Terms::Stored(partial), [blocks; 2], results());
            }),
        }
        Ok(())
    }
}

/// Whether step `index` reduces the one output of the elementwise step before it, which nothing
/// else needs. `uses` are those of the whole plan.
pub fn follows_its_terms(plan: &Plan, index: usize, uses: &[usize]) -> bool {
    let Some([map, reduce]) = plan.steps[..=index].last_chunk() else { return false };
    matches!((&map.primitive, &reduce.primitive), (Primitive::Map(_), Primitive::Reduce { .. }))
        && map.outputs == reduce.inputs
        && map.outputs[0].dtype == DType::F32
        && plan.is_in_arena(map.outputs[0].buffer)
        && uses[map.outputs[0].buffer.index()] == 2
}

/// Reduces `rows`, each as long as `results`, to one.
#[inline(always)]
fn reduce_rows<I: Isa>(isa: I, reducer: Reducer, rows: &[f32], results: &mut [f32]) {
    let width = results.len();
    if width == 1 {
        results[0] = reduce_all(isa, reducer, rows);
        return;
    }
    let wide = width - width % (4 * I::LANES);
    for column in (0..wide).step_by(4 * I::LANES) {
        let mut totals = [isa.splat(identity(reducer)); 4];
        for row in rows.chunks_exact(width) {
            for (total, values) in
                totals.iter_mut().zip(row[column..][..4 * I::LANES].chunks_exact(I::LANES))
            {
                *total = combine::<I>(reducer, *total, isa.load(values));
            }
        }
        for (total, results) in totals.into_iter().zip(results[column..].chunks_mut(I::LANES)) {
            isa.store(total, results);
        }
    }
    for column in (wide..width).step_by(I::LANES) {
        let mut total = isa.splat(identity(reducer));
        for row in rows.chunks_exact(width) {
            total = combine::<I>(reducer, total, isa.load(&row[column..]));
        }
        isa.store(total, &mut results[column..]);
    }
}

#[inline(always)]
pub fn reduce_all<I: Isa>(isa: I, reducer: Reducer, values: &[f32]) -> f32 {
    let neutral = isa.splat(identity(reducer));
    // An extreme passes over NaN, which is noted on the side so that no step waits for the test.
    let (mut totals, mut is_nan) = ([neutral; 2], neutral.is_nan());
    macro_rules! add {
        ($side:literal, $x:expr) => {
            let x: I::Vector = $x;
            is_nan |= x.is_nan();
            totals[$side] = match reducer {
                Reducer::Sum => totals[$side] + x,
                Reducer::Max => isa.at_least(totals[$side], x),
                Reducer::Min => isa.at_most(totals[$side], x),
                Reducer::Product => totals[$side] * x,
            };
        };
    }
    let mut pairs = values.chunks_exact(2 * I::LANES);
    for pair in &mut pairs {
        add!(0, isa.load(pair));
        add!(1, isa.load(&pair[I::LANES..]));
    }
    for rest in pairs.remainder().chunks(I::LANES) {
        add!(0, isa.lanes_below(rest.len()).select(isa.load(rest), neutral));
    }
    let total = combine::<I>(reducer, totals[0], totals[1]);
    match reducer {
        Reducer::Sum => total.reduce_sum(),
        Reducer::Product => total.as_slice().iter().product(),
        _ if is_nan.any_true() => f32::NAN,
        Reducer::Max => total.reduce_max(),
        _ => total.reduce_min(),
    }
}

#[inline(always)]
fn identity(reducer: Reducer) -> f32 {
    match reducer {
        Reducer::Sum => 0.0,
        Reducer::Max => f32::NEG_INFINITY,
        Reducer::Min => f32::INFINITY,
        Reducer::Product => 1.0,
    }
}

#[inline(always)]
fn combine<I: Isa>(reducer: Reducer, total: I::Vector, next: I::Vector) -> I::Vector {
    match reducer {
        Reducer::Sum => total + next,
        Reducer::Max => math::max::<I>(total, next),
        Reducer::Min => math::min::<I>(total, next),
        Reducer::Product => total * next,
    }
}
