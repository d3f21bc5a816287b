//! Evaluates expressions.

use anyhow::{Context, Result, bail, ensure};

use super::{Compiler, Frame};
use crate::formats::sw::limits::MAX_DEPTH;
use crate::formats::sw::operations::check_limits;
use crate::formats::sw::place::At;
use crate::formats::sw::syntax::{Expression, Kind, Link, Statement};
use crate::formats::sw::value::{Operand, Value};
use crate::formats::wording::suggestion;
use crate::runtime::tensor::DType;

/// What is known of a condition on constants and dimensions.
pub enum Condition {
    Settled(bool),
    /// A bool scalar, known once the shapes of the inputs are.
    Open(Operand),
}

impl Compiler {
    pub(super) fn evaluate(&mut self, frame: &mut Frame, expression: &Expression) -> Result<Value> {
        self.depth += 1;
        let value = self.value_of(frame, &expression.kind).and_then(within_limits);
        self.depth -= 1;
        value.at(&expression.place)
    }

    fn value_of(&mut self, frame: &mut Frame, kind: &Kind) -> Result<Value> {
        self.spend(1)?;
        ensure!(self.depth <= MAX_DEPTH, "calls and expressions are nested over {MAX_DEPTH} deep");
        match kind {
            Kind::Literal(value) => Ok(value.clone()),
            Kind::Name(name) => self.named(frame, name),
            Kind::List(items) => {
                let values = items.iter().map(|item| self.evaluate(frame, item));
                Value::list(values.collect::<Result<_>>()?)
            }
            Kind::Negate(x) => self.evaluate(frame, x).and_then(|x| self.b.negate(&x)),
            Kind::Not(x) => self.evaluate(frame, x).and_then(|x| self.b.not(&x)),
            Kind::Chain(first, links) => self.chain(frame, first, links),
            Kind::Call(call) => self.call(frame, call),
            Kind::Repeat { count, body } => self.repeat(frame, count, body),
            Kind::If { condition, then, otherwise } => {
                let otherwise = otherwise.as_ref().context("this `if` needs an `else`")?;
                self.choose(frame, condition, [then, otherwise])
            }
            Kind::Dictionary(_) => bail!("a dictionary is not supported here"),
            Kind::Unsupported(what) => bail!("{what} not supported"),
        }
    }

    fn named(&mut self, frame: &mut Frame, name: &str) -> Result<Value> {
        frame.read.insert(name.into());
        let outer = || self.entry_sizes.get(name).cloned().map(Value::from);
        let round = frame.round.filter(|_| name == "round").map(|it| Value::Int(it as i64));
        if let Some(value) = frame.look_up(name).or_else(outer).or(round) {
            return Ok(value);
        }
        let Some(graph) = frame.graph else { return Ok(Value::String(name.into())) };
        let mut declared = graph.statements.iter().filter_map(Statement::declares);
        ensure!(declared.all(|it| it.text != name), "`{name}` is used before it is declared");
        let known = frame.locals.keys().chain(frame.module.constants.keys());
        bail!("unknown name `{name}`{}", suggestion(name, known.chain(frame.sizes.keys())))
    }

    fn chain(&mut self, frame: &mut Frame, first: &Expression, links: &[Link]) -> Result<Value> {
        links.iter().try_fold(self.evaluate(frame, first)?, |left, link| {
            let right = self.evaluate(frame, &link.operand)?;
            self.b.binary(link.operator, &left, &right).and_then(within_limits).at(&link.place)
        })
    }

    pub(super) fn condition(&mut self, frame: &mut Frame, test: &Expression) -> Result<Condition> {
        let value = self.evaluate(frame, test)?;
        match (value.scalar(), &value) {
            (Some(known), _) => Ok(Condition::Settled(known.is_true())),
            (_, Value::Size(_) | Value::Deferred(_)) => {
                self.b.operand(&value, DType::Bool).map(Condition::Open)
            }
            _ => Err(value.is_not("a condition on constants and dimensions")).at(&test.place),
        }
    }

    fn choose(
        &mut self,
        frame: &mut Frame,
        condition: &Expression,
        [then, otherwise]: [&Expression; 2],
    ) -> Result<Value> {
        let holds = match self.condition(frame, condition)? {
            Condition::Settled(true) => return self.evaluate(frame, then),
            Condition::Settled(false) => return self.evaluate(frame, otherwise),
            Condition::Open(holds) => holds,
        };
        match (self.evaluate(frame, then)?, self.evaluate(frame, otherwise)?) {
            (Value::Tensor(a), Value::Tensor(b)) if (a.dtype, &a.shape) == (b.dtype, &b.shape) => {
                Ok(Value::Tensor(self.b.node("Where", &[&holds, &a, &b], &[], a.dtype, &a.shape)))
            }
            (a, b) => bail!(
                "the condition depends on the sizes of the inputs, so the branches must be \
                 tensors of one type, but are {a} and {b}"
            ),
        }
    }
}

pub(super) fn within_limits(value: Value) -> Result<Value> {
    if let Value::Tensor(tensor) = &value {
        check_limits(&tensor.shape)?;
    }
    Ok(value)
}
