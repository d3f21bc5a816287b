//! Cells of a table that a spreadsheet will open.

/// The same marks in their full-width forms start a formula in East Asian locales.
const FORMULA_STARTS: [char; 10] = ['=', '+', '-', '@', '\t', '\r', '＝', '＋', '－', '＠'];
const SEPARATORS: [char; 3] = [',', ';', '\t'];

/// A text that starts as a formula does gets an apostrophe before it. So does each part of it that
/// would be a cell, if the file were opened with another separator than its own.
pub fn inert(cell: &str, separator: u8) -> String {
    let is_foreign = |it| SEPARATORS.contains(&it) && it != char::from(separator);
    let parts = cell.split_inclusive(is_foreign).map(|part| {
        let text = part.strip_suffix(is_foreign).unwrap_or(part);
        let is_formula = part.starts_with(FORMULA_STARTS) && !is_signed_number(text);
        if is_formula { format!("'{part}") } else { part.into() }
    });
    parts.collect()
}

/// A sign alone counts too, as the usual mark of a missing number.
fn is_signed_number(text: &str) -> bool {
    let Some(rest) = text.strip_prefix(['+', '-']) else { return false };
    let is_written_out = |it: char| it.is_ascii_digit() || ".,% $€£¥₹\u{a0}\u{202f}".contains(it);
    rest.chars().all(is_written_out) || text.replace(',', ".").parse().is_ok_and(f64::is_finite)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_stay_and_formulas_become_text() {
        for cell in ["-1.5", "+3", "-1,234.5", "-2e-3", "-12%", "-$5", "-", "a=b", "x,-y", "1;-2"] {
            assert_eq!(inert(cell, b','), cell);
        }
        for cell in ["=1+1", "@SUM(A1)", "-E1", "+1-555-0100", "-2+3", "＝1", "\r=1", "-inf"] {
            assert_eq!(inert(cell, b','), format!("'{cell}"));
        }
        assert_eq!(inert("a;=1+1", b','), "a;'=1+1");
        assert_eq!(inert("-1,5e-3", b';'), "-1,5e-3");
    }
}
