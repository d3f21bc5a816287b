//! Finds the model that an argument names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, bail};

use super::exit::usage;
use super::flags::{Reporting, Weights};
use crate::formats::hub::{Reference, Use};
pub use crate::formats::name_of;
use crate::formats::wording::{some_of, suggestion_for_path};
use crate::formats::{self, Content, Format, Opened, networks, sw};
use crate::model::{Model, Stored};
use crate::report::{Console, Download};

pub enum Network {
    Trained(Box<Model>),
    Program(Box<sw::Source>),
    BuiltIn(networks::Network),
}

impl Network {
    /// What was read for it besides the file that the user named.
    pub fn further_files(&self) -> &[PathBuf] {
        match self {
            Self::Trained(model) => &model.further_files,
            Self::Program(source) => source.further_files(),
            Self::BuiltIn(_) => &[],
        }
    }
}

/// A model whose tensors are not read yet.
pub struct File {
    pub format: Format,
    /// With its further files.
    pub size_bytes: u64,
    pub model: Stored,
}

/// What a command needs of a program that comes without weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Graph,
    Weights,
}

enum Found {
    File(Box<File>),
    /// With the size of its text.
    Source(Network, usize),
}

/// Opens a file or a folder, once that has come from the hub if `argument` names one there.
fn open_path(argument: &Path, purpose: Use, reporting: &Reporting) -> Result<Opened> {
    let Some(reference) =
        Reference::parse(argument).map_err(|it| usage(format!("{}: {it}", name_of(argument))))?
    else {
        return formats::open(argument);
    };
    let download = Download::new(&Console::new(reporting.quiet));
    let fetched =
        reference.fetch(purpose, Arc::new(move |name, done, all| download.show(name, done, all)));
    let (path, warning) = fetched.context(name_of(argument))?;
    let mut opened = formats::open(&path).context(name_of(argument))?;
    if let Content::Model(model) = &mut opened.content {
        model.warnings.extend(warning.map(|it| format!("{}: {it}", name_of(argument))));
        if path.is_file() {
            model.further_files.push(path);
            opened.size_bytes = 0;
        }
    }
    Ok(opened)
}

/// A file has the first claim to its name.
fn find(argument: &Path, purpose: Use, reporting: &Reporting) -> Result<Found> {
    let name = name_of(argument);
    if let Some(network) = networks::find(&name).filter(|_| !argument.is_file()) {
        return Ok(Found::Source(Network::BuiltIn(network), 0));
    }
    if name.chars().all(char::is_alphanumeric) && !argument.exists() {
        let names = networks::names();
        let (all, nearest) = (names.join(", "), suggestion_for_path(argument, &names));
        bail!("{name}: there is no such file, and the built-in networks are {all}{nearest}");
    }
    let on_the_hub = name.trim_start_matches("https://huggingface.co/");
    if let Some((owner, rest)) = on_the_hub.split_once('/')
        && !rest.contains('/')
        && !formats::MODEL_EXTENSIONS.contains(&&*formats::extension_of(argument))
        && !owner.contains([':', '.'])
        && !owner.is_empty()
        && !Path::new(owner).exists()
    {
        bail!("{name}: there is no such file; for a model on the hub, write hf:{on_the_hub}");
    }
    let opened = open_path(argument, purpose, reporting);
    let is_named_as_table = ["csv", "tsv"].contains(&&*formats::extension_of(argument));
    let is_model = matches!(opened, Ok(Opened { content: Content::Model(_), .. }));
    if is_named_as_table && argument.is_file() && !is_model {
        bail!(
            "{name} is a table, not a model; `train` takes one as --dataset, and `infer` after the model"
        );
    }
    let Opened { format, size_bytes, content } = opened?;
    Ok(match content {
        Content::Model(model) => {
            Found::File(File { format, size_bytes: size_bytes as u64, model: *model }.into())
        }
        Content::Program(text) => Found::Source(
            Network::Program(sw::Source::parse(&name, &text, argument.parent())?.into()),
            size_bytes,
        ),
    })
}

/// A program stays one unless it is given `weights`.
pub fn open(argument: &Path, weights: &Weights, reporting: &Reporting) -> Result<Network> {
    Ok(open_with_format(argument, weights, reporting)?.0)
}

pub fn open_with_format(
    argument: &Path,
    weights: &Weights,
    reporting: &Reporting,
) -> Result<(Network, Format)> {
    match find(argument, Use::Running, reporting)? {
        Found::Source(network, _) if weights.path.is_none() => Ok((network, Format::Program)),
        found => {
            let File { mut model, format, .. } = joined(found, argument, weights, reporting)?;
            model.drop_spare_tensors();
            Ok((Network::Trained(model.load().context(name_of(argument))?.into()), format))
        }
    }
}

pub fn open_file(
    argument: &Path,
    weights: &Weights,
    need: Need,
    reporting: &Reporting,
) -> Result<File> {
    let found = find(argument, Use::Reading, reporting)?;
    if need == Need::Weights && weights.path.is_none() && matches!(found, Found::Source(..)) {
        return Err(untrained(&name_of(argument)));
    }
    joined(found, argument, weights, reporting)
}

pub fn untrained(name: &str) -> Error {
    anyhow!(
        "{name}: this network has no trained weights; give them with --weights, or run `shrew train` on it"
    )
}

pub fn check_stdin<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    if paths.into_iter().filter(|path| *path == Path::new("-")).count() > 1 {
        return Err(usage("standard input can be read only once; name a file in place of one -"));
    }
    Ok(())
}

fn joined(found: Found, argument: &Path, weights: &Weights, reporting: &Reporting) -> Result<File> {
    let mut file = match found {
        Found::File(file) => *file,
        Found::Source(network, size_bytes) => File {
            format: Format::Program,
            size_bytes: size_bytes as u64,
            model: compiled(network)?,
        },
    };
    if let Some(path) = &weights.path {
        check_stdin([&argument.into(), path])?;
        let (name, model) = (name_of(path), &mut file.model);
        let Content::Model(given) = open_path(path, Use::Reading, reporting)?.content else {
            bail!("{name}: it is text, not a file of weights")
        };
        let unused =
            model.join(*given).with_context(|| format!("{} with {name}", name_of(argument)))?;
        model.warnings.extend((!unused.is_empty()).then(|| {
            format!("{name} has tensors that the model does not use: {}", some_of(&unused))
        }));
        model.further_files.push(path.clone());
    }
    file.size_bytes += file
        .model
        .further_files
        .iter()
        .filter_map(|it| it.metadata().ok())
        .map(|it| it.len())
        .sum::<u64>();
    Ok(file)
}

/// With fresh weights.
fn compiled(network: Network) -> Result<Stored> {
    let mut source = match network {
        Network::Trained(model) => return Ok(Stored::from(&*model)),
        Network::Program(source) => *source,
        Network::BuiltIn(network) => network.source(&[])?,
    };
    let untrainable =
        source.recipe().err().map(|cause| format!("its @training block is left out: {cause:#}"));
    source.skips_recipe = untrainable.is_some();
    let mut model = Stored::from(&source.compile(0, &[])?);
    model.warnings.extend(untrainable);
    Ok(model)
}
