//! Declared types: makes inputs and parameters from them, and checks values against them.
//!
//! A name in a type that means nothing yet is an *open* dimension. It takes the size of the first
//! axis that it meets, and keeps it for the rest of that run of the graph.

use anyhow::{Context, Result, bail, ensure};

use super::{Compiler, Frame};
use crate::formats::sw::operations::{check_limits, fixed_for_parameter};
use crate::formats::sw::place::At;
use crate::formats::sw::size::{Size, show};
use crate::formats::sw::syntax::{Expression, GraphDefinition, Input, Kind, Name, Type, TypeKind};
use crate::formats::sw::value::{Operand, Value};
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::tensor::{DType, element_count};

type Axes = [Option<Expression>];

/// `None` for `?`, which is any type.
fn tensor_type<'a>(frame: &Frame<'a>, declared: &'a Type) -> Result<Option<(DType, &'a Axes)>> {
    match &frame.module.syntax.resolve(declared)?.kind {
        TypeKind::Tensor(dtype, axes) => Ok(Some((*dtype, axes))),
        TypeKind::Unsupported(what) => {
            Err(declared.place.error(format_args!("{what} are not supported")))
        }
        TypeKind::Any | TypeKind::Alias(_) => Ok(None),
    }
}

fn open_dimension<'a>(frame: &Frame, axis: &'a Expression) -> Option<&'a str> {
    match &axis.kind {
        Kind::Name(name) if frame.look_up(name).is_none() => Some(name),
        _ => None,
    }
}

impl Compiler {
    /// Creates the inputs of the model. `known` fills in sizes that their types leave open.
    pub(super) fn entry_inputs(
        &mut self,
        frame: &mut Frame,
        entry: &GraphDefinition,
        known: &[Vec<Dim>],
    ) -> Result<Vec<ValueInfo>> {
        let inputs = entry.inputs.iter().enumerate().map(|(index, input)| {
            let Name { text, place } = &input.name;
            if input.optional {
                self.warnings
                    .add(place, format!("`{text}` is an input of the model, so it is required"));
            }
            let known = known.get(index).map_or(&[][..], Vec::as_slice);
            let operand =
                self.spend(1).and_then(|()| self.entry_input(frame, input, known)).at(place)?;
            self.bind(frame, input, Value::from(&operand)).at(place)?;
            Ok(operand.info())
        });
        inputs.collect()
    }

    fn entry_input(&mut self, frame: &mut Frame, input: &Input, known: &[Dim]) -> Result<Operand> {
        let declared = tensor_type(frame, &input.declared)?;
        let (dtype, axes) = declared.context("an input of the model needs a tensor type")?;
        let mut operand = Operand { name: input.name.text.clone(), dtype, shape: vec![] };
        self.b.claim(&operand.name)?;
        self.b.label = operand.name.clone();
        for (index, axis) in axes.iter().enumerate() {
            let open = axis.as_ref().and_then(|axis| open_dimension(frame, axis));
            let stated = axis.as_ref().filter(|_| open.is_none());
            let stated = stated.map(|axis| self.dimension(frame, axis)).transpose()?;
            let size = match (stated, known.get(index).filter(|_| known.len() == axes.len())) {
                (Some(size), _) if size.to_dim() != Dim::Unknown => size,
                (_, Some(&Dim::Fixed(size @ 1..))) => size.into(),
                // A size such as `2 * T` is measured too, and binding the input compares the two.
                _ => {
                    let measured = self.b.measure(&operand, index);
                    self.b.symbol(open, measured)
                }
            };
            frame.sizes.extend(open.map(|name| (name.to_string(), size.clone())));
            operand.shape.push(size);
        }
        check_limits(&operand.shape)?;
        Ok(operand)
    }

    pub(super) fn bind(
        &mut self,
        frame: &mut Frame,
        input: &Input,
        mut value: Value,
    ) -> Result<()> {
        for declared in [&input.declared].into_iter().chain(&input.in_header) {
            value = self.conform(frame, &input.name, declared, value)?;
        }
        frame.define(&input.name, value)
    }

    /// Checks `value` against its type. A number that is declared as a scalar becomes a tensor.
    pub(super) fn conform(
        &mut self,
        frame: &mut Frame,
        name: &Name,
        declared: &Type,
        value: Value,
    ) -> Result<Value> {
        let Some((dtype, axes)) = tensor_type(frame, declared)? else { return Ok(value) };
        let found = match value {
            Value::Tensor(found) => found,
            number => self.b.operand(&number, dtype)?,
        };
        let (name, rank) = (&name.text, axes.len());
        ensure!(found.rank() == rank, "`{name}` is declared with {rank} axes, but is {found}");
        let shape = self.declared_shape(frame, axes, &found.shape)?;
        let message = format!("`{name}` is declared as {dtype} {}, but is {found}", show(&shape));
        ensure!(found.dtype == dtype, "{message}");
        self.b.require_shape(&found.shape, &shape, &message)?;
        Ok(Value::Tensor(found))
    }

    /// The sizes that `axes` state. Those that they leave open are taken from `found`.
    fn declared_shape(
        &mut self,
        frame: &mut Frame,
        axes: &Axes,
        found: &[Size],
    ) -> Result<Vec<Size>> {
        let sizes = axes.iter().zip(found).map(|(axis, found)| {
            let Some(axis) = axis else { return Ok(found.clone()) };
            if let Some(name) = open_dimension(frame, axis) {
                frame.sizes.insert(name.into(), found.clone());
            }
            self.dimension(frame, axis)
        });
        sizes.collect()
    }

    fn dimension(&mut self, frame: &mut Frame, axis: &Expression) -> Result<Size> {
        self.evaluate(frame, axis)?.to().at(&axis.place)
    }

    pub(super) fn parameter_type(
        &mut self,
        frame: &mut Frame,
        declared: &Type,
    ) -> Result<(DType, Vec<usize>)> {
        let (dtype, axes) =
            tensor_type(frame, declared)?.context("a parameter needs a tensor type")?;
        let sizes = axes.iter().map(|axis| {
            let Some(axis) = axis else { bail!("a parameter's shape must be known, without `?`") };
            fixed_for_parameter(&self.dimension(frame, axis)?).at(&axis.place)
        });
        let shape = sizes.collect::<Result<Vec<_>>>()?;
        element_count(&shape)?;
        Ok((dtype, shape))
    }

    /// A wrong result type in a header changes no result, and published programs have one.
    pub(super) fn compare_with_header(
        &mut self,
        frame: &mut Frame,
        graph: &GraphDefinition,
        declared: &Type,
        result: &Value,
    ) -> Result<()> {
        let agrees = match (tensor_type(frame, declared)?, result) {
            (None, _) => true,
            (Some((dtype, axes)), Value::Tensor(found)) => {
                let stated = self.declared_shape(frame, axes, &found.shape)?;
                (dtype, axes.len()) == (found.dtype, found.rank())
                    && !stated.iter().zip(&found.shape).any(|(a, b)| a.differs_from(b))
            }
            (Some((_, axes)), _) => axes.is_empty(),
        };
        if !agrees {
            let message = format!("`{}` returns {result}, not this type", graph.name.text);
            self.warnings.add(&declared.place, message);
        }
        Ok(())
    }
}
