//! Attention as one step, and products of one row or column.

use proptest::prelude::*;

use super::case::{Case, assert_matches_reference, noise, program_of, quarters};
use super::kernels::any_width;
use crate::runtime::plan::Plan;
use crate::runtime::program::formula::{clamp, equal, not, select};
use crate::runtime::program::{Scale, Value};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{DType, Tensor};

proptest! {
    #![proptest_config(seeded_cases(30))]

    #[test]
    fn attention_is_one_step(
        (queries, keys, depth, size) in (1..60_usize, any_width(), 1..20_usize, any_width()),
        mask_rows in prop::option::of(any::<bool>()),
        is_guarded: bool,
    ) {
        // The mask hides some keys, and for the first sequence's first query, all.
        let mask_shape = [2, 1, if mask_rows == Some(true) { queries } else { 1 }, keys];
        let mut mask: Vec<f32> = quarters(&mask_shape, 3).to_vec();
        mask.iter_mut().enumerate().filter(|(at, it)| *at < keys || **it < -1.0).for_each(|(_, it)| *it = f32::NEG_INFINITY);
        let shapes = [[2, queries, 2, depth], [2, keys, 2, depth], [2, keys, 2, size]];
        let mut inputs: Vec<Tensor> = shapes.iter().zip(0..).map(|(it, at)| noise(DType::F32, it, at)).collect();
        inputs.push(Tensor::new(&mask_shape, mask));
        let program = program_of(&inputs, |b, x| {
            let [q, k, v] = [0, 1, 2].map(|at| b.swap_axes(x[at], 1, 2).unwrap());
            let (q, k) = (b.scale(q, 0.7)?, b.transpose(k)?);
            let scores = b.matmul(q, k)?;
            let scaled = b.eval(scores / 3.0)?;
            let logits = if mask_rows.is_some() { b.add(x[3], scaled)? } else { scaled };
            let p: Value = b.softmax(Scale::Probability, logits)?;
            let weights = if is_guarded { b.eval(select(not(equal(p, p)), 0.0, p))? } else { p };
            let heads = b.matmul(weights, v)?;
            Ok(vec![b.swap_axes(heads, 1, 2)?])
        });
        let kinds: Vec<_> = Plan::of(program.clone()).steps.iter().map(|it| it.kind()).filter(|it| *it != "copy").collect();
        prop_assert_eq!(kinds, ["attention"]);
        assert_matches_reference(&program, &inputs, [1e-5, 1e-5]);
    }
}

#[test]
fn keys_that_a_band_hides_are_passed_over() {
    for (queries, keys, window) in [(1, 300, 300), (1, 300, 70), (150, 150, 150), (90, 333, 41)] {
        let is_seen = |at: usize| {
            (keys - queries + at / keys).checked_sub(at % keys).is_some_and(|age| age < window)
        };
        let mask = (0..queries * keys).map(|at| if is_seen(at) { 0.0 } else { f32::NEG_INFINITY });
        let [q, k, v] = [(queries, 0), (keys, 1), (keys, 2)]
            .map(|(length, at)| noise(DType::F32, &[1, 3, length, 16], at));
        let inputs = [q, k, v, Tensor::new(&[queries, keys], mask.collect())];
        let program = program_of(&inputs, |b, x| {
            let scores = b.transpose(x[1]).and_then(|it| b.matmul(x[0], it))?;
            let weights = b.add(scores, x[3]).and_then(|it| b.softmax(Scale::Probability, it))?;
            Ok(vec![b.matmul(weights, x[2])?])
        });
        assert_matches_reference(&program, &inputs, [1e-5, 1e-5]);
    }
}

#[test]
fn attention_weights_that_are_read_elsewhere_are_kept() {
    Case::new(&[&[2, 5, 4], &[2, 4, 7], &[2, 7, 3]], |b, x| {
        let weights = b.matmul(x[0], x[1]).and_then(|it| b.softmax(Scale::Probability, it))?;
        b.matmul(weights, x[2])
    })
    .matches_reference();
}

#[test]
fn products_of_one_row_or_column() {
    for [m, k, n] in [[1, 33, 1], [1, 40_001, 1], [1, 100, 7], [9, 17_000, 1]] {
        let inputs = [
            quarters(&[2, m, k], 0),
            quarters(&[2, n, k], 1),
            quarters(&[n], 2),
            quarters(&[2, m, n], 3),
        ];
        let program = program_of(&inputs, |b, x| {
            let product = b.transpose(x[1]).and_then(|right| b.matmul(x[0], right))?;
            Ok(vec![b.eval(clamp(product + x[2] + x[3], -5.0, 900.0))?])
        });
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}
