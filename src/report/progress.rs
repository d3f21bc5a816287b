//! A progress bar on standard error, drawn only on a terminal.

use std::fmt::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{
    HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressState, ProgressStyle,
};

use super::Console;
use super::text::{grouped, printable};

const PATIENCE: Duration = Duration::from_secs(2);
const SAMPLE_RATE: &str = "{msg}{speed}  ";
const BYTE_RATE: &str = "{decimal_bytes_per_sec:>12}  ";

/// `middle` is a template for what stands between the share that is done and the time that is left.
fn bar(is_shown: bool, length: u64, middle: &str) -> ProgressBar {
    let template = ["{prefix} {wide_bar:.cyan/dim} {percent:>3}%  ", middle, "{left}"].concat();
    let speed = |state: &ProgressState, out: &mut dyn Write| {
        let _ = write!(out, "{:>9} samples/s", grouped(state.per_sec() as usize));
    };
    let left = |state: &ProgressState, out: &mut dyn Write| {
        if state.pos() > 0 {
            let _ = write!(out, "{:#} left", HumanDuration(state.eta()));
        }
    };
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    let bar = if is_shown { ProgressBar::new(length) } else { ProgressBar::hidden() };
    bar.with_style(style.with_key("speed", speed).with_key("left", left).progress_chars("━╸─"))
        .with_finish(ProgressFinish::AndClear)
}

/// Clears itself when dropped.
pub struct Progress {
    bar: ProgressBar,
    is_waiting: AtomicBool,
}

impl Progress {
    pub fn new(console: &Console, samples: u64) -> Self {
        Self { bar: bar(!console.is_quiet(), samples, SAMPLE_RATE), is_waiting: false.into() }
    }

    /// For answers that are printed as they come. It shows only once the work has proved long, since
    /// a program that they are piped to would print across it.
    pub fn of_answers(console: &Console, samples: u64) -> Self {
        Self { bar: bar(false, samples, SAMPLE_RATE), is_waiting: (!console.is_quiet()).into() }
    }

    /// For work that is not counted in samples.
    pub fn of_stage(console: &Console, title: &str, steps: u64) -> Self {
        let bar = bar(!console.is_quiet(), steps, "").with_prefix(printable(title));
        Self { bar, is_waiting: false.into() }
    }

    /// Sets the text before the bar.
    pub fn title(&self, title: String) {
        self.bar.set_prefix(title);
    }

    /// Sets the text after the bar.
    pub fn status(&self, status: String) {
        self.bar.set_message(status);
    }

    pub fn advance(&self, samples: usize) {
        if self.bar.elapsed() > PATIENCE && self.is_waiting.swap(false, Ordering::Relaxed) {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(samples as u64);
    }

    /// Takes the bar off the screen while `print` runs.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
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
        Self(bar(is_shown, expected_bytes, BYTE_RATE).with_prefix("Writing"))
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
        let bar = self.bar.get_or_init(|| bar(true, 0, BYTE_RATE));
        let title = printable(name.rsplit('/').next().unwrap_or(name));
        if bar.prefix() != title {
            bar.set_prefix(title);
            bar.set_length(all_bytes);
            bar.reset();
            if bar.is_hidden() {
                Console::new(false)
                    .note(&format!("Downloading {name} ({})", super::units::bytes(all_bytes)));
            }
        }
        bar.set_position(done_bytes.max(bar.position()));
    }
}
