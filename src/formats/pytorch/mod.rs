//! PyTorch's checkpoints: a pickle whose tensors are views of *storages* that lie beside it.

mod pickle;
mod tensors;
mod walk;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use pickle::{Object, Pickle};
use tensors::{Reference, Storage};

use super::archive::Archive;
use super::cursor::{Cursor, cut_short};
use crate::model::Stored;

/// The first thing in a file from before PyTorch 1.6.
const LEGACY_MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const BIG_ENDIAN: &str =
    "it was saved on a big-endian machine; load and save it on a little-endian one";

/// The folder inside `archive` that holds a checkpoint, if one does.
pub fn folder_in(archive: &Archive) -> Option<String> {
    let folders =
        archive.names().into_iter().filter_map(|it| Some(it.strip_suffix("/data.pkl")?.to_owned()));
    folders.min_by_key(String::len)
}

pub fn read_archive(archive: &Archive, folder: &str) -> Result<Stored> {
    let order = archive.read(&format!("{folder}/byteorder"));
    ensure!(!order.is_ok_and(|it| it == "big"), BIG_ENDIAN);
    let pickle = Pickle::read(&mut Cursor(archive.read(&format!("{folder}/data.pkl"))?))?;
    let mut model = walk::collect(&pickle, &|key| {
        let (archive, name) = (archive.clone(), format!("{folder}/data/{key}"));
        let size_bytes = archive.size_bytes(&name)?;
        Ok(Storage { size_bytes, read: Arc::new(move || archive.read(&name)) })
    })?;
    model.facts.push(("Container", "zip".into()));
    Ok(model)
}

/// Five pickles, and then each storage after the count of its elements.
pub fn read_legacy(file: Bytes) -> Result<Stored> {
    let mut from = Cursor(file);
    let magic = Pickle::read(&mut from)?;
    ensure!(
        matches!(magic.objects[magic.root], Object::Int(LEGACY_MAGIC)),
        "it is a Python pickle, but not a PyTorch checkpoint; save the tensors with `torch.save`"
    );
    let mut next = || Pickle::read(&mut from);
    let [_version, system, pickle, keys] = [next()?, next()?, next()?, next()?];
    let says_big = |&(key, value): &(_, usize)| {
        system.name(key) == Some("little_endian")
            && matches!(system.objects[value], Object::Bool(false))
    };
    ensure!(!system.pairs(system.root).iter().any(says_big), BIG_ENDIAN);

    let references = (0..pickle.objects.len()).filter_map(|id| Reference::at(&pickle, id));
    let sizes: HashMap<&str, usize> = references.map(|it| (it.key, it.size_bytes())).collect();
    let mut storages = HashMap::new();
    for &key in keys.items(keys.root) {
        let (&key, &size_bytes) =
            keys.name(key).and_then(|it| sizes.get_key_value(it)).with_context(cut_short)?;
        from.take(8)?;
        storages.insert(key, from.take(size_bytes as u64)?);
    }
    let mut model = walk::collect(&pickle, &|key| {
        let bytes = storages.get(key).with_context(cut_short)?.clone();
        Ok(Storage { size_bytes: bytes.len(), read: Arc::new(move || Ok(bytes.clone())) })
    })?;
    model.facts.push(("Container", "legacy".into()));
    Ok(model)
}
