//! Puts products with integer weights on the integer primitive, and keeps bytes as bytes between them.
//!
//! Quantizing and dequantizing are elementwise arithmetic in a program. Those next to such a product
//! become part of it; the rest stay as they are.

use super::CHANNELS_LAST;
use super::views::{private_source, under_views};
use crate::runtime::program::{
    Activations, Affine, Function, Instruction, Integer, MAX_INTEGER_DEPTH, Op, Primitive, Program,
    Steps, Type, Value,
};
use crate::runtime::tensor::{DType, Scalar, Tensor};

/// Scaling the sums of shorter blocks would take longer than summing them.
const MIN_BLOCK: usize = 4;
/// A filter that sees one channel sums in f32, which is exact for this many taps.
const MAX_DEPTHWISE_TAPS: usize = 256;

struct Pass<'a> {
    program: &'a mut Program,
    producers: Vec<usize>,
    uses: Vec<usize>,
}

/// `views((bytes - zero) × scale)`, with scalars of f32.
struct Dequantized {
    bytes: Value,
    scale: Value,
    zero: Option<Value>,
    /// From the last to the first.
    views: Vec<Instruction>,
    /// Whether nothing else reads any part of it.
    is_private: bool,
}

/// It must come before any epilogue is fused.
pub fn recognise(program: &mut Program) {
    each(program, Pass::product);
}

/// It must come after the epilogues are fused, and before the elementwise instructions are.
pub fn keep_bytes(program: &mut Program) {
    let is_integer = |it: &Instruction| matches!(it.op, Op::Compute(Primitive::Integer(_)));
    if program.instructions.iter().any(is_integer) {
        each(program, |pass, at| pass.output(at).or_else(|| pass.pooling(at)));
        each(program, Pass::rounded_sum);
        super::epilogues::fuse(program);
        each(program, |pass, at| pass.output(at).or_else(|| pass.residual(at)));
    }
}

fn each<'a>(program: &'a mut Program, rule: fn(&mut Pass<'a>, usize) -> Option<()>) {
    let mut pass = Pass { producers: program.producers(), uses: program.use_counts(), program };
    for index in 0..pass.program.instructions.len() {
        rule(&mut pass, index);
    }
    pass.program.tidy();
}

impl Pass<'_> {
    fn producer(&self, value: Value) -> &Instruction {
        &self.program.instructions[self.producers[value.index()]]
    }

    fn number(&self, value: Value) -> Option<f32> {
        Some(self.program.as_number(value, &self.producers)?.to_f64() as f32)
    }

    fn dtype(&self, value: Value) -> DType {
        self.program.type_of(value).dtype
    }

    /// `like` gives the node.
    fn append(&mut self, op: Op, inputs: Vec<Value>, of: Type, like: usize) -> Value {
        let node = self.program.instructions[like].node.clone();
        self.producers.push(self.program.instructions.len());
        self.uses.push(1);
        self.program.append(op, &inputs, of, node)
    }

    /// If `value` is `function` of something and a scalar, moves it to the one and returns the other.
    fn peel(&self, value: &mut Value, function: Function) -> Option<Value> {
        let it = Some(self.producer(*value)).filter(|it| it.function() == Some(function))?;
        let scalar = self.program.unbroadcast(it.inputs[1], &self.producers);
        (*self.program.type_of(scalar) == Type::new(DType::F32, &[])).then(|| {
            *value = it.inputs[0];
            scalar
        })
    }

    fn dequantized(&self, last: Value) -> Option<Dequantized> {
        let (mut value, views) = under_views(self.program, &self.producers, last);
        let scale = self.peel(&mut value, Function::Mul)?;
        let zero = self.peel(&mut value, Function::Sub);
        let cast = Some(self.producer(value)).filter(|it| it.function() == Some(Function::Cast))?;
        let bytes = Some(cast.inputs[0]).filter(|&it| is_byte(self.dtype(it)))?;
        let is_byte_too = |zero: Value| match (self.number(zero), self.producer(zero)) {
            (Some(zero), _) => is_within(zero, self.dtype(bytes)),
            (_, it) => {
                it.function() == Some(Function::Cast)
                    && self.dtype(it.inputs[0]) == self.dtype(bytes)
            }
        };
        zero.is_none_or(is_byte_too).then_some(())?;
        let chain = std::iter::successors(Some(last), |&it| {
            (it != bytes).then(|| self.producer(it).inputs[0])
        });
        let is_private = chain.into_iter().all(|it| self.uses[it.index()] == 1);
        Some(Dequantized { bytes, scale, zero, views, is_private })
    }

    fn affine(&self, it: &Dequantized) -> Option<Affine> {
        let zero = it.zero.map_or(Some(0.0), |zero| self.number(zero))?;
        Some(Affine { scale: self.number(it.scale).filter(|&it| is_usual(it))?, zero })
    }

    /// The bytes, in the shape that their floats were wanted in.
    fn viewed(&mut self, it: Dequantized, like: usize) -> Value {
        it.views.into_iter().rev().fold(it.bytes, |source, view| {
            let of = Type::new(self.dtype(source), &self.program.type_of(view.outputs[0]).shape);
            self.append(view.op, vec![source], of, like)
        })
    }

    /// The floats that instruction `index` makes bytes of, if nothing else reads what is between.
    fn quantized(&self, index: usize) -> Option<(Value, Affine)> {
        let cast = &self.program.instructions[index];
        let dtype = Some(self.dtype(cast.outputs[0])).filter(|&it| is_byte(it))?;
        let mut value = *cast.inputs.first().filter(|_| cast.function() == Some(Function::Cast))?;
        let peel = |value: &mut Value, function| {
            (self.uses[value.index()] == 1).then(|| self.peel(value, function))?
        };
        let [high, low] = [Function::Min, Function::Max].map(|it| peel(&mut value, it));
        let limits = [self.number(low?)?, self.number(high?)?];
        let zero = peel(&mut value, Function::Add).map_or(Some(0.0), |it| self.number(it))?;
        let round =
            Some(self.producer(value)).filter(|it| it.function() == Some(Function::Round))?;
        value = round.inputs[0];
        let scale = self.number(peel(&mut value, Function::Div)?)?;
        (limits == limits_of(dtype) && is_within(zero, dtype) && is_usual(scale))
            .then_some((value, Affine { scale, zero }))
    }

    /// The integer product that `value` is a reshape of, if nothing else reads any form of it.
    fn private_product(&self, value: Value) -> Option<(usize, Integer)> {
        let source = private_source(self.program, &self.producers, &self.uses, value)?;
        let Op::Compute(Primitive::Integer(product)) = self.producer(source).op else {
            return None;
        };
        Some((self.producers[source.index()], product))
    }

    /// Changes the product at `at`, and has instruction `index` give its result.
    fn end_with(&mut self, at: usize, product: Integer, index: usize) {
        let dtype = self.dtype(self.program.instructions[index].outputs[0]);
        let instruction = &mut self.program.instructions[at];
        instruction.op = Op::Compute(Primitive::Integer(product));
        let result = instruction.outputs[0];
        self.program.types[result.index()].dtype = dtype;
        self.program.instructions[index].pass_on(result);
    }

    fn product(&mut self, index: usize) -> Option<()> {
        let Instruction { op, inputs, .. } = &self.program.instructions[index];
        let (conv, order) = match op {
            Op::Compute(Primitive::MatMul(..)) => (None, &[1, 0][..]),
            Op::Compute(Primitive::Conv(conv, _)) if conv.pool.is_none() => {
                (Some(*conv), &CHANNELS_LAST[..])
            }
            _ => return self.widening(index),
        };
        let Op::Constant(weights) = &self.producer(inputs[1]).op else { return None };
        let shape = weights.shape();
        let coded = weights.coded().filter(|it| it.is_integral() && shape.len() == order.len())?;
        let blocks = coded.matrix(&weights.layout().permuted(order))?.blocks();
        let (block, depth) = (blocks[0].len(), blocks.last()?.end);
        let fits = block <= MAX_INTEGER_DEPTH && (blocks.len() == 1 || block >= MIN_BLOCK);
        (fits && weights.dtype() == DType::F32).then_some(())?;

        let is_depthwise = conv.is_some_and(|it| it.groups > 1 && shape[1] == 1);
        let is_even = blocks.iter().map(|it| it.start).eq((0..depth).step_by(block));
        let mut inputs = inputs.clone();
        let input = match self.dequantized(inputs[0]) {
            _ if is_depthwise && (conv?.groups != shape[0] || depth > MAX_DEPTHWISE_TAPS) => None?,
            Some(it) => {
                let none = Op::Constant(Tensor::filled(DType::F32, &[], 0.0));
                let zero = self.append(none, vec![], Type::new(DType::F32, &[]), index);
                inputs.extend([it.scale, it.zero.unwrap_or(zero)]);
                inputs[0] = self.viewed(it, index);
                Activations::Bytes
            }
            // Rounding the floats would take as long as the few products that each is in.
            None if is_depthwise || !coded.rounds_inputs => None?,
            None if conv.is_some() => Activations::Images,
            None => is_even.then_some(Activations::Rows { block })?,
        };
        let instruction = &mut self.program.instructions[index];
        instruction.op = Op::Compute(Primitive::Integer(Integer::new(conv, input)));
        instruction.inputs = inputs;
        Some(())
    }

    /// Bare sums that are only wanted as floats.
    fn widening(&mut self, index: usize) -> Option<()> {
        let cast = &self.program.instructions[index];
        (cast.function() == Some(Function::Cast)).then_some(())?;
        let (at, product) = self.private_product(cast.inputs[0])?;
        ([cast.inputs[0], cast.outputs[0]].map(|it| self.dtype(it)) == [DType::I32, DType::F32])
            .then(|| self.end_with(at, product, index))
    }

    fn output(&mut self, index: usize) -> Option<()> {
        let (floats, affine) = self.quantized(index)?;
        let (at, product) = self.private_product(floats)?;
        self.end_with(at, Integer { output: Some(affine), ..product }, index);
        Some(())
    }

    /// The greatest of some bytes stands for the greatest of their floats.
    fn pooling(&mut self, index: usize) -> Option<()> {
        let (maxima, affine) = self.quantized(index)?;
        let mut pool = self.producer(maxima).clone();
        let is_alone = matches!(pool.op, Op::Compute(Primitive::MaxPool(_)))
            && pool.outputs.iter().map(|it| self.uses[it.index()]).eq([1, 0]);
        let images = self.dequantized(*pool.inputs.first().filter(|_| is_alone)?)?;
        let dtype = self.dtype(self.program.instructions[index].outputs[0]);
        (self.affine(&images)? == affine && self.dtype(images.bytes) == dtype).then_some(())?;
        pool.inputs[0] = self.viewed(images, index);
        self.program.instructions[self.producers[maxima.index()]] = pool;
        self.program.types[maxima.index()].dtype = dtype;
        self.program.instructions[index].pass_on(maxima);
        Some(())
    }

    /// Bytes that are made only to be added to something stay floats, rounded alike. The sum is
    /// then one that an epilogue can take.
    fn rounded_sum(&mut self, index: usize) -> Option<()> {
        let sum = &self.program.instructions[index];
        let terms = sum.inputs.clone();
        (sum.function() == Some(Function::Add)).then_some(())?;
        terms.into_iter().find_map(|term| {
            let found = self.dequantized(term).filter(|it| it.is_private && it.views.is_empty())?;
            let ((at, mut product), affine) =
                (self.private_product(found.bytes)?, self.affine(&found)?);
            (product.output.take() == Some(affine) && !product.epilogue.residual).then_some(())?;
            let [least, most] = limits_of(self.dtype(found.bytes)).map(|it| it - affine.zero);
            let limits = product.epilogue.clamp.take().map_or([least, most], |clamp| {
                clamp.map(|it| (it / affine.scale).round_ties_even().clamp(least, most))
            });
            product.rounding = Some(Steps { scale: affine.scale, limits });
            self.end_with(at, product, self.producers[term.index()]);
            Some(())
        })
    }

    fn residual(&mut self, index: usize) -> Option<()> {
        let Instruction { op: Op::Compute(Primitive::Integer(product)), inputs, .. } =
            &self.program.instructions[index]
        else {
            return None;
        };
        let (product, last) = (*product, inputs.len() - 1);
        let found = self.dequantized(inputs[last]).filter(|_| product.epilogue.residual)?;
        let residual = Some(self.affine(&found)?);
        let bytes = self.viewed(found, index);
        let instruction = &mut self.program.instructions[index];
        instruction.op = Op::Compute(Primitive::Integer(Integer { residual, ..product }));
        instruction.inputs[last] = bytes;
        Some(())
    }
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

fn limits_of(dtype: DType) -> [f32; 2] {
    dtype.limits().map(|it| Scalar::to_f64(it) as f32)
}

fn is_within(zero: f32, dtype: DType) -> bool {
    let [low, high] = limits_of(dtype);
    zero.fract() == 0.0 && (low..=high).contains(&zero)
}

/// Kernels multiply by a scale's reciprocal, and by its ratio to others.
fn is_usual(scale: f32) -> bool {
    (1e-15..1e15).contains(&scale)
}
