//! `shrew quantize`.

mod data;
mod places;
mod report;
mod settings;
mod stages;

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use clap::{ArgGroup, ValueEnum};
use data::DataFlags;
use stages::Stages;

use super::context::Context;
use super::exit::{self, Exit};
use super::flags::{self, Machine, Reporting, Weights};
use super::input::{self, Need};
use super::output::{self, FormatName};
use super::preprocessing::Preprocessing;
use crate::formats::export::Target;
use crate::formats::output::Fill;
use crate::formats::spool;
use crate::model::{Stored, write_bytes};
use crate::quantize::{self, Family, Rejected};
use crate::runtime::Device;

/// Make a model smaller and faster, and measure what that costs.
///
/// It writes the small model, loads it back, runs it beside the original, and shows what was gained
/// and lost. With no MODEL it filters standard input to standard output, as gzip does; if nothing
/// is piped in, it takes the only model in this folder.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group(ArgGroup::new("family").args(["int8", "int4", "scheme"])))]
#[command(group(ArgGroup::new("granularity").args(["block_size", "per_channel", "per_tensor"])))]
pub struct Args {
    /// A file, a folder, hf:OWNER/NAME, or - [default: the only one here]
    model: Option<PathBuf>,

    /// The file to write [default: named after MODEL]
    ///
    /// - stands for standard output.
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// safetensors, onnx, hurray or gguf.
    ///
    /// The default is the extension's format, else the input's, else safetensors.
    #[arg(long, value_name = "FORMAT", value_parser = FormatName::of_whole_models())]
    #[arg(hide_possible_values = true)]
    to: Option<FormatName>,

    #[command(flatten)]
    weights: Weights,

    /// Bytes, with a scale for each channel [default]
    #[arg(long, help_heading = SCHEME)]
    int8: bool,

    /// Four bits, with a scale for each block of 32
    #[arg(long, help_heading = SCHEME)]
    int4: bool,

    /// int8, int4, nf4, mxfp4, mxfp6 or mxfp8
    #[arg(long, value_name = "NAME", help_heading = SCHEME, hide_possible_values = true)]
    #[arg(value_parser = flags::one_of(Family::ALL.map(Family::name), Family::ALL), ignore_case = true)]
    scheme: Option<Family>,

    /// Give a scale to each block of this many weights.
    ///
    /// It is a power of two from 16 to 2048.
    #[arg(long, value_name = "N", value_parser = block_size, help_heading = SCHEME)]
    block_size: Option<usize>,

    /// Give a scale to each channel
    #[arg(long, help_heading = SCHEME)]
    per_channel: bool,

    /// Give a scale to each tensor
    #[arg(long, help_heading = SCHEME)]
    per_tensor: bool,

    /// Give each scale a zero point
    #[arg(long, help_heading = SCHEME)]
    asymmetric: bool,

    /// auto, static or dynamic scales.
    ///
    /// It says which layers' inputs get static scales, for int8 with calibration. auto gives them
    /// to convolutions, static to matrix products too, and dynamic to none.
    #[arg(long, value_enum, default_value_t, help_heading = SCHEME)]
    #[arg(value_name = "KIND", hide_possible_values = true)]
    activations: ActivationsName,

    /// Leave the tensors that match as they are.
    ///
    /// So are those that a matching node reads. It may be repeated.
    #[arg(long, value_name = "GLOB", help_heading = SCHEME)]
    keep: Vec<String>,

    /// The share of growth allowed for 8-bit layers.
    ///
    /// Calibration spends it on the layers that matter most. The default is 0.08, or 0.05 for a
    /// language model.
    #[arg(long, value_name = "X", value_parser = flags::fraction, help_heading = SCHEME)]
    budget: Option<f64>,

    /// Add bits until the answers agree this much.
    ///
    /// It bounds top-1 agreement, or else the cosine, and needs real data. If it cannot be reached,
    /// nothing is written and the status is 3.
    #[arg(long, value_name = "X", value_parser = flags::share, help_heading = SCHEME)]
    min_agreement: Option<f64>,

    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    preprocessing: Preprocessing,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    reporting: Reporting,
}

const SCHEME: &str = "Scheme";

const EXAMPLES: &str = "\
Examples:
  shrew quantize --int4 mnist.safetensors
  shrew quantize --int8 resnet18.onnx --calibrate photos/ -o small.onnx
  shrew quantize --int4 hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf
  shrew train --dataset mnist -o - | shrew quantize --int4 > small.safetensors";

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum ActivationsName {
    /// Those of convolutions
    #[default]
    Auto,
    /// Those of matrix products too
    Static,
    /// None: each row or image finds its own as it runs
    Dynamic,
}

fn block_size(text: &str) -> Result<usize, String> {
    let size = text
        .parse()
        .ok()
        .filter(|it: &usize| it.is_power_of_two() && (quantize::MIN_BLOCK..=2048).contains(it));
    size.ok_or_else(|| "it must be a power of two from 16 to 2048".into())
}

pub fn run(args: &Args) -> Result<()> {
    let request = args.request()?;
    let (source, found) = places::source(args.model.as_deref())?;
    input::check_stdin([&source].into_iter().chain(args.data.paths()))?;
    let name = input::name_of(&source);
    let input::File { format, size_bytes, mut model } =
        input::open_file(&source, &args.weights, Need::Weights, &args.reporting)?;
    model.drop_spare_tensors();
    if let Some(sign) = quantize::sign_of_quantizing(&model) {
        bail!(
            "{name}: it is quantized already ({sign}), and rounding twice loses more; quantize the original"
        );
    }
    let target = Target::from(output::format(args.to, args.output.as_deref(), format)?);
    output::check_suits(target.format, &model).context(name.clone())?;
    let request = args.fit_to(target.format, request)?;
    let mut warnings = std::mem::take(&mut model.warnings);
    warnings.extend(target.fit(&mut model.clone()).context(name.clone())?);
    let defaults = args.data.settle_card(&mut model, &args.preprocessing).context(name.clone())?;

    let files = [&source]
        .into_iter()
        .chain(&model.further_files)
        .chain(args.data.paths())
        .chain(&args.preprocessing.labels);
    let files = Vec::from_iter(files.cloned());
    let inputs = Vec::from_iter(files.iter().map(PathBuf::as_path));
    let place = places::place(args, &source, (request.family, target.format), &inputs)?;
    let mut context = Context::open(
        &args.machine,
        if model.graph.is_some() { Device::Auto } else { Device::Cpu },
        &args.reporting,
        &inputs,
        std::slice::from_ref(&place.main),
    )?;
    context.note_gpu();
    warnings.into_iter().for_each(|warning| context.console.warn(warning));
    if found {
        context
            .console
            .note(&format!("Quantizing {name}, the only model here that is not quantized"));
    }
    if let Some(flags) = defaults {
        context.console.note(&format!("{name} does not say how to read an image; using {flags}"));
    }

    let (ties, kept) = args.gather(&mut model, &mut context).context(name.clone())?;
    let original = model.graph.as_ref().map(|_| model.load()).transpose().context(name.clone())?;
    let settings = args.settings(&model, request, kept, context.results.threads);
    let data = args
        .data
        .open(args, (&model, &settings), original.as_ref(), &mut context)
        .context(name.clone())?;
    let save = |mut model: Stored| {
        target.fit(&mut model)?;
        exit::uninterrupted(|| spool::rehearse(target.outputs(&model, &place.file_name())?))
    };
    let stages = Stages::new(&context.console);
    let outcome = quantize::quantize(
        &model,
        original.as_ref().zip(data.as_ref()),
        &settings,
        (&mut context.session, &stages),
        save,
    );
    drop(stages);
    let outcome = outcome.map_err(|error| match error.downcast_ref() {
        Some(Rejected(cause)) if args.min_agreement.is_some() => {
            Exit::Check(format!("{name}: {cause}")).into()
        }
        _ => error.context(name.clone()),
    })?;

    let destinations = place.all(outcome.saved.iter().map(|it| &*it.0), &inputs)?;
    let fills = outcome
        .saved
        .iter()
        .map(|(_, bytes)| Box::new(|out: &mut dyn std::io::Write| write_bytes(bytes, out)) as Fill);
    let bytes_after = context.saver().save_all(
        destinations.iter().zip(fills),
        outcome.saved.iter().map(|it| it.1.len()).sum(),
    )?;
    let report = report::Report {
        output: &place.main,
        request,
        bytes: [size_bytes, bytes_after],
        data: data.as_ref(),
        ties: &ties,
        outcome: &outcome,
    };
    if let Some(graph) =
        model.graph.as_ref().filter(|_| outcome.tensors.iter().all(|it| !it.static_inputs))
    {
        let is_calibrated = data.as_ref().is_some_and(|it| it.calibration.is_some());
        args.explain_dynamic(graph, target.format, is_calibrated, &mut context.console);
    }
    report.give(&mut context)
}
