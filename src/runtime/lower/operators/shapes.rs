//! The operators that rearrange, cut, join and pad.

use super::prelude::*;
use super::sources::above_diagonal;
use crate::runtime::tensor::{broadcast_shapes, element_count};

pub const RULES: Rules = &[
    ("CenterCropPad", centre_crop_pad),
    ("Concat", |site| {
        let parts = site.all_inputs()?;
        let default = i64::from(site.version < 4);
        site.axis(parts[0], default).and_then(|axis| site.concat(&parts, axis))
    }),
    ("DepthToSpace", depth_to_space),
    ("Expand", |site| {
        let x = site.input(0)?;
        let shape = broadcast_shapes(&site.shape(x), &site.known_sizes(1)?)?;
        site.broadcast(x, &shape)
    }),
    ("Flatten", flatten),
    ("Identity", |site| site.input(0)),
    ("Pad", pad),
    ("Reshape", reshape),
    ("Slice", slice),
    ("SpaceToDepth", space_to_depth),
    ("Split", split),
    ("Squeeze", squeeze),
    ("Tile", tile),
    ("Transpose", |site| {
        let x = site.input(0)?;
        let axes =
            site.attributes.sizes("perm")?.unwrap_or_else(|| (0..site.rank(x)).rev().collect());
        site.permute(x, &axes)
    }),
    ("Trilu", triangle),
    ("Unsqueeze", unsqueeze),
];

/// Sees `x` as `parts`, puts those in `order`, and sees the result as `shape`.
pub fn shuffle(
    b: &mut Builder,
    x: Value,
    parts: &[usize],
    order: &[usize],
    shape: &[usize],
) -> Result<Value> {
    let moved = b.reshape(x, parts).and_then(|parts| b.permute(parts, order))?;
    b.reshape(moved, shape)
}

/// Has each place of `axis` `times` times in a row.
pub fn repeat(b: &mut Builder, x: Value, axis: usize, times: usize) -> Result<Value> {
    if times == 1 {
        return Ok(x);
    }
    let single = b.merge(x, axis + 1..axis + 1)?;
    let mut shape = b.shape(single);
    shape[axis + 1] = times;
    b.broadcast(single, &shape).and_then(|many| b.merge(many, axis..axis + 2))
}

/// The given axes, or else all of them, which must be `count`.
pub fn axes_or_all(axes: Option<&[i64]>, rank: usize, count: usize) -> Result<Vec<usize>> {
    let axes = axes.map_or(Ok((0..rank).collect()), |axes| resolve_axes(axes, rank))?;
    ensure!(
        axes.len() == count,
        "it has values for {count} axes, but needs them for {}",
        axes.len()
    );
    Ok(axes)
}

fn flatten(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let shape = site.shape(x);
    let axis = match site.attributes.int("axis")?.unwrap_or(1) {
        end if end == shape.len() as i64 => shape.len(),
        axis => resolve_axis(axis, shape.len())?,
    };
    site.reshape(x, &[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn reshape(site: &mut Site) -> Result<Value> {
    let ([x, _], asked) = (site.inputs()?, site.known_ints(1)?.unwrap_or_default());
    let (from, zero_copies) = (site.type_of(x), !site.attributes.flag("allowzero", false)?);
    let (mut shape, mut free) = (Vec::new(), None);
    for (axis, &size) in asked.iter().enumerate() {
        shape.push(match size {
            0 if zero_copies && axis < from.shape.len() => from.shape[axis],
            -1 if free.replace(axis).is_none() => 1,
            0.. => size as usize,
            _ => bail!("cannot reshape {:?} to {asked:?}", from.shape),
        });
    }
    if let Some(axis) = free {
        shape[axis] = from.count() / element_count(&shape)?.max(1);
    }
    site.reshape(x, &shape)
}

fn squeeze(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let from = site.shape(x);
    let axes =
        site.moved_ints("axes", 1, 13)?.map(|axes| resolve_axes(&axes, from.len())).transpose()?;
    let dropped = |axis: usize| axes.as_ref().map_or(from[axis] == 1, |axes| axes.contains(&axis));
    let kept = (0..from.len()).filter(|&axis| !dropped(axis)).map(|axis| from[axis]);
    site.reshape(x, &kept.collect::<Vec<_>>())
}

fn unsqueeze(site: &mut Site) -> Result<Value> {
    let (x, axes) = (site.input(0)?, site.moved_ints("axes", 1, 13)?.context("it names no axes")?);
    let mut shape = site.shape(x);
    let mut axes = resolve_axes(&axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    site.reshape(x, &shape)
}

fn slice(site: &mut Site) -> Result<Value> {
    let mut x = site.input(0)?;
    let starts = site.moved_ints("starts", 1, 10)?.context("it has no starts")?;
    let ends = site.moved_ints("ends", 2, 10)?.context("it has no ends")?;
    let axes = site.moved_ints("axes", 3, 10)?.unwrap_or((0..starts.len() as i64).collect());
    let steps = site.known_ints(4)?.unwrap_or(vec![1; starts.len()]);
    ensure!(
        ends.len() == starts.len() && steps.len() == starts.len(),
        "its lists differ in length"
    );
    for (at, axis) in axes_or_all(Some(&axes), site.rank(x), starts.len())?.into_iter().enumerate()
    {
        let (size, step) = (site.shape(x)[axis] as i64, steps[at].unsigned_abs() as usize);
        let [start, end] = [starts[at], ends[at]].map(|it| if it < 0 { it + size } else { it });
        let count = |span: i64| (span.max(0) as usize).div_ceil(step);
        x = match steps[at] {
            0 => bail!("a step cannot be 0"),
            1.. => {
                let start = start.clamp(0, size);
                site.slice_by(x, axis, start as usize, count(end.clamp(0, size) - start), step)?
            }
            _ => {
                let start = start.max(0).min(size - 1);
                let places = 0..count(start - end.clamp(-1, size - 1));
                site.take(x, axis, places.map(|it| start as usize - it * step))?
            }
        };
    }
    Ok(x)
}

fn split(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let axis = site.axis(x, 0)?;
    let (size, parts) = (site.shape(x)[axis], site.output_count().max(1));
    ensure!(
        site.attributes.count("num_outputs", Some(parts))? == parts,
        "it has {parts} outputs, which is not num_outputs"
    );
    let sizes: Vec<usize> = match site.moved_ints("split", 1, 13)? {
        Some(sizes) => sizes.into_iter().map(|it| it.clamp(-1, 1 << 40) as usize).collect(),
        None => (0..parts)
            .map(|part| size.saturating_sub(part * size.div_ceil(parts)).min(size.div_ceil(parts)))
            .collect(),
    };
    let (mut start, mut pieces) = (0, Vec::new());
    for size in sizes {
        pieces.push(site.slice(x, axis, start, size)?);
        start += size;
    }
    ensure!(start == size, "the parts add up to {start}, but the axis has {size}");
    site.give(pieces)
}

fn tile(site: &mut Site) -> Result<Value> {
    let (mut x, repeats) = (site.input(0)?, site.known_sizes(1)?);
    for axis in axes_or_all(None, site.rank(x), repeats.len())? {
        let copies = site
            .merge(x, axis..axis)
            .and_then(|single| repeat(site, single, axis, repeats[axis]))?;
        x = site.merge(copies, axis..axis + 2)?;
    }
    Ok(x)
}

fn pad(site: &mut Site) -> Result<Value> {
    let (mut x, pads) =
        (site.input(0)?, site.moved_ints("pads", 1, 11)?.context("it has no pads")?);
    let fill: Formula = match site.optional(2).filter(|&fill| site.type_of(fill).count() > 0) {
        Some(fill) => site.reshape(fill, &[])?.into(),
        None => site.attributes.float("value", 0.0)?.into(),
    };
    let mode = site.attributes.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let axes = axes_or_all(site.known_ints(3)?.as_deref(), site.rank(x), pads.len() / 2)?;
    for (at, &axis) in axes.iter().enumerate() {
        let sides = [pads[at], pads[axes.len() + at]].map(|it| it.clamp(-1 << 40, 1 << 40));
        let [cut_before, cut_after] = sides.map(|it| (-it).max(0) as usize);
        let size = site.shape(x)[axis]
            .checked_sub(cut_before + cut_after)
            .context("it cuts off more than there is")?;
        x = site.slice(x, axis, cut_before, size)?;
        let added @ [before, after] = sides.map(|it| it.max(0) as usize);
        if mode == "constant" || added == [0, 0] {
            x = site.pad(x, axis, added, fill.clone())?;
            continue;
        }
        let last = size.checked_sub(1).context("there is nothing to repeat")? as i64;
        let source = |place: usize| match (mode, place as i64 - before as i64) {
            ("edge", place) => place.clamp(0, last),
            ("wrap", place) => place.rem_euclid(last + 1),
            (_, place) => last - (place.rem_euclid((2 * last).max(1)) - last).abs(),
        };
        x = site.take(x, axis, (0..before + size + after).map(|place| source(place) as usize))?;
    }
    Ok(x)
}

fn centre_crop_pad(site: &mut Site) -> Result<Value> {
    let (mut x, sizes) = (site.input(0)?, site.known_sizes(1)?);
    let axes = axes_or_all(site.attributes.ints("axes")?, site.rank(x), sizes.len())?;
    for (axis, size) in axes.into_iter().zip(sizes) {
        let from = site.shape(x)[axis];
        x = match size.checked_sub(from) {
            Some(extra) => site.pad(x, axis, [extra / 2, extra.div_ceil(2)], 0.0)?,
            None => site.slice(x, axis, (from - size) / 2, size)?,
        };
    }
    Ok(x)
}

/// The side of a block, and whether its place varies more slowly than the channel.
fn blocks(site: &mut Site) -> Result<(usize, bool)> {
    Ok((
        site.attributes.count("blocksize", None)?,
        site.attributes.choice("mode", &["DCR", "CRD"])? == "DCR",
    ))
}

fn depth_to_space(site: &mut Site) -> Result<Value> {
    let (x, (side, block_first)) = (site.input(0)?, blocks(site)?);
    let [n, deep, h, w] = site.dims(x)?;
    let c = deep / (side * side);
    let (parts, order) = match block_first {
        true => ([n, side, side, c, h, w], [0, 4, 1, 5, 2, 3]),
        false => ([n, c, side, side, h, w], [0, 4, 2, 5, 3, 1]),
    };
    // The one copy then leaves the channels last, as the next convolution wants them.
    let spread =
        shuffle(site, x, &parts, &order, &[n, h.saturating_mul(side), w.saturating_mul(side), c])?;
    site.move_axis(spread, 3, 1)
}

fn space_to_depth(site: &mut Site) -> Result<Value> {
    let (x, (side, block_first)) = (site.input(0)?, blocks(site)?);
    let [n, c, h, w] = site.dims(x)?;
    let (h, w, order) =
        (h / side, w / side, if block_first { [0, 2, 4, 3, 5, 1] } else { [0, 2, 4, 1, 3, 5] });
    let deep = shuffle(
        site,
        x,
        &[n, c, h, side, w, side],
        &order,
        &[n, h, w, c.saturating_mul(side * side)],
    )?;
    site.move_axis(deep, 3, 1)
}

fn triangle(site: &mut Site) -> Result<Value> {
    let (x, offset) = (site.input(0)?, site.known_number(1)?.unwrap_or(0.0));
    let &[rows, columns] = site.shape(x).last_chunk().context("it needs a matrix")?;
    let above = above_diagonal(site, rows, columns)?;
    let kept = if site.attributes.flag("upper", true)? {
        at_most(offset, above)
    } else {
        at_most(above, offset)
    };
    site.eval(select(kept, x, 0.0))
}
