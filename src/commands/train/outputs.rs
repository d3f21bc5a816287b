//! The files that a run writes, checked against those that it reads before any work starts.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Args;
use super::keeping::{Keeper, Resumed};
use crate::commands::input::Network;
use crate::commands::output::{self, Place};
use crate::data::Location;
use crate::formats::Format;
use crate::model::Stored;

/// Only the lead has any.
#[derive(Default)]
pub struct Outputs {
    pub model: Option<(Place, Format)>,
    pub keeper: Keeper,
    /// The files that are read, and so must not be written.
    inputs: Vec<PathBuf>,
}

impl Outputs {
    pub fn new(
        args: &Args,
        location: &Location,
        (network, own): (Option<&Network>, Format),
        resumed: Option<&Resumed>,
    ) -> Result<Self> {
        let named = args
            .model
            .iter()
            .chain(&args.preprocessing.labels)
            .chain(args.keeping.input())
            .chain(&args.weights.path);
        let files = Vec::from_iter(
            named
                .chain(network.map_or(&[][..], Network::further_files))
                .cloned()
                .chain(location.files()),
        );
        let inputs = Vec::from_iter(files.iter().map(PathBuf::as_path));
        let stem: PathBuf = match location {
            Location::BuiltIn(set, _) => set.to_string().into(),
            Location::Folder(path) => {
                path.canonicalize()?.file_name().unwrap_or("model".as_ref()).into()
            }
            _ => args
                .dataset
                .file_stem()
                .filter(|_| args.dataset.is_file())
                .unwrap_or("model".as_ref())
                .into(),
        };
        let format = output::format(args.to, args.output.as_deref(), own)?;
        let trained = match network {
            Some(Network::Trained(it)) if format == Format::Gguf => {
                Stored { graph: it.graph.clone(), card: it.card.clone(), ..Stored::default() }
            }
            _ => Stored::default(),
        };
        output::check_suits(format, &trained)?;
        let place = Place::new(
            args.output.as_deref(),
            (&stem, format),
            args.reporting.overwrite(),
            &inputs,
        )?;
        let keeper = args.keeping.open(&args.reporting, &inputs, (&place.main, &stem), resumed)?;
        Ok(Self { model: Some((place, format)), keeper, inputs: files })
    }

    pub fn inputs(&self) -> Vec<&Path> {
        self.inputs.iter().map(PathBuf::as_path).collect()
    }
}
