//! Finds the table in a text that a spreadsheet or a program has saved: its separator and its rows.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};

use super::numbers::{Mark, Number, is_missing};
use super::start::{self, commonest, filled};
use crate::data::spelling;
use crate::data::text_file::{decode, read_limited};
use crate::formats::wording::some_of;

/// In the order that settles a tie: a comma may also be inside a number.
const SEPARATORS: [u8; 4] = [b'\t', b';', b',', b'|'];
/// The rows that show what shape the table has.
const PROBED_ROWS: usize = 200;
const MAX_COLUMNS: usize = 1 << 16;
/// The empty cells that fill short rows take memory, though they take no room in the file.
const MAX_FILLED_CELLS: usize = if cfg!(test) { 1 << 12 } else { 1 << 27 };
const SUMMARIES: [&str; 8] =
    ["total", "totals", "grand total", "sum", "average", "mean", "summe", "gesamt"];

pub struct Sheet {
    /// Those of the columns. Without a header they are their numbers, from 1.
    pub names: Vec<String>,
    /// The columns, by the [plain](spelling::plain) spelling of their names.
    columns: HashMap<String, Vec<usize>>,
    pub has_header: bool,
    pub separator: u8,
    /// The decimal mark of the cells that leave no doubt, if they agree.
    pub(super) mark: Option<Mark>,
    /// By column, since that is how they are gone through.
    cells: Vec<Cells>,
    /// On which each row starts.
    pub lines: Vec<u64>,
    /// Those of the rows that were left out, since they only sum up the others.
    pub(super) summaries: Vec<u64>,
    pub has_byte_order_mark: bool,
}

/// Those of one column, end to end, and where each ends.
#[derive(Clone, Default)]
struct Cells {
    text: String,
    ends: Vec<u32>,
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut settings = ReaderBuilder::new();
    let reader = settings
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    reader.into_records().filter(|it| !it.as_ref().is_ok_and(|it| filled(it) == 0))
}

/// Whether `cell` holds what look like rows, and its quote in `source` does not end with it.
fn takes_in_rows(cell: &str, source: &str, separator: u8, width: usize) -> bool {
    let is_row = |line: &&str| line.split(separator as char).count() >= width.max(2);
    if !cell.contains('\n') || cell.lines().filter(is_row).count() < 2 {
        return false;
    }
    let after = source.split_once(&format!("\"{}\"", cell.replace('"', "\"\"")));
    !after.is_some_and(|it| it.1.bytes().next().is_none_or(|it| it == separator || it == b'\n'))
}

/// The one that cuts the most rows into the same number of cells.
fn separator_of(text: &str) -> u8 {
    let evenness = |&separator: &u8| {
        let (width, rows) =
            commonest(records(text, separator).take(PROBED_ROWS).flatten().map(|it| it.len()));
        if width > 1 { rows } else { 0 }
    };
    // One column of numbers with decimal commas must stay one, under a header that has none.
    let best = SEPARATORS.into_iter().rev().max_by_key(evenness).unwrap_or(b',');
    let first = records(text, best).flatten().next();
    let is_one_column = first.is_some_and(|it| it.len() == 1)
        && text
            .lines()
            .skip(1)
            .take(PROBED_ROWS)
            .all(|it| is_missing(it) || Number::parse(it).is_some());
    if evenness(&best) == 0 || is_one_column { b';' } else { best }
}

impl Sheet {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_limited(path)?;
        let (has_byte_order_mark, text) =
            (encoding_rs::Encoding::for_bom(&bytes).is_some(), decode(&bytes)?);
        drop(bytes);
        Ok(Self { has_byte_order_mark, ..Self::parse(&text)? })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let (separator, body, skipped) = match text.as_bytes() {
            // Excel's own way to say it.
            [b's', b'e', b'p', b'=', separator, b'\n', ..] => (*separator, &text[6..], 1),
            _ => (separator_of(text), text, 0),
        };
        let probes = records(body, separator).take(PROBED_ROWS).collect::<Result<Vec<_>, _>>()?;
        let (first, has_header) = start::find(&probes).context("it holds no table")?;
        let width =
            probes[first].len().max(commonest(probes[first..].iter().map(StringRecord::len)).0);
        ensure!(
            width <= MAX_COLUMNS,
            "it has {width} columns, which is over the limit of {MAX_COLUMNS}"
        );

        let mut sheet = Self {
            names: Vec::new(),
            columns: HashMap::new(),
            has_header,
            separator,
            mark: None,
            cells: vec![Cells::default(); width],
            lines: Vec::new(),
            summaries: Vec::new(),
            has_byte_order_mark: false,
        };
        let mut header = Vec::from_iter(
            probes[first]
                .iter()
                .take(if has_header { width } else { 0 })
                .map(|it| it.trim().to_owned()),
        );
        if has_header
            && header.len() + 1 == width
            && start::has_row_names(&probes[first + 1..], width)
        {
            header.insert(0, String::new());
        }
        let mut filled_cells = 0;
        for record in records(body, separator).skip(first + usize::from(has_header)) {
            let record = record?;
            let start = record.position().map_or(0, |it| it.byte() as usize);
            let blank_lines = body[start..].bytes().take_while(|&it| it == b'\n').count();
            let line =
                skipped + record.position().map_or(0, csv::Position::line) + blank_lines as u64;
            if record.iter().skip(width).any(|it| !it.trim().is_empty()) {
                bail!(
                    "line {line} has {} cells, but the table has {width} columns; put quotes around a cell that holds {:?}",
                    record.len(),
                    separator as char
                );
            }
            if record.iter().any(|it| takes_in_rows(it, &body[start..], separator, width)) {
                bail!("line {line} opens a quote that takes in the rows after it; close it");
            }
            filled_cells += width.saturating_sub(record.len());
            ensure!(
                filled_cells <= MAX_FILLED_CELLS,
                "by line {line} its rows lack more than the limit of {MAX_FILLED_CELLS} cells; remove the columns that are not used"
            );
            let cells = record.iter().chain(std::iter::repeat(""));
            for (Cells { text, ends }, cell) in sheet.cells.iter_mut().zip(cells) {
                text.push_str(cell.trim());
                ends.push(text.len() as u32);
            }
            sheet.lines.push(line);
        }
        ensure!(!sheet.lines.is_empty(), "it has a header but no rows");
        header.resize(width, String::new());
        sheet.names = header
            .into_iter()
            .zip(1..)
            .map(|(name, number)| if name.is_empty() { format!("column {number}") } else { name })
            .collect();
        for (column, name) in sheet.names.iter().enumerate() {
            sheet.columns.entry(spelling::plain(name)).or_default().push(column);
        }
        sheet.drop_summaries();
        let marks =
            HashSet::<Mark>::from_iter((0..width).filter_map(|column| sheet.own_mark(column)));
        sheet.mark = marks.iter().next().copied().filter(|_| marks.len() == 1);
        Ok(sheet)
    }

    /// Last rows such as `Total`, unless that may be one of the categories in its column.
    fn drop_summaries(&mut self) {
        let is_summary = |row: usize| {
            let column = (0..self.names.len()).find(|&it| !self.cell(row, it).is_empty());
            column.is_some_and(|column| {
                let (cell, mut seen) = (self.cell(row, column), HashSet::new());
                SUMMARIES.contains(&cell.to_lowercase().trim_end_matches(':'))
                    && self
                        .cells(column)
                        .take(row + 1)
                        .filter(|it| start::is_word(it))
                        .all(|it| seen.insert(it))
            })
        };
        let count = (3..self.rows()).rev().take_while(|&it| is_summary(it)).count();
        self.summaries = self.lines.split_off(self.rows() - count);
    }

    pub fn has_decimal_commas(&self) -> bool {
        self.mark == Some(Mark::Comma)
    }

    pub fn rows(&self) -> usize {
        self.lines.len()
    }

    pub fn cell(&self, row: usize, column: usize) -> &str {
        let Cells { text, ends } = &self.cells[column];
        &text[row.checked_sub(1).map_or(0, |it| ends[it] as usize)..ends[row] as usize]
    }

    pub fn cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        (0..self.rows()).map(move |row| self.cell(row, column))
    }

    /// That of the first cell which leaves no doubt.
    pub(super) fn own_mark(&self, column: usize) -> Option<Mark> {
        self.cells(column)
            .filter(|it| it.contains(['.', ',']))
            .find_map(|it| Number::parse(it)?.mark())
    }

    /// An exact match hides the others.
    fn named(&self, name: &str) -> Vec<usize> {
        let name = name.trim();
        let alike = self.columns.get(&spelling::plain(name)).cloned().unwrap_or_default();
        let exact = Vec::from_iter(alike.iter().copied().filter(|&it| self.names[it] == name));
        if exact.is_empty() { alike } else { exact }
    }

    /// Of the one column that has this name, or failing any, has it in another case.
    pub fn position(&self, name: &str) -> Option<usize> {
        if let [only] = self.named(name)[..] { Some(only) } else { None }
    }

    /// The same, or why there is none.
    pub fn find(&self, name: &str) -> Result<usize> {
        match self.named(name)[..] {
            [only] => Ok(only),
            [_, ..] => bail!("it has several columns named {name:?}; give each a name of its own"),
            [] if !self.has_header => bail!(
                "it has no column {name:?}, since it has no header; add a first row that names the columns"
            ),
            [] => {
                let mut names = self.names.clone();
                names.sort_by_cached_key(|it| strsim::levenshtein(it, name));
                bail!("it has no column {name:?}; it has {}", some_of(&names))
            }
        }
    }
}
