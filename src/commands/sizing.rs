//! The flags that size a model's inputs, for `profile` and `bench`.

use anyhow::Result;
use clap::Args;

use super::exit::usage;
use super::feed::{Feed, listed};
use super::flags::count;
use crate::measure::shapes::{self, Wishes};
use crate::runtime::graph::ValueInfo;

#[derive(Args, Default)]
#[command(next_help_heading = "Inputs")]
pub struct Sizing {
    /// The shape of an input, as in x=1x3x224x224
    #[arg(long = "shape", value_name = "[NAME=]SHAPE", value_parser = named_shape)]
    shapes: Vec<(Option<String>, Vec<usize>)>,

    /// The size of a named dimension, as in batch=8
    #[arg(long = "dim", value_name = "NAME=N", value_delimiter = ',', value_parser = named_size)]
    dims: Vec<(String, usize)>,

    #[command(flatten)]
    pub feed: Feed,

    /// The length of a prompt [default: 512]
    #[arg(long, value_name = "N", value_parser = count, conflicts_with_all = ["shapes", "dims", "tensors"])]
    pub prompt_tokens: Option<usize>,

    /// The tokens to write after it [default: 128]
    #[arg(long, value_name = "N", value_parser = count, conflicts_with_all = ["shapes", "dims", "tensors"])]
    pub new_tokens: Option<usize>,
}

pub fn shape(text: &str) -> Result<Vec<usize>, String> {
    let sizes = text.split(['x', ',', '×']).map(|size| size.trim().parse());
    sizes.collect::<Result<_, _>>().map_err(|_| "a shape is written as 1x3x224x224".into())
}

fn named_shape(text: &str) -> Result<(Option<String>, Vec<usize>), String> {
    match text.rsplit_once('=') {
        Some((name, "")) => Ok((Some(name.into()), Vec::new())),
        Some((name, sizes)) => Ok((Some(name.into()), shape(sizes)?)),
        None => Ok((None, shape(text)?)),
    }
}

fn named_size(text: &str) -> Result<(String, usize), String> {
    let pair =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.into(), size.parse().ok()?)));
    pair.ok_or_else(|| "give a name and a whole number, as in batch=8".into())
}

impl Sizing {
    /// Each name must be known to at least one of `models`, which are names with their inputs.
    pub fn check(&self, models: &[(&str, &[ValueInfo])]) -> Result<()> {
        let names = Vec::from_iter(models.iter().map(|it| it.0)).join(", ");
        let declared: Vec<ValueInfo> = models.iter().flat_map(|it| it.1.to_vec()).collect();
        let refuse = |cause: String| Err(usage(format!("{names}: {cause}")));
        let (dims, inputs) = (shapes::dim_names(&declared), listed(&declared));
        if let Some((dim, _)) = self.dims.iter().find(|(dim, _)| !dims.contains(&dim.as_str())) {
            return refuse(match dims.is_empty() {
                true => {
                    format!("there is no dimension {dim:?}, nor any with a name: it takes {inputs}")
                }
                false => {
                    format!("there is no dimension {dim:?}; the named ones are {}", dims.join(", "))
                }
            });
        }
        for (name, _) in &self.shapes {
            match name {
                Some(name) if !declared.iter().any(|input| input.name == *name) => {
                    return refuse(format!("there is no input {name:?}; it takes {inputs}"));
                }
                None if models.iter().any(|it| it.1.len() != 1) => {
                    return refuse(format!("--shape needs an input's name; it takes {inputs}"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn is_given(&self) -> bool {
        self.shapes.len() + self.dims.len() + self.feed.tensors.len() > 0
    }

    pub fn wishes(&self, declared: &[ValueInfo]) -> Wishes {
        let shapes = self.shapes.iter().filter_map(|(name, shape)| {
            Some((name.as_ref().or(declared.first().map(|it| &it.name))?.clone(), shape.clone()))
        });
        let own = shapes::dim_names(declared);
        let dims = self.dims.iter().filter(|(dim, _)| own.contains(&dim.as_str()));
        Wishes { shapes: shapes.collect(), dims: dims.cloned().collect() }
    }
}
