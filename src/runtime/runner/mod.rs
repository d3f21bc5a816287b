//! Runs any graph for inference.
//!
//! Most graphs are one static program. Where lowering needs a value that exists only at run time,
//! such as the count of a `NonZero`, the graph is cut into *segments*: each is lowered once the one
//! before has run, and is kept for later runs that give it the same shapes and values.

mod control;
mod segment;

use std::cell::LazyCell;
use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result};
use segment::{Readers, Segment};

use super::Session;
use super::graph::{Graph, NamedTensors, Node};
use super::lower::{check_inputs, check_operators};
use super::program::{Conv, Type};
use super::tensor::Tensor;

/// Beyond this many, the segment that was used longest ago is dropped.
const MAX_SEGMENTS: usize = 1024;

pub struct Runner<'a> {
    graph: &'a Graph,
    tensors: &'a NamedTensors,
    seed: u64,
    segments: VecDeque<Segment<'a>>,
    /// Those that all loops and scans have made in this run.
    passes: usize,
    /// The subgraphs that it has run, branches too.
    calls: i64,
    /// If this is set before the first run, every run adds its products with constant weights.
    pub sightings: Option<Vec<Sighting>>,
}

/// A product as it ran.
pub struct Sighting {
    /// A view of one of the model's tensors, if the graph does no more than rearrange that.
    pub weights: Tensor,
    /// `None` for a matrix product.
    pub conv: Option<Conv>,
    pub input: Tensor,
}

#[derive(Clone)]
struct Binding {
    tensor: Tensor,
    /// It came from constants and shapes alone, so a later segment may as well build it in.
    is_fixed: bool,
}

/// The values that are at hand, apart from the model's own tensors.
type Scope<'a> = HashMap<&'a str, Binding>;

fn bind<'a>(
    scope: &mut Scope<'a>,
    names: impl IntoIterator<Item = &'a String>,
    tensors: impl IntoIterator<Item = Tensor>,
) {
    let bindings = tensors.into_iter().map(|tensor| Binding { tensor, is_fixed: false });
    scope.extend(names.into_iter().map(String::as_str).zip(bindings));
}

impl<'a> Runner<'a> {
    /// All its runs must be in one session.
    pub fn new(graph: &'a Graph, tensors: &'a NamedTensors, seed: u64) -> Result<Self> {
        check_operators(graph)?;
        Ok(Self {
            graph,
            tensors,
            seed,
            segments: VecDeque::new(),
            passes: 0,
            calls: 0,
            sightings: None,
        })
    }

    /// Frees its plans, for a session that goes on.
    pub fn close(self, session: &mut Session) {
        self.segments.into_iter().for_each(|segment| segment.discard(session));
    }

    /// `inputs` and the outputs are in the graph's order.
    pub fn run(&mut self, session: &mut Session, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (graph, mut scope) = (self.graph, Scope::new());
        (self.passes, self.calls) = (0, 0);
        check_inputs(&graph.inputs, &inputs.iter().map(Type::of).collect::<Vec<_>>())?;
        bind(&mut scope, graph.inputs.iter().map(|it| &it.name), inputs.to_vec());
        let outputs: Vec<&str> = graph.outputs.iter().map(|it| it.name.as_str()).collect();
        self.run_nodes(session, &graph.nodes, &outputs, scope)
    }

    fn run_nodes(
        &mut self,
        session: &mut Session,
        mut nodes: &'a [Node],
        outputs: &[&'a str],
        mut scope: Scope<'a>,
    ) -> Result<Vec<Tensor>> {
        let readers = LazyCell::new(move || Readers::of(nodes, outputs));
        while let [first, ..] = nodes {
            let kept = self.segments.iter().rposition(|it| it.fits(first, &scope));
            let segment = match kept.and_then(|index| self.segments.remove(index)) {
                Some(segment) => segment,
                None => Segment::lower(self, session, nodes, &readers, &scope)?,
            };
            nodes = &nodes[segment.length..];
            let ran = segment.run(self, session, &mut scope);
            let dropped = match segment.is_reusable {
                true => {
                    self.segments.push_back(segment);
                    (self.segments.len() > MAX_SEGMENTS)
                        .then(|| self.segments.pop_front())
                        .flatten()
                }
                false => Some(segment),
            };
            dropped.into_iter().for_each(|segment| segment.discard(session));
            ran?;
        }
        outputs.iter().map(|name| self.look_up(name, &scope)).collect()
    }

    fn look_up(&self, name: &str, scope: &Scope) -> Result<Tensor> {
        let found =
            scope.get(name).map(|it| &it.tensor).or_else(|| Some(&self.tensors.get(name)?.tensor));
        found.cloned().with_context(|| format!("nothing produces {name:?}"))
    }
}
