//! The built-in operations. Each checks its arguments and writes itself in ONNX's operators.

mod activation;
mod attention;
mod constants;
mod heads;
mod layers;
mod math;
mod norms;
mod onnx;
mod operators;
mod recurrent;
mod shapes;
mod windows;

use anyhow::{Context, Result, ensure};

use super::builder::{Builder, Parameter};
use super::init::Init;
use super::options::Options;
use super::place::{At, Place};
use super::size::Size;
use super::value::{FromValue, Operand, Value};
use crate::runtime::graph::Role;
use crate::runtime::tensor::{DType, MAX_RANK, element_count};

pub type Operation = fn(&mut Site) -> Result<Value>;
/// Operations, each with all of its names.
type Table = &'static [(&'static [&'static str], Operation)];

/// A program's own graph of one of these names is the one that it calls.
pub const GIVING_WAY: [&str; 10] = [
    "activation",
    "attention",
    "broadcast",
    "contains",
    "global_avgpool",
    "item",
    "length",
    "max",
    "rotary",
    "slice",
];

/// Every operation under each of its names.
pub fn all() -> impl Iterator<Item = (&'static str, Operation)> {
    let tables = [
        math::TABLE,
        shapes::TABLE,
        layers::TABLE,
        windows::TABLE,
        norms::TABLE,
        recurrent::TABLE,
        attention::TABLE,
        heads::TABLE,
        activation::TABLE,
        constants::TABLE,
        onnx::TABLE,
    ];
    let rows = tables.into_iter().flatten();
    rows.flat_map(|(names, operation)| names.iter().map(|name| (*name, *operation)))
}

#[derive(Clone)]
pub struct Arguments {
    pub positional: Vec<(Value, Place)>,
    pub options: Options,
}

/// One call, as an operation sees it. An argument that the operation leaves unread is an error.
pub struct Site<'a> {
    b: &'a mut Builder,
    positional: &'a [(Value, Place)],
    read: usize,
    options: Options,
    /// What the keys of the parameters that this call owns start with.
    owner: &'a str,
    owns_parameters: bool,
}

impl<'a> Site<'a> {
    pub fn new(b: &'a mut Builder, arguments: &'a Arguments, owner: &'a str) -> Self {
        let (positional, options) = (&arguments.positional, arguments.options.clone());
        Self { b, positional, read: 0, options, owner, owns_parameters: false }
    }

    /// The result, and whether the call owns parameters.
    pub fn apply(mut self, name: &str, operation: Operation) -> Result<(Value, bool)> {
        let result = operation(&mut self).with_context(|| format!("`{name}`"))?;
        if let Some((_, place)) = self.positional.get(self.read) {
            let message = "has no use for this argument; an option needs its name, as in `dim: 1`";
            return Err(place.error(format_args!("`{name}` {message}")));
        }
        self.options.finish(name)?;
        Ok((result, self.owns_parameters))
    }

    /// The next argument, unless there is none or it is `null`.
    fn optional<T: FromValue>(&mut self) -> Result<Option<T>> {
        let Some((value, place)) = self.positional.get(self.read) else { return Ok(None) };
        self.read += 1;
        (*value != Value::Null).then(|| value.to().at(place)).transpose()
    }

    fn next<T: FromValue>(&mut self, role: &str) -> Result<T> {
        self.optional()?.with_context(|| format!("the argument `{role}` is missing"))
    }

    /// The next argument, which must be a tensor of floats.
    fn floats(&mut self, role: &str) -> Result<Operand> {
        let x: Operand = self.next(role)?;
        ensure!(x.dtype.is_float(), "`{role}` must hold floats, but is {x}");
        Ok(x)
    }

    /// The option `dim`, as an axis of `x`.
    fn axis(&mut self, x: &Operand, default: i64) -> Result<usize> {
        let given = self.options.get_with("dim", |axis| resolve_axis(axis, x))?;
        given.map_or_else(|| resolve_axis(default, x), Ok)
    }

    /// A tensor that belongs to this call.
    fn own(&mut self, suffix: &str, parameter: Parameter) -> Result<Operand> {
        self.owns_parameters = true;
        self.b.parameter(&format!("{}.{suffix}", self.owner), parameter)
    }

    fn own_trained(
        &mut self,
        suffix: &str,
        dtype: DType,
        shape: &[usize],
        init: Init,
    ) -> Result<Operand> {
        self.own(suffix, Parameter { dtype, shape: shape.to_vec(), init, role: Role::Parameter })
    }
}

/// Negative axes count from the end.
fn resolve_axis(axis: i64, x: &Operand) -> Result<usize> {
    let rank = x.rank() as i64;
    ensure!((-rank..rank).contains(&axis), "{x} has no axis {axis}");
    Ok(axis.rem_euclid(rank) as usize)
}

fn shared_dtype(operands: &[&Operand]) -> Result<DType> {
    let first = operands[0];
    for other in operands {
        ensure!(other.dtype == first.dtype, "{first} and {other} differ in element type");
    }
    Ok(first.dtype)
}

/// The number that `size` must be for a parameter to be made from it.
pub fn fixed_for_parameter(size: &Size) -> Result<usize> {
    let open = || format!("a parameter's shape must be known, but {size} depends on the inputs");
    size.fixed().with_context(open)
}

/// Fails if no tensor can have `shape`, however small its symbols are.
pub fn check_limits(shape: &[Size]) -> Result<()> {
    element_count(&shape.iter().map(|size| size.factor).collect::<Vec<_>>())?;
    let symbols = Size::product(shape).symbols.len();
    ensure!(symbols <= MAX_RANK, "a shape may hold at most {MAX_RANK} open sizes");
    Ok(())
}
