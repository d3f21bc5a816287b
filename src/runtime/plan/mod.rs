//! The planner: turns a program into a list of steps over buffers, the same for every device.
//!
//! It fuses what can run as one kernel, gives each value a layout, and places all that is
//! temporary in one arena, so that a run allocates nothing.
//!
//! A back end may rely on these layouts. Every output is dense, and row-major unless listed.
//!
//! | primitive | inputs | outputs |
//! | --- | --- | --- |
//! | `Map` | any | any one order; may be the very elements of an input |
//! | `Reduce` | dense, with the reduced axes side by side | in the input's order |
//! | `Gather`, `Resample` | dense, with row-major indices | in the input's order |
//! | `MatMul` | any, with a row-major bias and residual | |
//! | `Integer` | as for a convolution, or else row-major; the weights may be any | as for a convolution |
//! | `Attention` | any, with a bias that is dense along its rows | dense along its rows |
//! | convolution and pooling | channels-last, with a row-major bias; constant weights may be any | channels-last |
//! | `MaxPool` | | without winners that nothing reads |
//! | `Scatter` | row-major | may be [the table itself](Step::is_in_place) |
//! | `Concat` | any | any order |
//! | `Exchange` | row-major, and no constants | |
//! | the rest | row-major | |

mod arena;
mod attention;
mod cost;
mod decoding;
mod elementwise;
mod epilogues;
mod integers;
mod layouts;
mod narrowing;
mod updates;
mod views;

use std::sync::Arc;

pub use narrowing::{narrow_factors, round_factors};

use super::program::{Primitive, Program};
use super::tensor::{DType, Layout, Tensor};

pub const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// By [`BufferId::index`].
    pub buffers: Vec<Buffer>,
    /// For each buffer, how many operands lie in it. It is of the whole plan, also while a back end
    /// is given only the steps between two exchanges.
    pub uses: Vec<usize>,
    pub arena_bytes: usize,
    pub steps: Vec<Step>,
    /// Row-major and in the arena, as the outputs are.
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// What a product may round its factors to, where that is faster.
    pub factors: Option<DType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(usize);

impl BufferId {
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone, Debug)]
pub enum Buffer {
    Arena {
        offset_bytes: usize,
        size_bytes: usize,
    },
    /// Row-major, in the session's store.
    Stored(String),
    /// With the tensor's own layout.
    Constant(Tensor),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub buffer: BufferId,
    pub dtype: DType,
    pub layout: Layout,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub primitive: Primitive,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// The graph node that this came from, for errors and profiles.
    pub node: Arc<str>,
}

impl Plan {
    pub fn of(mut program: Program) -> Self {
        attention::fuse(&mut program);
        integers::recognise(&mut program);
        epilogues::fuse(&mut program);
        integers::keep_bytes(&mut program);
        decoding::fuse(&mut program);
        elementwise::fuse(&mut program);
        let (mut plan, updates) = layouts::assign(&program);
        updates::write_back(&mut plan, updates);
        arena::place(&mut plan);
        plan.count_uses();
        plan
    }

    fn add_buffer(&mut self, buffer: Buffer, dtype: DType, layout: Layout) -> Operand {
        self.buffers.push(buffer);
        Operand { buffer: BufferId(self.buffers.len() - 1), dtype, layout }
    }

    /// The elements of `operand`, if they are constant.
    pub fn constant(&self, operand: &Operand) -> Option<Tensor> {
        let Buffer::Constant(tensor) = &self.buffers[operand.buffer.0] else { return None };
        Some(tensor.view(operand.layout.clone()).reinterpreted(operand.dtype))
    }

    fn count_uses(&mut self) {
        self.uses = vec![0; self.buffers.len()];
        let operands = self.steps.iter().flat_map(Step::operands).chain(&self.inputs);
        operands.chain(&self.outputs).for_each(|it| self.uses[it.buffer.0] += 1);
    }

    pub fn is_in_arena(&self, buffer: BufferId) -> bool {
        matches!(self.buffers[buffer.0], Buffer::Arena { .. })
    }
}

impl Step {
    fn copy(from: Operand, to: Operand, node: Arc<str>) -> Self {
        let primitive = Primitive::copy(from.dtype);
        Self { primitive, inputs: vec![from], outputs: vec![to], node }
    }

    /// Whether it is a scatter that changes its table where that lies.
    pub fn is_in_place(&self) -> bool {
        matches!(self.primitive, Primitive::Scatter(_)) && self.inputs[0] == self.outputs[0]
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.outputs)
    }
}
