//! A *module* is one parsed file with its constants worked out and its imports loaded.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::compiler::constant;
use super::limits::{MAX_FILE_BYTES, MAX_FILES};
use super::parser::parse;
use super::place::{At, File, Place, Warnings};
use super::syntax::{Import, Name, Syntax};
use super::value::Value;

pub struct Module {
    pub start: Place,
    /// What stands before the names of its graphs in keys, such as `blocks::`.
    pub prefix: String,
    pub syntax: Syntax,
    pub constants: BTreeMap<String, Value>,
    /// An import that fails is an error only if something calls into it.
    pub imports: BTreeMap<String, Result<Module>>,
}

#[derive(Default)]
pub struct Loader {
    pub warnings: Warnings,
    /// Every path that an import has named, even one that failed.
    pub imports: Vec<PathBuf>,
    /// These replace the values of the first file's constants.
    pub settings: BTreeMap<String, Value>,
    /// The files whose imports are being followed.
    open: Vec<PathBuf>,
}

impl Loader {
    pub fn load(
        &mut self,
        name: &str,
        bytes: &[u8],
        folder: Option<&Path>,
        prefix: String,
    ) -> Result<Module> {
        let file = decode(name, bytes)?;
        let mut module = Module {
            syntax: parse(&file, &mut self.warnings)?,
            start: Place { file, offset_bytes: 0 },
            prefix,
            constants: BTreeMap::new(),
            imports: BTreeMap::new(),
        };
        let settings = std::mem::take(&mut self.settings);
        for field in &module.syntax.config {
            let given = settings.get(&field.name.text).cloned();
            let value = given.map_or_else(|| constant(&module, &field.value), Ok)?;
            module.constants.insert(field.name.text.clone(), value);
        }
        for Import { path, alias: Name { text: alias, place } } in &module.syntax.imports {
            let imported = self.import(path, folder, format!("{}{alias}::", module.prefix));
            if let Err(error) = &imported {
                let reason = format!("{error:#}");
                let headline = reason.lines().next().unwrap_or_default();
                self.warnings.add(place, format!("the import `{alias}` has no effect: {headline}"));
            }
            if module.imports.insert(alias.clone(), imported.at(place)).is_some() {
                return Err(place.error(format_args!("`{alias}` already names an import")));
            }
        }
        Ok(module)
    }

    fn import(&mut self, path: &str, folder: Option<&Path>, prefix: String) -> Result<Module> {
        let path = folder.context("this source is in no folder to import from")?.join(path);
        self.imports.push(path.clone());
        ensure!(self.imports.len() < MAX_FILES, "a program may have at most {MAX_FILES} files");
        let unreadable = || format!("cannot read {}", path.display());
        let identity = path.canonicalize().with_context(unreadable)?;
        ensure!(!self.open.contains(&identity), "{} imports itself", path.display());
        // Opening a pipe or a device could wait for ever.
        ensure!(identity.is_file(), "{} is not a file", path.display());
        let mut bytes = Vec::new();
        fs::File::open(&path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(unreadable)?;
        self.open.push(identity);
        let module = self.load(&path.to_string_lossy(), &bytes, path.parent(), prefix);
        self.open.pop();
        module
    }
}

fn decode(name: &str, bytes: &[u8]) -> Result<Arc<File>> {
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        "{name}: a file may have at most {MAX_FILE_BYTES} bytes"
    );
    let (valid, invalid) =
        bytes.utf8_chunks().next().map_or(("", &[][..]), |it| (it.valid(), it.invalid()));
    let text = valid.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let end = Place { offset_bytes: text.len(), file: Arc::new(File { name: name.into(), text }) };
    ensure!(invalid.is_empty(), end.error("this is not UTF-8 text; save the file as UTF-8"));
    Ok(end.file)
}
