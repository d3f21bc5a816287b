//! One tensor that has buffers, as an entry. Its descriptor is checked at once, and its data on reading.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hurray_core::{LayoutDescriptor, validate_colocation};

use super::quantization::{self, Parameters};
use super::{BOOL, Record, bits, code_of, dense, details, size_bytes, sparse};
use crate::model::{
    Code, Encoded, Encoding, Entry, Scheme, check_expansion, copy_bits, read_bits, zeroed,
};
use crate::runtime::tensor::{DType, Tensor};

pub fn refused(record: &Record, reason: impl Into<String>) -> Entry {
    let element = record.descriptor.element_type;
    let type_name =
        code_of(element).map_or(format!("private {:#04x}", element.tag()), |it| it.name().into());
    described(Entry::refused(type_name, &record.shape(), reason), record)
}

pub fn described(mut entry: Entry, record: &Record) -> Entry {
    (entry.details, entry.file_bytes) = (details::of(&record.descriptor), record.file_bytes());
    entry
}

/// Its code, or why a well-formed tensor has no values to give.
pub fn interpretable(record: &Record, file_bytes: usize) -> Result<Code> {
    let code = code_of(record.descriptor.element_type)
        .context("its type is private to the program that wrote it")?;
    ensure!(
        !record.descriptor.shape.has_dynamic(),
        "it has a dynamic dimension, whose size the file does not give"
    );
    ensure!(
        details::layout_name(&record.descriptor.layout) != "private",
        "its layout is private to the program that wrote it"
    );
    let shape = record.shape();
    if let LayoutDescriptor::BlockPaged(_) = record.descriptor.layout {
        // Each token gets the number of its slot, even if it holds nothing.
        check_expansion(DType::U64.into(), shape.get(..1).unwrap_or_default(), file_bytes)?;
    }
    // Narrow codes take more once they are decoded.
    let decoded = if record.descriptor.quantization.is_some() { DType::F32 } else { code.dtype() };
    check_expansion(code, &shape, file_bytes)?;
    check_expansion(decoded.into(), &shape, file_bytes).map(|()| code)
}

pub fn entry(record: &Record) -> Result<Entry> {
    let code = match interpretable(record, record.file_bytes()) {
        Ok(code) => code,
        Err(reason) => return Ok(refused(record, reason.to_string())),
    };
    let (descriptor, layout, shape) =
        (&record.descriptor, &record.descriptor.layout, record.shape());
    layout.validate_against_shape(&descriptor.shape)?;
    ensure!(
        !shape.is_empty() || *layout == LayoutDescriptor::RowMajor,
        "a scalar must be row-major"
    );
    validate_colocation(&descriptor.buffers)?;
    let own_buffers = layout.buffer_count().map_or(0, |it| usize::from(it.get()));
    let parameters = descriptor
        .quantization
        .as_ref()
        .map(|it| quantization::read(record, it, own_buffers))
        .transpose()?;
    let (found, expected) =
        (record.buffers.len(), own_buffers + parameters.as_ref().map_or(0, |it| it.buffers));
    ensure!(found == expected, "it has {found} buffers, not {expected}");

    let mut scaling = parameters.as_ref().map(|it| it.scaling.clone());
    let (stored, values) =
        (quantization::stored_shape(scaling.as_ref(), &shape), sparse::value_count(layout));
    let least =
        size_bytes(code, values.unwrap_or_else(|| dense::least_elements(layout, &shape, &stored)));
    let room = record.buffers[0].len().checked_sub(descriptor.byte_offset as usize);
    ensure!(
        room.is_some_and(|it| it >= least),
        "its buffer is too short for {} {shape:?}",
        code.name()
    );
    let is_paged = matches!(layout, LayoutDescriptor::BlockPaged(_));
    ensure!(
        descriptor.byte_offset == 0 || (values.is_none() && !is_paged),
        "its layout takes no byte offset"
    );
    if let LayoutDescriptor::BlockPaged(pages) = layout {
        if !dense::are_pages_unambiguous(record, pages) {
            return Ok(refused(
                record,
                "its pages hold several sequences, whose lengths the file does not give",
            ));
        }
        // Each token has the scale of its slot.
        for scaling in scaling.iter_mut().filter(|it| matches!(it.scheme, Scheme::Block { .. })) {
            scaling.scheme = Scheme::Channel { axis: 0 };
        }
    }

    let (own, encoding) = (record.clone(), Encoding { code, scaling });
    let read = move || read(&own, code, &stored, parameters.as_ref());
    let mut entry = Entry::new(encoding, &shape, read)?;
    if values.is_some() && (descriptor.quantization.is_some() || code == Code::E8M0) {
        entry = without_absent(entry, record.clone())?;
    }
    Ok(described(entry, record))
}

fn read(
    record: &Record,
    code: Code,
    stored: &[usize],
    parameters: Option<&Parameters>,
) -> Result<Encoded> {
    let (count, layout) = (record.shape().iter().product(), &record.descriptor.layout);
    let mut codes = match sparse::value_count(layout) {
        None => dense::read(record, code, stored)?,
        Some(_) => {
            let (mut codes, bits) = (zeroed(size_bytes(code, count))?, bits(code));
            for (value, position) in sparse::positions(record)?.into_iter().enumerate() {
                copy_bits(bits, &record.buffers[0], value * bits, &mut codes, position * bits);
            }
            codes.into()
        }
    };
    if code == BOOL {
        codes = (0..count).map(|at| read_bits(&codes, at, 1)).collect();
    }
    let Some(Parameters { scaling, scales, zero_points, .. }) = parameters else {
        return Ok(codes.into());
    };
    let mut encoded = Encoded { codes, scales: scales.clone(), zero_points: zero_points.clone() };
    if let (LayoutDescriptor::BlockPaged(pages), Scheme::Block { .. }) = (layout, &scaling.scheme) {
        let slots = dense::slots(record, pages)?;
        let of_tokens = |all: &Bytes, width: usize| {
            slots
                .iter()
                .filter_map(|slot| all.get(slot * width..(slot + 1) * width))
                .flatten()
                .copied()
                .collect()
        };
        (encoded.scales, encoded.zero_points) =
            (of_tokens(scales, scaling.scale.size_bytes(1)), of_tokens(zero_points, 4));
    }
    quantization::check_values(code, scaling, &encoded).map(|()| encoded)
}

/// An element that a sparse tensor lacks is zero, which its encoding may have no code for.
fn without_absent(dense: Entry, record: Record) -> Result<Entry> {
    Entry::new(DType::F32, &record.shape(), move || {
        let (all, mut values) = (dense.decoded()?.to_vec::<f32>(), vec![0.0_f32; dense.count()]);
        sparse::positions(&record)?.into_iter().for_each(|at| values[at] = all[at]);
        Ok(Tensor::new(&dense.shape, values).bytes().into())
    })
}
