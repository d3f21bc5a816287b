//! Resizing, one axis after another. Which inputs each output weighs is settled while lowering.

use super::prelude::*;
use super::shapes::axes_or_all;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::element_count;

pub const RULES: Rules = &[("Resize", resize), ("Upsample", resize)];

/// The tables for a longer one take time to build, so the memory for them and the output is asked for first.
const LONG_SIDE: usize = 1 << 20;

struct Method {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
    cubic_a: f64,
    antialias: bool,
    exclude_outside: bool,
}

struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    scale: f64,
    /// The part to take, as shares of the whole.
    region: [f64; 2],
}

fn resize(site: &mut Site) -> Result<Value> {
    const COORDINATES: [&str; 7] = [
        "half_pixel",
        "asymmetric",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    let (x, is_old, given) = (site.input(0)?, site.version < 11, &mut site.attributes);
    let method = Method {
        mode: given.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?,
        coordinates: given
            .choice("coordinate_transformation_mode", &COORDINATES[usize::from(is_old)..])?,
        rounding: given.choice(
            "nearest_mode",
            if is_old {
                &["by_direction"]
            } else {
                &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
            },
        )?,
        cubic_a: given.float("cubic_coeff_a", -0.75)?,
        antialias: given.flag("antialias", false)?,
        exclude_outside: given.flag("exclude_outside", false)?,
    };
    let (beyond, dtype) = (given.float("extrapolation_value", 0.0)?, site.dtype(x));
    let is_exact = method.mode == "nearest" || dtype.is_float();
    let mut y = if is_exact { x } else { site.cast(x, DType::F32)? };
    let (mut stretches, mut masks) = (stretches(site, x)?, Vec::new());
    // Shrinking first leaves less to do. Of equal growth the inner axis goes first, since it has
    // the shorter runs.
    stretches.sort_by(|a, b| a.scale.total_cmp(&b.scale).then(b.axis.cmp(&a.axis)));
    // All are checked first, so that no table is built for an output that is then refused.
    let (mut shape, mut entries) = (site.shape(x), 0);
    for stretch @ &Stretch { axis, from, to, .. } in &stretches {
        ensure!(from > 0, "cannot resize an axis from 0 to {to}");
        entries += table_length(&[to, method.most_taps(stretch)])?;
        shape[axis] = to;
    }
    let count = element_count(&shape)?;
    if stretches.iter().any(|it| it.to > LONG_SIDE) {
        ensure_room(count * size_of::<f32>() + entries * size_of::<(usize, f64)>())?;
    }
    for stretch @ &Stretch { axis, from, to, .. } in &stretches {
        let sources: Vec<f64> = (0..to).map(|place| method.source(stretch, place as f64)).collect();
        ensure!(
            method.mode == "nearest" || !sources.iter().any(|it| it.is_nan()),
            "its scales and region give no place to sample along axis {axis}"
        );
        if sources.iter().copied().eq((0..from).map(|place| place as f64)) {
            continue;
        }
        y = match method.mode {
            "nearest" => {
                site.take(y, axis, sources.iter().map(|&it| method.nearest(stretch, it)))?
            }
            _ => site.resample(
                y,
                axis,
                sources.iter().map(|&it| method.taps(stretch, it)).collect(),
            )?,
        };
        if method.coordinates == "tf_crop_and_resize" {
            let inside = sources.iter().map(|it| (0.0..=(from - 1) as f64).contains(it).into());
            masks.push(Tensor::from_scalars(
                DType::Bool,
                &[vec![to], vec![1; site.rank(x) - 1 - axis]].concat(),
                inside,
            ));
        }
    }
    for inside in masks {
        let inside = site.constant(inside);
        y = site.eval(select(inside, y, beyond))?;
    }
    let [low, high] = dtype.limits().map(|it| it.to_f64());
    if is_exact { Ok(y) } else { site.eval(cast(clamp(round(y), low, high), dtype)) }
}

fn stretches(site: &mut Site, x: Value) -> Result<Vec<Stretch>> {
    let list = |site: &mut Site, index| {
        anyhow::Ok(site.known(index)?.map(|it| it.to_vec::<f64>()).unwrap_or_default())
    };
    let (regions, mut scales, mut sizes) = match site.version {
        ..9 => (
            vec![],
            site.attributes
                .floats("scales")?
                .unwrap_or_default()
                .iter()
                .map(|&it| it.into())
                .collect(),
            vec![],
        ),
        9 | 10 => (vec![], list(site, 1)?, vec![]),
        _ => (list(site, 1)?, list(site, 2)?, list(site, 3)?),
    };
    let (shape, count) = (site.shape(x), scales.len().max(sizes.len()));
    let axes = axes_or_all(site.attributes.ints("axes")?, shape.len(), count)?;
    let from = |at: usize| shape[axes[at]] as f64;
    let policy = site
        .attributes
        .choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    if sizes.len() == count {
        scales = (0..count).map(|at| sizes[at] / from(at)).collect();
        if let Some(shared) = scales
            .iter()
            .copied()
            .reduce(if policy == "not_larger" { f64::min } else { f64::max })
            .filter(|_| policy != "stretch")
        {
            (scales, sizes) =
                (vec![shared; count], (0..count).map(|at| (shared * from(at)).round()).collect());
        }
    } else {
        // In f32, as the scales are: 10 × 0.7 must be 7.
        sizes =
            (0..count).map(|at| f64::from(from(at) as f32 * scales[at] as f32).floor()).collect();
    }
    ensure!(scales.iter().all(|&it| it > 0.0), "the scales {scales:?} must be above 0");
    let region = |at: usize| {
        if regions.len() == 2 * count { [regions[at], regions[count + at]] } else { [0.0, 1.0] }
    };
    Ok((0..count)
        .map(|at| Stretch {
            axis: axes[at],
            from: shape[axes[at]],
            to: sizes[at] as usize,
            scale: scales[at],
            region: region(at),
        })
        .collect())
}

impl Method {
    /// Where in the input an output's `place` lies.
    fn source(&self, stretch: &Stretch, place: f64) -> f64 {
        let (from, to, scale) = (stretch.from as f64, stretch.to as f64, stretch.scale);
        // Which pixel is nearest can turn on rounding, and other runtimes divide in f32.
        let shrunk = |it: f64| {
            if self.mode == "nearest" { f64::from(it as f32 / scale as f32) } else { it / scale }
        };
        let [start, end] = stretch.region.map(|share| share * (from - 1.0));
        match self.coordinates {
            "asymmetric" => shrunk(place),
            "tf_half_pixel_for_nn" => shrunk(place + 0.5),
            "half_pixel_symmetric" => (from - to / scale) / 2.0 + shrunk(place + 0.5) - 0.5,
            "pytorch_half_pixel" | "align_corners" if to == 1.0 => 0.0,
            "align_corners" => place * (from - 1.0) / (from * scale - 1.0),
            "tf_crop_and_resize" if to == 1.0 => (start + end) / 2.0,
            "tf_crop_and_resize" => start + place * (end - start) / (to - 1.0),
            _ => shrunk(place + 0.5) - 0.5,
        }
    }

    fn nearest(&self, stretch: &Stretch, source: f64) -> usize {
        let place = match self.rounding {
            "round_prefer_floor" => (source - 0.5).ceil(),
            "round_prefer_ceil" => (source + 0.5).floor(),
            "ceil" => source.ceil(),
            "by_direction" if stretch.scale < 1.0 => source.ceil(),
            _ => source.floor(),
        };
        (place as usize).min(stretch.from - 1)
    }

    /// Against aliasing, the filter widens as much as the axis shrinks.
    fn width(&self, stretch: &Stretch) -> f64 {
        if self.antialias { (1.0 / stretch.scale).clamp(1.0, stretch.from as f64) } else { 1.0 }
    }

    fn most_taps(&self, stretch: &Stretch) -> usize {
        if self.mode == "nearest" { 1 } else { (4.0 * self.width(stretch)) as usize + 1 }
    }

    fn taps(&self, stretch: &Stretch, source: f64) -> Vec<(usize, f64)> {
        let (last, a) = (stretch.from as i64 - 1, self.cubic_a);
        let width = self.width(stretch);
        let weight = |place: i64| match ((place as f64 - source) / width).abs() {
            _ if self.exclude_outside && !(0..=last).contains(&place) => 0.0,
            x if self.mode != "cubic" => (1.0 - x).max(0.0),
            x @ ..1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
            _ => 0.0,
        };
        let places = (source - 2.0 * width).ceil().max(-1e12) as i64
            ..=(source + 2.0 * width).min(1e12) as i64;
        let total: f64 = places.clone().map(weight).sum();
        places
            .filter(|&it| weight(it) != 0.0)
            .map(|it| (it.clamp(0, last) as usize, weight(it) / total))
            .collect()
    }
}
