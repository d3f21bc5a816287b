//! The flags that commands share, and the ranges of numbers that flags take.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::model::Precision;
use crate::runtime::Device;

const MAX_THREADS: u16 = 1024;

#[derive(Args, Default)]
#[command(next_help_heading = "Reporting")]
pub struct Reporting {
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,

    /// Save the results as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Overwrite files that are named as outputs
    #[arg(short, long)]
    pub force: bool,

    /// Drop progress and notes, but not warnings
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Machine")]
pub struct Machine {
    /// auto, cpu or cuda[:N] [default: auto]
    ///
    /// auto takes the first GPU if it can, and else the CPU. cuda never falls back.
    #[arg(long)]
    pub device: Option<Device>,

    /// How many threads to use [default: one for each core]
    ///
    /// Only the cores that this process may use are counted.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_THREADS.into()))]
    pub threads: Option<u16>,

    /// The seed of all random numbers [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    /// Multiply in f32, bf16 or f16 [default: f32]
    ///
    /// Weights and sums stay f32. In training, the default is the recipe's.
    #[arg(long, value_name = "TYPE", value_parser = precision(), ignore_case = true)]
    #[arg(hide_possible_values = true)]
    pub precision: Option<Precision>,

    /// Among the ranks of a job that are on this machine.
    #[arg(skip)]
    pub local_rank: usize,
}

#[derive(Args, Default)]
#[command(next_help_heading = None::<&str>)]
pub struct Weights {
    /// The weights for a .sw program, or any graph
    #[arg(id = "weights", long = "weights", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

/// Takes one of `names`, which help, suggestions and completions then know too.
pub fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    names: [impl Into<PossibleValue>; N],
    values: [T; N],
) -> impl TypedValueParser<Value = T> {
    let names = names.map(Into::<PossibleValue>::into);
    PossibleValuesParser::new(names.clone()).map(move |given| {
        values[names.iter().position(|it| it.matches(&given, true)).expect("it was checked")]
    })
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    let names = [("f32", "fp32"), ("bf16", "bfloat16"), ("f16", "fp16")];
    let names = names.map(|(name, alias)| PossibleValue::new(name).alias(alias));
    one_of(names, [Precision::F32, Precision::BF16, Precision::F16])
}

fn number(text: &str, holds: fn(f64) -> bool, wanted: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|&x: &f64| (x as f32).is_finite() && holds(x));
    number.ok_or_else(|| format!("it must be a number{wanted}"))
}

pub fn finite(text: &str) -> Result<f64, String> {
    number(text, |_| true, "")
}

pub fn positive(text: &str) -> Result<f64, String> {
    number(text, |x| x as f32 > 0.0, " above 0")
}

pub fn not_negative(text: &str) -> Result<f64, String> {
    number(text, |x| x >= 0.0, ", 0 or more")
}

pub fn fraction(text: &str) -> Result<f64, String> {
    number(text, |x| (0.0..1.0).contains(&x), " from 0 to less than 1")
}

pub fn share(text: &str) -> Result<f64, String> {
    number(text, |x| (0.0..=1.0).contains(&x), " from 0 to 1")
}

pub fn count(text: &str) -> Result<usize, String> {
    let count = text.parse::<u32>().ok().filter(|&count| count > 0);
    count.map(|count| count as usize).ok_or_else(|| format!("it must be from 1 to {}", u32::MAX))
}

/// As in `500MB` or `2GiB`.
pub fn size_bytes(text: &str) -> Result<usize, String> {
    let size = parse_size::parse_size(text).ok().filter(|&it| it > 0);
    size.map(|it| it as usize).ok_or_else(|| "it must be a size such as 500MB or 2GiB".into())
}
