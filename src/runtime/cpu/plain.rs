//! Runs a step on the reference, for the element types and sizes that have no tuned kernel.

use anyhow::Result;

use super::kernel::Kernel;
use super::memory::Operands;
use super::team::Team;
use crate::runtime::plan::{Operand, Step};
use crate::runtime::program::reference;
use crate::runtime::program::{Primitive, Type};
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::{Layout, Scalar, Tensor};

pub struct Plain(Step);

impl Plain {
    /// Fails if there is no room for the least that the reference copies.
    pub fn new(step: &Step) -> Result<Self> {
        let copy_bytes = |Operand { dtype, layout, .. }: &Operand| match step.primitive {
            Primitive::Map(_) => layout.count().saturating_mul(size_of::<Scalar>()),
            Primitive::Concat { .. } | Primitive::Gather { .. } | Primitive::Reduce { .. } => {
                layout.extent().saturating_sub(layout.offset) * dtype.size_bytes()
            }
            _ => layout.count().saturating_mul(size_of::<f64>()),
        };
        ensure_room(step.operands().map(copy_bytes).fold(0, usize::saturating_add))?;
        Ok(Self(step.clone()))
    }
}

impl Kernel for Plain {
    fn run(&mut self, _: &mut Team, operands: Operands) -> Result<()> {
        let Step { primitive, inputs, outputs, .. } = &self.0;
        let inputs = inputs.iter().enumerate().map(|(index, input)| {
            let layout = Layout { offset: 0, ..input.layout.clone() };
            let bytes = operands.input::<u8>(index).to_vec().into();
            Ok(Tensor::from_bytes(input.dtype, &[layout.extent()], bytes)?.view(layout))
        });
        let types: Vec<Type> =
            outputs.iter().map(|it| Type::new(it.dtype, &it.layout.shape)).collect();
        let results = reference::compute(primitive, &inputs.collect::<Result<Vec<_>>>()?, &types)?;
        for ((result, output), span) in results.iter().zip(outputs).zip(operands.into_spans().1) {
            let in_order = result.view(result.layout().permuted(&output.layout.order()));
            // SAFETY: the step owns its outputs, and works on copies of its inputs.
            unsafe { span.as_mut_slice() }.copy_from_slice(&in_order.bytes());
        }
        Ok(())
    }
}
