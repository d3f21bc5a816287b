//! Fused elementwise expressions, the optimizer step among them.
//!
//! Elements are taken in the order of the outputs, a *chunk* at a time. A dense f32 operand is used
//! where it lies. Any other is *staged* through scratch, as all are for a last, partial block.
//! One that repeats is staged only once.

mod compile;
mod machine;
mod staging;
mod wide;

use std::ops::Range;

use anyhow::Result;
use compile::{Compiled, compile};
use machine::{MAX_SLOTS, Place, block_vectors};
pub use wide::Wide;

use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::{Operands, Scratch, Span};
use super::team::{Team, share};
use crate::runtime::plan::Step;
use crate::runtime::program::{Argument, Expression, Term};
use crate::runtime::tensor::{DType, Layout};

/// Several staged operands of this size share the L1 cache.
const CHUNK: usize = 1024;
/// To move a vector that is not in the L1 cache, as few are.
const OPERAND_CYCLES: usize = 8;

pub struct Map<I> {
    isa: I,
    compiled: Compiled,
    temporaries: usize,
    count: usize,
    inputs: usize,
    /// The inputs and then the outputs, with their axes in the outputs' order.
    operands: Vec<(DType, Layout)>,
}

impl<I: Isa> Map<I> {
    const BLOCK: usize = block_vectors::<I>() * I::LANES;
    /// Room for a chunk that starts anywhere in a period, and for the rest of its last block.
    const STAGE: usize = 2 * CHUNK + Self::BLOCK;

    /// `None` unless f32 can do all the arithmetic. `spans` are those of the step's operands.
    pub fn new(isa: I, step: &Step, expression: &Expression, spans: &[Span]) -> Option<Self> {
        let (terms, inputs) = (&expression.terms, step.inputs.len());
        let arguments = terms.iter().flat_map(|term| &term.arguments);
        let constants = arguments.filter(|argument| matches!(argument, Argument::Constant(_)));
        let fits = spans.len() + terms.len() + constants.count() <= MAX_SLOTS
            && step.inputs.iter().all(|input| input.dtype.fits_f32())
            && terms.iter().all(Term::is_narrow);
        let order = step.outputs[0].layout.order();
        let in_order =
            |layout: &Layout| Layout { offset: 0, ..layout.permuted(&order) }.coalesced();
        let uniform: Vec<bool> =
            step.inputs.iter().map(|it| in_order(&it.layout).extent() == 1).collect();
        fits.then(|| Self {
            isa,
            compiled: compile(expression, &uniform, |input, output| {
                spans[input].overlaps(spans[inputs + output])
            }),
            temporaries: terms.len(),
            count: step.outputs[0].layout.count(),
            inputs,
            operands: step.operands().map(|it| (it.dtype, in_order(&it.layout))).collect(),
        })
    }

    /// Some `elements` of the one output, which must be f32. They go to `scratch` alone.
    ///
    /// # Safety
    /// `inputs` must be the step's, and nothing may write to them meanwhile.
    pub unsafe fn evaluate<'s>(
        &self,
        elements: Range<usize>,
        inputs: &[Span],
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let [results, workspace] = scratch.areas([elements.len(), self.workspace_floats()]);
        let (first, output) = (elements.start, [Span::over_mut(results)]);
        // SAFETY: the caller's promise, and the output is this thread's own.
        unsafe { self.run_part(elements, (inputs, &output), first, workspace) };
        results
    }

    fn workspace_floats(&self) -> usize {
        self.operands.len() * Self::STAGE
            + (self.temporaries + self.compiled.constants.len()) * Self::BLOCK
    }

    /// The spans of the outputs start at the element `origin`.
    ///
    /// # Safety
    /// `spans` must be the step's operands, and no other thread may be at these `elements`.
    unsafe fn run_part(
        &self,
        elements: Range<usize>,
        spans: (&[Span], &[Span]),
        origin: usize,
        workspace: &mut [f32],
    ) {
        let (Compiled { code, constants }, operands) = (&self.compiled, self.operands.len());
        let (stages, blocks) = workspace.split_at_mut(operands * Self::STAGE);
        let (temporaries, splats) = blocks.split_at_mut(self.temporaries * Self::BLOCK);
        splats.chunks_mut(Self::BLOCK).zip(constants).for_each(|(block, &value)| block.fill(value));
        let mut places = [Place::fixed(std::ptr::null_mut()); MAX_SLOTS];
        let blocks = temporaries.chunks_mut(Self::BLOCK).chain(splats.chunks_mut(Self::BLOCK));
        for (place, block) in places[operands..].iter_mut().zip(blocks) {
            *place = Place::fixed(block.as_mut_ptr());
        }

        let mut start = elements.start;
        while start < elements.end {
            let left = elements.end - start;
            let count =
                if left < Self::BLOCK { left } else { CHUNK.min(left - left % Self::BLOCK) };
            let is_direct = |index: usize| {
                let (dtype, layout) = &self.operands[index];
                *dtype == DType::F32 && layout.strides == [1] && count >= Self::BLOCK
            };
            let each = self
                .operands
                .iter()
                .zip(spans.0.iter().chain(spans.1))
                .zip(stages.chunks_mut(Self::STAGE));
            for (index, (((dtype, layout), span), stage)) in each.enumerate() {
                if is_direct(index) {
                    let first = if index < self.inputs { start } else { start - origin };
                    places[index] = Place::stream(span.part(first * 4, count * 4).start.cast());
                    continue;
                }
                let period = period(layout).filter(|_| index < self.inputs);
                if index < self.inputs && (period.is_none() || start == elements.start) {
                    let (first, needed) = match period {
                        Some(1) => (0, Self::BLOCK.min(self.count)),
                        Some(period) => (0, self.count.min(period + CHUNK.min(elements.len()))),
                        None => (start, count),
                    };
                    // SAFETY: the caller's promise. Other threads write only to other elements.
                    unsafe {
                        staging::read(self.isa, *span, *dtype, layout, first, &mut stage[..needed])
                    };
                    stage[needed..needed + Self::BLOCK].fill(1.0);
                }
                places[index] = match period {
                    Some(1) => Place::fixed(stage.as_mut_ptr()),
                    _ => Place::stream(stage[period.map_or(0, |it| start % it)..].as_mut_ptr()),
                };
            }
            // SAFETY: every slot has a place, in this thread's scratch or at its own elements.
            unsafe { machine::run(self.isa, code, &places, count.next_multiple_of(Self::BLOCK)) };
            for (index, span) in (self.inputs..).zip(spans.1).filter(|&(it, _)| !is_direct(it)) {
                let (values, dtype) =
                    (&stages[index * Self::STAGE..][..count], self.operands[index].0);
                // SAFETY: the caller's promise.
                unsafe { staging::write(values, *span, dtype, start - origin) };
            }
            start += count;
        }
    }
}

/// After how many elements an operand repeats, if that is soon: a scalar, or a value for each channel.
fn period(layout: &Layout) -> Option<usize> {
    match layout.strides[..] {
        _ if layout.extent() == 1 => Some(1),
        [0, _] => Some(layout.shape[1]).filter(|&it| it <= CHUNK),
        _ => None,
    }
}

impl<I: Isa> Kernel for Map<I> {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        let (spans, blocks) = (operands.into_spans(), self.count.div_ceil(Self::BLOCK));
        let parts = team.parts(
            blocks,
            blocks
                * block_vectors::<I>()
                * (self.compiled.code.len() + OPERAND_CYCLES * self.operands.len()),
        );
        team.run(parts, |part, scratch| {
            let ours = share(blocks, part, parts);
            let elements = ours.start * Self::BLOCK..self.count.min(ours.end * Self::BLOCK);
            let [workspace] = scratch.areas([self.workspace_floats()]);
            // SAFETY: shares are disjoint, and an output overlaps an input only element for element.
            unsafe { self.run_part(elements, spans, 0, workspace) };
        });
        Ok(())
    }
}
