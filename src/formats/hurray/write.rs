//! Writes files and streams, a tensor at a time and with no seeking.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes};
use hurray_core::layout::{StridedLayout, TiledLayout};
use hurray_core::{
    BufferHandle, DeviceTag, LayoutDescriptor, MIN_BUFFER_ALIGNMENT, Shape, StatisticsMask,
    SyncMode, TensorDescriptor,
};

use super::container::{
    FILE_MAGIC, HAS_CHECKSUM, HAS_METADATA, HEADER_BYTES, IS_SORTED, STREAM_MAGIC,
};
use super::dense::{self, ROW_MAJOR};
use super::{BOOL, bits, element_of, metadata, quantization, size_bytes, sparse};
use crate::formats::cursor::put_counted;
use crate::formats::description;
use crate::formats::strided::scatter;
use crate::model::{
    Code, Encoded, Entry, Scheme, Statistics, Stored, copy_bits, read_bits, write_bytes, zeroed,
};
use crate::runtime::tensor::{Layout, Tensor};

/// The least that the format allows.
const ALIGNMENT: u64 = 4096;
/// Along each of the last two axes.
const TILE_SIDE: usize = 16;

/// The layout to write tensors in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arrangement {
    #[default]
    RowMajor,
    ColumnMajor,
    Tiled,
    Coo,
    Csr,
    Csc,
    Csf,
}

impl Arrangement {
    /// One that it does not suit is written row-major.
    pub fn suits(self, entry: &Entry) -> bool {
        let ranks = match self {
            Self::RowMajor => return true,
            Self::ColumnMajor | Self::Tiled | Self::Coo => 1..usize::MAX,
            Self::Csr | Self::Csc => 2..3,
            Self::Csf => 3..usize::MAX,
        };
        ranks.contains(&entry.shape.len())
            && entry.encoding.scaling.is_none()
            && entry.encoding.code != Code::E8M0
    }
}

pub fn holds(entry: &Entry) -> bool {
    match entry.encoding.scaling {
        Some(_) => quantization::describe(&entry.encoding, &entry.shape, (1.0, 0)).is_some(),
        None => element_of(entry.encoding.code).is_some(),
    }
}

/// Counts what it writes, to pad it.
struct Padded<'a> {
    out: &'a mut dyn Write,
    offset: u64,
}

impl Padded<'_> {
    /// Returns where `bytes` start.
    fn put(&mut self, alignment: u64, bytes: &[u8]) -> Result<u64> {
        let start = self.offset.next_multiple_of(alignment);
        self.out.write_all(&[0; ALIGNMENT as usize][..(start - self.offset) as usize])?;
        self.offset = start + bytes.len() as u64;
        write_bytes(bytes, self.out).map(|()| start)
    }
}

pub fn write_file(model: &Stored, arrangement: Arrangement, out: &mut dyn Write) -> Result<()> {
    let flat = description::flatten(model, holds)?;
    ensure!(
        !flat.entries.contains_key(""),
        "Hurray needs a name for each tensor; give one with --rename"
    );
    ensure!(!flat.metadata.contains_key(""), "Hurray cannot hold metadata under an empty key");
    let (mut out, mut header, count) =
        (Padded { out, offset: 0 }, FILE_MAGIC.to_vec(), flat.entries.len() as u64);
    let has_metadata = !flat.metadata.is_empty();
    header.extend([1, 0, 0, 0]);
    header.put_u32_le(IS_SORTED | HAS_CHECKSUM | if has_metadata { HAS_METADATA } else { 0 });
    header.put_u32_le(ALIGNMENT as u32);
    header.put_u64_le(HEADER_BYTES);
    header.put_u64_le(count);
    header.resize(HEADER_BYTES as usize, 0);
    out.put(1, &header)?;

    let mut index = count.to_le_bytes().to_vec();
    for (name, entry) in &flat.entries {
        let (descriptor, buffers) =
            record(entry, arrangement).with_context(|| format!("tensor {name:?}"))?;
        put_counted::<u16>(name.as_bytes(), &mut index)?;
        index.put_u64_le(out.put(8, &descriptor)?);
        index.put_u32_le(descriptor.len() as u32);
        let starts = buffers.iter().map(|it| out.put(ALIGNMENT, it)).collect::<Result<Vec<_>>>()?;
        index.put_u64_le(starts[0]);
        index.put_u64_le(out.offset - starts[0]);
        index.put_u32_le(0);
    }

    let section = if has_metadata {
        metadata::encode(&flat.metadata, &model.typed_metadata)?
    } else {
        Vec::new()
    };
    let (metadata_offset, mut trailer) = (out.put(8, &section)?, Vec::new());
    trailer.put_u64_le(out.put(8, &index)?);
    trailer.put_u64_le(index.len() as u64);
    trailer.put_u64_le(if has_metadata { metadata_offset } else { 0 });
    trailer.put_u32_le(
        section.len().try_into().context("the graph and the metadata are too large for Hurray")?,
    );
    trailer.put_u32_le(crc32c::crc32c(&index));
    trailer.put_u32_le(0);
    trailer.extend(STREAM_MAGIC);
    out.put(1, &trailer).map(drop)
}

/// Hurray must hold every entry.
pub fn write_stream(model: &Stored, arrangement: Arrangement, out: &mut dyn Write) -> Result<()> {
    for (name, entry) in model.in_order() {
        let (descriptor, buffers) =
            record(entry, arrangement).with_context(|| format!("tensor {name:?}"))?;
        out.write_all(&descriptor)?;
        buffers.iter().try_for_each(|buffer| write_bytes(buffer, out))?;
    }
    Ok(())
}

/// An encoded descriptor, and its buffers.
fn record(entry: &Entry, arrangement: Arrangement) -> Result<(Vec<u8>, Vec<Bytes>)> {
    let (encoded, encoding, shape) = (entry.encoded()?, &entry.encoding, &entry.shape);
    let mut statistics = statistics(entry, &encoded)?;
    let mut codes = encoded.codes.clone();
    if encoding.code == BOOL {
        codes = codes
            .chunks(8)
            .map(|flags| flags.iter().rfold(0, |byte, &it| byte << 1 | u8::from(it != 0)))
            .collect();
    }
    let arrangement = if arrangement.suits(entry) { arrangement } else { Arrangement::RowMajor };
    let (layout, mut buffers) = arrange(entry, arrangement, codes)?;
    if let Some((statistics, count)) = statistics.as_mut().zip(sparse::value_count(&layout)) {
        statistics.nnz = count as u64;
    }

    let mut quantization = None;
    if let Some(scaling) = &encoding.scaling {
        quantization::check_values(encoding.code, scaling, &encoded)?;
        let first = |bytes: &Bytes| bytes.first_chunk().copied();
        let only = (
            first(&encoded.scales).map_or(1.0, f32::from_le_bytes),
            first(&encoded.zero_points).map_or(0, i32::from_le_bytes),
        );
        quantization = Some(
            quantization::describe(encoding, shape, only)
                .context("Hurray lacks its scheme")?
                .encode_to_vec(),
        );
        if scaling.scheme != Scheme::Tensor {
            buffers.extend(
                [encoded.scales, encoded.zero_points]
                    .into_iter()
                    .take(1 + usize::from(scaling.has_zero_points)),
            );
        }
    }
    let handle = |it: &Bytes| {
        BufferHandle::new(
            it.len() as u64,
            MIN_BUFFER_ALIGNMENT,
            DeviceTag::Cpu,
            SyncMode::ProducerSynced,
        )
    };
    let handles = buffers.iter().map(handle).collect::<Result<_, _>>()?;
    let element = element_of(encoding.code).context("Hurray lacks its type")?;
    let shape = Shape::new(Vec::from_iter(shape.iter().map(|&it| it as u64)))?;
    let descriptor = TensorDescriptor::new(
        1,
        0,
        element,
        shape,
        0,
        layout,
        handles,
        quantization,
        None,
        statistics,
        None,
    )?;
    Ok((descriptor.encode()?, buffers))
}

fn arrange(
    entry: &Entry,
    arrangement: Arrangement,
    codes: Bytes,
) -> Result<(LayoutDescriptor, Vec<Bytes>)> {
    let (code, shape, bits) = (entry.encoding.code, &entry.shape, bits(entry.encoding.code));
    let mut stored = quantization::stored_shape(entry.encoding.scaling.as_ref(), shape);
    let layout = match arrangement {
        Arrangement::RowMajor if stored == *shape => {
            return Ok((LayoutDescriptor::RowMajor, vec![codes]));
        }
        // The format does not say how a partial block's filler moves the rows, so strides do.
        Arrangement::RowMajor => LayoutDescriptor::Strided(StridedLayout::new(
            Layout::row_major(&stored).strides.iter().map(|&it| it as i64).collect(),
        )),
        Arrangement::ColumnMajor => LayoutDescriptor::ColMajor,
        Arrangement::Tiled => {
            let side = |axis: usize| {
                if axis + 2 < shape.len() { 1 } else { shape[axis].clamp(1, TILE_SIDE) }
            };
            stored =
                (0..shape.len()).map(|axis| shape[axis].next_multiple_of(side(axis))).collect();
            let tile = (0..shape.len()).map(|axis| side(axis) as u64).collect();
            LayoutDescriptor::Tiled(
                TiledLayout::new(tile, ROW_MAJOR, ROW_MAJOR, None, None, None)?.into(),
            )
        }
        _ => {
            // A negative zero has a bit set, and so is kept.
            let is_set = |at: &usize| {
                (0..bits).step_by(8).any(|bit| read_bits(&codes, at * bits + bit, bits.min(8)) != 0)
            };
            let mut positions = Vec::from_iter((0..entry.count()).filter(is_set));
            let (layout, indices) = sparse::index(arrangement, shape, &mut positions);
            let mut values = zeroed(size_bytes(code, positions.len()))?;
            positions.iter().enumerate().for_each(|(to, from)| {
                copy_bits(bits, &codes, from * bits, &mut values, to * bits)
            });
            let indices = indices.into_iter().map(|it| Tensor::new(&[it.len()], it).bytes());
            return Ok((layout, [values.into()].into_iter().chain(indices).collect()));
        }
    };
    let (terms, mut buffer) =
        (dense::terms(&layout, shape)?, zeroed(size_bytes(code, stored.iter().product()))?);
    scatter(bits, shape, &|axis, index| terms[axis](index), &codes, &mut buffer)?;
    Ok((layout, vec![buffer.into()]))
}

fn statistics(entry: &Entry, encoded: &Encoded) -> Result<Option<hurray_core::Statistics>> {
    const COUNTS: u32 = 0b10_0011;
    const VALUES: u32 = 0b1100;
    if entry.encoding.code.is_complex() || entry.count() == 0 {
        return Ok(None);
    }
    let it = Statistics::of(entry.encoding.pieces(&entry.shape, encoded.clone())?);
    let are_finite = it.nan + it.inf == 0;
    let [value_min, value_max, value_mean, value_stddev] =
        if are_finite { [it.min, it.max, it.mean, it.std] } else { [0.0; 4] };
    Ok(Some(hurray_core::Statistics {
        computed_mask: StatisticsMask(COUNTS | if are_finite { VALUES } else { 0 }),
        nnz: (entry.count() - it.zeros) as u64,
        sparsity_ratio: it.zeros as f64 / entry.count() as f64,
        value_min,
        value_max,
        value_abs_max: value_max.abs().max(value_min.abs()),
        value_mean,
        value_stddev,
        nm_n: 0,
        nm_m: 0,
        has_nan: it.nan > 0,
        has_inf: it.inf > 0,
    }))
}
