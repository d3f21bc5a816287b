//! The elements of values that depend on constants alone, for rules whose form depends on them.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};

use super::limits::MAX_WORKED_OUT;
use super::reference;
use super::{Builder, Instruction, Op, Type, Value, View};
use crate::runtime::tensor::Tensor;

#[derive(Default)]
pub struct Known {
    /// For each value, whether it depends on constants alone.
    is_fixed: Vec<bool>,
    /// The elements in the storage of the largest constant.
    largest_constant: usize,
    worked_out: RefCell<HashMap<Value, Tensor>>,
}

impl Known {
    /// Takes in an instruction that gives the next `results` values.
    pub fn note(&mut self, op: &Op, inputs: &[Value], results: usize) {
        if let Op::Constant(tensor) = op {
            self.largest_constant = self.largest_constant.max(tensor.stored_count());
        }
        let is_fixed = !matches!(op, Op::Input(_) | Op::Stored(_))
            && inputs.iter().all(|it| self.is_fixed[it.0]);
        self.is_fixed.extend(std::iter::repeat_n(is_fixed, results));
    }
}

impl Builder {
    /// The elements of `value`, if they are at hand.
    pub fn known_now(&self, value: Value) -> Option<Tensor> {
        match self.producer(value) {
            Instruction { op: Op::Constant(tensor), .. } => Some(tensor.clone()),
            Instruction { op: Op::View(view @ View::Broadcast), inputs, .. } => {
                Some(view.of(&self.known_now(inputs[0])?, &self.type_of(value)))
            }
            _ => None,
        }
    }

    /// The elements of `value`, if they depend on constants alone.
    pub fn work_out(&self, value: Value) -> Result<Option<Tensor>> {
        if !self.known.is_fixed[value.0] {
            return Ok(None);
        }
        let mut values = self.known.worked_out.borrow_mut();
        let (mut needed, mut pending) = (BTreeSet::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if !values.contains_key(&next) && needed.insert(next) {
                self.check_workable(next)?;
                pending.extend(&self.producer(next).inputs);
            }
        }
        // A builder numbers its values in the order of their instructions.
        for next in needed {
            let Instruction { op, inputs, outputs, .. } = self.producer(next);
            let inputs: Vec<Tensor> = inputs.iter().map(|x| values[x].clone()).collect();
            let types: Vec<Type> = outputs.iter().map(|&y| self.type_of(y)).collect();
            let results = match op {
                Op::Constant(tensor) => vec![tensor.clone()],
                Op::View(view) => vec![view.of(&inputs[0], &types[0])],
                Op::Compute(primitive) => reference::compute(primitive, &inputs, &types)?,
                Op::Input(_) | Op::Stored(_) => unreachable!("nothing fixed depends on those"),
            };
            values.extend(outputs.iter().copied().zip(results));
        }
        Ok(Some(values[&value].clone()))
    }

    /// Fails if `value` is too large to spell out on the host. Weights may be padded, whatever their
    /// size. An axis of 0 excuses nothing, since loops still run along the others.
    pub fn check_workable(&self, value: Value) -> Result<()> {
        let (shape, most) =
            (self.shape(value), MAX_WORKED_OUT.max(2 * self.known.largest_constant));
        ensure!(
            shape.iter().map(|&size| size.max(1)).fold(1, usize::saturating_mul) <= most,
            "it needs a tensor of {shape:?} before the model runs, when at most {most} elements can be worked out"
        );
        Ok(())
    }
}
