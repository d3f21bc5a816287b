//! Temporary files for what is made long before it is written, and would fill memory meanwhile.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::output::Output;
use super::{Content, open};
use crate::model::{Encoded, Entry, Stored};
use crate::runtime::tensor::mapping::map;

const NO_ROOM: &str = "cannot write a temporary file; set TMPDIR to a folder with room";

pub struct Spool(Arc<File>);

impl Spool {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::tempfile().context(NO_ROOM)?.into()))
    }

    /// The same entry, with its bytes in the file.
    pub fn keep(&mut self, entry: &Entry) -> Result<Entry> {
        let Encoded { codes, scales, zero_points } = entry.encoded()?;
        let [codes, scales, zero_points] = [codes, scales, zero_points].map(|part| {
            let start = self.0.stream_position()? as usize;
            self.0.write_all(&part).map(|()| start..start + part.len())
        });
        let (parts, file) = ([codes, scales, zero_points], self.0.clone());
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>().context(NO_ROOM)?;
        let mut kept = Entry::new(entry.encoding.clone(), &entry.shape, move || {
            let all = map(&file)?;
            let [codes, scales, zero_points] = [0, 1, 2].map(|at| all.slice(parts[at].clone()));
            Ok(Encoded { codes, scales, zero_points })
        })?;
        (kept.dtype, kept.role) = (entry.dtype, entry.role);
        Ok(kept)
    }
}

/// Writes a model's files to a temporary folder. Returns each one's name and bytes, and what opening
/// the last gives.
pub fn rehearse(outputs: Vec<Output>) -> Result<(Vec<(String, Bytes)>, Stored)> {
    let (folder, mut files) = (tempfile::tempdir().context(NO_ROOM)?, Vec::new());
    let mut path = folder.path().to_owned();
    for Output { file_name, fill } in outputs {
        path = folder.path().join(if file_name == "-" { "model" } else { &file_name });
        let mut out = BufWriter::new(File::create_new(&path).context(NO_ROOM)?);
        let written = fill(&mut out).and_then(|()| Ok(out.flush()?));
        written.map_err(|it| if it.is::<std::io::Error>() { it.context(NO_ROOM) } else { it })?;
        files.push((file_name, map(out.get_ref())?));
    }
    let Content::Model(model) = open(&path).context("what was written does not open")?.content
    else {
        bail!("what was written is no model");
    };
    Ok((files, *model))
}
