//! Fourier transforms, as products with a table of waves, and the windows and filters for them.

use std::f64::consts::TAU;

use super::prelude::*;
use crate::runtime::program::Special;
use crate::runtime::tensor::Scalar;

pub const RULES: Rules = &[
    ("BlackmanWindow", |site| window(site, [0.42, 0.5, 0.08])),
    ("DFT", dft),
    ("HammingWindow", |site| {
        let (alpha, beta) =
            if site.version < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
        let weights =
            [site.attributes.float("alpha", alpha)?, site.attributes.float("beta", beta)?, 0.0];
        window(site, weights)
    }),
    ("HannWindow", |site| window(site, [0.5, 0.5, 0.0])),
    ("MelWeightMatrix", mel_weights),
    ("STFT", stft),
];

/// The table has the square of this.
const MAX_LENGTH: usize = 8192;

fn output_dtype(site: &mut Site) -> Result<DType> {
    Ok(site.attributes.dtype("output_datatype")?.unwrap_or(DType::F32))
}

fn window(site: &mut Site, [level, first, second]: [f64; 3]) -> Result<Value> {
    let (size, dtype) = (site.known_size(0)?, output_dtype(site)?);
    let turn = TAU / (size as f64 - f64::from(!site.attributes.flag("periodic", true)?));
    let n = site.count_up(DType::F64, size, 0)?;
    site.eval(cast(
        level - Special::Cos.of(n * turn) * first + Special::Cos.of(n * (2.0 * turn)) * second,
        dtype,
    ))
}

/// Transforms `[..., samples, 1 or 2]`, cut or padded to `length`.
fn transform(
    b: &mut Builder,
    x: Value,
    length: usize,
    is_inverse: bool,
    is_one_sided: bool,
) -> Result<Value> {
    let shape = b.shape(x);
    let Some(&[samples, parts @ (1 | 2)]) = shape.last_chunk() else {
        bail!("{shape:?} is neither real nor complex")
    };
    ensure!(
        (1..=MAX_LENGTH).contains(&length),
        Unsupported(format!("a transform may be from 1 to {MAX_LENGTH} long, not {length}"))
    );
    let (half, is_real) = (length / 2 + 1, is_inverse && is_one_sided);
    let samples = samples.min(if is_real { half } else { length });
    let (bins, result_parts) =
        (if is_one_sided && !is_inverse { half } else { length }, if is_real { 1 } else { 2 });
    let waves: Vec<(f64, f64)> =
        (0..length).map(|at| (TAU * at as f64 / length as f64).sin_cos()).collect();
    let entry = |index: usize| {
        let (row, column) = (index / (bins * result_parts), index % (bins * result_parts));
        let (sample, (sin, cos)) =
            (row / parts, waves[row / parts * (column / result_parts) % length]);
        let sin = if is_inverse { sin } else { -sin };
        // Half of a real signal's spectrum stands for its mirror image too.
        let copies = if is_real && sample > 0 && 2 * sample != length { 2.0 } else { 1.0 };
        let gain = if is_inverse { copies / length as f64 } else { 1.0 };
        Scalar::Float([[cos, sin], [-sin, cos]][row % parts][column % result_parts] * gain)
    };
    let (size, axis) = ([samples * parts, bins * result_parts], shape.len() - 2);
    let table =
        b.constant(Tensor::from_scalars(b.dtype(x), &size, (0..size[0] * size[1]).map(entry)));
    let rows = b.slice(x, axis, 0, samples).and_then(|it| b.merge(it, axis..axis + 2))?;
    super::linear::matmul(b, rows, table)
        .and_then(|it| b.regroup(it, axis..axis + 1, &[bins, result_parts]))
}

fn dft(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let axis = if site.version < 20 {
        site.attributes.int("axis")?.unwrap_or(1)
    } else {
        site.known_number(2)?.unwrap_or(-2.0) as i64
    };
    let (axis, along) = (resolve_axis(axis, site.rank(x))?, site.rank(x).saturating_sub(2));
    let (is_inverse, is_one_sided) =
        (site.attributes.flag("inverse", false)?, site.attributes.flag("onesided", false)?);
    let samples = site.shape(x)[axis];
    let whole = if is_inverse && is_one_sided { 2 * samples.saturating_sub(1) } else { samples };
    let length = site.known_number(1)?.map_or(whole, |it| it as usize);
    let spectrum = site
        .swap_axes(x, axis, along)
        .and_then(|it| transform(site, it, length, is_inverse, is_one_sided))?;
    site.swap_axes(spectrum, axis, along)
}

fn stft(site: &mut Site) -> Result<Value> {
    let (signal, step, window) = (site.input(0)?, site.known_size(1)?.max(1), site.optional(2));
    let signal = if site.rank(signal) == 2 { site.merge(signal, 2..2)? } else { signal };
    let ([_, samples, _], stated) =
        (site.dims(signal)?, site.known_number(3)?.map(|it| it as usize));
    let length = stated.or(window.map(|it| site.type_of(it).count())).unwrap_or(samples);
    let count =
        samples.checked_sub(length).context("the signal is shorter than a frame")? / step + 1;
    let frames = site.take(
        signal,
        1,
        (0..table_length(&[count, length])?).map(|it| it / length * step + it % length),
    )?;
    let mut frames = site.regroup(frames, 1..2, &[count, length])?;
    if let Some(window) = window {
        frames = site.merge(window, 1..1).and_then(|window| site.mul(frames, window))?;
    }
    let is_one_sided = site.attributes.flag("onesided", true)?;
    transform(site, frames, length, false, is_one_sided)
}

fn mel_weights(site: &mut Site) -> Result<Value> {
    let (bands, length, rate) =
        (site.known_size(0)?, site.known_size(1)?, site.known_size(2)? as f64);
    ensure!(bands.max(length) <= MAX_LENGTH, "it may have at most {MAX_LENGTH} bands and samples");
    let [low, high] = [3, 4].map(|it| {
        site.known_number(it)?.map(|hertz| (1.0 + hertz / 700.0).ln()).context("an edge is missing")
    });
    let (low, high, bins) = (low?, high?, length / 2 + 1);
    let edge = |at: usize| {
        ((length + 1) as f64
            * 700.0
            * (low + (high - low) * at as f64 / (bands + 2) as f64).exp_m1()
            / rate)
            .floor()
    };
    let weight = |index: usize| {
        let (bin, [start, peak, end]) =
            ((index / bands) as f64, [0, 1, 2].map(|it| edge(index % bands + it)));
        let height =
            if bin < peak { (bin - start) / (peak - start) } else { (end - bin) / (end - peak) };
        Scalar::Float(if bin == peak { 1.0 } else { height.max(0.0) })
    };
    let dtype = output_dtype(site)?;
    Ok(site.constant(Tensor::from_scalars(dtype, &[bins, bands], (0..bins * bands).map(weight))))
}
