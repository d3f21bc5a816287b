//! What `-o` asks for.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use super::args::{Args, FormatName};
use crate::commands::exit::usage;
use crate::data::image;
use crate::formats::destination::Destination;
use crate::formats::extension_of;
use crate::formats::tensors::TensorFormat;
use crate::runtime::graph::ValueInfo;

/// Extensions that promise a format that outputs are not written in.
const OTHER_FORMATS: [&str; 7] = ["json", "onnx", "pb", "pt", "pth", "txt", "xlsx"];

#[derive(Clone, Copy)]
pub enum Saved {
    Tensors(TensorFormat),
    /// With its separator, unless that is to be the input's.
    Table(Option<u8>),
}

impl Args {
    pub(super) fn destination(
        &self,
        outputs: &[ValueInfo],
        inputs: &[&Path],
        takes_rows: bool,
    ) -> Result<Option<(Destination, Saved)>> {
        let Some(path) = &self.output else { return Ok(None) };
        let refusal = |cause: &str| usage(format!("{}: {cause}", path.display()));
        let extension = extension_of(path);
        let destination = || Destination::named(path, self.reporting.overwrite(), inputs);
        let format = match self.to.or(FormatName::from_str(&extension, true).ok()) {
            Some(FormatName::Csv | FormatName::Tsv) if !takes_rows => {
                return Err(refusal(
                    "only the answers for a table are saved as one; name it npy, npz or safetensors",
                ));
            }
            Some(FormatName::Tsv) => return Ok(Some((destination()?, Saved::Table(Some(b'\t'))))),
            Some(FormatName::Csv) => return Ok(Some((destination()?, Saved::Table(None)))),
            None if takes_rows && path == Path::new("-") => {
                return Ok(Some((destination()?, Saved::Table(None))));
            }
            Some(FormatName::Npy) => TensorFormat::Npy,
            Some(FormatName::Npz) => TensorFormat::Npz,
            None if OTHER_FORMATS.contains(&&*extension) || image::has_extension(path) => {
                let tables = if takes_rows { "csv, tsv, " } else { "" };
                let cause =
                    format!("outputs are saved as {tables}npy, npz or safetensors; name it so");
                return Err(refusal(&cause));
            }
            Some(FormatName::Safetensors) | None => TensorFormat::Safetensors,
        };
        format.check(outputs).map_err(|cause| refusal(&cause.to_string()))?;
        Ok(Some((destination()?, Saved::Tensors(format))))
    }
}
