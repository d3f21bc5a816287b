//! `--stats` and `--tensor`.

use anyhow::{Context as _, Result};
use serde_json::{Value, json};

use super::{document, groups};
use crate::commands::context::Context;
use crate::commands::names;
use crate::model::{Entry, Statistics, Stored};
use crate::report::Spinner;
use crate::report::table::{Table, sparkline};
use crate::report::text::{grouped, printable};
use crate::report::units::number;
use crate::runtime::tensor::{DType, Scalar, Tensor};

const BINS: usize = 12;
/// A tensor with more elements is shown by its corners.
const MAX_WHOLE: usize = 1000;
const CORNER: usize = 3;
const MAX_IN_JSON: usize = 1 << 20;

fn measured(name: &str, entry: &Entry) -> Result<(Statistics, [usize; BINS], Value)> {
    let encoded = entry.encoded().with_context(|| format!("tensor {name:?}"))?;
    let pieces = || entry.encoding.pieces(&entry.shape, encoded.clone());
    let statistics = Statistics::of(pieces()?);
    let (histogram, mut json) = (statistics.histogram(pieces()?), json!(statistics));
    json["histogram"] = json!(histogram);
    Ok((statistics, histogram, json))
}

/// The document must list just the model's tensors.
pub fn statistics(model: &Stored, document: &mut Value, context: &Context) -> Result<String> {
    let _spinner = Spinner::new(&context.console, "Reading the tensors");
    let mut table = Table::new(&[
        "tensor",
        ">min",
        ">max",
        ">mean",
        ">std",
        ">zeros",
        ">NaN",
        ">inf",
        "histogram",
    ]);
    for (index, (name, entry)) in
        model.in_order().into_iter().enumerate().filter(|(_, (_, it))| it.refusal().is_none())
    {
        let (it, histogram, json) = measured(name, entry)?;
        document["tensors"][index]["stats"] = json;
        let zeros = if it.zeros == 0 {
            "0".into()
        } else {
            format!(
                "{:.1}%",
                100.0 * it.zeros as f64
                    / (histogram.iter().sum::<usize>() + it.nan + it.inf) as f64
            )
        };
        let faults =
            [it.nan, it.inf].map(|count| if count > 0 { grouped(count) } else { String::new() });
        let moments = [it.min, it.max, it.mean, it.std]
            .map(|it| if it.is_nan() { "-".into() } else { number(it) });
        table.add(
            [name.clone()]
                .into_iter()
                .chain(moments)
                .chain([zeros])
                .chain(faults)
                .chain([sparkline(&histogram.map(|it| it as f64))]),
        );
    }
    Ok(table.render(context.results.width()))
}

pub fn tensor(
    model: &Stored,
    name: &str,
    document: &mut Value,
    width: Option<usize>,
) -> Result<String> {
    let entry = names::find(model, name)?;
    let mut json = document::tensor(name, entry);
    let heading = format!(
        "{}: {} {}{}",
        printable(name),
        entry.stored_type(),
        groups::shape(entry),
        groups::descriptor(entry)
    );
    if entry.refusal().is_some() && !entry.details.is_empty() {
        document["tensor"] = json;
        return Ok(heading);
    }
    let ((it, histogram, statistics), tensor) = (measured(name, entry)?, entry.decoded()?);
    json["stats"] = statistics;
    if tensor.count() <= MAX_IN_JSON {
        // Printed and parsed, so that an f32 has no more digits than it needs.
        let value = |it| serde_json::from_str(&exactly(it, tensor.dtype())).unwrap_or(Value::Null);
        json["values"] = tensor.scalars().map(value).collect();
    }
    document["tensor"] = json;

    let [min, max, mean, std] = [it.min, it.max, it.mean, it.std].map(number);
    let counts = [(it.zeros, "zero"), (it.nan, "NaN"), (it.inf, "infinite")]
        .into_iter()
        .filter(|it| it.0 > 0);
    Ok(format!(
        "{heading}\n  from {min} to {max}, mean {mean}, std {std}{}  {}\n\n{}",
        counts.map(|(count, kind)| format!(", {} {kind}", grouped(count))).collect::<String>(),
        sparkline(&histogram.map(|it| it as f64)),
        nested(&tensor, tensor.count() > MAX_WHOLE, 1, width.unwrap_or(usize::MAX)),
    ))
}

fn exactly(value: Scalar, dtype: DType) -> String {
    match value {
        Scalar::Int(value) if dtype == DType::Bool => (value != 0).to_string(),
        Scalar::Int(value) => value.to_string(),
        Scalar::Float(value) if dtype == DType::F64 => format!("{value:?}"),
        Scalar::Float(value) => format!("{:?}", value as f32),
    }
}

/// In brackets, as NumPy prints it, `depth` columns in.
fn nested(tensor: &Tensor, is_cut: bool, depth: usize, room: usize) -> String {
    let Some((&length, inner)) = tensor.shape().split_first() else {
        return tensor.scalars().map(|it| exactly(it, tensor.dtype())).collect();
    };
    let item = |index| {
        nested(
            &tensor.view(tensor.layout().sliced(0, index, 1)).reshaped(inner),
            is_cut,
            depth + 1,
            room,
        )
    };
    let items: Vec<String> = match length {
        _ if tensor.count() == 0 => Vec::new(),
        _ if is_cut && length > 2 * CORNER => (0..CORNER)
            .map(item)
            .chain(["…".into()])
            .chain((length - CORNER..length).map(item))
            .collect(),
        _ => (0..length).map(item).collect(),
    };
    let (mut text, mut column) = (String::from("["), depth);
    for (index, item) in items.iter().enumerate() {
        if index > 0 && (!inner.is_empty() || column + item.len() + 2 + depth > room) {
            (text, column) = (text + &format!(",\n{:depth$}", ""), depth);
        } else if index > 0 {
            (text, column) = (text + ", ", column + 2);
        }
        (text, column) = (text + item, column + item.len());
    }
    text + "]"
}
