//! Runs a program once, on shapes in place of data, and so writes its graph. Calls are inlined,
//! `repeat` is unrolled, and `if` picks its branch.

mod calls;
mod expressions;
mod statements;
mod types;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, ensure};

use super::builder::{Builder, Parameter};
use super::limits::{MAX_NODES, MAX_STEPS};
use super::module::Module;
use super::options::Options;
use super::place::{At, Warnings};
use super::size::Size;
use super::syntax::{Expression, Field, GraphDefinition, Name};
use super::value::Value;
use crate::runtime::graph::{Dim, Graph, ValueInfo};

#[derive(Default)]
pub struct Compiler {
    pub warnings: Warnings,
    b: Builder,
    steps: usize,
    depth: usize,
    /// The graphs that are being run, outermost first.
    running: Vec<String>,
    called: HashSet<String>,
    /// The dimensions that the entry graph's inputs bind, which the graphs that it calls also see.
    entry_sizes: HashMap<String, Size>,
}

/// One run of one graph.
struct Frame<'a> {
    module: &'a Module,
    /// Absent from a block of settings, where a bare word stands for itself.
    graph: Option<&'a GraphDefinition>,
    locals: HashMap<String, Value>,
    read: HashSet<String>,
    sizes: HashMap<String, Size>,
    /// What stands before a parameter's `key`: nothing, or the scopes of calls, as in `layers.3.`.
    scope: String,
    /// What stands before the name of a parameter that has no `key`.
    prefix: String,
    /// The round of the innermost `repeat` around this run.
    round: Option<usize>,
    /// The statement being run, and how many of its calls have owned parameters so far.
    statement: String,
    owners: usize,
}

impl<'a> Frame<'a> {
    fn new(module: &'a Module, graph: Option<&'a GraphDefinition>) -> Self {
        let prefix = graph.map(|graph| format!("{}{}/", module.prefix, graph.name.text));
        Self {
            module,
            graph,
            locals: HashMap::new(),
            read: HashSet::new(),
            sizes: HashMap::new(),
            scope: String::new(),
            prefix: prefix.unwrap_or_default(),
            round: None,
            statement: String::new(),
            owners: 0,
        }
    }

    fn look_up(&self, name: &str) -> Option<Value> {
        let named = self.locals.get(name).or(self.module.constants.get(name)).cloned();
        named.or_else(|| self.sizes.get(name).cloned().map(Value::from))
    }

    fn define(&mut self, name: &Name, value: Value) -> Result<()> {
        match self.locals.insert(name.text.clone(), value) {
            None => Ok(()),
            Some(_) => Err(name.place.error(format_args!("`{}` is declared twice", name.text))),
        }
    }
}

/// The value of an expression in a block of settings.
pub fn constant(module: &Module, expression: &Expression) -> Result<Value> {
    Compiler::default().evaluate(&mut Frame::new(module, None), expression)
}

/// The values of fields in a block of settings.
pub fn constant_options<'a>(
    module: &Module,
    fields: impl IntoIterator<Item = &'a Field>,
) -> Result<Options> {
    Compiler::default().options(&mut Frame::new(module, None), fields)
}

pub fn declared_inputs(module: &Module, entry: &GraphDefinition) -> Result<Vec<ValueInfo>> {
    Compiler::default().entry_inputs(&mut Frame::new(module, Some(entry)), entry, &[])
}

impl Compiler {
    pub fn new(warnings: Warnings) -> Self {
        Self { warnings, ..Self::default() }
    }

    /// No memory goes to the parameters, so they may be of any size.
    pub fn for_outline() -> Self {
        let mut it = Self::default();
        it.b.is_outline = true;
        it
    }

    pub fn compile(
        &mut self,
        module: &Module,
        entry: &GraphDefinition,
        input_shapes: &[Vec<Dim>],
    ) -> Result<(Graph, BTreeMap<String, Parameter>)> {
        let mut frame = Frame::new(module, Some(entry));
        let inputs = self.entry_inputs(&mut frame, entry, input_shapes)?;
        self.entry_sizes = frame.sizes.clone();
        let mut graph = Graph { name: entry.name.text.clone(), inputs, ..Graph::default() };
        let mut named = HashSet::new();
        let mut outputs = self.run(&mut frame, entry)?;
        if outputs.iter().any(|it| it.1 != Value::Null) {
            outputs.retain(|it| it.1 != Value::Null);
        }
        for (Name { text, place }, value) in outputs {
            if !named.insert(text.clone()) {
                return Err(place.error(format_args!("two outputs are named `{text}`")));
            }
            let output = value.to().and_then(|value| self.b.output(&text, &value)).at(&place)?;
            graph.outputs.push(output.info());
        }
        for (name, unused) in module.syntax.graphs.iter().filter(|it| !self.called.contains(it.0)) {
            let message = format!("the graph `{name}` is never called, so it is not checked");
            self.warnings.add(&unused.name.place, message);
        }
        let parameters = std::mem::take(&mut self.b).finish(&mut graph);
        Ok((graph, parameters))
    }

    /// Counts work, since a few lines of calls and `repeat` can ask for any amount of it.
    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        ensure!(self.steps <= MAX_STEPS, "the program takes over {MAX_STEPS} steps to unroll");
        ensure!(self.b.node_count() <= MAX_NODES, "the program unrolls to over {MAX_NODES} nodes");
        Ok(())
    }

    fn options<'a>(
        &mut self,
        frame: &mut Frame,
        fields: impl IntoIterator<Item = &'a Field>,
    ) -> Result<Options> {
        let values = (fields.into_iter())
            .map(|field| Ok((field.name.clone(), self.evaluate(frame, &field.value)?)));
        values.collect::<Result<_>>().map(Options::new)
    }
}
