//! Files in, [`Stored`] models out, and back.
//!
//! [`open`] has `identify` tell the format, and calls that format's reader, which checks the
//! file's structure and reads no tensor. `export` fits a model to a format and gives the files to
//! write, and `destination` puts those in place.

mod archive;
pub mod card;
mod checkpoint;
mod cursor;
mod description;
pub mod destination;
pub mod export;
pub mod gguf;
pub mod hub;
pub mod hurray;
mod identify;
mod metadata;
pub mod networks;
mod npy;
pub mod onnx;
pub mod output;
mod pytorch;
pub mod repository;
pub mod safetensors;
mod scales;
mod shards;
pub mod spool;
mod strided;
pub mod sw;
pub mod tensors;
#[cfg(test)]
mod tests;
mod text;
mod tokenizer;
pub mod wording;

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use archive::Archive;
use bytes::Bytes;
use identify::{Signature, identify};
use text::HEAD_BYTES;
use wording::suggestion_for_path;

use crate::model::Stored;
use crate::runtime::tensor::mapping::map;

/// Of the files that are likely to hold a model.
pub const MODEL_EXTENSIONS: [&str; 10] =
    ["safetensors", "onnx", "gguf", "hrry", "hurray", "shrew", "pt", "pth", "ckpt", "bin"];
const GET_IT_AGAIN: &str = "download, copy or save it again";
/// More than this from a pipe goes to a temporary file.
const MAX_HELD_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    Onnx,
    Hurray,
    HurrayStream,
    Gguf,
    Checkpoint,
    PyTorch,
    Npy,
    Npz,
    Program,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Onnx => "onnx",
            Self::Hurray => "hurray",
            Self::HurrayStream => "hurray-stream",
            Self::Gguf => "gguf",
            Self::Checkpoint => "shrew",
            Self::PyTorch => "pytorch",
            Self::Npy => "npy",
            Self::Npz => "npz",
            Self::Program => "sw",
        }
    }

    /// Whether its files have a place for what a model has besides tensors.
    fn holds_whole_models(self) -> bool {
        match self {
            Self::Safetensors | Self::Onnx | Self::Hurray | Self::Gguf | Self::Program => true,
            Self::HurrayStream | Self::Checkpoint | Self::PyTorch | Self::Npy | Self::Npz => false,
        }
    }
}

#[derive(Debug)]
pub struct Opened {
    pub format: Format,
    /// Without any further files.
    pub size_bytes: usize,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Model(Box<Stored>),
    /// The source text of a `.sw` program, for the caller to compile.
    Program(Bytes),
}

/// Opens a file, a model's folder, or standard input for `-`, as whatever its content shows it to
/// be. Errors start with the file's name.
pub fn open(path: &Path) -> Result<Opened> {
    if is_standard_stream(path) {
        return read_stdin(identify).and_then(|bytes| parse(bytes, None)).context("standard input");
    }
    if path.is_dir() {
        let file = shards::model_in(path).with_context(|| path.display().to_string())?;
        let mut opened = open(&file)?;
        if let Content::Model(model) = &mut opened.content {
            model
                .facts
                .insert(0, ("File", file.file_name().unwrap_or_default().display().to_string()));
            model.further_files.push(file);
            repository::describe(path, model);
            opened.size_bytes = 0;
        }
        return Ok(opened);
    }
    read_file(path, identify)
        .and_then(|bytes| parse(bytes, path.parent()))
        .with_context(|| path.display().to_string())
}

/// `folder` has the further files that it may name.
pub fn parse(bytes: Bytes, folder: Option<&Path>) -> Result<Opened> {
    let size_bytes = bytes.len();
    let (format, model) = match identify(&bytes)? {
        Signature::Text
            if size_bytes < HEAD_BYTES && !bytes.iter().any(|it| b"@{;".contains(it)) =>
        {
            let text = String::from_utf8_lossy(bytes.trim_ascii());
            bail!("it holds only the text {text:.100?}, as a failed download does; {GET_IT_AGAIN}")
        }
        Signature::Text => {
            return Ok(Opened {
                format: Format::Program,
                size_bytes,
                content: Content::Program(bytes),
            });
        }
        Signature::Json => shards::read(&bytes, folder)?,
        Signature::Safetensors => {
            (Format::Safetensors, description::assemble(safetensors::read(bytes)?)?)
        }
        Signature::Onnx => (Format::Onnx, onnx::read(bytes, folder)?),
        Signature::Hurray => (Format::Hurray, hurray::read_file(bytes)?),
        Signature::HurrayStream => (Format::HurrayStream, hurray::read_stream(bytes)?),
        Signature::Gguf => (Format::Gguf, gguf::read(bytes)?),
        Signature::Checkpoint => (Format::Checkpoint, checkpoint::read(bytes)?),
        Signature::Pickle => (Format::PyTorch, pytorch::read_legacy(bytes)?),
        Signature::Npy => (Format::Npy, npy::read(bytes)?),
        Signature::Zip => {
            let archive = Archive::open(bytes)?;
            match pytorch::folder_in(&archive) {
                Some(folder) => (Format::PyTorch, pytorch::read_archive(&archive, &folder)?),
                None => (Format::Npz, npy::read_archive(&archive)?),
            }
        }
    };
    Ok(Opened { format, size_bytes, content: Content::Model(model.into()) })
}

pub fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call an input.
pub fn name_of(path: &Path) -> String {
    if is_standard_stream(path) { "standard input".into() } else { path.display().to_string() }
}

/// In lower case, and empty if there is none.
pub fn extension_of(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Looks at the head of a stream, and fails if the rest is not worth reading.
type Screen<T> = fn(&[u8]) -> Result<T>;

fn read_stdin<T>(screen: Screen<T>) -> Result<Bytes> {
    ensure!(!io::stdin().is_terminal(), "it is a terminal; pipe a file in, or name one");
    read_stream(io::stdin().lock(), screen)
}

/// If it is missing, the error offers a file of a like name.
pub fn open_file(path: &Path) -> Result<File> {
    File::open(path).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => anyhow!("there is no such file{}", suggestion_for_path(path, &[])),
        _ => cause.into(),
    })
}

fn read_file<T>(path: &Path, screen: Screen<T>) -> Result<Bytes> {
    let file = open_file(path)?;
    if file.metadata()?.is_file() { Ok(map(&file)?) } else { read_stream(file, screen) }
}

/// Reads a pipe or a device, which cannot be mapped.
fn read_stream<T>(mut stream: impl Read, screen: Screen<T>) -> Result<Bytes> {
    let mut bytes = Vec::new();
    stream.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut bytes)?;
    // Something foreign may never end, so it is refused before the rest is read.
    screen(&bytes)?;
    if (stream.by_ref().take(MAX_HELD_BYTES).read_to_end(&mut bytes)? as u64) < MAX_HELD_BYTES {
        return Ok(bytes.into());
    }
    let mut spool = || {
        let mut file = tempfile::tempfile()?;
        file.write_all(&bytes)?;
        io::copy(&mut stream, &mut file).and_then(|_| map(&file))
    };
    spool().context("cannot keep it in a temporary file; set TMPDIR to a folder with room")
}

/// Whether joining `name` to a folder leads below it. A root, a drive letter or `..` would not.
fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
}

/// Maps a file that a model names. The name is checked and links are followed, as a Hugging Face
/// cache is made of them.
fn read_beside(folder: Option<&Path>, name: &str) -> Result<(PathBuf, Bytes)> {
    ensure!(
        stays_inside(name),
        "its data is at {name:?}, outside the model's folder, which is refused"
    );
    let path = folder
        .with_context(|| {
            format!("its data is in the file {name}, so the model must be named as a file too")
        })?
        .join(name);
    ensure!(
        path.is_file(),
        "its data is in {}, which is missing; put it beside the model",
        path.display()
    );
    let bytes = File::open(&path)
        .and_then(|file| map(&file))
        .with_context(|| path.display().to_string())?;
    Ok((path, bytes))
}
