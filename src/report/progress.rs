//! A progress bar on standard error, drawn only on a terminal.

use std::fmt::Write;
use std::sync::OnceLock;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use super::Console;
use super::text::{grouped, printable};

/// Clears itself when dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(console: &Console, samples: u64) -> Self {
        let template = "{prefix} {wide_bar:.cyan/dim} {percent:>3}%  {msg}{speed}  {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let speed = |state: &ProgressState, out: &mut dyn Write| {
            let _ = write!(out, "{:>9} samples/s", grouped(state.per_sec() as usize));
        };
        let bar =
            if console.is_quiet() { ProgressBar::hidden() } else { ProgressBar::new(samples) };
        let style = style.with_key("speed", speed).progress_chars("━╸─");
        Self(bar.with_style(style).with_finish(ProgressFinish::AndClear))
    }

    /// For work that is not counted in samples.
    pub fn of_stage(console: &Console, title: &str, steps: u64) -> Self {
        let template = "{prefix} {wide_bar:.cyan/dim} {percent:>3}%  {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = Self::new(console, steps).0.with_style(style.progress_chars("━╸─"));
        Self(bar.with_prefix(title.to_owned()))
    }

    /// Sets the text before the bar.
    pub fn title(&self, title: String) {
        self.0.set_prefix(title);
    }

    /// Sets the text after the bar.
    pub fn status(&self, status: String) {
        self.0.set_message(status);
    }

    pub fn advance(&self, samples: usize) {
        self.0.inc(samples as u64);
    }

    /// Takes the bar off the screen while `print` runs.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        self.0.suspend(print)
    }
}

/// Says what is going on, when nothing tells how far it has come. Clears itself when dropped.
pub struct Spinner {
    _bar: ProgressBar,
}

impl Spinner {
    pub fn new(console: &Console, message: &str) -> Self {
        let bar =
            if console.is_quiet() { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        let bar = bar.with_message(printable(message)).with_finish(ProgressFinish::AndClear);
        // Seldom, since its thread takes a core from what is being timed.
        bar.enable_steady_tick(Duration::from_millis(250));
        Self { _bar: bar }
    }
}

/// Counts the bytes that are written, with a bar if they are many. Clears itself when dropped.
pub struct Transfer(ProgressBar);

impl Transfer {
    pub fn new(console: &Console, expected_bytes: u64) -> Self {
        let is_shown = !console.is_quiet() && expected_bytes > 50_000_000;
        let bar = if is_shown { ProgressBar::new(expected_bytes) } else { ProgressBar::hidden() };
        let template =
            "Writing {wide_bar:.cyan/dim} {percent:>3}%  {decimal_bytes_per_sec:>12}  {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self(bar.with_style(style.progress_chars("━╸─")).with_finish(ProgressFinish::AndClear))
    }

    pub fn counting<W: std::io::Write>(&self, out: W) -> impl std::io::Write + use<W> {
        self.0.wrap_write(out)
    }

    pub fn bytes(&self) -> u64 {
        self.0.position()
    }
}

/// Shows each file of a download that is large enough to wait for. Clears itself when dropped.
pub struct Download {
    bar: OnceLock<ProgressBar>,
    is_quiet: bool,
}

impl Download {
    pub fn new(console: &Console) -> Self {
        Self { bar: OnceLock::new(), is_quiet: console.is_quiet() }
    }

    pub fn show(&self, name: &str, done_bytes: u64, all_bytes: u64) {
        if self.is_quiet || all_bytes < 1_000_000 {
            return;
        }
        let bar = self.bar.get_or_init(|| {
            let template = "{prefix} {wide_bar:.cyan/dim} {percent:>3}%  {decimal_bytes_per_sec:>12}  {eta} left";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            ProgressBar::new(0).with_style(style.progress_chars("━╸─")).with_finish(ProgressFinish::AndClear)
        });
        let title = printable(name.rsplit('/').next().unwrap_or(name));
        if bar.prefix() != title {
            bar.reset();
            bar.set_prefix(title);
            bar.set_length(all_bytes);
            if bar.is_hidden() {
                Console::new(false)
                    .note(&format!("Downloading {name} ({})", super::units::bytes(all_bytes)));
            }
        }
        bar.set_position(done_bytes.max(bar.position()));
    }
}
