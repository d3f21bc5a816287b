//! An activation that a setting names, as those of transformers do.

use anyhow::{Context, Result, bail};

use super::{Site, Table};
use crate::formats::sw::value::Value;

pub const TABLE: Table = &[(&["activation"], activation)];

fn activation(site: &mut Site) -> Result<Value> {
    let (x, name): (_, Option<String>) = (site.floats("x")?, site.options.get("name")?);
    let b = &mut *site.b;
    Ok(Value::Tensor(match &*name.context("the option `name` is missing")? {
        "gelu" | "gelu_python" => b.map("Gelu", &[&x], &[]),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => b.gelu(&x),
        "relu" => b.map("Relu", &[&x], &[]),
        "tanh" => b.map("Tanh", &[&x], &[]),
        "silu" | "swish" => b.silu(&x),
        other => bail!("{other:?} is not one of gelu, gelu_new, relu, silu and tanh"),
    }))
}
