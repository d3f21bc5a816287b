//! The quantized operators.
//!
//! Constant weights become codes, for the planner to put on the integer primitive. Other integer
//! products are taken in f32, in pieces small enough to be exact.

use super::codes::{self, Spread, centred};
use super::convolution::{add_bias, convolve, per_channel, slides, spatial, window};
use super::linear::matmul;
use super::math::convert;
use super::prelude::*;
use super::shapes::repeat;
use crate::runtime::program::{Conv, Reducer};
use crate::runtime::tensor::Scalar;

pub const RULES: Rules = &[
    ("ConvInteger", |site| {
        let ([x, weights], zeros) = (site.inputs()?, [site.optional(2), site.optional(3)]);
        integer_conv(site, [x, weights], zeros)
    }),
    ("DequantizeLinear", dequantize_linear),
    ("DynamicQuantizeLinear", |site| {
        site.input(0).and_then(|x| quantize_by_range(site, x)).and_then(|it| site.give(it))
    }),
    ("MatMulInteger", |site| {
        let ([left, right], zeros) = (site.inputs()?, [site.optional(2), site.optional(3)]);
        integer_matmul(site, [left, right], zeros)
    }),
    ("QLinearConv", quantized_conv),
    ("QLinearMatMul", |site| {
        let [left, left_scale, left_zero, right, right_scale, right_zero, y_scale, y_zero] =
            site.inputs()?;
        let (scales, zeros) = ([left_scale, right_scale], [Some(left_zero), Some(right_zero)]);
        let product = scaled_matmul(site, [left, right], scales, zeros)?;
        quantize(site, product, y_scale, y_zero)
    }),
    ("QuantizeLinear", quantize_linear),
];

/// This many products of two differences of bytes sum to less than 2^24.
const EXACT_TERMS: usize = 256;

/// The nearest integer to `steps`, from `zero`, within the range of `dtype`.
pub fn to_integers(steps: Formula, zero: Option<Value>, dtype: DType) -> Formula {
    let [low, high] = dtype.limits().map(Scalar::to_f64);
    let rounded = cast(round(steps), DType::F32);
    cast(
        clamp(zero.map_or(rounded.clone(), |zero| rounded + cast(zero, DType::F32)), low, high),
        dtype,
    )
}

/// By one scale and zero point.
pub fn quantize(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Result<Value> {
    let (dtype, scale, zero) = (b.dtype(zero), as_scalar(b, scale)?, as_scalar(b, zero)?);
    b.eval(to_integers(x / cast(scale, DType::F32), Some(zero), dtype))
}

/// Without any axes, if it is one number.
pub fn as_scalar(b: &mut Builder, x: Value) -> Result<Value> {
    if b.type_of(x).count() == 1 { b.reshape(x, &[]) } else { Ok(x) }
}

/// The floats that the two factors of a product stand for, if the second can be codes whose
/// scales run along `axis`.
fn as_floats(
    b: &mut Builder,
    [x, weights]: [Value; 2],
    (scales, zeros): ([Value; 2], [Option<Value>; 2]),
    axis: usize,
) -> Result<Option<[Value; 2]>> {
    let is_single = |it: Value| b.type_of(it).count() == 1;
    let suits = is_single(scales[0]) && zeros[0].is_none_or(is_single) && b.rank(scales[1]) <= 1;
    let weights = codes::dequantized(b, weights, (Some(scales[1]), zeros[1]), Spread::Along(axis));
    let Some(weights) = weights.filter(|_| suits) else { return Ok(None) };
    let (scale, zero) =
        (as_scalar(b, scales[0])?, zeros[0].map(|it| as_scalar(b, it)).transpose()?);
    let x = b.eval(centred(x, zero) * cast(scale, DType::F32))?;
    Ok(Some([x, b.constant(Tensor::from_codes(DType::F32, weights))]))
}

/// The product of what two quantized matrices stand for, in f32.
pub fn scaled_matmul(
    b: &mut Builder,
    factors: [Value; 2],
    scales: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    let columns = b.rank(factors[1]).saturating_sub(1);
    if let Some([x, weights]) = as_floats(b, factors, (scales, zeros), columns)? {
        return matmul(b, x, weights);
    }
    let (sums, rows) = (integer_matmul(b, factors, zeros)?, per_row(b, scales[0])?);
    b.eval(cast(sums, DType::F32) * (cast(rows, DType::F32) * cast(scales[1], DType::F32)))
}

fn quantized_conv(site: &mut Site) -> Result<Value> {
    let [x, x_scale, x_zero, weights, scales, zeros, y_scale, y_zero] = site.inputs()?;
    let (zeros, unit) = ([Some(x_zero), Some(zeros)], site.eval(x_scale * scales)?);
    let bias = site.optional(8).map(|it| site.eval(cast(it, DType::F32) * unit)).transpose()?;
    let maps = match as_floats(site, [x, weights], ([x_scale, scales], zeros), 0)? {
        Some(factors) => {
            let kernel = spatial(site, weights)?;
            let slides = slides(site, x, Some(kernel))?;
            let groups = site.attributes.count("group", Some(1))?;
            convolve(site, factors, bias, &slides, groups)?
        }
        None => {
            let sums = integer_conv(site, [x, weights], zeros)?;
            let maps = per_channel(site, unit, sums)
                .and_then(|it| site.eval(cast(sums, DType::F32) * it))?;
            add_bias(site, maps, bias)?
        }
    };
    quantize(site, maps, y_scale, y_zero)
}

/// The scale and zero point, shaped to broadcast over `x`: one, one along `axis`, or one per block.
fn scale_and_zero(site: &mut Site, x: Value) -> Result<(Value, Option<Value>)> {
    let (axis, block) = (
        site.attributes.int("axis")?.unwrap_or(1),
        site.attributes.size("block_size")?.unwrap_or(0),
    );
    let (scale, zero, shape) = (site.input(1)?, site.optional(2), site.shape(x));
    let mut spread = |it: Value| {
        let count = site.type_of(it).count();
        if count == 1 {
            return site.reshape(it, &[]);
        }
        let axis = resolve_axis(axis, shape.len())?;
        match block {
            0 => site.reshape(it, &[vec![count], vec![1; shape.len() - 1 - axis]].concat()),
            _ => repeat(site, it, axis, block).and_then(|it| site.slice(it, axis, 0, shape[axis])),
        }
    };
    Ok((spread(scale)?, zero.map(spread).transpose()?))
}

pub fn dequantize_linear(site: &mut Site) -> Result<Value> {
    let ([x, scales], zeros) = (site.inputs()?, site.optional(2));
    let dtype = site.attributes.dtype("output_dtype")?.unwrap_or(site.dtype(scales));
    let spread = match (site.axis(x, 1), site.attributes.size("block_size")?) {
        (Ok(axis), Some(size @ 1..)) => Spread::Blocks { axis, size },
        (axis, _) => Spread::Along(axis.unwrap_or(usize::MAX)),
    };
    if let Some(coded) = codes::dequantized(site, x, (Some(scales), zeros), spread) {
        return Ok(site.constant(Tensor::from_codes(dtype, coded)));
    }
    let (scale, zero) = scale_and_zero(site, x)?;
    site.eval(cast(centred(x, zero) * cast(scale, DType::F32), dtype))
}

pub fn quantize_linear(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let (scale, zero) = scale_and_zero(site, x)?;
    let dtype = site
        .attributes
        .dtype("output_dtype")?
        .or(zero.map(|it| site.dtype(it)))
        .unwrap_or(DType::U8);
    let precision = site.attributes.dtype("precision")?.unwrap_or(site.dtype(scale));
    let steps = cast(x, precision) / cast(scale, precision);
    if dtype.is_float() {
        let steps = site.eval(zero.map_or(steps.clone(), |zero| steps + cast(zero, precision)))?;
        return convert(site, steps, dtype);
    }
    // Integers always saturate.
    site.attributes.accept("saturate");
    site.eval(to_integers(steps, zero, dtype))
}

/// Bytes that span the range of `x`, their scale and their zero point.
pub fn quantize_by_range(b: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let flat = b.merge(x, 0..b.rank(x))?;
    let [low, high] = [Reducer::Min, Reducer::Max]
        .map(|it| b.reduce(it, flat, &[0]).and_then(|it| b.reshape(it, &[])));
    let (low, high) = (b.eval(min(low?, 0.0))?, b.eval(max(high?, 0.0))?);
    let scale = b.eval(select(equal(low, high), 1.0, (high - low) / 255.0))?;
    let zero = b.eval(to_integers(-low / scale, None, DType::U8))?;
    Ok([b.eval(to_integers(x / scale, Some(zero), DType::U8))?, scale, zero])
}

fn per_row(b: &mut Builder, values: Value) -> Result<Value> {
    if b.rank(values) == 1 && b.shape(values)[0] > 1 { b.merge(values, 1..1) } else { Ok(values) }
}

/// The sum, in i32, of `piece(start, size)` for each run of at most `most` of `count` terms.
fn exact_sum(
    b: &mut Builder,
    count: usize,
    most: usize,
    piece: impl Fn(&mut Builder, usize, usize) -> Result<Value>,
) -> Result<Value> {
    check_unrolled(count.div_ceil(most), "pieces to sum")?;
    let mut sum = cast(piece(b, 0, count.min(most))?, DType::I32);
    for start in (most..count).step_by(most) {
        let term = piece(b, start, most.min(count - start))?;
        sum = b.eval(sum + cast(term, DType::I32))?.into();
    }
    b.eval(sum)
}

pub fn integer_matmul(
    b: &mut Builder,
    [left, right]: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    if b.rank(left) >= 1 && b.rank(right) == 2 {
        let (mut shape, rank) = (b.shape(left), b.rank(left));
        shape[rank - 1] = b.shape(right)[1];
        let rows = b.merge(left, 0..rank - 1)?;
        if let Some(sums) = codes::bare_sums(b, None, [rows, right], zeros)? {
            return b.reshape(sums, &shape);
        }
    }
    let left_zero = zeros[0].map(|it| per_row(b, it)).transpose()?;
    let (left, right) = (b.eval(centred(left, left_zero))?, b.eval(centred(right, zeros[1]))?);
    let (depth, axes) = (
        *b.shape(left).last().context("it cannot multiply a scalar")?,
        [b.rank(left) - 1, b.rank(right).saturating_sub(2)],
    );
    ensure!(
        b.shape(right).get(axes[1]) == Some(&depth),
        "cannot multiply {:?} by {:?}",
        b.shape(left),
        b.shape(right)
    );
    exact_sum(b, depth, EXACT_TERMS, |b, start, size| {
        let (left, right) =
            (b.slice(left, axes[0], start, size)?, b.slice(right, axes[1], start, size)?);
        matmul(b, left, right)
    })
}

fn integer_conv(
    site: &mut Site,
    [x, weights]: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    let kernel = spatial(site, weights)?;
    let (slides, groups) =
        (slides(site, x, Some(kernel.clone()))?, site.attributes.count("group", Some(1))?);
    if let [down, across] = slides[..] {
        let conv = Conv { window: window(down, across), groups, pool: None };
        if let Some(sums) = codes::bare_sums(site, Some(conv), [x, weights], zeros)? {
            return Ok(sums);
        }
    }
    let per_filter = |zero| {
        let shape = [vec![site.type_of(zero).count()], vec![1; kernel.len() + 1]].concat();
        site.reshape(zero, &shape)
    };
    let weight_zero = zeros[1].map(per_filter).transpose()?;
    let (x, weights) =
        (site.eval(centred(x, zeros[0]))?, site.eval(centred(weights, weight_zero))?);
    let (depth, taps) = (site.shape(weights)[1], kernel.iter().product::<usize>());
    let grouped = site.regroup(x, 1..2, &[groups, depth])?;
    exact_sum(site, depth, (EXACT_TERMS / taps.max(1)).max(1), |b, start, size| {
        let operands = [
            b.slice(grouped, 2, start, size).and_then(|it| b.merge(it, 1..3))?,
            b.slice(weights, 1, start, size)?,
        ];
        convolve(b, operands, None, &slides, groups)
    })
}
