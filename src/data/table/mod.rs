//! Tables: CSV and TSV files, and how their rows become a model's input.

mod fit;
mod numbers;
pub mod sentences;
mod sheet;
mod start;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
pub use fit::{Wishes, classes, features, measure_target, target};
use numbers::{Mark, Number, is_missing};
pub use sheet::Sheet;

use super::{Column, Dataset, Listener, Unit};
use crate::data::spelling;
use crate::formats::wording::some_of;
use crate::model::{Feature, Model, Scaled, TableEncoding, TableTarget};
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::tensor::Tensor;

/// 8 GiB of f32.
const MAX_VALUES: usize = 1 << 31;
/// Its square still fits f32.
const MAX_SIZE: f64 = 1e18;

impl Sheet {
    /// The mark under which a column's cells come nearest to the size that a model knows, if they
    /// leave it open.
    fn likeliest_mark(&self, column: usize, Scaled { mean, std, .. }: &Scaled) -> Option<Mark> {
        self.own_mark(column).or(self.mark).is_none().then_some(())?;
        let is_open =
            |cell: &&str| cell.contains(',') || (self.separator == b';' && cell.contains('.'));
        let open = Vec::from_iter(self.cells(column).filter(is_open).filter_map(Number::parse));
        let distance = |mark| -> f64 {
            let values = open.iter().filter_map(|it| it.value(Some(mark)));
            values.map(|it| (it.abs() / mean.hypot(*std)).ln().abs()).sum()
        };
        let is_point = distance(Mark::Point) < distance(Mark::Comma);
        (!open.is_empty()).then_some(if is_point { Mark::Point } else { Mark::Comma })
    }

    /// For each row, `None` if its cell is empty.
    fn numbers(
        &self,
        column: usize,
        likeliest: Option<Mark>,
    ) -> impl Iterator<Item = Result<Option<f64>>> {
        // Where a comma separates the cells, it is seldom a decimal mark too.
        let usual = (self.separator == b',').then_some(Mark::Point);
        let known = self.own_mark(column).or(self.mark).or(likeliest).or(usual);
        self.cells(column).zip(&self.lines).map(move |(cell, line)| {
            let place = || format!("line {line}, column {:?}", self.names[column]);
            let Some(number) = Number::parse(cell) else {
                ensure!(is_missing(cell), "{}: {cell:?} is not a number; correct it, or empty the cell", place());
                return Ok(None);
            };
            let usual = match self.separator {
                b';' => cell.contains(',').then_some(Mark::Comma),
                _ => cell.contains('.').then_some(Mark::Point),
            };
            let value = number.value(known.or(usual));
            value.map(Some).with_context(|| format!("{}: {cell:?} may have a decimal mark or a mark for thousands; save the numbers without grouping", place()))
        })
    }

    /// The rows that have a cell in each of these columns.
    pub fn answered(&self, target: &TableTarget) -> Result<Vec<usize>> {
        let columns =
            target.columns().into_iter().map(|it| self.find(it)).collect::<Result<Vec<_>>>()?;
        // Among words, `NA` and its like may be classes.
        let is_of_words = target.scales().is_empty() && !fit::is_numeric(self.cells(columns[0]));
        let has_answer = |cell: &str| {
            if is_of_words { !cell.is_empty() && cell != "?" } else { !is_missing(cell) }
        };
        let rows = Vec::from_iter(
            (0..self.rows())
                .filter(|&row| columns.iter().all(|&it| has_answer(self.cell(row, it)))),
        );
        ensure!(!rows.is_empty(), "no row has a value for {}", some_of(&target.columns()));
        Ok(rows)
    }
}

/// A category or a class, so that `1.0` is `1` however a program wrote it.
fn word(cell: &str) -> &str {
    let whole = cell
        .split_once(['.', ','])
        .filter(|(whole, rest)| whole.parse::<i64>().is_ok() && ["0", "00"].contains(rest));
    whole.map_or(cell, |it| it.0)
}

/// Whatever its case, since spreadsheets change that of `true` and people that of the rest.
fn category(cell: &str) -> String {
    spelling::plain(word(cell))
}

/// The model's input for each row of a sheet.
pub struct Encoded {
    /// `[rows, width]`.
    pub values: Tensor,
    /// Why a row could not be read, by its number.
    pub faults: HashMap<usize, String>,
}

impl Encoded {
    /// The values of these `rows`, unless one has a fault.
    fn sound(self, rows: &[usize]) -> Result<Tensor> {
        if let Some(fault) = rows.iter().find_map(|it| self.faults.get(it)) {
            bail!("{fault}");
        }
        if rows.len() < self.values.shape()[0] {
            Column::of(self.values).take(rows)
        } else {
            Ok(self.values)
        }
    }
}

pub fn encode(
    sheet: &Sheet,
    encoding: &TableEncoding,
    listener: &mut dyn Listener,
) -> Result<Encoded> {
    for line in &sheet.summaries {
        listener.warn(format!("line {line} sums up the others, and is left out"));
    }
    encode_columns(sheet, &encoding.features, listener)
}

fn encode_columns(
    sheet: &Sheet,
    features: &[Feature],
    listener: &mut dyn Listener,
) -> Result<Encoded> {
    let (rows, width) = (sheet.rows(), features.iter().map(Feature::width).sum());
    ensure!(
        rows.saturating_mul(width) <= MAX_VALUES,
        "{rows} rows of {width} values are over the limit of {MAX_VALUES} values"
    );
    let (mut values, mut faults, mut start) = (vec![0.0_f32; rows * width], HashMap::new(), 0);
    for feature in features {
        let column = sheet.find(feature.column())?;
        let places = values.chunks_mut(width).map(|row| &mut row[start..]);
        match feature {
            Feature::Number(scaled @ Scaled { column: name, mean, std }) => {
                let likeliest = sheet.likeliest_mark(column, scaled);
                if let Some(mark) = likeliest {
                    let mark = if mark == Mark::Point { "point" } else { "comma" };
                    listener.warn(format!("the numbers in {name:?} can be read in two ways; taking the {mark} as their decimal mark"));
                }
                for (row, (place, number)) in
                    places.zip(sheet.numbers(column, likeliest)).enumerate()
                {
                    match number.map(|it| it.map_or(0.0, |it| (it - mean) / std)) {
                        Ok(value) if value.abs() < MAX_SIZE => place[0] = value as f32,
                        Ok(_) => {
                            let cause = format!(
                                "line {}, column {name:?}: the number is too large",
                                sheet.lines[row]
                            );
                            faults.entry(row).or_insert(cause);
                        }
                        Err(cause) => drop(faults.entry(row).or_insert(cause.to_string())),
                    }
                }
            }
            Feature::Category { column: name, categories } => {
                let (codes, mut unknown) =
                    (HashMap::<_, _>::from_iter(categories.iter().zip(0..)), BTreeSet::new());
                for (place, cell) in places.zip(sheet.cells(column)) {
                    match codes.get(&category(cell)) {
                        Some(&code) => place[code] = 1.0,
                        None => unknown.extend(Some(cell).filter(|it| !it.is_empty())),
                    }
                }
                if !unknown.is_empty() {
                    listener.warn(format!("the model has not learnt these values of {name:?}, so they count as empty: {}", some_of(&Vec::from_iter(unknown))));
                }
            }
        }
        start += feature.width();
    }
    Ok(Encoded { values: Tensor::new(&[rows, width], values), faults })
}

/// `values`, in the shape and type in which a model with these `inputs` takes them.
pub fn as_input(values: &Tensor, encoding: &TableEncoding, inputs: &[ValueInfo]) -> Result<Column> {
    let [input] = inputs else {
        bail!("the model takes {} inputs, but a row is one", inputs.len())
    };
    let (width, sizes) = (encoding.width(), input.dims().iter().skip(1));
    let mut shape =
        Vec::from_iter(sizes.map(|it| if let Dim::Fixed(size) = it { *size } else { width }));
    shape.extend((input.shape.is_none()).then_some(width));
    if shape.iter().try_fold(1, |all: usize, &it| all.checked_mul(it)) != Some(width)
        || !input.dtype.is_float()
    {
        let parts = encoding.features.iter().map(|it| {
            if it.width() > 1 {
                format!("{} × {}", it.column(), it.width())
            } else {
                it.column().into()
            }
        });
        bail!(
            "the model takes {input}, but a row gives {width} numbers ({}); leave columns out with --ignore, or change the model",
            some_of(&Vec::from_iter(parts))
        );
    }
    shape.insert(0, values.shape()[0]);
    Ok(Column::Rows(values.reshaped(&shape), input.dtype))
}

fn warn_of_unanswered(
    sheet: &Sheet,
    answered: &[usize],
    targets: &[&str],
    listener: &mut dyn Listener,
) {
    if answered.len() < sheet.rows() {
        let (count, target) = (sheet.rows() - answered.len(), some_of(targets));
        listener.warn(format!(
            "the rows with no value for {target} are left out: {count} of {}",
            sheet.rows()
        ));
    }
}

/// The model's input for every row, whether it has a target or not.
pub fn inputs(
    sheet: &Sheet,
    encoding: &TableEncoding,
    inputs: &[ValueInfo],
    listener: &mut dyn Listener,
) -> Result<Tensor> {
    let rows = Vec::from_iter(0..sheet.rows());
    as_input(&encode(sheet, encoding, listener)?.sound(&rows)?, encoding, inputs)?.take(&rows)
}

/// Of the rows that have a target.
pub(super) fn dataset(
    sheet: &Sheet,
    model: &Model,
    listener: &mut dyn Listener,
) -> Result<Dataset> {
    let encoding =
        model.card.table.as_ref().context("it is a table, but the model was not trained on one")?;
    let rows = sheet.answered(&encoding.target)?;
    let values = encode(sheet, encoding, listener)?.sound(&rows)?;
    warn_of_unanswered(sheet, &rows, &encoding.target.columns(), listener);
    let (targets, classes) = match &encoding.target {
        TableTarget::Class(name) => {
            let (found, class_of_each) = classes(sheet, name, &rows)?;
            let numbers = found.in_model(&model.card)?;
            let targets = class_of_each.iter().map(|&it| numbers[it] as f32);
            (Tensor::new(&[rows.len()], targets.collect()), numbers.iter().max().map(|it| it + 1))
        }
        TableTarget::Numbers(scales) => {
            let features = Vec::from_iter(scales.iter().cloned().map(Feature::Number));
            (encode_columns(sheet, &features, listener)?.sound(&rows)?, None)
        }
    };
    let input = as_input(&values, encoding, &model.graph()?.inputs)?;
    Ok(Dataset { columns: vec![input, Column::of(targets)], unit: Unit::Row, classes })
}
