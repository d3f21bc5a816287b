//! Phrases that many messages share.

/// How many of a list a message names.
const MAX_NAMED: usize = 3;

/// `"a", "b", "c" and 4 more`.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    let named = Vec::from_iter(names.iter().take(MAX_NAMED).map(|it| format!("{:?}", it.as_ref())))
        .join(", ");
    match names.len().saturating_sub(MAX_NAMED) {
        0 => named,
        rest => format!("{named} and {rest} more"),
    }
}
