//! Owns the memory and the threads, binds each step of a plan to a kernel and its operands, and runs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;

use super::constants::{Forms, Workshop};
use super::isa::Isa;
use super::kernel::{Idle, Kernel};
use super::memory::{self, Block, Heap, Operands, Pages, Span, within_memory};
use super::repacked::{self, Shared};
use super::team::Team;
use super::{choice, peaks, plain, reduce};
use crate::runtime::backend::{Address, Backend, Memory, Peaks, Routine, Routines};
use crate::runtime::plan::{Operand, Plan, Step};
use crate::runtime::program::Primitive;
use crate::runtime::tensor::DType;

/// A step, ready to run.
struct Call {
    kernel: Box<dyn Kernel>,
    /// The inputs and then the outputs.
    spans: Vec<Span>,
    inputs: usize,
    node: Arc<str>,
}

#[derive(Default)]
struct Prepared {
    calls: Vec<Call>,
    /// The constants that spans point into.
    constants: Vec<Bytes>,
}

pub struct Cpu<I> {
    isa: I,
    /// Whether the processor has [`Isa::native_dot`].
    has_dot: bool,
    team: Team,
    heap: Heap,
    weights_heap: Heap,
    forms: Forms,
    allocations: Vec<Block>,
    routines: Routines<Prepared>,
}

impl<I: Isa> Cpu<I> {
    pub fn open(isa: I, has_dot: bool, threads: usize) -> Result<Box<dyn Backend>> {
        let (team, forms) = (Team::new(threads)?, Forms::default());
        let [heap, weights_heap] = [Pages::Huge, Pages::Small].map(Heap::new);
        Ok(Box::new(Self {
            isa,
            has_dot,
            team,
            heap,
            weights_heap,
            forms,
            allocations: vec![],
            routines: Routines::default(),
        }))
    }

    fn span(&self, at: Address, size_bytes: usize) -> Span {
        self.allocations[at.memory.0].span().part(at.offset_bytes, size_bytes)
    }

    fn span_of(&self, Operand { dtype, layout, .. }: &Operand, mut at: Address) -> Span {
        at.offset_bytes += layout.offset * dtype.size_bytes();
        self.span(at, layout.extent().saturating_sub(layout.offset) * dtype.size_bytes())
    }

    /// `constants` takes those that the call reads where they lie.
    fn call(
        &mut self,
        plan: &Plan,
        step: &Step,
        addresses: &[Option<Address>],
        constants: &mut Vec<Bytes>,
        shared: Option<Shared>,
    ) -> Result<Call> {
        let Self { weights_heap: heap, team, forms, has_dot, .. } = self;
        let mut workshop = Workshop { heap, team, forms, has_dot: *has_dot };
        let is_gather = matches!(step.primitive, Primitive::Gather { .. });
        let weights_index = usize::from(!is_gather);
        let weights = step.inputs.get(weights_index).and_then(|it| plan.constant(it));
        let is_bf16 = plan.factors == Some(DType::BF16);
        let mut built_in = None;
        if let Some(weights) = &weights {
            if is_bf16 {
                built_in = choice::paired_with_weights(self.isa, step, weights, &mut workshop)?;
            }
            if built_in.is_none() {
                built_in = choice::with_weights(self.isa, step, weights, &mut workshop)?;
            }
        }
        let mut spans = Vec::new();
        for (index, operand) in step.operands().enumerate() {
            spans.push(match (addresses[operand.buffer.index()], plan.constant(operand)) {
                (Some(address), _) => self.span_of(operand, address),
                (_, Some(tensor)) if index != weights_index || built_in.is_none() => {
                    // A table is copied as bytes, and may be too large to copy for nothing.
                    constants.push(if is_gather && index == 0 {
                        tensor.stored_bytes()
                    } else {
                        memory::aligned(tensor.stored_bytes())?
                    });
                    Span::over(&constants[constants.len() - 1])
                }
                _ => Span::over(&[]),
            });
        }
        let special =
            built_in.or_else(|| is_bf16.then(|| choice::paired(self.isa, step, shared.clone()))?);
        let tuned = match special {
            None => choice::tuned(self.isa, step, &spans, shared)?,
            special => special,
        };
        // A tuned scatter finds the old table in its output. The reference needs it as an input.
        if tuned.is_some() && step.is_in_place() {
            spans[0] = Span::over(&[]);
        }
        let kernel = match tuned {
            Some(kernel) => kernel,
            None if step.outputs.iter().all(|it| it.layout.count() == 0) => Box::new(Idle),
            None => Box::new(plain::Plain::new(step)?),
        };
        Ok(Call { kernel, spans, inputs: step.inputs.len(), node: step.node.clone() })
    }
}

impl<I: Isa> Backend for Cpu<I> {
    fn device(&self) -> String {
        "cpu".into()
    }

    fn hardware(&self) -> String {
        format!("{}{}", I::NAME, if self.has_dot { " with VNNI" } else { "" })
    }

    fn rounds_factors_to(&self) -> Option<DType> {
        self.isa.pairs().map(|_| DType::BF16)
    }

    fn measure_peaks(&mut self) -> Result<Peaks> {
        peaks::measure(self.isa, &mut self.team, &mut self.heap)
    }

    fn allocate(&mut self, size_bytes: usize) -> Result<Memory> {
        self.allocations.push(self.heap.allocate(size_bytes)?);
        Ok(Memory(self.allocations.len() - 1))
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: `self` owns the allocation, and no kernel is running.
        unsafe { self.span(to, bytes.len()).as_mut_slice() }.copy_from_slice(bytes);
        Ok(())
    }

    fn copy(&mut self, from: Address, to: Address, size_bytes: usize) -> Result<()> {
        assert_ne!(from.memory, to.memory);
        // SAFETY: likewise, and the two do not overlap.
        self.write(to, unsafe { self.span(from, size_bytes).as_slice() })
    }

    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: likewise.
        let from: &[u8] = unsafe { self.span(from, bytes.len()).as_slice() };
        self.team.deal((from.len(), from.len() / 256), [bytes], |ours, [to], _| {
            to.copy_from_slice(&from[ours])
        });
        Ok(())
    }

    fn prepare(&mut self, plan: &Plan, addresses: &[Option<Address>]) -> Result<Routine> {
        let mut prepared = Prepared::default();
        for (index, (step, shared)) in plan.steps.iter().zip(repacked::sharing(plan)).enumerate() {
            let call =
                within_memory(|| self.call(plan, step, addresses, &mut prepared.constants, shared));
            let mut call = call.with_context(|| format!("node {:?}", step.node))?;
            if reduce::follows_its_terms(plan, index, &plan.uses) {
                let terms = &mut prepared.calls[index - 1];
                if let Some(kernel) =
                    choice::reducing(self.isa, [&plan.steps[index - 1], step], &terms.spans)
                {
                    call.spans.splice(..1, terms.spans[..terms.inputs].iter().copied());
                    (call.kernel, call.inputs, terms.kernel) =
                        (kernel, terms.inputs, Box::new(Idle));
                }
            }
            prepared.calls.push(call);
        }
        Ok(self.routines.add(prepared))
    }

    fn run(&mut self, routine: Routine, mut times: Option<&mut Vec<Duration>>) -> Result<()> {
        let prepared = self.routines.get(routine)?;
        for Call { kernel, spans, inputs, node } in &mut prepared.calls {
            let (start, (inputs, outputs)) =
                (times.is_some().then(Instant::now), spans.split_at(*inputs));
            // SAFETY: `self` owns the allocations and constants and runs one step at a time, and a
            // plan gives each output of a step a buffer of its own, which is no constant.
            let operands = unsafe { Operands::new(inputs, outputs) };
            within_memory(|| kernel.run(&mut self.team, operands))
                .with_context(|| format!("node {node:?}"))?;
            times.iter_mut().for_each(|times| times.extend(start.map(|it| it.elapsed())));
        }
        Ok(())
    }

    fn discard(&mut self, routine: Routine) {
        self.routines.remove(routine);
    }
}
