//! Elementwise functions and casts.

use crate::runtime::program::{Function, Special};
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::tests::case::{
    Case, assert_close, assert_matches_reference, noise, program_of, sessions,
};

const UNARY: [Function; 11] = {
    use Function::*;
    [Neg, Abs, Floor, Round, Relu, Exp, Log, Sqrt, Tanh, Sigmoid, Erf]
};
const BINARY: [Function; 12] = {
    use Function::*;
    [Add, Sub, Mul, Div, Mod, Pow, Max, Min, Rem, Equal, Less, LessOrEqual]
};
const SPECIAL: [f32; 9] =
    [0.0, 1.0, -1.0, 0.5, 3.0, -7.25, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

#[test]
fn unary_functions_are_accurate_over_their_range() {
    let sweep =
        (-4000..4000).map(|step| step as f32 / 40.3).chain((0..200).map(|step| 0.8_f32.powi(step)));
    let values: Vec<f32> = sweep.chain(SPECIAL).chain([88.7, 1e-40, f32::MAX, f32::MIN]).collect();
    let inputs = [Tensor::new(&[values.len()], values)];
    for function in UNARY.into_iter().chain([Function::Special(Special::Log1p)]) {
        let program = program_of(&inputs, |b, x| Ok(vec![b.map(function, x)?]));
        assert_matches_reference(&program, &inputs, [6e-7, 2e-38]);
    }
}

#[test]
fn binary_functions_agree_in_either_order_and_every_type() {
    use DType::*;
    for dtype in [F32, F16, BF16, F64, I32, U8, I64, U64] {
        let inputs =
            [[9, 1], [1, 9]].map(|shape| Tensor::new(&shape, SPECIAL.to_vec()).cast(dtype));
        for function in BINARY {
            let program = program_of(&inputs, |b, x| {
                let (left, right) = (b.broadcast(x[0], &[9, 9])?, b.broadcast(x[1], &[9, 9])?);
                let negated = b.map(Function::Neg, &[right])?;
                Ok(vec![b.map(function, &[left, negated])?, b.map(function, x)?])
            });
            assert_matches_reference(&program, &inputs, [1e-6, 0.0]);
        }
    }
}

#[test]
fn casts_between_all_types() {
    for from in DType::ALL {
        let inputs = [noise(DType::F32, &[3, 50], 0).cast(from)];
        let program = program_of(&inputs, |b, x| {
            let flipped = b.transpose(x[0])?;
            DType::ALL.into_iter().map(|to| b.cast(flipped, to)).collect()
        });
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}

#[test]
fn special_functions_and_their_gradients() {
    use Special::*;
    for function in [Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Log1p, Expm1]
    {
        let centre = if function == Acosh { 2.0 } else { 0.0 };
        Case::new(&[&[40]], |b, x| b.eval(function.of(x[0] * 0.4 + centre)))
            .matches_reference()
            .matches_finite_differences();
    }
}

#[test]
fn elementwise_gradients() {
    for function in UNARY.into_iter().filter(|&function| function != Function::Floor) {
        Case::new(&[&[70]], |b, x| {
            let needs_positive = matches!(function, Function::Log | Function::Sqrt);
            let x = b.map_with(Function::Add, x[0], if needs_positive { 3.0 } else { 0.0 })?;
            b.map(function, &[x])
        })
        .matches_reference()
        .matches_finite_differences();
    }
    for &function in &BINARY[..9] {
        Case::new(&[&[3, 1, 30], &[4, 1]], |b, x| {
            let positive =
                [b.map_with(Function::Add, x[0], 2.5)?, b.map_with(Function::Add, x[1], 2.5)?];
            let result = b.map(function, &positive)?;
            let smaller = b.map(Function::Less, x)?;
            b.map(Function::Select, &[smaller, result, x[0]])
        })
        .matches_reference()
        .matches_finite_differences();
    }
}

#[test]
fn casts_to_narrow_types_round_and_wrap_as_the_reference_does() {
    let near =
        |step: i32| [1.0, 1.0 + 1.0 / 2048.0, -1.0 - 3.0 / 256.0].map(|it| it * 1.5_f32.powi(step));
    let exact = (-30..40).flat_map(|step| {
        [1025.0, 2049.0, 2051.0, -257.0, 4095.0].map(|it| it * 2_f32.powi(step - 11))
    });
    let values: Vec<f32> = (-60..60).flat_map(near).chain(exact).chain(SPECIAL).collect();
    let inputs = [Tensor::new(&[values.len()], values.clone())];
    for dtype in [DType::I8, DType::U8, DType::I16, DType::U16] {
        let program = program_of(&inputs, |b, x| Ok(vec![b.cast(x[0], dtype)?]));
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
    let halves =
        Tensor::new(inputs[0].shape(), values.iter().copied().map(half::f16::from_f32).collect());
    let brains =
        Tensor::new(inputs[0].shape(), values.into_iter().map(half::bf16::from_f32).collect());
    for (what, mut session) in sessions() {
        let program = program_of(&inputs, |b, x| {
            Ok(vec![b.cast(x[0], DType::F16)?, b.cast(x[0], DType::BF16)?])
        });
        let executable = session.compile(program).unwrap();
        for (found, expected) in
            session.run(&executable, &inputs).unwrap().iter().zip([&halves, &brains])
        {
            assert_close(found, expected, [0.0, 0.0], &what);
        }
    }
    let every_half =
        [Tensor::new(&[1 << 16], Vec::from_iter(0..=u16::MAX)).reinterpreted(DType::F16)];
    let program = program_of(&every_half, |b, x| Ok(vec![b.cast(x[0], DType::F32)?]));
    assert_matches_reference(&program, &every_half, [0.0, 0.0]);
}

#[test]
fn sines_of_small_and_large_angles() {
    let angles = (-4000..4000)
        .map(|step| step as f32 * 2.047)
        .chain((0..600).map(|step| 1.1_f32.powi(step - 300)));
    let inputs = [Tensor::new(&[8600 + SPECIAL.len()], angles.chain(SPECIAL).collect())];
    let program = program_of(&inputs, |b, x| {
        Ok(vec![b.eval(Special::Sin.of(x[0]))?, b.eval(Special::Cos.of(x[0]))?])
    });
    assert_matches_reference(&program, &inputs, [0.0, 2e-7]);
}
