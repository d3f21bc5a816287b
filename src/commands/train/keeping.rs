//! What a run keeps on disk as it goes: a checkpoint to resume from, and a log.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::commands::context::Saver;
use crate::commands::exit::{self, Exit, usage};
use crate::commands::flags::{Reporting, Weights};
use crate::commands::input::{self, Need};
use crate::formats::destination::{Destination, Overwrite};
use crate::formats::safetensors;
use crate::model::{Checkpoint, Entries, Model, Stored};
use crate::report::text::printable;
use crate::train::{Epoch, Progress, Ranks};

/// A run that has no --checkpoint still saves one when it is interrupted, once it has worked this long.
const WORTH_SAVING: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "Long runs")]
pub struct Keeping {
    /// Save the run after each epoch, and on an interrupt
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,

    /// Go on from this checkpoint.
    ///
    /// If --checkpoint names it too and it is missing, the run starts afresh.
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,

    /// Write a line of JSON for each epoch to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
}

/// What a checkpoint says of its run. The recipe is in the model's card.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    /// How the first command called the model.
    pub model: String,
    /// The name of the format that it would write.
    #[serde(default)]
    pub format: String,
    pub seed: u64,
    pub validation: f64,
    pub frozen: BTreeSet<String>,
    /// The tensors of a last layer that was made for it.
    #[serde(default)]
    pub fresh: Vec<String>,
    /// Of the training data.
    pub checksum: u32,
    pub progress: Progress,
}

pub struct Resumed {
    pub name: String,
    pub run: Run,
    pub state: Entries,
}

#[derive(Default)]
pub struct Keeper {
    checkpoint: Option<Destination>,
    log: Option<Destination>,
    /// Where a checkpoint goes on an interrupt, if none was named.
    spare: Option<Destination>,
    /// The epochs that this run has put in the log.
    logged: Cell<usize>,
}

#[derive(Serialize)]
struct Line<'a> {
    epoch: usize,
    #[serde(flatten)]
    results: &'a Epoch,
}

impl Keeping {
    fn is_one_file(&self) -> bool {
        let both = self.checkpoint.as_ref().zip(self.resume.as_ref());
        both.is_some_and(|(a, b)| {
            std::path::absolute(a).ok() == std::path::absolute(b).ok()
                || same_file::is_same_file(a, b).unwrap_or(false)
        })
    }

    /// The checkpoint that is read, unless it is also written.
    pub fn input(&self) -> Option<&PathBuf> {
        self.resume.as_ref().filter(|_| !self.is_one_file())
    }

    pub fn resumed(&self) -> Result<Option<(Model, Resumed)>> {
        let Some(path) = self.resume.as_ref().filter(|it| !self.is_one_file() || it.exists())
        else {
            return Ok(None);
        };
        let (name, stored) = (
            input::name_of(path),
            input::open_file(path, &Weights::default(), Need::Weights, &Reporting::default())?
                .model,
        );
        let Some(Checkpoint { json, entries: state }) = stored.checkpoint.clone() else {
            bail!(
                "{name} is not a checkpoint of shrew's; to train on from its weights, name it as the model"
            );
        };
        let run = serde_json::from_str(&json)
            .with_context(|| format!("{name}: the checkpoint is damaged"))?;
        Ok(Some((stored.load().context(name.clone())?, Resumed { name, run, state })))
    }

    /// Neither file may be one of `inputs`, or `output`. `stem` is that of default names.
    pub fn open(
        &self,
        reporting: &Reporting,
        inputs: &[&Path],
        (output, stem): (&Destination, &Path),
        resumed: Option<&Resumed>,
    ) -> Result<Keeper> {
        let open = |flag: &str, path: &Option<PathBuf>, is_own: bool| {
            let Some(path) = path else { return Ok(None) };
            let overwrite = if is_own { Overwrite::Allow } else { reporting.overwrite() };
            ensure!(
                Destination::named(path, overwrite, inputs)?.is_file(),
                usage(format!("{flag} takes a file"))
            );
            // From the second epoch on, it replaces itself.
            Destination::named(path, Overwrite::Allow, inputs).map(Some)
        };
        let checkpoint = open("--checkpoint", &self.checkpoint, self.is_one_file())?;
        // A log is written again from the checkpoint's history, which must have all that it has.
        let history = resumed.map(|it| log_of(&it.run.progress.epochs, 0)).transpose()?;
        let both = history.zip(self.log.as_ref().filter(|it| it.is_file()));
        let is_own = both.is_some_and(|(history, path)| {
            std::fs::read(path).is_ok_and(|it| history.as_bytes().starts_with(&it))
        });
        let log = open("--log", &self.log, is_own)?;
        let all = Vec::from_iter([output].into_iter().chain(&checkpoint).chain(&log));
        if let Some((_, twice)) = all
            .iter()
            .enumerate()
            .find(|(at, it)| all[..*at].iter().any(|other| other.is_same_as(it)))
        {
            return Err(usage(format!(
                "{}: the model, the checkpoint and the log need a name each",
                twice.path().display()
            )));
        }
        let spare =
            Destination::default_name(&stem.with_added_extension("checkpoint.safetensors"), inputs)
                .ok();
        Ok(Keeper { checkpoint, log, spare, logged: Cell::new(0) })
    }
}

impl Keeper {
    pub fn destinations(&self) -> impl Iterator<Item = Destination> {
        self.checkpoint.iter().chain(&self.log).cloned()
    }

    /// Saves both, and ends the run if a signal has come to any rank. `tensors` gives the model and
    /// its state, `progress` replaces that of `run`, and training began at `start`.
    pub fn save(
        &self,
        (run, progress, start): (&Run, &Progress, Instant),
        tensors: impl FnOnce() -> Result<(Model, Entries)>,
        ranks: &Ranks,
        context: &Saver,
    ) -> Result<()> {
        let any = |own: Option<u8>| {
            ranks
                .gather(own.map_or(0.0, f64::from))
                .into_iter()
                .find(|&it| it != 0.0)
                .map(|it| it as u8)
        };
        let mut signal = any(exit::take_signal());
        let spare =
            self.spare.as_ref().filter(|_| signal.is_some() && start.elapsed() > WORTH_SAVING);
        let checkpoint = self.checkpoint.as_ref().or(spare).map(|to| {
            let (model, entries) = tensors()?;
            let run = Run { progress: progress.clone(), ..run.clone() };
            let checkpoint = Some(Checkpoint { json: serde_json::to_string(&run)?, entries });
            anyhow::Ok((to, Stored { checkpoint, ..Stored::from(&model) }))
        });
        let checkpoint = checkpoint.transpose()?;
        let write = || {
            checkpoint
                .iter()
                .try_for_each(|(to, it)| context.save(to, |out| safetensors::write(it, out)))?;
            self.write_log(&progress.epochs, context)
        };
        let mut written = write();
        // A first signal must not cost this checkpoint. A second one may, and leaves the one before.
        if signal.is_none() && checkpoint.is_some() {
            signal = exit::take_signal();
            written = if signal.is_some() { write() } else { written };
        }
        written?;
        // No rank may end before the checkpoint is whole, since the launcher would kill the rest.
        let Some(status) = any(signal) else { return Ok(()) };
        if let Some((to, _)) = checkpoint {
            let mut path = printable(&to.path().to_string_lossy());
            if !path.chars().all(|it| it.is_alphanumeric() || "/._-".contains(it)) {
                path = format!("'{}'", path.replace('\'', r"'\''"));
            }
            context
                .console
                .note(&format!("Interrupted; to go on, run the same command with --resume {path}"));
        }
        Err(Exit::Signalled(status).into())
    }

    /// Whole at first, or if it has gone; otherwise it gets the new lines.
    fn write_log(&self, epochs: &[Epoch], context: &Saver) -> Result<()> {
        let logged = self.logged.get();
        let Some(log) = self.log.as_ref().filter(|_| epochs.len() > logged) else { return Ok(()) };
        match (logged > 0).then(|| File::options().append(true).open(log.path())) {
            Some(Ok(mut file)) => file
                .write_all(log_of(epochs, logged)?.as_bytes())
                .with_context(|| format!("cannot write {}", log.path().display()))?,
            _ => context.save(log, |out| Ok(out.write_all(log_of(epochs, 0)?.as_bytes())?))?,
        }
        self.logged.set(epochs.len());
        Ok(())
    }
}

/// The lines of `epochs`, but for the first `skipped`.
fn log_of(epochs: &[Epoch], skipped: usize) -> Result<String> {
    (skipped + 1..)
        .zip(&epochs[skipped..])
        .map(|(epoch, results)| Ok(serde_json::to_string(&Line { epoch, results })? + "\n"))
        .collect()
}
