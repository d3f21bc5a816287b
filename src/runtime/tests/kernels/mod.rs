//! Each kernel, at sizes below, on and above the edges of its vectors, tiles and blocks.

mod elementwise;
mod memory;
mod moves;
mod products;
mod reductions;
mod windows;

use proptest::prelude::*;

use super::case::{Case, assert_matches_reference, program_of, quarters};
use crate::runtime::program::{Conv, Primitive, Reducer, Scale, Type, Window};
use crate::runtime::tensor::{DType, Tensor};

pub fn any_window() -> impl Strategy<Value = Window> {
    let pair = |range: std::ops::Range<usize>| [range.clone(), range];
    (pair(1..5), pair(1..3), pair(1..3), pair(0..3), pair(0..3)).prop_map(
        |(kernel, stride, dilation, pad_before, pad_after)| Window {
            kernel,
            stride,
            dilation,
            pad_before,
            pad_after,
        },
    )
}

pub fn any_width() -> impl Strategy<Value = usize> {
    prop::sample::select(&[1, 2, 3, 7, 8, 9, 16, 17, 24, 33, 48, 64, 70][..])
}

fn plain_conv(kernel: usize, pool: Option<[usize; 2]>) -> Conv {
    Conv { window: Window { stride: [1, 1], ..Window::tiling([kernel; 2]) }, groups: 1, pool }
}

#[test]
fn infinities_and_nan_pass_as_the_reference_says() {
    let mut values = quarters(&[144], 0).to_vec::<f32>();
    (values[3], values[40], values[77], values[100]) = (f32::NAN, f32::NEG_INFINITY, 1e30, -1e30);
    let inputs =
        [Tensor::new(&[1, 4, 6, 6], values), Tensor::filled(DType::F32, &[3, 4, 1, 1], 0.5)];
    let program = program_of(&inputs, |b, x| {
        Ok(vec![
            b.softmax(Scale::Probability, x[0])?,
            b.softmax(Scale::LogProbability, x[0])?,
            b.reduce(Reducer::Max, x[0], &[3])?,
            b.reduce(Reducer::Max, x[0], &[1])?,
            b.max_pool(Window::tiling([3, 3]), x[0])?[0],
            b.conv(plain_conv(1, Some([2, 2])), x[0], x[1])?,
        ])
    });
    assert_matches_reference(&program, &inputs, [1e-5, 1e-30]);
}

#[test]
fn random_numbers_do_not_depend_on_the_split() {
    let key = [Tensor::new(&[], vec![42_i64])];
    let random = Primitive::Random { stream: 3, first: u32::MAX - 5 };
    let program = program_of(&key, |b, x| {
        Ok(vec![b.compute(random.clone(), x, Type::new(DType::F32, &[1001]))?])
    });
    assert_matches_reference(&program, &key, [0.0, 0.0]);
}

#[test]
fn empty_operands() {
    Case::new(&[&[3, 0], &[0, 4]], |b, x| b.matmul(x[0], x[1])).matches_reference();
    Case::new(&[&[0, 4]], |b, x| b.softmax(Scale::Probability, x[0])).matches_reference();
    Case::new(&[&[0, 2], &[0, 3]], |b, x| b.concat(x, 1)).matches_reference();
    Case::new(&[&[0, 2, 4, 4], &[3, 2, 3, 3]], |b, x| b.conv(plain_conv(3, None), x[0], x[1]))
        .matches_reference();
}
