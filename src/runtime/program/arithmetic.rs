//! The builder's operations that compute, with their shape rules.
//!
//! Whatever sums many terms takes 16-bit floats up to f32 and rounds its result once.

use anyhow::{Result, bail, ensure};

use super::{
    Builder, Conv, Direction, Epilogue, Expression, Function, Normalize, Op, Primitive, Reducer,
    Scale, Taps, Type, Value, Window,
};
use crate::runtime::tensor::{DType, broadcast_shapes};

impl Builder {
    /// Applies `function` to each element, broadcasting the arguments as NumPy does.
    pub fn map(&mut self, function: Function, arguments: &[Value]) -> Result<Value> {
        use Function::*;
        let condition = usize::from(function == Select);
        let operand = self.shared_dtype(&arguments[condition..])?;
        let dtype = match function {
            Equal | Less | LessOrEqual => DType::Bool,
            Select if self.dtype(arguments[0]) != DType::Bool => {
                bail!("the condition must be bool, not {}", self.dtype(arguments[0]))
            }
            Select => operand,
            BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight if operand.is_float() => {
                bail!("{function:?} needs integers, not {operand}")
            }
            Exp | Log | Sqrt | Tanh | Sigmoid | Erf | Special(_) if !operand.is_float() => {
                bail!("{function:?} needs floats, not {operand}")
            }
            _ if operand == DType::Bool => bail!("{function:?} needs numbers, not bool"),
            _ => operand,
        };
        let shape = (arguments.iter())
            .try_fold(vec![], |shape, &argument| broadcast_shapes(&shape, &self.shape(argument)))?;
        let inputs = (arguments.iter().map(|&argument| self.broadcast(argument, &shape)))
            .collect::<Result<Vec<_>>>()?;
        let expression = Expression::single(function, inputs.len(), dtype);
        self.compute(Primitive::Map(expression), &inputs, Type { dtype, shape })
    }

    /// `function(x, number)`.
    pub fn map_with(&mut self, function: Function, x: Value, number: f64) -> Result<Value> {
        let number = self.number(number, x);
        self.map(function, &[x, number])
    }

    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.map(Function::Add, &[a, b])
    }

    pub fn sub(&mut self, a: Value, b: Value) -> Result<Value> {
        self.map(Function::Sub, &[a, b])
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.map(Function::Mul, &[a, b])
    }

    pub fn div(&mut self, a: Value, b: Value) -> Result<Value> {
        self.map(Function::Div, &[a, b])
    }

    pub fn scale(&mut self, x: Value, factor: f64) -> Result<Value> {
        self.map_with(Function::Mul, x, factor)
    }

    /// `x` where `condition` holds, and zero elsewhere.
    pub fn mask(&mut self, condition: Value, x: Value) -> Result<Value> {
        let zero = self.number(0.0, x);
        self.map(Function::Select, &[condition, x, zero])
    }

    /// `keep * old + (1 - keep) * new`: one step of a running average.
    pub fn blend(&mut self, old: Value, new: Value, keep: f64) -> Result<Value> {
        let fresh = self.scale(new, 1.0 - keep)?;
        let kept = self.scale(old, keep)?;
        self.add(kept, fresh)
    }

    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype {
            return Ok(x);
        }
        let cast = Primitive::Map(Expression::single(Function::Cast, 1, dtype));
        self.compute(cast, &[x], Type { dtype, shape: self.shape(x) })
    }

    pub fn widen(&mut self, x: Value) -> Result<Value> {
        let dtype = self.dtype(x).widened();
        match &self.producer(x).op {
            // Quantized weights stay codes, whatever float the graph takes them for.
            Op::Constant(weights) if dtype != weights.dtype() => match weights.coded_as_f32() {
                Some(wide) => Ok(self.constant(wide)),
                None => self.cast(x, dtype),
            },
            _ => self.cast(x, dtype),
        }
    }

    /// The reduced axes stay, with size 1.
    pub fn reduce(&mut self, reducer: Reducer, x: Value, axes: &[usize]) -> Result<Value> {
        let mut shape = self.shape(x);
        let axes: Vec<usize> =
            (0..shape.len()).filter(|&axis| axes.contains(&axis) && shape[axis] != 1).collect();
        if axes.is_empty() {
            return Ok(x);
        }
        axes.iter().for_each(|&axis| shape[axis] = 1);
        self.compute_wide(Primitive::Reduce { reducer, axes }, &[x], shape)
    }

    pub fn sum(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        self.reduce(Reducer::Sum, x, axes)
    }

    /// The sum of all elements, as a scalar.
    pub fn total(&mut self, x: Value) -> Result<Value> {
        let sum = self.sum(x, &(0..self.rank(x)).collect::<Vec<_>>())?;
        self.reshape(sum, &[])
    }

    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let wide = self.widen(x)?;
        let sum = self.sum(wide, axes)?;
        let terms = self.type_of(x).count() / self.type_of(sum).count().max(1);
        let mean = self.map_with(Function::Div, sum, terms as f64)?;
        self.cast(mean, self.dtype(x))
    }

    /// Along the last axis.
    pub fn softmax(&mut self, scale: Scale, x: Value) -> Result<Value> {
        self.float_dtype(&[x])?;
        ensure!(self.rank(x) >= 1, "softmax needs an axis, but was given a scalar");
        self.compute_wide(Primitive::Softmax(scale), &[x], self.shape(x))
    }

    /// Along the last axis.
    pub fn normalize(&mut self, normalize: Normalize, x: Value) -> Result<Value> {
        self.float_dtype(&[x])?;
        ensure!(self.rank(x) >= 1, "a norm needs an axis, but was given a scalar");
        self.compute_wide(Primitive::Normalize(normalize), &[x], self.shape(x))
    }

    pub fn scan(&mut self, function: Function, x: Value, axis: usize) -> Result<Value> {
        let last = self.rank(x).saturating_sub(1);
        let rows = self.swap_axes(x, axis, last)?;
        let running = self.compute_wide(Primitive::Scan(function), &[rows], self.shape(rows))?;
        self.swap_axes(running, axis, last)
    }

    /// The indices along `axis` of the `count` largest or smallest.
    pub fn top(
        &mut self,
        direction: Direction,
        x: Value,
        axis: usize,
        count: usize,
    ) -> Result<Value> {
        let last = self.rank(x).saturating_sub(1);
        let rows = self.swap_axes(x, axis, last).and_then(|rows| self.widen(rows))?;
        let mut shape = self.shape(rows);
        ensure!(count <= shape[last], "cannot take {count} of {}", shape[last]);
        shape[last] = count;
        let indices =
            self.compute(Primitive::Top(direction), &[rows], Type::new(DType::I64, &shape))?;
        self.swap_axes(indices, axis, last)
    }

    pub fn resample(&mut self, x: Value, axis: usize, taps: Taps) -> Result<Value> {
        self.float_dtype(&[x])?;
        let mut shape = self.shape(x);
        let size = std::mem::replace(&mut shape[axis], taps.len());
        ensure!(
            taps.iter().flatten().all(|&(place, _)| place < size),
            "there is nothing to sample"
        );
        self.compute_wide(Primitive::Resample { axis, taps }, &[x], shape)
    }

    /// The product over the last two axes; the others broadcast.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let (left, right) = (self.shape(a), self.shape(b));
        let (Some((a_batch, &[m, k])), Some((b_batch, &[depth, n]))) =
            (left.split_last_chunk(), right.split_last_chunk())
        else {
            bail!("cannot multiply {left:?} by {right:?}: each needs at least two axes");
        };
        ensure!(
            k == depth,
            "cannot multiply {left:?} by {right:?}: inner sizes {k} and {depth} differ"
        );
        let batch = broadcast_shapes(a_batch, b_batch)?;
        let batched = |rows, columns| [&batch[..], &[rows, columns]].concat();
        let matmul = Primitive::MatMul([None; 2], Epilogue::default());
        if b_batch.is_empty() {
            // One tall product packs `b` once, and sums its gradient as it goes.
            let rows = a_batch.iter().product::<usize>() * m;
            let tall = self.reshape(a, &[rows, k])?;
            let product = self.compute_wide(matmul, &[tall, b], vec![rows, n])?;
            return self.reshape(product, &batched(m, n));
        }
        let operands = [self.broadcast(a, &batched(m, k))?, self.broadcast(b, &batched(k, n))?];
        self.compute_wide(matmul, &operands, batched(m, n))
    }

    /// The eigenvalues of a symmetric matrix, the largest first, and their vectors as rows, in f64.
    pub fn eigen(&mut self, matrix: Value) -> Result<[Value; 2]> {
        let shape = self.shape(matrix);
        ensure!(matches!(shape[..], [rows, columns] if rows == columns), "{shape:?} is not square");
        let (side, matrix) = (shape[0], self.cast(matrix, DType::F64)?);
        let both =
            self.compute(Primitive::Eigen, &[matrix], Type::new(DType::F64, &[1 + side, side]))?;
        Ok([self.pick(both, 0, 0)?, self.slice(both, 0, 1, side)?])
    }

    pub fn conv(&mut self, conv: Conv, images: Value, weights: Value) -> Result<Value> {
        let shape = self.conv_shape(conv, images, weights)?;
        self.float_dtype(&[images, weights])?;
        self.compute_wide(Primitive::Conv(conv, Epilogue::default()), &[images, weights], shape)
    }

    pub fn conv_shape(&self, conv: Conv, images: Value, weights: Value) -> Result<Vec<usize>> {
        let [batch, channels, height, width] = self.image_shape(images)?;
        let [filters, depth, kernel @ ..] = self.image_shape(weights)?;
        let Conv { window, groups, pool } = conv;
        ensure!(
            depth.checked_mul(groups) == Some(channels) && groups > 0 && filters % groups == 0,
            "weights {:?} in {groups} group(s) do not fit images of {channels} channels",
            self.shape(weights)
        );
        ensure!(kernel == window.kernel, "the kernel is {kernel:?}, not {:?}", window.kernel);
        window.check([height, width])?;
        let mut size = window.output([height, width]);
        if let Some(tile) = pool {
            size = Window::tiling(tile).output(size);
        }
        Ok(vec![batch, filters, size[0], size[1]])
    }

    /// The maxima, and their winners.
    pub fn max_pool(&mut self, window: Window, images: Value) -> Result<[Value; 2]> {
        let [batch, channels, height, width] = self.image_shape(images)?;
        window.check([height, width])?;
        let size = window.output([height, width]);
        ensure!(
            window.always_meets([height, width]),
            "the pads leave a window with no pixel in it"
        );
        self.float_dtype(&[images])?;
        let shape = vec![batch, channels, size[0], size[1]];
        let wide = self.widen(images)?;
        let types = [self.dtype(wide), DType::I32].map(|dtype| Type::new(dtype, &shape));
        let results = self.push(Op::Compute(Primitive::MaxPool(window)), &[wide], &types)?;
        Ok([self.cast(results[0], self.dtype(images))?, results[1]])
    }

    pub fn image_shape(&self, x: Value) -> Result<[usize; 4]> {
        match self.shape(x).try_into() {
            Ok(shape) => Ok(shape),
            Err(shape) => bail!("a 2-D window needs a tensor of four axes, not {shape:?}"),
        }
    }

    fn float_dtype(&self, values: &[Value]) -> Result<DType> {
        let dtype = self.shared_dtype(values)?;
        ensure!(dtype.is_float(), "it needs floats, not {dtype}");
        Ok(dtype)
    }

    fn compute_wide(
        &mut self,
        primitive: Primitive,
        inputs: &[Value],
        shape: Vec<usize>,
    ) -> Result<Value> {
        let dtype = self.shared_dtype(inputs)?;
        ensure!(dtype != DType::Bool, "it needs numbers, not bool");
        let wide = inputs.iter().map(|&input| self.widen(input)).collect::<Result<Vec<_>>>()?;
        let mut types = vec![Type::new(dtype.widened(), &shape)];
        if matches!(primitive, Primitive::Conv(Conv { pool: Some(_), .. }, _)) {
            types.push(Type::new(DType::I32, &shape));
        }
        let result = self.push(Op::Compute(primitive), &wide, &types)?[0];
        self.cast(result, dtype)
    }
}
