//! Which model is quantized, and where the result goes.

use std::io::{self, BufRead, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Args;
use crate::commands::exit::usage;
use crate::commands::output::Place;
use crate::formats::hub::Reference;
use crate::formats::repository::{CONFIG, OWN_FAMILY, check_family};
use crate::formats::{self, Content, Format, MODEL_EXTENSIONS};
use crate::quantize::{Family, sign_of_quantizing};

/// Also says whether it was found in the current folder.
pub fn source(given: Option<&Path>) -> Result<(PathBuf, bool)> {
    let is_piped = || {
        !io::stdin().is_terminal() && io::stdin().lock().fill_buf().is_ok_and(|it| !it.is_empty())
    };
    if let Some(path) = given.or_else(|| is_piped().then_some("-".as_ref())) {
        return Ok((path.into(), false));
    }
    let has_own_family = [CONFIG, OWN_FAMILY].iter().all(|it| Path::new(it).is_file());
    if has_own_family || check_family(".".as_ref()).is_ok() {
        return Ok((".".into(), true));
    }
    let mut found =
        Vec::from_iter(std::fs::read_dir(".")?.flatten().map(|it| PathBuf::from(it.file_name())));
    found.retain(|it| is_candidate(it));
    found.sort();
    match &found[..] {
        [only] => Ok((only.clone(), true)),
        [] => Err(usage(
            "there is no model on standard input, and none here that is not quantized; name one",
        )),
        _ => {
            let names = Vec::from_iter(found.iter().map(|it| it.display().to_string()));
            Err(usage(format!(
                "there are several models here; name one of them: {}",
                names.join(", ")
            )))
        }
    }
}

fn is_candidate(path: &Path) -> bool {
    let Some(extension) = path
        .extension()
        .filter(|own| MODEL_EXTENSIONS.iter().any(|it| own.eq_ignore_ascii_case(it)))
    else {
        return false;
    };
    let stem = path.with_extension("");
    let is_numbered =
        stem.extension().is_some_and(|it| it.as_encoded_bytes().iter().all(u8::is_ascii_digit));
    let is_older_copy = is_numbered && stem.with_extension(extension).exists();
    let is_open = || matches!(formats::open(path).map(|it| it.content), Ok(Content::Model(it)) if sign_of_quantizing(&it).is_none());
    !is_older_copy
        && !path.as_os_str().as_encoded_bytes().starts_with(b".")
        && path.is_file()
        && is_open()
}

pub fn place(
    args: &Args,
    source: &Path,
    (family, format): (Family, Format),
    inputs: &[&Path],
) -> Result<Place> {
    let named = args.output.as_deref().or(formats::is_standard_stream(source).then_some(source));
    // A folder keeps its whole name, and what is no file gives its last part to the current folder.
    let on_the_hub = Reference::parse(source)?.map(|it| PathBuf::from(it.stem()));
    let stem = match source.is_dir() {
        true if source == "." && args.model.is_none() => {
            source.canonicalize()?.file_name().unwrap_or_default().into()
        }
        true if source.file_name().is_none() => source.canonicalize()?,
        true => source.components().collect(),
        false if source.is_file() => source.with_extension(""),
        false => on_the_hub.unwrap_or(source.file_name().unwrap_or_default().into()),
    };
    Place::new(
        named,
        (&stem.with_added_extension(family.name()), format),
        args.reporting.overwrite(),
        inputs,
    )
}
