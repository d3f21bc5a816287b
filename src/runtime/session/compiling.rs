//! Makes a program ready to run: folds its constants, plans it, and binds the plan to memory.

use anyhow::Result;

use super::{Executable, Part, Resident, Session, StepCost};
use crate::runtime::backend::{Address, Memory};
use crate::runtime::folding;
use crate::runtime::link::Transfer;
use crate::runtime::plan::{self, Buffer, Operand, Plan};
use crate::runtime::program::{Op, Primitive, Program, Type};
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::DType;

impl Session {
    /// Every tensor that `program` reads or updates must be stored already.
    pub fn compile(&mut self, mut program: Program) -> Result<Executable> {
        program.order_exchanges();
        let factors = self.backend.rounds_factors_to().filter(|&it| it == self.precision);
        if factors.is_none() {
            plan::round_factors(&mut program, self.precision);
        }
        for instruction in &program.instructions {
            if let Op::Stored(name) = &instruction.op {
                self.stored_as(name, program.type_of(instruction.outputs[0]))?;
            }
        }
        for (name, value) in &program.updates {
            self.stored_as(name, program.type_of(*value))?;
        }
        if let Some(mut listing) = self.listing.take() {
            let plan =
                self.plan(program.clone(), &[DType::F16, DType::BF16], |it| listing.add(it))?;
            listing.add(&plan)?;
            self.listing = Some(listing);
        }
        let plan = self.plan(program, self.backend.narrow_factors(), |_| Ok(()))?;
        self.prepare(Plan { factors, ..plan })
    }

    /// `watch` sees the plan of each constant that is folded.
    fn plan(
        &mut self,
        mut program: Program,
        narrow: &[DType],
        mut watch: impl FnMut(&Plan) -> Result<()>,
    ) -> Result<Plan> {
        plan::narrow_factors(&mut program, narrow);
        folding::fold(&mut program, |constant| {
            let plan = Plan::of(constant);
            watch(&plan)?;
            let executable = self.prepare(plan)?;
            let result = self
                .execute(&executable, None)
                .and_then(|()| executable.outputs[0].download(&mut *self.backend));
            self.discard(executable);
            result
        })?;
        Ok(Plan::of(program))
    }

    fn prepare(&mut self, mut plan: Plan) -> Result<Executable> {
        let memory = self.arena_of(plan.arena_bytes)?;
        let addresses = plan.buffers.iter().map(|buffer| {
            Ok(match *buffer {
                Buffer::Arena { size_bytes, .. } if self.isolates_buffers => {
                    Some(Address { memory: self.backend.allocate(size_bytes)?, offset_bytes: 0 })
                }
                Buffer::Arena { offset_bytes, .. } => Some(Address { memory, offset_bytes }),
                Buffer::Stored(ref name) => Some(self.store[name].address),
                Buffer::Constant(_) => None,
            })
        });
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let locate = |Operand { buffer, dtype, layout }: &Operand| {
            let mut address =
                addresses[buffer.index()].expect("inputs and outputs are in the arena");
            address.offset_bytes += layout.offset.min(layout.extent()) * dtype.size_bytes();
            Resident::new(address, Type::new(*dtype, &layout.shape))
        };
        let costs = plan.steps.iter().map(|it| StepCost {
            node: it.node.clone(),
            kind: it.kind(),
            flops: it.flops(),
            bytes: it.bytes(&plan),
        });
        let (steps, mut parts) = (costs.collect(), Vec::new());
        let is_own = |step: &plan::Step| !matches!(step.primitive, Primitive::Exchange(_));
        for run in std::mem::take(&mut plan.steps).chunk_by(|a, b| is_own(a) && is_own(b)) {
            parts.push(if let Primitive::Exchange(exchange) = run[0].primitive {
                let [inputs, outputs] = [&run[0].inputs, &run[0].outputs].map(|all| {
                    all[..all.len() - 1]
                        .iter()
                        .map(locate)
                        .map(|it| (it.address, it.of.size_bytes()))
                        .collect()
                });
                Part::Transfer(Transfer { exchange, inputs, outputs })
            } else {
                plan.steps = run.to_vec();
                Part::Routine(self.backend.prepare(&plan, &addresses)?)
            });
        }
        Ok(Executable {
            parts,
            steps,
            inputs: plan.inputs.iter().map(locate).collect(),
            outputs: plan.outputs.iter().map(locate).collect(),
        })
    }

    /// An arena that is outgrown stays with the programs that use it, so a new one at least doubles.
    fn arena_of(&mut self, least_bytes: usize) -> Result<Memory> {
        let size_bytes = match self.arena {
            Some((memory, size_bytes)) if size_bytes >= least_bytes => return Ok(memory),
            old => least_bytes.max(old.map_or(0, |(_, size_bytes)| 2 * size_bytes)),
        };
        let is_spare = match self.backend.free_bytes() {
            Some(free) => size_bytes < free / 2,
            None => ensure_room(size_bytes).is_ok(),
        };
        let size_bytes = if is_spare { size_bytes } else { least_bytes };
        Ok(self.arena.insert((self.backend.allocate(size_bytes)?, size_bytes)).0)
    }
}
