//! What can be said of a model's outputs without knowing what they mean.

use anyhow::{Result, ensure};

use crate::runtime::tensor::Tensor;

/// The largest difference between two elements: for floats, as a share of the largest magnitude.
/// It is infinite if the shapes differ, or if only one has a NaN or an infinity somewhere.
pub fn difference(one: &Tensor, other: &Tensor) -> f64 {
    if one.shape() != other.shape() {
        return f64::INFINITY;
    }
    let (mut worst, mut largest) = (0.0, f64::MIN_POSITIVE);
    for (a, b) in one.scalars().zip(other.scalars()) {
        let (a, b) = (a.to_f64(), b.to_f64());
        if a.is_finite() && b.is_finite() {
            worst = (a - b).abs().max(worst);
            largest = largest.max(a.abs()).max(b.abs());
        } else if a != b && !(a.is_nan() && b.is_nan()) {
            return f64::INFINITY;
        }
    }
    if one.dtype().is_float() { worst / largest } else { worst }
}

/// Joins what one output was for each sample: along a first axis of size 1, or else a new one.
pub fn stack(parts: &[Tensor]) -> Result<Tensor> {
    ensure!(!parts.is_empty(), "there is nothing to save");
    let shape = parts[0].shape();
    ensure!(
        parts.iter().all(|part| part.shape() == shape),
        "its shape differs between the images; run them one at a time"
    );
    if let [only] = parts {
        return Ok(only.clone());
    }
    let shape = [&[parts.len()], shape.strip_prefix(&[1]).unwrap_or(shape)].concat();
    let bytes = parts.iter().map(Tensor::bytes).collect::<Vec<_>>().concat();
    Tensor::from_bytes(parts[0].dtype(), &shape, bytes.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nan_on_one_side_is_never_within_tolerance() {
        let of = |a: [f32; 2], b: [f32; 2]| {
            difference(&Tensor::new(&[2], a.into()), &Tensor::new(&[2], b.into()))
        };
        assert_eq!(of([1.0, -8.0], [3.0, -8.0]), 0.25);
        assert_eq!(of([0.0, f32::NAN], [0.0, f32::NAN]), 0.0);
        assert_eq!(of([1.0, 2.0], [1.0, f32::NAN]), f64::INFINITY);
        assert_eq!(of([1.0, f32::INFINITY], [1.0, f32::NEG_INFINITY]), f64::INFINITY);
    }
}
