//! Recognises the groups of instructions that are better written another way. This comes before
//! autodiff, because some of those ways have backward primitives of their own too.

use std::collections::HashMap;

use anyhow::Result;

use crate::runtime::program::limits::MAX_VIEWS;
use crate::runtime::program::{
    Builder, Conv, Function, Instruction, Normalize, Op, Primitive, Program, Reducer, Value, View,
    Window,
};
use crate::runtime::tensor::Tensor;

/// What each value of the old program has become.
type Copies = HashMap<Value, Value>;
type Rewrite<'a> = Box<dyn Fn(&mut Builder, &Copies) -> Result<Value> + 'a>;

/// Copies `program` into `b` and returns its outputs.
pub fn inline_recognising(
    b: &mut Builder,
    program: &Program,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let it = Matcher { program, producers: program.producers(), uses: program.use_counts() };
    b.inline(program, inputs, |b, last, copies| {
        let last = it.producer(last.outputs[0]);
        let rewrite =
            it.pooled_conv(last).or_else(|| it.scaled_conv(last)).or_else(|| it.layer_norm(last));
        let rewrite = rewrite.or_else(|| it.projected_embedding(last));
        rewrite.map(|rewrite| rewrite(b, copies)).transpose()
    })
}

/// Multiplies each filter by its gain. Quantized weights keep their codes.
fn with_gains(b: &mut Builder, weights: Value, gains: Value) -> Result<Value> {
    let rescaled = b.known_now(weights).zip(b.known_now(gains)).and_then(|(weights, gains)| {
        let coded = weights.whole_coded()?.with_gains(&gains.to_vec())?;
        Some(Tensor::from_codes(weights.dtype(), coded).reshaped(weights.shape()))
    });
    match rescaled {
        Some(weights) => Ok(b.constant(weights)),
        None => b.reshape(gains, &[b.shape(weights)[0], 1, 1, 1]).and_then(|it| b.mul(weights, it)),
    }
}

struct Matcher<'a> {
    program: &'a Program,
    producers: Vec<usize>,
    uses: Vec<usize>,
}

/// `conv(images, weights) + bias`.
#[derive(Clone, Copy)]
struct Layer<'a> {
    source: &'a Instruction,
    conv: Conv,
    bias: Option<Value>,
}

impl<'a> Matcher<'a> {
    fn producer(&self, value: Value) -> &'a Instruction {
        &self.program.instructions[self.producers[value.index()]]
    }

    /// The producer of `value`, if nothing else reads it.
    fn private(&self, value: Value) -> Option<&'a Instruction> {
        (self.uses[value.index()] == 1).then(|| self.producer(value))
    }

    /// The arguments of `instruction` before any broadcast, if it applies `function`.
    fn arguments<const N: usize>(
        &self,
        instruction: &Instruction,
        function: Function,
    ) -> Option<[Value; N]> {
        let arguments: [Value; N] = instruction.inputs[..]
            .try_into()
            .ok()
            .filter(|_| instruction.function() == Some(function))?;
        Some(arguments.map(|it| self.program.unbroadcast(it, &self.producers)))
    }

    fn is_constant(&self, value: Value) -> bool {
        matches!(self.producer(value).op, Op::Constant(_))
    }

    fn per_channel(&self, instruction: &Instruction, function: Function) -> Option<Value> {
        self.arguments::<2>(instruction, function)?;
        self.program.as_bias(instruction.inputs[1], 1, &self.producers)
    }

    fn layer(&self, mut source: &'a Instruction) -> Option<Layer<'a>> {
        let bias = self.per_channel(source, Function::Add);
        if bias.is_some() {
            source = self.private(source.inputs[0])?;
        }
        let Op::Compute(Primitive::Conv(conv, _)) = source.op else { return None };
        Some(Layer { source, conv, bias })
    }

    /// `max_pool(relu(layer))`, with or without the ReLU. Neither that nor the bias changes which
    /// value in a window is the largest, so both can wait until after the pooling. Constant
    /// weights have no gradient to spare, and faster kernels of their own.
    fn pooled_conv(&self, pool: &Instruction) -> Option<Rewrite<'a>> {
        let Op::Compute(Primitive::MaxPool(window)) = pool.op else { return None };
        let input = self.private(pool.inputs[0])?;
        let relu = input.function() == Some(Function::Relu);
        let Layer { source, conv, bias } =
            self.layer(if relu { self.private(input.inputs[0])? } else { input })?;
        let is_stored = matches!(self.producer(source.inputs[1]).op, Op::Stored(_) | Op::Input(_));
        (window == Window::tiling(window.kernel)
            && self.uses[pool.outputs[1].index()] == 0
            && is_stored)
            .then_some(())?;
        Some(Box::new(move |b, copies| {
            b.enter(source.node.clone());
            let maps = b.conv(
                Conv { pool: Some(window.kernel), ..conv },
                copies[&source.inputs[0]],
                copies[&source.inputs[1]],
            )?;
            let maps = bias.map_or(Ok(maps), |bias| b.add(maps, copies[&bias]))?;
            if relu { b.map(Function::Relu, &[maps]) } else { Ok(maps) }
        }))
    }

    /// `layer × gain + shift`, as batch norm is at inference, becomes a layer with other weights.
    fn scaled_conv(&self, last: &Instruction) -> Option<Rewrite<'a>> {
        let (shift, scaled) =
            (self.per_channel(last, Function::Add)?, self.private(last.inputs[0])?);
        let gain = self.per_channel(scaled, Function::Mul)?;
        let Layer { source, conv, bias } = self.layer(self.private(scaled.inputs[0])?)?;
        [source.inputs[1], gain].iter().all(|&it| self.is_constant(it)).then_some(())?;
        Some(Box::new(move |b, copies| {
            b.enter(source.node.clone());
            let (weights, gain, shift) = (copies[&source.inputs[1]], copies[&gain], copies[&shift]);
            let weights = with_gains(b, weights, gain)?;
            let maps = b.conv(conv, copies[&source.inputs[0]], weights)?;
            b.eval(maps + bias.map_or(shift.into(), |bias| copies[&bias] * gain + shift))
        }))
    }

    /// A linear layer on the rows that are picked from a small table becomes picks from the layer of
    /// the table: an alphabet has far fewer rows than a batch has characters.
    fn projected_embedding(&self, last: &'a Instruction) -> Option<Rewrite<'a>> {
        let of = |value| self.program.type_of(value);
        let bias = self.arguments::<2>(last, Function::Add).and_then(|_| {
            self.program.as_bias(
                last.inputs[1],
                of(last.outputs[0]).shape.len().checked_sub(1)?,
                &self.producers,
            )
        });
        let mut product = if bias.is_some() { self.private(last.inputs[0])? } else { last };
        while bias.is_some() && matches!(product.op, Op::View(View::Reshape)) {
            product = self.private(product.inputs[0])?;
        }
        let (Op::Compute(Primitive::MatMul(..)), &[rows, weights]) =
            (&product.op, &product.inputs[..])
        else {
            return None;
        };
        let (&[depth, width], mut source, mut views) = (
            of(weights).shape.first_chunk().filter(|_| of(weights).shape.len() == 2)?,
            self.producer(rows),
            Vec::new(),
        );
        while let Op::View(view @ (View::Reshape | View::Permute(_))) = &source.op
            && views.len() < MAX_VIEWS
        {
            let (&last_size, outer) = of(source.outputs[0]).shape.split_last()?;
            let keeps_rows = last_size == depth
                && !matches!(view, View::Permute(axes) if axes[outer.len()] != outer.len());
            views.push(keeps_rows.then_some((view, outer))?);
            source = self.producer(source.inputs[0]);
        }
        let (Op::Compute(Primitive::Gather { axis: 0 }), &[table, indices]) =
            (&source.op, &source.inputs[..])
        else {
            return None;
        };
        let is_small = matches!(of(table).shape[..], [count, size] if size == depth && 4 * count <= of(indices).count());
        (is_small
            && matches!(self.producer(table).op, Op::Stored(_))
            && of(last.outputs[0]).shape.last() == Some(&width))
        .then_some(())?;
        Some(Box::new(move |b, copies| {
            let indices = views.iter().rev().try_fold(
                copies[&indices],
                |indices, (view, outer)| match view {
                    View::Permute(axes) => b.permute(indices, &axes[..outer.len()]),
                    _ => b.reshape(indices, outer),
                },
            )?;
            let mut projected = b.matmul(copies[&table], copies[&weights])?;
            if let Some(bias) = bias {
                projected =
                    b.reshape(copies[&bias], &[width]).and_then(|it| b.add(projected, it))?;
            }
            let shape = b.shape(copies[&last.inputs[0]]);
            let picked = b.gather(projected, 0, indices)?;
            b.reshape(picked, &if bias.is_some() { shape } else { vec![shape[0], width] })
        }))
    }

    /// What `value` is the mean of along the last axis.
    fn mean_of(&self, value: Value) -> Option<Value> {
        let [sum, count] = self.arguments(self.producer(value), Function::Div)?;
        let Instruction {
            op: Op::Compute(Primitive::Reduce { reducer: Reducer::Sum, axes }),
            inputs,
            ..
        } = self.producer(sum)
        else {
            return None;
        };
        let (shape, count) = (
            &self.program.type_of(inputs[0]).shape,
            self.program.as_number(count, &self.producers)?,
        );
        (axes[..] == [shape.len() - 1] && count.to_f64() == shape[axes[0]] as f64)
            .then_some(inputs[0])
    }

    /// `(x - mean) / sqrt(mean((x - mean)²) + epsilon)`, as exporters wrote it before opset 17; or
    /// without the mean, an RMS norm.
    fn layer_norm(&self, last: &Instruction) -> Option<Rewrite<'a>> {
        let [centred, deviation] = self.arguments(last, Function::Div)?;
        let [padded] = self.arguments(self.producer(deviation), Function::Sqrt)?;
        let [variance, epsilon] = self.arguments(self.producer(padded), Function::Add)?;
        let squared = self.arguments(self.producer(self.mean_of(variance)?), Function::Mul)?;
        let uncentred = self.arguments(self.producer(centred), Function::Sub);
        let uncentred = uncentred.filter(|&[x, mean]| self.mean_of(mean) == Some(x));
        let (x, centre) = uncentred.map_or((centred, false), |[x, _]| (x, true));
        let epsilon = self.program.as_number(epsilon, &self.producers)?.to_f64();
        let keeps_shape = self.program.type_of(x) == self.program.type_of(last.outputs[0]);
        (squared == [centred; 2] && keeps_shape).then_some(())?;
        Some(Box::new(move |b, copies| b.normalize(Normalize { centre, epsilon }, copies[&x])))
    }
}
