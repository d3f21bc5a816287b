//! Moves codes between row-major order and any order in which an element's place is a sum of one
//! term for each axis: strided, column-major, tiled or interleaved.

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::model::{Code, copy_bits, zeroed};
use crate::runtime::tensor::{Layout, mapping};

/// This many elements of a row are moved at a time, so that a transposition stays in the cache.
const STRIP: usize = 64;

/// The term of an element's place for an axis and its index along it.
pub type Term<'a> = &'a dyn Fn(usize, usize) -> i64;

/// Calls `visit` with each element's row-major number and its place.
#[inline(always)]
fn for_each_place(
    shape: &[usize],
    term: Term,
    mut visit: impl FnMut(usize, i64) -> Result<()>,
) -> Result<()> {
    let Some((&width, outer)) = shape.split_last() else { return visit(0, 0) };
    let rows: usize = if width == 0 { 0 } else { outer.iter().product() };
    let mut starts = Vec::new();
    for first_row in (0..rows).step_by(STRIP) {
        starts.clear();
        starts.extend((first_row..rows.min(first_row + STRIP)).map(|mut rest| {
            (0..outer.len()).rev().fold(0_i64, |sum, axis| {
                let index = rest % outer[axis];
                rest /= outer[axis];
                sum.saturating_add(term(axis, index))
            })
        }));
        for first in (0..width).step_by(STRIP) {
            let count = STRIP.min(width - first);
            let terms: [i64; STRIP] =
                std::array::from_fn(
                    |at| if at < count { term(outer.len(), first + at) } else { 0 },
                );
            for (row, start) in (first_row..).zip(&starts) {
                for (number, &term) in (row * width + first..).zip(&terms[..count]) {
                    visit(number, start.saturating_add(term))?;
                }
            }
        }
    }
    Ok(())
}

/// The row-major codes, of `bits` each, of a tensor whose place 0 is at the byte `start` of `buffer`.
pub fn gather(
    bits: usize,
    shape: &[usize],
    term: Term,
    buffer: &[u8],
    start: usize,
    codes: &mut [u8],
) -> Result<()> {
    let before = (start.min(buffer.len()) * 8 / bits) as i64;
    let places = -before..(buffer.len().saturating_sub(start) * 8 / bits) as i64;
    for_each_place(shape, term, |number, place| {
        ensure!(
            places.contains(&place) && start <= buffer.len(),
            "its layout reaches outside its data"
        );
        copy_bits(
            bits,
            buffer,
            (start as i64 * 8 + place * bits as i64) as usize,
            codes,
            number * bits,
        );
        Ok(())
    })?;
    mapping::release(buffer);
    Ok(())
}

/// The reverse of [`gather`], into a zeroed `buffer` that has room for every place.
pub fn scatter(
    bits: usize,
    shape: &[usize],
    term: Term,
    codes: &[u8],
    buffer: &mut [u8],
) -> Result<()> {
    for_each_place(shape, term, |number, place| {
        copy_bits(bits, codes, number * bits, buffer, place as usize * bits);
        Ok(())
    })
}

/// The row-major codes of a strided tensor, which are copied only if they are not stored so.
pub fn read(
    code: Code,
    shape: &[usize],
    strides: &[usize],
    buffer: &Bytes,
    start: usize,
) -> Result<Bytes> {
    let size_bytes = code.size_bytes(shape.iter().product());
    if size_bytes == 0 {
        return Ok(Bytes::new());
    }
    let layout = Layout { shape: shape.into(), strides: strides.into(), offset: 0 };
    if let Some(codes) =
        buffer.get(start..start.saturating_add(size_bytes)).filter(|_| layout.is_row_major())
    {
        return Ok(buffer.slice_ref(codes));
    }
    let mut codes = zeroed(size_bytes)?;
    gather(
        code.bits(),
        shape,
        &|axis, index| (strides[axis] * index) as i64,
        buffer,
        start,
        &mut codes,
    )?;
    Ok(codes.into())
}
