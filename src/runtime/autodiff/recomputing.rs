//! Computes the inner values of an elementwise chain again for its gradient.
//!
//! They would otherwise be stored for that alone: four tensors for a GELU, where its input serves.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use crate::runtime::program::{Builder, Function, Instruction, Op, Value, View};

pub struct Recomputing {
    /// The values that follow from one tensor, with broadcast ones, and that no kernel but an
    /// elementwise one reads.
    inner: HashSet<Value>,
    /// Those that have been computed again for the chain at hand.
    copies: HashMap<Value, Value>,
}

impl Recomputing {
    pub fn new(b: &Builder, forward: &[Instruction]) -> Self {
        let stored = HashSet::<&Value>::from_iter(
            forward.iter().filter(|it| it.function().is_none()).flat_map(|it| &it.inputs),
        );
        let mut sources = HashMap::new();
        for it in
            forward.iter().filter(|it| it.function().is_some() && !stored.contains(&it.outputs[0]))
        {
            let whole = Vec::from_iter(
                it.inputs
                    .iter()
                    .filter(|&&x| !matches!(b.producer(x).op, Op::View(View::Broadcast))),
            );
            let own =
                HashSet::<Value>::from_iter(whole.iter().map(|x| *sources.get(*x).unwrap_or(*x)));
            // A bias stays with its product, and a lone function is better stored than computed twice.
            let is_worth_it = whole.iter().any(|x| sources.contains_key(*x))
                || matches!(it.function(), Some(Function::Sub | Function::Mul));
            if own.len() == 1 && is_worth_it {
                sources.extend(own.into_iter().map(|source| (it.outputs[0], source)));
            }
        }
        Self { inner: sources.into_keys().collect(), copies: HashMap::new() }
    }

    /// `instruction`, with copies for its inner values. Those that its gradient does not read are dropped later.
    pub fn instruction(
        &mut self,
        b: &mut Builder,
        instruction: &Instruction,
    ) -> Result<Instruction> {
        let mut again = instruction.clone();
        // What is computed next belongs to another kernel.
        if instruction.function().is_none() {
            self.copies = HashMap::new();
        }
        for value in again.inputs.iter_mut().chain(&mut again.outputs) {
            *value = self.value(b, *value, 0)?;
        }
        Ok(again)
    }

    fn value(&mut self, b: &mut Builder, value: Value, depth: usize) -> Result<Value> {
        /// Keeps the work on a long chain in proportion to its length.
        const MAX_DEPTH: usize = 12;
        if let Some(&copy) = self.copies.get(&value) {
            return Ok(copy);
        }
        if !self.inner.contains(&value) || depth > MAX_DEPTH {
            return Ok(value);
        }
        let Instruction { op, inputs, .. } = b.producer(value).clone();
        let inputs =
            inputs.iter().map(|&it| self.value(b, it, depth + 1)).collect::<Result<Vec<_>>>()?;
        let copy = b.push(op, &inputs, &[b.type_of(value)])?[0];
        self.copies.insert(value, copy);
        Ok(copy)
    }
}
