//! Where a command's output goes.
//!
//! A destination is checked when it is made, before the work starts, and written afterwards. A file
//! appears whole or not at all: it is filled under a temporary name beside it, then renamed.
//! Links are followed and stay links, and a file that is replaced passes on its permissions.

mod links;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::{self, Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use same_file::Handle;
use tempfile::NamedTempFile;

use super::is_standard_stream;
use crate::runtime::tensor::mapping::map;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrite {
    Refuse,
    Allow,
}

#[derive(Clone, Debug)]
pub struct Destination {
    path: PathBuf,
    /// Where `path` leads.
    target: PathBuf,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Stdout,
    /// A device, a named pipe or an open descriptor, which renaming would destroy.
    Stream,
    /// A file. One that is there when the work ends is lost only under [`Overwrite::Allow`].
    File(Overwrite),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Written {
    /// Where the different file that had the name is now.
    pub older_copy: Option<PathBuf>,
}

impl Destination {
    /// A path that the user gave, or `-` for standard output.
    pub fn named(path: &Path, overwrite: Overwrite, inputs: &[&Path]) -> Result<Self> {
        if is_standard_stream(path) {
            return Self::stdout(path);
        }
        let name = path.display();
        ensure!(!is_input(path, inputs), "{name}: it is also an input; choose another name");
        let destination = Self::checked(path, overwrite)?;
        let would_be_lost =
            path.symlink_metadata().is_ok() && (destination.is_file() || is_disk(path));
        ensure!(
            overwrite == Overwrite::Allow || !would_be_lost,
            "{name}: it already exists; add --force to overwrite it, or choose another name"
        );
        Ok(destination)
    }

    /// A path that shrew chose. If it is an input, `net.safetensors` becomes `net.new.safetensors`.
    pub fn default_name(path: &Path, inputs: &[&Path]) -> Result<Self> {
        if is_input(path, inputs) {
            return Self::default_name(&tagged(path, "new"), inputs);
        }
        Self::checked(path, Overwrite::Refuse)
    }

    fn checked(path: &Path, overwrite: Overwrite) -> Result<Self> {
        let target = links::follow(path);
        let kind = match links::descriptor(&target) {
            Some(1) => return Self::stdout(path),
            Some(_) if target.exists() => Kind::Stream,
            _ => check_writable(&target, overwrite).with_context(|| path.display().to_string())?,
        };
        Ok(Self { path: path.into(), target, kind })
    }

    fn stdout(path: &Path) -> Result<Self> {
        ensure!(
            !io::stdout().is_terminal(),
            "standard output is a terminal; redirect it, or name a file"
        );
        Ok(Self { path: path.into(), target: path.into(), kind: Kind::Stdout })
    }

    /// `-` for standard output.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_stdout(&self) -> bool {
        self.kind == Kind::Stdout
    }

    /// Whether it is neither a pipe nor a device.
    pub fn is_file(&self) -> bool {
        matches!(self.kind, Kind::File(_))
    }

    /// Whether writing both would leave only one.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let all_stdout = self.is_stdout() && other.is_stdout();
        let [one, other] = [self, other].map(|it| {
            let folder = folder_of(&it.target).canonicalize().ok().filter(|_| it.is_file());
            folder.zip(it.target.file_name())
        });
        (one.is_some() && one == other) || all_stdout
    }

    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Written> {
        self.stage(fill)?.commit()
    }

    /// Writes all but the name, so that several files can take theirs together.
    pub fn stage(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Staged<'_>> {
        Ok(Staged { file: self.fill(fill).with_context(|| self.failure())?, destination: self })
    }

    fn failure(&self) -> String {
        format!(
            "cannot write {}",
            if self.is_stdout() { Path::new("standard output") } else { &self.path }.display()
        )
    }

    fn fill(
        &self,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Option<NamedTempFile>> {
        match self.kind {
            Kind::Stdout => buffered(io::stdout().lock(), fill).map(|()| None),
            Kind::Stream => {
                // A file behind a descriptor was emptied when it was opened, if that was wanted.
                let stream =
                    File::options().write(true).append(self.target.is_file()).open(&self.target)?;
                buffered(stream, fill).map(|()| None)
            }
            Kind::File(_) => {
                let new = temporary_beside(&self.target)?;
                if let Ok(old) = self.target.metadata() {
                    new.as_file().set_permissions(old.permissions())?;
                }
                durably(new.as_file(), fill)?;
                Ok(Some(new))
            }
        }
    }
}

/// What has been written. If it is dropped, the destination stays as it was.
pub struct Staged<'a> {
    destination: &'a Destination,
    file: Option<NamedTempFile>,
}

impl Staged<'_> {
    pub fn commit(self) -> Result<Written> {
        let Destination { target, kind, .. } = self.destination;
        let rename = |new: NamedTempFile| {
            let is_kept = *kind == Kind::File(Overwrite::Refuse) && differs(target, new.path());
            let older_copy = is_kept.then(|| move_aside(target)).transpose()?;
            // Unlike `persist`, this can replace a file that is open on Windows.
            let mut new = new.into_temp_path();
            fs::rename(&new, target)?;
            new.disable_cleanup(true);
            anyhow::Ok(older_copy)
        };
        let older_copy =
            self.file.map(rename).transpose().with_context(|| self.destination.failure())?;
        Ok(Written { older_copy: older_copy.flatten() })
    }
}

fn check_writable(path: &Path, overwrite: Overwrite) -> Result<Kind> {
    let names_a_folder = path.is_dir()
        || path.file_name().is_none()
        || path.to_string_lossy().ends_with(path::is_separator);
    ensure!(!names_a_folder, "it names a folder; name a file");
    let folder = folder_of(path);
    ensure!(folder.is_dir(), "there is no folder {}; create it first", folder.display());
    match path.metadata() {
        Ok(found) if !found.is_file() => return Ok(Kind::Stream),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    // Only trying tells: permission bits say nothing of read-only mounts or access lists.
    temporary_beside(path).map_err(|cause| {
        anyhow!("its folder cannot be written ({}); choose another", cause.kind())
    })?;
    Ok(Kind::File(overwrite))
}

/// Unlike other devices, a disk keeps what is written to it.
fn is_disk(path: &Path) -> bool {
    #[cfg(unix)]
    let is_block_device = std::os::unix::fs::FileTypeExt::is_block_device;
    #[cfg(not(unix))]
    let is_block_device = |_: &fs::FileType| false;
    path.metadata().is_ok_and(|found| is_block_device(&found.file_type()))
}

/// Compares the files themselves, so that no link or other spelling of a path hides an input.
fn is_input(path: &Path, inputs: &[&Path]) -> bool {
    // Opening a named pipe would wait for its other end.
    let handle = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let Some(output) = handle(path) else { return false };
    (inputs.iter())
        .filter_map(
            |input| if is_standard_stream(input) { Handle::stdin().ok() } else { handle(input) },
        )
        .any(|input| input == output)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    // Opened as any new file is, since `tempfile` would make it private to its owner.
    (tempfile::Builder::new().prefix(".shrew-").suffix(".tmp"))
        .make_in(folder_of(path), |temporary| File::create_new(temporary))
}

/// Returns once the data is on the disk, since otherwise a crash could leave the name on a file
/// whose data never arrived. The disk works on a large file while the rest is being written.
fn durably(file: &File, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let (writing, written) = mpsc::channel::<()>();
        let flusher = scope.spawn(move || {
            while written.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout)
            {
                file.sync_data()?;
            }
            io::Result::Ok(())
        });
        buffered(file, fill)?;
        drop(writing);
        flusher.join().expect("syncing does not panic")?;
        Ok(file.sync_all()?)
    })
}

fn buffered(out: impl Write, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::new(out);
    fill(&mut out)?;
    Ok(out.flush()?)
}

/// Whether replacing `old` with `new` could lose anything. An unreadable file counts as different.
fn differs(old: &Path, new: &Path) -> bool {
    let content = |path| File::open(path).and_then(|file| map(&file)).ok();
    old.exists() && content(old).is_none_or(|old| Some(old) != content(new))
}

/// Renames `net.safetensors` to the first free one of `net.1.safetensors`, `net.2.safetensors`, …
fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let aside = (1_u64..)
        .map(|number| tagged(path, &number.to_string()))
        .find(|aside| aside.symlink_metadata().is_err())
        .expect("a folder holds fewer than 2^64 files");
    fs::rename(path, &aside)?;
    Ok(aside)
}

/// Puts `tag` before the extension.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    let mut ending = OsString::from(tag);
    if let Some(extension) = path.extension() {
        ending.extend([".".as_ref(), extension]);
    }
    path.with_extension(ending)
}
