//! Adds up what the readers of a value give to its gradient.
//!
//! An unrolled layer reads one tensor in many slices, and one weight in many small products. Those
//! readers wait, and then give one concatenation or one large product between them.

use std::collections::HashMap;

use anyhow::Result;

use super::rules::{Rule, through_matmul};
use crate::runtime::program::{Builder, Instruction, Op, Primitive, Value, View};

/// Fewer products do not repay joining their factors.
const LEAST_PRODUCTS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reader {
    Slice {
        axis: usize,
    },
    /// The value is its second factor.
    Product,
}

pub struct Sums<'a> {
    counts: HashMap<(Value, Reader), usize>,
    so_far: HashMap<Value, Value>,
    /// Each with the gradient of its result.
    waiting: HashMap<Value, Vec<(Reader, &'a Instruction, Value)>>,
    /// Concatenations along the first axis, by their parts. A layer's two kinds of reader need the same.
    joined: HashMap<Vec<Value>, Value>,
}

fn reader(b: &Builder, instruction: &Instruction, index: usize) -> Option<Reader> {
    match instruction.op {
        Op::View(View::Slice { axis, step: 1, .. }) => Some(Reader::Slice { axis }),
        Op::Compute(Primitive::MatMul(..)) if index == 1 && b.rank(instruction.inputs[1]) == 2 => {
            Some(Reader::Product)
        }
        _ => None,
    }
}

impl<'a> Sums<'a> {
    pub fn new(b: &Builder, forward: &[Instruction]) -> Self {
        let mut counts = HashMap::new();
        for it in forward {
            let reads = it
                .inputs
                .iter()
                .enumerate()
                .filter_map(|(index, &x)| Some((x, reader(b, it, index)?)));
            reads.for_each(|key| *counts.entry(key).or_default() += 1);
        }
        Self { counts, so_far: HashMap::new(), waiting: HashMap::new(), joined: HashMap::new() }
    }

    pub fn add(&mut self, b: &mut Builder, x: Value, gradient: Value) -> Result<()> {
        let sum = self.so_far.get(&x).map_or(Ok(gradient), |&so_far| b.add(so_far, gradient))?;
        self.so_far.insert(x, sum);
        Ok(())
    }

    /// Whether the gradient of input `index` is left for later.
    pub fn defer(
        &mut self,
        b: &Builder,
        instruction: &'a Instruction,
        index: usize,
        dy: Value,
    ) -> bool {
        let x = instruction.inputs[index];
        let has_company = |&it: &Reader| {
            self.counts[&(x, it)] >= if it == Reader::Product { LEAST_PRODUCTS } else { 2 }
        };
        let kind = reader(b, instruction, index).filter(has_company);
        kind.map(|it| self.waiting.entry(x).or_default().push((it, instruction, dy))).is_some()
    }

    /// All the readers of `x` must have had their turn.
    pub fn total(&mut self, b: &mut Builder, x: Value) -> Result<Option<Value>> {
        let mut waiting = self.waiting.remove(&x).unwrap_or_default();
        waiting.reverse();
        while let Some(&(kind, first, _)) = waiting.first() {
            b.enter(first.node.clone());
            let alike =
                Vec::from_iter(waiting.extract_if(.., |it| it.0 == kind).map(|it| (it.1, it.2)));
            let gradient = match kind {
                Reader::Slice { axis } => self.of_slices(b, x, axis, alike)?,
                Reader::Product => {
                    let (rows, gradients): (Vec<_>, Vec<_>) =
                        alike.iter().map(|(it, dy)| (it.inputs[0], *dy)).unzip();
                    let (rows, dy) = (self.join(b, &rows, 0)?, self.join(b, &gradients, 0)?);
                    through_matmul(b, &[rows, x], 1, dy)?
                }
            };
            self.add(b, x, gradient)?;
        }
        Ok(self.so_far.get(&x).copied())
    }

    /// A slice that overlaps the one before it is added on its own.
    fn of_slices(
        &mut self,
        b: &mut Builder,
        x: Value,
        axis: usize,
        mut slices: Vec<(&Instruction, Value)>,
    ) -> Result<Value> {
        let start = |it: &Instruction| {
            if let Op::View(View::Slice { start, .. }) = it.op { start } else { 0 }
        };
        slices.sort_by_key(|it| start(it.0));
        let (of, mut parts, mut end) = (b.type_of(x), Vec::new(), 0);
        let gap = |b: &mut Builder, size: usize| {
            (size > 0)
                .then(|| {
                    b.filled(
                        of.dtype,
                        &[&of.shape[..axis], &[size], &of.shape[axis + 1..]].concat(),
                        0.0,
                    )
                })
                .transpose()
        };
        for (slice, dy) in slices {
            if start(slice) < end {
                Rule::of(b, slice, dy).gradient(b, 0).and_then(|it| self.add(b, x, it))?;
                continue;
            }
            parts.extend(gap(b, start(slice) - end)?.into_iter().chain([dy]));
            end = start(slice) + b.shape(dy)[axis];
        }
        parts.extend(gap(b, of.shape[axis] - end)?);
        self.join(b, &parts, axis)
    }

    fn join(&mut self, b: &mut Builder, parts: &[Value], axis: usize) -> Result<Value> {
        let whole = b.concat(parts, axis)?;
        if axis > 0 {
            return Ok(whole);
        }
        let unshaped = |&part: &Value| {
            let steps = std::iter::successors(Some(part), |&it| {
                Some(b.producer(it))
                    .filter(|it| matches!(it.op, Op::View(View::Reshape)))
                    .map(|it| it.inputs[0])
            });
            steps.last().unwrap_or(part)
        };
        let first = *self.joined.entry(parts.iter().map(unshaped).collect()).or_insert(whole);
        b.reshape(first, &b.shape(whole))
    }
}
