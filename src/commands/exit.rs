//! How a run ends: errors and signals become exit statuses.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::{error, fmt, io};

use anyhow::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::report::console;

/// An error that has an exit status of its own.
#[derive(Debug)]
pub enum Exit {
    /// The command line is wrong in a way that its grammar cannot show.
    Usage(String),
    /// A check that was asked for did not hold.
    Check(String),
    /// Failures were reported as they happened.
    Reported,
    /// The reader of the results left before the output was written.
    Abandoned,
    /// With the status that the signal asks for.
    Signalled(u8),
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Usage(message) | Self::Check(message) => f.write_str(message),
            _ => write!(f, "{self:?}"),
        }
    }
}

impl error::Error for Exit {}

pub fn usage(message: impl Into<String>) -> Error {
    Exit::Usage(message.into()).into()
}

pub fn is_closed_pipe(error: &Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

pub fn status(outcome: Result<()>) -> ExitCode {
    outcome.map_or_else(|error| report(&error), |()| 0).into()
}

/// Says what went wrong, if that needs saying, and returns the exit status.
pub fn report(error: &Error) -> u8 {
    match error.downcast_ref() {
        Some(Exit::Reported) => 1,
        // As a shell shows death by SIGPIPE.
        Some(Exit::Abandoned) => 141,
        Some(&Exit::Signalled(status)) => status,
        None if is_closed_pipe(error) => 0,
        kind => {
            console::error(error);
            match kind {
                Some(Exit::Check(_)) => 3,
                Some(_) => 2,
                None => 1,
            }
        }
    }
}

static MAY_STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
/// The status that a signal asked for, or 0.
static ASKED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn on_signals() -> Result<()> {
    #[cfg(not(unix))]
    let hangup = None;
    #[cfg(unix)]
    let hangup = {
        // SAFETY: ignoring a signal runs no code.
        let ignore = |signal| unsafe { libc::signal(signal, libc::SIG_IGN) };
        // A limit on the size of files then fails a write, as a full disk does.
        ignore(libc::SIGXFSZ);
        // Under `nohup` it is ignored already, and must stay so.
        (ignore(libc::SIGHUP) != libc::SIG_IGN).then_some(libc::SIGHUP)
    };
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        let status = 128 + signal;
        flag::register_usize(signal, ASKED.clone(), status as usize)?;
        flag::register_conditional_shutdown(signal, status, MAY_STOP.clone())?;
    }
    Ok(())
}

/// Makes signals wait for `work`, which would leave a temporary file if it were cut short.
pub fn uninterrupted<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let could_stop = MAY_STOP.swap(false, Ordering::SeqCst);
    let result = work();
    MAY_STOP.store(could_stop, Ordering::SeqCst);
    match ASKED.load(Ordering::SeqCst) {
        0 => result,
        status => Err(Exit::Signalled(status as u8).into()),
    }
}

/// The status that a waiting signal asks for. It is then the caller's to end with.
pub fn take_signal() -> Option<u8> {
    Some(ASKED.swap(0, Ordering::SeqCst) as u8).filter(|&it| it != 0)
}

/// Fails once a signal is waiting, so that [`uninterrupted`] work ends and tidies up.
pub fn check_signals() -> io::Result<()> {
    if ASKED.load(Ordering::Relaxed) == 0 { Ok(()) } else { Err(io::Error::other("interrupted")) }
}

/// A writer that [checks for signals](check_signals).
pub struct Stoppable<W>(pub W);

impl<W: io::Write> io::Write for Stoppable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check_signals().and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
