//! Runs the statements of a graph.

use anyhow::{Result, bail, ensure};

use super::expressions::Condition;
use super::{Compiler, Frame};
use crate::formats::sw::builder::Parameter;
use crate::formats::sw::init::Init;
use crate::formats::sw::place::At;
use crate::formats::sw::syntax::{Expression, Field, GraphDefinition, Name, Statement, Type};
use crate::formats::sw::value::Value;
use crate::runtime::graph::Role;

impl Compiler {
    /// Runs a graph whose inputs are bound, and returns its outputs: one or more.
    pub(super) fn run(
        &mut self,
        frame: &mut Frame,
        graph: &GraphDefinition,
    ) -> Result<Vec<(Name, Value)>> {
        let name = format!("{}{}", frame.module.prefix, graph.name.text);
        ensure!(!self.running.contains(&name), "`{name}` calls itself, which is not allowed");
        self.called.insert(name.clone());
        self.running.push(name);
        let mut outputs = Vec::new();
        for statement in &graph.statements {
            match statement {
                Statement::Param { name, declared, fields } => {
                    let value = self.param(frame, name, declared, fields).at(&name.place)?;
                    frame.define(name, value)?;
                }
                Statement::Node { name, declared, op, stops_gradient } => {
                    let mut value = self.evaluate_as(frame, name, op)?;
                    self.spend(declared.len()).at(&name.place)?;
                    for declared in declared {
                        value = self.conform(frame, name, declared, value).at(&declared.place)?;
                    }
                    if let (Value::Tensor(x), true) = (&value, stops_gradient) {
                        value = Value::Tensor(self.b.map("StopGradient", &[x], &[]));
                    }
                    frame.define(name, value)?;
                }
                Statement::Output { name, value } => {
                    outputs.push((name.clone(), self.evaluate_as(frame, name, value)?));
                }
                Statement::Assert { condition, message } => {
                    self.assert(frame, condition, message.as_deref()).at(&condition.place)?;
                }
            }
        }
        if let Some(declared) = &graph.returns {
            self.compare_with_header(frame, graph, declared, &outputs[0].1)?;
        }
        self.running.pop();
        self.warn_of_unused(frame, graph);
        Ok(outputs)
    }

    /// Evaluates the statement `name`, after which its nodes and its parameters are named.
    fn evaluate_as(&mut self, frame: &mut Frame, name: &Name, op: &Expression) -> Result<Value> {
        (frame.statement, frame.owners) = (name.text.clone(), 0);
        let path = if self.running.len() > 1 { &frame.prefix } else { "" };
        self.b.label = format!("{path}{}", name.text);
        self.evaluate(frame, op)
    }

    fn param(
        &mut self,
        frame: &mut Frame,
        name: &Name,
        declared: &Type,
        fields: &[Field],
    ) -> Result<Value> {
        self.spend(1)?;
        let mut options = self.options(frame, fields)?;
        if options.get("when")? == Some(false) {
            return Ok(Value::Null);
        }
        let (dtype, shape) = self.parameter_type(frame, declared)?;
        let init = options.get_with("init", |text: String| {
            let init = Init::parse(&text, &shape)?;
            ensure!(dtype.is_float() || matches!(init, Init::Fill(_)), "{text:?} needs floats");
            Ok(init)
        })?;
        let is_frozen = options.get("frozen")?.unwrap_or(false);
        if !is_frozen && !dtype.is_float() {
            let message = format!("`{}` does not hold floats, so it is not trained", name.text);
            self.warnings.add(&name.place, message);
        }
        let key = match options.get::<String>("key")? {
            Some(key) => format!("{}{key}", frame.scope),
            None => format!("{}{}", frame.prefix, name.text),
        };
        if let (Some(_), Some(place)) = (options.get::<Value>("device")?, options.place("device")) {
            self.warnings.add(place, "the `device` of a parameter has no effect");
        }
        options.finish("param")?;
        let role = if dtype.is_float() && !is_frozen { Role::Parameter } else { Role::Constant };
        let init = init.unwrap_or(Init::Fill(0.0));
        self.b.parameter(&key, Parameter { dtype, shape, init, role }).map(Value::Tensor)
    }

    fn assert(
        &mut self,
        frame: &mut Frame,
        claim: &Expression,
        message: Option<&str>,
    ) -> Result<()> {
        self.b.label = "assert".into();
        let message = message.unwrap_or("an assertion is false");
        match self.condition(frame, claim)? {
            Condition::Settled(true) => {}
            Condition::Settled(false) => bail!("{message}"),
            Condition::Open(holds) => self.b.assert(&holds, message.into()),
        }
        Ok(())
    }

    fn warn_of_unused(&mut self, frame: &Frame, graph: &GraphDefinition) {
        let inputs = graph.inputs.iter().map(|input| &input.name);
        let declared = inputs.chain(graph.statements.iter().filter_map(Statement::declares));
        for Name { text, place } in declared.filter(|name| !frame.read.contains(&name.text)) {
            if frame.locals[text] != Value::Null {
                self.warnings
                    .add(place, format!("`{text}` is never used in `{}`", graph.name.text));
            }
        }
    }
}
