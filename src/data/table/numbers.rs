//! Numbers as spreadsheets show them: `1,234.5`, `1.234,5`, `1 234,5`, `12%`, `$5`, `(5)`.

use smallvec::SmallVec;

/// What stands between the whole part and the fraction. The other one groups thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mark {
    Point,
    Comma,
}

const MISSING: [&str; 15] = [
    "", "na", "n/a", "nan", "null", "none", "?", "-", "–", ".", "#n/a", "#div/0!", "#value!",
    "#num!", "#nv",
];
const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];
/// These only ever group thousands.
const SPACERS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|it| cell.eq_ignore_ascii_case(it))
}

/// What a cell is worth under each mark. At least one gives a number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    point: Option<f64>,
    comma: Option<f64>,
}

impl Number {
    pub fn parse(cell: &str) -> Option<Self> {
        let cell = cell.trim();
        if let Ok(plain) = cell.parse::<f64>() {
            // Nearly every cell is so plain, and its point can group thousands only before three digits.
            let fraction = cell.bytes().skip_while(|&it| it != b'.').skip(1);
            let is_whole = !cell.contains('.');
            if is_whole || fraction.take_while(u8::is_ascii_digit).count() != 3 {
                let number = Self { point: Some(plain), comma: is_whole.then_some(plain) };
                return plain.is_finite().then_some(number);
            }
        }
        // The accounting format has the currency outside its brackets, and a dash for zero.
        if cell.contains(CURRENCIES) && ["-", "–"].contains(&bare(cell)) {
            return Some(Self { point: Some(0.0), comma: Some(0.0) });
        }
        let owed = bare(cell).strip_prefix('(').and_then(|it| it.strip_suffix(')'));
        let text = bare(owed.unwrap_or(cell));
        let (sign, text) = match text.strip_prefix(['-', '−']) {
            Some(rest) => (-1.0, bare(rest)),
            None => (
                if owed.is_some() { -1.0 } else { 1.0 },
                bare(text.strip_prefix('+').unwrap_or(text)),
            ),
        };
        let (divisor, text) =
            text.strip_suffix('%').map_or((1.0, text), |rest| (100.0, rest.trim_end()));
        let [point, comma] =
            [['.', ','], [',', '.']].map(|marks| Some(sign * unsigned(text, marks)? / divisor));
        point.or(comma).map(|_| Self { point, comma })
    }

    /// The only one under which it is a number.
    pub fn mark(self) -> Option<Mark> {
        match (self.point, self.comma) {
            (Some(_), None) => Some(Mark::Point),
            (None, Some(_)) => Some(Mark::Comma),
            _ => None,
        }
    }

    /// `None` if that depends on the mark, and none is `known`.
    pub fn value(self, known: Option<Mark>) -> Option<f64> {
        match self.mark().or(known) {
            Some(Mark::Point) => self.point,
            Some(Mark::Comma) => self.comma,
            None => self.point.filter(|_| self.point == self.comma),
        }
    }
}

fn bare(text: &str) -> &str {
    text.trim_matches(|it: char| it.is_whitespace() || CURRENCIES.contains(&it))
}

fn unsigned(text: &str, [decimal, grouping]: [char; 2]) -> Option<f64> {
    let (whole, rest) = text.split_at(text.find([decimal, 'e', 'E']).unwrap_or(text.len()));
    let mut groups = whole.split(|it| it == grouping || SPACERS.contains(&it));
    let first = groups.next()?;
    let may_lead =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && !rest.contains(['e', 'E']);
    let mut plain = SmallVec::<[u8; 32]>::from_slice(first.as_bytes());
    for group in groups {
        (may_lead && group.len() == 3).then(|| plain.extend_from_slice(group.as_bytes()))?;
    }
    (plain.iter().all(u8::is_ascii_digit) && !rest.contains(grouping)).then_some(())?;
    plain.extend(rest.bytes().map(|it| if char::from(it) == decimal { b'.' } else { it }));
    str::from_utf8(&plain).ok()?.parse().ok().filter(|it: &f64| it.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_that_leaves_no_doubt_needs_no_mark() {
        for (cell, expected) in [
            ("12", 12.0),
            ("-1.5", -1.5),
            ("−1,5", -1.5),
            ("1,234.5", 1234.5),
            ("1.234,5", 1234.5),
            ("1 234,5", 1234.5),
            ("1'234.5", 1234.5),
            ("1,234,567", 1234567.0),
            ("0,125", 0.125),
            (".5", 0.5),
            ("1,5E-3", 0.0015),
            ("2e3", 2000.0),
            ("1.250e+01", 12.5),
            ("1,250E+01", 12.5),
            ("12,5 %", 0.125),
            ("-$5.25", -5.25),
            ("5,25 €", 5.25),
            ("($5)", -5.0),
            (" $ (1,294.26)", -1294.26),
            (" $ -   ", 0.0),
            ("-   €", 0.0),
            ("1234.567", 1234.567),
        ] {
            assert_eq!(Number::parse(cell).and_then(|it| it.value(None)), Some(expected), "{cell}");
        }
        for cell in
            ["", "inf", "NaN", "1e999", "1.2.3", "12 34", "2024-01-05", "e5", "5 kg", "--5", "$"]
        {
            assert_eq!(Number::parse(cell), None, "{cell}");
        }
        for (cell, point, comma) in [("1,234", 1234.0, 1.234), ("-1.234", -1.234, -1234.0)] {
            let doubtful = Number::parse(cell).unwrap();
            assert_eq!(
                [None, Some(Mark::Point), Some(Mark::Comma)].map(|it| doubtful.value(it)),
                [None, Some(point), Some(comma)]
            );
        }
    }
}
