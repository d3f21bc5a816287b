//! Where the dense layouts, and the pages of an attention cache, keep each element.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hurray_core::layout::TiledLayout;
use hurray_core::{BlockPagedLayout, LayoutDescriptor};

use super::{Record, bits, size_bytes, sizes};
use crate::formats::strided;
use crate::model::{Code, copy_bits, zeroed};

pub const ROW_MAJOR: u8 = 1;
const COLUMN_MAJOR: u8 = 2;

fn product(sizes: &[usize]) -> i64 {
    sizes.iter().fold(1, |all: i64, &size| all.saturating_mul(size.try_into().unwrap_or(i64::MAX)))
}

/// Of `axis`, in a box of `shape` whose order has this tag, or else these strides.
fn stride(tag: u8, strides: Option<&[i64]>, shape: &[usize], axis: usize) -> i64 {
    match tag {
        ROW_MAJOR => product(&shape[axis + 1..]),
        COLUMN_MAJOR => product(&shape[..axis]),
        _ => strides.and_then(|it| it.get(axis).copied()).unwrap_or(i64::MAX),
    }
}

/// The term of an element's place that comes from its index along one axis.
type AxisTerm = Box<dyn Fn(usize) -> i64>;

fn tiled_term(layout: &TiledLayout, shape: &[usize], axis: usize) -> Result<AxisTerm> {
    let tile = sizes(&layout.tile_shape);
    ensure!(tile.len() == shape.len() && !tile.contains(&0), "its tiles do not fit its shape");
    let grid = Vec::from_iter(shape.iter().zip(&tile).map(|(size, &tile)| size.div_ceil(tile)));
    let outer = stride(
        layout.outer_layout,
        layout.outer_strides.as_ref().map(|it| &it.strides[..]),
        &grid,
        axis,
    );
    let inner = match &layout.inner_tiled {
        Some(nested) => tiled_term(nested, &tile, axis)?,
        None => linear(stride(
            layout.inner_layout,
            layout.inner_strides.as_ref().map(|it| &it.strides[..]),
            &tile,
            axis,
        )),
    };
    let (outer, size) = (linear(outer.saturating_mul(product(&tile))), tile[axis]);
    Ok(Box::new(move |index| outer(index / size).saturating_add(inner(index % size))))
}

fn linear(stride: i64) -> AxisTerm {
    Box::new(move |index| stride.saturating_mul(index as i64))
}

/// For each axis of a layout in which places are sums of terms. `stored` is the shape with any filler.
pub fn terms(layout: &LayoutDescriptor, stored: &[usize]) -> Result<Vec<AxisTerm>> {
    let rank = stored.len();
    let term = |axis: usize| match layout {
        LayoutDescriptor::Tiled(tiled) => tiled_term(tiled, stored, axis),
        LayoutDescriptor::Morton(_) => Ok(Box::new(move |index: usize| {
            let set = (0..usize::BITS - index.leading_zeros()).filter(|bit| index >> bit & 1 == 1);
            set.map(|bit| 2_i64.saturating_pow(bit * rank as u32 + axis as u32))
                .fold(0, i64::saturating_add)
        }) as AxisTerm),
        LayoutDescriptor::Strided(it) => {
            Ok(linear(stride(layout.tag(), Some(&it.strides), stored, axis)))
        }
        _ => Ok(linear(stride(layout.tag(), None, stored, axis))),
    };
    (0..rank).map(term).collect()
}

/// The row-major codes. `stored` is the shape with the filler of a partial last block.
pub fn read(record: &Record, code: Code, stored: &[usize]) -> Result<Bytes> {
    let (shape, buffer, descriptor) = (record.shape(), &record.buffers[0], &record.descriptor);
    let (count, start, bits) =
        (shape.iter().product(), descriptor.byte_offset as usize, bits(code));
    if descriptor.layout == LayoutDescriptor::RowMajor && shape == stored {
        return Ok(buffer.slice(start..start + size_bytes(code, count)));
    }
    let mut codes = zeroed(size_bytes(code, count))?;
    match &descriptor.layout {
        LayoutDescriptor::Hilbert(_) => {
            let mut index = vec![0; shape.len()];
            for number in 0..count {
                index.iter_mut().zip(&shape).rfold(number, |rest, (at, size)| {
                    *at = (rest % size) as u64;
                    rest / size
                });
                let place = descriptor.layout.element_offset(&index, &descriptor.shape)? as usize;
                ensure!(place < count, "its layout reaches outside its data");
                copy_bits(bits, &buffer[start..], place * bits, &mut codes, number * bits);
            }
        }
        LayoutDescriptor::BlockPaged(pages) => {
            let (slots, width) = (slots(record, pages)?, shape[1] * shape[2]);
            let term = |axis: usize, index: usize| match axis {
                0 => (slots[index] * width) as i64,
                _ => index as i64,
            };
            strided::gather(bits, &[shape[0], width], &term, buffer, start, &mut codes)?;
        }
        layout => {
            let layout_shape = if layout.tag() <= COLUMN_MAJOR { stored } else { &shape };
            let terms = terms(layout, layout_shape)?;
            strided::gather(
                bits,
                &shape,
                &|axis, index| terms[axis](index),
                buffer,
                start,
                &mut codes,
            )?;
        }
    }
    Ok(codes.into())
}

/// The least number of elements that the first buffer must hold. Reading checks each place too.
pub fn least_elements(layout: &LayoutDescriptor, shape: &[usize], stored: &[usize]) -> usize {
    match layout {
        LayoutDescriptor::RowMajor | LayoutDescriptor::ColMajor | LayoutDescriptor::Hilbert(_) => {
            product(stored) as usize
        }
        LayoutDescriptor::BlockPaged(it) => {
            product(&[it.num_pages as usize, it.page_size as usize, stored[1], stored[2]]) as usize
        }
        _ if shape.contains(&0) => 0,
        _ => {
            let reach = terms(layout, shape).unwrap_or_default().into_iter().zip(shape);
            reach.map(|(term, size)| term(size - 1).max(0)).fold(1, i64::saturating_add) as usize
        }
    }
}

/// The length of each sequence is stored nowhere, so it must follow from the rest.
pub fn are_pages_unambiguous(record: &Record, pages: &BlockPagedLayout) -> bool {
    let listed = record.buffers[1].len() / pages.block_table_index_type.element_bytes();
    pages.num_seqs == 1 || record.shape()[0] == listed.saturating_mul(pages.page_size as usize)
}

/// Where in the pool each token is.
pub fn slots(record: &Record, pages: &BlockPagedLayout) -> Result<Vec<usize>> {
    let width = pages.block_table_index_type.element_bytes();
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let [table, starts] =
        [1, 2].map(|at| Vec::from_iter(record.buffers[at].chunks(width).map(number)));
    let is_valid = starts.len() == pages.num_seqs as usize + 1
        && starts.is_sorted()
        && [starts[0], starts[starts.len() - 1]] == [0, table.len()]
        && table.iter().all(|&page| page < pages.num_pages as usize);
    ensure!(is_valid, "its table of pages is damaged");
    let size = (pages.page_size as usize).max(1);
    let slot = |token: usize| Some(table.get(token / size)? * size + token % size);
    (0..record.shape()[0])
        .map(slot)
        .collect::<Option<_>>()
        .context("it has more tokens than its pages hold")
}
