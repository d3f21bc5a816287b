//! The graph: what a model computes, in ONNX's vocabulary.
//!
//! Values are known by name. A name is a graph input, one of the model's named tensors, or the
//! output of an earlier node; the empty name marks an optional input that is left out. The graph
//! holds no weights and no state.

mod stepwise;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use anyhow::{Result, ensure};

use super::tensor::{DType, Tensor};

/// The version of ONNX's operators that shrew writes.
pub const OPSET: i64 = 21;
/// The domain of the few operators that ONNX lacks.
pub const SHREW_DOMAIN: &str = "shrew";
/// That of ONNX Runtime's own operators.
pub const MICROSOFT_DOMAIN: &str = "com.microsoft";
/// Lowering and running recurse once for each level of subgraphs.
const MAX_NESTING: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub name: String,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    /// In an order in which they can run.
    pub nodes: Vec<Node>,
    pub opsets: Opsets,
}

/// The version of each domain whose meaning the operators have.
#[derive(Clone, Debug, PartialEq)]
pub struct Opsets(pub BTreeMap<String, i64>);

impl Default for Opsets {
    fn default() -> Self {
        Self([(String::new(), OPSET), (SHREW_DOMAIN.into(), 1)].into())
    }
}

/// A branch or the body of a loop. It also sees the values around its node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subgraph {
    pub name: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The types of those inputs and outputs that state one.
    pub declared: Vec<ValueInfo>,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ValueInfo {
    pub name: String,
    pub dtype: DType,
    /// `None` if not even the rank is stated.
    pub shape: Option<Vec<Dim>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    Fixed(usize),
    /// Takes its size from the inputs; all uses of the name agree.
    Symbolic(String),
    /// Any size.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    /// Empty for ONNX's own operators.
    pub domain: String,
    pub op_type: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: BTreeMap<String, Attribute>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Tensor),
    Graph(Subgraph),
}

impl Node {
    /// Its name, or failing that its first output's.
    pub fn label(&self) -> &str {
        let mut names = std::iter::once(&self.name).chain(&self.outputs);
        names.find(|name| !name.is_empty()).unwrap_or(&self.op_type)
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Subgraph> {
        self.attributes
            .values()
            .filter_map(|it| if let Attribute::Graph(it) = it { Some(it) } else { None })
    }

    /// The outer values that it reads, in its subgraphs too.
    pub fn reads(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.inputs.iter().map(String::as_str).collect();
        for Subgraph { inputs, outputs, nodes, .. } in self.subgraphs() {
            let made = nodes.iter().flat_map(|node| &node.outputs);
            let own: HashSet<&str> = inputs.iter().chain(made).map(String::as_str).collect();
            let read = nodes.iter().flat_map(Self::reads).chain(outputs.iter().map(String::as_str));
            names.extend(read.filter(|name| !own.contains(name)));
        }
        names.retain(|name| !name.is_empty());
        names
    }
}

impl Graph {
    pub fn check_nesting(&self) -> Result<()> {
        let mut pending = vec![(&self.nodes, 0)];
        while let Some((nodes, depth)) = pending.pop() {
            ensure!(depth <= MAX_NESTING, "its subgraphs are nested over {MAX_NESTING} deep");
            pending.extend(nodes.iter().flat_map(Node::subgraphs).map(|it| (&it.nodes, depth + 1)));
        }
        Ok(())
    }

    /// Those of subgraphs too.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let (mut all, mut visited): (Vec<&Node>, _) = (self.nodes.iter().collect(), 0);
        while let Some(&node) = all.get(visited) {
            all.extend(node.subgraphs().flat_map(|subgraph| &subgraph.nodes));
            visited += 1;
        }
        all
    }

    /// Those of subgraphs too.
    pub fn change_nodes(&mut self, mut change: impl FnMut(&mut Node)) {
        let mut pending = Vec::from_iter(&mut self.nodes);
        while let Some(node) = pending.pop() {
            change(node);
            for attribute in node.attributes.values_mut() {
                if let Attribute::Graph(subgraph) = attribute {
                    pending.extend(&mut subgraph.nodes);
                }
            }
        }
    }

    /// How often each value is a node's input, or an output of the graph or a subgraph.
    pub fn use_counts(&self) -> HashMap<&str, usize> {
        let inner = self.all_nodes().into_iter();
        let inner = inner
            .flat_map(|node| node.inputs.iter().chain(node.subgraphs().flat_map(|it| &it.outputs)));
        let mut counts = HashMap::new();
        for name in inner.chain(self.outputs.iter().map(|it| &it.name)) {
            *counts.entry(name.as_str()).or_default() += 1;
        }
        counts
    }

    /// Drops the nodes that no output needs. Those that `keeps` picks count as outputs.
    pub fn prune(&mut self, keeps: impl Fn(&Node) -> bool) {
        let mut needed =
            HashSet::<String>::from_iter(self.outputs.iter().map(|it| it.name.clone()));
        self.nodes.reverse();
        self.nodes.retain(|node| {
            let stays = keeps(node) || node.outputs.iter().any(|it| needed.contains(it));
            needed.extend(node.reads().into_iter().filter(|_| stays).map(String::from));
            stays
        });
        self.nodes.reverse();
    }

    /// Reads each of the named tensors in `names` under its new name.
    pub fn rename(&mut self, names: &HashMap<String, String>) {
        let rename =
            |name: &mut String| names.get(name).into_iter().for_each(|new| name.clone_from(new));
        self.outputs.iter_mut().for_each(|output| rename(&mut output.name));
        self.change_nodes(|node| {
            node.inputs.iter_mut().for_each(rename);
            for attribute in node.attributes.values_mut() {
                if let Attribute::Graph(Subgraph { outputs, declared, .. }) = attribute {
                    outputs
                        .iter_mut()
                        .chain(declared.iter_mut().map(|it| &mut it.name))
                        .for_each(rename);
                }
            }
        });
    }

    /// The values that nodes take as scales, sizes or limits rather than as weights.
    pub fn settings(&self) -> HashSet<&str> {
        self.inputs_from(|op_type| match op_type {
            "Resize" | "RoiAlign" | "Upsample" | "OneHot" | "QuantizeLinear"
            | "DequantizeLinear" | "QGemm" => Some(1),
            "MatMulNBits"
            | "MatMulIntegerToFloat"
            | "DynamicQuantizeMatMul"
            | "GatherBlockQuantized" => Some(2),
            _ => op_type.starts_with("QLinear").then_some(0),
        })
    }

    /// The running means and variances of batch norms.
    pub fn statistics(&self) -> HashSet<&str> {
        self.inputs_from(|op_type| (op_type == "BatchNormalization").then_some(3))
    }

    fn inputs_from(&self, first: impl Fn(&str) -> Option<usize>) -> HashSet<&str> {
        let inputs = self
            .all_nodes()
            .into_iter()
            .flat_map(|it| it.inputs.iter().skip(first(&it.op_type).unwrap_or(usize::MAX)));
        inputs.map(String::as_str).collect()
    }
}

impl ValueInfo {
    /// Empty for a scalar, and for an unknown rank.
    pub fn dims(&self) -> &[Dim] {
        self.shape.as_deref().unwrap_or_default()
    }
}

/// The tensors that a graph refers to by name.
pub type NamedTensors = BTreeMap<String, NamedTensor>;

#[derive(Clone, Debug, PartialEq)]
pub struct NamedTensor {
    pub tensor: Tensor,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Never changes. A frozen weight is one.
    Constant,
    /// Trained by its gradient.
    Parameter,
    /// Changed by training without a gradient, as running statistics are.
    State,
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Symbolic(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// As in `image: f32 [N, 1, 28, 28]`.
impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(shape) = &self.shape else { return write!(f, "{}: {}", self.name, self.dtype) };
        let dims: Vec<String> = shape.iter().map(Dim::to_string).collect();
        write!(f, "{}: {} [{}]", self.name, self.dtype, dims.join(", "))
    }
}
