//! A command's results, which it gives both as text and as JSON. One of the two is printed.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use console::Term;
use serde::Serialize;

use super::Console;
use super::text::printable_json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Text,
    Json,
    /// Another process gives them.
    Neither,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    /// For when a model goes to standard output.
    Stderr,
}

pub struct Results {
    pub form: Form,
    pub stream: Stream,
    pub device: String,
    pub threads: usize,
    /// The JSON so far, if it is to be saved too.
    pub transcript: Option<Vec<u8>>,
}

#[derive(Serialize)]
struct Document<'a, T> {
    #[serde(flatten)]
    body: T,
    device: &'a str,
    threads: usize,
    warnings: &'a [String],
}

impl Results {
    pub fn is_terminal(&self) -> bool {
        match self.stream {
            Stream::Stdout => io::stdout().is_terminal(),
            Stream::Stderr => io::stderr().is_terminal(),
        }
    }

    /// The columns of the terminal that the results go to, if they go to one.
    pub fn width(&self) -> Option<usize> {
        let stream = if self.stream == Stream::Stdout { Term::stdout() } else { Term::stderr() };
        self.is_terminal().then(|| stream.size().1.into())
    }

    /// Users' text in `line` must have been made [printable](super::text::printable).
    pub fn text(&self, line: &str) -> Result<()> {
        if self.form == Form::Text { self.print(line) } else { Ok(()) }
    }

    /// The same, of a text that goes on.
    pub fn piece(&self, text: &str) -> Result<()> {
        let (mut out, text) = (io::stdout(), if self.form == Form::Text { text } else { "" });
        out.write_all(text.as_bytes())
            .and_then(|()| out.flush())
            .context("cannot print the results")
    }

    /// One line, with the fields that every document has.
    pub fn json(&mut self, console: &Console, body: impl Serialize) -> Result<()> {
        let Self { device, threads, .. } = self;
        let document = Document { body, device, threads: *threads, warnings: console.warnings() };
        if self.form != Form::Json && self.transcript.is_none() {
            return Ok(());
        }
        let line = printable_json(&serde_json::to_string(&document)?);
        if let Some(transcript) = &mut self.transcript {
            writeln!(transcript, "{line}")?;
        }
        if self.form == Form::Json { self.print(&line) } else { Ok(()) }
    }

    fn print(&self, line: &str) -> Result<()> {
        match self.stream {
            Stream::Stdout => writeln!(io::stdout(), "{line}"),
            Stream::Stderr => writeln!(io::stderr(), "{line}"),
        }
        .context("cannot print the results")
    }
}
