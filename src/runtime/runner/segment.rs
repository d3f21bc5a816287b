//! A run of nodes that lower together, with what the lowering assumed.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use anyhow::{Context, Result};

use super::{Binding, Runner, Scope, Sighting};
use crate::runtime::graph::Node;
use crate::runtime::lower::{Deferred, Lowering, Mode, PASS, draws};
use crate::runtime::program::{Builder, Conv, Function, Op, Primitive, Type, Value};
use crate::runtime::tensor::Tensor;
use crate::runtime::{Executable, Session};

pub struct Segment<'a> {
    first: &'a Node,
    pub length: usize,
    /// The values from outside that it takes as inputs, and those that it has built in.
    inputs: Vec<(&'a str, Type)>,
    built_in: BTreeMap<&'a str, Tensor>,
    /// False if it has data built in, which will hardly come again.
    pub is_reusable: bool,
    /// `None` for a single node of control flow.
    work: Option<Work<'a>>,
}

struct Work<'a> {
    executable: Executable,
    outputs: Vec<&'a str>,
    constants: Vec<(&'a str, Tensor)>,
    /// The products whose inputs follow the outputs.
    watched: Vec<(Tensor, Option<Conv>)>,
}

/// For each value that some nodes read or give out, how many of them stand from its last reader on.
pub struct Readers<'a>(HashMap<&'a str, usize>);

impl<'a> Readers<'a> {
    pub fn of(nodes: &'a [Node], outputs: &[&'a str]) -> Self {
        let reads = nodes.iter().enumerate().flat_map(|(index, node)| {
            node.reads().into_iter().map(move |name| (name, nodes.len() - index))
        });
        Self(reads.chain(outputs.iter().map(|&name| (name, 0))).collect())
    }

    /// Whether `name` is still wanted when only the last `left` nodes have yet to run.
    fn want(&self, name: &str, left: usize) -> bool {
        self.0.get(name).is_some_and(|&it| it <= left)
    }
}

/// The input of each product with constant weights.
fn products(b: &Builder) -> (Vec<Value>, Vec<(Tensor, Option<Conv>)>) {
    let found = b.instructions().iter().filter_map(|instruction| {
        let (conv, rank) = match instruction.op {
            Op::Compute(Primitive::MatMul(..)) => (None, 2),
            Op::Compute(Primitive::Conv(conv, _)) => (Some(conv), 4),
            _ => return None,
        };
        let mut source = b.producer(instruction.inputs[1]);
        if source.function() == Some(Function::Cast) {
            source = b.producer(source.inputs[0]);
        }
        let Op::Constant(weights) = &source.op else { return None };
        let is_filled = b.type_of(instruction.inputs[0]).count() * weights.count() > 0;
        (weights.shape().len() == rank && is_filled)
            .then(|| (instruction.inputs[0], (weights.clone(), conv)))
    });
    found.unzip()
}

impl<'a> Segment<'a> {
    /// Takes as many of `nodes` as it can, and at least one. They are the last of those that `readers` knows.
    pub fn lower(
        runner: &Runner<'a>,
        session: &mut Session,
        nodes: &'a [Node],
        readers: &Readers,
        scope: &Scope<'a>,
    ) -> Result<Self> {
        let start = Instant::now();
        let mut lowering = Lowering::new(
            &runner.graph.opsets,
            runner.tensors,
            Mode::Inference { seed: runner.seed },
        );
        let mut it = Self {
            first: &nodes[0],
            length: 0,
            inputs: vec![],
            built_in: BTreeMap::new(),
            is_reusable: true,
            work: None,
        };
        while it.is_reusable
            && it.length < nodes.len()
            && it.take(&nodes[it.length], &mut lowering, scope)?
        {
            it.length += 1;
        }
        if it.length == 0 {
            return Ok(Self { length: 1, ..it });
        }
        let (own, later) = nodes.split_at(it.length);
        let (mut outputs, mut values, mut constants) = (Vec::new(), Vec::new(), Vec::new());
        for name in own
            .iter()
            .flat_map(|node| &node.outputs)
            .map(String::as_str)
            .filter(|it| readers.want(it, later.len()))
        {
            let value = lowering.value(name)?;
            match lowering.b.known_now(value) {
                Some(tensor) => constants.push((name, tensor)),
                None => {
                    outputs.push(name);
                    values.push(value);
                }
            }
        }
        let (inputs, watched) =
            runner.sightings.as_ref().map(|_| products(&lowering.b)).unwrap_or_default();
        values.extend(inputs);
        let program = lowering.finish(&values)?;
        // At inference, only a cache is stored.
        for (name, value) in &program.updates {
            session.reserve(name, program.type_of(*value))?;
        }
        it.work = Some(Work { executable: session.compile(program)?, outputs, constants, watched });
        session.planning += start.elapsed();
        Ok(it)
    }

    /// Says whether `node` could be added.
    fn take(
        &mut self,
        node: &'a Node,
        lowering: &mut Lowering<'a>,
        scope: &Scope<'a>,
    ) -> Result<bool> {
        for name in node.reads().into_iter().chain(draws(node).then_some(PASS)) {
            match scope.get(name).filter(|_| !lowering.values.contains_key(name)) {
                Some(Binding { tensor, is_fixed: true }) => self.build_in(name, tensor, lowering),
                Some(Binding { tensor, .. }) => {
                    lowering.values.insert(name, lowering.b.input(Type::of(tensor)));
                    self.inputs.push((name, Type::of(tensor)));
                }
                None => {}
            }
        }
        loop {
            let Err(error) = lowering.node(node) else { return Ok(true) };
            let (name, is_data) = match error.downcast::<Deferred>()? {
                Deferred::Shape(name) => (name, false),
                Deferred::Data(name) if self.length == 0 => (name, true),
                Deferred::Data(_) | Deferred::Control => return Ok(false),
            };
            let Some((&name, binding)) = scope.get_key_value(name.as_str()) else {
                return Ok(false);
            };
            self.build_in(name, &binding.tensor, lowering);
            self.is_reusable &= !is_data;
        }
    }

    fn build_in(&mut self, name: &'a str, tensor: &Tensor, lowering: &mut Lowering<'a>) {
        lowering.fix(name, tensor.clone());
        self.built_in.insert(name, tensor.clone());
    }

    pub fn fits(&self, first: &Node, scope: &Scope) -> bool {
        let holds = |name: &str, test: &dyn Fn(&Tensor) -> bool| {
            scope.get(name).is_some_and(|it| test(&it.tensor))
        };
        let assumptions_hold = || {
            self.inputs.iter().all(|(name, of)| holds(name, &|it| Type::of(it) == *of))
                && self.built_in.iter().all(|(name, old)| {
                    holds(name, &|it| it.identity() == old.identity() || it == old)
                })
        };
        std::ptr::eq(first, self.first) && (self.work.is_none() || assumptions_hold())
    }

    pub fn run(
        &self,
        runner: &mut Runner<'a>,
        session: &mut Session,
        scope: &mut Scope<'a>,
    ) -> Result<()> {
        let Some(Work { executable, outputs, constants, watched }) = &self.work else {
            let results = runner.control(session, self.first, scope);
            let results = results.with_context(|| {
                format!("node {:?} ({})", self.first.label(), self.first.op_type)
            })?;
            super::bind(scope, &self.first.outputs, results);
            return Ok(());
        };
        let inputs: Vec<Tensor> =
            self.inputs.iter().map(|(name, _)| scope[name].tensor.clone()).collect();
        let mut results = session.run(executable, &inputs)?;
        let seen = watched.iter().cloned().zip(results.split_off(outputs.len()));
        if let Some(sightings) = &mut runner.sightings {
            sightings.extend(seen.map(|((weights, conv), input)| Sighting {
                weights,
                conv,
                input,
            }));
        }
        scope.extend(
            outputs
                .iter()
                .zip(results)
                .map(|(&name, tensor)| (name, Binding { tensor, is_fixed: false })),
        );
        scope.extend(
            constants
                .iter()
                .cloned()
                .map(|(name, tensor)| (name, Binding { tensor, is_fixed: self.is_reusable })),
        );
        Ok(())
    }

    pub fn discard(self, session: &mut Session) {
        self.work.into_iter().for_each(|work| session.discard(work.executable));
    }
}
