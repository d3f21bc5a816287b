//! Rounding, ranges and stages, each against what plain arithmetic gives.

use proptest::prelude::*;

use super::activations::Histogram;
use super::feedback::{Factor, LANES};
use super::levels::Levels;
use super::scheme::{Axes, Family, Granularity, Request};
use super::stages;
use super::tensor::{Job, Quantized};
use crate::formats::sw::Source;
use crate::model::Entry;
use crate::runtime::tensor::Tensor;
use crate::runtime::{Device, Runner, Session, random, seeded_cases};

const ROWS: Axes = Axes { depth: 1, channel: 0 };

/// Nearly normal, with a variance of 1.
fn noise(count: usize, seed: u64) -> Vec<f32> {
    let uniform = |at: usize| (random::key(seed, at as u64) >> 40) as f32 / (1 << 24) as f32;
    (0..count).map(|at| (0..12).map(|it| uniform(12 * at + it)).sum::<f32>() - 6.0).collect()
}

fn usual(family: Family) -> Request {
    Request { family, granularity: family.usual_granularity(), is_asymmetric: false }
}

fn any_request() -> impl Strategy<Value = Request> {
    let granularities =
        [Granularity::Tensor, Granularity::Channel, Granularity::Block(16), Granularity::Block(64)];
    (0..Family::ALL.len(), 0..4_usize, any::<bool>()).prop_map(
        move |(family, at, is_asymmetric)| match Family::ALL[family] {
            family if family.is_integer() => {
                Request { family, granularity: granularities[at], is_asymmetric }
            }
            family => usual(family),
        },
    )
}

/// With the values that it then stands for.
fn round(values: &[f32], shape: &[usize], request: Request, axes: Axes) -> (Quantized, Vec<f32>) {
    let entry = &Entry::of(Tensor::new(shape, values.into()));
    let request = request.ladder(shape[axes.depth])[0];
    let job = Job { entry, request, axes, moments: &[], least_scales: &[], threads: 2 };
    let made = job.run().unwrap();
    let decoded = made.entry.decoded().unwrap().to_vec();
    (made, decoded)
}

fn error(found: &[f32], expected: &[f32]) -> f64 {
    let squares = |(&a, &b): (&f32, &f32)| [f64::from(a - b).powi(2), f64::from(b).powi(2)];
    let sum = |at: usize| found.iter().zip(expected).map(|it| squares(it)[at]).sum::<f64>();
    (sum(0) / sum(1)).sqrt()
}

proptest! {
    #![proptest_config(seeded_cases(200))]

    #[test]
    fn any_scheme_shape_and_size_decodes_to_near_the_weights(
        request in any_request(),
        length in prop::sample::select(vec![1, 9, 31, 32, 172, 784]),
        (depth, power, seed) in (0..3_usize, -20..20, any::<u64>()),
    ) {
        let mut shape = vec![5, 3, 7];
        shape[depth] = length;
        let values = noise(shape.iter().product(), seed);
        let values = Vec::from_iter(values.into_iter().map(|it| it * 10_f32.powi(power)));
        let axes = Axes { depth, channel: (depth + 1) % 3 };
        let (made, decoded) = round(&values, &shape, request, axes);
        // Half as much again as the best uniform steps, or so many mantissa bits, leave of normal values.
        let bound = match request.family {
            Family::Int8 => 0.015,
            Family::Mxfp6 | Family::Mxfp8 => 0.045,
            _ => 0.17,
        };
        let found = error(&decoded, &values);
        prop_assert!(found < bound, "{found}");
        prop_assert!((found - made.error).abs() < 1e-5, "{found} and {}", made.error);
    }

    #[test]
    fn rounding_finds_the_nearest_level(request in any_request(), seed in any::<u64>()) {
        let (levels, code) = (Levels::of(request), request.encoding(ROWS).code);
        let mut all = match request.family {
            Family::Nf4 => hurray_core::NF4_LUT.into(),
            _ => code.levels(),
        };
        all.retain(|it| it.abs() <= levels.top());
        for x in noise(64, seed).into_iter().map(|it| it * levels.top() / 2.0) {
            let least = all.iter().map(|it| (it - x).abs()).fold(f32::INFINITY, f32::min);
            let [found] = levels.nearest([x]);
            prop_assert!(all.contains(&found) && (found - x).abs() <= least + 1e-6, "{x}: {found}");
        }
    }
}

#[test]
fn searched_scales_beat_the_maximum_and_use_all_sixteen_codes() {
    let values = noise(64 * 256, 1);
    let from_the_maximum = values.chunks(32).flat_map(|block| {
        let scale =
            block.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
        block.iter().map(move |it| (it / scale).round().min(7.0) * scale)
    });
    let (made, decoded) = round(&values, &[64, 256], usual(Family::Int4), ROWS);
    assert!(error(&decoded, &values) < 0.96 * error(&Vec::from_iter(from_the_maximum), &values));
    let encoded = made.entry.encoded().unwrap();
    assert!((0..16).all(|code| encoded.codes.iter().any(|it| it & 15 == code)));
    assert_eq!(8 * (encoded.codes.len() + encoded.scales.len()), values.len() * 9 / 2);
}

#[test]
fn blocks_and_tensors_of_zeros_stay_zero() {
    let mut values = noise(4 * 128, 2);
    values[64..256].fill(0.0);
    for family in Family::ALL {
        for is_asymmetric in [false, family.is_integer()] {
            let request = Request { is_asymmetric, ..usual(family) };
            let (_, decoded) = round(&values, &[4, 128], request, ROWS);
            assert!(decoded[64..256].iter().all(|&it| it == 0.0), "{request:?}");
            assert!(error(&decoded, &values) < 0.17, "{request:?}");
            let (made, decoded) = round(&[0.0; 256], &[2, 128], request, ROWS);
            assert!(made.error == 0.0 && decoded.iter().all(|&it| it == 0.0), "{request:?}");
        }
    }
}

#[test]
fn channels_of_very_different_sizes_each_keep_their_precision() {
    let sizes = [1e-9, 1e-6, 1e-3, 1.0, 1e3];
    let values = noise(5 * 128, 3);
    let values = Vec::from_iter(values.iter().enumerate().map(|(at, it)| it * sizes[at / 128]));
    for family in Family::ALL {
        let (_, decoded) = round(&values, &[5, 128], usual(family), ROWS);
        for (found, expected) in decoded.chunks(128).zip(values.chunks(128)) {
            assert!(error(found, expected) < 0.17, "{family:?}: {}", error(found, expected));
        }
    }
}

#[test]
fn feedback_lessens_the_error_of_products_with_correlated_inputs() {
    const SIZE: usize = 70;
    // Each input is its neighbour times 0.9, plus noise.
    let moment = |at: usize| 0.9_f32.powi((at / SIZE).abs_diff(at % SIZE) as i32);
    let moments = Vec::from_iter((0..SIZE * SIZE).map(moment));
    let weights = Vec::from_iter(noise(SIZE * LANES, 4).into_iter().map(|it| it * 4.0));
    let cost = |rounded: &[f32]| {
        let error = |input: usize, lane: usize| {
            (rounded[input * LANES + lane]) - weights[input * LANES + lane]
        };
        let term = |at: usize, lane| moments[at] * error(at / SIZE, lane) * error(at % SIZE, lane);
        (0..LANES).flat_map(|lane| (0..SIZE * SIZE).map(move |at| term(at, lane))).sum::<f32>()
    };
    let mut rounded = vec![0.0; weights.len()];
    Factor::new(&moments, [SIZE; 2], usize::MAX).round(
        |input| weights.as_chunks().0[input],
        |input, wanted| {
            rounded.as_chunks_mut().0[input] = wanted.map(f32::round);
            wanted.map(f32::round)
        },
    );
    // What is left is the share of an input that its neighbour does not explain: 1 - 0.9².
    let share = cost(&rounded) / cost(&Vec::from_iter(weights.iter().map(|it| it.round())));
    assert!((0.17..0.24).contains(&share), "{share}");
}

#[test]
fn a_range_covers_the_values_whatever_their_order_and_passes_over_nan() {
    let mut values = Vec::from_iter(noise(100_000, 5).into_iter().map(|it| it.max(0.0)));
    values.extend([f32::NAN, f32::INFINITY, f32::MIN]);
    let best = |values: &[f32]| {
        let mut histogram = Histogram::default();
        values.chunks(1000).for_each(|it| histogram.add(it));
        histogram.best()
    };
    let found = best(&values);
    assert!(found.zero == 0.0 && (3.3..4.5).contains(&(255.0 * found.scale)), "{found:?}");
    values.sort_by(f32::total_cmp);
    assert_eq!(best(&values).scale, found.scale);
}

#[test]
fn a_large_matrix_is_rounded_as_its_rows_would_be_alone() {
    let ([rows, columns], values) = ([203, 96], noise(203 * 96, 8));
    for family in [Family::Int4, Family::Int8] {
        let whole = round(&values, &[rows, columns], usual(family), ROWS).1;
        let parts = values
            .chunks(7 * columns)
            .flat_map(|it| round(it, &[7, columns], usual(family), ROWS).1);
        assert!(whole.into_iter().eq(parts), "{family:?}");
    }
}

#[test]
fn stages_in_a_row_give_what_the_whole_does() {
    let program = br#"@graph Layer(x: ?, gains: ?) {
        param w: Tensor<[32, 32], f32> { init: "xavier_normal"; };
        output x + tanh(linear(x, w)) * gains;
    }
    @graph Forward(x: Tensor<[N, 32], f32>, gains: Tensor<[N, 1], f32>) {
        output repeat(5) { Layer(x, exp(gains), scope: "layers.{i}") };
    }"#;
    let model = Source::parse("net.sw", program, None).unwrap().compile(0, &[]).unwrap();
    let inputs = vec![Tensor::new(&[2, 32], noise(64, 0)), Tensor::new(&[2, 1], noise(2, 1))];
    let mut session = Session::open(Device::Cpu, 1).unwrap();
    let mut run = |inputs: Vec<Tensor>, graph| {
        Runner::new(graph, &model.tensors, 0).unwrap().run(&mut session, &inputs).unwrap()
    };
    let stages = stages::of(&model, &inputs, true).unwrap();
    assert_eq!(stages.len(), 5);
    let whole = run(inputs.clone(), model.graph().unwrap());
    assert_eq!(stages.iter().fold(inputs, run)[0].to_vec::<f32>(), whole[0].to_vec::<f32>());
}
