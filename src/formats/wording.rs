//! Phrases that many messages share.

use std::fmt::Display;
use std::fs;
use std::path::Path;

/// How many of a list a message names.
const MAX_NAMED: usize = 3;

/// `"a", "b", "c" and 4 more`.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    // The last name takes little more room than `and 1 more`.
    let count = if names.len() == MAX_NAMED + 1 { names.len() } else { MAX_NAMED };
    let named =
        Vec::from_iter(names.iter().take(count).map(|it| format!("{:?}", it.as_ref()))).join(", ");
    match names.len().saturating_sub(count) {
        0 => named,
        rest => format!("{named} and {rest} more"),
    }
}

/// The end of a message that offers the candidate most like `word`, or nothing if none is close.
pub fn suggestion(word: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    nearest(word, candidates).map(offer).unwrap_or_default()
}

/// The same for a path that leads nowhere, of the files beside it and of `others`.
pub fn suggestion_for_path(path: &Path, others: &[&str]) -> String {
    let folder = path.parent().filter(|it| *it != "").unwrap_or(".".as_ref());
    let beside = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = beside.filter_map(|it| it.file_name().into_string().ok());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let best = nearest(&name, names.chain(others.iter().map(|&it| it.into())));
    best.map(|it| offer(path.with_file_name(it).display())).unwrap_or_default()
}

fn offer(best: impl Display) -> String {
    format!("; did you mean `{best}`?")
}

fn nearest(word: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
    let lower = word.to_lowercase();
    let scored = candidates.into_iter().map(|candidate| {
        let candidate = candidate.as_ref();
        (strsim::osa_distance(&lower, &candidate.to_lowercase()), candidate.to_string())
    });
    scored.min().filter(|(edits, _)| *edits <= (word.len() + 1) / 3).map(|(_, best)| best)
}
