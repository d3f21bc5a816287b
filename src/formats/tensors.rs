//! Files of tensors, as a model's inputs and outputs.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::identify::identify;
use super::text::is_text;
use super::{
    Content, Format, Opened, is_standard_stream, npy, onnx, read_file, read_stdin, safetensors,
};
use crate::model::{Entry, Stored};
use crate::runtime::graph::{NamedTensor, ValueInfo};
use crate::runtime::lower::Unsupported;
use crate::runtime::tensor::Tensor;

/// The formats that tensors can be written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorFormat {
    Npy,
    Npz,
    Safetensors,
}

/// The tensors in a file, or in standard input for `-`. A name is empty if the format has none.
pub fn read(path: &Path) -> Result<Vec<(String, Tensor)>> {
    match is_standard_stream(path) {
        true => {
            read_stdin(|_| Ok(())).and_then(|bytes| parse(bytes, None)).context("standard input")
        }
        false => read_file(path, |_| Ok(()))
            .and_then(|bytes| parse(bytes, path.parent()))
            .with_context(|| path.display().to_string()),
    }
}

/// Whether a file is of a format that holds tensors.
pub fn is_binary(path: &Path) -> bool {
    read_file(path, |_| Ok(())).is_ok_and(|it| !is_text(&it) && identify(&it).is_ok())
}

fn parse(bytes: Bytes, folder: Option<&Path>) -> Result<Vec<(String, Tensor)>> {
    const WANTED: &str = "give a whole npy, npz or safetensors file, or an ONNX tensor (.pb)";
    // An ONNX tensor has no signature, so it is what is left.
    if identify(&bytes).is_err() && !is_text(&bytes) {
        return match onnx::read_tensor(bytes.clone()) {
            Ok(named) => Ok(vec![named]),
            Err(_) if image::guess_format(&bytes).is_ok() => {
                bail!("it is an image, not a tensor; name it without --input")
            }
            Err(error) if error.is::<Unsupported>() => Err(error),
            Err(error) => bail!("{error:#}; {WANTED}"),
        };
    }
    let Opened { format, content: Content::Model(model), .. } = super::parse(bytes, folder)? else {
        bail!("it is text; {WANTED}");
    };
    let named = |(name, named): (String, NamedTensor)| {
        (if format == Format::Npy { String::new() } else { name }, named.tensor)
    };
    Ok(model.load()?.tensors.into_iter().map(named).collect())
}

impl TensorFormat {
    /// Fails unless a file of this format can hold `outputs`.
    pub fn check(self, outputs: &[ValueInfo]) -> Result<()> {
        let count = outputs.len();
        ensure!(
            self != Self::Npy || count == 1,
            "an npy file holds one array, but the model has {count} outputs; write npz or safetensors"
        );
        if self != Self::Safetensors {
            outputs.iter().try_for_each(|output| npy::type_code(output.dtype.into()).map(drop))?;
        }
        Ok(())
    }

    /// `tensors` must have passed [`Self::check`].
    pub fn write(self, tensors: BTreeMap<String, Tensor>, out: &mut dyn Write) -> Result<()> {
        let entries = tensors.into_iter().map(|(name, tensor)| (name, Entry::of(tensor))).collect();
        let model = Stored { entries, ..Stored::default() };
        match self {
            Self::Npy => model.entries.values().try_for_each(|entry| npy::write(entry, out)),
            Self::Npz => npy::write_archive(&model.entries, out),
            Self::Safetensors => safetensors::write(&model, out),
        }
    }
}
