//! The kernels that work along one axis.

use super::case::{Case, assert_matches_reference, interpret, noise, program_of, quarters};
use crate::runtime::program::{Direction, Function, Normalize, Taps};
use crate::runtime::tensor::{DType, Tensor};

#[test]
fn norms_of_any_width() {
    for (width, centre) in [(2, true), (17, false), (64, true), (5000, true)] {
        Case::new(&[&[3, width], &[width], &[width]], |b, x| {
            let normal = b.normalize(Normalize { centre, epsilon: 0.1 }, x[0])?;
            b.eval(normal * x[1] + x[2])
        })
        .matches_reference()
        .matches_finite_differences();
        let inputs = [quarters(&[3, width], 0), quarters(&[width], 1)];
        let fused = program_of(&inputs, |b, x| {
            let normal = b.normalize(Normalize { centre, epsilon: 0.1 }, x[0])?;
            Ok(vec![b.eval(normal * x[1] + x[1])?])
        });
        assert_matches_reference(&fused, &inputs, [1e-5, 1e-5]);
    }
}

#[test]
fn picking_and_blending_along_any_axis_in_any_order() {
    let taps: Taps =
        [vec![(0, 0.25), (2, 0.75)], vec![], vec![(1, -2.0)], vec![(2, 1.0), (2, 0.5)]].into();
    for (axis, is_flipped) in [0, 1, 2].into_iter().flat_map(|axis| [(axis, false), (axis, true)]) {
        Case::new(&[&[4, 5, 70]], |b, x| {
            let x = if is_flipped { b.transpose(x[0])? } else { x[0] };
            let picked = b.take(x, axis, [3, 0, 3, 1, 2, 2].into_iter())?;
            let stepped = b.slice_by(picked, axis, 1, 3, 2)?;
            let running = b.scan(Function::Add, stepped, axis)?;
            b.resample(running, axis, taps.clone())
        })
        .matches_reference()
        .matches_finite_differences();
    }
}

#[test]
fn moves_of_every_element_size() {
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        let inputs = [quarters(&[6, 9], 0).cast(dtype), Tensor::new(&[3], vec![5_i64, -6, 5])];
        let program = program_of(&inputs, |b, x| {
            let (flipped, rows) = (b.transpose(x[0])?, b.slice(x[0], 0, 1, 3)?);
            let mut results =
                vec![b.pad(flipped, 1, [2, 20], 1.0)?, b.gather(x[0], 1, x[1])?, flipped];
            for combine in [None, Some(Function::Add), Some(Function::Max)] {
                results.push(b.scatter(x[0], x[1], rows, combine)?);
            }
            Ok(results)
        });
        assert_matches_reference(&program, &inputs, [0.0, 0.0]);
    }
}

#[test]
fn rankings_settle_ties_and_nan_as_the_reference_does() {
    let mut values = quarters(&[200], 0).to_vec::<f32>();
    (values[7], values[9], values[50], values[51]) = (f32::NAN, f32::NEG_INFINITY, 0.0, -0.0);
    let inputs = [Tensor::new(&[5, 40], values)];
    let program = program_of(&inputs, |b, x| {
        let cases = [(1, 1), (1, 7), (1, 40), (0, 2)].into_iter();
        let cases = cases.flat_map(|it| [(Direction::Largest, it), (Direction::Smallest, it)]);
        cases.map(|(direction, (axis, count))| b.top(direction, x[0], axis, count)).collect()
    });
    assert_matches_reference(&program, &inputs, [0.0, 0.0]);
}

#[test]
fn eigenvectors_rebuild_their_matrix() {
    for side in [1, 2, 3, 8, 33] {
        let inputs = [noise(DType::F64, &[side, side], 0)];
        let program = program_of(&inputs, |b, x| {
            let symmetric = b.transpose(x[0]).and_then(|it| b.add(it, x[0]))?;
            let [values, vectors] = b.eigen(symmetric)?;
            let scaled = b.transpose(vectors).and_then(|it| b.mul(it, values))?;
            let rebuilt = b.matmul(scaled, vectors)?;
            Ok(vec![b.sub(rebuilt, symmetric)?, values, vectors])
        });
        let error = interpret(&program, &inputs, &mut Default::default()).remove(0);
        assert!(error.to_vec::<f64>().iter().all(|it| it.abs() < 1e-12));
        assert_matches_reference(&program, &inputs, [0.0, 1e-10]);
    }
}
