//! One output of a model, in a line of text or a JSON object.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::model::Statistics;
use crate::report::text::{grouped, printable};
use crate::runtime::graph::Graph;
use crate::runtime::tensor::{DType, Scalar, Tensor};

/// Enough for any embedding. Larger outputs belong in a file.
const MAX_JSON_VALUES: usize = 8192;
const MAX_SHOWN_VALUES: usize = 10;

#[derive(Serialize)]
pub struct Summary<'a> {
    name: &'a str,
    dtype: &'static str,
    shape: &'a [usize],
    min: f64,
    max: f64,
    mean: f64,
    not_finite: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Vec<Value>>,
    #[serde(skip)]
    tensor: &'a Tensor,
}

pub fn summaries<'a>(graph: &'a Graph, outputs: &'a [Tensor]) -> Vec<Summary<'a>> {
    let summary = |(name, tensor): (&'a str, &'a Tensor)| {
        let Statistics { min, max, mean, nan, inf, .. } = Statistics::of([tensor.clone()]);
        let values = (tensor.count() <= MAX_JSON_VALUES)
            .then(|| tensor.scalars().map(|value| json(value, tensor.dtype())).collect());
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape());
        Summary { name, dtype, shape, min, max, mean, not_finite: nan + inf, values, tensor }
    };
    graph.outputs.iter().map(|info| info.name.as_str()).zip(outputs).map(summary).collect()
}

fn json(value: Scalar, dtype: DType) -> Value {
    match value {
        _ if dtype == DType::Bool => value.is_true().into(),
        Scalar::Float(value) => value.into(),
        Scalar::Int(value) if value < 0 => (value as i64).into(),
        Scalar::Int(value) => (value as u64).into(),
    }
}

/// To about five digits.
fn number(value: f64) -> String {
    match value.abs() {
        size if size < 1e9 && value.fract() == 0.0 => value.to_string(),
        0.01..1e5 => format!("{value:.4}"),
        _ => format!("{value:.4e}"),
    }
}

/// The name, the type, and the values or their statistics, with tabs between.
impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\t{} {:?}\t", printable(self.name), self.dtype, self.shape)?;
        if self.tensor.count() <= MAX_SHOWN_VALUES {
            let shown = self.tensor.scalars().map(|value| match value {
                Scalar::Float(value) => number(value),
                Scalar::Int(_) => json(value, self.tensor.dtype()).to_string(),
            });
            return f.write_str(&shown.collect::<Vec<_>>().join(" "));
        }
        let Self { min, max, mean, not_finite, .. } = *self;
        write!(f, "min {}, mean {}, max {}", number(min), number(mean), number(max))?;
        match not_finite {
            0 => Ok(()),
            count => write!(f, ", {} NaN or infinite", grouped(count)),
        }
    }
}
