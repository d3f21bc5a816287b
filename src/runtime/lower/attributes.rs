//! A node's attributes. One that is left unread is an error, so nothing in a model is ignored.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::Unsupported;
use crate::runtime::graph::{Attribute, Node, Subgraph};
use crate::runtime::tensor::{DType, Tensor};

pub struct Attributes<'a> {
    node: &'a Node,
    unread: BTreeSet<&'a str>,
}

macro_rules! getters {
    ($($name:ident -> $type:ty, $kind:literal: $pattern:pat => $value:expr;)*) => {$(
        pub fn $name(&mut self, name: &str) -> Result<Option<$type>> {
            self.unread.remove(name);
            match self.node.attributes.get(name) {
                None => Ok(None),
                Some($pattern) => Ok(Some($value)),
                Some(_) => bail!("the attribute {name:?} must be {}", $kind),
            }
        }
    )*};
}

impl<'a> Attributes<'a> {
    pub fn of(node: &'a Node) -> Self {
        Self { node, unread: node.attributes.keys().map(String::as_str).collect() }
    }

    pub fn finish(self) -> Result<()> {
        match self.unread.first() {
            Some(name) => bail!(Unsupported(format!("the attribute {name:?} is not supported"))),
            None => Ok(()),
        }
    }

    getters! {
        int -> i64, "an integer": Attribute::Int(it) => *it;
        ints -> &'a [i64], "a list of integers": Attribute::Ints(it) => it;
        optional_float -> f64, "a float": Attribute::Float(it) => (*it).into();
        floats -> &'a [f32], "a list of floats": Attribute::Floats(it) => it;
        string -> &'a str, "a string": Attribute::String(it) => it;
        strings -> &'a [String], "a list of strings": Attribute::Strings(it) => it;
        tensor -> &'a Tensor, "a tensor": Attribute::Tensor(it) => it;
        optional_graph -> &'a Subgraph, "a graph": Attribute::Graph(it) => it;
    }

    /// For one that asks only for what is done anyway, such as enough precision.
    pub fn accept(&mut self, name: &str) {
        self.unread.remove(name);
    }

    pub fn graph(&mut self, name: &str) -> Result<&'a Subgraph> {
        self.optional_graph(name)?.with_context(|| missing(name))
    }

    pub fn float(&mut self, name: &str, default: f64) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |flag| flag != 0))
    }

    pub fn size(&mut self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|size| to_size(name, size)).transpose()
    }

    /// A size of 1 or more, which must be there unless it has a default.
    pub fn count(&mut self, name: &str, default: Option<usize>) -> Result<usize> {
        let count = self.size(name)?.or(default).with_context(|| missing(name))?;
        Some(count)
            .filter(|&count| count > 0)
            .with_context(|| format!("the attribute {name:?} is 0"))
    }

    pub fn sizes(&mut self, name: &str) -> Result<Option<Vec<usize>>> {
        self.ints(name)?
            .map(|sizes| sizes.iter().map(|&size| to_size(name, size)).collect())
            .transpose()
    }

    pub fn dtype(&mut self, name: &str) -> Result<Option<DType>> {
        let known = |code| {
            DType::from_onnx_code(code)
                .context(Unsupported(format!("ONNX element type {code} is not supported")))
        };
        self.int(name)?.filter(|&code| code != 0).map(known).transpose()
    }

    /// One of `choices`, the first of which is the default.
    pub fn choice(&mut self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self.string(name)?.unwrap_or(choices[0]);
        let found = choices.iter().copied().find(|&choice| choice == given);
        found.with_context(|| {
            Unsupported(format!("the attribute {name:?} is {given:?}, not one of {choices:?}"))
        })
    }
}

/// No size is so large that the product of two could overflow. Times an axis of a tensor, it can.
pub fn to_size(name: &str, size: i64) -> Result<usize> {
    let fits = u32::try_from(size).ok().filter(|&size| size < 1 << 31);
    Ok(fits.with_context(|| format!("{name:?} cannot hold the size {size}"))? as usize)
}

pub fn missing(name: &str) -> String {
    format!("the attribute {name:?} is missing")
}
