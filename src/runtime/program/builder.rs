//! Writes programs. Whatever depends on small constants alone is computed here and now, which is
//! how shape arithmetic disappears.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::known::Known;
use super::limits::{MAX_INSTRUCTIONS, table_length};
use super::reference;
use super::{Instruction, Op, Primitive, Program, Type, Value, View};
use crate::runtime::tensor::{DType, Scalar, Tensor, element_count};

/// Folding runs on the slow reference and keeps its results in the program, so it stops here.
const MAX_FOLDED_ELEMENTS: usize = 1 << 12;

#[derive(Default)]
pub struct Builder {
    program: Program,
    producers: Vec<usize>,
    pub(super) known: Known,
    stored: HashMap<String, Value>,
    node: Arc<str>,
}

impl Builder {
    pub fn input(&mut self, of: Type) -> Value {
        self.program.inputs.push(of.clone());
        self.source(Op::Input(self.program.inputs.len() - 1), of)
    }

    pub fn stored(&mut self, name: &str, of: Type) -> Value {
        if let Some(&value) = self.stored.get(name) {
            return value;
        }
        let value = self.source(Op::Stored(name.to_owned()), of);
        self.stored.insert(name.to_owned(), value);
        value
    }

    pub fn constant(&mut self, tensor: Tensor) -> Value {
        let of = Type::of(&tensor);
        self.source(Op::Constant(tensor), of)
    }

    /// A scalar of the type of `like`.
    pub fn number(&mut self, number: f64, like: Value) -> Value {
        self.constant(Tensor::filled(self.dtype(like), &[], number))
    }

    pub fn filled(&mut self, dtype: DType, shape: &[usize], number: f64) -> Result<Value> {
        let number = self.constant(Tensor::filled(dtype, &[], number));
        self.broadcast(number, shape)
    }

    /// 0, 1, 2 and so on, with `trailing` axes of size 1 after them.
    pub fn count_up(&mut self, dtype: DType, count: usize, trailing: usize) -> Result<Value> {
        let shape = [vec![table_length(&[count])?], vec![1; trailing]].concat();
        element_count(&shape)?;
        let numbers = (0..count).map(|number| Scalar::Int(number as i128));
        Ok(self.constant(Tensor::from_scalars(dtype, &shape, numbers)))
    }

    /// Makes `value` the stored tensor `name` once the run is over. The last call for a name counts.
    pub fn update(&mut self, name: &str, value: Value) {
        self.program.updates.push((name.to_owned(), value));
    }

    pub fn finish(mut self, outputs: &[Value]) -> Program {
        let (updates, mut seen) = (&mut self.program.updates, HashSet::new());
        updates.reverse();
        updates.retain(|(name, _)| seen.insert(name.clone()));
        updates.reverse();
        self.program.outputs = outputs.to_vec();
        self.program.tidy();
        self.program
    }

    /// Credits the instructions that follow to `node`.
    pub fn enter(&mut self, node: impl Into<Arc<str>>) {
        self.node = node.into();
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.program.instructions
    }

    pub fn producer(&self, value: Value) -> &Instruction {
        &self.program.instructions[self.producers[value.0]]
    }

    pub fn type_of(&self, value: Value) -> Type {
        self.program.type_of(value).clone()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.program.type_of(value).dtype
    }

    pub fn shape(&self, value: Value) -> Vec<usize> {
        self.type_of(value).shape
    }

    pub fn rank(&self, value: Value) -> usize {
        self.program.type_of(value).shape.len()
    }

    /// Fails if the program has grown too long.
    pub fn check_length(&self) -> Result<()> {
        ensure!(
            self.program.instructions.len() < MAX_INSTRUCTIONS,
            "the model unrolls to more than the {MAX_INSTRUCTIONS} instructions allowed"
        );
        Ok(())
    }

    /// Appends `op`, whose results the caller has worked out to be of `types`.
    pub fn push(&mut self, op: Op, inputs: &[Value], types: &[Type]) -> Result<Vec<Value>> {
        self.check_length()?;
        for of in types {
            element_count(&of.shape)?;
        }
        let small = types
            .iter()
            .chain(inputs.iter().map(|&x| self.program.type_of(x)))
            .all(|of| of.count() <= MAX_FOLDED_ELEMENTS);
        let folded = match &op {
            Op::Stored(name) => return Ok(vec![self.stored(name, types[0].clone())]),
            // A broadcast stays, so that passes can see what it repeats.
            Op::View(View::Broadcast) | Op::Compute(Primitive::Exchange(_)) => None,
            Op::View(view) => (self.known_now(inputs[0]))
                .filter(|known| small || view.apply(known.layout(), &types[0].shape).is_some())
                .map(|known| vec![view.of(&known, &types[0])]),
            Op::Compute(primitive) if small && !primitive.slides_a_window() => {
                let known: Option<Vec<Tensor>> =
                    inputs.iter().map(|&x| self.known_now(x)).collect();
                known.map(|known| reference::compute(primitive, &known, types)).transpose()?
            }
            _ => None,
        };
        let Some(folded) = folded else { return Ok(self.append(op, inputs, types)) };
        Ok(folded.into_iter().map(|tensor| self.constant(tensor)).collect())
    }

    /// Appends a primitive that has one result.
    pub fn compute(&mut self, primitive: Primitive, inputs: &[Value], of: Type) -> Result<Value> {
        Ok(self.push(Op::Compute(primitive), inputs, &[of])?[0])
    }

    /// Copies `program` in, reading `inputs`, and returns its outputs. `rule` may write something
    /// else for an instruction: it is told what each of the program's values has become, and
    /// returns the first result.
    pub fn inline(
        &mut self,
        program: &Program,
        inputs: &[Value],
        mut rule: impl FnMut(&mut Self, &Instruction, &HashMap<Value, Value>) -> Result<Option<Value>>,
    ) -> Result<Vec<Value>> {
        let mut copies = HashMap::new();
        for instruction in &program.instructions {
            self.enter(instruction.node.clone());
            let results = if let Op::Input(index) = instruction.op {
                vec![inputs[index]]
            } else if let Some(result) = rule(self, instruction, &copies)? {
                vec![result]
            } else {
                self.copy(program, instruction, &copies)?
            };
            copies.extend(instruction.outputs.iter().copied().zip(results));
        }
        for (name, value) in &program.updates {
            self.update(name, copies[value]);
        }
        Ok(program.outputs.iter().map(|output| copies[output]).collect())
    }

    /// Appends an instruction of another program, whose values have become `copies`.
    pub fn copy(
        &mut self,
        program: &Program,
        instruction: &Instruction,
        copies: &HashMap<Value, Value>,
    ) -> Result<Vec<Value>> {
        let inputs: Vec<Value> = instruction.inputs.iter().map(|x| copies[x]).collect();
        let types = instruction.outputs.iter().map(|&y| program.type_of(y).clone());
        self.push(instruction.op.clone(), &inputs, &types.collect::<Vec<_>>())
    }

    fn source(&mut self, op: Op, of: Type) -> Value {
        self.append(op, &[], &[of])[0]
    }

    fn append(&mut self, op: Op, inputs: &[Value], types: &[Type]) -> Vec<Value> {
        let first = self.program.types.len();
        let outputs: Vec<Value> = (first..first + types.len()).map(Value).collect();
        self.known.note(&op, inputs, types.len());
        self.program.types.extend_from_slice(types);
        self.producers.resize(self.program.types.len(), self.program.instructions.len());
        self.program.instructions.push(Instruction {
            op,
            inputs: inputs.into(),
            outputs: outputs[..].into(),
            node: self.node.clone(),
        });
        outputs
    }
}
