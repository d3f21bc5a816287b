//! What convolution, pooling and their gradients mean, on row-major values.

use crate::runtime::program::{Conv, Window};
use crate::runtime::tensor::Tensor;

/// Calls `visit(place, tap, pixel)` for each tap that falls inside an image of `size`, at each
/// place that the window takes. All three are row-major indices.
fn for_each_tap(window: &Window, size: [usize; 2], mut visit: impl FnMut(usize, usize, usize)) {
    let ([rows, columns], [tall, wide]) = (window.output(size), window.kernel);
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        for (down, across) in (0..tall).flat_map(|down| (0..wide).map(move |across| (down, across)))
        {
            let pixel =
                window.pixel(0, row, down, size[0]).zip(window.pixel(1, column, across, size[1]));
            if let Some((y, x)) = pixel {
                visit(row * columns + column, down * wide + across, y * size[1] + x);
            }
        }
    }
}

/// Calls `visit(output, input, weight)` with the indices of each product in a convolution.
fn for_each_product(
    conv: &Conv,
    images: &[usize],
    weights: &[usize],
    mut visit: impl FnMut(usize, usize, usize),
) {
    let (channels, filters, depth) = (images[1], weights[0], weights[1]);
    let (pixels, taps) = (images[2] * images[3], weights[2] * weights[3]);
    let places = places(conv, images);
    for map in 0..images[0] * filters {
        let (sample, filter) = (map / filters, map % filters);
        let first_plane = sample * channels + filter / (filters / conv.groups) * depth;
        for_each_tap(&conv.window, [images[2], images[3]], |place, tap, pixel| {
            for channel in 0..depth {
                let weight = (filter * depth + channel) * taps + tap;
                visit(map * places + place, (first_plane + channel) * pixels + pixel, weight);
            }
        });
    }
}

/// The pixels in one feature map, before any pooling.
fn places(conv: &Conv, images: &[usize]) -> usize {
    conv.window.output([images[2], images[3]]).iter().product()
}

pub fn conv(conv: &Conv, images: &Tensor, weights: &Tensor) -> Vec<Vec<f64>> {
    let (x, w) = (images.to_vec::<f64>(), weights.to_vec::<f64>());
    let [height, width] = conv.window.output([images.shape()[2], images.shape()[3]]);
    let shape = [images.shape()[0], weights.shape()[0], height, width];
    let mut maps = vec![0.0; shape.iter().product()];
    for_each_product(conv, images.shape(), weights.shape(), |output, input, weight| {
        maps[output] += x[input] * w[weight];
    });
    match conv.pool {
        Some(tile) => max_pool(&Window::tiling(tile), &maps, &shape),
        None => vec![maps],
    }
}

pub fn conv_input_grad(conv: &Conv, inputs: &[Tensor], shape: &[usize]) -> Vec<f64> {
    let (w, upstream) = (inputs[0].to_vec::<f64>(), upstream(conv, inputs, shape));
    let mut gradient = vec![0.0; shape.iter().product()];
    for_each_product(conv, shape, inputs[0].shape(), |output, input, weight| {
        gradient[input] += upstream[output] * w[weight];
    });
    gradient
}

pub fn conv_weight_grad(conv: &Conv, inputs: &[Tensor], shape: &[usize]) -> Vec<f64> {
    let (x, upstream) = (inputs[0].to_vec::<f64>(), upstream(conv, inputs, inputs[0].shape()));
    let mut gradient = vec![0.0; shape.iter().product()];
    for_each_product(conv, inputs[0].shape(), shape, |output, input, weight| {
        gradient[weight] += upstream[output] * x[input];
    });
    gradient
}

/// The gradient of the feature maps as they were before any pooling.
fn upstream(conv: &Conv, inputs: &[Tensor], images: &[usize]) -> Vec<f64> {
    match inputs.get(2) {
        Some(winners) => unpool(&inputs[1], winners, places(conv, images)),
        None => inputs[1].to_vec(),
    }
}

/// The maxima, then their winners.
pub fn max_pool(window: &Window, images: &[f64], shape: &[usize]) -> Vec<Vec<f64>> {
    let size = [shape[2], shape[3]];
    let (mut maxima, mut winners) = (Vec::new(), Vec::new());
    for plane in images.chunks(size[0] * size[1]) {
        let mut best: Vec<Option<usize>> = vec![None; window.output(size).iter().product()];
        for_each_tap(window, size, |place, _, pixel| {
            if best[place].is_none_or(|best| plane[pixel] > plane[best] || plane[pixel].is_nan()) {
                best[place] = Some(pixel);
            }
        });
        maxima.extend(best.iter().flatten().map(|&pixel| plane[pixel]));
        winners.extend(best.iter().flatten().map(|&pixel| pixel as f64));
    }
    vec![maxima, winners]
}

/// Adds each of `pooled` to its winner, in planes of `pixels` zeros.
pub fn unpool(pooled: &Tensor, winners: &Tensor, pixels: usize) -> Vec<f64> {
    let shape = pooled.shape();
    let mut planes = vec![0.0; shape[0] * shape[1] * pixels];
    for (index, (value, winner)) in pooled.scalars().zip(winners.scalars()).enumerate() {
        planes[index / (shape[2] * shape[3]) * pixels + winner.to_int() as usize] += value.to_f64();
    }
    planes
}
