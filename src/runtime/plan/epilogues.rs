//! Moves what follows a product (a bias, a residual, a clamp) or a norm (a gain, a bias) into its
//! kernel.

use std::cmp::Reverse;

use super::views::private_source;
use crate::runtime::program::{
    Epilogue, Function, Instruction, Integer, Op, Primitive, Program, Value, View,
};

const UNBOUNDED: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

struct Pass<'a> {
    program: &'a mut Program,
    producers: Vec<usize>,
    uses: Vec<usize>,
}

pub fn fuse(program: &mut Program) {
    let mut pass = Pass { producers: program.producers(), uses: program.use_counts(), program };
    for index in 0..pass.program.instructions.len() {
        // The later of two products takes the other as its residual, which leaves their order alone.
        let inputs = &pass.program.instructions[index].inputs;
        let mut sides = [0, 1];
        sides.sort_by_key(|&side| {
            Reverse(inputs.get(side).and_then(|it| pass.producers.get(it.index())).copied())
        });
        let _ = sides.into_iter().any(|side| pass.absorb(index, side).is_some());
    }
    program.tidy();
}

impl Pass<'_> {
    fn producer(&self, value: Value) -> &Instruction {
        &self.program.instructions[self.producers[value.index()]]
    }

    /// Has the producer of input `side` do the work of instruction `index`, if it can.
    fn absorb(&mut self, index: usize, side: usize) -> Option<()> {
        let follower = &self.program.instructions[index];
        let (function, seen) = (follower.function()?, *follower.inputs.get(side)?);
        let product = private_source(self.program, &self.producers, &self.uses, seen)?;
        let other = follower.inputs.get(1 - side).copied();
        let takes_more = |it: &&Instruction| {
            use Primitive::{Conv, Integer, MatMul, Normalize};
            matches!(it.op, Op::Compute(MatMul(..) | Conv(..) | Integer(_) | Normalize(_)))
                && it.outputs[0] == product
        };
        let mut fused = Some(self.producer(product)).filter(takes_more)?.clone();
        self.program.type_of(product).dtype.is_float().then_some(())?;
        let (own, shape) =
            (self.program.type_of(product).shape.clone(), &self.program.type_of(seen).shape);
        let along = |axis: usize| self.program.as_bias(other?, axis, &self.producers);
        let per_column = along(shape.len().wrapping_sub(1)).filter(|_| shape.last() == own.last());
        let per_filter = along(1).filter(|_| shape.get(..2) == own.get(..2));
        let (epilogue, bias) = match &mut fused.op {
            Op::Compute(Primitive::MatMul(_, epilogue)) => (epilogue, per_column),
            Op::Compute(Primitive::Conv(_, epilogue)) => (epilogue, per_filter),
            Op::Compute(Primitive::Integer(Integer { conv, epilogue, rounding, .. })) => {
                let bias = if conv.is_some() { per_filter } else { per_column };
                // A bias comes before the rounding.
                (epilogue, bias.filter(|_| rounding.is_none()))
            }
            Op::Compute(Primitive::Normalize(_))
                if matches!(
                    (function, fused.inputs.len()),
                    (Function::Mul, 1) | (Function::Add, 2)
                ) =>
            {
                (&mut Epilogue::default(), Some(per_column?))
            }
            _ => return None,
        };
        let bound =
            other.and_then(|it| self.program.as_number(it, &self.producers)).map(|it| it.to_f64());
        let bound = bound.filter(|&it| f64::from(it as f32) == it).map(|it| it as f32);
        let is_norm = matches!(self.producer(product).op, Op::Compute(Primitive::Normalize(_)));
        match (function, bias) {
            (_, Some(operand)) if is_norm => fused.inputs.push(operand),
            (Function::Relu | Function::Max | Function::Min, _) => {
                let bound = if function == Function::Relu { 0.0 } else { bound? };
                let limits = epilogue.clamp.unwrap_or(UNBOUNDED);
                epilogue.clamp = Some(limits.map(|it| {
                    if function == Function::Min { it.min(bound) } else { it.max(bound) }
                }));
            }
            (Function::Add, _) if epilogue.clamp.is_some() => return None,
            (Function::Add, Some(bias)) if !epilogue.bias => {
                epilogue.bias = true;
                fused.inputs.insert(2, bias);
            }
            (Function::Add, _) if !epilogue.residual && fused.outputs.len() == 1 => {
                let residual =
                    other.filter(|&it| self.program.unbroadcast(it, &self.producers) == it)?;
                epilogue.residual = true;
                fused.inputs.push(self.reshaped_like(residual, product));
            }
            _ => return None,
        }
        self.program.instructions[self.producers[product.index()]] = fused;
        self.program.instructions[index].pass_on(seen);
        Some(())
    }

    fn reshaped_like(&mut self, value: Value, like: Value) -> Value {
        let (of, node) = (self.program.type_of(like).clone(), self.producer(like).node.clone());
        self.program.append(Op::View(View::Reshape), &[value], of, node)
    }
}
