//! `hf:OWNER/NAME[@REV][/FILE]`: brings what is needed of a repository into Hugging Face's cache.

mod listing;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use listing::Listing;

use super::repository::{self, MODULES};
use super::{shards, stays_inside};

const PREFIX: &str = "hf:";
const USUAL_REVISION: &str = "main";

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
        match Listing::of(self) {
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
}
