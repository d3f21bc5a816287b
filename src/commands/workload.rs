//! What `profile` and `bench` measure: a model of any kind, and a tensor for each of its inputs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow};
use serde::Serialize;

use super::exit::usage;
use super::flags::{Reporting, Weights};
use super::input::{self, Network};
use super::sizing::Sizing;
use crate::formats::sw;
use crate::measure::phases::Phases;
use crate::measure::{inputs, shapes, timing};
use crate::model::Model;
use crate::report::{Console, units};
use crate::runtime::Device;
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::lower::Unsupported;
use crate::runtime::tensor::Tensor;

/// For a model with no recipe of its own, which may be large.
const TRAINING_BATCH: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Inference,
    /// The same, but a language model reads a prompt and writes after it.
    Writing,
    Training,
}

/// A model that is open, but may still wait for the shapes of its inputs.
pub struct Subject {
    pub name: String,
    /// All that it was read from.
    pub files: Vec<PathBuf>,
    content: Content,
    declared: Vec<ValueInfo>,
    load_ms: f64,
}

enum Content {
    Model(Box<Model>),
    Program(Box<sw::Source>),
}

pub struct Workload {
    pub model: Model,
    pub inputs: Vec<Tensor>,
    pub seed: u64,
    pub load_ms: f64,
    /// Set if it is to run as it does for a prompt, and not once on `inputs`.
    pub phases: Option<Phases>,
    /// What to try if it fails to run.
    remedy: Option<&'static str>,
}

#[derive(Serialize)]
pub struct InputSummary {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
}

impl Subject {
    pub fn open(path: &Path, weights: &Weights, reporting: &Reporting) -> Result<Self> {
        let (name, start) = (input::name_of(path), Instant::now());
        let network = input::open(path, weights, reporting)?;
        let files = [&[path.into()], network.further_files()].concat();
        let content = match network {
            Network::Trained(model) => Content::Model(model),
            Network::Program(source) => Content::Program(source),
            Network::BuiltIn(it) => Content::Program(it.source(&[])?.into()),
        };
        let declared = match &content {
            Content::Model(model) => model.graph().context(name.clone())?.inputs.clone(),
            Content::Program(source) => source.inputs()?,
        };
        Ok(Self { name, files, content, declared, load_ms: timing::ms(start.elapsed()) })
    }

    /// Its name and its inputs.
    pub fn outline(&self) -> (&str, &[ValueInfo]) {
        (&self.name, &self.declared)
    }

    fn preferences(&self) -> sw::Preferences {
        match &self.content {
            Content::Model(_) => sw::Preferences::default(),
            Content::Program(source) => source.preferences(),
        }
    }

    /// The one to use if no flag names one.
    pub fn device(&self) -> Device {
        self.preferences().device.unwrap_or(Device::Auto)
    }

    /// Says which sizes it chose.
    pub fn prepare(
        self,
        sizing: &Sizing,
        purpose: Purpose,
        seed: Option<u64>,
        console: &mut Console,
    ) -> Result<Workload> {
        let seed = seed.or(self.preferences().seed).unwrap_or(0);
        let Self { name, mut content, declared, mut load_ms, .. } = self;
        if let (Content::Program(source), Purpose::Inference | Purpose::Writing) =
            (&mut content, purpose)
        {
            source.skips_recipe = true;
        }
        let counts = [sizing.prompt_tokens, sizing.new_tokens];
        let phases = match &content {
            Content::Model(model) if !sizing.is_given() && purpose == Purpose::Writing => {
                Phases::of(model, counts, seed).context(name.clone())?
            }
            _ => None,
        };
        let content = match (content, phases) {
            (Content::Model(mut model), Some(phases)) => {
                model.warnings.drain(..).for_each(|warning| console.warn(warning));
                let inputs = vec![
                    Tensor::new(&[1, phases.prompt.len()], phases.prompt.clone())
                        .cast(declared[0].dtype),
                ];
                return Ok(Workload {
                    model: *model,
                    inputs,
                    seed,
                    load_ms,
                    phases: Some(phases),
                    remedy: None,
                });
            }
            _ if counts != [None; 2] => {
                return Err(usage(format!(
                    "{name}: --prompt-tokens and --new-tokens are for a language model, as shrew's own engine runs it"
                )));
            }
            (content, _) => content,
        };
        let given = sizing.feed.read(&declared)?;
        let mut wishes = sizing.wishes(&declared);
        for (input, tensor) in &given {
            let wished = wishes.shapes.insert(input.clone(), tensor.shape().into());
            if wished.is_some_and(|shape| shape != tensor.shape()) {
                return Err(usage(format!("--shape and --input differ on {input:?}; drop one")));
            }
        }
        let (model, recipe) = match &content {
            Content::Model(model) => (Some(&**model), model.card.training.clone()),
            Content::Program(source) => (None, source.recipe()?),
        };
        let batch = match purpose {
            Purpose::Inference | Purpose::Writing => 1,
            Purpose::Training => recipe.map_or(TRAINING_BATCH, |it| it.batch_size),
        };
        let choice = shapes::choose(&declared, model, &wishes, batch).context(name.clone())?;
        let is_unnamed = declared.iter().any(|input| {
            !wishes.shapes.contains_key(&input.name) && input.dims().contains(&Dim::Unknown)
        });
        if !choice.chosen.is_empty() {
            let sizes = choice.chosen.iter().map(|(dim, size)| format!("{dim}={size}"));
            console.note(&format!(
                "Chose {} for {name}; --dim sets others",
                Vec::from_iter(sizes).join(", ")
            ));
        }
        if is_unnamed {
            let shapes = declared.iter().zip(&choice.shapes);
            let shapes = shapes.map(|(it, shape)| format!("{}={}", it.name, units::shape(shape)));
            console.note(&format!(
                "Chose {} for {name}; --shape sets others",
                Vec::from_iter(shapes).join(", ")
            ));
        }

        let mut model = match content {
            Content::Model(model) => *model,
            Content::Program(source) => {
                let fixed = |shape: &Vec<usize>| shape.iter().copied().map(Dim::Fixed).collect();
                let start = Instant::now();
                let compiled =
                    source.compile(seed, &Vec::from_iter(choice.shapes.iter().map(fixed)))?;
                load_ms += timing::ms(start.elapsed());
                compiled
            }
        };
        model.warnings.drain(..).for_each(|warning| console.warn(warning));
        let remedy = (given.len() < declared.len())
            .then_some("If the made-up inputs do not suit it, use --dim, --shape or --input");
        let inputs = inputs::complete(&model, &choice.shapes, given, seed).context(name)?;
        Ok(Workload { model, inputs, seed, load_ms, phases: None, remedy })
    }
}

impl Workload {
    pub fn summaries(&self) -> Vec<InputSummary> {
        let declared = self.model.graph.iter().flat_map(|graph| &graph.inputs);
        let summaries = declared.zip(&self.inputs).map(|(info, tensor)| InputSummary {
            name: info.name.clone(),
            dtype: tensor.dtype().name(),
            shape: tensor.shape().into(),
        });
        summaries.collect()
    }

    /// Adds the next step to the error of a run.
    pub fn advise(&self, error: Error) -> Error {
        match self.remedy {
            Some(remedy) if !error.is::<Unsupported>() => {
                anyhow!("{error:#}\n{remedy}")
            }
            _ => error,
        }
    }
}

impl fmt::Display for InputSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {} {:?}", self.name, self.dtype, self.shape)
    }
}
