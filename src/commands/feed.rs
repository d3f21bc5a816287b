//! `--input` and `--engine`: the tensors that a model is given, and what runs it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};

use super::input::name_of;
use crate::formats;
use crate::infer::EngineChoice;
use crate::runtime::graph::ValueInfo;
use crate::runtime::lower::check_inputs;
use crate::runtime::program::Type;
use crate::runtime::tensor::Tensor;

#[derive(Args, Default)]
pub struct Feed {
    /// A tensor for the input NAME, or all by name.
    ///
    /// The file is npy, npz, safetensors, an ONNX .pb, or of any other format. Tensors are never
    /// preprocessed.
    #[arg(long = "input", value_name = "[NAME=]FILE")]
    pub tensors: Vec<String>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum EngineName {
    Native,
    Tract,
    #[default]
    Auto,
}

impl From<EngineName> for EngineChoice {
    fn from(name: EngineName) -> Self {
        match name {
            EngineName::Native => Self::Native,
            EngineName::Tract => Self::Tract,
            EngineName::Auto => Self::Auto,
        }
    }
}

/// `x: f32 [N, 3]; mask: bool [N]`.
pub fn listed(infos: &[ValueInfo]) -> String {
    if infos.is_empty() {
        return "nothing".into();
    }
    infos.iter().map(ValueInfo::to_string).collect::<Vec<_>>().join("; ")
}

fn split(argument: &str) -> (Option<&str>, &Path) {
    match argument.split_once('=').filter(|_| !Path::new(argument).is_file()) {
        Some((name, path)) => (Some(name), path.as_ref()),
        None => (None, argument.as_ref()),
    }
}

impl Feed {
    pub fn files(&self) -> Vec<PathBuf> {
        self.tensors.iter().map(|argument| split(argument).1.into()).collect()
    }

    /// By name. Each is one of `declared`, but some of those may be left out.
    pub fn read(&self, declared: &[ValueInfo]) -> Result<BTreeMap<String, Tensor>> {
        let mut given = BTreeMap::new();
        for (name, path) in self.tensors.iter().map(|argument| split(argument)) {
            let found = formats::tensors::read(path)?;
            let added = choose(found, name, declared).and_then(|chosen| {
                chosen.into_iter().try_for_each(|(name, tensor)| {
                    check(&name, &tensor, declared)?;
                    ensure!(!given.contains_key(&name), "the input {name:?} is given twice");
                    given.insert(name, tensor);
                    Ok(())
                })
            });
            added.with_context(|| name_of(path))?;
        }
        Ok(given)
    }

    /// The same for a model with a tokenizer, which needs only `input_ids`: no token is then padding,
    /// and all are of one text. A mask that hides nothing may be given even if it takes none.
    pub fn read_tokens(&self, declared: &[ValueInfo]) -> Result<BTreeMap<String, Tensor>> {
        let (mask, mut all) = ("attention_mask", declared.to_vec());
        let takes_mask = declared.iter().any(|it| it.name == mask);
        let is_spare = !takes_mask
            && self.tensors.iter().any(|it| {
                split(it).0 == Some(mask) || split(it).1.extension().is_some_and(|it| it != "npy")
            });
        all.extend(
            declared
                .first()
                .filter(|_| is_spare)
                .map(|it| ValueInfo { name: mask.into(), ..it.clone() }),
        );
        let mut given = self.read(&all)?;
        let hides = |mask: Tensor| !mask.scalars().all(|it| it.is_true());
        ensure!(
            takes_mask || !given.remove(mask).is_some_and(hides),
            "the model takes no {mask}; pad at the end, where it changes no earlier score, and leave the mask out"
        );
        if let Some(ids) = given.get("input_ids").cloned() {
            for info in declared.iter().filter(|it| [mask, "token_type_ids"].contains(&&*it.name)) {
                given.entry(info.name.clone()).or_insert(Tensor::filled(
                    info.dtype,
                    ids.shape(),
                    (info.name == mask).into(),
                ));
            }
        }
        Ok(given)
    }
}

/// Which of a file's tensors are meant, each under the name of the input that it is for.
fn choose(
    mut found: Vec<(String, Tensor)>,
    name: Option<&str>,
    declared: &[ValueInfo],
) -> Result<Vec<(String, Tensor)>> {
    match (name, &mut found[..], declared) {
        (_, [], _) => bail!("it holds no tensors"),
        (Some(name), [(own, _)], _) => *own = name.into(),
        (Some(name), ..) => {
            let held = Vec::from_iter(found.iter().map(|(own, _)| own.as_str())).join(", ");
            found.retain(|(own, _)| own == name);
            ensure!(!found.is_empty(), "it holds no tensor {name:?}, only {held}");
        }
        (None, [(own, _)], [only]) => own.clone_from(&only.name),
        (None, [(own, _)], [_, ..]) if own.is_empty() => {
            bail!(
                "write --input NAME=FILE to say which input it is; the model takes {}",
                listed(declared)
            )
        }
        _ => {}
    }
    Ok(found)
}

fn check(name: &str, tensor: &Tensor, declared: &[ValueInfo]) -> Result<()> {
    let Some(info) = declared.iter().find(|info| info.name == name) else {
        bail!("the model has no input {name:?}; it takes {}", listed(declared));
    };
    check_inputs(slice::from_ref(info), &[Type::of(tensor)]).or_else(|cause| {
        let differs = if info.dtype == tensor.dtype() { "shape" } else { "type" };
        bail!("{cause}; save it with the model's {differs}")
    })
}
