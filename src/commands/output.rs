//! Where a model that a command has made goes, and in which format.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use super::exit::usage;
use crate::formats::destination::{Destination, Overwrite};
use crate::formats::{Format, extension_of, gguf};
use crate::model::Stored;

/// These promise a format that cannot hold a whole model.
const OTHER_EXTENSIONS: [&str; 11] =
    ["npy", "npz", "shrew", "pt", "pth", "ckpt", "sw", "json", "csv", "h5", "tflite"];

#[derive(Clone, Copy, ValueEnum)]
pub enum FormatName {
    Safetensors,
    Onnx,
    #[value(alias = "hrry")]
    Hurray,
    Gguf,
}

pub fn format(to: Option<FormatName>, output: Option<&Path>, own: Format) -> Result<Format> {
    let extension = output.map(extension_of).unwrap_or_default();
    Ok(match to.or(FormatName::from_str(&extension, true).ok()) {
        Some(FormatName::Safetensors) => Format::Safetensors,
        Some(FormatName::Onnx) => Format::Onnx,
        Some(FormatName::Hurray) => Format::Hurray,
        Some(FormatName::Gguf) => Format::Gguf,
        None if OTHER_EXTENSIONS.contains(&&*extension) => {
            return Err(usage(format!(
                "this model cannot be written as .{extension}; name a .safetensors, .onnx or .hrry file"
            )));
        }
        None if matches!(own, Format::Onnx | Format::Hurray | Format::Gguf) => own,
        None => Format::Safetensors,
    })
}

/// Fails, before any work is done, for a model that `format` has no way to describe.
pub fn check_suits(format: Format, model: &Stored) -> Result<()> {
    if format == Format::Gguf {
        gguf::check_writable(model).map_err(|it| usage(it.to_string()))
    } else {
        Ok(())
    }
}

pub struct Place {
    pub main: Destination,
    /// `None` for a default name, under which an older file is kept.
    overwrite: Option<Overwrite>,
}

impl Place {
    /// `stem` gives the default name, if none is `named`.
    pub fn new(
        named: Option<&Path>,
        (stem, format): (&Path, Format),
        overwrite: Overwrite,
        inputs: &[&Path],
    ) -> Result<Self> {
        let default = stem.with_added_extension(if format == Format::Hurray {
            "hrry"
        } else {
            format.name()
        });
        let overwrite = named.map(|_| overwrite);
        Ok(Self { main: open(named.unwrap_or(&default), overwrite, inputs)?, overwrite })
    }

    pub fn file_name(&self) -> String {
        self.main.path().file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// One for each of a model's files.
    pub fn all<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        inputs: &[&Path],
    ) -> Result<Vec<Destination>> {
        let place = |name: &str| match name == self.file_name() {
            true => Ok(self.main.clone()),
            false if self.main.is_file() => {
                open(&self.main.path().with_file_name(name), self.overwrite, inputs)
            }
            false => Err(usage(
                "it takes several files, so it cannot go to a pipe; name a file, or use --to hurray",
            )),
        };
        names.map(place).collect()
    }
}

fn open(path: &Path, overwrite: Option<Overwrite>, inputs: &[&Path]) -> Result<Destination> {
    overwrite.map_or_else(
        || Destination::default_name(path, inputs),
        |it| Destination::named(path, it, inputs),
    )
}
