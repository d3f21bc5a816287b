//! Small programs that between them reach every kernel.

use anyhow::Result;

use super::Case;
use crate::measure::inputs::{Filling, filled};
use crate::runtime::program::formula::{
    abs, cast, clamp, erf, exp, less, relu, round, select, sigmoid, tanh,
};
use crate::runtime::program::{
    Activations, Builder, Conv, Direction, Function, Integer, Normalize, Primitive, Reducer, Scale,
    Special, Type, Value, Window,
};

use crate::runtime::tensor::{Code, Coded, DType, Scheme, Tensor};
use crate::runtime::{autodiff, random};

const PADDED: Window = Window {
    kernel: [3, 3],
    stride: [1, 1],
    dilation: [1, 1],
    pad_before: [1, 1],
    pad_after: [1, 1],
};
const SKEWED: Window = Window {
    kernel: [3, 2],
    stride: [2, 1],
    dilation: [1, 2],
    pad_before: [1, 0],
    pad_after: [0, 1],
};

/// Multiples of an eighth from -2 to 2, whose sums are exact in any order.
fn eighths(shape: &[usize], stream: u64) -> Result<Tensor> {
    let values =
        filled(DType::F32, shape, Filling::Signed, random::key(1, stream))?.to_vec::<f32>();
    Ok(Tensor::new(shape, values.into_iter().map(|it| (it * 16.0).round() / 8.0).collect()))
}

/// With their channels along the first axis, and scales that are powers of two.
fn weights(code: Code, shape: &[usize], block: Option<usize>, has_zero_points: bool) -> Tensor {
    let scheme = block.map_or(Scheme::Channel { axis: 0 }, |size| Scheme::Block { axis: 1, size });
    let draws = |count: usize| (0..count as u64).map(|at| random::key(2, at) as u8);
    let (codes, count) =
        (draws(code.size_bytes(shape.iter().product())).collect(), scheme.scale_count(shape));
    let scales: Vec<f32> = draws(count)
        .map(|it| [0.5, 0.25][usize::from(it % 2)] / (1 << code.bits()) as f32)
        .collect();
    let zeros =
        draws(if has_zero_points { count } else { 0 }).map(|it| i32::from(it % 8)).collect();
    Tensor::from_codes(DType::F32, Coded::new((code, codes), shape, &scheme, (scales, zeros)))
}

#[derive(Default)]
struct Cases(Vec<Case>);

impl Cases {
    fn add(
        &mut self,
        name: impl Into<String>,
        (dtype, shapes): (DType, &[&[usize]]),
        body: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<()> {
        let inputs = shapes.iter().zip(0..).map(|(shape, at)| Ok(eighths(shape, at)?.cast(dtype)));
        let (inputs, mut b) = (inputs.collect::<Result<Vec<_>>>()?, Builder::default());
        let values = Vec::from_iter(inputs.iter().map(|it| b.input(Type::of(it))));
        let outputs = body(&mut b, &values)?;
        let tolerance = match dtype {
            DType::F64 => 1e-9,
            DType::F16 => 2e-3,
            DType::BF16 => 2e-2,
            _ => 2e-5,
        };
        self.0.push(Case { name: name.into(), tolerance, program: b.finish(&outputs), inputs });
        Ok(())
    }

    /// The result, and the gradient for each input of a weighted sum of it.
    fn both_ways(
        &mut self,
        name: &str,
        inputs: (DType, &[&[usize]]),
        body: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
    ) -> Result<()> {
        self.add(format!("{name}, with gradients"), inputs, |b, x| {
            let y = body(b, x)?;
            let weights = b.constant(eighths(&b.shape(y), 9)?.cast(b.dtype(y)));
            let loss = b.mul(y, weights).and_then(|it| b.total(it))?;
            Ok([y]
                .into_iter()
                .chain(autodiff::gradients(b, loss, x)?.into_iter().flatten())
                .collect())
        })
    }

    fn elementwise(&mut self) -> Result<()> {
        use Function::*;
        self.both_ways("activations", (DType::F32, &[&[33, 68], &[68]]), |b, x| {
            let (x, y) = (x[0], x[1]);
            b.eval(
                select(less(0.0, x), sigmoid(x) * y, exp(x) - 1.0)
                    + relu(x + y) * tanh(y)
                    + erf(clamp(x, -0.7, 0.7)),
            )
        })?;
        for dtype in DType::ALL {
            let functions = match dtype.is_float() {
                _ if dtype == DType::Bool => &[Equal][..],
                true => &[Add, Sub, Mul, Div, Mod, Rem, Max, Min, Less],
                false => {
                    &[Add, Mul, Div, Mod, Rem, Max, BitXor, ShiftLeft, ShiftRight, LessOrEqual]
                }
            };
            self.add(
                format!("arithmetic and casts in {dtype}"),
                (dtype, &[&[7, 9], &[9, 7]]),
                |b, x| {
                    let other = b.transpose(x[1])?;
                    let results = functions
                        .iter()
                        .map(|&it| b.map(it, &[x[0], other]))
                        .collect::<Result<Vec<_>>>()?;
                    DType::ALL
                        .into_iter()
                        .map(|to| b.cast(x[0], to))
                        .chain(results.into_iter().map(Ok))
                        .collect()
                },
            )?;
        }
        self.add("other functions", (DType::F32, &[&[300]]), |b, x| {
            use self::Special::*;
            let specials =
                [Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Log1p, Expm1];
            let functions = [Neg, Abs, Floor, Round, Log, Sqrt]
                .into_iter()
                .chain(specials.map(Function::Special));
            let power = b.eval(abs(x[0])).and_then(|it| b.map(Pow, &[it, x[0]]));
            functions.map(|it| b.map(it, x)).chain([power]).collect()
        })?;
        self.add("random numbers", (DType::I64, &[&[]]), |b, x| {
            Ok(vec![b.compute(
                Primitive::Random { stream: 3, first: 7 },
                x,
                Type::new(DType::F32, &[1000]),
            )?])
        })
    }

    fn rows(&mut self) -> Result<()> {
        for shape in [&[1, 70_000][..], &[37, 1501], &[300, 20], &[5000, 3]] {
            self.add(format!("reductions of {shape:?}"), (DType::F32, &[shape]), |b, x| {
                let pairs = [Reducer::Sum, Reducer::Max, Reducer::Min]
                    .into_iter()
                    .flat_map(|it| [(it, 0), (it, 1)]);
                pairs.map(|(reducer, axis)| b.reduce(reducer, x[0], &[axis])).collect()
            })?;
        }
        for width in [10, 1500] {
            self.both_ways(
                &format!("softmax of {width}"),
                (DType::F32, &[&[11, width]]),
                |b, x| {
                    let [plain, log] =
                        [Scale::Probability, Scale::LogProbability].map(|it| b.softmax(it, x[0]));
                    b.eval(plain? * 100.0 + log?)
                },
            )?;
            self.add(
                format!("norms and scans of {width}"),
                (DType::F32, &[&[11, width], &[width]]),
                |b, x| {
                    let [layer, rms] = [true, false]
                        .map(|centre| b.normalize(Normalize { centre, epsilon: 1e-5 }, x[0]));
                    Ok(vec![b.eval(layer? * x[1] + x[1])?, rms?, b.scan(Function::Add, x[0], 1)?])
                },
            )?;
            self.add(format!("sorting of {width}"), (DType::F32, &[&[3, width]]), |b, x| {
                Ok(vec![
                    b.top(Direction::Largest, x[0], 1, 5)?,
                    b.top(Direction::Smallest, x[0], 1, width)?,
                ])
            })?;
        }
        self.both_ways(
            "gather, scatter and concat",
            (DType::F32, &[&[20, 7], &[600, 3]]),
            |b, x| {
                let picked = b.take(x[0], 0, (0..600).map(|it| it * it % 20))?;
                b.concat(&[picked, x[1]], 1)
            },
        )?;
        self.add("resampling", (DType::F32, &[&[3, 5, 7]]), |b, x| {
            Ok(vec![b.resample(
                x[0],
                1,
                (0..8).map(|it| vec![(it / 2, 0.75), (it / 2 + 1, 0.25)]).collect(),
            )?])
        })?;
        self.add("eigenvalues and vectors", (DType::F64, &[&[21, 21]]), |b, x| {
            Ok(b.transpose(x[0]).and_then(|it| b.add(x[0], it)).and_then(|it| b.eigen(it))?.into())
        })
    }

    fn products(&mut self) -> Result<()> {
        for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
            self.both_ways(
                &format!("dense layer in {dtype}"),
                (dtype, &[&[24, 40], &[40, 56], &[56], &[24, 56]]),
                |b, x| b.matmul(x[0], x[1]).and_then(|it| b.eval(relu(it + x[2] + x[3]))),
            )?;
            self.both_ways(
                &format!("convolution in {dtype}"),
                (dtype, &[&[2, 8, 7, 6], &[6, 8, 3, 3]]),
                |b, x| b.conv(Conv { window: PADDED, groups: 1, pool: None }, x[0], x[1]),
            )?;
        }
        self.add(
            "NaN through a dense layer",
            (DType::F32, &[&[8, 16], &[16, 32], &[32]]),
            |b, x| {
                let spoilt = b.div(x[0], x[0])?;
                Ok(vec![b.matmul(spoilt, x[1]).and_then(|it| b.eval(relu(it + x[2])))?])
            },
        )?;
        self.add("products in true f32", (DType::F32, &[&[64, 64], &[64, 64]]), |b, x| {
            Ok(vec![b.eval(exp(x[0])).and_then(|it| b.matmul(it, x[1]))?])
        })?;
        self.both_ways(
            "stacks of matrices",
            (DType::F32, &[&[2, 1, 9, 5], &[3, 5, 7]]),
            |b, x| b.matmul(x[0], x[1]),
        )?;
        self.both_ways("dot product", (DType::F32, &[&[1, 3000], &[3000, 1]]), |b, x| {
            b.matmul(x[0], x[1])
        })?;
        self.add("product of integers", (DType::I64, &[&[9, 5], &[5, 7]]), |b, x| {
            Ok(vec![b.matmul(x[0], x[1])?])
        })?;
        for width in [24, 136] {
            let shapes: &[&[usize]] =
                &[&[2, 35, width], &[2, 45, width], &[2, 45, width], &[35, 45]];
            self.add(format!("attention of width {width}"), (DType::F32, shapes), |b, x| {
                let scores = b.transpose(x[1]).and_then(|it| b.matmul(x[0], it))?;
                let weights = b
                    .eval(scores * 0.125 + x[3])
                    .and_then(|it| b.softmax(Scale::Probability, it))?;
                Ok(vec![b.matmul(weights, x[2])?])
            })?;
        }
        for (name, window, groups, pool) in [
            ("skewed, in groups", SKEWED, 2, None),
            ("depthwise", PADDED, 6, None),
            ("pointwise", Window::tiling([1, 1]), 1, None),
            ("pooled", PADDED, 1, Some([2, 2])),
        ] {
            let shapes: &[&[usize]] = &[
                &[2, 6, 9, 8],
                &[12, 6 / groups, window.kernel[0], window.kernel[1]],
                &[12, 1, 1],
            ];
            self.both_ways(&format!("convolution, {name}"), (DType::F32, shapes), |b, x| {
                b.conv(Conv { window, groups, pool }, x[0], x[1])
                    .and_then(|it| b.eval(relu(it + x[2])))
            })?;
        }
        self.both_ways("max pooling", (DType::F32, &[&[2, 5, 9, 8]]), |b, x| {
            Ok(b.max_pool(SKEWED, x[0])?[0])
        })
    }

    fn integers(&mut self) -> Result<()> {
        for (code, block, has_zeros) in [
            (DType::I8.into(), None, false),
            (Code::I4, Some(32), false),
            (Code::U4, Some(16), true),
        ] {
            let name = |what: &str| format!("{what} on {} weights", code.name());
            // Each kernel and each size of tile takes one of these.
            for [rows, depth, columns] in
                [[1, 300, 67], [70, 300, 67], [130, 40, 830], [450, 40, 1000]]
            {
                self.add(
                    name(&format!("product of {rows} × {depth} × {columns}")),
                    (DType::F32, &[&[rows, depth]]),
                    |b, x| {
                        let weights = weights(code, &[columns, depth], block, has_zeros);
                        let weights = b.constant(weights.view(weights.layout().permuted(&[1, 0])));
                        let product =
                            Integer::new(None, Activations::Rows { block: block.unwrap_or(depth) });
                        Ok(vec![b.compute(
                            Primitive::Integer(product),
                            &[x[0], weights],
                            Type::new(DType::F32, &[rows, columns]),
                        )?])
                    },
                )?;
            }
            self.add(name("convolution"), (DType::F32, &[&[2, 32, 6, 5]]), |b, x| {
                let (conv, filters) = (
                    Conv { window: PADDED, groups: 1, pool: None },
                    b.constant(weights(code, &[10, 32, 3, 3], block, has_zeros)),
                );
                let dynamic = Primitive::Integer(Integer::new(Some(conv), Activations::Images));
                let floats =
                    b.compute(dynamic, &[x[0], filters], Type::new(DType::F32, &[2, 10, 6, 5]))?;
                let bytes = b.eval(cast(x[0] * 8.0 + 20.0, DType::U8))?;
                let maps = b
                    .eval((cast(bytes, DType::F32) - 20.0) * 0.125)
                    .and_then(|it| b.conv(conv, it, filters))?;
                Ok(vec![
                    floats,
                    b.eval(cast(clamp(round(maps / 0.125) + 100.0, 0.0, 255.0), DType::U8))?,
                ])
            })?;
        }
        Ok(())
    }
}

pub fn cases() -> Result<Vec<Case>> {
    let mut cases = Cases::default();
    [Cases::elementwise, Cases::rows, Cases::products, Cases::integers]
        .iter()
        .try_for_each(|add| add(&mut cases))?;
    Ok(cases.0)
}
