//! Talks to the hub: learns what a repository holds, and downloads the files that a model needs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};

use super::{Reference, Use, Watcher};
use crate::formats::repository::{
    self, CONFIG, MODULES, OWN_FAMILY, SETTINGS_FILES, TOKENIZER_FILES,
};
use crate::formats::{shards, stays_inside};

/// How long the hub has to say what a repository holds, unless `HF_HUB_ETAG_TIMEOUT` says.
const PATIENCE_SECONDS: u64 = 10;

/// What a repository holds at one commit.
pub struct Listing<'a> {
    reference: &'a Reference,
    repository: HFRepositorySync<RepoTypeModel>,
    commit: String,
    files: BTreeSet<String>,
}

impl<'a> Listing<'a> {
    /// Asks the hub.
    pub fn of(reference: &'a Reference) -> Result<Self> {
        let (own, (sender, receiver)) = (reference.clone(), mpsc::channel());
        // The client has no time limit of its own.
        thread::spawn(move || {
            let asked =
                HFClientBuilder::new().retry_max_attempts(2).build_sync().and_then(|client| {
                    let repository = client.model(own.owner, own.name);
                    Ok((repository.info().revision(own.revision).send()?, repository))
                });
            let _ = sender.send(asked);
        });
        let seconds = env::var("HF_HUB_ETAG_TIMEOUT")
            .ok()
            .and_then(|it| it.parse().ok())
            .unwrap_or(PATIENCE_SECONDS);
        let answer = receiver.recv_timeout(Duration::from_secs(seconds));
        let answer =
            answer.ok().with_context(|| format!("the hub did not answer in {seconds} seconds"))?;
        let (info, repository) = answer.map_err(|it| explain(reference, it))?;
        let files = info
            .siblings
            .into_iter()
            .flatten()
            .map(|it| it.rfilename)
            .filter(|it| stays_inside(it))
            .collect();
        Ok(Self { reference, repository, commit: info.sha.unwrap_or_default(), files })
    }

    pub fn fetch(&self, purpose: Use, watcher: Watcher) -> Result<PathBuf> {
        let path = &self.reference.path;
        if self.files.contains(path) {
            return self.fetch_model(path, &watcher);
        }
        let folder = if path.is_empty() { String::new() } else { format!("{path}/") };
        let within =
            BTreeSet::from_iter(self.files.iter().filter_map(|it| it.strip_prefix(&folder)));
        ensure!(!within.is_empty(), "the repository has no file {path:?}");
        let model = shards::model_among(within.iter().copied().filter(|it| !it.contains('/')))
            .or_else(|cause| {
                shards::model_among(within.iter().copied())
                    .and_then(|it| bail!("{cause}; name one in a subfolder, such as {it}"))
            })?;
        let whole = |name: &str| format!("{folder}{name}");
        let is_described = within.contains(CONFIG) && shards::holds_weights_alone(model);
        if !is_described {
            return self.fetch_model(&whole(model), &watcher);
        }
        let local = self
            .file(&whole(CONFIG), &watcher)?
            .parent()
            .context("the cache has no such folder")?
            .to_owned();
        if let Some(mark) = self.reference.absence(MODULES).filter(|_| !within.contains(MODULES)) {
            // A cache that cannot be written serves all the same, while the hub answers.
            let _ = fs::create_dir_all(mark.with_file_name("")).and_then(|()| fs::write(mark, ""));
        }
        if purpose == Use::Running && !within.contains(OWN_FAMILY) {
            repository::check_family(&local)?;
        }
        let tokenizer = TOKENIZER_FILES
            .into_iter()
            .find(|set| set.iter().all(|it| within.contains(it)))
            .unwrap_or_default();
        let is_wanted = |name: &&&str| {
            SETTINGS_FILES.contains(name)
                || tokenizer.contains(name)
                || name.ends_with("Pooling/config.json")
        };
        within
            .iter()
            .filter(is_wanted)
            .try_for_each(|it| self.file(&whole(it), &watcher).map(drop))?;
        self.fetch_model(&whole(model), &watcher).map(|_| local)
    }

    /// With its shards, or the file of its data.
    fn fetch_model(&self, name: &str, watcher: &Watcher) -> Result<PathBuf> {
        let (local, folder) =
            (self.file(name, watcher)?, &name[..name.rfind('/').map_or(0, |it| it + 1)]);
        let mut parts = vec![format!("{name}.data"), format!("{name}_data")];
        if name.ends_with(".index.json") {
            parts.extend(
                shards::names_in(&fs::read(&local)?).into_iter().map(|it| format!("{folder}{it}")),
            );
        }
        parts
            .iter()
            .filter(|it| self.files.contains(*it))
            .try_for_each(|it| self.file(it, watcher).map(drop))?;
        Ok(local)
    }

    fn file(&self, name: &str, watcher: &Watcher) -> Result<PathBuf> {
        let current = self.reference.snapshot().filter(|it| it.ends_with(&self.commit));
        if let Some(cached) = current.as_ref().map(|it| it.join(name)).filter(|it| it.is_file()) {
            return Ok(cached);
        }
        // The first file goes by the revision's name, so that the cache learns what that stands for.
        let revision = if current.is_some() { &self.commit } else { &self.reference.revision };
        let relay = Arc::new(Relay {
            name: name.into(),
            size_bytes: AtomicU64::new(0),
            watcher: watcher.clone(),
        });
        let download = self
            .repository
            .download_file()
            .filename(name)
            .revision(revision)
            .progress(relay.clone());
        let local = download.send().map_err(|it| explain(self.reference, it))?;
        // The client keeps whatever a server sends, even the page of an error.
        let (expected, found) = (relay.size_bytes.load(Ordering::Relaxed), local.metadata()?.len());
        if expected > 0 && found != expected {
            [local.canonicalize()?, local].iter().for_each(|it| drop(fs::remove_file(it)));
            bail!("{name} came as {found} bytes, not {expected}; try again");
        }
        Ok(local)
    }
}

fn explain(reference: &Reference, error: HFError) -> Error {
    let code = match &error {
        HFError::AuthRequired { context }
        | HFError::Forbidden { context }
        | HFError::RepoNotFound { context: Some(context), .. }
        | HFError::RevisionNotFound { context: Some(context), .. } => context.error_code.as_deref(),
        _ => None,
    };
    let token = "set HF_TOKEN to a token of an account that may read it";
    match (&error, code) {
            (_, Some("GatedRepo")) => {
                anyhow!("it is gated; accept its terms on its page at the hub, and {token}")
            }
            (_, Some("RevisionNotFound")) => {
                anyhow!("it has no revision {:?}", reference.revision)
            }
            (HFError::Forbidden { .. }, None) => anyhow!(
                "the hub refuses it; check the name, and if it is gated or private, {token}"
            ),
            (
                HFError::AuthRequired { .. }
                | HFError::Forbidden { .. }
                | HFError::RepoNotFound { .. }
                // The client takes any 404 for this.
                | HFError::RevisionNotFound { .. },
                _,
            ) => {
                anyhow!(
                    "the repository was not found; check the name, and if it is gated or private, {token}"
                )
            }
            (HFError::Request { .. }, _) => {
                anyhow!(
                    "the hub cannot be reached ({}); check the network and HF_ENDPOINT",
                    Error::from(error).root_cause()
                )
            }
            _ => error.into(),
        }
}

/// Passes the client's progress on to a watcher.
struct Relay {
    name: String,
    size_bytes: AtomicU64,
    watcher: Watcher,
}

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.size_bytes.store(*total_bytes, Ordering::Relaxed);
                0
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|it| it.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        (self.watcher)(&self.name, done, self.size_bytes.load(Ordering::Relaxed));
    }
}
