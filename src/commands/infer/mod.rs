//! `shrew infer`.

mod batches;
mod dataset;
mod images;
mod job;
mod prompt;
mod rows;
mod summary;
mod tensors;
mod texts;
mod writer;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fs, iter};

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use job::Job;

use super::exit::usage;
use super::feed::{EngineName, Feed, listed};
use super::flags::{Machine, Preprocessing, Reporting, Weights, count, not_negative};
use super::input::{self, Network};
use crate::data::files::{self, Entry};
use crate::data::{Location, image};
use crate::formats::destination::Destination;
use crate::formats::extension_of;
use crate::formats::tensors::TensorFormat;
use crate::infer::vision::default_preprocessing;
use crate::model::{Card, Fit, ImagePreprocessing, Language, Model, Purpose, Resize, TextWindow};
use crate::runtime::graph::ValueInfo;

/// Run a model on images, a table, texts, a prompt or tensors, or score it on a data set
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = USAGE)]
#[command(mut_arg("tensors", |arg| arg.conflicts_with_all(FOR_IMAGES)))]
pub struct Args {
    /// A model file or folder, hf:OWNER/NAME, a .sw program with --weights, or - for standard input
    model: PathBuf,

    /// Image files or folders of them, a CSV file for a model of tables, or - for standard input
    #[arg(value_name = "INPUT")]
    images: Vec<PathBuf>,

    /// Read more images from FILE, one on each line, or from standard input for -
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,

    #[command(flatten)]
    feed: Feed,

    /// Score the model on whatever `train --dataset` takes: on its test part, if it has one
    #[arg(long, value_name = "DATA", conflicts_with_all = ["images", "files_from"])]
    dataset: Option<PathBuf>,

    /// Keep a built-in set's files in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["images", "files_from"])]
    data_dir: Option<PathBuf>,

    /// With --dataset, score a text this many tokens at a time [default: as it was trained, or 512]
    #[arg(long, value_name = "N", value_parser = count, requires = "dataset", conflicts_with_all = ["asked", "given", "tensors"])]
    context: Option<usize>,

    /// With --dataset, print the confusion matrix too
    #[arg(long, requires = "dataset")]
    confusion: bool,

    /// How many classes to list for each input [default: 1, or 5 in JSON and for top-k accuracy]
    #[arg(long, value_name = "N", value_parser = count)]
    top: Option<usize>,

    /// Save the model's raw outputs under their names, or a table with its answers; - prints them
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The format to save them in [default: the extension's, or safetensors]
    #[arg(long, value_name = "FORMAT", requires = "output")]
    to: Option<FormatName>,

    /// What runs the model
    #[arg(long, value_enum, default_value_t)]
    engine: EngineName,

    /// Run both engines, and exit with status 3 if they disagree
    #[arg(long)]
    verify: bool,

    /// How far they may differ, as a share of an output's largest value
    #[arg(long, value_name = "X", value_parser = not_negative, default_value_t = 1e-3, requires = "verify")]
    tolerance: f64,

    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    texts: texts::Texts,
    #[command(flatten)]
    generation: prompt::Generation,
    #[command(flatten)]
    preprocessing: Preprocessing,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    reporting: Reporting,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Npy,
    Npz,
    Safetensors,
    Csv,
    Tsv,
}

#[derive(Clone, Copy)]
enum Saved {
    Tensors(TensorFormat),
    /// With its separator, unless that is to be the input's.
    Table(Option<u8>),
}

const USAGE: &str = "\
shrew infer [OPTIONS] <MODEL> <INPUT>...
       shrew infer [OPTIONS] <MODEL> --files-from <FILE>
       shrew infer [OPTIONS] <MODEL> --input <[NAME=]FILE>...
       shrew infer [OPTIONS] <MODEL> --dataset <DATA>
       shrew infer [OPTIONS] <MODEL> --prompt <TEXT>
       shrew infer [OPTIONS] <MODEL> --text <TEXT>... | --lines <FILE>";

const EXAMPLES: &str = "\
Examples:
  shrew infer mnist.safetensors seven.png digits/
  find . -name '*.jpg' | shrew infer resnet18.onnx --files-from - --labels classes.txt --json
  shrew infer model.onnx --input x=x.npy --input mask=mask.pb -o out.npz --verify
  shrew infer iris.safetensors flowers.csv -o predictions.csv
  shrew infer hf:HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?'
  shrew infer hf:sentence-transformers/all-MiniLM-L6-v2 --lines notes.txt -o notes.npy
  shrew infer mnist.safetensors --dataset mnist";

/// Arguments that mean nothing for tensors, which are never preprocessed.
const FOR_IMAGES: [&str; 11] = [
    "images",
    "files_from",
    "dataset",
    "data_dir",
    "top",
    "resize",
    "crop",
    "interpolation",
    "mean",
    "std",
    "labels",
];
const TENSOR_EXTENSIONS: [&str; 4] = ["npy", "npz", "safetensors", "pb"];
/// Extensions that promise a format that outputs are not written in.
const OTHER_FORMATS: [&str; 7] = ["json", "onnx", "pb", "pt", "pth", "txt", "xlsx"];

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
        if let Some(path) = self.images.iter().find(|path| is_named(path, &["csv", "tsv"])) {
            return Err(usage(format!(
                "{} is a table, but {name} was not trained on one",
                path.display()
            )));
        }
        if let Some(path) = self.images.iter().find(|path| is_named(path, &TENSOR_EXTENSIONS)) {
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

    fn destination(
        &self,
        outputs: &[ValueInfo],
        inputs: &[&Path],
        takes_rows: bool,
    ) -> Result<Option<(Destination, Saved)>> {
        let Some(path) = &self.output else { return Ok(None) };
        let refusal = |cause: &str| usage(format!("{}: {cause}", path.display()));
        let extension = path.extension().unwrap_or_default().to_string_lossy();
        let destination = || Destination::named(path, self.reporting.overwrite(), inputs);
        let format = match self.to.or(FormatName::from_str(&extension, true).ok()) {
            Some(FormatName::Csv | FormatName::Tsv) if !takes_rows => {
                return Err(refusal(
                    "only the answers for a table are saved as one; name it npy, npz or safetensors",
                ));
            }
            Some(FormatName::Tsv) => return Ok(Some((destination()?, Saved::Table(Some(b'\t'))))),
            Some(FormatName::Csv) => return Ok(Some((destination()?, Saved::Table(None)))),
            None if takes_rows && path == Path::new("-") => {
                return Ok(Some((destination()?, Saved::Table(None))));
            }
            Some(FormatName::Npy) => TensorFormat::Npy,
            Some(FormatName::Npz) => TensorFormat::Npz,
            None if is_named(path, &OTHER_FORMATS) || image::has_extension(path) => {
                return Err(refusal("outputs are saved as npy, npz or safetensors; name it so"));
            }
            Some(FormatName::Safetensors) | None => TensorFormat::Safetensors,
        };
        format.check(outputs).map_err(|cause| refusal(&cause.to_string()))?;
        Ok(Some((destination()?, Saved::Tensors(format))))
    }
}

fn is_named(path: &Path, extensions: &[&str]) -> bool {
    extensions.contains(&&*extension_of(path))
}

/// The flags that ask for `image`.
pub fn as_flags(image: &ImagePreprocessing) -> String {
    let size = format!("{}x{}", image.height, image.width);
    let geometry = match image.fit {
        Fit::Crop { resize: Resize::ShorterSide(side) } => format!("{side} --crop {size}"),
        Fit::Crop { resize: Resize::Exact([height, width]) } => {
            format!("{height}x{width} --crop {size}")
        }
        Fit::Stretch | Fit::Glyph => size,
    };
    let interpolation = format!("{:?}", image.interpolation).to_lowercase();
    let [mean, std] = [&image.mean, &image.std]
        .map(|values| values.iter().map(f64::to_string).collect::<Vec<_>>().join(","));
    format!("--resize {geometry} --interpolation {interpolation} --mean {mean} --std {std}")
}

fn read_list(path: &Path) -> Result<Vec<PathBuf>> {
    let mut bytes = Vec::new();
    match path == Path::new("-") {
        true => io::stdin().read_to_end(&mut bytes)?,
        false => fs::File::open(path)?.read_to_end(&mut bytes)?,
    };
    let paths = files::parse_list(&bytes)?;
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
