//! The gradient of each primitive.

use anyhow::{Result, bail};

use crate::runtime::program::formula::{Formula, cast, equal, exp, select, sqrt};
use crate::runtime::program::{
    Builder, Epilogue, Exchange, Function, Instruction, Normalize, Op, Primitive, Reducer, Scale,
    Special, Value, View,
};
use crate::runtime::tensor::DType;

/// An instruction, with the gradient of its result.
pub struct Rule<'a> {
    instruction: &'a Instruction,
    dy: Value,
    /// Where each input starts, if it is a concatenation.
    starts: Vec<usize>,
}

impl<'a> Rule<'a> {
    pub fn of(b: &Builder, instruction: &'a Instruction, dy: Value) -> Self {
        let (mut starts, mut end) = (Vec::new(), 0);
        if let Op::Compute(Primitive::Concat { axis }) = instruction.op {
            for &part in &instruction.inputs {
                starts.push(end);
                end += b.shape(part)[axis];
            }
        }
        Self { instruction, dy, starts }
    }

    /// The gradient of input `index`.
    pub fn gradient(&self, b: &mut Builder, index: usize) -> Result<Value> {
        let Self { instruction, dy, ref starts } = *self;
        let (inputs, y) = (&instruction.inputs[..], instruction.outputs[0]);
        let (x, winners) = (inputs[index], &instruction.outputs[1..]);
        if let Some(function) = instruction.function() {
            return elementwise(b, function, inputs, index, y, dy);
        }
        let primitive = match &instruction.op {
            Op::View(view) => return through_view(b, view, x, dy),
            Op::Compute(primitive) => primitive,
            source => bail!("{source:?} has no inputs"),
        };
        const PLAIN: Epilogue = Epilogue { bias: false, residual: false, clamp: None };
        match *primitive {
            Primitive::Reduce { reducer: Reducer::Sum, .. } => b.broadcast(dy, &b.shape(x)),
            Primitive::Reduce { reducer: Reducer::Max | Reducer::Min, ref axes } => {
                let is_max = b.map(Function::Equal, &[x, y])?;
                let ones = b.cast(is_max, b.dtype(x))?;
                let ties = b.sum(ones, axes)?;
                let share = b.div(dy, ties)?;
                b.mask(is_max, share)
            }
            Primitive::Normalize(Normalize { centre, epsilon }) if inputs.len() == 1 => {
                let last = [b.rank(x) - 1];
                let [centred, spread] = match centre {
                    true => [x, dy].map(|it| b.mean(it, &last).and_then(|mean| b.sub(it, mean))),
                    false => [Ok(x), Ok(dy)],
                };
                let (centred, spread) = (centred?, spread?);
                let [variance, along] = [centred * centred, dy * y]
                    .map(|it| b.eval(it).and_then(|it| b.mean(it, &last)));
                b.eval((spread - y * along?) / sqrt(variance? + epsilon))
            }
            Primitive::Reduce { reducer: Reducer::Product, ref axes } => {
                let [is_zero, nonzero] = zeros_apart(b, x)?;
                let parts = [b.sum(is_zero, axes)?, b.reduce(Reducer::Product, nonzero, axes)?];
                product_of_others(b, x, parts).and_then(|it| b.mul(it, dy))
            }
            Primitive::Scan(Function::Add) => sums_from_the_end(b, dy),
            Primitive::Scan(_) => through_running_products(b, x, y, dy),
            Primitive::Scatter(combine) => through_scatter(b, combine, inputs, index == 0, [y, dy]),
            Primitive::Resample { axis, ref taps } => {
                let mut transposed = vec![Vec::new(); b.shape(x)[axis]];
                for (result, taps) in taps.iter().enumerate() {
                    taps.iter()
                        .for_each(|&(place, weight)| transposed[place].push((result, weight)));
                }
                b.resample(dy, axis, transposed.into())
            }
            Primitive::Softmax(Scale::Probability) => {
                let weighted = b.mul(dy, y)?;
                let expected = b.sum(weighted, &[b.rank(y) - 1])?;
                let excess = b.sub(dy, expected)?;
                b.mul(excess, y)
            }
            Primitive::Softmax(Scale::LogProbability) => {
                let total = b.sum(dy, &[b.rank(y) - 1])?;
                let probability = b.map(Function::Exp, &[y])?;
                let spread = b.mul(probability, total)?;
                b.sub(dy, spread)
            }
            Primitive::MatMul([None, None], PLAIN) => through_matmul(b, inputs, index, dy),
            Primitive::Conv(conv, PLAIN) => {
                let backward = [Primitive::ConvInputGrad(conv), Primitive::ConvWeightGrad(conv)];
                let operands = [&[inputs[1 - index], dy], winners].concat();
                b.compute(backward[index].clone(), &operands, b.type_of(x))
            }
            Primitive::MaxPool(window) => {
                b.compute(Primitive::MaxPoolGrad(window), &[dy, winners[0]], b.type_of(x))
            }
            Primitive::Concat { axis } => b.slice(dy, axis, starts[index], b.shape(x)[axis]),
            Primitive::Gather { axis } => {
                let zeros = b.filled(b.dtype(x), &b.shape(x), 0.0)?;
                let (zeros, rows) = (b.swap_axes(zeros, 0, axis)?, b.swap_axes(dy, 0, axis)?);
                let sums = b.scatter(zeros, inputs[1], rows, Some(Function::Add))?;
                b.swap_axes(sums, 0, axis)
            }
            Primitive::Exchange(Exchange::Sum) => b.sum_over_ranks(dy),
            Primitive::Eigen | Primitive::Exchange(_) => {
                bail!("node {:?} has no gradient", instruction.node)
            }
            Primitive::Map(_)
            | Primitive::MatMul(..)
            | Primitive::Conv(..)
            | Primitive::ConvInputGrad(_)
            | Primitive::ConvWeightGrad(_)
            | Primitive::MaxPoolGrad(_)
            | Primitive::Normalize(_)
            | Primitive::Top(_)
            | Primitive::Attention(_)
            | Primitive::Integer(_)
            | Primitive::Random { .. } => bail!("only a forward pass not yet fused has a gradient"),
        }
    }
}

/// 1 where `x` is zero, and `x` with 1 in those places.
fn zeros_apart(b: &mut Builder, x: Value) -> Result<[Value; 2]> {
    let is_zero = b.eval(cast(equal(x, 0.0), b.dtype(x)))?;
    Ok([is_zero, b.add(x, is_zero)?])
}

/// Of the factors that `x` is one of, given how many are zero and the product of the rest.
fn product_of_others(b: &mut Builder, x: Value, [zeros, product]: [Value; 2]) -> Result<Value> {
    let [is_zero, nonzero] = zeros_apart(b, x)?;
    b.eval(select(equal(zeros, is_zero), product / nonzero, 0.0))
}

fn sums_from_the_end(b: &mut Builder, x: Value) -> Result<Value> {
    let last = b.rank(x) - 1;
    let backwards = b.flip(x, last).and_then(|it| b.scan(Function::Add, it, last))?;
    b.flip(backwards, last)
}

/// The first zero cannot be divided out, and after it nothing counts.
fn through_running_products(b: &mut Builder, x: Value, y: Value, dy: Value) -> Result<Value> {
    let (last, [is_zero, nonzero]) = (b.rank(x) - 1, zeros_apart(b, x)?);
    let zeros = b.scan(Function::Add, is_zero, last)?;
    let without_first = b
        .eval(select(equal(zeros, 1.0), nonzero, x))
        .and_then(|it| b.scan(Function::Mul, it, last))?;
    let [before, at] =
        [y, without_first].map(|it| b.mul(it, dy).and_then(|it| sums_from_the_end(b, it)));
    b.eval(select(
        equal(zeros, 0.0),
        before? / nonzero,
        select(equal(zeros * is_zero, 1.0), at?, 0.0),
    ))
}

/// For the table, or else for the rows.
fn through_scatter(
    b: &mut Builder,
    combine: Option<Function>,
    inputs: &[Value],
    is_table: bool,
    [y, dy]: [Value; 2],
) -> Result<Value> {
    let (table, indices, rows) = (inputs[0], inputs[1], inputs[2]);
    let (x, dtype) = (if is_table { table } else { rows }, b.dtype(table));
    // What has a value for each element of the table, for each of `x`.
    let own = |b: &mut Builder, it: Value| if is_table { Ok(it) } else { b.gather(it, 0, indices) };
    let slope = match combine {
        Some(Function::Add) => return own(b, dy),
        None => {
            let (count, rank) = (b.shape(indices)[0], b.rank(table));
            let (nobody, numbers) = (
                b.filled(DType::I64, &b.shape(table)[..1], -1.0)?,
                b.count_up(DType::I64, count, 0)?,
            );
            let writers = b.scatter(nobody, indices, numbers, None).and_then(|it| own(b, it))?;
            let is_last =
                b.map(Function::Equal, &[writers, if is_table { nobody } else { numbers }])?;
            let (is_last, dy) = (b.regroup(is_last, 1..1, &vec![1; rank - 1])?, own(b, dy)?);
            return b.mask(is_last, dy);
        }
        Some(Function::Mul) => {
            let [old, new] = [zeros_apart(b, table)?, zeros_apart(b, rows)?];
            let [zeros, product] =
                [(0, Function::Add), (1, Function::Mul)].map(|(at, function)| {
                    b.scatter(old[at], indices, new[at], Some(function)).and_then(|it| own(b, it))
                });
            product_of_others(b, x, [zeros?, product?])?
        }
        // Equal extremes share it.
        Some(_) => {
            let reached = b.gather(y, 0, indices)?;
            let [old, new] =
                [b.eval(cast(equal(table, y), dtype))?, b.eval(cast(equal(rows, reached), dtype))?];
            let ties =
                b.scatter(old, indices, new, Some(Function::Add)).and_then(|it| own(b, it))?;
            b.div(if is_table { old } else { new }, ties)?
        }
    };
    own(b, dy).and_then(|it| b.mul(slope, it))
}

fn through_view(b: &mut Builder, view: &View, x: Value, dy: Value) -> Result<Value> {
    let (from, to) = (b.shape(x), b.shape(dy));
    match *view {
        View::Reshape | View::Reinterpret | View::Detach => b.reshape(dy, &from),
        View::Broadcast => {
            let added = to.len() - from.len();
            let repeated = (0..to.len()).filter(|&axis| axis < added || from[axis - added] == 1);
            let sum = b.sum(dy, &repeated.collect::<Vec<_>>())?;
            b.reshape(sum, &from)
        }
        View::Permute(ref axes) => {
            let mut inverse: Vec<usize> = (0..axes.len()).collect();
            inverse.sort_by_key(|&axis| axes[axis]);
            b.permute(dy, &inverse)
        }
        View::Slice { axis, start, step } => {
            let spaced = b
                .merge(dy, axis + 1..axis + 1)
                .and_then(|it| b.pad(it, axis + 1, [0, step - 1], 0.0))?;
            let spaced = b.merge(spaced, axis..axis + 2)?;
            let after = (from[axis] - start).saturating_sub(to[axis] * step);
            let padded = b.pad(spaced, axis, [start, after], 0.0)?;
            b.slice(padded, axis, 0, from[axis])
        }
    }
}

pub fn through_matmul(b: &mut Builder, inputs: &[Value], index: usize, dy: Value) -> Result<Value> {
    let other = b.transpose(inputs[1 - index])?;
    let (left, right) = if index == 0 { (dy, other) } else { (other, dy) };
    if !matches!(b.producer(inputs[index]).op, Op::View(View::Permute(_))) {
        return b.matmul(left, right);
    }
    // The operand is a transposed weight. (LR)ᵀ = RᵀLᵀ gives the gradient in the weight's layout.
    let (left, right) = (b.transpose(left)?, b.transpose(right)?);
    let transposed = b.matmul(right, left)?;
    b.transpose(transposed)
}

fn elementwise(
    b: &mut Builder,
    function: Function,
    inputs: &[Value],
    index: usize,
    y: Value,
    dy: Value,
) -> Result<Value> {
    let x = inputs[index];
    let (zero, one) = (b.number(0.0, y), b.number(1.0, y));
    let slope = match (function, index) {
        (Function::Cast, _) => return b.cast(dy, b.dtype(x)),
        (Function::Add, _) | (Function::Sub | Function::Mod | Function::Rem, 0) => return Ok(dy),
        (Function::Neg | Function::Sub, _) => return b.map(Function::Neg, &[dy]),
        (Function::Div, 0) => return b.div(dy, inputs[1]),
        (Function::Log, _) => return b.div(dy, x),
        (Function::Select, 1) => return b.mask(inputs[0], dy),
        (Function::Select, _) => return b.map(Function::Select, &[inputs[0], zero, dy]),
        (Function::Relu, _) => {
            // Asking the result leaves the input unread, so the ReLU can fuse into its producer.
            let active = b.map(Function::Less, &[zero, y])?;
            return b.mask(active, dy);
        }
        // Of equal arguments, the first takes the gradient.
        (Function::Max | Function::Min, 0) => return b.eval(select(equal(x, y), dy, 0.0)),
        (Function::Max | Function::Min, _) => return b.eval(select(equal(inputs[0], y), 0.0, dy)),
        (
            Function::Floor
            | Function::Round
            | Function::Equal
            | Function::Less
            | Function::LessOrEqual,
            _,
        ) => zero,
        (
            Function::BitAnd
            | Function::BitOr
            | Function::BitXor
            | Function::ShiftLeft
            | Function::ShiftRight,
            _,
        ) => zero,
        (Function::Erf, _) => b.eval(exp(-(x * x)) * std::f64::consts::FRAC_2_SQRT_PI)?,
        (Function::Special(function), _) => b.eval(special_slope(function, x, y))?,
        (Function::Exp, _) => y,
        (Function::Mul, _) => inputs[1 - index],
        (Function::Abs, _) => {
            let (sign, nonzero) = (b.div(x, y)?, b.map(Function::Less, &[zero, y])?);
            b.mask(nonzero, sign)?
        }
        (Function::Sqrt, _) => {
            let half = b.number(0.5, y);
            b.div(half, y)?
        }
        (Function::Tanh, _) => {
            let square = b.mul(y, y)?;
            b.sub(one, square)?
        }
        (Function::Sigmoid, _) => {
            let rest = b.sub(one, y)?;
            b.mul(rest, y)?
        }
        (Function::Div, _) => {
            let ratio = b.div(y, x)?;
            b.map(Function::Neg, &[ratio])?
        }
        (Function::Mod | Function::Rem, _) => {
            let taken = b.sub(y, inputs[0])?;
            b.div(taken, x)?
        }
        (Function::Pow, 0) => {
            // x⁰ is flat, even at 0, where the formula gives 0 · ∞.
            let lowered = b.sub(inputs[1], one)?;
            let power = b.map(Function::Pow, &[x, lowered])?;
            let slope = b.mul(power, inputs[1])?;
            let flat = b.map(Function::Equal, &[inputs[1], zero])?;
            b.map(Function::Select, &[flat, zero, slope])?
        }
        (Function::Pow, _) => {
            // Likewise 0ˣ.
            let log = b.map(Function::Log, &[inputs[0]])?;
            let slope = b.mul(log, y)?;
            let flat = b.map(Function::Equal, &[inputs[0], zero])?;
            b.map(Function::Select, &[flat, zero, slope])?
        }
    };
    b.mul(slope, dy)
}

fn special_slope(function: Special, x: Value, y: Value) -> Formula {
    match function {
        Special::Sin => Special::Cos.of(x),
        Special::Cos => -Special::Sin.of(x),
        Special::Tan => 1.0 + y * y,
        Special::Asin => 1.0 / sqrt(1.0 - x * x),
        Special::Acos => -1.0 / sqrt(1.0 - x * x),
        Special::Atan => 1.0 / (1.0 + x * x),
        Special::Sinh => Special::Cosh.of(x),
        Special::Cosh => Special::Sinh.of(x),
        Special::Asinh => 1.0 / sqrt(x * x + 1.0),
        Special::Acosh => 1.0 / sqrt(x * x - 1.0),
        Special::Atanh => 1.0 / (1.0 - x * x),
        Special::Log1p => 1.0 / (1.0 + x),
        Special::Expm1 => y + 1.0,
    }
}
