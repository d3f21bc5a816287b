//! The operators that read images at coordinates which are data.

use super::convolution::{add_bias, spatial, stated_slides};
use super::prelude::*;
use super::shapes::shuffle;
use crate::runtime::program::Reducer;
use crate::runtime::tensor::{Scalar, element_count};

pub const RULES: Rules = &[
    ("AffineGrid", affine_grid),
    ("Col2Im", columns_to_image),
    ("DeformConv", deformed_conv),
    ("GridSample", grid_sample),
    ("RoiAlign", roi_align),
];

/// For one axis, the pixels that a point draws on, each with its weight. Both are floats.
type Neighbours = Vec<[Value; 2]>;

fn neighbours(b: &mut Builder, point: Value, mode: &str) -> Result<Neighbours> {
    let below = b.eval(floor(point))?;
    let t = b.sub(point, below)?;
    let near = |x: Formula| (x.clone() * 1.25 - 2.25) * x.clone() * x + 1.0;
    let far = |x: Formula| (((x.clone() - 5.0) * x.clone() + 8.0) * x - 4.0) * -0.75;
    let taps = match mode {
        "nearest" => vec![[round(point), b.number(1.0, point).into()]],
        "linear" | "bilinear" => vec![[below.into(), 1.0 - t], [below + 1.0, t.into()]],
        _ => vec![
            [below - 1.0, far(t + 1.0)],
            [below.into(), near(t.into())],
            [below + 1.0, near(1.0 - t)],
            [below + 2.0, far(2.0 - t)],
        ],
    };
    taps.into_iter().map(|[pixel, weight]| Ok([b.eval(pixel)?, b.eval(weight)?])).collect()
}

/// One term for each choice of a neighbour along every axis: the channels of that pixel of image
/// `image`, weighted, along a new last axis. Pixels outside count as zeros.
fn weighted_pixels(
    b: &mut Builder,
    x: Value,
    image: Value,
    axes: &[Neighbours],
) -> Result<Vec<Value>> {
    let mut corners = vec![(b.cast(image, DType::I64)?, b.number(1.0, x))];
    for (neighbours, size) in axes.iter().zip(spatial(b, x)?) {
        let (last, earlier) = (size as f64 - 1.0, std::mem::take(&mut corners));
        for &[pixel, weight] in neighbours {
            let inside = b.eval(and(at_most(0.0, pixel), at_most(pixel, last)))?;
            let pixel = b.eval(cast(select(inside, pixel, 0.0), DType::I64))?;
            for &(row, so_far) in &earlier {
                corners.push((
                    b.eval(row * size as f64 + pixel)?,
                    b.eval(select(inside, weight, 0.0) * so_far)?,
                ));
            }
        }
    }
    let rank = b.rank(x);
    let table = b.move_axis(x, 1, rank - 1).and_then(|it| b.merge(it, 0..rank - 1))?;
    let term = |(row, weight)| {
        let (pixels, weight) =
            (b.gather(table, 0, row)?, b.merge(weight, b.rank(weight)..b.rank(weight))?);
        b.mul(pixels, weight)
    };
    corners.into_iter().map(term).collect()
}

fn combined(b: &mut Builder, function: Function, terms: &[Value]) -> Result<Value> {
    terms[1..].iter().try_fold(terms[0], |so_far, &term| b.map(function, &[so_far, term]))
}

fn grid_sample(site: &mut Site) -> Result<Value> {
    let ([input, grid], given) = (site.inputs()?, &mut site.attributes);
    let mode = given.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = given.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let margin = if given.flag("align_corners", false)? { 0.0 } else { 0.5 };
    let (x, sizes) = (site.widen(input)?, spatial(site, input)?);
    let (shape, axes, dtype) = (site.shape(grid), sizes.len(), site.dtype(x));
    let fits = axes <= 4
        && shape.len() == axes + 2
        && shape[0] == site.shape(x)[0]
        && shape[axes + 1] == axes;
    ensure!(fits, "a grid of {shape:?} does not fit {:?}", site.shape(x));
    let mut all = Vec::new();
    for (at, size) in sizes.into_iter().enumerate() {
        let (last, span) = (size as f64 - 1.0, size as f64 - 1.0 + 2.0 * margin);
        let brought_in = |pixel: Formula| match padding {
            "zeros" => pixel,
            "reflection" if span > 0.0 => {
                clamp(span - abs(modulo(pixel + margin, 2.0 * span) - span) - margin, 0.0, last)
            }
            _ => clamp(pixel, 0.0, last),
        };
        let point =
            (cast(site.pick(grid, axes + 1, axes - 1 - at)?, dtype) + 1.0) * (span / 2.0) - margin;
        let is_cubic = mode.ends_with("cubic");
        let point = site.eval(if is_cubic { point } else { brought_in(point) })?;
        let mut around = neighbours(site, point, mode)?;
        for [pixel, _] in around.iter_mut().filter(|_| is_cubic) {
            *pixel = site.eval(brought_in((*pixel).into()))?;
        }
        all.push(around);
    }
    let image = site.count_up(DType::I64, shape[0], axes)?;
    let sampled = weighted_pixels(site, x, image, &all)
        .and_then(|terms| combined(site, Function::Add, &terms))?;
    let (sampled, dtype) = (site.move_axis(sampled, axes + 1, 1)?, site.dtype(input));
    site.cast(sampled, dtype)
}

fn affine_grid(site: &mut Site) -> Result<Value> {
    let (theta, shape) = (site.input(0)?, site.known_sizes(1)?);
    let (sizes, dtype) =
        (shape.get(2..).context("the size needs axes of space")?, site.dtype(theta));
    let margin = if site.attributes.flag("align_corners", false)? { 0.0 } else { 0.5 };
    let mut coordinates = vec![site.filled(dtype, sizes, 1.0)?];
    for (at, &size) in sizes.iter().enumerate() {
        let (place, span) =
            (site.count_up(dtype, size, sizes.len() - 1 - at)?, size as f64 - 1.0 + 2.0 * margin);
        let coordinate = site.eval((place + margin) * (2.0 / span.max(1.0)) - 1.0)?;
        coordinates.insert(0, site.broadcast(coordinate, sizes)?);
    }
    let points =
        site.stack(&coordinates, sizes.len()).and_then(|it| site.merge(it, 0..sizes.len()))?;
    let moved = site.transpose(theta).and_then(|theta| site.matmul(points, theta))?;
    site.regroup(moved, 1..2, sizes)
}

fn roi_align(site: &mut Site) -> Result<Value> {
    let ([x, boxes, images], version, given) = (site.inputs()?, site.version, &mut site.attributes);
    let modes = ["half_pixel", "output_half_pixel"];
    let is_centred = given
        .choice("coordinate_transformation_mode", &modes[usize::from(version < 16)..])?
        == modes[0];
    let bins = [given.count("output_height", Some(1))?, given.count("output_width", Some(1))?];
    let (ratio, scale) =
        (given.size("sampling_ratio")?.unwrap_or(0), given.float("spatial_scale", 1.0)?);
    let is_mean = given.choice("mode", &["avg", "max"])? == "avg";
    let ([_, channels, _, _], [count, _]) = (site.dims(x)?, site.dims(boxes)?);
    if ratio == 0 {
        site.data(1)?;
    }
    // A few boxes at a time keep their points in the cache, and the memory small.
    let per_box = [bins[0], bins[1], ratio.max(2), ratio.max(2)]
        .into_iter()
        .fold(channels.max(1), usize::saturating_mul);
    let group = ((1 << 17) / per_box).max(count.div_ceil(256)).max(1);
    let (pooling, images) =
        (BoxPooling { bins, ratio, scale, is_centred, is_mean }, site.reshape(images, &[count])?);
    let groups = (0..count.max(1)).step_by(group).map(|first| {
        let [boxes, images] =
            [boxes, images].map(|it| site.slice(it, 0, first, group.min(count - first)));
        pool_boxes(site, [x, boxes?, images?], pooling)
    });
    let groups = groups.collect::<Result<Vec<_>>>()?;
    site.concat(&groups, 0)
}

#[derive(Clone, Copy)]
struct BoxPooling {
    bins: [usize; 2],
    /// The points along a side of a bin, or 0 for as many as it has pixels.
    ratio: usize,
    scale: f64,
    is_centred: bool,
    is_mean: bool,
}

fn pool_boxes(
    site: &mut Site,
    [x, boxes, images]: [Value; 3],
    pooling: BoxPooling,
) -> Result<Value> {
    let BoxPooling { bins, ratio, scale, is_centred, is_mean } = pooling;
    let ([_, _, sizes @ ..], [count, _], dtype) =
        (site.dims::<4>(x)?, site.dims(boxes)?, site.dtype(x));
    // The points have the axes [box, bin row, bin column, row in bin, column in bin].
    let (mut all, mut points_per_bin) = (Vec::new(), Formula::from(1.0));
    for axis in [0, 1] {
        let [start, end] = [1 - axis, 3 - axis].map(|at| {
            let corner =
                site.pick(boxes, 1, at).and_then(|it| site.reshape(it, &[count, 1, 1, 1, 1]))?;
            site.eval(corner * scale - if is_centred { 0.5 } else { 0.0 })
        });
        let (start, end) = (start?, end?);
        let bin = site.eval(
            if is_centred { end - start } else { max(end - start, 1.0) } / bins[axis] as f64,
        )?;
        let points = if ratio == 0 {
            site.eval(max(-floor(-bin), 1.0))?
        } else {
            site.number(ratio as f64, x)
        };
        let most = site
            .work_out(points)?
            .iter()
            .flat_map(Tensor::scalars)
            .map(Scalar::to_f64)
            .fold(1.0, f64::max);
        let (which_bin, which) = (
            site.count_up(dtype, bins[axis], 3 - axis)?,
            site.count_up(dtype, most as usize, 1 - axis)?,
        );
        // Boxes that have fewer points than the most repeat their last, with no weight in a mean.
        let point =
            site.eval(start + (which_bin + (min(which, points - 1.0) + 0.5) / points) * bin)?;
        let size = sizes[axis] as f64;
        let counts = and(
            and(at_most(-1.0, point), at_most(point, size)),
            or(less(which, points), cast(f64::from(!is_mean), DType::Bool)),
        );
        let (counts, point) = (site.eval(counts)?, site.eval(clamp(point, 0.0, size - 1.0))?);
        let mut around = neighbours(site, point, "linear")?;
        for [_, weight] in &mut around {
            *weight = site.mask(counts, *weight)?;
        }
        all.push(around);
        points_per_bin = points * cast(points_per_bin, dtype);
    }
    let image = site.reshape(images, &[count, 1, 1, 1, 1])?;
    let reducer = if is_mean { Reducer::Sum } else { Reducer::Max };
    let points = weighted_pixels(site, x, image, &all)
        .and_then(|terms| combined(site, reducer.function(), &terms))?;
    let mut pooled = site.reduce(reducer, points, &[3, 4]).and_then(|it| site.merge(it, 4..6))?;
    if is_mean {
        pooled = site.eval(pooled / points_per_bin)?;
    }
    site.merge(pooled, 3..5).and_then(|it| site.move_axis(it, 3, 1))
}

fn deformed_conv(site: &mut Site) -> Result<Value> {
    let ([x, weights, offsets], bias, mask) = (site.inputs()?, site.optional(3), site.optional(4));
    let ([n, channels, height, width], [filters, depth, tall, wide]) =
        (site.dims(x)?, site.dims(weights)?);
    let (groups, parts) =
        (site.attributes.count("group", Some(1))?, site.attributes.count("offset_group", Some(1))?);
    let (slides, dtype) = (stated_slides(site, 2, Some(vec![tall, wide]))?, site.dtype(x));
    let (rows, columns) = (slides[0].places(height)?, slides[1].places(width)?);
    let images = n.saturating_mul(parts);
    // The points have the axes [image and part of its channels, tap row, tap column, row, column].
    let (offsets, mut all) =
        (site.reshape(offsets, &[images, tall, wide, 2, rows, columns])?, Vec::new());
    for (axis, (slide, places)) in slides.iter().zip([rows, columns]).enumerate() {
        let (tap, place) = (
            site.count_up(dtype, slide.kernel, 3 - axis)?,
            site.count_up(dtype, places, 1 - axis)?,
        );
        let offset = site.pick(offsets, 3, axis)?;
        let point = site.eval(
            tap * slide.dilation as f64 + place * slide.stride as f64 - slide.pads[0] as f64
                + offset,
        )?;
        all.push(neighbours(site, point, "linear")?);
    }
    let (split, image) = (
        site.reshape(x, &[images, channels / parts, height, width])?,
        site.count_up(DType::I64, images, 4)?,
    );
    let mut patches = weighted_pixels(site, split, image, &all)
        .and_then(|terms| combined(site, Function::Add, &terms))?;
    if let Some(mask) = mask {
        patches = site
            .reshape(mask, &[images, tall, wide, rows, columns, 1])
            .and_then(|mask| site.mul(patches, mask))?;
    }
    let (taps, places) = (tall * wide, rows * columns);
    let patches = shuffle(
        site,
        patches,
        &[n, parts, taps, places, channels / parts],
        &[0, 1, 4, 2, 3],
        &[n, groups, depth * taps, places],
    )?;
    let maps = site
        .reshape(weights, &[groups, filters / groups, depth * taps])
        .and_then(|it| site.matmul(it, patches))?;
    site.reshape(maps, &[n, filters, rows, columns]).and_then(|maps| add_bias(site, maps, bias))
}

fn columns_to_image(site: &mut Site) -> Result<Value> {
    let (x, sizes, block) = (site.input(0)?, site.known_sizes(1)?, site.known_sizes(2)?);
    let ([n, deep, places], axes) = (site.dims(x)?, sizes.len());
    let (slides, taps) = (stated_slides(site, axes, Some(block.clone()))?, element_count(&block)?);
    ensure!(
        slides.iter().map(|it| it.kernel).eq(block),
        "its blocks do not fit the kernel's shape"
    );
    let padded: Vec<usize> =
        sizes.iter().zip(&slides).map(|(size, it)| it.pads[0] + size + it.pads[1]).collect();
    let mut pixel = site.filled(DType::I64, &[], 0.0)?;
    for (at, slide) in slides.iter().enumerate() {
        let tap = site.count_up(DType::I64, slide.kernel, 2 * axes - 1 - at)?;
        let place = slide
            .places(sizes[at])
            .and_then(|places| site.count_up(DType::I64, places, axes - 1 - at))?;
        pixel = site.eval(
            pixel * padded[at] as f64 + tap * slide.dilation as f64 + place * slide.stride as f64,
        )?;
    }
    let (planes, dtype) = (n * deep / taps, site.dtype(x));
    let (pixel, zeros) = (
        site.reshape(pixel, &[taps.saturating_mul(places)])?,
        site.filled(dtype, &[element_count(&padded)?, planes], 0.0)?,
    );
    let rows = site.reshape(x, &[planes, taps * places]).and_then(|it| site.transpose(it))?;
    let sums =
        site.scatter(zeros, pixel, rows, Some(Function::Add)).and_then(|it| site.transpose(it))?;
    let image = site.reshape(sums, &[&[n, deep / taps], &padded[..]].concat())?;
    (0..axes).try_fold(image, |image, at| site.slice(image, 2 + at, slides[at].pads[0], sizes[at]))
}
