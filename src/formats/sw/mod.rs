//! The `.sw` language: the text of a program in, a model with fresh parameters out.
//!
//! The `lexer` and the `parser` turn each file into `syntax`, and `module` adds its constants and
//! imports. The `compiler` then runs the entry graph on shapes alone, while the `operations` write
//! ONNX nodes into the `builder`. The manual is `docs/sw-language.md`.

mod builder;
mod compiler;
mod init;
mod lexer;
mod limits;
mod module;
mod operations;
mod options;
mod parser;
mod place;
mod settings;
mod size;
mod syntax;
#[cfg(test)]
mod tests;
mod training;
mod value;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
pub use builder::Parameter;
use compiler::Compiler;
pub use init::Init;
use module::{Loader, Module};
use place::{At, Warnings};
pub use training::Overruled;
use value::Value;

use crate::model::{Card, Model, Recipe, Settings};
use crate::runtime::Device;
use crate::runtime::graph::{Dim, Graph, NamedTensor, ValueInfo};
use crate::runtime::room::ensure_room;

/// A program that has been read, but not yet given a seed or the shapes of its data.
pub struct Source {
    module: Module,
    imports: Vec<PathBuf>,
    card: Card,
    preferences: Preferences,
    warnings: Warnings,
    pub overruled: Overruled,
    /// For a use other than training, which a setting that cannot be trained with need not stop.
    pub skips_recipe: bool,
}

/// How `@config` asks to be run, where nothing else says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preferences {
    pub seed: Option<u64>,
    pub device: Option<Device>,
}

impl Source {
    /// `name` is for messages, and `folder` is where imports are found.
    pub fn parse(name: &str, bytes: &[u8], folder: Option<&Path>) -> Result<Self> {
        Self::parse_with(name, bytes, folder, &Settings::new())
    }

    /// `settings` replace the constants of the same names in its `@config`, unless they are null.
    pub fn parse_with(
        name: &str,
        bytes: &[u8],
        folder: Option<&Path>,
        settings: &Settings,
    ) -> Result<Self> {
        let (mut loader, given) = (Loader::default(), settings.iter().filter(|it| !it.1.is_null()));
        loader.settings.extend(given.map(|(key, it)| (key.clone(), Value::from_json(it))));
        let module = loader.load(name, bytes, folder, String::new())?;
        let mut warnings = loader.warnings;
        let preferences = settings::preferences(&module, &mut warnings)?;
        settings::warn_of_inference(&module, &mut warnings)?;
        let (metadata, sampling) = (settings::description(&module)?, training::sampling(&module)?);
        let card = Card { metadata, sampling, ..Card::default() };
        let (imports, overruled) = (loader.imports, Overruled::default());
        Ok(Self { module, imports, card, preferences, warnings, overruled, skips_recipe: false })
    }

    /// What it imports, at any depth. No output may replace these.
    pub fn further_files(&self) -> &[PathBuf] {
        &self.imports
    }

    /// The constants of its `@config`.
    pub fn settings(&self) -> Settings {
        self.module.constants.iter().map(|(key, it)| (key.clone(), it.to_json())).collect()
    }

    /// A field of its `@model`, as JSON unless it is a string.
    pub fn described(&self, field: &str) -> Option<&str> {
        self.card.metadata.get(field).map(String::as_str)
    }

    /// The graph, and what it needs of weights that come from elsewhere.
    pub fn outline(&self) -> Result<(Graph, BTreeMap<String, Parameter>)> {
        Compiler::for_outline().compile(&self.module, settings::entry(&self.module)?, &[])
    }

    pub fn preferences(&self) -> Preferences {
        self.preferences.clone()
    }

    /// What its `@training` block asks for.
    pub fn recipe(&self) -> Result<Option<Recipe>> {
        self.read_recipe(&mut Warnings::default())
    }

    fn read_recipe(&self, warnings: &mut Warnings) -> Result<Option<Recipe>> {
        let block = self.module.syntax.training.as_ref().filter(|_| !self.skips_recipe);
        block.map(|it| training::recipe(&self.module, it, self.overruled, warnings)).transpose()
    }

    /// The inputs of the model, as it declares them.
    pub fn inputs(&self) -> Result<Vec<ValueInfo>> {
        compiler::declared_inputs(&self.module, settings::entry(&self.module)?)
    }

    /// The fixed sizes in `input_shapes`, which is for the first inputs, fill in those that the
    /// source leaves open. They never overrule it, and a shape of another rank fills in nothing.
    pub fn compile(&self, seed: u64, input_shapes: &[Vec<Dim>]) -> Result<Model> {
        let mut compiler = Compiler::new(self.warnings.clone());
        let training = self.read_recipe(&mut compiler.warnings)?;
        let entry = settings::entry(&self.module)?;
        let (graph, parameters) = compiler.compile(&self.module, entry, input_shapes)?;
        let sizes = parameters
            .values()
            .map(|it| it.dtype.size_bytes() * it.shape.iter().product::<usize>());
        ensure_room(sizes.sum()).map_err(anyhow::Error::from).at(&self.module.start)?;
        let tensors =
            parameters.into_iter().map(|(key, Parameter { dtype, shape, init, role })| {
                let tensor = init.tensor(dtype, &shape, seed, &key);
                (key, NamedTensor { tensor, role })
            });
        let card = Card { training, ..self.card.clone() };
        let model = Model {
            graph: Some(graph),
            tensors: tensors.collect(),
            card,
            further_files: self.imports.clone(),
            warnings: compiler.warnings.into_lines(),
        };
        Ok(model)
    }
}
