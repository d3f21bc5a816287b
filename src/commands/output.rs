//! Where a model that a command has made goes, and in which format.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::TypedValueParser;

use super::exit::usage;
use super::flags::one_of;
use crate::formats::destination::{Destination, Overwrite};
use crate::formats::export::Target;
use crate::formats::{Format, extension_of, gguf};
use crate::model::Stored;

/// Extensions that promise a format that shrew does not write.
const NOT_WRITTEN: [&str; 8] = ["pt", "pth", "ckpt", "sw", "json", "csv", "h5", "tflite"];

/// What `--to` takes, and the extensions of the same names.
#[derive(Clone, Copy, ValueEnum)]
pub enum FormatName {
    Safetensors,
    Onnx,
    #[value(alias = "hrry")]
    Hurray,
    HurrayStream,
    Gguf,
    Shrew,
    ShrewV1,
    ShrewV2,
    Npy,
    Npz,
}

impl FormatName {
    /// Those that hold a whole model.
    const WHOLE: [Self; 4] = [Self::Safetensors, Self::Onnx, Self::Hurray, Self::Gguf];

    pub fn of_whole_models() -> impl TypedValueParser<Value = Self> {
        one_of(Self::WHOLE.map(|it| it.to_possible_value().expect("none is hidden")), Self::WHOLE)
    }

    /// The one that `--to` names, or else the extension.
    pub fn asked(to: Option<Self>, output: &Path) -> Result<Option<Self>> {
        let extension = extension_of(output);
        if to.is_none() && NOT_WRITTEN.contains(&&*extension) {
            return Err(usage(format!(
                "shrew does not write .{extension} files; name a .safetensors, .onnx, .gguf or .hrry file"
            )));
        }
        Ok(to.or(Self::from_str(&extension, true).ok()))
    }

    pub fn target(self) -> Target {
        let (format, version) = match self {
            Self::Safetensors => (Format::Safetensors, None),
            Self::Onnx => (Format::Onnx, None),
            Self::Hurray => (Format::Hurray, None),
            Self::HurrayStream => (Format::HurrayStream, None),
            Self::Gguf => (Format::Gguf, None),
            Self::Shrew => (Format::Checkpoint, None),
            Self::ShrewV1 => (Format::Checkpoint, Some(1)),
            Self::ShrewV2 => (Format::Checkpoint, Some(2)),
            Self::Npy => (Format::Npy, None),
            Self::Npz => (Format::Npz, None),
        };
        Target { version, ..format.into() }
    }
}

/// For a model that must stay whole, and that came in the format `own`.
pub fn format(to: Option<FormatName>, output: Option<&Path>, own: Format) -> Result<Format> {
    let is_whole = |format| FormatName::WHOLE.iter().any(|it| it.target().format == format);
    match FormatName::asked(to, output.unwrap_or("".as_ref()))?.map(|it| it.target().format) {
        Some(asked) if is_whole(asked) => Ok(asked),
        Some(asked) => Err(usage(format!(
            "this model cannot be written as .{}; name a .safetensors, .onnx or .hrry file",
            asked.name()
        ))),
        None => Ok(if is_whole(own) { own } else { Format::Safetensors }),
    }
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
