//! Names and numbers, as they are shown to people.

use textwrap::Options;
use textwrap::WordSplitter::NoHyphenation;

/// Escapes what a terminal would act on, or what would break a line or a column.
pub fn printable(text: &str) -> String {
    escaped(text, |it| it.escape_default().to_string())
}

/// The same of a JSON document, which keeps its meaning. Its writer escapes only ASCII's controls.
pub fn printable_json(json: &str) -> String {
    escaped(json, |it| format!("\\u{:04x}", u32::from(it)))
}

fn escaped(text: &str, escape: fn(char) -> String) -> String {
    let is_bidi_control = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().fold(String::new(), |mut shown, c| {
        match c.is_control() || is_bidi_control(c) {
            true => shown.push_str(&escape(c)),
            false => shown.push(c),
        }
        shown
    })
}

/// Breaks each line that is wider than a terminal's `width` between words, and keeps its indent.
pub fn wrapped(text: &str, width: Option<usize>) -> String {
    let Some(width) = width else { return text.into() };
    let lines = text.split('\n').map(|line| {
        let indent = " ".repeat((line.len() - line.trim_start().len()).clamp(2, width / 2 + 2));
        // A name or a flag that is broken can no longer be copied.
        let options = Options::new(width).break_words(false).word_splitter(NoHyphenation);
        textwrap::fill(line, options.subsequent_indent(&indent))
    });
    Vec::from_iter(lines).join("\n")
}

/// With a comma between thousands.
pub fn grouped(count: usize) -> String {
    indicatif::HumanCount(count as u64).to_string()
}

/// `1 epoch`, `1,200 epochs`.
pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{} {}", grouped(count), if count == 1 { one } else { many })
}

pub fn percent(fraction: f64) -> String {
    format!("{:.2}%", fraction * 100.0)
}

/// To four places, unless that would be too long for a column.
pub fn loss(value: f64) -> String {
    if value.abs() < 1e3 { format!("{value:.4}") } else { format!("{value:.2e}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_between_words_and_never_within_one() {
        let text = "    give --min-agreement\n\nor less than that";
        assert_eq!(
            wrapped(text, Some(12)),
            "    give\n    --min-agreement\n\nor less than\n  that"
        );
    }

    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(printable("a\tb\n\x1b[2J\u{9b}\u{202e}"), r"a\tb\n\u{1b}[2J\u{9b}\u{202e}");
        assert_eq!(printable(r"C:\sept 七's.png"), r"C:\sept 七's.png");
    }
}
