//! How a whole model lies in a file that knows only tensors and pairs of strings.
//!
//! The card is in the [`metadata`], and so are the graph and a listing of the tensors. A tensor whose
//! encoding the file lacks is split into plain ones.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::metadata::{self, Metadata, StoredRole, TENSORS_KEY};
use super::{onnx, scales};
use crate::model::{Checkpoint, Code, Encoded, Encoding, Entries, Entry, Scaling, Scheme, Stored};
use crate::runtime::tensor::DType;

/// Starts the names of tensors that hold a large part of the model other than its weights.
const RESERVED_PREFIX: &str = "__shrew__.";
const GRAPH_KEY: &str = "shrew.graph";
const CHECKPOINT_KEY: &str = "shrew.checkpoint";
const TOKENIZER_TENSOR: &str = "__shrew__.tokenizer";
const CHECKPOINT_PREFIX: &str = "__shrew__.checkpoint.";

#[derive(Default)]
pub struct Flat {
    pub metadata: Metadata,
    pub entries: Entries,
}

/// An unknown field is refused because it could change what the tensor's bytes mean.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    role: StoredRole,
    /// What the graph takes, if that is not what is stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dtype: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encoding: Option<Split>,
}

/// A tensor in parts. Its codes are under its own name, as bytes if the file lacks their type.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Split {
    code: String,
    shape: Vec<usize>,
    scheme: Option<Scheme>,
    scales: Option<String>,
    zero_points: Option<String>,
}

/// `holds` tells whether the file can store an entry as it is. Weights that other tools would read
/// rightly get no keys of ours, and without a graph their roles mean nothing.
pub fn flatten(model: &Stored, holds: fn(&Entry) -> bool) -> Result<Flat> {
    let (mut flat, mut listings) = (Flat::default(), BTreeMap::new());
    let mut is_plain = model.graph.is_none();
    for (name, entry) in &model.entries {
        ensure!(
            !name.starts_with(RESERVED_PREFIX),
            "the tensor name {name:?} is reserved; change it with --rename"
        );
        let (encoding, parts) = match holds(entry) {
            true => (None, vec![(name.clone(), entry.clone())]),
            false => split(name, entry, holds)?,
        };
        for (part, entry) in parts {
            let is_free = part == *name || !model.entries.contains_key(&part);
            ensure!(
                is_free && flat.entries.insert(part.clone(), entry).is_none(),
                "{part:?} is needed for a part of {name:?}; change one with --rename"
            );
        }
        let dtype = (entry.dtype != entry.encoding.dtype()).then(|| entry.dtype.name().into());
        is_plain &= dtype.is_none() && (encoding.is_none() || scales::is_conventional(entry));
        listings.insert(name, Listing { role: entry.role.into(), dtype, encoding });
    }
    let (pairs, tokenizer) =
        metadata::of_card(&model.card, serde_json::to_string(&listings)?, is_plain)?;
    flat.metadata = pairs;
    if let Some(bytes) = tokenizer {
        flat.entries
            .insert(TOKENIZER_TENSOR.into(), Entry::of_bytes(DType::U8, &[bytes.len()], bytes)?);
    }
    if let Some(Checkpoint { json, entries }) = &model.checkpoint {
        flat.metadata.insert(CHECKPOINT_KEY.into(), json.clone());
        flat.entries.extend(
            entries.iter().map(|(name, it)| (format!("{CHECKPOINT_PREFIX}{name}"), it.clone())),
        );
    }
    if let Some(graph) = &model.graph {
        let protobuf = onnx::encode_graph(graph, &model.entries);
        flat.metadata.insert(GRAPH_KEY.into(), BASE64_STANDARD.encode(protobuf));
    }
    Ok(flat)
}

type Parts = Vec<(String, Entry)>;

fn split(name: &str, entry: &Entry, holds: fn(&Entry) -> bool) -> Result<(Option<Split>, Parts)> {
    let part = |code: Code, shape: &[usize], pick: fn(Encoded) -> bytes::Bytes| {
        let whole = entry.clone();
        Entry::new(code, shape, move || Ok(pick(whole.encoded()?).into()))
    };
    let Entry { shape, encoding: Encoding { code, scaling }, .. } = entry;
    let mut codes = part(*code, shape, |it| it.codes)?;
    if !holds(&codes) {
        codes = part(DType::U8.into(), &[entry.codes_bytes()], |it| it.codes)?;
    }
    let mut parts = vec![(name.to_owned(), codes)];
    if let Some(Scaling { scheme, scale, has_zero_points }) = scaling {
        let own = entry.scale_tensor.as_ref().map(|it| it.shape.clone());
        let grid = own.unwrap_or_else(|| scheme.scales_shape(shape));
        parts.push((scales::name_for(name, entry), part(*scale, &grid, |it| it.scales)?));
        if *has_zero_points {
            parts.push((
                format!("{name}_zero_point"),
                part(DType::I32.into(), &grid, |it| it.zero_points)?,
            ));
        }
    }
    let [scales, zero_points] = [1, 2].map(|at| parts.get(at).map(|(name, _)| name.clone()));
    let scheme = scaling.as_ref().map(|it| it.scheme.clone());
    Ok((
        Some(Split { code: code.name().into(), shape: shape.clone(), scheme, scales, zero_points }),
        parts,
    ))
}

pub fn assemble(Flat { metadata, mut entries }: Flat) -> Result<Stored> {
    let tokenizer = entries.get(TOKENIZER_TENSOR).map(Entry::encoded).transpose()?;
    let (card, ours) = metadata::card_in(metadata, tokenizer.map(|it| it.codes))?;
    let checkpoint = ours.get(CHECKPOINT_KEY).map(|json| {
        let own = entries.iter().filter_map(|(name, it)| {
            Some((name.strip_prefix(CHECKPOINT_PREFIX)?.into(), it.clone()))
        });
        Checkpoint { json: json.clone(), entries: own.collect() }
    });
    entries.retain(|name, _| !name.starts_with(RESERVED_PREFIX));
    let mut model = if ours.is_empty() {
        scales::weights_alone(entries)
    } else {
        described_model(&ours, entries).map_err(metadata::damaged)?
    };
    model.card = card;
    model.facts.extend(
        checkpoint
            .is_some()
            .then(|| ("Checkpoint", "`shrew train --resume` goes on from it".into())),
    );
    model.checkpoint = checkpoint;
    Ok(model)
}

fn described_model(ours: &Metadata, mut parts: Entries) -> Result<Stored> {
    let listings: BTreeMap<String, Listing> =
        serde_json::from_str(metadata::required(ours, TENSORS_KEY)?).context(TENSORS_KEY)?;
    let entries = listings
        .into_iter()
        .map(|(name, listing)| Ok((name.clone(), join(&name, listing, &mut parts)?)));
    let entries: Entries = entries.collect::<Result<_>>().context(TENSORS_KEY)?;
    ensure!(parts.is_empty(), "tensors {:?} are not listed in {TENSORS_KEY}", parts.keys());
    let graph = (ours.get(GRAPH_KEY))
        .map(|text| onnx::decode_graph(BASE64_STANDARD.decode(text)?.into(), &entries));
    Ok(Stored { graph: graph.transpose().context(GRAPH_KEY)?, entries, ..Stored::default() })
}

fn join(name: &str, listing: Listing, parts: &mut Entries) -> Result<Entry> {
    let mut take =
        |name: &str| parts.remove(name).with_context(|| format!("tensor {name:?} is missing"));
    let mut entry = take(name)?;
    if let Some(Split { code, shape, scheme, scales, zero_points }) = listing.encoding {
        let code = Code::all()
            .find(|it| it.name() == code)
            .with_context(|| format!("there is no type {code:?}"))?;
        let [scale_part, zero_points] =
            [&scales, &zero_points].map(|it| it.as_deref().map(&mut take).transpose());
        let (scale_part, zero_points) = (scale_part?, zero_points?);
        let has_zero_points = zero_points.is_some();
        let scaling = scheme.zip(scale_part.as_ref()).map(|(scheme, it)| Scaling {
            scheme,
            scale: it.encoding.code,
            has_zero_points,
        });
        let convention = scales
            .zip(scale_part.as_ref())
            .and_then(|(own, it)| scales::convention(name, &own, it));
        entry = scales::joined(
            Encoding { code, scaling },
            &shape,
            [Some(entry), scale_part, zero_points],
        )?;
        entry.scale_tensor = convention;
    }
    if let Some(dtype) = listing.dtype {
        let dtype = DType::from_name(&dtype).filter(|it| it.is_float());
        entry.dtype =
            dtype.with_context(|| format!("{name:?} is to be read as an unknown type"))?;
    }
    entry.role = listing.role.into();
    Ok(entry)
}
