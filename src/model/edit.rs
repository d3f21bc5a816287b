//! Changes to a stored model that leave what it computes alone, or nearly.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::{Code, Entry, Stored};
use crate::runtime::graph::{Attribute, Graph, Role, ValueInfo};
use crate::runtime::tensor::DType;

impl Stored {
    /// `new_name` gives each tensor's name, in the graph too.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> String) -> Result<()> {
        let names: HashMap<String, String> =
            self.entries.keys().map(|old| (old.clone(), new_name(old))).collect();
        let nodes = self.graph.iter().flat_map(Graph::all_nodes);
        let inner = nodes
            .flat_map(|node| node.outputs.iter().chain(node.subgraphs().flat_map(|it| &it.inputs)));
        let taken: HashSet<&String> =
            inner.chain(self.graph.iter().flat_map(|it| &it.inputs).map(|it| &it.name)).collect();
        let outputs: HashSet<&String> =
            self.graph.iter().flat_map(|it| &it.outputs).map(|it| &it.name).collect();
        for (old, entry) in std::mem::take(&mut self.entries) {
            let new = &names[&old];
            ensure!(
                *new == old || !outputs.contains(&old),
                "{old:?} is also an output of the graph, whose name must stay"
            );
            ensure!(*new == old || !new.is_empty(), "{old:?} would be left with no name");
            ensure!(
                !taken.contains(new),
                "{old:?} cannot become {new:?}, which the graph uses for something else"
            );
            ensure!(
                self.entries.insert(new.clone(), entry).is_none(),
                "two tensors would both be named {new:?}"
            );
        }
        self.graph.iter_mut().for_each(|graph| graph.rename(&names));
        let order =
            self.progress.iter_mut().flat_map(|it| &mut it.optimizer).flat_map(|it| &mut it.order);
        order.for_each(|name| *name = names.get(name).unwrap_or(name).clone());
        Ok(())
    }

    /// Stores the floats, quantized ones too, as `dtype`. A graph goes on computing in its own
    /// type, unless that is narrower. Returns the names of the floats that stay as they are.
    pub fn store_as(&mut self, dtype: DType) -> Vec<String> {
        if dtype == DType::F32 {
            self.graph.iter_mut().for_each(widen);
        }
        let (mut exact, mut kept) = (HashSet::new(), Vec::new());
        if let Some(graph) = &self.graph {
            exact.extend(
                graph.settings().into_iter().chain(graph.outputs.iter().map(|it| &*it.name)),
            );
        }
        for (name, entry) in &mut self.entries {
            let Entry { encoding, role, .. } = &*entry;
            if !encoding.dtype().is_float()
                || encoding.code.is_complex()
                || entry.refusal().is_some()
            {
                continue;
            }
            // A node's scales, epsilons and statistics lose too much by rounding, and it may take no
            // other type in place of an 8-bit or narrower float.
            let is_wide = matches!(encoding.code, Code::Plain(it) if it.size_bytes() > 1)
                || encoding.scaling.is_some();
            let is_delicate = entry.count() == 1 || *role == Role::State || exact.contains(&**name);
            let is_widened = dtype == DType::F32 && entry.dtype != DType::F64;
            if self.graph.is_some()
                && (!is_wide
                    || (!is_widened && (is_delicate || would_change_meaning(entry, dtype))))
            {
                kept.extend((*encoding != dtype.into()).then(|| name.clone()));
                continue;
            }
            *entry = entry.converted(dtype);
            if self.graph.is_none() || is_widened {
                entry.dtype = dtype;
            }
        }
        kept
    }

    /// Gives the graph's tensors the values that `weights` has for them. Returns the names in
    /// `weights` that were not used.
    pub fn join(&mut self, mut weights: Stored) -> Result<Vec<String>> {
        let graph = self.graph.as_ref().context("it has no graph for the weights to go with")?;
        // Keys that were not made for a program lack the `Graph/` that its own start with.
        let bare_after =
            weights.entries.keys().all(|it| !it.contains('/')).then(|| format!("{}/", graph.name));
        let mut missing = Vec::new();
        for (name, own) in &mut self.entries {
            let bare = bare_after.as_ref().and_then(|it| name.strip_prefix(it));
            let Some(given) =
                weights.entries.remove(name).or_else(|| weights.entries.remove(bare?))
            else {
                missing.push(format!("{name:?}"));
                continue;
            };
            if let Some(reason) = given.refusal() {
                bail!("{name:?} cannot be read: {reason}");
            }
            let shape = given.encoding.code.decoded_shape(&given.shape);
            ensure!(
                shape == own.shape,
                "{name:?} is {:?} in the model, but {shape:?} in the weights",
                own.shape
            );
            let stays = given.encoding.scaling.is_some() && own.dtype.is_float();
            let mut entry = if stays { given } else { given.converted(own.dtype) };
            (entry.dtype, entry.role) = (own.dtype, own.role);
            *own = entry;
        }
        if !missing.is_empty() {
            let unused =
                Vec::from_iter(weights.entries.keys().take(10).map(|it| format!("{it:?}")));
            let hint = if unused.is_empty() {
                String::new()
            } else {
                format!("; they have {}, which `convert --rename` can rename", unused.join(", "))
            };
            bail!(
                "the weights lack {}{}{hint}",
                missing[..missing.len().min(10)].join(", "),
                if missing.len() > 10 { " and more" } else { "" }
            );
        }
        let card = weights.card;
        self.card.image = card.image.or(self.card.image.take());
        self.card.dataset = card.dataset.or(self.card.dataset.take());
        self.card.labels = if card.labels.is_empty() {
            std::mem::take(&mut self.card.labels)
        } else {
            card.labels
        };
        self.progress = weights.progress;
        self.further_files.extend(weights.further_files);
        self.warnings.extend(weights.warnings);
        Ok(weights.entries.into_keys().collect())
    }
}

/// Whether a small tensor is of indices that `dtype` would round, or of values too tiny for it.
fn would_change_meaning(entry: &Entry, dtype: DType) -> bool {
    let values = |entry: &Entry| entry.decoded().map(|it| it.to_vec::<f64>()).unwrap_or_default();
    entry.count() <= 4096 && {
        let (old, new) = (values(entry), values(&entry.converted(dtype)));
        let largest = old.iter().fold(0.0, |most, it| it.abs().max(most));
        let are_indices = largest <= 2e9 && old.iter().all(|it| it.fract() == 0.0);
        old.iter()
            .zip(new)
            .any(|(old, new)| (old - new).abs() > if are_indices { 0.0 } else { largest / 100.0 })
            && (are_indices || largest < 1.0)
    }
}

/// Makes a graph compute in f32 wherever it did in f16 or bf16.
fn widen(graph: &mut Graph) {
    let is_half = |dtype: DType| matches!(dtype, DType::F16 | DType::BF16);
    let declare = |info: &mut ValueInfo| {
        info.dtype = if is_half(info.dtype) { DType::F32 } else { info.dtype }
    };
    graph.inputs.iter_mut().chain(&mut graph.outputs).for_each(declare);
    graph.change_nodes(|node| {
        for (name, attribute) in &mut node.attributes {
            match attribute {
                Attribute::Tensor(tensor) if is_half(tensor.dtype()) => {
                    *tensor = tensor.cast(DType::F32)
                }
                Attribute::Int(code)
                    if ["to", "dtype", "output_dtype", "output_datatype"].contains(&&**name)
                        && DType::from_onnx_code(*code).is_some_and(is_half) =>
                {
                    *code = DType::F32.onnx_code().into();
                }
                Attribute::Graph(body) => body.declared.iter_mut().for_each(declare),
                _ => {}
            }
        }
    });
}
