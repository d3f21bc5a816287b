//! A case describes a small computation once, and can be checked in each way.

use anyhow::Result;

use crate::runtime::backend::Backend;
use crate::runtime::program::reference;
use crate::runtime::program::{Builder, Program, Type, Value};
use crate::runtime::tensor::{DType, Scalar, Tensor};
use crate::runtime::{Session, autodiff, cpu, device_under_test, random};

pub use crate::runtime::program::reference::Store;

pub fn interpret(program: &Program, inputs: &[Tensor], store: &mut Store) -> Vec<Tensor> {
    reference::interpret(program, inputs, store).unwrap()
}

/// One for each instruction set, alone and with more threads than divide the work evenly; or one on
/// the [device under test](device_under_test).
pub fn sessions() -> impl Iterator<Item = (String, Session)> {
    let all = match device_under_test() {
        Some(device) => vec![(device.open(0, 2).unwrap().0, 2)],
        None => Vec::from_iter([1, 3].into_iter().flat_map(|threads| {
            cpu::every_isa(threads).into_iter().map(move |backend| (backend, threads))
        })),
    };
    all.into_iter().map(|(backend, threads): (Box<dyn Backend>, _)| {
        let (name, mut session) =
            (format!("{} on {threads} thread(s)", backend.hardware()), Session::on(backend));
        session.isolates_buffers = cpu::IS_SANITIZED || device_under_test().is_some();
        (name, session)
    })
}

/// Uniform in `[-2, 2)`.
pub fn noise(dtype: DType, shape: &[usize], stream: u64) -> Tensor {
    let key = random::key(7, stream);
    let values =
        (0..shape.iter().product::<usize>() as u32).map(|index| random::uniform(key, index));
    Tensor::from_scalars(dtype, shape, values.map(|x| Scalar::Float(f64::from(x) * 4.0 - 2.0)))
}

/// Multiples of a quarter. Their sums are exact in any order, so pooling meets true ties, and no
/// near ones for rounding to decide.
pub fn quarters(shape: &[usize], stream: u64) -> Tensor {
    let values = noise(DType::F32, shape, stream).to_vec::<f32>();
    Tensor::new(shape, values.into_iter().map(|x| (x * 4.0).round() / 4.0).collect())
}

/// Each element must be within `relative` of the expected one, or `absolute` of it.
#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, [relative, absolute]: [f64; 2], what: &str) {
    assert_eq!(Type::of(found), Type::of(expected), "{what}");
    for (index, (x, y)) in
        found.to_vec::<f64>().into_iter().zip(expected.to_vec::<f64>()).enumerate()
    {
        let near = y.is_finite() && (x - y).abs() <= relative * y.abs() + absolute;
        assert!(near || x == y || x.is_nan() && y.is_nan(), "{what}: [{index}] is {x}, not {y}");
    }
}

#[track_caller]
pub fn assert_matches_reference(program: &Program, inputs: &[Tensor], tolerance: [f64; 2]) {
    let expected = interpret(program, inputs, &mut Store::new());
    let poison = inputs.iter().map(|input| match input.dtype().is_float() {
        true => Tensor::filled(input.dtype(), input.shape(), f64::NAN),
        false => input.clone(),
    });
    let poison: Vec<Tensor> = poison.collect();
    for (name, mut session) in sessions() {
        let executable = session.compile(program.clone()).unwrap();
        // This leaves NaN all over the arena and the scratch, where any stray read will find it.
        session.run(&executable, &poison).unwrap();
        for (index, found) in session.run(&executable, inputs).unwrap().iter().enumerate() {
            let what = format!("{name}, output {index} for {:?}", program.inputs);
            assert_close(found, &expected[index], tolerance, &what);
        }
    }
}

pub fn program_of(
    inputs: &[Tensor],
    body: impl Fn(&mut Builder, &[Value]) -> Result<Vec<Value>>,
) -> Program {
    let mut b = Builder::default();
    let values: Vec<Value> = inputs.iter().map(|input| b.input(Type::of(input))).collect();
    let outputs = body(&mut b, &values).unwrap();
    b.finish(&outputs)
}

pub struct Case<F> {
    shapes: Vec<Vec<usize>>,
    body: F,
}

impl<F: Fn(&mut Builder, &[Value]) -> Result<Value>> Case<F> {
    pub fn new(shapes: &[&[usize]], body: F) -> Self {
        Self { shapes: shapes.iter().map(|shape| shape.to_vec()).collect(), body }
    }

    /// Gives a weighted sum of the result, the result, and the sum's gradient for each input.
    fn with_gradients(&self, inputs: &[Tensor]) -> Program {
        program_of(inputs, |b, inputs| {
            let result = (self.body)(b, inputs)?;
            let weights = b.constant(quarters(&b.shape(result), 99).cast(b.dtype(result)));
            let weighted = b.mul(result, weights)?;
            let loss = b.total(weighted)?;
            let gradients = autodiff::gradients(b, loss, inputs)?.into_iter().map(Option::unwrap);
            Ok([loss, result].into_iter().chain(gradients).collect())
        })
    }

    /// The result and its gradients, on every instruction set.
    #[track_caller]
    pub fn matches_reference(&self) -> &Self {
        let inputs: Vec<Tensor> =
            self.shapes.iter().zip(0..).map(|(shape, at)| quarters(shape, at)).collect();
        let mut program = self.with_gradients(&inputs);
        program.outputs.remove(0);
        program.tidy();
        assert_matches_reference(&program, &inputs, [1e-5, 2e-5]);
        self
    }

    /// In f64, at a dozen elements of each input.
    #[track_caller]
    pub fn matches_finite_differences(&self) -> &Self {
        const STEP: f64 = 1e-6;
        let inputs: Vec<Tensor> =
            self.shapes.iter().zip(0..).map(|(shape, at)| noise(DType::F64, shape, at)).collect();
        let mut program = self.with_gradients(&inputs);
        let gradients = interpret(&program, &inputs, &mut Store::new()).split_off(2);
        program.outputs.truncate(1);
        program.tidy();
        for (which, (input, gradient)) in inputs.iter().zip(gradients).enumerate() {
            assert_eq!(gradient.shape(), input.shape());
            for index in (0..input.count()).step_by((input.count() / 12) | 1) {
                let [above, below] = [STEP, -STEP].map(|step| {
                    let (mut moved, mut values) = (inputs.clone(), input.to_vec::<f64>());
                    values[index] += step;
                    moved[which] = Tensor::new(input.shape(), values);
                    interpret(&program, &moved, &mut Store::new())[0].to_vec::<f64>()[0]
                });
                let (slope, found) =
                    ((above - below) / (2.0 * STEP), gradient.to_vec::<f64>()[index]);
                assert!(
                    (slope - found).abs() <= 1e-5 * (1.0 + slope.abs()),
                    "input {which} of {:?}: the gradient at [{index}] is {found}, not {slope}",
                    self.shapes
                );
            }
        }
        self
    }
}
