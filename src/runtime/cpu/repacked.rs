//! A matrix times weights that may change. They are packed once in a run, for all the rows and all
//! the steps that read them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::copy::Matrix;
use super::isa::Isa;
use super::kernel::Kernel;
use super::linear::Rows;
use super::memory::{Operands, Scratch};
use super::product::{BLOCK_ROWS, Factor, Panels};
use super::stack::Stack;
use super::team::Team;
use crate::runtime::plan::{Plan, Step};
use crate::runtime::program::{Epilogue, Primitive};
use crate::runtime::tensor::Layout;

/// The panels that several steps use, and whether this one is the first and must fill them.
#[derive(Clone)]
pub struct Shared {
    pub panels: Rc<RefCell<Scratch>>,
    pub is_first: bool,
}

/// For each step, if it is one of several products of one shape with the same right matrix. Those
/// get the same kernel, so the first packs for the rest.
pub fn sharing(plan: &Plan) -> Vec<Option<Shared>> {
    let key = |it: &Step| {
        let is_plain = matches!(it.primitive, Primitive::MatMul([None, None], _))
            && it.inputs[1].layout.shape.len() == 2;
        is_plain
            .then(|| (it.inputs[1].clone(), Layout { offset: 0, ..it.inputs[0].layout.clone() }))
    };
    let mut groups = HashMap::<_, (usize, Option<Rc<RefCell<Scratch>>>)>::new();
    plan.steps.iter().filter_map(key).for_each(|it| groups.entry(it).or_default().0 += 1);
    let shared = |step| {
        let (_, panels) = groups.get_mut(&key(step)?).filter(|it| it.0 > 1)?;
        Some(Shared { is_first: panels.is_none(), panels: panels.get_or_insert_default().clone() })
    };
    plan.steps.iter().map(shared).collect()
}

pub struct Repacked<I> {
    panels: Panels<I>,
    rows: Rows,
    right: Stack,
    shared: Option<Shared>,
}

impl<I: Isa> Repacked<I> {
    /// A product of fewer rows does better to pack each panel as it needs it.
    pub fn suits(step: &Step, shared: &Option<Shared>) -> bool {
        let left = &step.inputs[0].layout;
        left.shape.len() == 2
            && (shared.is_some() || (left.shape[0] > 2 * BLOCK_ROWS && left.strides[1] == 1))
    }

    pub fn new(isa: I, step: &Step, epilogue: Epilogue, shared: Option<Shared>) -> Self {
        let right = Stack::new(&step.inputs[1].layout, None);
        Self {
            panels: Panels::new(isa, right.shape[0], right.shape[1]),
            rows: Rows::new(step, epilogue),
            right,
            shared,
        }
    }

    fn multiply(&self, team: &mut Team, operands: Operands, store: &mut Scratch) {
        let (panels, [packed]) = (self.panels, store.areas([self.panels.total_floats()]));
        if self.shared.as_ref().is_none_or(|it| it.is_first) {
            let right: Matrix = self.right.floats(operands.input(1), 0);
            team.deal(
                (packed.len() / panels.panel_floats(), packed.len()),
                [packed],
                |ours, [packed], _| {
                    for (corner, panel) in panels
                        .corners()
                        .skip(ours.start)
                        .zip(packed.chunks_mut(panels.panel_floats()))
                    {
                        panels.pack(Factor::Floats(right), corner, panel);
                    }
                },
            );
        }
        self.rows.run(team, operands, &panels, |left, columns, target, finish, _| {
            panels.multiply_packed(left, [packed, &[]], columns, target, finish);
        });
    }
}

impl<I: Isa> Kernel for Repacked<I> {
    fn run(&mut self, team: &mut Team, operands: Operands) -> Result<()> {
        match &self.shared {
            Some(shared) => self.multiply(team, operands, &mut shared.panels.borrow_mut()),
            None => team.with_common(|team, common| self.multiply(team, operands, common)),
        }
        Ok(())
    }
}
