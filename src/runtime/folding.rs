//! Computes, once and on the device, whatever in a program depends on constants alone.
//!
//! The builder has folded the small things. These are the large: masks, and weights that are
//! scaled, converted or rearranged.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::program::{Builder, Instruction, Op, Program, Value, View};
use super::tensor::Tensor;

/// `evaluate` runs a program that has no inputs, and returns its one output.
pub fn fold(
    program: &mut Program,
    mut evaluate: impl FnMut(Program) -> Result<Tensor>,
) -> Result<()> {
    let (mut producers, uses) = (program.producers(), program.use_counts());
    let (mut is_fixed, mut is_wanted) = (vec![false; uses.len()], vec![false; uses.len()]);
    for Instruction { op, inputs, outputs, .. } in &program.instructions {
        let fixed = !matches!(op, Op::Input(_) | Op::Stored(_))
            && inputs.iter().all(|it| is_fixed[it.index()]);
        outputs.iter().for_each(|output| is_fixed[output.index()] = fixed);
        for &input in inputs.iter().filter(|input| !fixed || uses[input.index()] > 1) {
            is_wanted[program.unbroadcast(input, &producers).index()] = true;
        }
    }
    program.results().for_each(|result| is_wanted[result.index()] = true);

    for index in 0..program.instructions.len() {
        let Instruction { op, outputs, node, .. } = &program.instructions[index];
        if matches!(op, Op::Constant(_) | Op::View(View::Broadcast)) {
            continue;
        }
        let (outputs, node) = (outputs.clone(), node.clone());
        for (at, value) in outputs
            .into_iter()
            .enumerate()
            .filter(|(_, it)| is_fixed[it.index()] && is_wanted[it.index()])
        {
            let alone = extract(program, &producers, value)?;
            let tensor = match &alone.instructions[..] {
                [Instruction { op: Op::Constant(tensor), .. }] => tensor.clone(),
                _ => evaluate(alone)?,
            };
            program.instructions[index].outputs[at] =
                program.add_value(program.type_of(value).clone());
            producers[value.index()] = program.instructions.len();
            let constant = Instruction::new(Op::Constant(tensor), &[], value, node.clone());
            program.instructions.push(constant);
        }
    }
    program.tidy();
    Ok(())
}

/// The program that computes `value` alone.
fn extract(program: &Program, producers: &[usize], value: Value) -> Result<Program> {
    let (mut b, mut copies) = (Builder::default(), HashMap::new());
    let (mut needed, mut pending) = (BTreeSet::new(), vec![value]);
    while let Some(next) = pending.pop() {
        if needed.insert(producers[next.index()]) {
            pending.extend(&program.instructions[producers[next.index()]].inputs);
        }
    }
    let steps = needed.into_iter().map(|it| &program.instructions[it]);
    // What has been folded already stands at the end of the program.
    let (sources, rest): (Vec<_>, Vec<_>) = steps.partition(|it| it.inputs.is_empty());
    for instruction in sources.into_iter().chain(rest) {
        let results = b.copy(program, instruction, &copies)?;
        copies.extend(instruction.outputs.iter().copied().zip(results));
    }
    Ok(b.finish(&[copies[&value]]))
}
