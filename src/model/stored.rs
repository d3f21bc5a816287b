//! A model as a file holds it, with none of its tensors read. Formats read and write this.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::{Card, Code, Entry, Model};
use crate::runtime::graph::{Graph, NamedTensor, NamedTensors};
use crate::runtime::lower::Unsupported;

pub type Entries = BTreeMap<String, Entry>;

#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub graph: Option<Graph>,
    /// Why the file's graph could not be read, if it has one that could not.
    pub graph_refusal: Option<String>,
    pub entries: Entries,
    /// The entries that the file also offers as inputs, which the graph does not.
    pub optional_inputs: Vec<String>,
    pub card: Card,
    /// Those values of the card's metadata that were not text, as a Hurray file encodes them.
    pub typed_metadata: BTreeMap<String, Bytes>,
    /// The keys of the GGUF file that it came from, each with its type and value as that encodes them.
    pub gguf_keys: Vec<(String, Bytes)>,
    pub progress: Option<Progress>,
    pub checkpoint: Option<Checkpoint>,
    /// What was read for it besides its own file.
    pub further_files: Vec<PathBuf>,
    /// About the file itself, such as its version, each with a title.
    pub facts: Vec<(&'static str, String)>,
    /// What the file has that was passed over.
    pub warnings: Vec<String>,
}

/// What `train --resume` needs besides the model.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub json: String,
    pub entries: Entries,
}

/// How far training had come, as a `.shrew` file tells it.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub epoch: u64,
    pub step: u64,
    pub best_loss: f64,
    pub losses: Vec<f64>,
    pub optimizer: Option<OptimizerState>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OptimizerState {
    pub name: String,
    pub scalars: Vec<(String, f64)>,
    /// Each is of f64, under a name such as `m.3`.
    pub buffers: Vec<(String, Bytes)>,
    /// The tensors in the order of the file, by which the buffers may be numbered.
    pub order: Vec<String>,
}

impl Default for Progress {
    fn default() -> Self {
        Self { epoch: 0, step: 0, best_loss: f64::INFINITY, losses: Vec::new(), optimizer: None }
    }
}

/// Sorts `layer.2` before `layer.10`.
pub fn natural_order(name: &str) -> Vec<(usize, &[u8])> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run)).collect()
}

pub fn entries_of(tensors: &NamedTensors) -> Entries {
    let entries = tensors.iter().map(|(name, NamedTensor { tensor, role })| {
        let mut entry = Entry::of(tensor.clone());
        entry.role = *role;
        (name.clone(), entry)
    });
    entries.collect()
}

impl From<&Model> for Stored {
    fn from(model: &Model) -> Self {
        Self {
            graph: model.graph.clone(),
            entries: entries_of(&model.tensors),
            card: model.card.clone(),
            further_files: model.further_files.clone(),
            warnings: model.warnings.clone(),
            ..Self::default()
        }
    }
}

impl Stored {
    pub fn in_order(&self) -> Vec<(&String, &Entry)> {
        let mut entries = Vec::from_iter(&self.entries);
        entries.sort_by_cached_key(|(name, _)| natural_order(name));
        entries
    }

    /// A repository's files may hold buffers, copies and heads that its family's graph does not read.
    pub fn drop_spare_tensors(&mut self) {
        if let Some(graph) = self.graph.as_ref().filter(|_| self.card.family.is_some()) {
            let uses = graph.use_counts();
            self.entries.retain(|name, _| uses.contains_key(name.as_str()));
        }
    }

    /// Plain and quantized tensors stay where they are mapped; the others are converted.
    pub fn load(&self) -> Result<Model> {
        if let Some(refusal) = &self.graph_refusal {
            bail!(Unsupported(refusal.clone()));
        }
        self.check_codes()?;
        let tensors = self.entries.iter().map(|(name, entry)| {
            let tensor = entry.tensor().with_context(|| format!("tensor {name:?}"))?;
            Ok((name.clone(), NamedTensor { tensor, role: entry.role }))
        });
        Ok(Model {
            graph: self.graph.clone(),
            tensors: tensors.collect::<Result<_>>()?,
            card: self.card.clone(),
            further_files: self.further_files.clone(),
            warnings: self.warnings.clone(),
        })
    }

    /// A node would take a narrow code for the wider type that it decodes to, which changes the
    /// meaning of all but the operators that only widen it.
    fn check_codes(&self) -> Result<()> {
        let nodes = self.graph.iter().flat_map(Graph::all_nodes);
        for node in nodes.filter(|it| {
            !["Cast", "DequantizeLinear", "GatherBlockQuantized"].contains(&&*it.op_type)
        }) {
            for (name, entry) in node.inputs.iter().filter_map(|it| self.entries.get_key_value(it))
            {
                if !matches!(entry.encoding.code, Code::Plain(_))
                    && entry.encoding.scaling.is_none()
                {
                    bail!(Unsupported(format!(
                        "node {:?} ({}) reads {name:?}, but only Cast and the operators that dequantize take the type {}",
                        node.label(),
                        node.op_type,
                        entry.type_name()
                    )));
                }
            }
        }
        Ok(())
    }
}
