//! Lets a matrix product read `byte × scale + shift` from the bytes themselves.
//!
//! The floats then never reach memory. Every thread needs all of them, so they would be four times
//! as much to pass between cores.

use super::views::{retyped, under_views};
use crate::runtime::program::{Function, Instruction, Levels, Op, Primitive, Program, Value};
use crate::runtime::tensor::DType;

pub fn fuse(program: &mut Program) {
    let producers = program.producers();
    for index in 0..program.instructions.len() {
        let Op::Compute(Primitive::MatMul(mut levels, epilogue)) = program.instructions[index].op
        else {
            continue;
        };
        for side in [0, 1] {
            let factor = program.instructions[index].inputs[side];
            let Some(found) = find(program, &producers, factor) else { continue };
            let bytes = retyped(program, found.bytes, found.views);
            levels[side] = Some(found.levels);
            program.instructions[index].inputs[side] = bytes;
        }
        program.instructions[index].op = Op::Compute(Primitive::MatMul(levels, epilogue));
    }
    program.tidy();
}

struct Found {
    bytes: Value,
    levels: Levels,
    /// From the factor back to the decoded bytes.
    views: Vec<Instruction>,
}

fn find(program: &Program, producers: &[usize], factor: Value) -> Option<Found> {
    let producer = |value: Value| &program.instructions[producers[value.index()]];
    let (mut value, views) = under_views(program, producers, factor);
    let mut peel = |function| {
        let it = Some(producer(value)).filter(|it| it.function() == Some(function))?;
        let number = program.as_number(it.inputs[1], producers)?.to_f64() as f32;
        value = it.inputs[0];
        Some(number)
    };
    let (shift, scale) = (peel(Function::Add).unwrap_or(0.0), peel(Function::Mul).unwrap_or(1.0));
    let cast = Some(producer(value)).filter(|it| it.function() == Some(Function::Cast))?;
    let dtypes = [cast.inputs[0], value].map(|it| program.type_of(it).dtype);
    let is_finite = (255.0 * scale + shift).is_finite();
    (dtypes == [DType::U8, DType::F32] && is_finite).then_some(Found {
        bytes: cast.inputs[0],
        levels: Levels { scale, shift },
        views,
    })
}
