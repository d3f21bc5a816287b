//! Files mapped into memory, whose pages can be given back once their content has been copied.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use memmap2::Mmap;

use crate::runtime::room::NoRoom;

/// By the address at which each starts.
fn mappings() -> MutexGuard<'static, BTreeMap<usize, Weak<Mmap>>> {
    static MAPPINGS: Mutex<BTreeMap<usize, Weak<Mmap>>> = Mutex::new(BTreeMap::new());
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Shared(Arc<Mmap>);

impl Drop for Shared {
    fn drop(&mut self) {
        mappings().remove(&self.0.as_ptr().addr());
    }
}

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: a mapping is sound while the file's bytes stay as they are. shrew replaces files by
    // renaming and never writes into one; like every program that maps its input, it relies on
    // others not to do so either while it runs.
    let mapping = Arc::new(match unsafe { Mmap::map(file) } {
        Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
            return Err(io::Error::other(NoRoom(file.metadata()?.len() as usize)));
        }
        mapping => mapping?,
    });
    mappings().insert(mapping.as_ptr().addr(), Arc::downgrade(&mapping));
    Ok(Bytes::from_owner(Shared(mapping)))
}

/// If `bytes` are mapped, they stop counting as this process's memory until they are read again.
#[cfg(unix)]
pub fn release(bytes: &[u8]) {
    let nearest =
        mappings().range(..=bytes.as_ptr().addr()).next_back().and_then(|it| it.1.upgrade());
    if let Some(mapping) = nearest.filter(|it| it.as_ptr_range().contains(&bytes.as_ptr())) {
        let (advice, start) =
            (memmap2::UncheckedAdvice::DontNeed, bytes.as_ptr().addr() - mapping.as_ptr().addr());
        // SAFETY: the mapping is read-only, so its pages come back from the file unchanged.
        let _ = unsafe { mapping.unchecked_advise_range(advice, start, bytes.len()) };
    }
}

#[cfg(not(unix))]
pub fn release(_: &[u8]) {}
