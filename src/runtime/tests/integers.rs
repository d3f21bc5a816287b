//! Products with quantized weights. Scales are powers of two, so results are exact, ties and all.

use anyhow::Result;
use proptest::prelude::*;

use super::case::{assert_matches_reference, noise, program_of, quarters, sessions};
use super::kernels::{any_width, any_window};
use crate::runtime::plan::Plan;
use crate::runtime::program::formula::{Formula, cast, clamp, relu, round};
use crate::runtime::program::{
    Activations, Builder, Conv, Integer, Primitive, Program, Type, Value, Window,
};
use crate::runtime::tensor::{Code, Coded, DType, Scales, Scheme, Tensor};
use crate::runtime::{random, seeded_cases};

fn draws(count: usize, below: u32, stream: u64) -> impl Iterator<Item = u32> {
    let key = random::key(3, stream);
    (0..count as u32).map(move |at| (random::uniform(key, at) * below as f32) as u32)
}

fn bytes(dtype: DType, shape: &[usize], stream: u64) -> Tensor {
    let values = draws(shape.iter().product(), 256, stream).map(|it| it as u8);
    Tensor::new(shape, values.collect()).reinterpreted(dtype)
}

#[derive(Clone, Debug)]
struct Kind {
    code: Code,
    block: Option<usize>,
    has_zero_points: bool,
    has_half_scales: bool,
}

fn any_kind() -> impl Strategy<Value = Kind> {
    let codes = vec![DType::I8.into(), DType::U8.into(), Code::I4, Code::U4, Code::I2];
    let blocks = prop::sample::select(vec![None, None, Some(6), Some(16), Some(32)]);
    (prop::sample::select(codes), blocks, any::<[bool; 2]>()).prop_map(
        |(code, block, [has_zero_points, has_half_scales])| Kind {
            code,
            block,
            has_zero_points,
            has_half_scales,
        },
    )
}

fn any_byte() -> impl Strategy<Value = DType> {
    prop::sample::select(vec![DType::U8, DType::I8])
}

impl Kind {
    fn plain(code: impl Into<Code>, block: Option<usize>) -> Self {
        Self { code: code.into(), block, has_zero_points: false, has_half_scales: false }
    }

    /// Their channels are along the first axis, and their blocks along the second.
    fn weights(&self, shape: &[usize], rounds_inputs: bool) -> Tensor {
        let scheme = match self.block.filter(|&size| size <= shape[1]) {
            Some(size) => Scheme::Block { axis: 1, size },
            None => Scheme::Channel { axis: 0 },
        };
        let (code, count) = (self.code, scheme.scale_count(shape));
        let codes = bytes(DType::U8, &[code.size_bytes(shape.iter().product())], 1).bytes();
        let scales =
            draws(count, 2, 2).map(|it| [-0.5, 0.25][it as usize] / (1 << code.bits()) as f32);
        let zeros = draws(if self.has_zero_points { count } else { 0 }, 1 << code.bits(), 3);
        let levels = code.levels();
        let scales = Tensor::new(&[count], scales.collect());
        let scales = match self.has_half_scales {
            true => Scales::Halves(scales.cast(DType::F16).bytes()),
            false => Scales::Floats(scales.to_vec()),
        };
        let parameters = (scales, zeros.map(|it| levels[it as usize] as i32).collect());
        let mut coded = Coded::new((code, codes), shape, &scheme, parameters);
        coded.rounds_inputs = rounds_inputs;
        Tensor::from_codes(DType::F32, coded)
    }
}

fn dequantized(x: impl Into<Formula>, scale: f64, zero: f64) -> Formula {
    (cast(x, DType::F32) - zero) * scale
}

fn quantized(x: impl Into<Formula>, scale: f64, zero: f64, dtype: DType) -> Formula {
    let [low, high] = dtype.limits().map(|it| it.to_f64());
    cast(clamp(round(x.into() / scale) + zero, low, high), dtype)
}

fn kinds_of(program: &Program) -> Vec<&'static str> {
    Plan::of(program.clone()).steps.iter().map(|it| it.kind()).filter(|&it| it != "copy").collect()
}

/// Bytes times `weights`: as floats, as bytes, and as the end of a quantized residual block.
#[track_caller]
fn check_bytes(
    (shape, dtype): (&[usize], DType),
    weights: &Tensor,
    product: impl Fn(&mut Builder, Value, Value) -> Result<Value>,
) {
    let inputs = [bytes(dtype, shape, 0)];
    let program = program_of(&inputs, |b, x| {
        let (x, weights) =
            (b.eval(dequantized(x[0], 1.0 / 16.0, 77.0))?, b.constant(weights.clone()));
        let [bare, first, second] = [(); 3].map(|()| product(b, x, weights).unwrap());
        let shape = b.shape(bare);
        let bias = b.constant(quarters(&[&shape[1..2], &vec![1; shape.len() - 2][..]].concat(), 2));
        let skipped = b.eval(quantized(relu(first + bias), 0.125, 3.0, dtype))?;
        let rounded = dequantized(quantized(second + bias, 0.25, 101.0, DType::U8), 0.25, 101.0);
        let sum = relu(rounded + dequantized(skipped, 0.125, 3.0));
        Ok(vec![bare, skipped, b.eval(quantized(sum, 0.5, 5.0, dtype))?])
    });
    let kinds = kinds_of(&program);
    assert!(kinds.len() == 3 && kinds.iter().all(|it| it.starts_with("integer")), "{kinds:?}");
    assert_matches_reference(&program, &inputs, [0.0, 0.0]);
}

/// The planner must choose `input`, and the kernel agree with the reference on what that means.
#[track_caller]
fn check_floats(x: Tensor, weights: &Tensor, conv: Option<Conv>, input: Activations) {
    let (inputs, product) = ([x], Primitive::Integer(Integer::new(conv, input)));
    let plain = program_of(&inputs, |b, x| {
        let weights = b.constant(weights.clone());
        Ok(vec![match conv {
            Some(conv) => b.conv(conv, x[0], weights)?,
            None => b.matmul(x[0], weights)?,
        }])
    });
    assert!(Plan::of(plain.clone()).steps.iter().any(|it| it.primitive == product));
    let program = program_of(&inputs, |b, x| {
        let weights = b.constant(weights.clone());
        Ok(vec![b.compute(
            product.clone(),
            &[x[0], weights],
            plain.type_of(plain.outputs[0]).clone(),
        )?])
    });
    assert_matches_reference(&program, &inputs, [1e-5, 2e-5]);
}

fn transposed(weights: Tensor) -> Tensor {
    weights.view(weights.layout().permuted(&[1, 0]))
}

proptest! {
    #![proptest_config(seeded_cases(40))]

    #[test]
    fn bytes_times_a_matrix((m, k, n) in (2..30_usize, any_width(), any_width()), kind in any_kind(), dtype in any_byte()) {
        check_bytes((&[m, k], dtype), &transposed(kind.weights(&[n, k], false)), Builder::matmul);
    }

    #[test]
    fn convolutions_of_bytes(
        window in any_window(),
        (depth, filters, groups) in (2..20_usize, 1..40_usize, 1..3_usize),
        kind in any_kind(),
        dtype in any_byte(),
    ) {
        let weights = kind.weights(&[filters * groups, depth, window.kernel[0], window.kernel[1]], false);
        check_bytes((&[2, depth * groups, 9, 8], dtype), &weights, |b, x, weights| b.conv(Conv { window, groups, pool: None }, x, weights));
    }

    #[test]
    fn depthwise_convolutions_of_bytes(window in any_window(), groups in 2..70_usize, kind in any_kind(), dtype in any_byte()) {
        let weights = kind.weights(&[groups, 1, window.kernel[0], window.kernel[1]], false);
        check_bytes((&[2, groups, 8, 9], dtype), &weights, |b, x, weights| b.conv(Conv { window, groups, pool: None }, x, weights));
    }

    #[test]
    fn rows_are_rounded_block_by_block((m, k, n) in (1..30_usize, any_width(), any_width()), kind in any_kind()) {
        let block = kind.block.unwrap_or(k).min(k);
        check_floats(noise(DType::F32, &[m, k], 0), &transposed(kind.weights(&[n, k], true)), None, Activations::Rows { block });
    }

    #[test]
    fn one_row_meets_the_codes_as_they_lie((blocks, n) in (1..9_usize, any_width()), kind in any_kind()) {
        let (k, kind) = (blocks * 32, Kind { has_zero_points: false, ..kind });
        let input = Activations::Rows { block: kind.block.unwrap_or(k) };
        check_floats(noise(DType::F32, &[1, k], 0), &transposed(kind.weights(&[n, k], true)), None, input);
    }

    #[test]
    fn images_are_rounded_one_by_one(window in any_window(), (batch, depth, filters) in (1..4_usize, 1..20_usize, 1..40_usize), kind in any_kind()) {
        let weights = kind.weights(&[filters, depth, window.kernel[0], window.kernel[1]], true);
        let conv = Conv { window, groups: 1, pool: None };
        check_floats(noise(DType::F32, &[batch, depth, 9, 8], 0), &weights, Some(conv), Activations::Images);
    }

    #[test]
    fn other_codes_are_decoded_panel_by_panel(
        (m, k, n) in (1..9_usize, any_width(), any_width()),
        kind in any_kind(),
        code in prop::sample::select(vec![None, Some(Code::E2M1), Some(Code::E2M3)]),
    ) {
        let kind = code.map_or(kind.clone(), |code| Kind { code, has_zero_points: false, ..kind });
        let inputs = [quarters(&[m, k], 0), quarters(&[1, k, 3, 4], 1), Tensor::new(&[2], vec![-1, 0_i64])];
        let program = program_of(&inputs, |b, x| {
            let (table, filters) = (kind.weights(&[n, k], false), kind.weights(&[n, k, 2, 2], false));
            let (table, filters) = (b.constant(table), b.constant(filters));
            let conv = Conv { window: Window::tiling([2, 2]), groups: 1, pool: None };
            let product = b.transpose(table).and_then(|it| b.matmul(x[0], it))?;
            Ok(vec![product, b.conv(conv, x[1], filters)?, b.gather(table, 0, x[2])?])
        });
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}

#[test]
fn products_larger_than_a_block_and_a_panel() {
    for (code, block) in [(DType::I8.into(), None), (Code::I4, None), (Code::U4, Some(32))] {
        let kind = Kind { has_zero_points: code == Code::U4, ..Kind::plain(code, block) };
        for [m, k, n] in [[600, 20, 9], [2, 1100, 70]] {
            check_bytes(
                (&[m, k], DType::U8),
                &transposed(kind.weights(&[n, k], false)),
                Builder::matmul,
            );
        }
        let input = Activations::Rows { block: block.unwrap_or(1100) };
        let weights = transposed(kind.weights(&[40, 1100], true));
        check_floats(noise(DType::F32, &[29, 1100], 0), &weights, None, input);
    }
}

#[test]
fn sums_neither_saturate_at_16_bits_nor_round_at_24() {
    for (terms, expected) in [(64, 2_072_640), (1001, 32_417_385)] {
        let codes = (DType::I8.into(), vec![127; terms].into());
        let coded = Coded::new(codes, &[terms, 1], &Scheme::Tensor, (vec![1.0], vec![]));
        let (inputs, weights) = (
            [Tensor::new(&[1, terms], vec![255_u8; terms])],
            Tensor::from_codes(DType::F32, coded),
        );
        let program = program_of(&inputs, |b, x| {
            let operands = [x[0], b.constant(weights.clone()), b.eval(1.0)?, b.eval(0.0)?];
            let product = Primitive::Integer(Integer::new(None, Activations::Bytes));
            Ok(vec![b.compute(product, &operands, Type::new(DType::I32, &[1, 1]))?])
        });
        for (name, mut session) in sessions() {
            let executable = session.compile(program.clone()).unwrap();
            assert_eq!(
                session.run(&executable, &inputs).unwrap()[0].to_vec::<i32>(),
                [expected],
                "{name}"
            );
        }
    }
}

#[test]
fn nan_and_infinity_spoil_only_their_own_row_or_image() {
    let kind = Kind::plain(Code::I4, Some(16));
    let mut values = noise(DType::F32, &[5 * 48], 0).to_vec::<f32>();
    (values[50], values[100], values[150]) = (f32::NAN, f32::NEG_INFINITY, -f32::NAN);
    values[192..].fill(0.0);
    let weights = transposed(kind.weights(&[7, 48], true));
    check_floats(
        Tensor::new(&[5, 48], values.clone()),
        &weights,
        None,
        Activations::Rows { block: 16 },
    );
    let conv = Conv { window: Window::tiling([1, 1]), groups: 1, pool: None };
    let weights = kind.weights(&[7, 16, 1, 1], true);
    check_floats(Tensor::new(&[5, 16, 3, 1], values), &weights, Some(conv), Activations::Images);
}

#[test]
fn pooling_between_products_stays_in_bytes() {
    for dtype in [DType::U8, DType::I8] {
        let inputs = [bytes(dtype, &[2, 37, 7, 6], 0)];
        let kind = Kind::plain(DType::I8, None);
        let program = program_of(&inputs, |b, x| {
            let window = Window { pad_before: [1, 1], stride: [2, 2], ..Window::tiling([3, 3]) };
            let [maxima, _] =
                b.eval(dequantized(x[0], 0.5, 9.0)).and_then(|it| b.max_pool(window, it))?;
            let maxima = b.eval(dequantized(quantized(maxima, 0.5, 9.0, dtype), 0.5, 9.0))?;
            let weights = b.constant(kind.weights(&[5, 37, 3, 3], false));
            Ok(vec![b.conv(Conv { window, groups: 1, pool: None }, maxima, weights)?])
        });
        assert_eq!(kinds_of(&program), ["max pool", "integer conv"]);
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}
