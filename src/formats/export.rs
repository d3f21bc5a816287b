//! Fits a model to what a format can hold, saying what that changes, and gives the files to write.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::{Result, bail, ensure};

use super::hurray::{self, Arrangement};
use super::output::Output;
use super::wording::some_of;
use super::{Format, checkpoint, gguf, npy, onnx, safetensors, shards};
use crate::model::{Card, Code, Entry, Progress, Stored};
use crate::runtime::tensor::DType;

/// A format that shrew writes, with its options.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub format: Format,
    pub arrangement: Arrangement,
    pub shard_bytes: Option<usize>,
    /// Of a `.shrew` checkpoint. Without one, it is 2 only if there is training state to keep.
    pub version: Option<u32>,
}

impl From<Format> for Target {
    fn from(format: Format) -> Self {
        Self { format, arrangement: Arrangement::default(), shard_bytes: None, version: None }
    }
}

impl Target {
    /// Returns a warning for each kind of thing that is lost or changed.
    pub fn fit(self, model: &mut Stored) -> Result<Vec<String>> {
        if let Some((name, reason)) =
            model.entries.iter().find_map(|(name, it)| Some((name, it.refusal()?)))
        {
            bail!("tensor {name:?} cannot be read: {reason}; leave it out with --only");
        }
        let (format, count) = (self.format.name(), model.entries.len());
        ensure!(
            self.format != Format::Npy || count == 1,
            "an npy file holds one array, not {count}; write npz, or pick one with --only"
        );
        let mut warnings = self.drop_the_rest(model)?;
        let (has_graph, mut changes) = (model.graph.is_some(), BTreeMap::<_, Vec<_>>::new());
        for (name, entry) in &mut model.entries {
            if !has_graph {
                entry.dtype = entry.encoding.dtype();
            }
            if let Some(dtype) = self.substitute(entry, has_graph) {
                let how = match entry.encoding.code {
                    _ if entry.encoding.scaling.is_some() => "dequantized to",
                    Code::C64 | Code::C128 => "given a last axis of two parts, in",
                    Code::F128 => "rounded to",
                    _ => "written as",
                };
                // Every GGUF file widens its vectors, which loses nothing.
                if self.format != Format::Gguf || entry.shape.len() > 1 {
                    changes
                        .entry(format!("{format} cannot hold {}; {how} {dtype}", entry.encoding))
                        .or_default()
                        .push(name);
                }
                *entry = entry.converted(dtype);
                entry.dtype = if has_graph { entry.dtype } else { dtype };
            }
            if let Some((packing, _)) = entry.packed.take_if(|_| self.format != Format::Gguf)
                && entry.encoding.scaling.is_none()
            {
                changes
                    .entry(format!("{format} cannot hold {}; dequantized to f32", packing.name))
                    .or_default()
                    .push(name);
            }
            if !self.arrangement.suits(entry) {
                changes
                    .entry(
                        "that layout does not suit their rank or encoding; left row-major".into(),
                    )
                    .or_default()
                    .push(name);
            }
        }
        warnings
            .extend(changes.iter().map(|(change, names)| format!("{change}: {}", some_of(names))));
        Ok(warnings)
    }

    /// The plain type to write an entry in, if it cannot stay as it is.
    fn substitute(self, entry: &Entry, has_graph: bool) -> Option<DType> {
        let (decoded, is_scaled) = (entry.encoding.dtype(), entry.encoding.scaling.is_some());
        match self.format {
            // These store a tensor in parts if they must, but without a reason to, a wider type
            // serves other tools better.
            Format::Safetensors => {
                (!is_scaled && !has_graph && !safetensors::holds(entry)).then_some(decoded)
            }
            Format::Hurray => {
                (!is_scaled && !has_graph && !hurray::holds(entry)).then_some(decoded)
            }
            Format::Gguf => (!gguf::holds(entry)).then_some(if decoded.is_float() {
                DType::F32
            } else {
                DType::I64
            }),
            Format::HurrayStream => (!hurray::holds(entry)).then_some(decoded),
            Format::Onnx => {
                (!onnx::holds(entry) && !onnx::holds_in_parts(entry)).then_some(entry.dtype)
            }
            Format::Checkpoint => {
                let dtype = match decoded {
                    _ if checkpoint::DTYPES.contains(&decoded) => decoded,
                    DType::Bool => DType::U8,
                    DType::U16 => DType::U32,
                    _ if decoded.is_float() => DType::F32,
                    _ => DType::I64,
                };
                (entry.encoding != dtype.into()).then_some(dtype)
            }
            Format::Npy | Format::Npz => {
                let has_type = npy::type_code(decoded.into()).is_ok();
                (!npy::holds(entry)).then_some(if has_type { decoded } else { DType::F32 })
            }
            Format::PyTorch | Format::Program => None,
        }
    }

    /// Takes from `model` whatever the format has no place for, apart from tensors.
    fn drop_the_rest(self, model: &mut Stored) -> Result<Vec<String>> {
        let (mut lost, mut warnings) = (Vec::new(), Vec::new());
        match (&model.graph_refusal, self.format) {
            (_, Format::Gguf) => warnings.extend(gguf::adapt(model)?),
            (Some(refusal), Format::Onnx) => bail!("its graph cannot be read: {refusal}"),
            (Some(refusal), _) => {
                warnings.push(format!("its graph is left out, since it cannot be read: {refusal}"))
            }
            (None, Format::Onnx) => {
                ensure!(
                    model.graph.is_some(),
                    "it holds weights but no graph, and ONNX needs one; write the network as a .sw program, \
                     and run `shrew convert net.sw OUT.onnx --weights FILE`"
                );
                model.drop_spare_tensors();
                warnings.extend(onnx::make_standard(model)?);
            }
            _ => {}
        }
        if !self.format.holds_whole_models() {
            let Card { image, table, language, labels, training, metadata, .. } =
                std::mem::take(&mut model.card);
            lost.extend(model.graph.take().map(|_| "the graph"));
            lost.extend(image.map(|_| "the preprocessing"));
            lost.extend(table.map(|_| "the columns' scaling"));
            lost.extend(language.and_then(|it| it.tokenizer).map(|_| "the tokenizer"));
            lost.extend(labels.first().map(|_| "the labels"));
            lost.extend(training.map(|_| "the training recipe"));
            lost.extend(metadata.keys().find(|it| *it != "format").map(|_| "the metadata"));
        }
        if self.format == Format::HurrayStream && model.entries.len() > 1 {
            lost.push("the tensors' names");
        }
        if model.graph.is_some() && !model.optional_inputs.is_empty() {
            let names = some_of(&model.optional_inputs);
            warnings
                .push(format!("inputs that have a default value become plain weights: {names}"));
        }
        if self.format != Format::Checkpoint || self.version == Some(1) {
            lost.extend(
                model
                    .progress
                    .take()
                    .map(|_| "the optimizer's state and the counts of epochs and steps"),
            );
        } else if self.version == Some(2) {
            model.progress.get_or_insert_with(Progress::default);
        }
        warnings.extend(model.checkpoint.take().map(|_| {
            "only the model is written, as of its last update: not its average, its best epoch, or the state that `train --resume` needs".into()
        }));
        if let Some(Progress { optimizer, .. }) = &mut model.progress {
            let is_stale = optimizer
                .take_if(|it| !BTreeSet::from_iter(&it.order).into_iter().eq(model.entries.keys()))
                .is_some();
            warnings.extend(is_stale.then(|| {
                "the optimizer's state is left out, since it is for other tensors".into()
            }));
        }
        warnings.extend(
            (!lost.is_empty())
                .then(|| format!("{} has no place for {}", self.format.name(), lost.join(", "))),
        );
        Ok(warnings)
    }

    /// `model` must have been [fitted](Self::fit). Further files are named after `file_name`.
    pub fn outputs<'a>(self, model: &'a Stored, file_name: &str) -> Result<Vec<Output<'a>>> {
        let Self { format, arrangement, shard_bytes, .. } = self;
        let write: fn(&Stored, Arrangement, &mut dyn Write) -> Result<()> = match format {
            Format::Onnx => return onnx::outputs(model, file_name, onnx::MAX_FILE_BYTES),
            Format::Safetensors => match shard_bytes {
                Some(most_bytes) => return shards::outputs(model, file_name, most_bytes),
                None => |model, _, out| safetensors::write(model, out),
            },
            Format::Hurray => hurray::write_file,
            Format::HurrayStream => hurray::write_stream,
            Format::Gguf => |model, _, out| gguf::write(model, out),
            Format::Checkpoint => |model, _, out| checkpoint::write(model, out),
            Format::Npy => {
                |model, _, out| model.entries.values().try_for_each(|it| npy::write(it, out))
            }
            Format::Npz => |model, _, out| npy::write_archive(&model.entries, out),
            Format::PyTorch | Format::Program => {
                bail!("shrew does not write {} files", format.name())
            }
        };
        Ok(vec![Output::new(file_name, move |out| write(model, arrangement, out))])
    }
}
