//! Runs of elements from one type to another, fast for the types that weights come in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{DType, Element, Tensor, mapping, with_element};

/// A run of this many elements stays in the cache.
pub const RUN: usize = 1 << 14;

fn elements<T: Element>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

pub(super) fn to_f32(bytes: &[u8], dtype: DType) -> Vec<f32> {
    match dtype {
        DType::F32 => bytemuck::pod_collect_to_vec(bytes),
        DType::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
        DType::BF16 => elements(bytes).map(|it: u16| f32::from_bits(u32::from(it) << 16)).collect(),
        _ => to_f64(bytes, dtype).into_iter().map(|it| it as f32).collect(),
    }
}

fn to_f64(bytes: &[u8], dtype: DType) -> Vec<f64> {
    match dtype {
        DType::F16 | DType::BF16 => to_f32(bytes, dtype).into_iter().map(f64::from).collect(),
        _ => {
            with_element!(dtype, T => elements::<T>(bytes).map(|it| it.to_scalar().to_f64()).collect())
        }
    }
}

/// How many values a narrower type could not hold.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Losses {
    /// They were finite but beyond its range, and became the nearest within.
    pub clamped: usize,
    /// They became zero.
    pub vanished: usize,
}

/// Appends `bytes`, which are of type `from`, as the float type `to`.
pub fn append_floats(bytes: &[u8], from: DType, to: DType, out: &mut Vec<u8>, losses: &mut Losses) {
    let (limit, mut clamped) = (to.limits()[1].to_f64(), 0);
    let mut values = if from == DType::F64 {
        let mut wide = to_f64(bytes, from);
        for value in wide.iter_mut().filter(|it| it.is_finite() && it.abs() > limit) {
            (*value, clamped) = (limit.copysign(*value), clamped + 1);
        }
        wide.into_iter().map(|it| it as f32).collect()
    } else {
        to_f32(bytes, from)
    };
    let is_beyond = |value: f32| (value.abs() > limit as f32) & value.is_finite();
    if values.iter().fold(false, |any, &it| any | is_beyond(it)) {
        for value in values.iter_mut().filter(|it| is_beyond(**it)) {
            (*value, clamped) = ((limit as f32).copysign(*value), clamped + 1);
        }
    }
    match to {
        DType::F32 => out.extend_from_slice(bytemuck::cast_slice(&values)),
        DType::F16 => {
            let vanishes = |it: &&f32| {
                (**it != 0.0) & (it.abs() <= f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() / 2.0)
            };
            losses.vanished += values.iter().filter(vanishes).count();
            let mut narrow = vec![f16::ZERO; values.len()];
            narrow.convert_from_f32_slice(&values);
            out.extend_from_slice(bytemuck::cast_slice(&narrow));
        }
        DType::BF16 => {
            let narrow: Vec<bf16> = values.into_iter().map(bf16::from_f32).collect();
            out.extend_from_slice(bytemuck::cast_slice(&narrow));
        }
        _ => unreachable!("{to} is not a type for weights"),
    }
    losses.clamped += clamped;
}

impl Tensor {
    /// The elements in row-major order, a few thousand at a time. Mapped pages are given back.
    pub fn runs(&self) -> impl Iterator<Item = Vec<f64>> + use<> {
        let (bytes, dtype) = (self.bytes(), self.dtype);
        let run_bytes = RUN * dtype.size_bytes();
        (0..bytes.len()).step_by(run_bytes).map(move |start| {
            let end = bytes.len().min(start + run_bytes);
            let run = to_f64(&bytes[start..end], dtype);
            if end == bytes.len() {
                mapping::release(&bytes);
            }
            run
        })
    }
}
