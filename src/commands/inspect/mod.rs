//! `shrew inspect`. Each view gives text, and fields to add to the summary's JSON.

mod counts;
mod devices;
mod diff;
mod document;
mod facts;
mod graph;
mod groups;
mod kernels;
mod spectrum;
mod values;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::context::Context;
use super::exit::Exit;
use super::flags::{Machine, Reporting, Weights, not_negative};
use super::input::{self, Need};
use super::names;
use crate::formats::destination::Destination;
use crate::runtime::Device;

/// Show what a model file holds.
///
/// With no flag it reads only headers, so the size of the file does not matter. Tensors that differ
/// only in a layer's number share a line.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file, a folder, hf:OWNER/NAME, a built-in network, or -
    #[arg(required_unless_present = "devices")]
    model: Option<PathBuf>,

    /// List the nodes, with their shapes
    #[arg(long)]
    graph: bool,

    /// Give each tensor's range, moments and histogram.
    ///
    /// Zeros, NaNs and infinities are counted too.
    #[arg(long)]
    stats: bool,

    /// Show one tensor, with its values
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,

    /// Show a weight's singular values and its rank
    #[arg(long, value_name = "NAME")]
    spectrum: Option<String>,

    /// Save the spectrum as the tensors u, s and vt.
    ///
    /// The file is safetensors or npz.
    #[arg(short, long, value_name = "FILE", requires = "spectrum")]
    output: Option<PathBuf>,

    /// Compare with another model.
    ///
    /// The status is 3 if they differ.
    #[arg(long, value_name = "OTHER")]
    diff: Option<PathBuf>,

    /// How far an element may differ
    #[arg(long, value_name = "X", value_parser = not_negative, default_value_t = 0.0, requires = "diff")]
    tolerance: f64,

    /// List and compare only the tensors that match.
    ///
    /// Each gets a line of its own.
    #[arg(long, value_name = "GLOB", conflicts_with = "graph")]
    only: Vec<String>,

    /// Print the CUDA source that runs the model
    #[arg(long, conflicts_with_all = ["devices", "graph", "stats", "tensor", "spectrum", "diff", "only"])]
    kernels: bool,

    /// With --kernels: those of a step of training
    #[arg(long, requires = "kernels")]
    train: bool,

    /// List the devices that shrew can run on
    #[arg(long, conflicts_with_all = ["model", "graph", "stats", "tensor", "spectrum", "diff", "only", "weights"])]
    devices: bool,

    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    reporting: Reporting,
}

const EXAMPLES: &str = "\
Examples:
  shrew inspect model.safetensors
  shrew inspect model.onnx --graph
  shrew inspect model.pt --stats --only '*.weight'
  shrew inspect model.pt --diff model.safetensors --tolerance 1e-3";

pub fn run(args: &Args) -> Result<()> {
    let Some(path) = &args.model else { return devices::run(args) };
    if args.kernels {
        return kernels::run(path, args);
    }
    let needs_values =
        args.stats || args.tensor.is_some() || args.spectrum.is_some() || args.diff.is_some();
    let (name, need) =
        (input::name_of(path), if needs_values { Need::Weights } else { Need::Graph });
    input::check_stdin([path].into_iter().chain(&args.diff).chain(&args.weights.path))?;
    let mut file = input::open_file(path, &args.weights, need, &args.reporting)?;
    let mut other = args
        .diff
        .as_ref()
        .map(|it| input::open_file(it, &Weights::default(), need, &args.reporting))
        .transpose()?;
    let further = [&file].into_iter().chain(&other).flat_map(|it| &it.model.further_files);
    let inputs: Vec<&Path> =
        further.chain([path]).chain(&args.diff).map(PathBuf::as_path).collect();
    let output = args
        .output
        .as_ref()
        .map(|it| Destination::named(it, args.reporting.overwrite(), &inputs))
        .transpose()?;
    // Only a spectrum takes enough arithmetic to be worth starting a GPU for.
    let device = if args.spectrum.is_some() { Device::Auto } else { Device::Cpu };
    let mut context =
        Context::open(&args.machine, device, &args.reporting, &inputs, output.as_slice())?;
    let width = context.results.width();

    let chosen = names::matching(&file.model, "--only", &args.only).context(name.clone())?;
    let (mut document, facts) = (document::of(&file, &chosen), facts::text(&name, &file, width));
    facts::warn(&file.model, &mut context.console);
    file.model.entries.retain(|name, _| chosen.contains(name));
    let (model, mut texts, mut holds) = (&file.model, Vec::new(), true);
    if args.graph {
        texts.push(graph::view(model, &mut document, &mut context).context(name.clone())?);
    }
    if args.stats {
        texts.push(values::statistics(model, &mut document, &context).context(name.clone())?);
    }
    if let Some(tensor) = &args.tensor {
        texts.push(values::tensor(model, tensor, &mut document, width).context(name.clone())?);
    }
    if let Some(tensor) = &args.spectrum {
        texts.push(
            spectrum::view(model, tensor, output.as_ref(), &mut document, &mut context)
                .context(name.clone())?,
        );
    }
    if let Some(input::File { model: other, .. }) = &mut other {
        // A glob that matches nothing there leaves nothing to compare.
        let chosen = names::matching(other, "--only", &args.only).unwrap_or(chosen);
        other.entries.retain(|name, _| chosen.contains(name));
        let text;
        (text, holds) = diff::view([model, other], args.tolerance, &mut document, &context)?;
        texts.push(text);
    }
    if texts.is_empty() {
        texts = vec![facts, groups::table(model, args.only.is_empty(), width)];
    }
    texts.retain(|it| !it.is_empty());

    let printed = context.conclude(document, &texts.join("\n\n"));
    match &args.diff {
        Some(other) if !holds => {
            Err(Exit::Check(format!("{name} and {} differ", input::name_of(other))).into())
        }
        _ => printed,
    }
}
