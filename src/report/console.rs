//! Messages on standard error.

use std::io::{self, Write};

use console::{StyledObject, Term, style};

use super::text::{printable, wrapped};

pub struct Console {
    is_quiet: bool,
    /// Another process says all that this one would.
    is_muted: bool,
    warnings: Vec<String>,
}

impl Console {
    pub fn new(is_quiet: bool) -> Self {
        Self { is_quiet, is_muted: false, warnings: Vec::new() }
    }

    pub fn muted() -> Self {
        Self { is_muted: true, ..Self::new(true) }
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    pub fn note(&self, message: &str) {
        if !self.is_quiet {
            say(style(""), message);
        }
    }

    pub fn warn(&mut self, message: impl Into<String>) {
        let message = message.into();
        if !self.is_muted {
            say(style("warning: ").yellow().bold(), &message);
        }
        self.warnings.push(message);
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

pub fn error(error: &anyhow::Error) {
    say(style("error: ").red().bold(), &format!("{error:#}"));
}

/// That of standard error, if it is a terminal.
pub fn terminal_width() -> Option<usize> {
    Term::stderr().size_checked().map(|(_, columns)| columns.into())
}

fn say(kind: StyledObject<&str>, message: &str) {
    let mut lines = message.lines().map(printable);
    // Only the first is prose: the others may be a plot, or source text with a mark under it.
    let first = format!("{}{}", kind.for_stderr(), lines.next().unwrap_or_default());
    let first = wrapped(&first, terminal_width());
    // They are indented, so that a line break in a name cannot start a message of its own.
    let text = lines.fold(first, |text, line| format!("{text}\n  {line}"));
    // There is nowhere left to report a failure to write here.
    let _ = writeln!(io::stderr(), "{text}");
}
