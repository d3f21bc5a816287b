//! Calls of operations and of graphs, made once or repeated.

use anyhow::{Context, Result, bail, ensure};

use super::expressions::within_limits;
use super::{Compiler, Frame};
use crate::formats::sw::limits::{MAX_NAME_BYTES, MAX_ROUNDS};
use crate::formats::sw::module::Module;
use crate::formats::sw::operations::{self, Arguments, Operation, Site};
use crate::formats::sw::place::{At, repeated};
use crate::formats::sw::syntax::{Call, Expression, GraphDefinition, Name};
use crate::formats::sw::value::Value;
use crate::formats::wording::suggestion;

enum Callee<'a> {
    Operation(Operation),
    Graph(&'a Module, &'a GraphDefinition),
}

impl Compiler {
    pub(super) fn call(&mut self, frame: &mut Frame, call: &Call) -> Result<Value> {
        self.call_in_rounds(frame, call, [None])
    }

    pub(super) fn repeat(
        &mut self,
        frame: &mut Frame,
        count: &Expression,
        body: &Call,
    ) -> Result<Value> {
        ensure!(frame.graph.is_some(), "only a graph can use `repeat`");
        let rounds: usize = self.evaluate(frame, count)?.to().at(&count.place)?;
        ensure!(rounds <= MAX_ROUNDS, "`repeat` may have at most {MAX_ROUNDS} rounds");
        self.call_in_rounds(frame, body, (0..rounds).map(Some))
    }

    /// Each result replaces the first argument. A plain call is one round without a number.
    fn call_in_rounds(
        &mut self,
        frame: &mut Frame,
        call: &Call,
        rounds: impl IntoIterator<Item = Option<usize>>,
    ) -> Result<Value> {
        let callee = resolve(frame.module, call).at(&call.name.place)?;
        let mut arguments = self.arguments(frame, call)?;
        let mut result = arguments.positional.first().map_or(Value::Null, |it| it.0.clone());
        let owners_before = frame.owners;
        for round in rounds {
            if let Some((first, _)) = arguments.positional.first_mut() {
                *first = result;
            }
            let outcome = self.spend(1 + arguments.positional.len()).and_then(|()| match callee {
                Callee::Graph(module, graph) => {
                    self.call_graph(frame, module, graph, &arguments, round)
                }
                Callee::Operation(operation) => {
                    let (mut arguments, mut owner) =
                        (arguments.clone(), owner(frame, owners_before, round));
                    if arguments.options.place("scope").is_some() {
                        let given = arguments.options.get_with("scope", |it: String| {
                            scope(frame, &it, round.or(frame.round))
                        })?;
                        owner = given.unwrap_or_default().trim_end_matches('.').into();
                    }
                    let site = Site::new(&mut self.b, &arguments, &owner);
                    let (value, owns_parameters) = site.apply(&call.name.text, operation)?;
                    frame.owners = owners_before + usize::from(owns_parameters);
                    let is_constant = value.scalar().is_some();
                    ensure!(frame.graph.is_some() || is_constant, value.is_not("a constant"));
                    within_limits(value)
                }
            });
            result = outcome.at(&call.name.place)?;
        }
        Ok(result)
    }

    fn arguments(&mut self, frame: &mut Frame, call: &Call) -> Result<Arguments> {
        let positional = (call.positional.iter())
            .map(|argument| Ok((self.evaluate(frame, argument)?, argument.place.clone())));
        let positional = positional.collect::<Result<_>>()?;
        Ok(Arguments { positional, options: self.options(frame, &call.named)? })
    }

    fn call_graph(
        &mut self,
        caller: &Frame,
        module: &Module,
        graph: &GraphDefinition,
        arguments: &Arguments,
        round: Option<usize>,
    ) -> Result<Value> {
        let (name, mut options) = (&graph.name.text, arguments.options.clone());
        ensure!(caller.graph.is_some(), "only a graph can call the graph `{name}`");
        self.spend(graph.inputs.len())?;
        let mut frame = Frame::new(module, Some(graph));
        frame.round = round.or(caller.round);
        let scope = options.get_with("scope", |it: String| scope(caller, &it, frame.round))?;
        options.finish(name)?;
        frame.prefix = scope.clone().unwrap_or_else(|| format!("{}{}", caller.scope, frame.prefix));
        frame.scope = scope.unwrap_or_else(|| caller.scope.clone());

        let (takes, given) = (graph.inputs.len(), arguments.positional.len());
        ensure!(given <= takes, "`{name}` has {takes} inputs, but is given {given} arguments");
        for (index, input) in graph.inputs.iter().enumerate() {
            match arguments.positional.get(index).filter(|(value, _)| *value != Value::Null) {
                Some((value, place)) => self.bind(&mut frame, input, value.clone()).at(place)?,
                None if input.optional => frame.define(&input.name, Value::Null)?,
                None => bail!("`{name}` needs its input `{}`", input.name.text),
            }
        }
        let label = self.b.label.clone();
        let mut outputs = self.run(&mut frame, graph)?;
        self.b.label = label;
        Ok(outputs.swap_remove(0).1)
    }
}

fn resolve<'a>(mut module: &'a Module, call: &Call) -> Result<Callee<'a>> {
    for Name { text, place } in &call.path {
        let import = module.imports.get(text).ok_or_else(|| {
            let hint = suggestion(text, module.imports.keys());
            place.error(format_args!("no import is named `{text}`{hint}"))
        })?;
        module = import.as_ref().map_err(repeated)?;
    }
    let name = &call.name.text;
    let is_free = |name: &str| {
        !(operations::GIVING_WAY.contains(&name) && module.syntax.graphs.contains_key(name))
    };
    let built_in = || operations::all().filter(|it| call.path.is_empty() && is_free(it.0));
    if let Some((_, operation)) = built_in().find(|(known, _)| known == name) {
        return Ok(Callee::Operation(operation));
    }
    if let Some(graph) = module.syntax.graphs.get(name) {
        return Ok(Callee::Graph(module, graph));
    }
    let is_custom = module.syntax.custom_ops.iter().any(|custom| custom.text == *name);
    ensure!(!is_custom, "`{name}` is a `@custom_op`, which shrew cannot run; write it as a graph");
    let graphs = module.syntax.graphs.keys().map(String::as_str);
    let hint = suggestion(name, built_in().map(|(known, _)| known).chain(graphs));
    bail!("no operation or graph is named `{name}`{hint}")
}

/// What the keys of a call's own parameters start with, as in `Net/stack#2.0`.
fn owner(frame: &Frame, owners_before: usize, round: Option<usize>) -> String {
    let ordinal = if owners_before > 0 { format!("#{}", owners_before + 1) } else { String::new() };
    let round = round.map(|round| format!(".{round}")).unwrap_or_default();
    format!("{}{}{ordinal}{round}", frame.prefix, frame.statement)
}

fn scope(caller: &Frame, pattern: &str, round: Option<usize>) -> Result<String> {
    let mut scope = format!("{}{pattern}.", caller.scope);
    ensure!(!pattern.is_empty(), "it is empty");
    ensure!(scope.len() <= MAX_NAME_BYTES, "a key may have at most {MAX_NAME_BYTES} characters");
    if pattern.contains("{i}") {
        scope =
            scope.replace("{i}", &round.context("`{i}` needs a `repeat` around it")?.to_string());
    }
    Ok(scope)
}
