//! Attention and rotary positions, on tensors of `[batch, position, heads × size]`.

use anyhow::{Result, bail, ensure};

use super::{Site, Table, fixed_for_parameter, shared_dtype};
use crate::formats::sw::builder::Builder;
use crate::formats::sw::options::Bounds;
use crate::formats::sw::size::Size;
use crate::formats::sw::value::{Operand, Value};
use crate::runtime::graph::Attribute;
use crate::runtime::tensor::DType;

pub const TABLE: Table = &[(&["attention"], attention), (&["rotary"], rotary)];

fn width_of(role: &str, x: &Operand) -> Result<usize> {
    let [_, _, width] = &x.shape[..] else {
        bail!("`{role}` must be [batch, positions, width], but is {x}")
    };
    fixed_for_parameter(width)
}

fn attention(site: &mut Site) -> Result<Value> {
    let (queries, keys, values) = (site.floats("q")?, site.floats("k")?, site.floats("v")?);
    let (mask, heads): (Option<Operand>, _) =
        (site.optional()?, site.options.count("n_heads")?.unwrap_or(1));
    let (dtype, width, narrow) = (
        shared_dtype(&[&queries, &keys, &values])?,
        width_of("q", &queries)?,
        width_of("k", &keys)?,
    );
    ensure!(width.is_multiple_of(heads), "{heads} heads do not divide the width {width}");
    ensure!(
        narrow.is_multiple_of(width / heads)
            && width.is_multiple_of(narrow)
            && values.shape == keys.shape,
        "{keys} and {values} must each have heads like those of {queries}, in a number that divides {heads}"
    );
    let is_causal = site.options.get("causal")?.unwrap_or(false);
    let window = site.options.get::<Value>("window")?.filter(|it| *it != Value::Null);
    let counts = [
        ("q_num_heads", heads),
        ("kv_num_heads", narrow / (width / heads)),
        ("is_causal", usize::from(is_causal)),
    ];
    let mut attributes = Vec::from(counts.map(|(name, it)| (name, Attribute::Int(it as i64))));
    attributes.extend(
        site.options
            .number("scale", Bounds::Positive)?
            .map(|it| ("scale", Attribute::Float(it as f32))),
    );

    let (b, pairs) = (&mut *site.b, [queries.shape[1].clone(), keys.shape[1].clone()]);
    let mask = match (mask, window) {
        (None, None) => None,
        (None, Some(window)) if is_causal => {
            Some(b.band(dtype, &pairs, window.to::<Size>()?.factor))
        }
        (Some(mask), None) => {
            b.require_shape(&mask.shape, &keys.shape[..2], "the mask must be [batch, positions]")?;
            Some(b.padding(dtype, &mask, &pairs))
        }
        _ => bail!("a `window` needs `causal`, and takes no mask"),
    };
    let inputs = Vec::from_iter([&queries, &keys, &values].into_iter().chain(&mask));
    Ok(Value::Tensor(b.node("Attention", &inputs, &attributes, dtype, &queries.shape)))
}

impl Builder {
    /// What to add to the scores so that only those `seen` count. tract takes neither truths nor infinity.
    fn bias(&mut self, dtype: DType, seen: &Operand) -> Operand {
        let [zero, lowest] = [0.0, -1e30].map(|it| self.float(dtype, it));
        self.node("Where", &[seen, &zero, &lowest], &[], dtype, &seen.shape)
    }

    /// Hides the keys that are `window` or more before their query.
    fn band(&mut self, dtype: DType, pairs: &[Size], window: usize) -> Operand {
        self.shared(format!("band {dtype} {pairs:?} {window}"), |b| {
            let (yes, lowest) =
                (b.float(DType::Bool, 1.0), b.float(DType::I64, 1.0 - window as f64));
            let all = b.expand(&yes, pairs);
            let seen = b.map("Trilu", &[&all, &lowest], &[]);
            b.bias(dtype, &seen)
        })
    }

    /// `mask` for every query: ONNX Runtime does not broadcast it along them.
    fn padding(&mut self, dtype: DType, mask: &Operand, [queries, keys]: &[Size; 2]) -> Operand {
        self.shared(format!("padding {dtype} {} {queries}", mask.name), |b| {
            let (batch, truths) = (&mask.shape[0], b.cast(mask, DType::Bool));
            let row = b.reshape(&truths, &[batch.clone(), 1.into(), 1.into(), keys.clone()]);
            let row = b.bias(dtype, &row);
            b.expand(&row, &[batch.clone(), 1.into(), queries.clone(), keys.clone()])
        })
    }
}

fn rotary(site: &mut Site) -> Result<Value> {
    let (x, cos, sin) = (site.floats("x")?, site.floats("cos")?, site.floats("sin")?);
    let (width, is_interleaved) =
        (width_of("x", &x)?, site.options.get("interleaved")?.unwrap_or(false));
    let pairs = cos.shape.last().and_then(Size::fixed).filter(|it| width.is_multiple_of(2 * it));
    let Some(pairs) = pairs.filter(|_| cos.rank() == 2 && cos.shape == sin.shape) else {
        bail!(
            "for {x}, `cos` and `sin` must be [positions, half a head's size], but are {cos} and {sin}"
        )
    };
    shared_dtype(&[&x, &cos, &sin])?;
    let (b, shape) = (&mut *site.b, [&x.shape[..2], &[pairs.into()]].concat());
    b.require_shape(&cos.shape, &shape[1..], "the angles must be as many as the positions")?;
    let [cos, sin] = [cos, sin]
        .map(|it| b.shared(format!("angles {} {shape:?}", it.name), |b| b.expand(&it, &shape)));
    let numbers =
        [("num_heads", width / (2 * pairs)), ("interleaved", usize::from(is_interleaved))];
    let attributes = numbers.map(|(name, it)| (name, Attribute::Int(it as i64)));
    Ok(Value::Tensor(b.map("RotaryEmbedding", &[&x, &cos, &sin], &attributes)))
}
