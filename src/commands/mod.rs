//! The command line. Each command settles its flags, calls down, and reports.

mod allocator;
mod bench;
mod context;
mod convert;
mod exit;
mod feed;
mod flags;
mod infer;
mod input;
mod inspect;
mod names;
mod output;
mod preprocessing;
mod profile;
mod quantize;
mod reading;
mod scores;
mod sizing;
mod train;
mod workload;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

pub use allocator::Allocator;
use anyhow::Result;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};
use clap_complete::Shell;

use crate::report::text::printable;

/// Train and run neural networks, from one binary.
///
/// shrew trains, runs, quantizes, converts, inspects, profiles and benchmarks neural networks on its
/// own tensor runtime, on the CPU or on an NVIDIA GPU.
///
/// A MODEL is a file, whose format is told from its content; a folder as Hugging Face's libraries save
/// one; hf:OWNER/NAME, for a model on the hub; the name of a built-in network; or - for standard
/// input. The formats are safetensors, ONNX, GGUF, PyTorch checkpoints, Hurray, .shrew, npy, npz and
/// programs in the .sw language.
///
/// Results go to standard output, and all else to standard error. A file is written whole or not at
/// all, and an input is never overwritten.
#[derive(Parser)]
#[command(name = "shrew", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  shrew train --dataset mnist
  shrew infer mnist.safetensors seven.png
  shrew quantize --int4 mnist.safetensors
  shrew convert mnist.safetensors mnist.onnx
  shrew inspect model.pt
  shrew profile model.onnx
  shrew bench model.onnx other.onnx";

const COMPLETION_EXAMPLES: &str = "\
Examples:
  shrew completions bash >> ~/.bash_completion
  shrew completions zsh > ~/.zfunc/_shrew       # with ~/.zfunc in fpath
  shrew completions fish > ~/.config/fish/completions/shrew.fish";

#[derive(Subcommand)]
enum Command {
    Train(Box<train::Args>),
    Infer(Box<infer::Args>),
    Quantize(quantize::Args),
    Convert(convert::Args),
    Inspect(inspect::Args),
    Profile(profile::Args),
    Bench(bench::Args),
    /// Print a script that lets a shell complete commands and flags.
    ///
    /// Save it where the shell looks for such scripts, and start a new shell.
    #[command(after_help = COMPLETION_EXAMPLES)]
    Completions {
        /// The shell to write for
        shell: Shell,
    },
}

/// The one source of the parser, the help, the man pages and the completions.
pub fn grammar() -> clap::Command {
    // Both flags give a line for each option. The paragraphs are for `shrew help` and the man pages.
    let with_summary = |command: clap::Command, topic: String| {
        let help = format!("Print this summary; `shrew help{topic}` says more");
        let flag = Arg::new("help").short('h').long("help").action(ArgAction::HelpShort);
        let flag = flag.help(help).long_help("Print a summary, with a line for each flag");
        command.disable_help_flag(true).arg(flag.help_heading(None))
    };
    with_summary(Cli::command(), String::new()).mut_subcommands(|command| {
        let topic = format!(" {}", command.get_name());
        with_summary(command, topic)
    })
}

pub fn main() -> ExitCode {
    let cli = match grammar().try_get_matches().and_then(|it| Cli::from_arg_matches(&it)) {
        Ok(cli) => cli,
        Err(error) => return refuse(&error),
    };
    exit::status(exit::on_signals().and_then(|()| match cli.command {
        Command::Train(args) => train::run(&args),
        Command::Infer(args) => infer::run(&args),
        Command::Quantize(args) => quantize::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Profile(args) => profile::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Completions { shell } => print_completions(shell),
    }))
}

/// The parser quotes arguments as they are, and a glob can bring any file's name among them.
fn refuse(error: &clap::Error) -> ExitCode {
    let mut arguments = env::args_os().map(|it| it.to_string_lossy().into_owned());
    if !error.use_stderr() || arguments.all(|it| printable(&it) == it) {
        error.exit();
    }
    exit::status(Err(exit::usage(error.to_string().trim_start_matches("error: "))))
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    // Only with this hint does bash go into folders and quote spaces.
    let hinted =
        |arg: Arg| match arg.get_value_hint() == ValueHint::AnyPath || arg.get_id() == "tensors" {
            true => arg.value_hint(ValueHint::FilePath),
            false => arg,
        };
    let mut grammar = grammar().mut_subcommands(|command| command.mut_args(hinted));
    clap_complete::generate(shell, &mut grammar, "shrew", &mut script);
    // With two colons, zsh takes all that follows a list of files for more of them, flags too.
    let script = String::from_utf8(script)?.replace("\n'*::", "\n'*:");
    Ok(io::stdout().write_all(script.as_bytes())?)
}
