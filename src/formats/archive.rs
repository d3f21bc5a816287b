//! The members of a zip archive, read where they lie if they are not compressed.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use zip::{CompressionMethod, ZipArchive};

use super::cursor::cut_short;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::mapping;

/// Deflate shrinks nothing further.
const MAX_RATIO: u64 = 1032;
/// Reading a mapped byte may bring in the pages this far around it.
const NEARBY_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub struct Archive {
    file: Bytes,
    zip: ZipArchive<io::Cursor<Bytes>>,
    /// Many tensors may be views of one member. Of those that were inflated, only the last is kept.
    members: Arc<Mutex<HashMap<String, Bytes>>>,
}

impl Archive {
    pub fn open(file: Bytes) -> Result<Self> {
        let zip = ZipArchive::new(io::Cursor::new(file.clone())).ok().with_context(cut_short)?;
        Ok(Self { file, zip, members: Arc::default() })
    }

    pub fn names(&self) -> Vec<String> {
        self.zip.file_names().flatten().map(String::from).collect()
    }

    /// From the directory alone.
    pub fn size_bytes(&self, name: &str) -> Result<usize> {
        let index =
            self.zip.index_for_name(name).with_context(|| format!("{name} is missing from it"))?;
        let entry = self.zip.by_index_data(index)?;
        let is_possible = entry.compressed_size() <= self.file.len() as u64
            && entry.size() <= MAX_RATIO * (entry.compressed_size() + 1);
        ensure!(is_possible, cut_short());
        Ok(entry.size() as usize)
    }

    /// At most the first `count` bytes of a member, unchecked.
    pub fn head(&self, name: &str, count: usize) -> Result<Vec<u8>> {
        let (mut zip, mut head) = (self.zip.clone(), Vec::new());
        let member = zip.by_name(name).ok().with_context(cut_short)?;
        let start = member.header_start();
        member.take(count as u64).read_to_end(&mut head).ok().with_context(cut_short)?;
        self.release(start, count as u64);
        Ok(head)
    }

    /// Gives back the pages around what was read of a member, which would add up.
    fn release(&self, start: u64, count: u64) {
        let end = start.saturating_add(count).saturating_add(NEARBY_BYTES);
        let [start, end] = [start.saturating_sub(NEARBY_BYTES), end]
            .map(|it| it.min(self.file.len() as u64) as usize);
        mapping::release(&self.file[start..end]);
    }

    /// A whole member, checked against its checksum.
    pub fn read(&self, name: &str) -> Result<Bytes> {
        let mut members = self.members.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bytes) = members.get(name) {
            return Ok(bytes.clone());
        }
        if self
            .zip
            .clone()
            .by_name(name)
            .is_ok_and(|it| it.compression() != CompressionMethod::Stored)
        {
            members.clear();
        }
        let bytes = self.extract(name)?;
        members.insert(name.into(), bytes.clone());
        Ok(bytes)
    }

    fn extract(&self, name: &str) -> Result<Bytes> {
        let (mut zip, size_bytes) = (self.zip.clone(), self.size_bytes(name)?);
        let member = zip.by_name(name).ok().with_context(cut_short)?;
        if member.compression() == CompressionMethod::Stored {
            let start = member.data_start().with_context(cut_short)? as usize;
            let bytes =
                self.file.get(start..start.saturating_add(size_bytes)).with_context(cut_short)?;
            let mut checksum = flate2::Crc::new();
            // PyTorch can be told to leave checksums out.
            let is_checked = member.crc32() != 0;
            is_checked.then(|| checksum.update(bytes));
            ensure!(checksum.sum() == member.crc32(), "{name} fails its checksum: {}", cut_short());
            return Ok(self.file.slice_ref(bytes));
        }
        let (start, stored_bytes) = (member.header_start(), member.compressed_size());
        let mut bytes = Vec::new();
        ensure_room(size_bytes)?;
        bytes.reserve_exact(size_bytes + 1);
        // Asking for a byte too many reaches the end, where the checksum is compared.
        let found = member.take(size_bytes as u64 + 1).read_to_end(&mut bytes).ok();
        ensure!(found == Some(size_bytes), cut_short());
        self.release(start, stored_bytes);
        Ok(bytes.into())
    }
}
