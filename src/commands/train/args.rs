//! The flags of `shrew train`.

use std::path::PathBuf;

use super::keeping::Keeping;
use super::settings::Settings;
use crate::commands::flags::{Machine, Reporting, Weights, count, fraction};
use crate::commands::output::FormatName;
use crate::commands::preprocessing::Preprocessing;

/// Train a network on a data set, and save it as one file.
///
/// Without a MODEL, shrew picks a network and a recipe that suit the data, and prints the settings
/// that it uses. A flag beats a checkpoint's setting, which beats the model's own. The file holds
/// the graph, the weights, the preprocessing and the labels.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(override_usage = "shrew train [OPTIONS] [MODEL] --dataset <DATA>")]
pub struct Args {
    /// A model to fine-tune, a .sw program, or a built-in network: digits, cnn, mlp, resnet,
    /// tabular, lstm or gpt [default: one that suits the data]
    pub(super) model: Option<PathBuf>,

    /// mnist, fashion-mnist, cifar10, a CSV file, a folder of images, a text, or a file of tensors.
    ///
    /// A folder has a subfolder for each class. A file of tensors holds the model's inputs by name,
    /// and `target`.
    #[arg(long, value_name = "DATA")]
    pub(super) dataset: PathBuf,

    /// Leave the parameters that match as they are.
    ///
    /// So are those that a matching node reads. It may be repeated.
    #[arg(long, value_name = "GLOB")]
    pub(super) freeze: Vec<String>,

    /// The file to write [default: named after the data]
    ///
    /// - stands for standard output.
    #[arg(short, long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,

    /// safetensors, onnx, hurray or gguf.
    ///
    /// The default is the extension's format, else the model's, else safetensors.
    #[arg(long, value_name = "FORMAT", value_parser = FormatName::of_whole_models())]
    #[arg(hide_possible_values = true)]
    pub(super) to: Option<FormatName>,

    #[command(flatten)]
    pub(super) weights: Weights,
    #[command(flatten)]
    pub(super) data: DataFlags,
    #[command(flatten)]
    pub(super) settings: Settings,
    #[command(flatten)]
    pub(super) keeping: Keeping,
    #[command(flatten)]
    pub(super) sharing: SharingFlags,
    #[command(flatten)]
    pub(super) preprocessing: Preprocessing,
    #[command(flatten)]
    pub(super) machine: Machine,
    #[command(flatten)]
    pub(super) reporting: Reporting,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Keep a built-in set's files in this folder.
    ///
    /// Otherwise they are in the cache.
    #[arg(long, value_name = "FOLDER")]
    pub data_dir: Option<PathBuf>,

    /// The column to learn [default: the last]
    ///
    /// A column named target, label or class goes before that. Give several to learn several
    /// numbers.
    #[arg(long, value_name = "COLUMN")]
    pub target: Vec<String>,

    /// A column not to learn from
    #[arg(long, value_name = "COLUMN")]
    pub ignore: Vec<String>,

    /// A column whose numbers are codes
    #[arg(long, value_name = "COLUMN")]
    pub categorical: Vec<String>,

    /// Scale the columns for an exported model too
    #[arg(long)]
    pub standardize: bool,

    /// The tokens of a text seen at once [default: 128]
    #[arg(long, value_name = "N", value_parser = count)]
    pub context: Option<usize>,

    /// The share of data to keep back [default: 0.1]
    ///
    /// Each epoch is scored on it. The default is 0 if there is a test part and the recipe needs
    /// none.
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub validation: Option<f64>,

    /// The k of top-k accuracy [default: 5]
    #[arg(long, value_name = "N", value_parser = count)]
    pub top: Option<usize>,

    /// Print the confusion matrix too
    #[arg(long)]
    pub confusion: bool,
}

impl DataFlags {
    pub fn is_of_tables(&self) -> bool {
        self.standardize
            || [&self.target, &self.ignore, &self.categorical].iter().any(|it| !it.is_empty())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Under mpirun or srun")]
pub struct SharingFlags {
    /// Share the layers among the ranks, and not the samples
    #[arg(long)]
    pub pipeline: bool,

    /// Cut each batch into this many [default: 4 per rank]
    #[arg(long, value_name = "N", value_parser = count, requires = "pipeline")]
    pub micro_batches: Option<usize>,
}

const EXAMPLES: &str = "\
Examples:
  shrew train --dataset mnist
  shrew train --dataset iris.csv --target species
  shrew train resnet18.onnx --dataset photos/ -o tuned.onnx
  shrew train gpt --dataset notes.txt --checkpoint run.ckpt --resume run.ckpt
  mpirun -n 4 shrew train cnn --dataset mnist --epochs 5";
