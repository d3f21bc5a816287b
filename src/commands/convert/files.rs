//! The files that a conversion writes, and the older ones whose place they take.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::commands::output::Place;
use crate::formats::Format;
use crate::formats::destination::{Destination, Overwrite};
use crate::formats::output::Output;

pub struct Files {
    /// One for each output.
    pub destinations: Vec<Destination>,
    /// Of a model of the same name that was sharded otherwise. Left there, it would be opened instead.
    superseded: Vec<PathBuf>,
    /// It goes again if nothing is written to it.
    new_folder: Option<PathBuf>,
}

/// Whether `name` is the whole, a shard or the index of the safetensors model `stem`.
fn is_part_of(stem: &str, name: &str) -> bool {
    let masked = name.strip_prefix(stem).map(|it| it.replace(|it: char| it.is_ascii_digit(), "0"));
    let endings = [".safetensors", ".safetensors.index.json", "-00000-of-00000.safetensors"];
    masked.is_some_and(|it| endings.contains(&&*it))
}

impl Files {
    /// `path` is the model's file, which is in the folder `given` if that is another path.
    pub fn open(
        (given, path): (&Path, &Path),
        (format, outputs): (Format, &[Output]),
        overwrite: Overwrite,
        inputs: &[&Path],
    ) -> Result<Self> {
        let new_folder = (given != path && !given.exists()).then(|| given.to_owned());
        new_folder
            .as_ref()
            .map(fs::create_dir)
            .transpose()
            .with_context(|| given.display().to_string())?;
        let mut it = Self { destinations: Vec::new(), superseded: Vec::new(), new_folder };
        let place = Place::new(Some(path), (path, format), overwrite, inputs)?;
        it.destinations = place.all(outputs.iter().map(|it| &*it.file_name), inputs)?;
        let file_name = place.file_name();
        if let Some(stem) = file_name
            .strip_suffix(".safetensors")
            .filter(|_| format == Format::Safetensors && place.main.is_file())
        {
            for entry in fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if is_part_of(stem, &name) && outputs.iter().all(|it| it.file_name != name) {
                    Destination::named(&path.with_file_name(&name), overwrite, inputs)?;
                    it.superseded.push(path.with_file_name(name));
                }
            }
        }
        Ok(it)
    }

    /// Returns how many there were.
    pub fn remove_superseded(&self) -> Result<usize> {
        for path in &self.superseded {
            fs::remove_file(path)
                .with_context(|| format!("cannot remove the older {}", path.display()))?;
        }
        Ok(self.superseded.len())
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        let _ = self.new_folder.as_ref().map(fs::remove_dir);
    }
}
