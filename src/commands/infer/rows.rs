//! Answers for the rows of a table.

use std::io::Write;

use anyhow::{Context as _, Result, anyhow, ensure};
use serde::Serialize;

use super::batches::Batches;
use super::guess::Guess;
use super::job::Job;
use super::saving::Saved;
use crate::commands::exit::usage;
use crate::commands::input;
use crate::commands::reading::Reading;
use crate::data::table::{self, Encoded, Sheet};
use crate::model::{TableEncoding, TableTarget};
use crate::report::csv::inert;
use crate::report::{self, Progress};
use crate::runtime::tensor::Tensor;

#[derive(Serialize)]
struct Answer<'a> {
    /// Counted from 1, after the header.
    input: usize,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Top(Vec<Guess>),
    /// In the target's own units.
    Values(Vec<f64>),
    Error(String),
}

pub fn run(mut job: Job) -> Result<()> {
    let ([path], Some(encoding)) = (&job.args.images[..], &job.model.card.table) else {
        return Err(usage("give it one table at a time"));
    };
    let name = input::name_of(path);
    ensure!(!path.is_dir(), "{name} is a folder, but {} answers the rows of a CSV file", job.name);
    let sheet = Sheet::read(path).context(name.clone())?;
    let Encoded { values, mut faults } =
        table::encode(&sheet, encoding, &mut Reading::new(&mut job.context.console))
            .context(name.clone())?;
    let input = [table::as_input(&values, encoding, &job.graph.inputs).context(job.name.clone())?];
    let (progress, is_whole) =
        (Progress::of_answers(&job.context.console, sheet.rows() as u64), faults.is_empty());
    let table = job.output.clone().and_then(|it| {
        if let (to, Saved::Table(separator)) = it { Some((to, separator)) } else { None }
    });
    let mut answers = Vec::new();
    let mut batches = Batches::of_columns(job, &input, sheet.rows());

    for rows in Vec::from_iter(0..sheet.rows()).chunks(batches.size) {
        let results = batches.run(rows, |it| Ok(vec![input[0].take(it)?]))?;
        progress.advance(rows.len());
        progress.aside(|| {
            for (&row, outputs) in rows.iter().zip(results) {
                let outcome = match faults.remove(&row) {
                    Some(cause) => {
                        report::console::error(&anyhow!("{name}: {cause}"));
                        Outcome::Error(cause)
                    }
                    None => outcome(&mut batches, encoding, &outputs)?,
                };
                let line = if table.is_some() {
                    String::new()
                } else {
                    outcome.line(row + 1, &batches.job)
                };
                batches.job.report(&line, Answer { input: row + 1, outcome: &outcome })?;
                answers.extend(table.is_some().then(|| outcome.cells()));
            }
            anyhow::Ok(())
        })?;
    }
    drop(progress);

    match &table {
        Some((to, separator)) => batches
            .job
            .write(to, |out| write(&sheet, &encoding.target, &answers, *separator, out))?,
        None if is_whole => batches.save()?,
        None => {}
    }
    if is_whole { batches.job.finish() } else { batches.job.fail() }
}

fn outcome(batches: &mut Batches, encoding: &TableEncoding, outputs: &[Tensor]) -> Result<Outcome> {
    let (scales, name) = (encoding.target.scales(), batches.job.name.clone());
    if scales.is_empty() {
        let prediction = batches
            .prediction(outputs)?
            .with_context(|| format!("{name}: it gives no score per class"))?;
        return Ok(Outcome::Top(Guess::best(&batches.job, &prediction)));
    }
    let values = outputs.first().map(Tensor::to_vec::<f64>).unwrap_or_default();
    ensure!(
        values.len() == scales.len(),
        "{name}: it gives {} numbers for {} columns",
        values.len(),
        scales.len()
    );
    // The model has no more digits than these.
    let rounded = |x: f64| format!("{x:.6e}").parse().unwrap_or(x);
    Ok(Outcome::Values(
        values.iter().zip(scales).map(|(value, it)| rounded(value * it.std + it.mean)).collect(),
    ))
}

impl Outcome {
    fn line(&self, row: usize, job: &Job) -> String {
        let number = if job.width.is_some() { format!("{row:>6}") } else { row.to_string() };
        let cells = match self {
            Self::Top(guesses) => Guess::cells(guesses, number.len(), job),
            Self::Values(values) => values.iter().map(|it| format!("\t{it}")).collect(),
            Self::Error(_) => return String::new(),
        };
        number + &cells
    }

    /// Its class, if it has one, and its numbers.
    fn cells(self) -> (Option<String>, Vec<f64>) {
        match self {
            Self::Top(mut guesses) => {
                let best = guesses.swap_remove(0);
                (Some(best.label), vec![(f64::from(best.score) * 1e4).round() / 1e4])
            }
            Self::Values(values) => (None, values),
            Self::Error(_) => (None, Vec::new()),
        }
    }
}

/// The table as it came, with the answers after its columns.
fn write(
    sheet: &Sheet,
    target: &TableTarget,
    answers: &[(Option<String>, Vec<f64>)],
    separator: Option<u8>,
    out: &mut dyn Write,
) -> Result<()> {
    let separator = separator
        .or(Some(sheet.separator).filter(|&it| it == b';' && sheet.names.len() > 1))
        .unwrap_or(b',');
    if sheet.has_byte_order_mark {
        // Without it, Excel takes the file for one in a local encoding.
        out.write_all("\u{feff}".as_bytes())?;
    }
    let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(out);
    let mut added = Vec::from_iter(target.columns().iter().map(|it| format!("predicted_{it}")));
    added.extend(target.scales().is_empty().then(|| "probability".into()));
    writer.write_record(sheet.names.iter().chain(&added).map(|it| inert(it, separator)))?;
    let mark = if sheet.has_decimal_commas() { "," } else { "." };
    for (row, (class, numbers)) in answers.iter().enumerate() {
        let texts = (0..sheet.names.len())
            .map(|it| sheet.cell(row, it))
            .chain(class.as_deref())
            .map(|it| inert(it, separator));
        let cells = texts
            .chain(numbers.iter().map(|it| it.to_string().replace('.', mark)))
            .chain(std::iter::repeat(String::new()));
        writer.write_record(cells.take(sheet.names.len() + added.len()))?;
    }
    Ok(writer.flush()?)
}
