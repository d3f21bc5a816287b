//! `shrew convert`.

mod files;
mod instructions;

use std::path::{self, Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum;
use files::Files;
use serde_json::json;

use super::context::Context;
use super::exit::usage;
use super::flags::{self, Machine, Reporting, Weights};
use super::input::{self, Need};
use super::names::{self, Renaming};
use super::output::{self, FormatName};
use super::preprocessing::Preprocessing;
use crate::formats::Format;
use crate::formats::export::Target;
use crate::formats::hurray::Arrangement;
use crate::formats::wording::some_of;
use crate::infer::vision::{Vision, default_preprocessing};
use crate::model::{Entry, Model, Stored};
use crate::report::Console;
use crate::report::text::{counted, printable, wrapped};
use crate::report::units::bytes;
use crate::runtime::Device;
use crate::runtime::tensor::DType;
use crate::runtime::tensor::convert::Losses;

/// Write a model or its weights in another format.
///
/// Tensors pass through one at a time, so a model may be larger than memory. Whatever the new
/// format cannot hold gets a warning. The same input gives the same bytes.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file, a folder, hf:OWNER/NAME, or - for standard input
    model: PathBuf,

    /// The file to write, a folder for safetensors, or - for standard output
    #[arg(required_unless_present = "output")]
    out: Option<PathBuf>,

    /// The same as OUT
    #[arg(short, long, value_name = "FILE", conflicts_with = "out")]
    output: Option<PathBuf>,

    /// The format to write [default: the extension's]
    ///
    /// Failing that, it is the input's if shrew writes that, and else safetensors.
    #[arg(long, value_name = "FORMAT")]
    to: Option<FormatName>,

    /// Store the floats as f32, f16 or bf16.
    ///
    /// Quantized tensors are dequantized.
    #[arg(long, value_name = "TYPE", hide_possible_values = true)]
    dtype: Option<FloatName>,

    /// Keep only the tensors that match.
    ///
    /// A glob that starts with ! drops those that match. It may be repeated.
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,

    /// Replace OLD in the names of tensors.
    ///
    /// A * in it stands for the rest of a name. It may be repeated.
    #[arg(long, value_name = "OLD=NEW", value_parser = Renaming::parse)]
    rename: Vec<Renaming>,

    /// Split safetensors into shards, such as of 2GB.
    ///
    /// They get an index.
    #[arg(long, value_name = "SIZE", value_parser = flags::size_bytes)]
    shard_size: Option<usize>,

    /// The layout of Hurray's tensors [default: row-major]
    #[arg(long)]
    layout: Option<LayoutName>,

    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    preprocessing: Preprocessing,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    reporting: Reporting,
}

const EXAMPLES: &str = "\
Examples:
  shrew convert model.pt model.safetensors --dtype bf16
  shrew convert model.pt plain.safetensors --rename 'model.*=*'
  shrew convert mnist.safetensors mnist.onnx
  shrew convert net.sw net.onnx --weights net.shrew
  shrew convert model.onnx - --to hurray | shrew inspect -";

#[derive(Clone, Copy, ValueEnum)]
enum FloatName {
    #[value(aliases = ["fp32", "float32"])]
    F32,
    #[value(aliases = ["fp16", "float16"])]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
enum LayoutName {
    RowMajor,
    #[value(alias = "col-major")]
    ColumnMajor,
    Tiled,
    #[value(alias = "sparse")]
    Coo,
    Csr,
    Csc,
    Csf,
}

pub fn run(args: &Args) -> Result<()> {
    let name = input::name_of(&args.model);
    let input::File { format, mut model, .. } =
        input::open_file(&args.model, &args.weights, Need::Weights, &args.reporting)?;
    let (target, path) = args.target(format)?;
    let mut warnings = std::mem::take(&mut model.warnings);
    if format == Format::PyTorch && model.entries.is_empty() {
        bail!(
            "{name}: no tensor was found in it{}",
            warnings.iter().map(|it| format!("; {it}")).collect::<String>()
        );
    }
    if args.to.is_none()
        && path
            .extension()
            .is_some_and(|it| FormatName::from_str(&it.to_string_lossy(), true).is_err())
    {
        warnings.push(format!(
            "the extension of {} names no format, so it is {}; --to names another",
            path.display(),
            target.format.name()
        ));
    }
    output::check_suits(target.format, &model).context(name.clone())?;
    let kept = args.edit(&mut model, format, target, &mut warnings).context(name.clone())?;
    warnings.extend(target.fit(&mut model).context(name.clone())?);

    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let outputs = target.outputs(&model, &file_name).context(name)?;
    let named =
        [&args.model].into_iter().chain(&model.further_files).chain(&args.preprocessing.labels);
    let inputs = Vec::from_iter(named.map(PathBuf::as_path));
    let place = Files::open(
        (args.out(), &path),
        (target.format, &outputs),
        args.reporting.overwrite(),
        &inputs,
    )?;
    let destinations = &place.destinations;
    let mut context =
        Context::open(&args.machine, Device::Cpu, &args.reporting, &inputs, destinations)?;
    warnings.into_iter().for_each(|warning| context.console.warn(warning));

    let expected_bytes = model.entries.values().map(Entry::codes_bytes).sum();
    let size_bytes = context
        .saver()
        .save_all(destinations.iter().zip(outputs.into_iter().map(|it| it.fill)), expected_bytes)?;
    if let count @ 1.. = place.remove_superseded()? {
        context.console.note(&format!(
            "Removed {} of the model that had this name",
            counted(count, "file", "files")
        ));
    }
    warn_of_losses(&model, &mut context.console);
    if !kept.is_empty() {
        context.console.note(&format!(
            "The graph needs these at their full range and precision, so they keep their type: {}",
            some_of(&kept)
        ));
    }

    let files = Vec::from_iter(destinations.iter().map(|it| it.path().to_string_lossy()));
    let (output, format) = (&files[files.len() - 1], target.format.name());
    let instructions = instructions::of(&model).filter(|_| target.format == Format::Onnx);
    let document = json!({
        "output": output, "files": files, "format": format, "bytes": size_bytes,
        "tensors": model.entries.len(), "kept": kept, "preprocessing": model.card.image,
    });
    let place =
        if destinations[0].is_stdout() { "standard output".into() } else { printable(output) };
    let (tensors, more) = (
        counted(model.entries.len(), "tensor", "tensors"),
        if files.len() > 1 { format!(" in {} files", files.len()) } else { String::new() },
    );
    context.conclude(
        document,
        &format!(
            "Wrote {place}: {format}, {tensors}, {}{more}{}",
            bytes(size_bytes),
            wrapped(&instructions.unwrap_or_default(), context.results.width())
        ),
    )
}

fn warn_of_losses(model: &Stored, console: &mut Console) {
    for (name, entry) in model.in_order() {
        let (Losses { clamped, vanished }, dtype) = (entry.losses(), entry.encoding.dtype());
        let [beyond, tiny] = [clamped, vanished].map(|it| counted(it, "value", "values"));
        if clamped > 0 {
            let limit = dtype.limits()[1].to_f64() as f32;
            console
                .warn(format!("{name:?} has {beyond} beyond the range of {dtype}, now ±{limit:e}"));
        }
        // Any large weight has a few values next to zero.
        if vanished * 100 > entry.count() {
            console
                .warn(format!("{name:?} has {tiny} too small for {dtype}, now 0; bf16 keeps them"));
        }
    }
}

impl Args {
    fn out(&self) -> &Path {
        self.out.as_ref().or(self.output.as_ref()).expect("one is required")
    }

    /// With the file to write.
    fn target(&self, own: Format) -> Result<(Target, PathBuf)> {
        let given = self.out();
        let is_folder = given.is_dir() || given.to_string_lossy().ends_with(path::is_separator);
        let path = if is_folder { given.join("model.safetensors") } else { given.into() };
        let is_written = !matches!(own, Format::PyTorch | Format::Program);
        let usual = if is_written && self.shard_size.is_none() { own } else { Format::Safetensors };
        let target = FormatName::asked(self.to, &path)?.map_or(usual.into(), FormatName::target);
        let format = target.format;
        if format != Format::Safetensors && (is_folder || self.shard_size.is_some()) {
            return Err(usage(format!(
                "folders and --shard-size are for safetensors, not {}; name one file",
                format.name()
            )));
        }
        if self.layout.is_some() && !matches!(format, Format::Hurray | Format::HurrayStream) {
            return Err(usage(format!("--layout is for hurray, not {}", format.name())));
        }
        let arrangement = match self.layout {
            None | Some(LayoutName::RowMajor) => Arrangement::RowMajor,
            Some(LayoutName::ColumnMajor) => Arrangement::ColumnMajor,
            Some(LayoutName::Tiled) => Arrangement::Tiled,
            Some(LayoutName::Coo) => Arrangement::Coo,
            Some(LayoutName::Csr) => Arrangement::Csr,
            Some(LayoutName::Csc) => Arrangement::Csc,
            Some(LayoutName::Csf) => Arrangement::Csf,
        };
        Ok((Target { arrangement, shard_bytes: self.shard_size, ..target }, path))
    }

    /// Does what the flags ask. Returns the floats that keep their type in spite of `--dtype`.
    fn edit(
        &self,
        model: &mut Stored,
        own: Format,
        target: Target,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<String>> {
        let chosen = names::matching(model, "--only", &self.only)?;
        if chosen.len() < model.entries.len() {
            model.entries.retain(|name, _| chosen.contains(name));
            if model.graph.take().is_some() {
                ensure!(
                    target.format != Format::Onnx,
                    "its graph needs the tensors that --only leaves out; write safetensors"
                );
                warnings.push("the graph is left out, since it needs the other tensors".into());
            }
        }
        self.rename.iter().try_for_each(|it| it.apply(model))?;
        if model.card.image.is_none() && self.preprocessing.is_of_images() {
            let image = model.graph.as_ref().and_then(default_preprocessing);
            model.card.image = Some(
                image.context("it has no graph that takes an image, so it has no preprocessing")?,
            );
        }
        self.preprocessing.apply(&mut model.card)?;
        if self.preprocessing.is_of_images() && model.graph.is_some() {
            Vision::new(&Model {
                graph: model.graph.clone(),
                card: model.card.clone(),
                ..Model::default()
            })?;
        }
        self.preprocessing.check_labels_of(model)?;
        // Readers of safetensors look here to tell whose weights they are.
        if let (Format::Safetensors, Format::PyTorch | Format::Checkpoint) = (target.format, own) {
            model
                .card
                .metadata
                .entry("format".into())
                .or_insert(if own == Format::PyTorch { "pt" } else { "shrew" }.into());
        }
        Ok(match self.dtype {
            Some(FloatName::F32) => model.store_as(DType::F32),
            Some(FloatName::F16) => model.store_as(DType::F16),
            Some(FloatName::Bf16) => model.store_as(DType::BF16),
            None => Vec::new(),
        })
    }
}
