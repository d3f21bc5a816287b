//! The `key: value` pairs of a call, a parameter or a block of settings. A key that nothing asks
//! for is an error, so a misspelt one never falls back to a default.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::place::{At, Place};
use super::syntax::Name;
use super::value::{FromValue, Value};
use crate::formats::wording::suggestion;

#[derive(Clone)]
pub struct Options {
    given: Vec<(Name, Value)>,
    asked: Vec<&'static str>,
}

impl Options {
    pub fn new(given: Vec<(Name, Value)>) -> Self {
        Self { given, asked: vec![] }
    }

    pub fn get<T: FromValue>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.get_with(key, Ok)
    }

    /// Errors from `convert` point at the key.
    pub fn get_with<T: FromValue, U>(
        &mut self,
        key: &'static str,
        convert: impl FnOnce(T) -> Result<U>,
    ) -> Result<Option<U>> {
        self.asked.push(key);
        let mut found = self.given.iter().filter(|(name, _)| name.text == key);
        let Some((name, value)) = found.next() else { return Ok(None) };
        if let Some((again, _)) = found.next() {
            return Err(again.place.error(format_args!("`{key}` is given twice")));
        }
        value.to().and_then(convert).with_context(|| format!("`{key}`")).at(&name.place).map(Some)
    }

    /// A number within `bounds`.
    pub fn number(&mut self, key: &'static str, bounds: Bounds) -> Result<Option<f64>> {
        self.get_with(key, |number: f64| {
            let (allowed, wanted) = match bounds {
                Bounds::Positive => (number > 0.0, "above 0"),
                Bounds::NotNegative => (number >= 0.0, "0 or more"),
                Bounds::Fraction => ((0.0..1.0).contains(&number), "at least 0 and below 1"),
            };
            ensure!(allowed, "it must be {wanted}, but is {number}");
            Ok(number)
        })
    }

    /// An integer of 1 or more.
    pub fn count(&mut self, key: &'static str) -> Result<Option<usize>> {
        self.get_with(key, |count: i64| {
            ensure!(count >= 1, "it must be 1 or more, but is {count}");
            Ok(count as usize)
        })
    }

    /// One of the strings in `choices`, in any case.
    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>> {
        self.get_with(key, |word: String| {
            let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
            match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word)) {
                Some((_, choice)) => Ok(*choice),
                None => bail!("{word:?} is not supported; use {}", names.join(", ")),
            }
        })
    }

    /// All that have not been asked for.
    pub fn take_rest<U>(&mut self, convert: fn(&Value) -> Result<U>) -> Result<Vec<(String, U)>> {
        let (mut rest, mut seen) = (Vec::new(), HashSet::new());
        for (Name { text, place }, value) in
            self.given.extract_if(.., |(name, _)| !self.asked.contains(&&*name.text))
        {
            if !seen.insert(text.clone()) {
                return Err(place.error(format_args!("`{text}` is given twice")));
            }
            rest.push((
                text.to_string(),
                convert(&value).with_context(|| format!("`{text}`")).at(&place)?,
            ));
        }
        Ok(rest)
    }

    pub fn place(&self, key: &str) -> Option<&Place> {
        self.given.iter().find(|(name, _)| name.text == key).map(|(name, _)| &name.place)
    }

    /// Fails if `owner` was given a key that it never asked for.
    pub fn finish(&self, owner: &str) -> Result<()> {
        let mut names = self.given.iter().map(|(name, _)| name);
        let Some(Name { text, place }) = names.find(|name| !self.asked.contains(&&*name.text))
        else {
            return Ok(());
        };
        let mut hint = suggestion(text, &self.asked);
        if hint.is_empty() && !self.asked.is_empty() {
            hint = format!("; it takes `{}`", self.asked.join("`, `"));
        }
        Err(place.error(format_args!("`{owner}` has no option `{text}`{hint}")))
    }
}

#[derive(Clone, Copy)]
pub enum Bounds {
    Positive,
    NotNegative,
    Fraction,
}
