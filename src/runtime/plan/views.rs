//! How passes look through the views between two instructions.

use crate::runtime::program::limits::MAX_VIEWS;
use crate::runtime::program::{Instruction, Op, Program, Type, Value, View};

/// What `value` is a view of, and the views from the last to the first.
pub fn under_views(
    program: &Program,
    producers: &[usize],
    mut value: Value,
) -> (Value, Vec<Instruction>) {
    let mut views = Vec::new();
    while let view @ Instruction { op: Op::View(how), .. } =
        &program.instructions[producers[value.index()]]
        && *how != View::Reinterpret
        && views.len() < MAX_VIEWS
    {
        views.push(view.clone());
        value = view.inputs[0];
    }
    (value, views)
}

/// Those `views` of `source`, which has another type.
pub fn retyped(program: &mut Program, source: Value, views: Vec<Instruction>) -> Value {
    views.into_iter().rev().fold(source, |source, view| {
        let of = Type::new(program.type_of(source).dtype, &program.type_of(view.outputs[0]).shape);
        program.append(view.op, &[source], of, view.node)
    })
}

/// What `value` is a reshape of, if nothing else reads any form of it.
pub fn private_source(
    program: &Program,
    producers: &[usize],
    uses: &[usize],
    mut value: Value,
) -> Option<Value> {
    for _ in 0..MAX_VIEWS {
        (uses[value.index()] == 1).then_some(())?;
        match &program.instructions[producers[value.index()]] {
            Instruction { op: Op::View(View::Reshape), inputs, .. } => value = inputs[0],
            _ => return Some(value),
        }
    }
    None
}
