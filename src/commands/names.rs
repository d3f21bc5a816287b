//! Flags that pick and change the names of tensors.

use std::collections::BTreeSet;
use std::slice;

use anyhow::{Result, bail};
use globset::GlobBuilder;

use super::exit::usage;
use crate::model::{Entry, Stored};
use crate::runtime::graph::Graph;

/// `OLD=NEW`.
#[derive(Clone)]
pub struct Renaming {
    old: String,
    new: String,
}

impl Renaming {
    pub fn parse(text: &str) -> Result<Self, String> {
        let pair = text.split_once('=').filter(|(old, new)| {
            let [old_stars, new_stars] = [old, new].map(|it| it.matches('*').count());
            !old.is_empty() && old_stars <= 1 && new_stars <= old_stars
        });
        let (old, new) = pair.ok_or(
            "write OLD=NEW, as in `gamma=weight` or `module.*=*`, with at most one * on each side",
        )?;
        Ok(Self { old: old.into(), new: new.into() })
    }

    /// With a `*`, it must match the whole name; without, it is replaced wherever it stands.
    fn of(&self, name: &str) -> Option<String> {
        match self.old.split_once('*') {
            Some((start, end)) => {
                Some(self.new.replace('*', name.strip_prefix(start)?.strip_suffix(end)?))
            }
            None => name.contains(&self.old).then(|| name.replace(&self.old, &self.new)),
        }
    }

    pub fn apply(&self, model: &mut Stored) -> Result<()> {
        if !model.entries.keys().any(|name| self.of(name).is_some()) {
            bail!("--rename {:?} matches no tensor; {}", self.old, nearest(model, &self.old));
        }
        model.rename(|name| self.of(name).unwrap_or_else(|| name.into()))
    }
}

fn nearest(model: &Stored, name: &str) -> String {
    // What a last `*` stands for is no mistake.
    let (name, length) =
        name.strip_suffix('*').map_or((name, usize::MAX), |it| (it, it.chars().count()));
    let distance =
        |it: &str| strsim::levenshtein(&String::from_iter(it.chars().take(length)), name);
    match model.entries.keys().min_by_key(|it| (!it.contains(name), distance(it))) {
        Some(nearest) => {
            format!("the nearest is {nearest:?}, and `shrew inspect --json` lists all")
        }
        None => "it has none".into(),
    }
}

pub fn find<'a>(model: &'a Stored, name: &str) -> Result<&'a Entry> {
    let Some(entry) = model.entries.get(name) else {
        bail!("there is no tensor {name:?}; {}", nearest(model, name))
    };
    Ok(entry)
}

/// The tensors that `globs` match, or that are read by a node that they match. A glob that starts
/// with `!` takes tensors away again.
pub fn matching(model: &Stored, flag: &str, globs: &[String]) -> Result<BTreeSet<String>> {
    let starts_full = globs.first().is_none_or(|it| it.starts_with('!'));
    let mut chosen = BTreeSet::from_iter(model.entries.keys().filter(|_| starts_full).cloned());
    for given in globs {
        let pattern = given.strip_prefix('!').unwrap_or(given);
        let glob =
            GlobBuilder::new(pattern).backslash_escape(true).build().map(|it| it.compile_matcher());
        if let Some(cause) = glob.as_ref().err().filter(|_| !model.entries.contains_key(pattern)) {
            return Err(usage(format!("{flag}: {cause}")));
        }
        let matches =
            |name: &str| name == pattern || glob.as_ref().is_ok_and(|it| it.is_match(name));
        let nodes = model.graph.iter().flat_map(Graph::all_nodes).filter(|it| matches(it.label()));
        let read = nodes.flat_map(|it| &it.inputs).filter(|it| model.entries.contains_key(*it));
        let found =
            BTreeSet::from_iter(model.entries.keys().filter(|it| matches(it)).chain(read).cloned());
        if found.is_empty() {
            // An exporter often puts the name of a wrapper in front.
            let wider = [format!("*{pattern}"), format!("*{pattern}*")].into_iter();
            let mut wider = wider.filter(|_| !pattern.starts_with('*'));
            if let Some(it) = wider.find(|it| matching(model, flag, slice::from_ref(it)).is_ok()) {
                bail!("{flag} {given:?} matches no whole name; try {it:?}");
            }
            bail!("{flag} {given:?} matches no tensor; {}", nearest(model, pattern));
        }
        chosen = if pattern == given { &chosen | &found } else { &chosen - &found };
    }
    Ok(chosen)
}
