//! Converts between operands as they lie and the runs of f32 that the machine works on.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::math::ROUNDER;
use crate::runtime::cpu::memory::Span;
use crate::runtime::tensor::{DType, Layout, MAX_RANK};

/// Fills `to` with the elements of `layout` from the `first`.
///
/// # Safety
/// `from` must be live and hold that layout of `dtype`, and nothing may be writing those elements.
pub unsafe fn read<I: Isa>(
    isa: I,
    from: Span,
    dtype: DType,
    layout: &Layout,
    first: usize,
    to: &mut [f32],
) {
    // SAFETY: the caller's promise.
    isa.run(
        #[inline(always)]
        || unsafe {
            match dtype {
                DType::F32 => walk(from, layout, first, to, |x: f32| x),
                DType::F16 => walk(from, layout, first, to, widen_f16),
                DType::BF16 => {
                    walk(from, layout, first, to, |x: u16| f32::from_bits(u32::from(x) << 16))
                }
                DType::I8 => walk(from, layout, first, to, |x: i8| x.into()),
                DType::I16 => walk(from, layout, first, to, |x: i16| x.into()),
                DType::U16 => walk(from, layout, first, to, |x: u16| x.into()),
                DType::U8 | DType::Bool => walk(from, layout, first, to, |x: u8| x.into()),
                _ => unreachable!("{dtype} is not readable"),
            }
        },
    );
}

/// With no branch, so that a loop of it is vectorised.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let size = f32::from_bits(u32::from(bits & 0x7fff) << 13) * f32::from_bits(0x7780_0000);
    let not_finite = if size >= 65536.0 { 0x7f80_0000 } else { 0 };
    f32::from_bits(size.to_bits() | not_finite | u32::from(bits & 0x8000) << 16)
}

/// Of a whole number below 2²², in two's complement.
fn low_bits(whole: f32) -> u32 {
    (whole + ROUNDER).to_bits()
}

/// Stores `values`, which `dtype` holds exactly, as the elements of a dense operand from the `first`.
///
/// # Safety
/// `to` must be live, and nothing else may be touching those elements.
pub unsafe fn write(values: &[f32], to: Span, dtype: DType, first: usize) {
    fn convert<T>(values: &[f32], to: &mut [T], narrow: impl Fn(f32) -> T) {
        to.iter_mut().zip(values).for_each(|(to, &value)| *to = narrow(value));
    }
    let to = to.part(first * dtype.size_bytes(), values.len() * dtype.size_bytes());
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F32 => to.as_mut_slice().copy_from_slice(values),
            DType::F16 => to.as_mut_slice::<f16>().convert_from_f32_slice(values),
            DType::BF16 => convert(values, to.as_mut_slice(), |x| {
                (x.to_bits() >> 16) as u16 | u16::from(x.is_nan())
            }),
            DType::I8 | DType::U8 => convert(values, to.as_mut_slice(), |x| low_bits(x) as u8),
            DType::I16 | DType::U16 => convert(values, to.as_mut_slice(), |x| low_bits(x) as u16),
            DType::Bool => convert(values, to.as_mut_slice(), |x| u8::from(x != 0.0)),
            _ => unreachable!("{dtype} is not writable"),
        }
    }
}

/// # Safety
/// As for [`read`].
#[inline(always)]
pub unsafe fn walk<T: Pod, Wide: Copy>(
    from: Span,
    layout: &Layout,
    first: usize,
    mut to: &mut [Wide],
    widen: impl Fn(T) -> Wide,
) {
    let mut outer = layout.axes();
    let (width, stride) = outer.next_back().unwrap_or((1, 0));
    let outer_rank = layout.shape.len().saturating_sub(1);
    let (mut counters, mut row_start, mut rest) = ([0; MAX_RANK], 0, first / width);
    for axis in (0..outer_rank).rev() {
        (counters[axis], rest) = (rest % layout.shape[axis], rest / layout.shape[axis]);
        row_start += counters[axis] * layout.strides[axis];
    }
    let mut column = first % width;
    while !to.is_empty() {
        let run;
        (run, to) = to.split_at_mut(to.len().min(width - column));
        let (start, extent) = (row_start + column * stride, (run.len() - 1) * stride + 1);
        // SAFETY: these are elements that were asked for, with any gaps between them. Only an
        // operand without gaps is ever written in place.
        let values: &[T] =
            unsafe { from.part(start * size_of::<T>(), extent * size_of::<T>()).as_slice() };
        match stride {
            0 => run.fill(widen(values[0])),
            1 => run.iter_mut().zip(values).for_each(|(to, &value)| *to = widen(value)),
            _ => run
                .iter_mut()
                .enumerate()
                .for_each(|(index, to)| *to = widen(values[index * stride])),
        }
        column = 0;
        for axis in (0..outer_rank).rev() {
            counters[axis] += 1;
            row_start += layout.strides[axis];
            if counters[axis] < layout.shape[axis] {
                break;
            }
            row_start -= std::mem::take(&mut counters[axis]) * layout.strides[axis];
        }
    }
}
