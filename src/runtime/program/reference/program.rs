//! What a whole program means.

use std::collections::HashMap;

use anyhow::Result;

use super::compute;
use crate::runtime::program::{Op, Program, Type, Value};
use crate::runtime::tensor::Tensor;

pub type Store = HashMap<String, Tensor>;

/// Runs `program` on the reference as it is written: no fusion, layouts or arena.
pub fn interpret(program: &Program, inputs: &[Tensor], store: &mut Store) -> Result<Vec<Tensor>> {
    let mut values: HashMap<Value, Tensor> = HashMap::new();
    for instruction in &program.instructions {
        let given: Vec<Tensor> = instruction.inputs.iter().map(|x| values[x].clone()).collect();
        let types: Vec<Type> =
            instruction.outputs.iter().map(|&y| program.type_of(y).clone()).collect();
        let results = match &instruction.op {
            Op::Input(index) => vec![inputs[*index].clone()],
            Op::Stored(name) => vec![store[name].clone()],
            Op::Constant(tensor) => vec![tensor.clone()],
            Op::View(view) => vec![view.of(&given[0], &types[0])],
            Op::Compute(primitive) => compute(primitive, &given, &types)?,
        };
        values.extend(instruction.outputs.iter().copied().zip(results));
    }
    store.extend(program.updates.iter().map(|(name, value)| (name.clone(), values[value].clone())));
    Ok(program.outputs.iter().map(|output| values[output].clone()).collect())
}
