//! Convolutions of any number of axes, on the 2-D primitive.

use super::activations::swish;
use super::prelude::*;
use super::shapes::shuffle;
use crate::runtime::program::{Conv, Window};

pub const RULES: Rules =
    &[("CausalConvWithState", causal), ("Conv", conv), ("ConvTranspose", transposed)];

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub struct Slide {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

impl Slide {
    pub const STILL: Self = Self { kernel: 1, stride: 1, dilation: 1, pads: [0, 0] };

    pub fn span(self) -> usize {
        (self.kernel - 1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// How many places it takes on an axis of `size`.
    pub fn places(self, size: usize) -> Result<usize> {
        window(self, Self::STILL).check([size, 1])?;
        Ok(window(self, Self::STILL).output([size, 1])[0])
    }
}

pub fn window(down: Slide, across: Slide) -> Window {
    let pair = |of: fn(Slide) -> usize| [of(down), of(across)];
    Window {
        kernel: pair(|it| it.kernel),
        stride: pair(|it| it.stride),
        dilation: pair(|it| it.dilation),
        pad_before: pair(|it| it.pads[0]),
        pad_after: pair(|it| it.pads[1]),
    }
}

/// The sizes of `x` after the batch and the channels.
pub fn spatial(b: &Builder, x: Value) -> Result<Vec<usize>> {
    let shape = b.shape(x);
    ensure!(shape.len() > 2, "it needs axes for the batch, the channels and space, not {shape:?}");
    Ok(shape[2..].to_vec())
}

/// The attributes as they stand, for `axes` axes. `kernel` serves where none is stated.
pub fn stated_slides(
    site: &mut Site,
    axes: usize,
    kernel: Option<Vec<usize>>,
) -> Result<Vec<Slide>> {
    let mut list = |name, default: Option<Vec<usize>>, count, least| {
        let list = site.attributes.sizes(name)?.or(default).with_context(|| missing(name))?;
        let fits = list.len() == count && list.iter().all(|it| (least..=1 << 16).contains(it));
        ensure!(fits, "{name:?} must be {count} numbers from {least} to 65536, not {list:?}");
        Ok(list)
    };
    let (kernel, pads) = (
        list("kernel_shape", kernel, axes, 1)?,
        list("pads", Some(vec![0; 2 * axes]), 2 * axes, 0)?,
    );
    let (strides, dilations) = (
        list("strides", Some(vec![1; axes]), axes, 1)?,
        list("dilations", Some(vec![1; axes]), axes, 1)?,
    );
    Ok((0..axes)
        .map(|it| Slide {
            kernel: kernel[it],
            stride: strides[it],
            dilation: dilations[it],
            pads: [pads[it], pads[axes + it]],
        })
        .collect())
}

fn auto_pad(site: &mut Site) -> Result<&'static str> {
    site.attributes.choice("auto_pad", &["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

/// Shares `total` between the two ends.
fn halves(total: i64, auto_pad: &str) -> [i64; 2] {
    let less = total.div_euclid(2);
    if auto_pad == "SAME_UPPER" { [less, total - less] } else { [total - less, less] }
}

/// For each axis of space in `x`, with automatic padding worked out.
pub fn slides(site: &mut Site, x: Value, kernel: Option<Vec<usize>>) -> Result<Vec<Slide>> {
    let (sizes, auto_pad) = (spatial(site, x)?, auto_pad(site)?);
    let mut slides = stated_slides(site, sizes.len(), kernel)?;
    for (slide, size) in slides.iter_mut().zip(sizes).filter(|_| auto_pad.starts_with("SAME")) {
        let reach = size.div_ceil(slide.stride).saturating_sub(1) * slide.stride + slide.span();
        slide.pads = halves(reach.saturating_sub(size) as i64, auto_pad).map(|it| it as usize);
    }
    Ok(slides)
}

/// Shapes `values` to broadcast along axis 1 of `x`.
pub fn per_channel(b: &mut Builder, values: Value, x: Value) -> Result<Value> {
    let shape = [vec![b.type_of(values).count()], vec![1; b.rank(x).saturating_sub(2)]].concat();
    b.reshape(values, &shape)
}

pub fn add_bias(b: &mut Builder, x: Value, bias: Option<Value>) -> Result<Value> {
    bias.map_or(Ok(x), |bias| per_channel(b, bias, x).and_then(|bias| b.add(x, bias)))
}

pub fn convolve(
    b: &mut Builder,
    [x, weights]: [Value; 2],
    bias: Option<Value>,
    slides: &[Slide],
    groups: usize,
) -> Result<Value> {
    ensure!(
        b.rank(weights) == b.rank(x),
        "weights {:?} do not fit {:?}",
        b.shape(weights),
        b.shape(x)
    );
    match *slides {
        [along] => {
            // As a column, since kernels share out the rows of an image.
            let columns = [b.merge(x, 3..3)?, b.merge(weights, 3..3)?];
            convolve(b, columns, bias, &[along, Slide::STILL], groups)
                .and_then(|it| b.merge(it, 2..4))
        }
        [down, across] => {
            let maps =
                b.conv(Conv { window: window(down, across), groups, pool: None }, x, weights)?;
            add_bias(b, maps, bias)
        }
        _ => {
            // Each tap of the first axis is a convolution of the rest, with that axis in the batch.
            let outer = slides[..slides.len() - 2].iter().map(|it| it.kernel);
            check_unrolled(outer.fold(1, usize::saturating_mul), "taps before its last two axes")?;
            let (first, batch) = (slides[0], b.shape(x)[0]);
            let (places, padded) = (first.places(b.shape(x)[2])?, b.pad(x, 2, first.pads, 0.0)?);
            let mut sum = None;
            for tap in 0..first.kernel {
                let layers = b.slice_by(padded, 2, tap * first.dilation, places, first.stride)?;
                let operands = [
                    b.swap_axes(layers, 1, 2).and_then(|it| b.merge(it, 0..2))?,
                    b.pick(weights, 2, tap)?,
                ];
                let term = convolve(b, operands, bias.filter(|_| tap == 0), &slides[1..], groups)?;
                sum = Some(sum.map_or(Ok(term), |sum| b.add(term, sum))?);
            }
            b.regroup(sum.context("the kernel is empty")?, 0..1, &[batch, places])
                .and_then(|it| b.swap_axes(it, 1, 2))
        }
    }
}

pub fn conv(site: &mut Site) -> Result<Value> {
    let ([x, weights], bias) = (site.inputs()?, site.optional(2));
    let kernel = spatial(site, weights)?;
    let (slides, groups) =
        (slides(site, x, Some(kernel))?, site.attributes.count("group", Some(1))?);
    convolve(site, [x, weights], bias, &slides, groups)
}

/// With a stride of `s`, every `s`th output meets the same taps. So each such *phase* is a filter
/// of an ordinary convolution, and the phases are then interleaved.
fn transposed(site: &mut Site) -> Result<Value> {
    let [x, mut weights] = site.inputs()?;
    let (sizes, kernel, groups) =
        (spatial(site, x)?, spatial(site, weights)?, site.attributes.count("group", Some(1))?);
    let (axes, slides) = (sizes.len(), stated_slides(site, sizes.len(), Some(kernel.clone()))?);
    ensure!(
        slides.iter().map(|it| it.kernel).eq(kernel),
        "the weights do not fit the kernel's shape"
    );
    let (batch, [channels, per_group]) =
        (site.shape(x)[0], [0, 1].map(|axis| site.shape(weights)[axis]));

    let (mut phased, mut parts) = (Vec::new(), vec![groups, channels / groups, per_group]);
    for (axis, slide) in (2..).zip(&slides) {
        let taps = slide.span().div_ceil(slide.stride);
        let source = |at: usize| {
            let offset = (taps - 1 - at % taps) * slide.stride + at / taps;
            if offset.is_multiple_of(slide.dilation) {
                (offset / slide.dilation).min(slide.kernel)
            } else {
                slide.kernel
            }
        };
        let with_zero = site.pad(weights, axis, [0, 1], 0.0)?;
        weights = site.take(with_zero, axis, (0..slide.stride * taps).map(source))?;
        parts.extend([slide.stride, taps]);
        phased.push(Slide { kernel: taps, pads: [taps - 1; 2], ..Slide::STILL });
    }
    let (phases, taps) = ((0..axes).map(|it| 3 + 2 * it), (0..axes).map(|it| 4 + 2 * it));
    let order: Vec<usize> = [0].into_iter().chain(phases).chain([2, 1]).chain(taps).collect();
    let strides: Vec<usize> = slides.iter().map(|it| it.stride).collect();
    let filters =
        strides.iter().chain([&groups]).fold(per_group, |all, &it| all.saturating_mul(it));
    let shape: Vec<usize> =
        [filters, channels / groups].into_iter().chain(phased.iter().map(|it| it.kernel)).collect();
    let weights = shuffle(site, weights, &parts, &order, &shape)?;
    let maps = convolve(site, [x, weights], None, &phased, groups)?;

    let places = spatial(site, maps)?;
    let parts = [&[batch, groups], &strides[..], &[per_group], &places].concat();
    let order: Vec<usize> = [0]
        .into_iter()
        .chain((0..axes).flat_map(|it| [3 + axes + it, 2 + it]))
        .chain([1, 2 + axes])
        .collect();
    let shape: Vec<usize> = [batch]
        .into_iter()
        .chain((0..axes).map(|it| places[it] * strides[it]))
        .chain([groups * per_group])
        .collect();
    let whole = shuffle(site, maps, &parts, &order, &shape)
        .and_then(|it| site.move_axis(it, axes + 1, 1))?;
    let (cropped, bias) = (crop_transposed(site, whole, &sizes, &slides)?, site.optional(2));
    add_bias(site, cropped, bias)
}

fn crop_transposed(
    site: &mut Site,
    mut x: Value,
    sizes: &[usize],
    slides: &[Slide],
) -> Result<Value> {
    let (extra, auto_pad) =
        (site.attributes.sizes("output_padding")?.unwrap_or_default(), auto_pad(site)?);
    let asked = site.attributes.sizes("output_shape")?.unwrap_or_default();
    for (at, slide) in slides.iter().enumerate() {
        let full = (sizes[at].saturating_sub(1) * slide.stride
            + slide.span()
            + extra.get(at).unwrap_or(&0)) as i64;
        let asked = (asked.len() + at).checked_sub(slides.len()).map(|at| asked[at]);
        let [before, after] =
            match asked.or(auto_pad.starts_with("SAME").then_some(sizes[at] * slide.stride)) {
                Some(size) if size as i64 > full => [0, full - size as i64],
                Some(size) => halves(full - size as i64, auto_pad),
                None => slide.pads.map(|it| it as i64),
            };
        let size = usize::try_from(full - before - after).context("the pads leave nothing")?;
        let short = (before as usize + size).saturating_sub(site.shape(x)[at + 2]);
        x = site
            .pad(x, at + 2, [0, short], 0.0)
            .and_then(|it| site.slice(it, at + 2, before as usize, size))?;
    }
    Ok(x)
}

fn causal(site: &mut Site) -> Result<Value> {
    let ([x, weights], bias) = (site.inputs()?, site.optional(2));
    let ([_, channels, length], [_, _, kernel]) = (site.dims(x)?, site.dims(weights)?);
    let slide = Slide {
        kernel: kernel.max(1),
        dilation: site.attributes.count("dilation", Some(1))?,
        ..Slide::STILL
    };
    let history = match site.optional(3) {
        Some(past) => site.concat(&[past, x], 2)?,
        None => site.pad(x, 2, [slide.span() - 1, 0], 0.0)?,
    };
    let mut y = convolve(site, [history, weights], bias, &[slide], channels)?;
    if site.attributes.choice("activation", &["none", "silu", "swish"])? != "none" {
        y = site.eval(swish(y, 1.0))?;
    }
    let state = site.slice(history, 2, length, slide.span() - 1)?;
    site.give([y, state])
}
