//! Reverse-mode differentiation: appends to a program the instructions that compute its gradients.

mod recomputing;
mod rules;
mod sums;

use std::collections::HashSet;

use anyhow::Result;
use recomputing::Recomputing;
use rules::Rule;
use sums::Sums;

use super::program::{Builder, Function, Op, Value, View};

/// The gradient of the scalar `loss` for each of `parameters`; `None` where it has no influence.
pub fn gradients(b: &mut Builder, loss: Value, parameters: &[Value]) -> Result<Vec<Option<Value>>> {
    let forward = b.instructions().to_vec();
    let mut varying: HashSet<Value> = parameters.iter().copied().collect();
    for instruction in &forward {
        let result = instruction.outputs[0];
        if instruction.inputs.iter().any(|input| varying.contains(input))
            && b.dtype(result).is_float()
            && !matches!(instruction.op, Op::View(View::Detach | View::Reinterpret))
            && instruction.function() != Some(Function::Floor)
        {
            varying.insert(result);
        }
    }

    let (mut sums, mut recomputing) = (Sums::new(b, &forward), Recomputing::new(b, &forward));
    let one = b.number(1.0, loss);
    sums.add(b, loss, one)?;
    for instruction in forward.iter().rev().filter(|it| varying.contains(&it.outputs[0])) {
        let Some(upstream) = sums.total(b, instruction.outputs[0])? else { continue };
        b.enter(instruction.node.clone());
        let again = recomputing.instruction(b, instruction)?;
        let rule = Rule::of(b, &again, upstream);
        for (index, &input) in instruction.inputs.iter().enumerate() {
            if varying.contains(&input) && !sums.defer(b, instruction, index, upstream) {
                let gradient = rule.gradient(b, index)?;
                sums.add(b, input, gradient)?;
            }
        }
    }
    parameters.iter().map(|&parameter| sums.total(b, parameter)).collect()
}
