//! `shrew profile`: where a model's time and memory go.

mod runs;
mod tables;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use runs::{Measured, Phase, inference, training, writing};
use serde::Serialize;
use serde_json::json;

use super::context::Context;
use super::exit::usage;
use super::flags::{self, Machine, Reporting, Weights};
use super::sizing::Sizing;
use super::workload::{InputSummary, Purpose, Subject};
use crate::formats::destination::Destination;
use crate::measure::memory;
use crate::measure::profile::Step;
use crate::measure::roofline::{Bound, Roofline};
use crate::measure::timing::Budget;
use crate::report::{Spinner, Stream, page, trace};

const TIME: Duration = Duration::from_secs(1);
const MIN_RUNS: usize = 5;
const MAX_RUNS: usize = 1000;

/// Show where a model's time and memory go.
///
/// Runs the model for about a second, on made-up inputs unless --input gives them. The tables give
/// each operator's and each slow node's time, arithmetic and bytes, and say whether this machine's
/// arithmetic or its memory bounds it. A .sw program or a built-in network gets fresh weights.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file, a folder, hf:OWNER/NAME, a built-in network, or -
    model: PathBuf,

    /// Profile a step of training.
    ///
    /// That is the forward pass, the gradients and the optimizer.
    #[arg(long)]
    train: bool,

    /// Show one phase of a language model.
    ///
    /// One is the reading of a prompt, and the other the writing of one token after it.
    #[arg(long, value_enum, conflicts_with_all = ["train", "shapes", "dims", "tensors"])]
    phase: Option<Phase>,

    /// How many of the slowest nodes to list
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = flags::count)]
    top: usize,

    /// How many runs to time [default: a second's worth]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    runs: Option<usize>,

    /// Write a Chrome trace, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Write a page with a timeline and a roofline plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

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
  shrew profile model.onnx
  shrew profile model.onnx --dim batch=8 --html profile.html
  shrew profile cnn --train";

/// With both phases, the prompt's is the main summary.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    main: &'a Summary<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    decoding: Option<&'a Summary<'a>>,
}

#[derive(Serialize)]
struct Summary<'a> {
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<Phase>,
    /// Those of the prompt, in either phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens_per_second: Option<f64>,
    machine: String,
    /// The loss and the optimizer of a training step.
    training: Option<String>,
    inputs: Vec<InputSummary>,
    total_ms: f64,
    spread_ms: f64,
    runs: usize,
    flops: u64,
    peak_bytes: Option<u64>,
    parameters: usize,
    weight_bytes: u64,
    load_ms: f64,
    plan_ms: f64,
    peaks: Roofline,
    ops: Vec<Operation<'a>>,
}

#[derive(Serialize)]
struct Operation<'a> {
    #[serde(flatten)]
    step: &'a Step,
    bound: Bound,
}

pub fn run(args: &Args) -> Result<()> {
    let subject = Subject::open(&args.model, &args.weights, &args.reporting)?;
    let files = [args.sizing.feed.files(), subject.files.clone()].concat();
    let inputs: Vec<&Path> = files.iter().map(PathBuf::as_path).collect();
    let [trace_file, html_file] = args.destinations(&inputs)?;
    args.sizing.check(&[subject.outline()])?;
    let mut context =
        Context::open(&args.machine, subject.device(), &args.reporting, &inputs, &[])?;
    if trace_file.iter().chain(&html_file).any(Destination::is_stdout) {
        context.results.stream = Stream::Stderr;
    }

    let name = subject.name.clone();
    let purpose = if args.train { Purpose::Training } else { Purpose::Writing };
    let workload =
        subject.prepare(&args.sizing, purpose, args.machine.seed, &mut context.console)?;
    let spinner = Spinner::new(&context.console, &format!("Profiling {name}"));
    let budget = Budget::new(TIME, MIN_RUNS, MAX_RUNS).or_exactly(args.runs);
    let measured = match &workload.phases {
        Some(phases) => {
            writing((&workload.model, phases), args.phase, &mut context.session, budget)
        }
        None if args.phase.is_some() => {
            return Err(usage(format!("--phase is for a language model, and {name} is none")));
        }
        None if args.train => training(&workload, &mut context.session, budget).map(|it| vec![it]),
        None => inference(&workload, &mut context.session, budget).map(|it| vec![it]),
    };
    let measured = measured.context(name.clone())?;
    // Read before the peaks are measured, which takes memory too.
    let peak_bytes = memory::peak_bytes();
    context.renew_session()?;
    let peaks = Roofline::from(context.session.measure_peaks()?);
    drop(spinner);
    if let Some(doubt) = measured.iter().find_map(|it| it.profile.timing.doubt.as_ref()) {
        context.console.warn(format!("{doubt}; the machine may be busy"));
    }

    let prompt_tokens = workload.phases.as_ref().map(|it| it.prompt.len());
    let weights = workload.model.tensors.values().map(|it| &it.tensor);
    let summaries = Vec::from_iter(measured.iter().map(|Measured { profile, plan_ms, training, phase }| Summary {
        model: &name,
        phase: *phase,
        prompt_tokens,
        tokens_per_second: prompt_tokens.map(|it| if *phase == Some(Phase::Prompt) { it as f64 } else { 1.0 } * 1e3 / profile.timing.median_ms),
        machine: context.machine(),
        training: training.clone(),
        inputs: workload.summaries(),
        total_ms: profile.timing.median_ms,
        spread_ms: profile.timing.spread_ms,
        runs: profile.timing.runs,
        flops: profile.flops(),
        peak_bytes,
        parameters: workload.model.parameter_count(),
        weight_bytes: weights.clone()
            .map(|it| it.coded().map_or(it.size_bytes(), |it| it.size_bytes()) as u64)
            .sum(),
        load_ms: workload.load_ms,
        plan_ms: *plan_ms,
        peaks,
        ops: profile.steps.iter().map(|step| Operation { step, bound: peaks.bound(step.work, step.ms).0 }).collect(),
    }));
    let (summary, profile) = (&summaries[0], &measured[0].profile);
    // Files come first, so that a reader who leaves early does not cost them.
    if let Some(file) = &trace_file {
        context.saver().save(file, |out| trace::write(&name, profile, out))?;
    }
    if let Some(file) = &html_file {
        let facts = tables::facts(summary, profile);
        let data = json!({"summary": summary, "facts": facts, "events": profile.events});
        context.saver().save(file, |out| page::write(data, out))?;
    }
    let texts = summaries.iter().zip(&measured).map(|(summary, it)| {
        tables::render(summary, &it.profile, args.top, context.results.width())
    });
    let text = Vec::from_iter(texts).join("\n\n");
    context.conclude(Document { main: summary, decoding: summaries.get(1) }, &text)?;
    for file in trace_file.iter().chain(&html_file).filter(|it| !it.is_stdout()) {
        context.console.note(&format!("Wrote {}", file.path().display()));
    }
    Ok(())
}

impl Args {
    /// Of the trace and the page.
    fn destinations(&self, inputs: &[&Path]) -> Result<[Option<Destination>; 2]> {
        let [trace, html, report] = [&self.trace, &self.html, &self.reporting.report].map(|path| {
            let named = |path| Destination::named(path, self.reporting.overwrite(), inputs);
            path.as_deref().map(named).transpose()
        });
        let (trace, html, report) = (trace?, html?, report?);
        let all: Vec<&Destination> = [&trace, &html, &report].into_iter().flatten().collect();
        for (index, file) in all.iter().enumerate() {
            if all[..index].iter().any(|it| it.is_same_as(file) || it.path() == file.path()) {
                let path = file.path().display();
                return Err(usage(format!(
                    "{path}: --trace, --html and --report need a name each"
                )));
            }
        }
        Ok([trace, html])
    }
}
