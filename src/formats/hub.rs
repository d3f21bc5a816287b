//! `hf:OWNER/NAME[@REV][/FILE]`: brings what is needed of a repository into Hugging Face's cache.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};

use super::repository::{self, CONFIG, MODULES, OWN_FAMILY, SETTINGS_FILES, TOKENIZER_FILES};
use super::shards;

const PREFIX: &str = "hf:";
const USUAL_REVISION: &str = "main";
/// How long the hub has to say what a repository holds, unless `HF_HUB_ETAG_TIMEOUT` says.
const PATIENCE_SECONDS: u64 = 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    owner: String,
    name: String,
    revision: String,
    /// A file or a subfolder, or empty.
    path: String,
}

/// What a command is going to do with a model.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Its weights are then not worth downloading unless shrew knows its family.
    Running,
    Reading,
}

/// Hears a file's name, how many of its bytes have come, and how many it has.
pub type Watcher = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

impl Reference {
    /// `None` if `argument` is a path. A file has the first claim to its name.
    pub fn parse(argument: &Path) -> Result<Option<Self>> {
        let Some(text) =
            argument.to_str().and_then(|it| it.strip_prefix(PREFIX)).filter(|_| !argument.exists())
        else {
            return Ok(None);
        };
        let mut parts = text.trim_matches('/').splitn(3, '/');
        let [owner, name, path] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let (name, revision) = name.split_once('@').unwrap_or((name, USUAL_REVISION));
        let revision = revision.replace("%2F", "/");
        let is_name = |it: &str| {
            it.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
                && it.chars().any(|it| it != '.')
        };
        ensure!(
            is_name(owner)
                && is_name(name)
                && revision.split('/').all(is_name)
                && stays_inside(path),
            "a model on the hub is named hf:OWNER/NAME[@REVISION][/FILE], as in hf:openai-community/gpt2"
        );
        Ok(Some(Self { owner: owner.into(), name: name.into(), revision, path: path.into() }))
    }

    /// What a file that is made from it may be named after.
    pub fn stem(&self) -> &str {
        let file = Some(Path::new(&self.path)).filter(|it| it.extension().is_some());
        file.and_then(|it| it.file_stem()?.to_str())
            .filter(|&it| it != "model")
            .unwrap_or(&self.name)
    }

    /// The file or the folder in the cache, and a warning if that may be out of date.
    pub fn fetch(&self, purpose: Use, watcher: Watcher) -> Result<(PathBuf, Option<String>)> {
        let is_set = |name| {
            env::var(name).is_ok_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()))
        };
        if is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE") {
            return Ok((
                self.cached().context(
                    "the cache does not have all of it, and HF_HUB_OFFLINE is set; unset that to download it",
                )?,
                None,
            ));
        }
        match self.listing() {
            Ok(listing) => Ok((listing.fetch(purpose, watcher)?, None)),
            Err(cause) => {
                let warning = format!("using the copy in the cache: {cause:#}");
                Ok((self.cached().ok_or(cause)?, Some(warning)))
            }
        }
    }

    /// The file or the folder, if the cache has enough of it to go on without the hub.
    fn cached(&self) -> Option<PathBuf> {
        let path = self.snapshot()?.join(&self.path);
        (path.is_file() || shards::model_in(&path).is_ok()).then_some(())?;
        let knows_modules =
            path.join(MODULES).is_file() || self.absence(MODULES).is_some_and(|it| it.exists());
        (knows_modules || !repository::may_have_modules(&path)).then_some(path)
    }

    /// The cache's folder for the commit that the revision last stood for.
    fn snapshot(&self) -> Option<PathBuf> {
        let own =
            hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.owner, self.name));
        let commit = fs::read_to_string(own.join("refs").join(&self.revision))
            .unwrap_or(self.revision.clone());
        Some(own.join("snapshots").join(commit.trim())).filter(|it| it.is_dir())
    }

    /// The empty file by which the cache remembers that the repository has no file `name`.
    fn absence(&self, name: &str) -> Option<PathBuf> {
        let snapshot = self.snapshot()?;
        let own = snapshot.parent()?.with_file_name(".no_exist").join(snapshot.file_name()?);
        Some(own.join(&self.path).join(name))
    }

    fn listing(&self) -> Result<Listing<'_>> {
        let (own, (sender, receiver)) = (self.clone(), mpsc::channel());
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
        let (info, repository) = answer.map_err(|it| self.explain(it))?;
        let files = info
            .siblings
            .into_iter()
            .flatten()
            .map(|it| it.rfilename)
            .filter(|it| stays_inside(it))
            .collect();
        Ok(Listing { reference: self, repository, commit: info.sha.unwrap_or_default(), files })
    }

    fn explain(&self, error: HFError) -> Error {
        let code = match &error {
            HFError::AuthRequired { context }
            | HFError::Forbidden { context }
            | HFError::RepoNotFound { context: Some(context), .. }
            | HFError::RevisionNotFound { context: Some(context), .. } => {
                context.error_code.as_deref()
            }
            _ => None,
        };
        let token = "set HF_TOKEN to a token of an account that may read it";
        match (&error, code) {
            (_, Some("GatedRepo")) => {
                anyhow!("it is gated; accept its terms on its page at the hub, and {token}")
            }
            (_, Some("RevisionNotFound")) => {
                anyhow!("it has no revision {:?}", self.revision)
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
}

fn stays_inside(path: &str) -> bool {
    !path.starts_with('/') && path.split(['/', '\\']).all(|it| it != "..")
}

/// What a repository holds at one commit.
struct Listing<'a> {
    reference: &'a Reference,
    repository: HFRepositorySync<RepoTypeModel>,
    commit: String,
    files: BTreeSet<String>,
}

impl Listing<'_> {
    fn fetch(&self, purpose: Use, watcher: Watcher) -> Result<PathBuf> {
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
        let local = download.send().map_err(|it| self.reference.explain(it))?;
        // The client keeps whatever a server sends, even the page of an error.
        let (expected, found) = (relay.size_bytes.load(Ordering::Relaxed), local.metadata()?.len());
        if expected > 0 && found != expected {
            [local.canonicalize()?, local].iter().for_each(|it| drop(fs::remove_file(it)));
            bail!("{name} came as {found} bytes, not {expected}; try again");
        }
        Ok(local)
    }
}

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
