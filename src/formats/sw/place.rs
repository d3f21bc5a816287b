//! Places in a source file, and the errors and warnings that point at them.

use std::fmt::{self, Display};
use std::sync::Arc;

use anyhow::{Error, Result};

/// How many characters of a long line are shown on each side of the caret.
const SHOWN_AROUND: usize = 100;
const MAX_WARNINGS: usize = 100;

pub struct File {
    pub name: String,
    pub text: String,
}

#[derive(Clone)]
pub struct Place {
    pub file: Arc<File>,
    pub offset_bytes: usize,
}

/// An error that already says where it is.
#[derive(Debug)]
struct Placed(String);

impl Place {
    /// `file:line:col: message`, then the line, and a caret under the place.
    pub fn error(&self, message: impl Display) -> Error {
        let (before, after) = self.line_halves();
        let skipped = before.chars().count().saturating_sub(SHOWN_AROUND);
        let before = printable(before.chars().skip(skipped));
        let after = printable(after.chars().take(SHOWN_AROUND));
        let indent = " ".repeat(before.chars().count());
        Placed(format!("{}\n  {before}{after}\n  {indent}^", self.headline(message))).into()
    }

    fn headline(&self, message: impl Display) -> String {
        let line = self.file.text[..self.offset_bytes].matches('\n').count() + 1;
        let column = self.line_halves().0.chars().count() + 1;
        printable(format!("{}:{line}:{column}: {message}", self.file.name).chars())
    }

    fn line_halves(&self) -> (&str, &str) {
        let (before, after) = self.file.text.split_at(self.offset_bytes);
        (before.rsplit('\n').next().unwrap_or(""), after.lines().next().unwrap_or(""))
    }
}

/// Keeps a file's control characters from reaching the terminal.
fn printable(text: impl Iterator<Item = char>) -> String {
    let shown = text.map(|c| match c {
        '\t' => "    ".to_string(),
        _ if c.is_control() => c.escape_debug().to_string(),
        _ => c.to_string(),
    });
    shown.collect()
}

impl Display for Placed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Placed {}

/// A copy of an error that has been given its place.
pub fn repeated(error: &Error) -> Error {
    Placed(error.to_string()).into()
}

pub trait At<T> {
    /// Points an error at `place`, unless it already points somewhere more precise.
    fn at(self, place: &Place) -> Result<T>;
}

impl<T> At<T> for Result<T> {
    fn at(self, place: &Place) -> Result<T> {
        self.map_err(|error| match error.downcast::<Placed>() {
            Ok(placed) => placed.into(),
            Err(error) => place.error(format_args!("{error:#}")),
        })
    }
}

/// Each message is kept once, with the first place that gave rise to it.
#[derive(Clone, Default)]
pub struct Warnings(Vec<(Place, String)>);

impl Warnings {
    pub fn add(&mut self, place: &Place, message: impl Into<String>) {
        let message = message.into();
        if self.0.len() < MAX_WARNINGS && self.0.iter().all(|(_, seen)| *seen != message) {
            self.0.push((place.clone(), message));
        }
    }

    pub fn into_lines(mut self) -> Vec<String> {
        self.0.sort_by_key(|(place, _)| (place.file.name.clone(), place.offset_bytes));
        self.0.iter().map(|(place, message)| place.headline(message)).collect()
    }
}
