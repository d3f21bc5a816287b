//! Tells what kind of data a name stands for, and reads it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::table::{self, Sheet};
use super::tensors::Tensors;
use super::{BuiltIn, Dataset, Listener, Part, Pictures, image, read_text, text};
use crate::formats;
use crate::formats::wording::suggestion_for_path;
use crate::model::Model;

const TABLE_EXTENSIONS: [&str; 4] = ["csv", "tsv", "tab", "data"];
const SPREADSHEET_EXTENSIONS: [&str; 5] = ["xlsx", "xls", "ods", "numbers", "parquet"];
const TENSOR_EXTENSIONS: [&str; 6] = ["safetensors", "npz", "npy", "hrry", "hurray", "pt"];
const TRAINING_FOLDERS: [&str; 2] = ["train", "training"];
/// Beside one of those, the first of these subfolders is a folder's test part.
const TEST_FOLDERS: [&str; 5] = ["test", "testing", "val", "valid", "validation"];
/// Where data is, and of what kind.
#[derive(Clone)]
pub enum Location {
    /// With the folder that has its files, if the user names one.
    BuiltIn(BuiltIn, Option<PathBuf>),
    Folder(PathBuf),
    Table(PathBuf),
    Text(PathBuf),
    Tensors(PathBuf),
}

pub enum Source {
    Pictures(Pictures),
    Table(Sheet),
    Text(Bytes),
    Tensors(Tensors),
}

impl Location {
    /// A file has the first claim to its name, and a folder the last. Where the name leaves a doubt,
    /// a file is a table if that is what the caller expects.
    pub fn find(path: &Path, data_dir: Option<&Path>, expects_table: bool) -> Result<Self> {
        let (name, extension) = (path.display(), formats::extension_of(path));
        if let Some(set) = BuiltIn::find(path) {
            return Ok(Self::BuiltIn(set, data_dir.map(Into::into)));
        }
        if !path.exists() && !formats::is_standard_stream(path) {
            let names = BuiltIn::ALL.map(|it| it.to_string());
            bail!(
                "{name}: there is no such file or folder, and the built-in data sets are {}{}",
                names.join(", "),
                suggestion_for_path(path, &names.each_ref().map(String::as_str))
            );
        }
        Ok(match &*extension {
            _ if path.is_dir() => Self::Folder(path.into()),
            _ if image::has_extension(path) => bail!("{name} is one image; name a folder of them"),
            it if SPREADSHEET_EXTENSIONS.contains(&it) => {
                bail!("{name}: shrew reads tables as text; save it as CSV")
            }
            it if TENSOR_EXTENSIONS.contains(&it) || it == "pb" => Self::Tensors(path.into()),
            it if TABLE_EXTENSIONS.contains(&it) => Self::Table(path.into()),
            _ if path.is_file() && formats::tensors::is_binary(path) => Self::Tensors(path.into()),
            _ if expects_table => Self::Table(path.into()),
            _ => Self::Text(path.into()),
        })
    }

    pub fn name(&self) -> String {
        match self {
            Self::BuiltIn(set, None) => set.to_string(),
            Self::BuiltIn(_, Some(path))
            | Self::Folder(path)
            | Self::Table(path)
            | Self::Text(path)
            | Self::Tensors(path) => formats::name_of(path),
        }
    }

    /// Those that no output may replace.
    pub fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::BuiltIn(set, folder) => folder.iter().flat_map(|it| set.files(it)).collect(),
            Self::Folder(folder) => super::files::expand(std::slice::from_ref(folder))
                .into_iter()
                .map(|it| it.path)
                .collect(),
            Self::Table(path) | Self::Text(path) | Self::Tensors(path) => vec![path.clone()],
        }
    }

    /// Whether the data comes in a training part and a test part.
    pub fn has_parts(&self) -> bool {
        match self {
            Self::Folder(folder) => part_of(folder, Part::Test).is_some(),
            other => matches!(other, Self::BuiltIn(..)),
        }
    }

    /// Where the images of `part` are: in `folder` itself, unless that has subfolders for the parts.
    pub fn folder_of(folder: &Path, part: Part) -> PathBuf {
        part_of(folder, part).or_else(|| part_of(folder, Part::Train)).unwrap_or(folder.into())
    }

    /// All of it, unless it has parts.
    pub fn read(&self, part: Part, listener: &mut dyn Listener) -> Result<Source> {
        match self {
            Self::BuiltIn(set, folder) => Ok(Source::Pictures(Pictures::of_set(
                set.load(part, folder.as_deref(), listener)?,
                set.labels(),
            ))),
            Self::Folder(folder) => {
                Pictures::in_folder(&Self::folder_of(folder, part), listener).map(Source::Pictures)
            }
            Self::Table(path) => Sheet::read(path).map(Source::Table).context(self.name()),
            Self::Text(path) => read_text(path).map(|it| Source::Text(it.into())),
            Self::Tensors(path) => Tensors::new(formats::tensors::read(path)?)
                .map(Source::Tensors)
                .context(self.name()),
        }
    }
}

/// The subfolder for `part`, if the classes are one level further down.
fn part_of(folder: &Path, part: Part) -> Option<PathBuf> {
    let has_classes = |it: &PathBuf| {
        fs::read_dir(it).into_iter().flatten().flatten().any(|it| it.path().is_dir())
    };
    let entries = Vec::from_iter(fs::read_dir(folder).ok()?.flatten());
    let named = |names: &[&str]| {
        let spelt =
            |name| entries.iter().filter(move |it| it.file_name().eq_ignore_ascii_case(name));
        names.iter().find_map(|name| spelt(name).map(|it| it.path()).filter(has_classes).max())
    };
    let training = named(&TRAINING_FOLDERS)?;
    match part {
        Part::Train => Some(training),
        Part::Test => named(&TEST_FOLDERS),
    }
}

impl Source {
    /// As the card of `model` says. Images are decoded on `threads`.
    pub fn dataset(
        &self,
        model: &Model,
        threads: usize,
        listener: &mut dyn Listener,
    ) -> Result<Dataset> {
        let (graph, card) = (model.graph()?, &model.card);
        match self {
            Self::Pictures(pictures) => {
                let image =
                    card.image.as_ref().context("the model does not say how to read an image")?;
                pictures.dataset(image, &pictures.classes.in_model(card)?, threads, listener)
            }
            Self::Table(sheet) if card.language.is_some() => {
                table::sentences::dataset(sheet, model, listener)
            }
            Self::Table(sheet) => table::dataset(sheet, model, listener),
            Self::Text(bytes) => text::dataset(bytes, model),
            Self::Tensors(tensors) => tensors.dataset(&graph.inputs),
        }
    }
}
