//! GGUF, the format of llama.cpp: typed keys, and tensors that may be quantized in blocks.
//!
//! Any file's tensors are read, under their own names. Those of the Llama family also get a graph.

mod blocks;
mod codebooks;
mod keys;
mod llama;
mod tensors;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use keys::Keys;
pub use llama::check_writable;
pub use tensors::{BLOCK, holds};

use super::cursor::{Cursor, put_counted};
use super::wording::some_of;
use crate::model::Stored;

pub const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
const ALIGNMENT_KEY: &str = "general.alignment";
const USUAL_ALIGNMENT: usize = 32;
const FILE_TYPE_KEY: &str = "general.file_type";

pub fn read(bytes: Bytes) -> Result<Stored> {
    let mut cursor = Cursor(bytes.slice(MAGIC.len()..));
    let version: u32 = cursor.read()?;
    match version {
        2 | VERSION => {}
        _ if version.swap_bytes() <= VERSION => {
            bail!("it is big-endian GGUF, and shrew reads only little-endian")
        }
        _ => bail!("it is GGUF of version {version}, and shrew reads versions 2 and 3"),
    }
    let count: u64 = cursor.read()?;
    let keys = Keys::read(&mut cursor)?;
    let listed = (0..count).map(|_| {
        let (name, mut shape) = (cursor.text::<u64>()?, cursor.list::<u32, u64>(Cursor::read)?);
        shape.reverse();
        Ok((
            name,
            Vec::from_iter(shape.into_iter().map(|it| it as usize)),
            cursor.read::<u32>()?,
            cursor.read::<u64>()?,
        ))
    });
    let listed = listed.collect::<Result<Vec<_>>>()?;
    let alignment = keys.count(ALIGNMENT_KEY).unwrap_or(USUAL_ALIGNMENT);
    ensure!(alignment.is_power_of_two(), "it is damaged: its alignment is {alignment}");
    let data =
        bytes.slice((bytes.len() - cursor.0.len()).next_multiple_of(alignment).min(bytes.len())..);

    let mut model = Stored { facts: vec![("Version", version.to_string())], ..Stored::default() };
    for (name, shape, kind, offset) in listed {
        let mut own = Cursor(data.clone());
        let entry = own.take(offset).and_then(|_| tensors::entry(kind, &shape, &mut own));
        let entry = entry.with_context(|| format!("tensor {name:?}"))?;
        ensure!(
            model.entries.insert(name.clone(), entry).is_none(),
            "it has two tensors named {name:?}"
        );
    }
    model.card.metadata = keys.described();
    match llama::described(&keys, model.clone()) {
        Ok(whole) => model = whole,
        Err(cause) => model.graph_refusal = Some(format!("{cause:#}")),
    }
    model.gguf_keys = keys.0;
    Ok(model)
}

/// Gives `model` the keys and the names that llama.cpp goes by, unless it came with them. Returns warnings.
pub fn adapt(model: &mut Stored) -> Result<Vec<String>> {
    let warnings = if model.gguf_keys.is_empty() { llama::adapt(model)? } else { Vec::new() };
    let rounded = model.entries.iter().filter(|it| tensors::rounds_scales(it.1));
    let rounded = Vec::from_iter(rounded.map(|it| it.0));
    let rounding = (!rounded.is_empty()).then(|| {
        format!("gguf has only f16 scales, so those of {} are rounded", some_of(&rounded))
    });
    Ok(warnings.into_iter().chain(rounding).collect())
}

/// `model` must have been [adapted](adapt), and each of its tensors be one that GGUF [`holds`].
pub fn write(model: &Stored, out: &mut dyn Write) -> Result<()> {
    let (mut keys, entries) = (Keys(model.gguf_keys.clone()), model.in_order());
    keys.0.retain(|(key, _)| ![ALIGNMENT_KEY, FILE_TYPE_KEY].contains(&&**key));
    keys.put(FILE_TYPE_KEY, tensors::file_type(model.entries.values()));
    let mut head = [MAGIC, &VERSION.to_le_bytes(), &(entries.len() as u64).to_le_bytes()].concat();
    keys.write(&mut head)?;
    let (mut offset, mut sizes) = (0_usize, Vec::new());
    for (name, entry) in &entries {
        let (kind, size_bytes) =
            tensors::kind_of(entry).with_context(|| format!("gguf cannot hold {name:?}"))?;
        ensure!(
            entry.shape.len() <= 4,
            "gguf holds tensors of at most 4 axes, and {name:?} has {}",
            entry.shape.len()
        );
        put_counted::<u64>(name.as_bytes(), &mut head)?;
        head.extend((entry.shape.len() as u32).to_le_bytes());
        head.extend(entry.shape.iter().rev().flat_map(|&it| (it as u64).to_le_bytes()));
        head.extend([&kind.to_le_bytes()[..], &(offset as u64).to_le_bytes()].concat());
        offset += size_bytes.next_multiple_of(USUAL_ALIGNMENT);
        sizes.push(size_bytes);
    }
    let padding =
        |size: usize| &[0; USUAL_ALIGNMENT][..size.next_multiple_of(USUAL_ALIGNMENT) - size];
    out.write_all(&[&head, padding(head.len())].concat())?;
    for ((name, entry), size_bytes) in entries.into_iter().zip(sizes) {
        tensors::write(entry, out).with_context(|| format!("tensor {name:?}"))?;
        out.write_all(padding(size_bytes))?;
    }
    Ok(())
}
