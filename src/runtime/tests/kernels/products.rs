//! Matrix products.

use proptest::prelude::*;

use super::any_width;
use crate::runtime::plan::Plan;
use crate::runtime::program::Function;
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::tests::case::{Case, assert_matches_reference, program_of, quarters, sessions};

proptest! {
    #![proptest_config(seeded_cases(60))]

    #[test]
    fn matmul_of_any_strides(
        (m, k, n) in (1..30_usize, any_width(), any_width()),
        flipped in any::<[bool; 2]>(),
        batch in 1..4_usize,
    ) {
        let stored = |side: usize, [rows, columns]: [usize; 2]| {
            if flipped[side] { [batch, columns, rows] } else { [batch, rows, columns] }
        };
        Case::new(&[&stored(0, [m, k]), &stored(1, [k, n]), &[n]], |b, x| {
            let [left, right] = [0, 1].map(|side| if flipped[side] { b.transpose(x[side]) } else { Ok(x[side]) });
            let product = b.matmul(left?, right?)?;
            let biased = b.add(product, x[2])?;
            b.map(Function::Relu, &[biased])
        })
        .matches_reference()
        .matches_finite_differences();
    }
}

#[test]
fn products_larger_than_a_panel_and_a_block() {
    for [m, k, n] in [[600, 20, 40], [5, 900, 50], [280, 400, 17]] {
        Case::new(&[&[m, k], &[n, k], &[n]], |b, x| {
            let weights = b.transpose(x[1])?;
            let product = b.matmul(x[0], weights)?;
            let biased = b.add(product, x[2])?;
            b.map(Function::Relu, &[biased])
        })
        .matches_reference();
    }
}

#[test]
fn products_of_mostly_zeros_even_against_infinity() {
    for [m, k, n] in [[16, 32, 192], [70, 65, 225], [300, 130, 399]] {
        let left = quarters(&[k, m], 0).to_vec::<f32>();
        let left = left.into_iter().map(|x| if x.abs() > 1.7 { x } else { 0.0 }).collect();
        let mut right = quarters(&[k, n], 1).to_vec::<f32>();
        (right[3], right[k * n - 1]) = (f32::INFINITY, f32::NAN);
        let inputs = [Tensor::new(&[k, m], left), Tensor::new(&[k, n], right), quarters(&[n], 2)];
        let program = program_of(&inputs, |b, x| {
            let left = b.transpose(x[0])?;
            let product = b.matmul(left, x[1])?;
            let biased = b.add(product, x[2])?;
            Ok(vec![b.map(Function::Relu, &[biased])?])
        });
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}

#[test]
fn products_decode_bytes_on_either_side() {
    for [m, k, n] in [[3, 5, 2], [20, 500, 130], [270, 33, 17], [17, 64, 200]] {
        let bytes = (0..m * k).map(|index| (index * 37 % 256) as u8).collect();
        let inputs = [Tensor::new(&[m, 1, k], bytes), quarters(&[k, n], 0), quarters(&[n, m], 1)];
        let program = program_of(&inputs, |b, x| {
            let levels = b.cast(x[0], DType::F32)?;
            let scaled = b.scale(levels, 0.125)?;
            let shifted = b.map_with(Function::Add, scaled, -16.0)?;
            let flat = b.reshape(shifted, &[m, k])?;
            let (flipped, active) = (b.transpose(flat)?, b.map(Function::Relu, &[x[2]])?);
            Ok(vec![b.matmul(flat, x[1])?, b.matmul(active, flat)?, b.matmul(flat, flipped)?])
        });
        assert_eq!(Plan::of(program.clone()).steps.len(), 4, "the floats are never stored");
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}

#[test]
fn products_of_doubles_and_of_long_integers() {
    let inputs = [quarters(&[2, 7, 150], 0), quarters(&[2, 21, 150], 1), quarters(&[21], 2)]
        .map(|it| it.cast(DType::F64));
    let program = program_of(&inputs, |b, x| {
        let product = b.transpose(x[1]).and_then(|right| b.matmul(x[0], right))?;
        Ok(vec![b.add(product, x[2]).and_then(|it| b.map(Function::Relu, &[it]))?])
    });
    assert_matches_reference(&program, &inputs, [0.0, 0.0]);

    let inputs = [Tensor::new(&[1, 1], vec![3_000_000_001_i64])];
    let program = program_of(&inputs, |b, x| Ok(vec![b.matmul(x[0], x[0])?]));
    let (_, mut session) = sessions().next().unwrap();
    let executable = session.compile(program).unwrap();
    assert_eq!(
        session.run(&executable, &inputs).unwrap()[0].to_vec::<i64>(),
        [9_000_000_006_000_000_001]
    );
}
