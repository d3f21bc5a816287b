//! Times whole models, one after another, each in a session of its own.

use std::time::Instant;

use anyhow::{Context as _, Result};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Args, spread, warn_of_noise};
use crate::commands::context::Context;
use crate::commands::feed::EngineName;
use crate::commands::workload::{InputSummary, Purpose, Subject};
use crate::infer::{Decoder, Engine};
use crate::measure::memory;
use crate::measure::timing::{Budget, Timing, median, ms, timed};
use crate::report::Spinner;
use crate::report::table::Table;
use crate::report::text::grouped;
use crate::report::units::{amount, bytes, time};

#[derive(Serialize)]
struct Entry {
    name: String,
    engine: &'static str,
    inputs: Vec<InputSummary>,
    #[serde(flatten)]
    timing: Timing,
    /// The first size of the first input.
    batch: usize,
    samples_per_second: f64,
    peak_bytes: Option<u64>,
    /// Loading, planning and the first run.
    first_answer_ms: f64,
    #[serde(flatten)]
    rates: Option<Rates>,
    /// Its median over the first model's.
    ratio: f64,
}

/// Those of a language model. Each is from the median of its phase.
#[derive(Serialize)]
struct Rates {
    prompt_tokens: usize,
    prompt_tokens_per_second: f64,
    new_tokens: usize,
    tokens_per_second: f64,
}

/// The results, as JSON and as text.
pub fn measure(
    subjects: Vec<Subject>,
    args: &Args,
    budget: Budget,
    context: &mut Context,
) -> Result<(Value, String)> {
    let mut entries: Vec<Entry> = Vec::new();
    for subject in subjects {
        context.renew_session()?;
        let is_peak_its_own = entries.is_empty() || memory::reset_peak();
        let mut entry = time_model(subject, args, budget, context)?;
        entry.peak_bytes = entry.peak_bytes.filter(|_| is_peak_its_own);
        entry.ratio = entry.timing.median_ms / entries.first().unwrap_or(&entry).timing.median_ms;
        entries.push(entry);
    }
    warn_of_noise(entries.iter().map(|it| (it.name.as_str(), &it.timing)), &mut context.console);
    let tokens = entries.iter().find_map(|it| it.rates.as_ref());
    let tokens = tokens.map(|it| {
        format!("; tokens: a prompt of {}, then {} more", it.prompt_tokens, it.new_tokens)
    });
    let text = format!(
        "{}{}\n{}",
        context.machine(),
        tokens.unwrap_or_default(),
        table(&entries).render(context.results.width())
    );
    Ok((json!({"results": entries}), text))
}

fn time_model(
    subject: Subject,
    args: &Args,
    budget: Budget,
    context: &mut Context,
) -> Result<Entry> {
    let (name, Context { session, console, .. }) = (subject.name.clone(), context);
    let purpose = if matches!(args.engine, EngineName::Tract) {
        Purpose::Inference
    } else {
        Purpose::Writing
    };
    let workload = subject.prepare(&args.sizing, purpose, args.machine.seed, console)?;
    let spinner = Spinner::new(console, &format!("Timing {name}"));
    let start = Instant::now();
    let mut engine =
        Engine::new(&workload.model, args.engine.into(), workload.seed).context(name.clone())?;
    let mut decoder = workload
        .phases
        .as_ref()
        .map(|it| Decoder::new(&it.stepwise, &workload.model))
        .transpose()?;
    // The second is the time that writing takes.
    let mut run = |count: usize| {
        let outcome = match workload.phases.as_ref().zip(decoder.as_mut()) {
            Some((phases, decoder)) => timed(|| phases.read(decoder, session))
                .and_then(|read| Ok([read, timed(|| phases.write(count, decoder, session))?])),
            None => timed(|| engine.run(session, &workload.inputs)).map(|it| [it, 0.0]),
        };
        outcome.map_err(|error| workload.advise(error).context(name.clone()))
    };
    run(0)?;
    let first_answer_ms = workload.load_ms + ms(start.elapsed());
    let new_tokens = workload.phases.as_ref().map_or(0, |it| it.written.len());
    let runs = budget.repeat(|| run(new_tokens))?;
    let rates = workload.phases.as_ref().map(|phases| {
        let [reading, writing] =
            [0, 1].map(|phase| median(&Vec::from_iter(runs.iter().map(|it| it[phase]))) / 1e3);
        let prompt_tokens = phases.prompt.len();
        Rates {
            prompt_tokens,
            prompt_tokens_per_second: prompt_tokens as f64 / reading,
            new_tokens,
            tokens_per_second: new_tokens as f64 / writing,
        }
    });
    let times = Vec::from_iter(runs.iter().map(|[reading, writing]| reading + writing));
    let (peak_bytes, timing) = (memory::peak_bytes(), Timing::of(&times));
    drop(spinner);
    if let Some(warning) = engine.take_warning() {
        console.warn(format!("{name}: {warning}"));
    }
    let batch = match workload.inputs.first().map(|it| it.shape()) {
        Some(&[batch, _, ..]) => batch,
        _ => 1,
    };
    Ok(Entry {
        name,
        engine: engine.name(),
        inputs: workload.summaries(),
        batch,
        samples_per_second: 1e3 * batch as f64 / timing.median_ms,
        timing,
        peak_bytes,
        first_answer_ms,
        rates,
        ratio: 1.0,
    })
}

fn table(entries: &[Entry]) -> Table {
    let mut table = Table::new(&[
        "model",
        "engine",
        ">median",
        ">spread",
        ">p95",
        ">runs",
        ">samples/s",
        ">prompt/s",
        ">decoding/s",
        ">memory",
        ">ratio",
    ]);
    let is_all_native = entries.iter().all(|it| it.engine == "native");
    for entry @ Entry { timing, .. } in entries {
        table.add([
            entry.name.clone(),
            if is_all_native { String::new() } else { entry.engine.into() },
            time(timing.median_ms),
            spread(timing),
            if entry.rates.is_some() { String::new() } else { time(timing.p95_ms) },
            grouped(timing.runs),
            if entry.rates.is_some() { String::new() } else { amount(entry.samples_per_second) },
            entry
                .rates
                .as_ref()
                .map(|it| grouped(it.prompt_tokens_per_second as usize))
                .unwrap_or_default(),
            entry.rates.as_ref().map(|it| amount(it.tokens_per_second)).unwrap_or_default(),
            entry.peak_bytes.map(bytes).unwrap_or_default(),
            if entries.len() > 1 { format!("{:.2}×", entry.ratio) } else { String::new() },
        ]);
    }
    table
}
