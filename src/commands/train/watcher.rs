//! Shows a training run: a bar while it goes, and a row for each epoch.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::commands::exit::{self, Exit, is_closed_pipe};
use crate::report::console::terminal_width;
use crate::report::text::{grouped, loss, percent};
use crate::report::units::number;
use crate::report::{Console, Form, Progress, Results, plot};
use crate::train::{self, Epoch, Observer};

/// The loss beside the bar is a mean over this long, so that it can be read.
const REFRESH: Duration = Duration::from_millis(100);
/// On a terminal, rows that would come faster than this are left out.
const ROW_INTERVAL: Duration = Duration::from_millis(200);
const ROWS_ALWAYS_SHOWN: usize = 30;
/// The curve then halves its points.
const MAX_POINTS: usize = 4096;

pub struct Watcher<'a> {
    console: &'a Console,
    results: &'a Results,
    progress: Progress,
    epochs: usize,
    samples_per_epoch: usize,
    epochs_done: usize,
    last_row: Option<Instant>,
    unshown: Unshown,
    /// The mean loss of each run of steps, the length of those, and the losses of the one under way.
    curve: (Vec<f64>, usize, Vec<f64>),
}

struct Unshown {
    since: Instant,
    samples: usize,
    total_loss: f64,
}

impl Unshown {
    fn new() -> Self {
        Self { since: Instant::now(), samples: 0, total_loss: 0.0 }
    }
}

impl<'a> Watcher<'a> {
    pub fn new(
        console: &'a Console,
        results: &'a Results,
        epochs: usize,
        samples_per_epoch: usize,
        start: &train::Progress,
    ) -> Self {
        let epochs_done = start.epochs.len();
        let left = epochs.saturating_sub(epochs_done).saturating_mul(samples_per_epoch);
        let progress = Progress::new(console, left.saturating_sub(start.samples) as u64);
        progress.title(format!("epoch {}/{epochs}", epochs_done + 1));
        Self {
            console,
            results,
            progress,
            epochs,
            samples_per_epoch,
            epochs_done,
            last_row: None,
            curve: (Vec::new(), 1, Vec::new()),
            unshown: Unshown::new(),
        }
    }

    fn print(&self, row: &str) -> Result<()> {
        if self.results.form == Form::Json {
            self.console.note(row);
        }
        self.results
            .text(row)
            .map_err(|error| if is_closed_pipe(&error) { Exit::Abandoned.into() } else { error })
    }
}

impl Observer for Watcher<'_> {
    fn step(&mut self, samples: usize, mean_loss: f64) {
        let (points, steps, latest) = &mut self.curve;
        latest.push(mean_loss);
        if latest.len() == *steps {
            points.push(latest.drain(..).sum::<f64>() / *steps as f64);
        }
        if points.len() == MAX_POINTS {
            (*points, *steps) =
                (points.chunks(2).map(|it| (it[0] + it[1]) / 2.0).collect(), 2 * *steps);
        }
        let unshown = &mut self.unshown;
        unshown.samples += samples;
        unshown.total_loss += mean_loss * samples as f64;
        if unshown.since.elapsed() > REFRESH {
            self.progress.advance(unshown.samples);
            self.progress
                .status(format!("loss {} ", loss(unshown.total_loss / unshown.samples as f64)));
            *unshown = Unshown::new();
        }
    }

    fn wants_a_pause(&self) -> bool {
        exit::check_signals().is_err()
    }
}

impl Watcher<'_> {
    /// For what prints notes.
    pub fn aside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.progress.aside(work)
    }

    /// Draws the loss of the run, on a terminal.
    pub fn finish(self) {
        drop(self.progress);
        if let Some(width) = terminal_width().filter(|_| self.curve.0.len() >= 16) {
            self.console.note(&format!(
                "\nLoss, from the first step to the last\n{}\n",
                plot::curve(&self.curve.0, width.min(80).saturating_sub(2))
            ));
        }
    }

    pub fn epoch(&mut self, epoch: &Epoch, is_last: bool) -> Result<()> {
        self.epochs_done += 1;
        self.progress.title(format!(
            "epoch {}/{}",
            self.epochs.min(self.epochs_done + 1),
            self.epochs
        ));
        let is_hasty = self.epochs > ROWS_ALWAYS_SHOWN
            && self.last_row.is_some_and(|it| it.elapsed() < ROW_INTERVAL);
        if is_hasty && !is_last && self.results.is_terminal() {
            return Ok(());
        }
        let mut cells =
            vec![("epoch", self.epochs_done.to_string()), ("    loss", loss(epoch.loss))];
        cells.extend(epoch.accuracy.map(|it| ("accuracy", percent(it))));
        cells.push(("seconds", format!("{:.2}", epoch.seconds)));
        cells
            .push(("samples/s", grouped((self.samples_per_epoch as f64 / epoch.seconds) as usize)));
        if let Some(metrics) = &epoch.validation {
            cells.push(("val. loss", loss(metrics.loss)));
            let perplexity = metrics.perplexity.map(|it| ("val. perplexity", number(it)));
            let accuracy = metrics.accuracy.map(|it| ("val. accuracy", percent(it)));
            cells.extend(
                perplexity
                    .or(accuracy)
                    .or(metrics.errors.map(|it| ("val. R²", format!("{:.4}", it.r2)))),
            );
        }
        let (header, row): (Vec<_>, Vec<_>) = cells
            .iter()
            .map(|(title, cell)| (*title, format!("{cell:>0$}", title.chars().count())))
            .unzip();
        let had_header = self.last_row.replace(Instant::now()).is_some();
        self.progress.aside(|| {
            if !had_header {
                self.print(&header.join("  "))?;
            }
            self.print(&row.join("  "))
        })
    }
}
