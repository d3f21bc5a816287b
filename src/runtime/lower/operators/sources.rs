//! The operators that make a tensor from nothing, or from a shape.

use std::f64::consts::TAU;

use super::prelude::*;
use crate::runtime::program::Special;
use crate::runtime::tensor::Scalar;

pub const RULES: Rules = &[
    ("Bernoulli", |site| {
        let chance = site.input(0)?;
        let (shape, dtype) = like(site)?;
        let noise = site.noise(&shape, 0)?;
        site.eval(cast(less(noise, cast(chance, DType::F32)), dtype))
    }),
    ("Constant", constant),
    ("ConstantOfShape", |site| {
        let value = site.attributes.tensor("value")?.cloned().unwrap_or(Tensor::filled(
            DType::F32,
            &[],
            0.0,
        ));
        let (value, shape) = (site.constant(value), site.known_sizes(0)?);
        site.reshape(value, &[]).and_then(|value| site.broadcast(value, &shape))
    }),
    ("EyeLike", |site| {
        let x = site.input(0)?;
        let ([rows, columns], (_, dtype)) = (site.dims(x)?, like(site)?);
        let (above, offset) = (above_diagonal(site, rows, columns)?, site.attributes.int("k")?);
        site.eval(cast(equal(above, offset.unwrap_or(0) as f64), dtype))
    }),
    ("RandomNormal", |site| stated(site).and_then(|of| normal(site, of))),
    ("RandomNormalLike", |site| like(site).and_then(|of| normal(site, of))),
    ("RandomUniform", |site| stated(site).and_then(|of| uniform(site, of))),
    ("RandomUniformLike", |site| like(site).and_then(|of| uniform(site, of))),
    ("Range", range),
    ("Shape", shape),
    ("Size", |site| {
        let count = site.input(0).map(|x| site.type_of(x).count())?;
        site.filled(DType::I64, &[], count as f64)
    }),
];

/// `column - row` for each element of a matrix, in a type that holds it exactly.
pub fn above_diagonal(b: &mut Builder, rows: usize, columns: usize) -> Result<Value> {
    let dtype = if rows + columns < 1 << 24 { DType::F32 } else { DType::I64 };
    let (row, column) = (b.count_up(dtype, rows, 1)?, b.count_up(dtype, columns, 0)?);
    b.sub(column, row)
}

fn constant(site: &mut Site) -> Result<Value> {
    let given = &mut site.attributes;
    let forms = [
        given.tensor("value")?.cloned(),
        given.optional_float("value_float")?.map(|it| Tensor::new(&[], vec![it as f32])),
        given.floats("value_floats")?.map(|it| Tensor::new(&[it.len()], it.to_vec())),
        given.int("value_int")?.map(|it| Tensor::new(&[], vec![it])),
        given.ints("value_ints")?.map(|it| Tensor::new(&[it.len()], it.to_vec())),
    ];
    let value = forms
        .into_iter()
        .flatten()
        .next()
        .context(Unsupported("its value is not made of numbers".into()))?;
    Ok(site.constant(value))
}

fn range(site: &mut Site) -> Result<Value> {
    site.attributes.accept("stash_type");
    let dtype = site.inputs::<3>().map(|[start, ..]| site.dtype(start))?;
    let [start, end, step] =
        [0, 1, 2].map(|index| site.known_number(index).map(Option::unwrap_or_default));
    let (start, end, step) = (start?, end?, step?);
    let count = ((end - start) / step).ceil();
    ensure!(step != 0.0 && !count.is_nan(), "{start} to {end} by {step} is not a range");
    let count = table_length(&[count as usize])?;
    let values = (0..count).map(|index| Scalar::Float(start + index as f64 * step));
    Ok(site.constant(Tensor::from_scalars(dtype, &[count], values)))
}

fn shape(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let sizes: Vec<i64> = site.shape(x).into_iter().map(|size| size as i64).collect();
    let rank = sizes.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp(site.attributes.int("start")?.unwrap_or(0));
    let end = clamp(site.attributes.int("end")?.unwrap_or(rank)).max(start);
    Ok(site.constant(Tensor::new(&[end - start], sizes[start..end].to_vec())))
}

fn stated(site: &mut Site) -> Result<(Vec<usize>, DType)> {
    let shape = site.attributes.sizes("shape")?.with_context(|| missing("shape"))?;
    Ok((shape, site.attributes.dtype("dtype")?.unwrap_or(DType::F32)))
}

fn like(site: &mut Site) -> Result<(Vec<usize>, DType)> {
    let x = site.input(0)?;
    Ok((site.shape(x), site.attributes.dtype("dtype")?.unwrap_or(site.dtype(x))))
}

fn uniform(site: &mut Site, (shape, dtype): (Vec<usize>, DType)) -> Result<Value> {
    let (low, high) = (site.attributes.float("low", 0.0)?, site.attributes.float("high", 1.0)?);
    let noise = site.noise(&shape, 0)?;
    site.eval(cast(noise * (high - low) + low, dtype))
}

/// By the Box–Muller transform.
fn normal(site: &mut Site, (shape, dtype): (Vec<usize>, DType)) -> Result<Value> {
    let (mean, scale) = (site.attributes.float("mean", 0.0)?, site.attributes.float("scale", 1.0)?);
    let (radius, angle) = (site.noise(&shape, 0)?, site.noise(&shape, 1)?);
    site.eval(cast(
        sqrt(log(1.0 - radius) * -2.0) * Special::Cos.of(angle * TAU) * scale + mean,
        dtype,
    ))
}
