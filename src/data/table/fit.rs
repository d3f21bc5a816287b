//! Decides what each column of a table is for, and measures its scale.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, anyhow, bail, ensure};

use super::numbers::{Number, is_missing};
use super::{Sheet, category, word};
use crate::data::{Classes, Listener, spelling};
use crate::formats::wording::some_of;
use crate::model::{Feature, Scaled, TableTarget};

/// Without `--target`, a column of one of these names is the target, and else the last is.
const TARGET_NAMES: [&str; 3] = ["target", "label", "class"];
/// Whole numbers with no more values than this are classes.
const MAX_NUMBERED_CLASSES: usize = 20;
const MAX_CLASSES: usize = 10_000;
const MAX_CATEGORIES: usize = 256;
/// So few may well be kinds, such as the days on which batches were made.
const MAX_LEARNT_DATES: usize = 31;

pub struct Wishes<'a> {
    pub targets: &'a [String],
    pub ignored: &'a [String],
    pub categorical: &'a [String],
    /// If a loss says whether the target is numbers, or classes.
    pub wants_numbers: Option<bool>,
}

/// Whether a column is of numbers. A stray word among them is a mistake, not a category.
pub(super) fn is_numeric<'a>(cells: impl Iterator<Item = &'a str>) -> bool {
    let (mut numbers, mut words) = (0, 0);
    cells
        .filter(|it| !is_missing(it))
        .for_each(|it| *if Number::parse(it).is_some() { &mut numbers } else { &mut words } += 1);
    numbers > 4 * words
}

/// The scales of numbers are yet to be measured, by [`measure_target`].
pub fn target(sheet: &Sheet, wishes: &Wishes, listener: &mut dyn Listener) -> Result<TableTarget> {
    let mut columns = Vec::new();
    for given in wishes.targets {
        match sheet.find(given) {
            Err(_) if given.contains(',') => {
                columns.extend(given.split(',').map(|it| sheet.find(it)))
            }
            found => columns.push(found),
        }
    }
    let mut columns = columns.into_iter().collect::<Result<Vec<_>>>()?;
    if columns.is_empty() {
        // Stray remarks beside a table have no name.
        let used =
            (0..sheet.names.len()).filter(|&it| sheet.cells(it).any(|cell| !cell.is_empty()));
        let last = used.max_by_key(|&it| sheet.names[it] != format!("column {}", it + 1));
        let named = TARGET_NAMES.iter().find_map(|it| sheet.position(it));
        columns.extend(named.or(last));
        listener.note(format!(
            "Learning the column {:?}; name another with --target",
            sheet.names[columns[0]]
        ));
    }
    let name = sheet.names[columns[0]].clone();
    let looks_like_classes = |column: usize| {
        let values =
            HashSet::<&str>::from_iter(sheet.cells(column).filter(|it| !is_missing(it)).map(word));
        let are_few =
            values.len() <= MAX_NUMBERED_CLASSES && 2 * values.len() <= sheet.rows().max(4);
        !is_numeric(sheet.cells(column))
            || (are_few && values.iter().all(|it| it.parse::<i64>().is_ok()))
    };
    if columns.len() == 1
        && !wishes.wants_numbers.unwrap_or_else(|| !looks_like_classes(columns[0]))
    {
        if wishes.wants_numbers.is_none() && is_numeric(sheet.cells(columns[0])) {
            listener.note(format!(
                "Taking the values of {name:?} as classes; --loss mse takes them as quantities"
            ));
        }
        return Ok(TableTarget::Class(name));
    }
    ensure!(
        wishes.wants_numbers != Some(false),
        "only quantities can be learnt several at once; name one --target"
    );
    let unscaled =
        |&column: &usize| Scaled { column: sheet.names[column].clone(), mean: 0.0, std: 1.0 };
    Ok(TableTarget::Numbers(columns.iter().map(unscaled).collect()))
}

/// Those in the column `name`, each in its commonest spelling, and that of each of `rows`.
pub fn classes(sheet: &Sheet, name: &str, rows: &[usize]) -> Result<(Classes, Vec<usize>)> {
    let column = sheet.find(name)?;
    let (mut counts, mut names) = (BTreeMap::<&str, usize>::new(), BTreeMap::new());
    rows.iter().for_each(|&row| *counts.entry(word(sheet.cell(row, column))).or_default() += 1);
    for (&written, &count) in &counts {
        let best = names.entry(spelling::of_class(written)).or_insert((count, written));
        *best = (count, written).max(*best);
    }
    if names.len() > MAX_CLASSES {
        bail!(
            "{name:?} has {} different values, which is over the limit of {MAX_CLASSES} classes; name another --target",
            names.len()
        );
    }
    let classes = Classes::named(names.values().map(|it| it.1.into()));
    let numbers =
        BTreeMap::from_iter(classes.names.iter().map(|it| spelling::of_class(it)).zip(0..));
    let places =
        BTreeMap::from_iter(counts.into_keys().map(|it| (it, numbers[&spelling::of_class(it)])));
    let class_of_each = rows.iter().map(|&row| places[word(sheet.cell(row, column))]).collect();
    Ok((classes, class_of_each))
}

/// Chooses the features, and measures them on the `rows` that will be learnt from.
pub fn features(
    sheet: &Sheet,
    target: &TableTarget,
    rows: &[usize],
    wishes: &Wishes,
    listener: &mut dyn Listener,
) -> Result<Vec<Feature>> {
    let unused = wishes.ignored.iter().map(String::as_str).chain(target.columns());
    let unused = unused.map(|it| sheet.find(it)).collect::<Result<HashSet<_>>>()?;
    let categorical =
        wishes.categorical.iter().map(|it| sheet.find(it)).collect::<Result<Vec<_>>>()?;
    // Shuffled, each cell of a large table would miss the cache.
    let mut rows = rows.to_vec();
    rows.sort_unstable();
    let (mut features, mut left_out) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (column, name) in sheet.names.iter().enumerate().filter(|it| !unused.contains(&it.0)) {
        let cells = || rows.iter().map(|&row| sheet.cell(row, column));
        if sheet.cells(column).all(is_missing) {
            continue;
        }
        sheet.find(name)?;
        // As numbers, a tick and an empty cell would both be the mean.
        let mut given = cells().filter(|it| !is_missing(it)).map(word);
        let is_tick = given.next().is_some_and(|first| given.all(|it| it == first))
            && cells().any(is_missing);
        let feature = match is_numeric(cells()) && !is_tick && !categorical.contains(&column) {
            true if is_row_number(sheet, column) => Err("they only number the rows"),
            false if are_dates(cells()) && !categorical.contains(&column) => {
                Err("they hold dates, which only --categorical keeps")
            }
            true => Ok(Feature::Number(
                scale(sheet, column, &rows)
                    .map_err(|cause| anyhow!("{cause}, or take the column as --categorical"))?,
            )),
            false => categories(cells())
                .map(|categories| Feature::Category { column: name.clone(), categories }),
        };
        match feature {
            Ok(feature) => features.push(feature),
            Err(reason) => left_out.entry(reason).or_default().push(name),
        }
    }
    for (reason, names) in left_out {
        listener.warn(format!("these columns are left out, since {reason}: {}", some_of(&names)));
    }
    ensure!(!features.is_empty(), "it has no column to learn from besides the target");
    Ok(features)
}

pub fn measure_target(sheet: &Sheet, target: &mut TableTarget, rows: &[usize]) -> Result<()> {
    if let TableTarget::Numbers(scales) = target {
        for it in scales {
            *it = scale(sheet, sheet.find(&it.column)?, rows)?;
        }
    }
    Ok(())
}

/// In a file that is sorted by its target, such a column would give the answer away.
fn is_row_number(sheet: &Sheet, column: usize) -> bool {
    let name = &sheet.names[column];
    let words = heck::AsSnakeCase(name).to_string();
    let is_named_so = ["", "id", "index", "no", "nr", "row", "rownames", "unnamed_0", "column_1"]
        .contains(&&*words)
        || words.ends_with("_id");
    let mut seen = HashSet::new();
    is_named_so
        && sheet.has_header
        && sheet.cells(column).all(|it| word(it).parse::<u64>().is_ok_and(|it| seen.insert(it)))
}

/// Many different days, as in `2031-12-24` or `24.12.31 18:00`. As categories they would only be
/// learnt by heart, and later rows have later days.
fn are_dates<'a>(cells: impl Iterator<Item = &'a str>) -> bool {
    let is_date = |cell: &str| {
        let day = cell.split([' ', 'T']).next().unwrap_or_default();
        let texts = Vec::from_iter(day.split(['-', '/', '.']));
        // A version such as 1.2.3 has neither a year nor padding.
        let is_spelt_so = day.contains('/')
            || texts
                .iter()
                .any(|it| it.len() == 4 && (it.starts_with("19") || it.starts_with("20")))
            || texts.iter().all(|it| it.len() == 2);
        let parts = Vec::from_iter(texts.iter().map(|it| it.parse::<u16>().ok()));
        let is_day = |month, day| (1..=12).contains(&month) && (1..=31).contains(&day);
        is_spelt_so
            && matches!(parts[..], [Some(a), Some(b), Some(c)] if is_day(b, c) || is_day(b, a) || is_day(a, b))
    };
    let mut days = HashSet::new();
    cells.filter(|it| !is_missing(it)).map(word).inspect(|&it| _ = days.insert(it)).all(is_date)
        && days.len() > MAX_LEARNT_DATES
}

fn scale(sheet: &Sheet, column: usize, rows: &[usize]) -> Result<Scaled> {
    let mut all = Vec::from_iter(sheet.numbers(column, None));
    let taken =
        rows.iter().filter_map(|&row| std::mem::replace(&mut all[row], Ok(None)).transpose());
    let numbers = taken.collect::<Result<Vec<_>>>()?;
    let count = numbers.len().max(1) as f64;
    let mean = numbers.iter().sum::<f64>() / count;
    let std = (numbers.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / count).sqrt();
    let name = sheet.names[column].clone();
    ensure!(std.is_finite(), "the numbers in {name:?} are too large");
    // A constant column must not become a division by zero, or by a rounding error.
    Ok(Scaled {
        column: name,
        mean,
        std: if std > 1e-12 * mean.abs() { std } else { mean.abs().max(1.0) },
    })
}

/// The commonest, or why there are none to learn from.
fn categories<'a>(cells: impl Iterator<Item = &'a str>) -> Result<Vec<String>, &'static str> {
    let mut counts = BTreeMap::<String, usize>::new();
    cells.filter(|it| !it.is_empty()).for_each(|it| *counts.entry(category(it)).or_default() += 1);
    let filled: usize = counts.values().sum();
    if counts.is_empty() || (counts.len() > 10 && 2 * counts.len() > filled) {
        return Err("hardly any two rows have the same text in them");
    }
    let mut names = Vec::from_iter(counts.keys().cloned());
    names.sort_by_key(|it| std::cmp::Reverse(counts[it]));
    names.truncate(MAX_CATEGORIES);
    names.sort();
    Ok(names)
}
