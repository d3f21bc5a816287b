//! What quantizing has made of a model, for its report.

use std::collections::BTreeMap;

use serde::Serialize;

use super::draft::Draft;
use super::likeness::Likeness;
use crate::model::{Entry, Stored, natural_order};

/// What became of a tensor.
#[derive(Serialize)]
pub struct Verdict {
    pub name: String,
    /// Its type, if it was left as it was.
    pub scheme: String,
    pub encoding: String,
    pub error: f64,
    /// What it alone costs the outputs at the width asked for, if that was measured.
    pub loss: Option<f64>,
    /// Why it is not as was asked.
    pub reason: Option<String>,
    pub static_inputs: bool,
    #[serde(skip)]
    pub is_quantized: bool,
}

pub struct Outcome<T> {
    /// What `save` gave for the model as it is to be.
    pub saved: T,
    pub tensors: Vec<Verdict>,
    /// Of all the floats, with their scales.
    pub bits_per_weight: f64,
    pub likeness: Option<Likeness>,
    /// Before and after, on one batch.
    pub latency_ms: Option<[f64; 2]>,
    /// How many values in the calibration data were NaN or infinite.
    pub not_finite: usize,
}

/// `left` has the reason for each tensor that is no weight.
pub fn outcome<T>(
    draft: &Draft,
    left: BTreeMap<String, String>,
    (saved, read_back): (T, &Stored),
    compared: Option<(Likeness, [f64; 2])>,
) -> Outcome<T> {
    let as_it_was = |name: &String, reason| {
        let entry = &draft.stored.entries[name];
        let (scheme, encoding) = (entry.type_name().into(), entry.encoding.to_string());
        Verdict {
            name: name.clone(),
            scheme,
            encoding,
            error: 0.0,
            loss: None,
            reason,
            static_inputs: false,
            is_quantized: false,
        }
    };
    let weights = draft.weights.iter().map(|weight| {
        let verdict =
            Verdict { loss: weight.loss, ..as_it_was(&weight.layer.name, weight.reason.clone()) };
        let Some((request, made)) = weight.request().zip(weight.quantized()) else {
            return verdict;
        };
        let (scheme, encoding) = (request.family.name().into(), made.entry.encoding.to_string());
        Verdict {
            scheme,
            encoding,
            error: made.error,
            static_inputs: weight.has_static_inputs(),
            is_quantized: true,
            ..verdict
        }
    });
    let mut tensors = Vec::from_iter(
        weights.chain(left.into_iter().map(|(name, reason)| as_it_was(&name, Some(reason)))),
    );
    tensors.sort_by(|a, b| natural_order(&a.name).cmp(&natural_order(&b.name)));
    let floats = Vec::from_iter(read_back.entries.values().filter(|it| it.dtype.is_float()));
    let bytes: usize = floats.iter().map(|it| it.file_bytes).sum();
    let bits_per_weight =
        8.0 * bytes as f64 / floats.into_iter().map(Entry::count).sum::<usize>() as f64;
    let (likeness, latency_ms) = compared.unzip();
    Outcome {
        saved,
        tensors,
        bits_per_weight,
        likeness,
        latency_ms,
        not_finite: draft.calibration.not_finite,
    }
}
