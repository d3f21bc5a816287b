//! Reductions, scans and softmax.

use proptest::prelude::*;

use super::any_width;
use crate::runtime::program::{Builder, Function, Reducer, Scale, Value};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::tests::case::{Case, assert_matches_reference, noise, program_of, quarters};

proptest! {
    #![proptest_config(seeded_cases(60))]

    #[test]
    fn reductions_over_any_axes_in_any_order(
        shape in (1..4_usize, any_width(), 1..6_usize, 1..4_usize),
        order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        axes in prop::sample::subsequence(&[0, 1, 2, 3][..], 1..=4),
        reducer in prop::sample::select(&[Reducer::Sum, Reducer::Max][..]),
    ) {
        Case::new(&[&<[usize; 4]>::from(shape)], |b, x| {
            let permuted = b.permute(x[0], &order)?;
            b.reduce(reducer, permuted, &axes)
        })
        .matches_reference()
        .matches_finite_differences();
    }
}

#[test]
fn reductions_of_terms_that_are_computed_on_the_way() {
    for shape in [[1, 700, 64], [3, 300, 5], [2, 9000, 1]] {
        for is_also_kept in [false, true] {
            let case = Case::new(&[&shape, &shape, &shape[2..]], |b, x| {
                let terms = b.sub(x[0], x[2]).and_then(|it| b.mul(it, x[1]))?;
                let sums = b.reduce(Reducer::Sum, terms, &[1])?;
                if is_also_kept { b.add(terms, sums) } else { Ok(sums) }
            });
            case.matches_reference();
        }
    }
}

#[test]
fn reductions_longer_than_a_block() {
    for shape in [[2, 5000, 1], [3, 300, 40], [1, 20_000, 3]] {
        for reducer in [Reducer::Sum, Reducer::Max] {
            Case::new(&[&shape], |b, x| b.reduce(reducer, x[0], &[1])).matches_reference();
        }
    }
}

#[test]
fn a_long_sum_keeps_its_precision() {
    let tenths = [Tensor::filled(DType::F32, &[1 << 20], 0.1)];
    assert_matches_reference(
        &program_of(&tenths, |b, x| Ok(vec![b.total(x[0])?])),
        &tenths,
        [2e-5, 0.0],
    );
}

#[test]
fn softmax_of_any_width() {
    for width in [1, 3, 4, 8, 10, 16, 17, 33, 1000] {
        for scale in [Scale::Probability, Scale::LogProbability] {
            Case::new(&[&[5, width]], |b, x| b.softmax(scale, x[0]))
                .matches_reference()
                .matches_finite_differences();
        }
    }
}

#[test]
fn scans_products_and_combining_scatters() {
    let inputs =
        [quarters(&[11, 37], 0), Tensor::new(&[4], vec![3_i64, -1, 3, 0]), quarters(&[4, 37], 1)];
    let program = program_of(&inputs, |b, x| {
        let mut results = vec![b.scan(Function::Add, x[0], 1)?, b.scan(Function::Mul, x[0], 0)?];
        results.extend([
            b.reduce(Reducer::Product, x[0], &[0])?,
            b.reduce(Reducer::Product, x[0], &[1])?,
        ]);
        for function in [Function::Mul, Function::Max, Function::Min] {
            results.push(b.scatter(x[0], x[1], x[2], Some(function))?);
        }
        Ok(results)
    });
    assert_matches_reference(&program, &inputs, [1e-5, 0.0]);
}

#[test]
fn gradients_of_products_and_scatters_with_zeros_and_repeated_places() {
    // Rows with no zero, with one, and with two.
    let holes = [[1.0_f64, 1., 1., 1.], [1., 0., 1., 1.], [0., 1., 0., 1.]];
    let holed = |b: &mut Builder, x: Value| {
        let kept = b.constant(Tensor::new(&[3, 4], holes.concat()).cast(b.dtype(x)));
        // Zero, with a slope of 1.
        let fixed = b.constant(noise(b.dtype(x), &[3, 4], 0));
        b.eval(x - fixed * (1.0 - kept))
    };
    let shapes: &[&[usize]] = &[&[3, 4]];
    Case::new(shapes, |b, x| holed(b, x[0]).and_then(|it| b.reduce(Reducer::Product, it, &[1])))
        .matches_finite_differences();
    Case::new(shapes, |b, x| holed(b, x[0]).and_then(|it| b.scan(Function::Mul, it, 1)))
        .matches_finite_differences();
    for combine in
        [None, Some(Function::Add), Some(Function::Mul), Some(Function::Max), Some(Function::Min)]
    {
        Case::new(&[&[3, 4], &[5, 4]], |b, x| {
            let (indices, rows) =
                (b.constant(Tensor::new(&[3], vec![3_i64, 0, -2])), holed(b, x[0])?);
            b.scatter(x[1], indices, rows, combine)
        })
        .matches_finite_differences()
        .matches_reference();
    }
}
