//! What a file says besides its graphs: which one is the model, how it is described, and how it
//! would like to be run.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value as Json;

use super::Preferences;
use super::module::Module;
use super::place::{At, Warnings};
use super::syntax::{Block, Expression, Field, GraphDefinition, Kind};
use super::value::{FromValue, Value};
use crate::formats::wording::suggestion;

/// The graph that is the model.
pub fn entry(module: &Module) -> Result<&GraphDefinition> {
    let (syntax, graphs) = (&module.syntax, &module.syntax.graphs);
    let trained = model_of(module, syntax.training.as_ref())?;
    let named = trained.or(model_of(module, syntax.inference.as_ref())?);
    let only = graphs.values().next().filter(|_| graphs.len() == 1);
    let problem = match graphs.len() {
        0 => "there is no `@graph`",
        _ => "there are several graphs; name the model, as in `@inference { model: Name; }`",
    };
    let usual = graphs.get("Forward").or(graphs.get("forward"));
    named.or(only).or(usual).context(problem).at(&module.start)
}

fn model_of<'a>(module: &'a Module, block: Option<&Block>) -> Result<Option<&'a GraphDefinition>> {
    let field = block.map(|block| block.field("model")).transpose()?.flatten();
    let Some(Expression { kind, place }) = field.map(|field| &field.value) else { return Ok(None) };
    let name = match kind {
        Kind::Name(name) => name.as_str(),
        Kind::Literal(Value::String(name)) => name,
        _ => return Err(place.error("expected the name of a graph")),
    };
    let graphs = &module.syntax.graphs;
    let unknown = || format!("no graph is named `{name}`{}", suggestion(name, graphs.keys()));
    graphs.get(name).with_context(unknown).at(place).map(Some)
}

/// Of `@inference`, only `generation` and the choice of the model count, and `@training` overrules the second.
pub fn warn_of_inference(module: &Module, warnings: &mut Warnings) -> Result<()> {
    let block = module.syntax.inference.as_ref();
    let entry = &entry(module)?.name.text;
    let names_entry = model_of(module, block)?.is_some_and(|graph| graph.name.text == *entry);
    for Field { name, .. } in block.iter().flat_map(|block| &block.fields) {
        if name.text != "generation" && (name.text != "model" || !names_entry) {
            warnings.add(&name.place, format!("`{}` in `@inference` has no effect", name.text));
        }
    }
    Ok(())
}

pub fn preferences(module: &Module, warnings: &mut Warnings) -> Result<Preferences> {
    let field = |key| module.syntax.config.iter().rfind(|field| field.name.text == key);
    if let Some(dtype) = field("dtype")
        && module.constants["dtype"] != Value::String("f32".into())
    {
        warnings.add(&dtype.name.place, "`dtype` has no effect: every tensor declares its own");
    }
    let seed: Option<usize> = field("seed").map(|it| value_of(module, it)).transpose()?;
    let device =
        field("device").map(|it| value_of::<String>(module, it)?.parse().at(&it.value.place));
    let device = device.transpose()?;
    Ok(Preferences { seed: seed.map(|seed| seed as u64), device })
}

fn value_of<T: FromValue>(module: &Module, Field { name, value }: &Field) -> Result<T> {
    module.constants[&name.text].to().context(format!("`{}`", name.text)).at(&value.place)
}

/// The fields of `@model`. What is not a string is written as JSON.
pub fn description(module: &Module) -> Result<BTreeMap<String, String>> {
    let entries = module.syntax.description.iter().map(|Field { name, value }| {
        let json = literal(value)?;
        Ok((name.text.clone(), json.as_str().map_or_else(|| json.to_string(), String::from)))
    });
    entries.collect()
}

fn literal(expression: &Expression) -> Result<Json> {
    match &expression.kind {
        Kind::Literal(Value::Null) => Ok(Json::Null),
        Kind::Literal(Value::Bool(value)) => Ok((*value).into()),
        Kind::Literal(Value::Int(value)) => Ok((*value).into()),
        Kind::Literal(Value::Float(value)) => Ok((*value).into()),
        Kind::Literal(Value::String(text)) => Ok((**text).into()),
        Kind::List(items) => items.iter().map(literal).collect(),
        Kind::Dictionary(fields) => {
            fields.iter().map(|field| Ok((&field.name.text, literal(&field.value)?))).collect()
        }
        _ => Err(expression.place.error("expected a literal, such as a string in quotes")),
    }
}
