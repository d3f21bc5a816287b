//! Pooling. A window's maximum or mean can be taken one axis after another.

use super::convolution::{Slide, slides, spatial, stated_slides, window};
use super::indexing::gather_along;
use super::prelude::*;
use crate::runtime::program::Reducer;
use crate::runtime::tensor::element_count;

pub const RULES: Rules = &[
    ("AveragePool", |site| {
        let x = site.input(0)?;
        let with_pads = site.attributes.flag("count_include_pad", false)?;
        window_sums(site, x, if with_pads { Divisor::WithPads } else { Divisor::Inside })
    }),
    ("GlobalAveragePool", |site| global(site, |site, x, axes| site.mean(x, axes))),
    ("GlobalLpPool", |site| {
        global(site, |site, x, axes| lp(site, x, |site, it| site.sum(it, axes)))
    }),
    ("GlobalMaxPool", |site| global(site, |site, x, axes| site.reduce(Reducer::Max, x, axes))),
    ("LRN", local_response),
    ("LpPool", |site| {
        site.input(0).and_then(|x| lp(site, x, |site, it| window_sums(site, it, Divisor::One)))
    }),
    ("MaxPool", max_pool),
    ("MaxUnpool", max_unpool),
];

fn global(site: &mut Site, over: fn(&mut Site, Value, &[usize]) -> Result<Value>) -> Result<Value> {
    let x = site.input(0)?;
    over(site, x, &(2..site.rank(x)).collect::<Vec<_>>())
}

pub fn lp(
    site: &mut Site,
    x: Value,
    sum: impl Fn(&mut Site, Value) -> Result<Value>,
) -> Result<Value> {
    let p = site.attributes.count("p", Some(2))? as f64;
    let terms = site.eval(if p == 2.0 { x * x } else { pow(abs(x), p) })?;
    let sums = sum(site, terms)?;
    site.eval(if p == 2.0 { sqrt(sums) } else { pow(sums, 1.0 / p) })
}

/// Each axis's slide as stated, and the padding that `ceil_mode` adds after it.
fn pooling_slides(site: &mut Site, x: Value) -> Result<Vec<(Slide, usize)>> {
    let rounds_up = site.attributes.flag("ceil_mode", false)?;
    let extra = |(slide, size): (Slide, usize)| {
        let padded = slide.pads[0] + size + slide.pads[1];
        let last = padded.saturating_sub(slide.span()).next_multiple_of(slide.stride);
        // A window may not start in the padding at the end.
        let is_added = rounds_up && last < slide.pads[0] + size;
        (slide, if is_added { last + slide.span() - padded } else { 0 })
    };
    Ok(slides(site, x, None)?.into_iter().zip(spatial(site, x)?).map(extra).collect())
}

fn extended((slide, extra): (Slide, usize)) -> Slide {
    Slide { pads: [slide.pads[0], slide.pads[1] + extra], ..slide }
}

#[derive(Clone, Copy)]
enum Divisor {
    One,
    Inside,
    WithPads,
}

fn window_sums(site: &mut Site, x: Value, divisor: Divisor) -> Result<Value> {
    let mut sums = site.widen(x)?;
    for (axis, (slide, extra)) in (2..).zip(pooling_slides(site, x)?) {
        let (size, [before, after]) = (site.shape(x)[axis], slide.pads);
        let taps = |place: usize| {
            let all = (0..slide.kernel).map(|tap| place * slide.stride + tap * slide.dilation);
            let inside =
                all.clone().filter_map(|it| it.checked_sub(before).filter(|&it| it < size));
            let count = match divisor {
                Divisor::One => 1,
                Divisor::Inside => inside.clone().count(),
                Divisor::WithPads => all.filter(|&it| it < before + size + after).count(),
            };
            inside.map(|it| (it, 1.0 / count as f64)).collect()
        };
        let places = extended((slide, extra)).places(size)?;
        table_length(&[places, slide.kernel])?;
        sums = site.resample(sums, axis, (0..places).map(taps).collect())?;
    }
    let dtype = site.dtype(x);
    site.cast(sums, dtype)
}

/// The maxima, and the position of each within its channel.
fn maxima(b: &mut Builder, x: Value, slides: &[Slide]) -> Result<[Value; 2]> {
    let shape = b.shape(x);
    match *slides {
        [along] => {
            let [best, places] =
                b.merge(x, 3..3).and_then(|it| maxima(b, it, &[along, Slide::STILL]))?;
            Ok([b.merge(best, 2..4)?, b.merge(places, 2..4)?])
        }
        [down, across] => b.max_pool(window(down, across), x),
        _ => {
            let [inner, inner_places] =
                b.merge(x, 1..3).and_then(|it| maxima(b, it, &slides[1..]))?;
            let rest = b.shape(inner)[2..].to_vec();
            let layered = [shape[0], shape[1], shape[2], rest.iter().product()];
            let (inner, inner_places) =
                (b.reshape(inner, &layered)?, b.reshape(inner_places, &layered)?);
            let [best, places] = b.max_pool(window(slides[0], Slide::STILL), inner)?;
            let layer = b.eval(places / layered[3] as f64)?;
            let within = gather_along(b, inner_places, 2, layer)?;
            let places = b.eval(layer * shape[3..].iter().product::<usize>() as f64 + within)?;
            Ok([b.regroup(best, 3..4, &rest)?, b.regroup(places, 3..4, &rest)?])
        }
    }
}

fn max_pool(site: &mut Site) -> Result<Value> {
    let x = site.input(0)?;
    let (shape, dtype) = (site.shape(x), site.dtype(x));
    let slides: Vec<Slide> = pooling_slides(site, x)?.into_iter().map(extended).collect();
    let floats = if dtype.is_float() { x } else { site.cast(x, DType::F32)? };
    let [best, places] = maxima(site, floats, &slides)?;
    let is_column_major = site.attributes.flag("storage_order", false)?;
    if site.wants(1) {
        let mut place = cast(places, DType::I64);
        if is_column_major {
            let (mut rest, mut turned) = (place, Formula::from(0.0));
            for &size in shape[2..].iter().rev() {
                turned = modulo(rest.clone(), size as f64) + cast(turned, DType::I64) * size as f64;
                rest = rest / size as f64;
            }
            place = turned;
        }
        let planes = site.count_up(DType::I64, shape[0] * shape[1], slides.len())?;
        let planes = site.regroup(planes, 0..1, &shape[..2])?;
        let places = site.eval(planes * shape[2..].iter().product::<usize>() as f64 + place)?;
        site.set_output(1, places);
    }
    site.cast(best, dtype)
}

fn max_unpool(site: &mut Site) -> Result<Value> {
    let [x, places] = site.inputs()?;
    let (mut shape, axes) = (site.shape(x), spatial(site, x)?.len());
    for (size, slide) in shape[2..].iter_mut().zip(stated_slides(site, axes, None)?) {
        *size = (size.saturating_sub(1) * slide.stride + slide.span())
            .saturating_sub(slide.pads[0] + slide.pads[1]);
    }
    let (dtype, count) = (site.dtype(x), element_count(&shape)?);
    let zeros = site.filled(dtype, &[count], 0.0)?;
    let mut spread =
        site.scatter(zeros, places, x, None).and_then(|flat| site.reshape(flat, &shape))?;
    if site.optional(2).is_some() {
        for ((axis, size), natural) in site.known_sizes(2)?.into_iter().enumerate().zip(shape) {
            spread = site.pad(
                spread,
                axis,
                [0, size.checked_sub(natural).context("the output shape is too small")?],
                0.0,
            )?;
        }
    }
    Ok(spread)
}

fn local_response(site: &mut Site) -> Result<Value> {
    let (x, given) = (site.input(0)?, &mut site.attributes);
    let (size, alpha) = (given.count("size", None)?, given.float("alpha", 1e-4)?);
    let (beta, bias) = (given.float("beta", 0.75)?, given.float("bias", 1.0)?);
    let channels = spatial(site, x).map(|_| site.shape(x)[1])?;
    table_length(&[channels, size.min(channels)])?;
    let near = |at: usize| {
        (at.saturating_sub((size - 1) / 2)..channels.min(at + size / 2 + 1))
            .map(|it| (it, alpha / size as f64))
            .collect()
    };
    let sums = site
        .mul(x, x)
        .and_then(|squares| site.resample(squares, 1, (0..channels).map(near).collect()))?;
    site.eval(x * exp(log(sums + bias) * -beta))
}
