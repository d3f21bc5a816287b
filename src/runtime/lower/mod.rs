//! Lowering: writes a graph, for concrete input shapes and a mode, as a program of primitives.

mod attributes;
mod composites;
mod operators;
mod site;

use std::collections::{BTreeSet, HashMap};
use std::{error, fmt};

use anyhow::{Context, Error, Result, bail, ensure};
pub use attributes::Attributes;
pub use operators::{is_supported, supported};
use site::Site;
pub use site::resolve_axis;

use super::graph::{Dim, Graph, NamedTensors, Node, Opsets, Role, ValueInfo};
use super::program::limits::MAX_INSTRUCTIONS;
use super::program::{Builder, Program, Type, Value};
use super::tensor::{DType, Tensor};

/// The last whose changes are known.
pub const NEWEST_OPSET: i64 = 29;

/// The name of an i64 scalar that tells one run of a subgraph from all others, for nodes that
/// [draw](draws).
pub const PASS: &str = "__shrew__.pass";

/// Whether `node`, or one in its subgraphs, may draw random numbers outside training.
pub fn draws(node: &Node) -> bool {
    node.op_type.starts_with("Random")
        || node.op_type == "Bernoulli"
        || (node.op_type == "Dropout" && node.inputs.len() > 2)
        || node.subgraphs().flat_map(|it| &it.nodes).any(draws)
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// The model's tensors are constants. `seed` is for operators that draw random numbers.
    Inference { seed: u64 },
    /// The same, but of the tensors as training has left them in the session.
    Evaluation,
    /// Dropout is on, drawing from the i64 scalar `key`, and batch norm tracks its statistics.
    Training { key: Value, share: Share },
}

/// The part of a batch that one pass through the graph sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub first: usize,
    /// With none, the pass runs on a sample that must count for nothing.
    pub count: usize,
    /// The size of the whole batch, if other ranks have the rest and batch norm is to see it all.
    pub pooled: Option<usize>,
}

impl Share {
    pub fn whole(count: usize) -> Self {
        Self { first: 0, count, pooled: None }
    }
}

/// The error of a node that cannot be lowered until more has been computed.
#[derive(Debug)]
pub enum Deferred {
    /// Its form depends on the few elements of this input.
    Shape(String),
    /// It is worked out from all the elements of this input.
    Data(String),
    /// It runs a subgraph as its inputs direct.
    Control,
}

impl fmt::Display for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Shape(name) | Self::Data(name) => {
                write!(f, "{name:?} must be known before the model runs")
            }
            Self::Control => f.write_str("what it does is not known before the model runs"),
        }
    }
}

impl error::Error for Deferred {}

/// The error of a model that is well-formed, but that shrew has no way to run.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for Unsupported {}

/// Fails with a list of all the operators in `graph` that cannot be lowered.
pub fn check_operators(graph: &Graph) -> Result<()> {
    graph.check_nesting()?;
    let version = graph.opsets.0.get("").copied().unwrap_or(NEWEST_OPSET);
    ensure!(
        version <= NEWEST_OPSET,
        Unsupported(format!(
            "it is of opset {version}, but shrew knows none after {NEWEST_OPSET}; export it with an earlier one"
        ))
    );
    let unknown = graph.all_nodes().into_iter().filter(|node| !is_supported(node));
    let names: BTreeSet<String> = unknown
        .map(|it| format!("{}.{}", it.domain, it.op_type).trim_start_matches('.').into())
        .collect();
    ensure!(
        names.is_empty(),
        Unsupported(format!(
            "shrew cannot run these operators: {}",
            Vec::from_iter(names).join(", ")
        ))
    );
    Ok(())
}

pub fn check_inputs(declared: &[ValueInfo], given: &[Type]) -> Result<()> {
    let (wanted, found) = (declared.len(), given.len());
    ensure!(wanted == found, "the model takes {wanted} inputs, but {found} were given");
    for (info, of) in declared.iter().zip(given) {
        // Exporters give one name to sizes that differ, so names are left for the nodes to check.
        let fits = info
            .dims()
            .iter()
            .zip(&of.shape)
            .all(|pair| !matches!(pair, (Dim::Fixed(a), b) if a != b));
        if !fits
            || info.shape.as_ref().is_some_and(|it| it.len() != of.shape.len())
            || info.dtype != of.dtype
        {
            bail!("the model takes {info}, but was given {} {:?}", of.dtype, of.shape);
        }
    }
    Ok(())
}

/// Appends the whole of `graph`, applied to `inputs`, and returns its outputs.
pub fn lower(
    b: &mut Builder,
    graph: &Graph,
    tensors: &NamedTensors,
    inputs: &[Value],
    mode: Mode,
) -> Result<Vec<Value>> {
    check_operators(graph)?;
    check_inputs(&graph.inputs, &inputs.iter().map(|&x| b.type_of(x)).collect::<Vec<_>>())?;

    // Composites are recognised in a program of the graph alone, where all uses are known.
    let (mut it, mut arguments) = (Lowering::new(&graph.opsets, tensors, mode), inputs.to_vec());
    for (info, &input) in graph.inputs.iter().zip(inputs) {
        it.values.insert(&info.name, it.b.input(b.type_of(input)));
    }
    if let Mode::Training { key, share } = mode {
        arguments.push(key);
        it.mode = Mode::Training { key: it.b.input(Type::new(DType::I64, &[])), share };
    }
    graph.nodes.iter().try_for_each(|node| it.node(node))?;
    let outputs =
        graph.outputs.iter().map(|info| it.value(&info.name)).collect::<Result<Vec<_>>>()?;
    composites::inline_recognising(b, &it.b.finish(&outputs), &arguments)
}

/// The types of the values that can be told without running `graph`, and the first node's error
/// that keeps some from being told.
pub fn infer_types<'a>(
    graph: &'a Graph,
    tensors: &'a NamedTensors,
    inputs: &[Type],
) -> (HashMap<&'a str, Type>, Option<Error>) {
    if let Err(error) = graph.check_nesting() {
        return (HashMap::new(), Some(error));
    }
    let mut it = Lowering::new(&graph.opsets, tensors, Mode::Inference { seed: 0 });
    for (info, of) in graph.inputs.iter().zip(inputs) {
        it.values.insert(&info.name, it.b.input(of.clone()));
    }
    let error = graph.nodes.iter().fold(None, |first, node| first.or(it.node(node).err()));
    (it.values.iter().map(|(&name, &value)| (name, it.b.type_of(value))).collect(), error)
}

/// Nodes being written, one after another.
pub struct Lowering<'a> {
    pub b: Builder,
    /// By name. The model's tensors join as they are read.
    pub values: HashMap<&'a str, Value>,
    opsets: &'a Opsets,
    tensors: &'a NamedTensors,
    mode: Mode,
    /// Tells the random numbers of one node from those of others.
    nodes_done: u64,
    /// The latest value of each state tensor that earlier nodes have changed.
    updated: HashMap<String, Value>,
    /// What several nodes would each compute alike, under a description of all that it depends on.
    shared: HashMap<String, Value>,
}

impl<'a> Lowering<'a> {
    pub fn new(opsets: &'a Opsets, tensors: &'a NamedTensors, mode: Mode) -> Self {
        Self {
            b: Builder::default(),
            values: HashMap::new(),
            opsets,
            tensors,
            mode,
            nodes_done: 0,
            updated: HashMap::new(),
            shared: HashMap::new(),
        }
    }

    /// If it fails, other nodes can still follow.
    pub fn node(&mut self, node: &'a Node) -> Result<()> {
        // Loops may repeat nodes that write nothing.
        ensure!(
            self.nodes_done < MAX_INSTRUCTIONS as u64,
            "the model unrolls to more than the {MAX_INSTRUCTIONS} nodes allowed"
        );
        self.b.enter(node.label());
        let results = Site::new(self, node).and_then(Site::lower);
        let results =
            results.with_context(|| format!("node {:?} ({})", node.label(), node.op_type))?;
        self.values.extend(results);
        self.nodes_done += 1;
        Ok(())
    }

    pub fn value(&mut self, name: &'a str) -> Result<Value> {
        if let Some(&value) = self.values.get(name) {
            return Ok(value);
        }
        let named = self.tensors.get(name).with_context(|| format!("nothing produces {name:?}"))?;
        let value = match (self.mode, named.role) {
            (Mode::Inference { .. }, _) | (_, Role::Constant) => {
                self.b.constant(named.tensor.clone())
            }
            _ => self.b.stored(name, Type::of(&named.tensor)),
        };
        self.values.insert(name, value);
        Ok(value)
    }

    /// Makes `name` a constant from here on.
    pub fn fix(&mut self, name: &'a str, tensor: Tensor) {
        self.values.insert(name, self.b.constant(tensor));
    }

    pub fn finish(self, outputs: &[Value]) -> Result<Program> {
        let (plain, mut b) = (self.b.finish(outputs), Builder::default());
        let inputs: Vec<Value> = plain.inputs.iter().map(|of| b.input(of.clone())).collect();
        let outputs = composites::inline_recognising(&mut b, &plain, &inputs)?;
        Ok(b.finish(&outputs))
    }
}
