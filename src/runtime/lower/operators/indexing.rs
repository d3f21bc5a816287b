//! The operators that pick and place elements by indices in a tensor.

use super::prelude::*;

use crate::runtime::tensor::Layout;

pub const RULES: Rules = &[
    ("Gather", |site| {
        let [table, indices] = site.inputs()?;
        site.axis(table, 0).and_then(|axis| site.gather(table, axis, indices))
    }),
    ("GatherElements", |site| {
        let [x, indices] = site.inputs()?;
        site.axis(x, 0).and_then(|axis| gather_along(site, x, axis, indices))
    }),
    ("GatherND", gather_nd),
    ("OneHot", one_hot),
    ("ReverseSequence", reverse_sequence),
    ("Scatter", scatter_elements),
    ("ScatterElements", scatter_elements),
    ("ScatterND", scatter_nd),
    ("TensorScatter", scatter_into_cache),
];

/// `indices × stride`. Looking that up checks the indices against `size`, and wraps negative ones.
fn offsets(b: &mut Builder, indices: Value, size: usize, stride: usize) -> Result<Value> {
    table_length(&[size])?;
    let table =
        b.constant(Tensor::new(&[size], (0..size).map(|it| (it * stride) as i64).collect()));
    b.gather(table, 0, indices)
}

/// Where each of `indices` points in the flat form of a tensor of `shape`. Along the other axes
/// it points to its own place.
fn positions_along(b: &mut Builder, shape: &[usize], axis: usize, indices: Value) -> Result<Value> {
    let (own, strides) = (b.shape(indices), Layout::row_major(shape).strides);
    let fits =
        own.len() == shape.len() && (0..own.len()).all(|it| it == axis || own[it] <= shape[it]);
    ensure!(fits, "indices of shape {own:?} do not fit {shape:?}");
    let mut base = Formula::from(0.0);
    for other in (0..own.len()).filter(|&other| other != axis && own[other] > 1) {
        base = b.count_up(DType::I64, own[other], own.len() - 1 - other)? * strides[other] as f64
            + base;
    }
    let along = offsets(b, indices, shape[axis], strides[axis])?;
    b.eval(along + base)
}

pub fn gather_along(b: &mut Builder, x: Value, axis: usize, indices: Value) -> Result<Value> {
    let positions = positions_along(b, &b.shape(x), axis, indices)?;
    b.merge(x, 0..b.rank(x)).and_then(|flat| b.gather(flat, 0, positions))
}

pub fn scatter_along(
    b: &mut Builder,
    x: Value,
    axis: usize,
    [indices, updates]: [Value; 2],
    combine: Option<Function>,
) -> Result<Value> {
    let (positions, flat) =
        (positions_along(b, &b.shape(x), axis, indices)?, b.merge(x, 0..b.rank(x))?);
    b.scatter(flat, positions, updates, combine).and_then(|flat| b.reshape(flat, &b.shape(x)))
}

fn reduction(site: &mut Site) -> Result<Option<Function>> {
    Ok(match site.attributes.choice("reduction", &["none", "add", "mul", "max", "min"])? {
        "add" => Some(Function::Add),
        "mul" => Some(Function::Mul),
        "max" => Some(Function::Max),
        "min" => Some(Function::Min),
        _ => None,
    })
}

fn scatter_elements(site: &mut Site) -> Result<Value> {
    let [x, indices, updates] = site.inputs()?;
    let (axis, combine) = (site.axis(x, 0)?, reduction(site)?);
    scatter_along(site, x, axis, [indices, updates], combine)
}

/// `x` with the axes that the tuples in `indices` address as one, and each tuple's row of that.
fn as_rows(b: &mut Builder, x: Value, indices: Value, batch_axes: usize) -> Result<[Value; 2]> {
    let (shape, own) = (b.shape(x), b.shape(indices));
    let (&depth, outer) = own.split_last().context("the indices need an axis")?;
    let fits =
        batch_axes + depth <= shape.len() && outer.get(..batch_axes) == Some(&shape[..batch_axes]);
    ensure!(fits, "indices of shape {own:?} do not fit {shape:?}");
    let strides = Layout::row_major(&shape[..batch_axes + depth]).strides;
    let mut row = Formula::from(b.filled(DType::I64, outer, 0.0)?);
    for (axis, &stride) in strides.iter().enumerate() {
        row = row
            + match axis.checked_sub(batch_axes) {
                None => {
                    b.count_up(DType::I64, shape[axis], outer.len() - 1 - axis)? * stride as f64
                }
                Some(at) => b
                    .pick(indices, outer.len(), at)
                    .and_then(|it| offsets(b, it, shape[axis], stride))?
                    .into(),
            };
    }
    Ok([b.merge(x, 0..strides.len())?, b.eval(row)?])
}

fn gather_nd(site: &mut Site) -> Result<Value> {
    let ([x, indices], batch_axes) = (site.inputs()?, site.attributes.size("batch_dims")?);
    let [table, rows] = as_rows(site, x, indices, batch_axes.unwrap_or(0))?;
    site.gather(table, 0, rows)
}

fn scatter_nd(site: &mut Site) -> Result<Value> {
    let ([x, indices, updates], combine) = (site.inputs()?, reduction(site)?);
    let ([table, rows], shape) = (as_rows(site, x, indices, 0)?, site.shape(x));
    site.scatter(table, rows, updates, combine).and_then(|table| site.reshape(table, &shape))
}

fn scatter_into_cache(site: &mut Site) -> Result<Value> {
    let [cache, update] = site.inputs()?;
    let (axis, shape) = (site.axis(cache, -2)?, site.shape(update));
    ensure!(
        shape.len() == site.rank(cache),
        "the update is {shape:?}, which does not fit the cache"
    );
    let mut places =
        Formula::from(site.count_up(DType::I64, shape[axis], shape.len() - 1 - axis)?);
    if let Some(starts) = site.optional(2) {
        places = places + site.regroup(starts, 1..1, &vec![1; shape.len() - 1])?;
    }
    if site.attributes.choice("mode", &["linear", "circular"])? == "circular" {
        places = modulo(places, site.shape(cache)[axis] as f64);
    }
    let places = site.eval(places).and_then(|places| site.broadcast(places, &shape))?;
    scatter_along(site, cache, axis, [places, update], None)
}

fn one_hot(site: &mut Site) -> Result<Value> {
    let ([indices, _, values], depth) = (site.inputs()?, site.known_size(1)?);
    let rank = site.rank(indices) + 1;
    let axis = resolve_axis(site.attributes.int("axis")?.unwrap_or(-1), rank)?;
    let index = site.merge(indices, axis..axis).and_then(|it| site.cast(it, DType::I64))?;
    let (place, [off, on]) =
        (site.count_up(DType::I64, depth, rank - 1 - axis)?, site.split(values, 0)?);
    let wrap = if site.version < 11 { 0.0 } else { depth as f64 };
    site.eval(select(equal(select(less(index, 0.0), index + wrap, index), place), on, off))
}

/// Reverses the first `lengths[i]` steps of each sequence of `x`, which is `[time, batch, ...]`.
pub fn reverse_within(b: &mut Builder, x: Value, lengths: Value) -> Result<Value> {
    let &[steps, batch] = b.shape(x).first_chunk().context("it needs axes for time and batch")?;
    let (time, sequence) = (b.count_up(DType::I64, steps, 1)?, b.count_up(DType::I64, batch, 0)?);
    let lengths = b.cast(lengths, DType::I64)?;
    let rows =
        b.eval(select(less(time, lengths), lengths - 1.0 - time, time) * batch as f64 + sequence)?;
    b.merge(x, 0..2).and_then(|table| b.gather(table, 0, rows))
}

fn reverse_sequence(site: &mut Site) -> Result<Value> {
    let [x, lengths] = site.inputs()?;
    let (time, batch) = (
        site.attributes.size("time_axis")?.unwrap_or(0),
        site.attributes.size("batch_axis")?.unwrap_or(1),
    );
    ensure!(time + batch == 1, "time and batch must be the first two axes");
    let reversed = site.swap_axes(x, 0, time).and_then(|x| reverse_within(site, x, lengths))?;
    site.swap_axes(reversed, 0, time)
}
