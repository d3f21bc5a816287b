//! What every kind of input shares: the engine, its check against the other, and the output file.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context as _, Result};
use console::measure_text_width;
use serde::Serialize;

use super::args::Args;
use super::saving::Saved;
use crate::commands::context::Context;
use crate::commands::exit::{Exit, is_closed_pipe, usage};
use crate::commands::feed::EngineName;
use crate::commands::input;
use crate::formats::destination::Destination;
use crate::infer::{Engine, EngineChoice, outputs};
use crate::model::{Model, Precision};
use crate::runtime::Device;
use crate::runtime::graph::Graph;
use crate::runtime::tensor::Tensor;

/// A longer label pushes its own row out of line, not every row.
const MAX_LABEL_COLUMN: usize = 16;

pub struct Job<'a> {
    pub args: &'a Args,
    /// How messages call the model.
    pub name: String,
    pub model: &'a Model,
    pub graph: &'a Graph,
    pub context: Context,
    pub output: Option<(Destination, Saved)>,
    /// The width of the labels, if the answers go to a terminal and so are aligned.
    pub label_column: Option<usize>,
    /// That of the terminal.
    pub width: Option<usize>,
    engine: Engine<'a>,
    verifier: Option<Engine<'a>>,
    /// The worst so far between the engines, with the index of the output that had it.
    difference: Option<(f64, usize)>,
}

#[derive(Serialize)]
struct Document<T> {
    #[serde(flatten)]
    body: T,
    engine: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    verify: Option<Verdict>,
}

#[derive(Serialize)]
struct Verdict {
    difference: f64,
    tolerance: f64,
    holds: bool,
}

impl<'a> Job<'a> {
    /// `files` are read, and so must not be written.
    pub fn open(args: &'a Args, model: &'a Model, files: &[&Path]) -> Result<Self> {
        let name = input::name_of(&args.model);
        let graph = model.graph().context(name.clone())?;
        let output = args.destination(
            &graph.outputs,
            files,
            model.card.table.is_some() && !args.images.is_empty(),
        )?;
        if matches!(args.engine, EngineName::Tract)
            && args.machine.precision.is_some_and(|it| it != Precision::F32)
        {
            return Err(usage("tract has no --precision but f32"));
        }
        let destination = output.as_ref().map(|(destination, _)| destination.clone());
        let mut context = Context::open(
            &args.machine,
            Device::Auto,
            &args.reporting,
            files,
            destination.as_slice(),
        )?;
        model.warnings.iter().for_each(|warning| context.console.warn(warning));
        let (first, second) = match (args.verify, args.engine) {
            (false, engine) => (engine.into(), None),
            (true, EngineName::Tract) => (EngineChoice::Tract, Some(EngineChoice::Native)),
            (true, _) => (EngineChoice::Native, Some(EngineChoice::Tract)),
        };
        let seed = args.machine.seed.unwrap_or(0);
        let open = |choice| Engine::new(model, choice, seed).context(name.clone());
        let (engine, verifier) = (open(first)?, second.map(open).transpose()?);
        let widths = model.card.labels.iter().map(|it| measure_text_width(it));
        let label_column =
            context.results.is_terminal().then(|| widths.max().unwrap_or(0).min(MAX_LABEL_COLUMN));
        Ok(Self {
            args,
            name,
            model,
            graph,
            width: context.results.width(),
            context,
            output,
            label_column,
            engine,
            verifier,
            difference: None,
        })
    }

    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Context { session, console, .. } = &mut self.context;
        let outputs = self.engine.run(session, inputs).context(self.name.clone())?;
        if let Some(warning) = self.engine.take_warning() {
            console.warn(format!("{}: {warning}", self.name));
        }
        if let Some(verifier) = &mut self.verifier {
            let others = verifier.run(session, inputs);
            let others = others.with_context(|| format!("{}: cannot verify it", self.name))?;
            let found = outputs.iter().zip(&others).map(|(a, b)| outputs::difference(a, b));
            self.difference =
                found.zip(0..).chain(self.difference).max_by(|a, b| a.0.total_cmp(&b.0));
        }
        Ok(outputs)
    }

    /// Gives one result in both forms. `text` may be empty.
    pub fn report(&mut self, text: &str, body: impl Serialize) -> Result<()> {
        let tolerance = self.args.tolerance;
        let verify = self.difference.map(|(difference, _)| Verdict {
            difference,
            tolerance,
            holds: difference <= tolerance,
        });
        let Context { results, console, .. } = &mut self.context;
        let printed = results
            .json(console, Document { body, engine: self.engine.name(), verify })
            .and_then(|()| if text.is_empty() { Ok(()) } else { results.text(text) });
        // The reader has left, but a file or an exit status is still owed.
        let is_owed = results.transcript.is_some() || self.output.is_some() || self.args.verify;
        printed.or_else(|error| if is_owed && is_closed_pipe(&error) { Ok(()) } else { Err(error) })
    }

    /// Writes `outputs`, which are in the graph's order, if `-o` asks for them.
    pub fn save(&self, outputs: &[Tensor]) -> Result<()> {
        let Some((destination, Saved::Tensors(format))) = &self.output else { return Ok(()) };
        let names = self.graph.outputs.iter().map(|info| info.name.clone());
        let named = BTreeMap::from_iter(names.zip(outputs.iter().cloned()));
        self.write(destination, |out| format.write(named, out))
    }

    pub fn write(
        &self,
        destination: &Destination,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.context.saver().save(destination, fill)?;
        if destination.is_file() {
            self.context.console.note(&format!("Wrote {}", destination.path().display()));
        }
        Ok(())
    }

    /// Ends a run in which some inputs had no answer, as has been said of each.
    pub fn fail(&mut self) -> Result<()> {
        if let Some((output, Saved::Tensors(_))) = &self.output {
            let path = output.path().display();
            let warning =
                format!("{path} was not written, since its rows would not match the inputs");
            self.context.console.warn(warning);
        }
        self.finish().and(Err(Exit::Reported.into()))
    }

    /// Saves the report, and fails if the engines disagreed.
    pub fn finish(&self) -> Result<()> {
        self.context.finish()?;
        let Some((difference, output)) = self.difference else { return Ok(()) };
        let (name, tolerance) = (&self.name, self.args.tolerance);
        if difference > tolerance {
            let amount = match difference.is_finite() {
                true => format!("by {difference:.1e}, over the tolerance of {tolerance:e}"),
                false => "in shape, or in which values are finite".into(),
            };
            let output = &self.graph.outputs[output].name;
            return Err(Exit::Check(format!(
                "{name}: the engines differ on {output:?} {amount}; save each one's outputs with --engine and -o to compare them"
            ))
            .into());
        }
        self.context.console.note(&format!(
            "The engines agree: they differ by {difference:.1e}, within the tolerance of {tolerance:e}"
        ));
        Ok(())
    }
}
