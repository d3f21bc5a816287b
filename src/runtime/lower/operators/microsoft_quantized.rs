//! The quantized operators of the domain `com.microsoft`, which ONNX Runtime's quantizers write.

use super::codes::{self, Spread, centred};
use super::linear::{matmul, scaled};
use super::microsoft::{attend_projected, embed_and_norm, plus_input, require};
use super::prelude::*;
use super::quantized::{
    as_scalar, dequantize_linear, quantize, quantize_by_range, quantize_linear, scaled_matmul,
    to_integers,
};
use super::recurrent::lstm_on_bytes;
use crate::runtime::tensor::{Code, Coded, Scheme};

pub const RULES: Rules = &[
    ("DequantizeLinear", dequantize_linear),
    ("DynamicQuantizeLSTM", |site| {
        for (index, scales) in [(1, 8), (2, 10)] {
            let (codes, mut spread) =
                (site.input(index)?, [site.input(scales)?, site.input(scales + 1)?]);
            for it in &mut spread {
                let [directions, _, _] = site.dims(codes)?;
                let count = site.type_of(*it).count() / directions.max(1);
                *it = site.reshape(*it, &[directions, 1, count])?;
            }
            let weights = codes::as_floats(site, codes, (spread[0], Some(spread[1])))?;
            let weights = site.transpose(weights)?;
            site.replace_input(index, Some(weights));
        }
        lstm_on_bytes(site)
    }),
    ("DynamicQuantizeMatMul", |site| {
        let ([x, weights, scales], zeros) = (site.inputs()?, site.optional(3));
        let [bytes, scale, zero] = quantize_by_range(site, x)?;
        scaled_integer_matmul(site, [bytes, weights, scale, scales], [Some(zero), zeros], 4)
    }),
    ("GatherBlockQuantized", gather_by_blocks),
    ("MatMulIntegerToFloat", |site| {
        let (operands, zeros) = (site.inputs()?, [site.optional(4), site.optional(5)]);
        scaled_integer_matmul(site, operands, zeros, 6)
    }),
    ("MatMulNBits", matmul_by_blocks),
    ("QAttention", |site| {
        let [x, weights, _, x_scale, scales] = site.inputs()?;
        let zeros = [site.optional(6), site.optional(7)];
        let projected = scaled_integer_matmul(site, [x, weights, x_scale, scales], zeros, 2)?;
        attend_projected(site, projected, [5, 8, 9])
    }),
    ("QEmbedLayerNormalization", |site| {
        for index in 2..7 {
            let Some(codes) = site.optional(index) else { continue };
            let (scale, zero) = (site.input(index + 6)?, site.optional(index + 11));
            let floats = codes::as_floats(site, codes, (scale, zero))?;
            site.replace_input(index, Some(floats));
        }
        // Here the float operator has its positions.
        site.replace_input(8, None);
        embed_and_norm(site)
    }),
    ("QGemm", quantized_gemm),
    ("QLinearAdd", |site| quantized_pair(site, Function::Add)),
    ("QLinearAveragePool", |site| pooled(site, "AveragePool")),
    ("QLinearConcat", |site| {
        let count = site.all_inputs()?.len();
        let parts = (2..count.max(3))
            .step_by(3)
            .map(|at| dequantized(site, at))
            .collect::<Result<Vec<_>>>()?;
        let ([scale, zero], axis) = (site.inputs()?, site.axis(parts[0], 0)?);
        let (joined, dtype) = (site.concat(&parts, axis)?, site.dtype(zero));
        site.eval(to_integers(joined / scale, Some(zero), dtype))
    }),
    ("QLinearGlobalAveragePool", |site| pooled(site, "GlobalAveragePool")),
    ("QLinearLeakyRelu", |site| in_floats(site, "LeakyRelu")),
    ("QLinearSigmoid", |site| in_floats(site, "Sigmoid")),
    ("QLinearSoftmax", |site| {
        site.version = site.attributes.int("opset")?.context(missing("opset"))?;
        in_floats(site, "Softmax")
    }),
    ("QLinearWhere", |site| {
        let (condition, yes, no) = (site.input(0)?, dequantized(site, 1)?, dequantized(site, 4)?);
        let (scale, zero) = (site.input(7)?, site.input(8)?);
        let dtype = site.dtype(zero);
        site.eval(to_integers(select(condition, yes, no) / scale, Some(zero), dtype))
    }),
    ("QLinearMul", |site| quantized_pair(site, Function::Mul)),
    ("QuantizeLinear", quantize_linear),
];

/// ONNX's `operator`, between a scale and a zero point for its input and a pair for its output.
fn in_floats(site: &mut Site, operator: &str) -> Result<Value> {
    let (codes, x) = (site.input(0)?, dequantized(site, 0)?);
    site.replace_input(0, Some(x));
    let result = super::TABLE[""][operator](site)?;
    site.replace_input(0, Some(codes));
    quantized(site, result, 3)
}

fn pooled(site: &mut Site, operator: &str) -> Result<Value> {
    require(site, &["channels_last"], 0)?;
    site.version = crate::runtime::graph::OPSET;
    in_floats(site, operator)
}

fn scaled_integer_matmul(
    site: &mut Site,
    [left, right, left_scale, right_scale]: [Value; 4],
    zeros: [Option<Value>; 2],
    bias: usize,
) -> Result<Value> {
    let product = scaled_matmul(site, [left, right], [left_scale, right_scale], zeros)?;
    let dtype = site.dtype(right_scale);
    site.cast(product, dtype).and_then(|product| plus_input(site, product, bias))
}

fn quantized_gemm(site: &mut Site) -> Result<Value> {
    let [mut left, left_scale, left_zero, mut right, right_scale, right_zero] = site.inputs()?;
    for (factor, flag) in [(&mut left, "transA"), (&mut right, "transB")] {
        *factor =
            if site.attributes.flag(flag, false)? { site.transpose(*factor)? } else { *factor };
    }
    let (scales, zeros) =
        ([scaled(site, left_scale, "alpha")?, right_scale], [left_zero, right_zero]);
    let mut product = scaled_matmul(site, [left, right], scales, zeros.map(Some))?;
    if let Some(bias) = site.optional(6) {
        product = site.eval(product + cast(bias, DType::F32) * (scales[0] * scales[1]))?;
    }
    match site.optional(7).zip(site.optional(8)) {
        Some((scale, zero)) => quantize(site, product, scale, zero),
        None => Ok(product),
    }
}

/// The input at `index`, whose scale and zero point follow it.
fn dequantized(site: &mut Site, index: usize) -> Result<Value> {
    let (x, scale, zero) = (site.input(index)?, site.input(index + 1)?, site.optional(index + 2));
    let (scale, zero) = (as_scalar(site, scale)?, zero.map(|it| as_scalar(site, it)).transpose()?);
    site.eval(centred(x, zero) * scale)
}

/// In the type of the first input, by the scale at `index` and the zero point after it.
fn quantized(site: &mut Site, x: Value, index: usize) -> Result<Value> {
    let (dtype, scale, zero) =
        (site.input(0).map(|it| site.dtype(it))?, site.input(index)?, site.optional(index + 1));
    let (scale, zero) = (as_scalar(site, scale)?, zero.map(|it| as_scalar(site, it)).transpose()?);
    site.eval(to_integers(x / scale, zero, dtype))
}

fn quantized_pair(site: &mut Site, function: Function) -> Result<Value> {
    let operands = [dequantized(site, 0)?, dequantized(site, 3)?];
    site.map(function, &operands).and_then(|result| quantized(site, result, 6))
}

/// The codes of `bits` bits in `rows` rows of bytes, the lowest bits first, as f32.
fn unpacked(b: &mut Builder, bytes: Value, rows: usize, bits: usize) -> Result<Value> {
    let bytes = b
        .reshape(bytes, &[rows, b.type_of(bytes).count() / rows])
        .and_then(|it| b.cast(it, DType::F32))?;
    let above = |at: usize| floor(bytes * 0.5_f64.powi((at * bits) as i32));
    let codes = (0..8 / bits)
        .map(|at| b.eval(above(at) - above(at + 1) * f64::from(1 << bits)))
        .collect::<Result<Vec<_>>>()?;
    b.stack(&codes, 2).and_then(|codes| b.merge(codes, 1..3))
}

/// Rows of `bits` bits in bytes, with a scale and perhaps a zero point for each block of a row.
#[derive(Clone, Copy)]
struct Blocks {
    packed: Value,
    scales: Value,
    zeros: Option<Value>,
    bits: usize,
    /// Rows, blocks in a row, and codes in a block.
    shape: [usize; 3],
}

impl Blocks {
    /// As `[rows, blocks × codes]`.
    fn floats(&self, b: &mut Builder, dtype: DType, rounds_inputs: bool) -> Result<Value> {
        let (Self { packed, scales, bits, shape: [rows, blocks, size], .. }, per_block) =
            (*self, [self.shape[0], self.shape[1], 1]);
        ensure!(
            [2, 4, 8].contains(&bits),
            Unsupported(format!("codes of {bits} bits are not supported"))
        );
        ensure!(b.dtype(packed) == DType::U8, "its codes must be packed in u8");
        let packed =
            b.reshape(packed, &[rows, blocks.saturating_mul(size).saturating_mul(bits) / 8])?;
        let zeros = match self.zeros {
            None => b.constant(Tensor::filled(DType::F32, &[], f64::from(1 << (bits - 1)))),
            Some(zeros) if b.dtype(zeros).is_float() => b.reshape(zeros, &per_block)?,
            Some(zeros) => unpacked(b, zeros, rows, bits)
                .and_then(|it| b.slice(it, 1, 0, blocks))
                .and_then(|it| b.merge(it, 2..2))?,
        };
        let scales = b.reshape(scales, &per_block)?;
        let known =
            b.work_out(packed)?.filter(|it| it.size_bytes() * 8 == rows * blocks * size * bits);
        if let Some((bytes, parameters)) =
            known.zip(codes::parameters(b, Some(scales), Some(zeros)))
        {
            let code = [Code::U2, Code::U4, DType::U8.into()][bits / 4];
            let scheme = Scheme::Block { axis: 1, size };
            let mut coded =
                Coded::new((code, bytes.bytes()), &[rows, blocks * size], &scheme, parameters);
            coded.rounds_inputs = rounds_inputs;
            return Ok(b.constant(Tensor::from_codes(dtype, coded)));
        }
        let codes = unpacked(b, packed, rows, bits).and_then(|it| b.reshape(it, &self.shape))?;
        b.eval(cast((codes - cast(zeros, DType::F32)) * cast(scales, DType::F32), dtype))
            .and_then(|it| b.merge(it, 1..3))
    }
}

fn matmul_by_blocks(site: &mut Site) -> Result<Value> {
    let ([x, packed, scales], zeros, given) =
        (site.inputs()?, site.optional(3), &mut site.attributes);
    let (k, n, block) =
        (given.count("K", None)?, given.count("N", None)?, given.count("block_size", None)?);
    // The lower levels permit only narrower floats.
    let (bits, rounds_inputs) =
        (given.count("bits", Some(4))?, given.int("accuracy_level")? == Some(4));
    site.refuse_inputs([4])?;
    let (blocks, dtype) = (
        Blocks { packed, scales, zeros, bits, shape: [n, k.div_ceil(block), block] },
        site.dtype(x),
    );
    let weights = blocks.floats(site, dtype, rounds_inputs)?;
    let weights = site.slice(weights, 1, 0, k).and_then(|it| site.transpose(it))?;
    matmul(site, x, weights).and_then(|product| plus_input(site, product, 5))
}

fn gather_by_blocks(site: &mut Site) -> Result<Value> {
    let ([codes, indices, scales], zeros) = (site.inputs()?, site.optional(3));
    let (rank, dtype, given) = (site.rank(codes), site.dtype(scales), &mut site.attributes);
    let (size, bits) = (given.count("block_size", Some(128))?, given.count("bits", Some(4))?);
    let picked = resolve_axis(given.int("gather_axis")?.unwrap_or(0), rank)?;
    let axis = resolve_axis(given.int("quantize_axis")?.unwrap_or(1), rank)?;
    let known = site.known_now(codes);
    // Plain bytes hold several codes each, and have their zero in the middle.
    let table = if site.dtype(codes) == DType::U8 && known.is_none_or(|it| it.coded().is_none()) {
        let mut shape = site.shape(codes);
        ensure!(
            axis + 1 == rank,
            Unsupported("packed codes must be in blocks along the last axis".into())
        );
        let (length, rows) =
            (shape[axis] * 8 / bits, shape[..axis].iter().product::<usize>().max(1));
        let blocks = length.div_ceil(size);
        let filler =
            (blocks.saturating_mul(size).saturating_mul(bits) / 8).saturating_sub(shape[axis]);
        let packed = site.pad(codes, axis, [0, filler], 0.0)?;
        shape[axis] = length;
        let rows = Blocks { packed, scales, zeros, bits, shape: [rows, blocks, size] }
            .floats(site, dtype, false)?;
        site.slice(rows, 1, 0, length).and_then(|it| site.reshape(it, &shape))?
    } else {
        let coded =
            codes::dequantized(site, codes, (Some(scales), zeros), Spread::Blocks { axis, size });
        let refusal =
            || Unsupported("its table must be constant, with a scale for each block".into());
        site.constant(Tensor::from_codes(dtype, coded.with_context(refusal)?))
    };
    site.gather(table, picked, indices)
}
