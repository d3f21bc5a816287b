//! Tensors as GGUF lays them out. Q4_0 and Q8_0 are shrew's int4 and int8 in blocks of 32, in another order.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use half::f16;

use super::blocks::{PACKINGS, Q4_0, Q8_0};
use crate::formats::cursor::Cursor;
use crate::model::{Code, Encoded, Encoding, Entry, Scaling, Scheme, write_bytes};
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::{DType, Packing, Tensor, element_count, mapping};

pub const BLOCK: usize = 32;
const PLAIN: [(u32, DType); 9] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
    (43, DType::F8E4M3),
];
/// For a type, the number that says a file is mostly of it.
const FILE_TYPES: [(u32, u32); 15] = [
    (1, 1),
    (2, 2),
    (3, 3),
    (8, 7),
    (6, 8),
    (7, 9),
    (10, 10),
    (11, 12),
    (12, 15),
    (13, 17),
    (14, 18),
    (20, 25),
    (23, 30),
    (30, 32),
    (39, 38),
];

/// `data` starts at its first byte.
pub fn entry(kind: u32, shape: &[usize], data: &mut Cursor) -> Result<Entry> {
    let count = element_count(shape)?;
    if let Some(&(_, dtype)) = PLAIN.iter().find(|it| it.0 == kind) {
        return Entry::of_bytes(dtype, shape, data.take((count * dtype.size_bytes()) as u64)?);
    }
    if let Some((_, packing)) = PACKINGS.iter().find(|it| it.0 == kind) {
        let is_whole = shape.last().is_some_and(|it| it.is_multiple_of(packing.length));
        ensure!(is_whole, "the rows of {shape:?} are not whole blocks of {}", packing.name);
        return packed(
            packing,
            shape,
            data.take((count / packing.length * packing.size_bytes) as u64)?,
        );
    }
    Ok(Entry::refused(
        format!("type {kind}"),
        shape,
        format!("shrew does not know GGUF's type {kind}"),
    ))
}

fn number_of(packing: &Packing) -> u32 {
    PACKINGS.iter().find(|it| it.1.name == packing.name).expect("they all come from there").0
}

/// Other formats get the codes of Q4_0 and Q8_0, and the values of the rest.
fn packed(packing: &'static Packing, shape: &[usize], blocks: Bytes) -> Result<Entry> {
    let (own, count) = (blocks.clone(), shape.iter().product());
    let mut entry = if [Q4_0, Q8_0].contains(&number_of(packing)) {
        let scheme = Scheme::Block { axis: shape.len() - 1, size: BLOCK };
        let scaling = Some(Scaling { scheme, scale: DType::F16.into(), has_zero_points: false });
        Entry::new(Encoding { code: packing.code, scaling }, shape, move || {
            Ok(apart(packing, &own))
        })?
    } else {
        Entry::new(DType::F32, shape, move || {
            ensure_room(count * size_of::<f32>())?;
            let values = Tensor::new(&[count], packing.values(&own, 0..count));
            mapping::release(&own);
            Ok(values.bytes().into())
        })?
    };
    (entry.file_bytes, entry.packed) = (blocks.len(), Some((packing, blocks)));
    Ok(entry)
}

fn apart(packing: &Packing, blocks: &Bytes) -> Encoded {
    let mut codes = Vec::with_capacity(blocks.len());
    packing.each(blocks, 0..blocks.len() / packing.size_bytes * BLOCK, |it| {
        let levels: &[u8] = bytemuck::cast_slice(&it.levels[..BLOCK]);
        match packing.code {
            Code::I4 => {
                codes.extend(levels.as_chunks().0.iter().map(|[low, high]| low & 15 | high << 4))
            }
            _ => codes.extend(levels),
        }
    });
    let scales = blocks.chunks_exact(packing.size_bytes).flat_map(|it| [it[0], it[1]]).collect();
    mapping::release(blocks);
    Encoded { codes: codes.into(), scales, zero_points: Bytes::new() }
}

/// Whether each 32 weights of a row that are encoded so share a scale, and nothing else.
fn holds_blocks(encoding: &Encoding, rank: usize) -> bool {
    let Encoding { code, scaling: Some(Scaling { scheme, has_zero_points: false, .. }) } = encoding
    else {
        return false;
    };
    let fits = match *scheme {
        Scheme::Tensor => true,
        Scheme::Channel { axis } => axis + 1 < rank,
        Scheme::Block { axis, size } => axis + 1 == rank && size.is_multiple_of(BLOCK),
        _ => false,
    };
    fits && [Code::I4, DType::I8.into()].contains(code)
}

pub fn holds(entry: &Entry) -> bool {
    kind_of(entry).is_some()
}

/// The number of its type, and the bytes that it takes. llama.cpp computes with vectors only in f32.
pub fn kind_of(entry: &Entry) -> Option<(u32, usize)> {
    let rank = entry.shape.len();
    if let Some((packing, blocks)) = &entry.packed {
        return Some((number_of(packing), blocks.len()));
    }
    if holds_blocks(&entry.encoding, rank)
        && rank > 1
        && entry.shape[rank - 1].is_multiple_of(BLOCK)
    {
        let kind = if entry.encoding.code == Code::I4 { Q4_0 } else { Q8_0 };
        return Some((kind, entry.codes_bytes() + 2 * entry.count() / BLOCK));
    }
    let &(kind, dtype) = PLAIN.iter().find(|it| entry.encoding == it.1.into())?;
    (dtype == DType::F32 || !dtype.is_float() || (rank > 1 && dtype.size_bytes() == 2))
        .then(|| (kind, entry.codes_bytes()))
}

pub fn rounds_scales(entry: &Entry) -> bool {
    holds(entry) && entry.encoding.scaling.as_ref().is_some_and(|it| it.scale != DType::F16.into())
}

/// By the type that most of the weights have.
pub fn file_type<'a>(entries: impl Iterator<Item = &'a Entry>) -> u32 {
    let mut counts = BTreeMap::<_, usize>::new();
    entries.for_each(|it| *counts.entry(kind_of(it).map(|it| it.0)).or_default() += it.count());
    let most = counts.into_iter().max_by_key(|it| it.1).and_then(|it| it.0);
    FILE_TYPES.iter().find(|it| Some(it.0) == most).map_or(0, |it| it.1)
}

/// `entry` must be one that GGUF [`holds`].
pub fn write(entry: &Entry, out: &mut dyn Write) -> Result<()> {
    let Scaling { scheme, scale, .. } = match (&entry.packed, &entry.encoding.scaling) {
        (Some((_, blocks)), _) => return write_bytes(blocks, out),
        (None, None) => return entry.write_codes(out),
        (None, Some(scaling)) => scaling,
    };
    let (Encoded { codes, scales, .. }, shape) = (entry.encoded()?, &entry.shape);
    let scales = scale.decode(&[scheme.scale_count(shape)], scales)?.to_vec::<f32>();
    let (tile, grid) = scheme.grid(shape);
    let size_bytes = entry.encoding.code.size_bytes(BLOCK);
    let mut blocks = Vec::with_capacity(codes.len() / size_bytes * (2 + size_bytes));
    for (block, codes) in codes.chunks_exact(size_bytes).enumerate() {
        let (mut rest, mut which) = (block * BLOCK, 0);
        for axis in (0..shape.len()).rev() {
            (which, rest) =
                (which + rest % shape[axis] / tile[axis] * grid.strides[axis], rest / shape[axis]);
        }
        let scale = Some(f16::from_f32(scales[which])).filter(|it| it.is_finite());
        blocks.extend(scale.context("it has a scale beyond the range of f16")?.to_le_bytes());
        let nibble = |at: usize| (codes[at / 2] >> (at % 2 * 4) & 15) ^ 8;
        match entry.encoding.code {
            Code::I4 => {
                blocks.extend((0..BLOCK / 2).map(|at| nibble(at) | nibble(BLOCK / 2 + at) << 4))
            }
            _ => blocks.extend(codes),
        }
    }
    mapping::release(&codes);
    Ok(out.write_all(&blocks)?)
}

/// A matrix that GGUF [`holds`], with row `source(i)` of `entry` as its row `i`. It is made when it is read.
pub fn with_rows(
    entry: &Entry,
    source: impl Fn(usize) -> usize + Send + Sync + 'static,
) -> Result<Entry> {
    let (old, rows) = (entry.clone(), entry.shape[0]);
    let mut new = Entry::new(entry.encoding.clone(), &entry.shape, move || {
        let Encoded { codes, scales, zero_points } = old.encoded()?;
        let moved = |all: Bytes| {
            let size = all.len() / rows;
            Vec::from_iter((0..rows).map(|it| &all[source(it) * size..][..size])).concat().into()
        };
        let is_by_rows =
            old.encoding.scaling.as_ref().is_some_and(|it| it.scheme != Scheme::Tensor);
        Ok(Encoded {
            codes: moved(codes),
            scales: if is_by_rows { moved(scales) } else { scales },
            zero_points,
        })
    })?;
    (new.dtype, new.role) = (entry.dtype, entry.role);
    Ok(new)
}
