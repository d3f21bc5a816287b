//! Turns a plan into a *script*: the launches and products that run it. It needs no GPU.

mod eigen;
mod indexing;
mod integer;
mod launch;
mod map;
mod products;
mod rows;
mod windows;

use anyhow::{Context, Result};
use bytes::Bytes;
pub use launch::{Argument, Call, File, Kernel, Launch, THREADS, compilation_unit};
pub use products::{Fusion, Matrix, Product};

use crate::runtime::plan::{Operand, Plan, Step};
use crate::runtime::program::{Primitive, Reducer};
use crate::runtime::tensor::{DType, Element, Identity, Layout, Tensor};

/// What every region's start is a multiple of.
const ALIGNMENT_BYTES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub enum Region {
    /// One of the plan's.
    Buffer(usize),
    Constant(usize),
    /// It is a step's own, and holds nothing from one to the next.
    Scratch,
}

#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub region: Region,
    pub offset_bytes: usize,
}

/// Elements on the device. The layout has no offset.
#[derive(Clone, Debug)]
pub struct View {
    pub place: Place,
    pub dtype: DType,
    pub layout: Layout,
}

pub enum Command {
    Launch(Launch),
    Product(Product),
    /// Runs `body` until that leaves a u64 other than 0 at `is_done`, which the host must wait for.
    Repeat {
        body: Vec<Launch>,
        is_done: Place,
        most: usize,
    },
}

/// Which bytes of a tensor a constant holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Stored,
    RowMajor,
    /// For integer products whose inputs have a scale for each run of this length.
    Packed(usize),
}

pub struct Constant {
    /// Plans share those that have one.
    pub key: Option<(Identity, Form)>,
    pub make: Box<dyn Fn() -> Bytes>,
}

#[derive(Default)]
pub struct Script {
    /// For each of the plan's.
    pub steps: Vec<Vec<Command>>,
    pub constants: Vec<Constant>,
    pub scratch_bytes: usize,
    commands: Vec<Command>,
    scratch_used: usize,
}

impl View {
    fn count(&self) -> usize {
        self.layout.count()
    }

    fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The size of the last axis.
    fn width(&self) -> usize {
        self.shape().last().copied().unwrap_or(1)
    }

    /// `layout` counts from the first element.
    fn with(&self, layout: Layout) -> Self {
        let mut place = self.place;
        place.offset_bytes += layout.offset * self.dtype.size_bytes();
        Self { place, dtype: self.dtype, layout: Layout { offset: 0, ..layout } }
    }

    /// Dense elements under another shape, from the `start`th on.
    fn part(&self, start: usize, shape: &[usize]) -> Self {
        self.with(Layout { offset: start, ..Layout::row_major(shape) })
    }

    fn starts_a_pack(&self, width: usize) -> bool {
        self.place.offset_bytes.is_multiple_of(width * self.dtype.size_bytes())
    }

    /// Of a dense view: the elements that lie between neighbours along `axis`.
    fn inner(&self, axis: usize) -> usize {
        let order = self.layout.order();
        let later = order.iter().skip_while(|&&it| it != axis).skip(1);
        later.map(|&it| self.shape()[it]).product()
    }
}

impl Script {
    pub fn of(plan: &Plan) -> Result<Self> {
        let mut script = Self::default();
        for step in &plan.steps {
            if step.outputs[0].layout.count() > 0 {
                script.step(plan, step).with_context(|| format!("node {:?}", step.node))?;
            }
            script.end_step();
        }
        Ok(script)
    }

    /// Of two steps: that many multiply-adds for each of `threads`, and a sum of `floats`.
    pub fn for_peaks(threads: usize, [chains, rounds]: [usize; 2], floats: usize) -> Self {
        let mut script = Self::default();
        let y = script.scratch(DType::F32, &[threads]);
        let call = Call::new(File::Sources, format!("multiply_adds<{chains}>"));
        script.launch(call.output(&y).size(rounds).threads(threads));
        script.end_step();
        let [x, y] = [floats, 1].map(|count| script.scratch(DType::F32, &[count]));
        script.reduce(Reducer::Sum, &x, &y, [floats, 1]);
        script.end_step();
        script
    }

    fn end_step(&mut self) {
        self.steps.push(std::mem::take(&mut self.commands));
        self.scratch_used = 0;
    }

    fn step(&mut self, plan: &Plan, step: &Step) -> Result<()> {
        let inputs = step.inputs.iter().enumerate().map(|(index, operand)| {
            match (&step.primitive, index, plan.constant(operand)) {
                // These take their weights in a form of their own.
                (Primitive::Integer(_), 1, _) => self.view(plan, &step.inputs[0]),
                (Primitive::Conv(..), 1, Some(weights)) => self.filters(&weights),
                _ => self.view(plan, operand),
            }
        });
        let x = Vec::from_iter(inputs);
        let y = Vec::from_iter(step.outputs.iter().map(|it| self.view(plan, it)));
        match step.primitive {
            Primitive::Map(ref expression) => self.map(expression, &x, &y),
            Primitive::Concat { axis } => self.concat(&x, &y[0], axis),
            Primitive::Reduce { reducer, ref axes } => {
                self.reduce_axes(reducer, &x[0], &y[0], axes)
            }
            Primitive::Softmax(scale) => self.softmax(scale, &x[0], &y[0]),
            Primitive::Normalize(settings) => self.normalize(settings, &x, &y[0]),
            Primitive::Scan(function) => self.scan(function, &x[0], &y[0]),
            Primitive::Top(direction) => self.top(direction, &x[0], &y[0]),
            Primitive::Gather { axis } => self.gather(&x, &y[0], axis),
            Primitive::Scatter(combine) => self.scatter((combine, step.is_in_place()), &x, &y[0]),
            Primitive::Resample { axis, ref taps } => self.resample(&x[0], &y[0], axis, taps),
            Primitive::MatMul(levels, epilogue) => self.matmul(levels, epilogue, &x, &y[0])?,
            Primitive::Attention(settings) => self.attention(settings, &x, &y[0]),
            Primitive::Conv(conv, epilogue) => self.conv(conv, epilogue, &x, &y)?,
            Primitive::ConvInputGrad(conv) => self.conv_input_grad(conv, &x, &y[0])?,
            Primitive::ConvWeightGrad(conv) => self.conv_weight_grad(conv, &x, &y[0])?,
            Primitive::MaxPool(window) => self.max_pool(window, &x[0], &y, Default::default(), &[]),
            Primitive::MaxPoolGrad(window) => self.unpool(window, &x[0], &x[1], &y[0]),
            Primitive::Integer(product) => {
                let weights =
                    plan.constant(&step.inputs[1]).context("its weights must be constant")?;
                self.integer(product, &weights, &x, &y[0])?;
            }
            Primitive::Eigen => self.eigen(&x[0], &y[0]),
            Primitive::Exchange(_) => unreachable!("the session does these"),
            Primitive::Random { stream, first } => {
                let call = Call::new(File::Sources, "uniform").input(&x[0]).output(&y[0]);
                self.launch(
                    call.size(y[0].count()).bits(stream).bits(first.into()).threads(y[0].count()),
                );
            }
        }
        Ok(())
    }

    fn view(&mut self, plan: &Plan, operand: &Operand) -> View {
        let Operand { buffer, dtype, layout } = operand;
        let Some(tensor) = plan.constant(operand) else {
            let place = Place { region: Region::Buffer(buffer.index()), offset_bytes: 0 };
            return View { place, dtype: *dtype, layout: layout.clone() }.with(layout.clone());
        };
        // Views of the same elements, such as a tied table's, then have one key.
        let length = layout.extent().saturating_sub(layout.offset);
        let span = tensor.view(Layout { offset: layout.offset, ..Layout::row_major(&[length]) });
        let place = self.constant(&span, Form::Stored, Tensor::stored_bytes);
        View { place, dtype: *dtype, layout: Layout { offset: 0, ..layout.clone() } }
    }

    fn constant(
        &mut self,
        of: &Tensor,
        form: Form,
        make: impl Fn(&Tensor) -> Bytes + 'static,
    ) -> Place {
        let (key, tensor) = (Some((of.identity(), form)), of.clone());
        self.add_constant(Constant { key, make: Box::new(move || make(&tensor)) })
    }

    fn add_constant(&mut self, constant: Constant) -> Place {
        self.constants.push(constant);
        Place { region: Region::Constant(self.constants.len() - 1), offset_bytes: 0 }
    }

    fn table<T: Element>(&mut self, values: impl IntoIterator<Item = T>) -> View {
        let values = Vec::from_iter(values);
        let (layout, bytes) =
            (Layout::row_major(&[values.len()]), Tensor::new(&[values.len()], values).bytes());
        let place =
            self.add_constant(Constant { key: None, make: Box::new(move || bytes.clone()) });
        View { place, dtype: T::DTYPE, layout }
    }

    /// Row-major.
    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let (layout, offset_bytes) = (Layout::row_major(shape), self.scratch_used);
        self.scratch_used +=
            (layout.count() * dtype.size_bytes()).next_multiple_of(ALIGNMENT_BYTES);
        self.scratch_bytes = self.scratch_bytes.max(self.scratch_used);
        View { place: Place { region: Region::Scratch, offset_bytes }, dtype, layout }
    }

    fn launch(&mut self, launch: Launch) {
        if launch.blocks > 0 {
            self.commands.push(Command::Launch(launch));
        }
    }

    /// All that it may launch.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.steps.iter().flatten().flat_map(|command| match command {
            Command::Launch(launch) => std::slice::from_ref(launch),
            Command::Product(product) => product.finish.as_slice(),
            Command::Repeat { body, .. } => body,
        })
    }
}
