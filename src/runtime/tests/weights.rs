//! The kernels that have constant weights built in, and what plans do with constants.

use anyhow::Result;
use proptest::prelude::*;

use super::case::{assert_matches_reference, program_of, quarters, sessions};
use super::kernels::{any_width, any_window};
use crate::runtime::plan::Plan;
use crate::runtime::program::formula::clamp;
use crate::runtime::program::{Builder, Conv, Value, Window};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{Coded, DType, Scheme, Tensor};

/// As in a file, it starts at an odd address.
fn unaligned(shape: &[usize]) -> Tensor {
    let tensor = quarters(shape, 1);
    let shifted = bytes::Bytes::from([&[0], &tensor.bytes()[..]].concat());
    Tensor::from_bytes(tensor.dtype(), shape, shifted.slice(1..)).unwrap()
}

/// The product of the input and `weights`, bare and with each kind of epilogue.
#[track_caller]
fn check(
    input: &[usize],
    weights: &[usize],
    absolute: f64,
    product: impl Fn(&mut Builder, Value, Value) -> Result<Value>,
) {
    let inputs = [quarters(input, 0)];
    let program = program_of(&inputs, |b, x| {
        let weights = b.constant(unaligned(weights));
        let (bare, second) = (product(b, x[0], weights)?, product(b, x[0], weights)?);
        let shape = b.shape(bare);
        let bias = b.constant(quarters(&[&shape[1..2], &vec![1; shape.len() - 2][..]].concat(), 2));
        Ok(vec![bare, b.eval(clamp(bare + (second + bias), -9.0, 6.0))?])
    });
    let steps = Plan::of(program.clone()).steps;
    assert!(steps.iter().all(|step| step.kind() != "elementwise"), "the epilogue is fused");
    assert_matches_reference(&program, &inputs, [0.0, absolute]);
}

proptest! {
    #![proptest_config(seeded_cases(40))]

    #[test]
    fn linear_layers((m, k, n) in (1..30_usize, any_width(), any_width()), is_flipped: bool) {
        check(&[m, k], &if is_flipped { [n, k] } else { [k, n] }, 0.0, |b, x, weights| {
            let weights = if is_flipped { b.transpose(weights)? } else { weights };
            b.matmul(x, weights)
        });
    }

    #[test]
    fn halves_stay_narrow((m, k, n) in (prop_oneof![Just(1_usize), 2..30_usize], any_width(), any_width()), is_brain: bool) {
        let dtype = if is_brain { DType::BF16 } else { DType::F16 };
        let codes = (dtype.into(), quarters(&[n, k], 1).cast(dtype).bytes());
        let table = Tensor::from_codes(DType::F32, Coded::new(codes, &[n, k], &Scheme::Tensor, (vec![1.0], vec![])));
        let inputs = [quarters(&[m, k], 0), Tensor::new(&[2], vec![-1, 0_i64])];
        let program = program_of(&inputs, |b, x| {
            let table = b.constant(table.clone());
            Ok(vec![b.transpose(table).and_then(|it| b.matmul(x[0], it))?, b.gather(table, 0, x[1])?])
        });
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }

    #[test]
    fn convolutions(window in any_window(), (depth, filters, groups) in (1..6_usize, any_width(), 1..3_usize), batch in 1..4_usize) {
        let weights = [filters * groups, depth, window.kernel[0], window.kernel[1]];
        check(&[batch, depth * groups, 13, 11], &weights, 0.0, |b, x, weights| b.conv(Conv { window, groups, pool: None }, x, weights));
    }

    #[test]
    fn depthwise_convolutions(window in any_window(), groups in any_width(), width in 7..24_usize) {
        let weights = [groups, 1, window.kernel[0], window.kernel[1]];
        check(&[2, groups, 8, width], &weights, 0.0, |b, x, weights| b.conv(Conv { window, groups, pool: None }, x, weights));
    }
}

#[test]
fn linear_layers_larger_than_a_block_and_the_cache() {
    for [m, k, n] in [[600, 20, 40], [1, 2000, 130], [120, 1100, 17]] {
        check(&[m, k], &[k, n], 0.0, |b, x, weights| b.matmul(x, weights));
    }
}

#[test]
fn convolutions_in_winograd_tiles() {
    for (images, filters, pad) in
        [([1, 32, 14, 14], 144, 1), ([3, 35, 9, 11], 32, 0), ([1, 40, 33, 39], 32, 2)]
    {
        let window = Window {
            stride: [1, 1],
            pad_before: [pad, 1],
            pad_after: [1, pad],
            ..Window::tiling([3, 3])
        };
        // The results are about 25, so this is 2e-5 of them.
        check(&images, &[filters, images[1], 3, 3], 1e-3, |b, x, weights| {
            b.conv(Conv { window, groups: 1, pool: None }, x, weights)
        });
    }
}

#[test]
fn convolutions_that_are_mostly_padding() {
    for (stride, dilation) in [(1, 1), (1, 4), (2, 9)] {
        let window = Window {
            kernel: [3, 3],
            stride: [stride; 2],
            dilation: [dilation; 2],
            pad_before: [dilation; 2],
            pad_after: [dilation; 2],
        };
        check(&[2, 100, 5, 6], &[70, 100, 3, 3], 0.0, |b, x, weights| {
            b.conv(Conv { window, groups: 1, pool: None }, x, weights)
        });
    }
}

#[test]
fn large_constants_are_computed_once() {
    let inputs = [quarters(&[3, 90], 0)];
    let program = program_of(&inputs, |b, x| {
        let stored = b.constant(unaligned(&[80, 90]));
        let weights = b.eval(stored * 0.5 + 1.0).and_then(|it| b.transpose(it))?;
        Ok(vec![b.matmul(x[0], weights)?, weights])
    });
    assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    let (_, mut session) = sessions().next().unwrap();
    let executable = session.compile(program).unwrap();
    session.timeline = Some(Vec::new());
    session.run(&executable, &inputs).unwrap();
    let kinds: Vec<_> = session.timeline.unwrap()[0].steps.iter().map(|step| step.kind).collect();
    assert_eq!(kinds, ["matmul", "copy"]);
}
