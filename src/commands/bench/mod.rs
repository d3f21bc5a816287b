//! `shrew bench`: how long models or single kernels take, and what the machine can do.

mod check;
mod kernels;
mod models;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::context::Context;
use super::feed::EngineName;
use super::flags::{self, Machine, Reporting, Weights};
use super::sizing::{self, Sizing};
use super::workload::Subject;
use crate::measure::kernels::{KERNELS, Kernel};
use crate::measure::timing::{Budget, Timing};
use crate::report::Console;
use crate::runtime::Device;

const TIME: Duration = Duration::from_secs(3);
/// For each kernel, when all of them are timed.
const SURVEY_TIME: Duration = Duration::from_millis(250);
const MIN_RUNS: usize = 10;
/// Bounds the memory that the times take, which counts towards the peak.
const MAX_RUNS: usize = 200_000;

/// Time models side by side, single kernels, or this machine.
///
/// After a warm-up, each model or kernel runs for about 3 seconds. The table gives the median and
/// its spread, and a warning says when noise makes them doubtful. With neither a model nor --op, it
/// measures the machine's peaks and every kernel.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group(clap::ArgGroup::new("of_models").multiple(true).requires("models")
    .conflicts_with("ops").args(["shapes", "dims", "tensors", "prompt_tokens", "new_tokens", "engine", "weights"])))]
pub struct Args {
    /// Files, folders, hf:OWNER/NAME or built-in networks
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,

    /// Time these kernels, and no model
    #[arg(long = "op", value_name = "NAME", value_delimiter = ',', conflicts_with = "models")]
    #[arg(value_parser = flags::one_of(KERNELS.map(|it| it.name), KERNELS))]
    ops: Vec<Kernel>,

    /// Sizes for --op: a length or a shape.
    ///
    /// matmul takes MxKxN, and conv2d NxCxHxW.
    #[arg(long = "size", value_name = "SIZE", value_delimiter = ',', value_parser = size)]
    #[arg(requires = "ops", conflicts_with = "models")]
    sizes: Vec<Vec<usize>>,

    /// Time nothing, but check every kernel's results.
    ///
    /// They are held against plain loops, and the status is 3 if any differs.
    #[arg(long, conflicts_with_all = ["models", "ops", "runs"])]
    check: bool,

    /// How many runs to time [default: 3 seconds' worth]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    runs: Option<usize>,

    /// native, tract or auto.
    ///
    /// auto uses tract only for a model that shrew's own runtime cannot run.
    #[arg(long, value_enum, default_value_t, hide_possible_values = true)]
    engine: EngineName,

    #[command(flatten)]
    weights: Weights,

    #[command(flatten)]
    sizing: Sizing,

    #[command(flatten)]
    machine: Machine,

    #[command(flatten)]
    reporting: Reporting,
}

const EXAMPLES: &str = "\
Examples:
  shrew bench model.onnx other.onnx --dim batch=8
  shrew bench --op matmul,softmax --size 256,1024
  shrew bench --check --device cuda
  shrew bench";

fn size(text: &str) -> Result<Vec<usize>, String> {
    let size = sizing::shape(text).ok().filter(|size| !size.contains(&0));
    size.ok_or_else(|| "a size is written as 1024 or 64x1024, with no zero".into())
}

pub fn run(args: &Args) -> Result<()> {
    let subjects =
        args.models.iter().map(|path| Subject::open(path, &args.weights, &args.reporting));
    let subjects = subjects.collect::<Result<Vec<_>>>()?;
    let mut files = args.sizing.feed.files();
    files.extend(subjects.iter().flat_map(|it| it.files.clone()));
    let inputs: Vec<&Path> = files.iter().map(PathBuf::as_path).collect();
    args.sizing.check(&Vec::from_iter(subjects.iter().map(Subject::outline)))?;
    let device = subjects.first().map_or(Device::Auto, Subject::device);
    let mut context = Context::open(&args.machine, device, &args.reporting, &inputs, &[])?;
    if args.check {
        return check::run(&mut context);
    }

    let time = if subjects.is_empty() && args.ops.is_empty() { SURVEY_TIME } else { TIME };
    let budget = Budget::new(time, MIN_RUNS, MAX_RUNS).or_exactly(args.runs);
    let (document, text) = match subjects.is_empty() {
        true => kernels::measure(args, budget, &mut context)?,
        false => models::measure(subjects, args, budget, &mut context)?,
    };
    context.conclude(document, &text)
}

/// One warning for all, since they have one cause.
fn warn_of_noise<'a>(timings: impl Iterator<Item = (&'a str, &'a Timing)>, console: &mut Console) {
    let doubts = timings.filter_map(|(name, it)| Some(format!("\n{name}: {}", it.doubt.as_ref()?)));
    let doubts: String = doubts.collect();
    if !doubts.is_empty() {
        console.warn(format!(
            "noise makes these doubtful; stop other work, or try fewer --threads{doubts}"
        ));
    }
}

fn spread(timing: &Timing) -> String {
    format!("±{:.1}%", 100.0 * timing.spread_ms / timing.median_ms.max(f64::MIN_POSITIVE))
}
