//! `shrew infer`.

mod args;
mod batches;
mod dataset;
mod guess;
mod images;
mod job;
mod prompt;
mod rows;
mod saving;
mod summary;
mod tensors;
mod texts;
mod writer;

use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
pub use args::Args;
use job::Job;

use super::exit::usage;
use super::feed::listed;
use super::input::{self, Network};
use super::preprocessing::as_flags;
use crate::data::files::{self, Entry};
use crate::data::{Location, image, read_limited};
use crate::formats::extension_of;
use crate::infer::vision::default_preprocessing;
use crate::model::{Card, Language, Model, Purpose, TextWindow};

const TENSOR_EXTENSIONS: [&str; 4] = ["npy", "npz", "safetensors", "pb"];

pub fn run(args: &Args) -> Result<()> {
    let tensor_files = args.feed.files();
    let text_files = || args.texts.lines.iter().chain(&args.generation.prompt_file);
    let named =
        || iter::once(&args.model).chain(&args.files_from).chain(&tensor_files).chain(text_files());
    input::check_stdin(named().chain(&args.images).chain(&args.dataset).chain(&args.weights.path))?;
    let name = input::name_of(&args.model);
    let mut model = args.load_model(&name)?;
    args.settle_language(&name, &mut model)?;
    let expects_table = model.card.expects_table();
    let location = args
        .dataset
        .as_ref()
        .map(|it| Location::find(it, args.data_dir.as_deref(), expects_table))
        .transpose()?;
    let takes_rows = model.card.table.is_some() && !args.images.is_empty();
    let takes_images = matches!(location, Some(Location::BuiltIn(..) | Location::Folder(_)))
        || args.files_from.is_some()
        || (!args.images.is_empty() && !takes_rows);
    let defaults = args.settle_card(&name, &mut model, takes_images)?;
    let (entries, data_files) =
        (args.entries()?, Vec::from_iter(location.iter().flat_map(Location::files)));
    let files =
        named().chain(&model.further_files).chain(&args.preprocessing.labels).chain(&data_files);
    let files = files.chain(entries.iter().map(|entry| &entry.path));
    let job = Job::open(args, &model, &Vec::from_iter(files.map(PathBuf::as_path)))?;
    job.context.note_gpu();
    if let Some(flags) = defaults {
        job.context
            .console
            .note(&format!("{name} does not say how to read an image; using {flags}"));
    }
    match location {
        Some(location) => dataset::run(job, &location),
        _ if args.generation.is_asked() => prompt::run(job),
        _ if args.texts.are_given() => texts::run(job),
        _ if takes_rows => rows::run(job),
        _ if takes_images => images::run(job, entries),
        _ => tensors::run(job),
    }
}

impl Args {
    fn load_model(&self, name: &str) -> Result<Model> {
        if image::has_extension(&self.model) {
            return Err(usage(format!("{name} is an image; name the model first")));
        }
        let Network::Trained(model) = input::open(&self.model, &self.weights, &self.reporting)?
        else {
            return Err(input::untrained(name));
        };
        Ok(*model)
    }

    fn settle_language(&self, name: &str, model: &mut Model) -> Result<()> {
        let Card { language, text, .. } = &mut model.card;
        match (self.context, language.as_mut().filter(|it| it.purpose == Purpose::Generation), text)
        {
            (None, ..) => {}
            (Some(asked), Some(Language { context, .. }), _)
            | (Some(asked), None, Some(TextWindow { context }))
                if asked > *context =>
            {
                return Err(usage(format!(
                    "{name} takes at most {context} tokens, so --context cannot be {asked}"
                )));
            }
            (asked, Some(language), _) => language.passage = asked,
            (Some(asked), None, Some(window)) => window.context = asked,
            _ => {
                return Err(usage(format!(
                    "--context is for a model that writes text, and {name} does not"
                )));
            }
        }
        // The other outputs have a length of their own for each text.
        if let Some(graph) = model.graph.as_mut().filter(|_| self.texts.are_given()) {
            graph.outputs.truncate(1);
        }
        Ok(())
    }

    /// Checks that the model takes what was given, and lets the flags overrule its card.
    /// Returns how images will be read, if the card did not say.
    fn settle_card(
        &self,
        name: &str,
        model: &mut Model,
        takes_images: bool,
    ) -> Result<Option<String>> {
        let graph = model.graph().context(name.to_owned())?;
        let takes = listed(&graph.inputs);
        if !takes_images {
            let has_data = self.dataset.is_some()
                || self.generation.is_asked()
                || self.texts.are_given()
                || !self.images.is_empty();
            if !has_data && self.feed.tensors.is_empty() && !graph.inputs.is_empty() {
                let usual = match &model.card {
                    card if card.table.is_some() => "a CSV file",
                    card if card.text.is_some() || card.generating().is_some() => "a --prompt",
                    card if card.language.is_some() => "a --text, --lines",
                    _ => "images",
                };
                return Err(usage(format!(
                    "{name} takes {takes}; give it {usual}, tensors with --input, or a --dataset"
                )));
            }
            if self.preprocessing.is_of_images() {
                return Err(usage("--resize, --crop, --mean and --std are for images"));
            }
            return self.preprocessing.apply_labels(&mut model.card).map(|()| None);
        }
        if model.card.language.is_some() {
            let usual = if model.card.generating().is_some() {
                "--prompt TEXT"
            } else {
                "--text TEXT or --lines FILE"
            };
            return Err(usage(format!("{name} takes text, not images; give it {usual}")));
        }
        let named =
            |kinds: &[&str]| self.images.iter().find(|it| kinds.contains(&&*extension_of(it)));
        if let Some(path) = named(&["csv", "tsv"]) {
            return Err(usage(format!(
                "{} is a table, but {name} was not trained on one",
                path.display()
            )));
        }
        if let Some(path) = named(&TENSOR_EXTENSIONS) {
            let path = path.display();
            return Err(usage(format!(
                "{path} is not an image; for tensors, write --input {path}"
            )));
        }
        let has_card = model.card.image.is_some();
        if !has_card {
            model.card.image = Some(default_preprocessing(graph).with_context(|| {
                format!("{name}: it takes {takes}, not an image; give it tensors with --input")
            })?);
        }
        self.preprocessing.apply(&mut model.card)?;
        Ok(model.card.image.as_ref().filter(|_| !has_card).map(as_flags))
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        let mut paths = self.images.clone();
        if let Some(list) = &self.files_from {
            paths.extend(read_list(list).with_context(|| input::name_of(list))?);
        }
        Ok(files::expand(&paths))
    }
}

fn read_list(path: &Path) -> Result<Vec<PathBuf>> {
    let paths = files::parse_list(&read_limited(path)?)?;
    ensure!(
        !paths.iter().any(|path| path == Path::new("-")),
        "a list cannot name standard input; write ./- for a file of that name"
    );
    // Spaces can be part of a name, so they go only if that finds the file.
    let trimmed = |path: &Path| {
        Some(PathBuf::from(path.to_str()?.trim())).filter(|it| it.exists() && !path.exists())
    };
    Ok(paths.into_iter().map(|path| trimmed(&path).unwrap_or(path)).collect())
}
