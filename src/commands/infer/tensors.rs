//! Runs a model once, on tensors from files.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::job::Job;
use super::summary::{Summary, summaries};
use crate::commands::feed::listed;
use crate::model::{Model, Statistics};
use crate::runtime::graph::Graph;

#[derive(Serialize)]
struct Answer<'a> {
    outputs: Vec<Summary<'a>>,
}

pub fn run(mut job: Job) -> Result<()> {
    let (declared, mut inputs) = (&job.graph.inputs, Vec::new());
    let given = match job.model.card.language {
        Some(_) => job.args.feed.read_tokens(declared)?,
        None => job.args.feed.read(declared)?,
    };
    for name in declared.iter().map(|info| &info.name) {
        let Some(tensor) = given.get(name) else {
            bail!(
                "{}: the input {name:?} is missing; add --input {name}=FILE. The model takes {}",
                job.name,
                listed(declared)
            );
        };
        ensure!(
            !loses_nan(job.model, job.graph) || Statistics::of([tensor.clone()]).nan == 0,
            "{}: the input {name:?} holds NaN, which the model's static scales would turn into numbers; replace it, or quantize with --activations dynamic",
            job.name
        );
        inputs.push(tensor.clone());
    }
    let results = job.run(&inputs)?;
    job.save(&results)?;
    let outputs = summaries(job.graph, &results);
    let lines: Vec<String> = outputs.iter().map(Summary::to_string).collect();
    job.report(&lines.join("\n"), Answer { outputs })?;
    job.finish()
}

/// Whether it rounds activations to integers, which have no NaN, and never looks for one.
fn loses_nan(model: &Model, graph: &Graph) -> bool {
    let nodes = graph.all_nodes();
    let mut roundings = nodes.iter().filter(|it| it.op_type == "QuantizeLinear");
    let is_integer = |name| model.tensors.get(name).is_some_and(|it| !it.tensor.dtype().is_float());
    roundings.any(|it| it.inputs.get(2).is_none_or(is_integer))
        && nodes.iter().all(|it| it.op_type != "IsNaN")
}
