//! Products of 16-bit factors, which sum in f32.
//!
//! A program takes such factors up to f32 first. Their products are exact in f32, so a device that
//! reads them as they are gives the same result.

use std::collections::HashMap;

use super::views::{retyped, under_views};
use crate::runtime::program::{Expression, Function, Instruction, Op, Primitive, Program, Type};
use crate::runtime::tensor::DType;

fn is_product(instruction: &Instruction) -> bool {
    use Primitive::{Conv, ConvInputGrad, ConvWeightGrad, MatMul};
    matches!(
        instruction.op,
        Op::Compute(MatMul(..) | Conv(..) | ConvInputGrad(_) | ConvWeightGrad(_))
    )
}

/// Mixed precision: rounds the f32 factors of every product to `dtype`, and nothing else.
pub fn round_factors(program: &mut Program, dtype: DType) {
    if dtype == DType::F32 {
        return;
    }
    super::attention::fuse(program);
    let (producers, mut rounded) = (program.producers(), HashMap::new());
    let is_quantized = quantized_values(program);
    let products = program
        .instructions
        .iter()
        .enumerate()
        .filter(|(_, it)| is_product(it) && program.type_of(it.outputs[0]).dtype == DType::F32);
    let products = products.map(|(index, it)| {
        (
            index,
            it.node.clone(),
            [0, 1].map(|side| under_views(program, &producers, it.inputs[side])),
        )
    });
    let products = Vec::from_iter(
        products.filter(|it| !it.2.iter().any(|factor| is_quantized[factor.0.index()])),
    );
    for (index, node, factors) in products {
        for (side, (source, views)) in factors.into_iter().enumerate() {
            let wide = *rounded.entry(source).or_insert_with(|| {
                [dtype, DType::F32].into_iter().fold(source, |x, dtype| {
                    let of = Type::new(dtype, &program.type_of(x).shape);
                    let op =
                        Op::Compute(Primitive::Map(Expression::single(Function::Cast, 1, dtype)));
                    program.append(op, &[x], of, node.clone())
                })
            });
            program.instructions[index].inputs[side] = retyped(program, wide, views);
        }
    }
    program.tidy();
}

/// For each value, whether it is made from constant codes or integers, which have kernels of their own.
fn quantized_values(program: &Program) -> Vec<bool> {
    // `None` for what is no weight, since it depends on data or on a product.
    let mut found = vec![None; program.types.len()];
    for Instruction { op, inputs, outputs, .. } in &program.instructions {
        let is_quantized = match op {
            Op::Input(_)
            | Op::Stored(_)
            | Op::Compute(Primitive::MatMul(..) | Primitive::Conv(..)) => None,
            Op::Constant(it) => {
                Some(it.is_quantized() || matches!(it.dtype(), DType::I8 | DType::U8))
            }
            _ => inputs.iter().try_fold(false, |any, x| found[x.index()].map(|it: bool| any || it)),
        };
        outputs.iter().for_each(|y| found[y.index()] = is_quantized);
    }
    found.into_iter().map(|it| it == Some(true)).collect()
}

/// For a device that takes `dtypes` as they are. It must come before constants are folded, which would store them in f32.
pub fn narrow_factors(program: &mut Program, dtypes: &[DType]) {
    if !program.types.iter().any(|it| dtypes.contains(&it.dtype)) {
        return;
    }
    // Not storing its scores is worth more to attention than tensor cores are.
    super::attention::fuse(program);
    let producers = program.producers();
    for index in 0..program.instructions.len() {
        let instruction = &program.instructions[index];
        if !is_product(instruction) {
            continue;
        }
        let sources = [0, 1].map(|side| {
            let (wide, views) = under_views(program, &producers, instruction.inputs[side]);
            let cast = &program.instructions[producers[wide.index()]];
            let is_widened = cast.function() == Some(Function::Cast)
                && program.type_of(wide).dtype == DType::F32;
            is_widened.then(|| (cast.inputs[0], views))
        });
        let [Some(first), Some(second)] = sources else { continue };
        let dtype = program.type_of(first.0).dtype;
        if dtypes.contains(&dtype) && program.type_of(second.0).dtype == dtype {
            for (side, (narrow, views)) in [first, second].into_iter().enumerate() {
                program.instructions[index].inputs[side] = retyped(program, narrow, views);
            }
        }
    }
    program.tidy();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::autodiff;
    use crate::runtime::plan::Plan;
    use crate::runtime::program::{Builder, Type};

    #[test]
    fn a_product_and_its_gradients_read_halves_only_where_the_device_takes_them() {
        for (taken, expected) in [(DType::F16, DType::F16), (DType::BF16, DType::F32)] {
            let mut b = Builder::default();
            let x = [[4, 8], [8, 8]].map(|shape| b.input(Type::new(DType::F16, &shape)));
            let loss =
                b.matmul(x[0], x[1]).and_then(|y| b.mul(y, y)).and_then(|it| b.total(it)).unwrap();
            let gradients = Vec::from_iter(
                autodiff::gradients(&mut b, loss, &x).unwrap().into_iter().flatten(),
            );
            let mut program = b.finish(&gradients);
            narrow_factors(&mut program, &[taken]);
            let products = Plan::of(program).steps.into_iter().filter(|it| it.kind() == "matmul");
            let factors = Vec::from_iter(products.flat_map(|it| it.inputs).map(|it| it.dtype));
            assert_eq!(factors, [expected; 6]);
        }
    }
}
