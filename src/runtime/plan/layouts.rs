//! Gives each value a buffer and a layout, and each computation a step.
//!
//! A view shares its source's buffer. A copy is made only where a kernel needs another layout than
//! the one that a value has, so a convolutional network stays channels-last from end to end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Buffer, CHANNELS_LAST, Operand, Plan, Step};
use crate::runtime::program::limits::MAX_TABLE_LENGTH;
use crate::runtime::program::{Instruction, Op, Primitive, Program, Type, Value};
use crate::runtime::tensor::{Layout, Tensor};

/// Also returns each updated tensor's name with its new value, row-major and in the arena.
pub fn assign(program: &Program) -> (Plan, Vec<(String, Operand)>) {
    let mut pass = Pass {
        program,
        plan: Plan::default(),
        placed: HashMap::new(),
        copies: HashMap::new(),
        results: program.results().collect(),
        uses: program.use_counts(),
        node: Arc::default(),
    };
    pass.plan.inputs = program.inputs.iter().map(|of| pass.fresh(of, &in_rows(of))).collect();
    program.instructions.iter().for_each(|instruction| pass.visit(instruction));
    pass.plan.outputs = program.outputs.iter().map(|&output| pass.result(output)).collect();
    let updates = program.updates.iter().map(|(name, value)| (name.clone(), pass.result(*value)));
    let updates = updates.collect();
    (pass.plan, updates)
}

fn in_rows(of: &Type) -> Vec<usize> {
    (0..of.shape.len()).collect()
}

struct Pass<'a> {
    program: &'a Program,
    plan: Plan,
    placed: HashMap<Value, Operand>,
    /// The copy of an operand in each order that has been asked for.
    copies: HashMap<(Operand, Vec<usize>), Operand>,
    results: HashSet<Value>,
    uses: Vec<usize>,
    node: Arc<str>,
}

impl Pass<'_> {
    fn visit(&mut self, instruction: &Instruction) {
        self.node = instruction.node.clone();
        let of = self.program.type_of(instruction.outputs[0]);
        let operand = match &instruction.op {
            Op::Compute(primitive) => return self.compute(primitive, instruction),
            Op::Stored(name) => self.plan.add_buffer(
                Buffer::Stored(name.clone()),
                of.dtype,
                Layout::row_major(&of.shape),
            ),
            Op::Constant(tensor) => self.constant(tensor.clone()),
            Op::Input(index) => self.plan.inputs[*index].clone(),
            Op::View(view) => {
                let source = self.placed[&instruction.inputs[0]].clone();
                match view.apply(&source.layout, &of.shape) {
                    Some(layout) => Operand { layout, dtype: of.dtype, ..source },
                    None => {
                        Operand { layout: Layout::row_major(&of.shape), ..self.row_major(source) }
                    }
                }
            }
        };
        self.placed.insert(instruction.outputs[0], operand);
    }

    fn compute(&mut self, primitive: &Primitive, instruction: &Instruction) {
        let given: Vec<Operand> =
            instruction.inputs.iter().map(|x| self.placed[x].clone()).collect();
        let row_major = in_rows(self.program.type_of(instruction.outputs[0]));
        let is_result = instruction.outputs.iter().any(|output| self.results.contains(output));
        let order = match primitive {
            Primitive::Map(_) | Primitive::Concat { .. } if !is_result => {
                let mut layouts = given.iter().map(|operand| &operand.layout);
                let telling = layouts.find(|layout| layout.is_dense() && !layout.is_row_major());
                telling.map_or(row_major, Layout::order)
            }
            Primitive::Reduce { axes, .. } => order_to_reduce(&given[0].layout, axes),
            Primitive::Gather { .. } | Primitive::Resample { .. } if given[0].layout.is_dense() => {
                given[0].layout.order()
            }
            // Joining the heads, which nearly always follows, is then no copy.
            Primitive::Attention(_) if row_major.len() == 4 && !is_result => vec![0, 2, 1, 3],
            Primitive::Attention(_) if row_major.len() == 5 && !is_result => vec![0, 3, 1, 2, 4],
            _ if primitive.slides_a_window() => CHANNELS_LAST.to_vec(),
            _ => row_major,
        };
        let inputs = given.into_iter().enumerate().map(|(index, operand)| match primitive {
            // Transposing in blocks first is faster than gathering element by element.
            Primitive::Map(_) if operand.layout.is_dense() => self.in_order(operand, &order),
            Primitive::Map(_) | Primitive::Concat { .. } => operand,
            Primitive::MatMul(..) if index < 2 => operand,
            Primitive::Attention(_) if index < 3 || operand.layout.strides.last() == Some(&1) => {
                operand
            }
            Primitive::Conv(conv, _)
                if index == 1 && conv.pool.is_none() && self.plan.constant(&operand).is_some() =>
            {
                operand
            }
            Primitive::Integer(_) if index == 1 => operand,
            Primitive::Integer(it) if index > 1 && index <= it.last_vector_input() => {
                self.row_major(operand)
            }
            Primitive::Conv(_, epilogue) if index == 2 && epilogue.bias => self.row_major(operand),
            Primitive::Reduce { .. } | Primitive::Gather { .. } | Primitive::Resample { .. }
                if index == 0 =>
            {
                self.in_order(operand, &order)
            }
            _ if primitive.slides_a_window() => self.in_order(operand, &order),
            Primitive::Exchange(_) if self.plan.constant(&operand).is_some() => {
                let order = Vec::from_iter(0..operand.layout.shape.len());
                self.copy_at_run_time(operand, &order)
            }
            _ => self.row_major(operand),
        });
        let inputs = inputs.collect();
        // Only a gradient or an index reads a pooling's winners.
        let has_idle_winners = matches!(primitive, Primitive::MaxPool(_))
            && self.uses[instruction.outputs[1].index()] == 0;
        let kept =
            &instruction.outputs[..instruction.outputs.len() - usize::from(has_idle_winners)];
        let types = kept.iter().map(|&output| self.program.type_of(output));
        let outputs: Vec<Operand> = types
            .map(|of| {
                if of.shape.len() == order.len() {
                    self.fresh(of, &order)
                } else {
                    self.fresh(of, &in_rows(of))
                }
            })
            .collect();
        self.placed.extend(instruction.outputs.iter().copied().zip(outputs.iter().cloned()));
        let (primitive, node) = (primitive.clone(), self.node.clone());
        self.plan.steps.push(Step { primitive, inputs, outputs, node });
    }

    fn result(&mut self, value: Value) -> Operand {
        let operand = self.placed[&value].clone();
        if self.plan.is_in_arena(operand.buffer) {
            return self.row_major(operand);
        }
        self.copy_at_run_time(operand, &in_rows(self.program.type_of(value)))
    }

    fn fresh(&mut self, of: &Type, order: &[usize]) -> Operand {
        let buffer = Buffer::Arena { offset_bytes: 0, size_bytes: of.size_bytes() };
        self.plan.add_buffer(buffer, of.dtype, Layout::dense(&of.shape, order))
    }

    fn row_major(&mut self, operand: Operand) -> Operand {
        let order: Vec<usize> = (0..operand.layout.shape.len()).collect();
        self.in_order(operand, &order)
    }

    fn in_order(&mut self, operand: Operand, order: &[usize]) -> Operand {
        if !operand.layout.is_dense_in(order) {
            return self.copy(operand, order);
        }
        // Axes of size 1 may have had any stride.
        let dense = Layout::dense(&operand.layout.shape, order);
        Operand { layout: Layout { offset: operand.layout.offset, ..dense }, ..operand }
    }

    fn copy(&mut self, operand: Operand, order: &[usize]) -> Operand {
        let key = (operand.clone(), order.to_vec());
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        // A huge broadcast is left to the arena, which is refused if there is no room for it.
        let is_modest = |it: &Tensor| it.count() <= it.stored_count().max(MAX_TABLE_LENGTH);
        let copy = match self.plan.constant(&operand).filter(is_modest) {
            Some(tensor) => {
                let in_order = tensor.view(operand.layout.permuted(order));
                let flat = Tensor::from_bytes(operand.dtype, &[tensor.count()], in_order.bytes())
                    .expect("it has its own size");
                self.constant(flat.view(Layout::dense(tensor.shape(), order)))
            }
            None => self.copy_at_run_time(operand, order),
        };
        self.copies.insert(key, copy.clone());
        copy
    }

    fn copy_at_run_time(&mut self, operand: Operand, order: &[usize]) -> Operand {
        let copy = self.fresh(&Type::new(operand.dtype, &operand.layout.shape), order);
        self.plan.steps.push(Step::copy(operand, copy.clone(), self.node.clone()));
        copy
    }

    fn constant(&mut self, tensor: Tensor) -> Operand {
        let (dtype, layout) = (tensor.dtype(), tensor.layout().clone());
        self.plan.add_buffer(Buffer::Constant(tensor), dtype, layout)
    }
}

/// The layout's own order, with the reduced `axes` moved to the front unless they are neighbours.
fn order_to_reduce(layout: &Layout, axes: &[usize]) -> Vec<usize> {
    let mut order = layout.order();
    let sized = order.iter().filter(|&&axis| layout.shape[axis] != 1);
    let mut runs: Vec<bool> = sized.map(|axis| axes.contains(axis)).collect();
    runs.dedup();
    if runs.iter().filter(|&&reduced| reduced).count() > 1 {
        order.sort_by_key(|axis| !axes.contains(axis));
    }
    order
}
