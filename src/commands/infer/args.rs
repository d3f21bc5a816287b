//! The flags of `shrew infer`.

use std::path::PathBuf;

use clap::{ArgGroup, ValueEnum};

use crate::commands::feed::{EngineName, Feed};
use crate::commands::flags::{Machine, Reporting, Weights, count, not_negative, positive, share};
use crate::commands::preprocessing::Preprocessing;
use crate::model::Sampling;

/// Run a model on images, a table, texts, a prompt or tensors.
///
/// There is one answer for each input, in order, separated by tabs if it does not go to a terminal.
/// An input that cannot be read is reported, and the others are still answered. With --dataset, the
/// model is scored on known answers.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = USAGE)]
#[command(mut_arg("tensors", |arg| arg.conflicts_with_all(FOR_IMAGES)))]
pub struct Args {
    /// A file, a folder, hf:OWNER/NAME, or - for standard input
    pub(super) model: PathBuf,

    /// Images or folders of them, a CSV file, or -
    #[arg(value_name = "INPUT")]
    pub(super) images: Vec<PathBuf>,

    /// Read more images from FILE, one on each line.
    ///
    /// - stands for standard input.
    #[arg(long, value_name = "FILE")]
    pub(super) files_from: Option<PathBuf>,

    #[command(flatten)]
    pub(super) feed: Feed,

    /// Score the model on this data.
    ///
    /// It takes whatever `train --dataset` does, and uses the test part if there is one.
    #[arg(long, value_name = "DATA", conflicts_with_all = ["images", "files_from"])]
    pub(super) dataset: Option<PathBuf>,

    /// Keep a built-in set's files in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["images", "files_from"])]
    pub(super) data_dir: Option<PathBuf>,

    /// Score a text this many tokens at a time.
    ///
    /// The default is the length that the model was trained on, or else 512.
    #[arg(long, value_name = "N", value_parser = count, requires = "dataset", conflicts_with_all = ["asked", "given", "tensors"])]
    pub(super) context: Option<usize>,

    /// With --dataset, print the confusion matrix
    #[arg(long, requires = "dataset")]
    pub(super) confusion: bool,

    /// How many classes to list [default: 1]
    ///
    /// In JSON and for top-k accuracy, the default is 5.
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) top: Option<usize>,

    /// Save the raw outputs, or a table's answers.
    ///
    /// Outputs keep their names, and a table gets new columns. - stands for standard output.
    #[arg(short, long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,

    /// npy, npz, safetensors, csv or tsv.
    ///
    /// The default is the extension's format, or else safetensors.
    #[arg(long, value_name = "FORMAT", requires = "output", hide_possible_values = true)]
    pub(super) to: Option<FormatName>,

    /// native, tract or auto.
    ///
    /// auto uses tract only for a model that shrew's own runtime cannot run.
    #[arg(long, value_enum, default_value_t, hide_possible_values = true)]
    pub(super) engine: EngineName,

    /// Run both engines, and compare them.
    ///
    /// The status is 3 if they disagree.
    #[arg(long)]
    pub(super) verify: bool,

    /// How far they may differ.
    ///
    /// It is a share of an output's largest value.
    #[arg(long, value_name = "X", value_parser = not_negative, default_value_t = 1e-3, requires = "verify")]
    pub(super) tolerance: f64,

    #[command(flatten)]
    pub(super) weights: Weights,
    #[command(flatten)]
    pub(super) texts: Texts,
    #[command(flatten)]
    pub(super) generation: Generation,
    #[command(flatten)]
    pub(super) preprocessing: Preprocessing,
    #[command(flatten)]
    pub(super) machine: Machine,
    #[command(flatten)]
    pub(super) reporting: Reporting,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FormatName {
    Npy,
    Npz,
    Safetensors,
    Csv,
    Tsv,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading text")]
#[command(group(ArgGroup::new("given").args(["text", "lines"]).conflicts_with_all(["images", "files_from", "dataset", "tensors"])))]
pub struct Texts {
    /// Embed or classify this text; it may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub text: Vec<String>,

    /// The same for each line of FILE.
    ///
    /// - stands for standard input.
    #[arg(long, value_name = "FILE")]
    pub lines: Option<PathBuf>,

    /// Pair each text with this one, for a reranker
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "given")]
    pub query: Option<String>,

    /// Cut a text that is too long for the model.
    ///
    /// Without this, such a text is refused.
    #[arg(long, requires = "given")]
    pub truncate: bool,
}

impl Texts {
    pub fn are_given(&self) -> bool {
        !self.text.is_empty() || self.lines.is_some()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Writing text")]
#[command(group(ArgGroup::new("asked").args(["prompt", "prompt_file"])
    .conflicts_with_all(["images", "files_from", "dataset", "tensors", "output", "top", "labels", "given"])))]
pub struct Generation {
    /// Have the model answer this, or go on from it
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,

    /// The same with the text in FILE.
    ///
    /// - stands for standard input.
    #[arg(long, value_name = "FILE")]
    pub prompt_file: Option<PathBuf>,

    /// Tell a chat model how to behave
    #[arg(long, value_name = "TEXT", requires = "asked", conflicts_with = "raw")]
    pub system: Option<String>,

    /// Leave out the model's chat template
    #[arg(long, requires = "asked")]
    pub raw: bool,

    /// Stop after this many tokens [default: 256]
    #[arg(long, value_name = "N", value_parser = count, requires = "asked")]
    pub max_tokens: Option<usize>,

    /// Stop before this text, too
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "asked")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,

    /// Higher is more varied; 0 takes the likeliest.
    ///
    /// The default is the model's, or else 0.8.
    #[arg(long, value_name = "X", value_parser = not_negative, requires = "asked")]
    pub temperature: Option<f64>,

    /// Draw from this many of the likeliest tokens.
    ///
    /// The default is the model's, or else all.
    #[arg(long, value_name = "N", value_parser = count, requires = "asked")]
    pub top_k: Option<usize>,

    /// Draw from this much of the probability.
    ///
    /// The default is the model's, or else 0.95.
    #[arg(long, value_name = "X", value_parser = share, requires = "asked")]
    pub top_p: Option<f64>,

    /// Above 1, repeated tokens are less likely.
    ///
    /// The default is the model's, or else 1.
    #[arg(long, value_name = "X", value_parser = positive, requires = "asked")]
    pub repetition_penalty: Option<f64>,
}

impl Generation {
    pub fn is_asked(&self) -> bool {
        self.prompt.is_some() || self.prompt_file.is_some()
    }

    pub fn sampling(&self, own: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.or(own.temperature).or(Some(0.8)),
            top_k: self.top_k.or(own.top_k),
            top_p: self.top_p.or(own.top_p).or(Some(0.95)),
            max_tokens: self.max_tokens.or(own.max_tokens),
            repetition_penalty: self.repetition_penalty.or(own.repetition_penalty),
        }
    }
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
  shrew infer mnist.safetensors --dataset mnist
  shrew infer iris.safetensors flowers.csv -o predictions.csv
  shrew infer model.onnx --input x=x.npy --input mask=mask.pb -o out.npz
  find . -name '*.jpg' | shrew infer resnet18.onnx --files-from - --json
  shrew infer hf:HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'What is a shrew?'
  shrew infer hf:intfloat/e5-small-v2 --lines notes.txt -o notes.npy";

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
