//! The program: a computation on concrete shapes, written in a few primitives.
//!
//! A program reads inputs and *stored* tensors, which a session keeps between runs. It returns
//! outputs and may give stored tensors new values; every read sees the values from before the run.
//! Values have shapes but no layout, which is the planner's choice.

mod arithmetic;
mod builder;
mod exchanges;
mod expression;
pub mod formula;
mod integer;
mod known;
pub mod limits;
mod primitive;
pub mod reference;
pub mod stages;
mod structure;

use std::sync::Arc;

pub use builder::Builder;
pub use expression::{Argument, Expression, Function, Special, Term};
pub use integer::{Activations, Affine, Integer, MAX_INTEGER_DEPTH, Steps};
pub use primitive::{
    Attention, Conv, Direction, Epilogue, Exchange, Levels, Normalize, Primitive, Reducer, Scale,
    Taps, Window,
};
use smallvec::{SmallVec, smallvec};

use super::tensor::{DType, Layout, Scalar, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(usize);

impl Value {
    /// For tables with an entry per value.
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Type {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }

    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape())
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn size_bytes(&self) -> usize {
        self.count() * self.dtype.size_bytes()
    }
}

#[derive(Clone, Debug)]
pub enum Op {
    Input(usize),
    Stored(String),
    Constant(Tensor),
    View(View),
    Compute(Primitive),
}

/// Another way to look at a value. The shape to look with is that of the result.
#[derive(Clone, Debug, PartialEq)]
pub enum View {
    Reshape,
    Broadcast,
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        start: usize,
        step: usize,
    },
    /// The same bits as another type.
    Reinterpret,
    /// The value itself, through which no gradient flows.
    Detach,
}

impl View {
    /// `None` for a reshape that needs a copy.
    pub fn apply(&self, layout: &Layout, shape: &[usize]) -> Option<Layout> {
        match self {
            Self::Reshape => layout.reshaped(shape),
            Self::Broadcast => Some(layout.broadcast(shape)),
            Self::Permute(axes) => Some(layout.permuted(axes)),
            &Self::Slice { axis, start, step } => {
                Some(layout.sliced(axis, start, shape[axis] * step).stepped(axis, step))
            }
            Self::Reinterpret | Self::Detach => Some(layout.clone()),
        }
    }

    pub fn of(&self, tensor: &Tensor, Type { dtype, shape }: &Type) -> Tensor {
        match self.apply(tensor.layout(), shape) {
            Some(layout) => tensor.view(layout).reinterpreted(*dtype),
            None => tensor.reshaped(shape),
        }
    }
}

/// Held inline, since every pass reads them and a step of training may have millions.
pub type Values = SmallVec<[Value; 2]>;

#[derive(Clone, Debug)]
pub struct Instruction {
    pub op: Op,
    pub inputs: Values,
    pub outputs: Values,
    /// The graph node that this came from, for errors and profiles.
    pub node: Arc<str>,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    /// By [`Value::index`].
    pub types: Vec<Type>,
    /// Each comes after those that produce its inputs.
    pub instructions: Vec<Instruction>,
    pub inputs: Vec<Type>,
    pub outputs: Vec<Value>,
    /// The stored tensors that a run replaces.
    pub updates: Vec<(String, Value)>,
}

impl Program {
    pub fn type_of(&self, value: Value) -> &Type {
        &self.types[value.0]
    }

    /// A value that is yet to be given an instruction.
    pub fn add_value(&mut self, of: Type) -> Value {
        self.types.push(of);
        Value(self.types.len() - 1)
    }

    /// Computes a new value at the end. [`Self::tidy`] brings it before its readers.
    pub fn append(&mut self, op: Op, inputs: &[Value], of: Type, node: Arc<str>) -> Value {
        let value = self.add_value(of);
        self.instructions.push(Instruction::new(op, inputs, value, node));
        value
    }

    /// The values that outlive a run.
    pub fn results(&self) -> impl Iterator<Item = Value> + '_ {
        self.outputs.iter().copied().chain(self.updates.iter().map(|&(_, value)| value))
    }

    /// For each value, the instruction that produces it.
    pub fn producers(&self) -> Vec<usize> {
        let mut producers = vec![usize::MAX; self.types.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.outputs.iter().for_each(|value| producers[value.0] = index);
        }
        producers
    }

    /// For each value, how often it is an input or a result.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.types.len()];
        let inputs = self.instructions.iter().flat_map(|instruction| &instruction.inputs);
        inputs.copied().chain(self.results()).for_each(|value| counts[value.0] += 1);
        counts
    }

    /// Drops what no result needs. An instruction that stands after one of its readers is brought
    /// forward to just before that.
    pub fn tidy(&mut self) {
        let (producers, mut is_in_order) = (self.producers(), true);
        let mut needed = vec![false; self.instructions.len()];
        let mut pending: Vec<usize> = self.results().map(|value| producers[value.0]).collect();
        while let Some(index) = pending.pop() {
            if !std::mem::replace(&mut needed[index], true) {
                for input in &self.instructions[index].inputs {
                    is_in_order &= producers[input.0] < index;
                    pending.push(producers[input.0]);
                }
            }
        }
        if is_in_order {
            let mut needed = needed.into_iter();
            return self.instructions.retain(|_| needed.next() == Some(true));
        }

        let mut order = Vec::new();
        // Each comes up once to ask for its inputs, and again when they are in place.
        let mut pending =
            Vec::from_iter((0..needed.len()).rev().filter(|&it| needed[it]).map(|it| (it, false)));
        while let Some((index, is_ready)) = pending.pop() {
            if is_ready {
                order.push(index);
            } else if std::mem::take(&mut needed[index]) {
                pending.push((index, true));
                let inputs = self.instructions[index].inputs.iter().rev();
                pending.extend(inputs.map(|input| (producers[input.0], false)));
            }
        }
        self.rearrange(&order);
    }

    /// Keeps only the instructions at these places, in this order.
    pub fn rearrange(&mut self, order: &[usize]) {
        let all = std::mem::take(&mut self.instructions);
        let mut all = Vec::from_iter(all.into_iter().map(Some));
        self.instructions.reserve_exact(order.len());
        self.instructions.extend(order.iter().filter_map(|&it| all[it].take()));
    }

    /// The value that `value` is a broadcast of, or else itself.
    pub fn unbroadcast(&self, value: Value, producers: &[usize]) -> Value {
        let producer = &self.instructions[producers[value.0]];
        match producer.op {
            Op::View(View::Broadcast) => producer.inputs[0],
            _ => value,
        }
    }

    /// The one number that `value` is filled with, if it is such a constant.
    pub fn as_number(&self, value: Value, producers: &[usize]) -> Option<Scalar> {
        match &self.instructions[producers[self.unbroadcast(value, producers).0]].op {
            Op::Constant(tensor) => tensor.uniform_value(),
            _ => None,
        }
    }

    /// If `value` varies along `axis` alone, and all along it, the value that holds it unrepeated.
    pub fn as_bias(&self, value: Value, axis: usize, producers: &[usize]) -> Option<Value> {
        let source = self.unbroadcast(value, producers);
        let (full, compact) = (self.type_of(value), self.type_of(source));
        let size =
            *compact.shape.get((axis + compact.shape.len()).checked_sub(full.shape.len())?)?;
        (size == full.shape[axis] && size == compact.count()).then_some(source)
    }
}

impl Instruction {
    /// With one output.
    pub fn new(op: Op, inputs: &[Value], output: Value, node: Arc<str>) -> Self {
        Self { op, inputs: inputs.into(), outputs: smallvec![output], node }
    }

    /// Makes it a mere reshape of `value`.
    pub fn pass_on(&mut self, value: Value) {
        (self.op, self.inputs) = (Op::View(View::Reshape), smallvec![value]);
    }

    pub fn exchange(&self) -> Option<Exchange> {
        if let Op::Compute(Primitive::Exchange(it)) = self.op { Some(it) } else { None }
    }

    /// The function that this applies to its inputs, if it is a single elementwise one.
    pub fn function(&self) -> Option<Function> {
        match &self.op {
            Op::Compute(Primitive::Map(expression)) => expression.as_single(),
            _ => None,
        }
    }
}
