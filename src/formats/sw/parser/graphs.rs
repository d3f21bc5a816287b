//! The rules for graphs, their statements and types.

use std::collections::HashMap;

use anyhow::Result;

use super::Parser;
use crate::formats::sw::lexer::Token;
use crate::formats::sw::syntax::{
    Expression, GraphDefinition, Input, Kind, Name, Statement, Type, TypeKind,
};
use crate::runtime::tensor::{DType, MAX_RANK};

impl Parser<'_> {
    pub(super) fn graph(&mut self) -> Result<GraphDefinition> {
        let name = self.name()?;
        let inputs =
            if self.sees("(") { self.separated(["(", ")"], Self::formal)? } else { vec![] };
        let returns = self.after("->", Self::declared_type)?;
        let formals = inputs.iter().enumerate().rev().map(|(at, it)| (it.name.text.clone(), at));
        let (mut formals, mut outputs) = (HashMap::from_iter(formals), 0);
        let mut graph = GraphDefinition { name, inputs, returns, statements: vec![] };
        self.braced(|p| {
            let statements = &mut graph.statements;
            match p.one_of(&["input", "param", "node", "output", "@assert", "@check"])? {
                "input" => p.input(&mut graph.inputs, &mut formals)?,
                "param" => statements.push(p.param()?),
                "node" => statements.push(p.node()?),
                "output" => {
                    statements.push(p.output(outputs)?);
                    outputs += 1;
                }
                "@assert" => statements.push(p.claim()?),
                _ => {
                    p.name()?;
                    statements.extend(p.braced(|p| p.expect("assert").and_then(|()| p.claim()))?);
                }
            }
            Ok(())
        })?;
        if outputs == 0 {
            let Name { text, place } = &graph.name;
            return Err(place.error(format_args!("the graph `{text}` has no `output`")));
        }
        Ok(graph)
    }

    pub(super) fn formal(&mut self) -> Result<Input> {
        let name = self.name()?;
        self.expect(":")?;
        Ok(Input {
            name,
            declared: self.declared_type()?,
            in_header: None,
            optional: self.eat("?"),
        })
    }

    /// `formals` has the places of those `inputs` from the header that may be declared once more.
    fn input(
        &mut self,
        inputs: &mut Vec<Input>,
        formals: &mut HashMap<String, usize>,
    ) -> Result<()> {
        let input = self.formal()?;
        match formals.remove(&input.name.text).map(|at| &mut inputs[at]) {
            Some(formal) => {
                formal.in_header = Some(std::mem::replace(&mut formal.declared, input.declared));
                formal.optional |= input.optional;
            }
            None => inputs.push(input),
        }
        self.expect(";")
    }

    fn param(&mut self) -> Result<Statement> {
        let name = self.name()?;
        self.expect(":")?;
        let declared = self.declared_type()?;
        let fields = if self.sees("{") { self.fields()? } else { vec![] };
        self.expect(";")?;
        Ok(Statement::Param { name, declared, fields })
    }

    fn node(&mut self) -> Result<Statement> {
        let name = self.name()?;
        let (mut declared, mut options) = (Vec::new(), Vec::new());
        let (mut op, mut stops_gradient) = (None, false);
        if self.eat(":") && !self.sees("{") && !self.sees(";") {
            declared.push(self.declared_type()?);
        }
        if !self.sees(";") {
            self.braced(|p| {
                if p.eat("@hint") {
                    stops_gradient |= p.hint()?;
                } else if p.eat("output") {
                    p.expect(":")?;
                    declared.push(p.declared_type()?);
                } else {
                    let field = p.pair()?;
                    let place = &field.name.place;
                    match &*field.name.text {
                        "op" if op.is_some() => return Err(place.error("`op` is given twice")),
                        "op" => op = Some(field.value),
                        "input" => p.warnings.add(place, "the `input` of a node has no effect"),
                        _ => options.push(field),
                    }
                }
                p.expect(";")
            })?;
        }
        self.eat(";");
        let missing = || name.place.error(format_args!("the node `{}` has no `op`", name.text));
        let mut op: Expression = op.ok_or_else(missing)?;
        if let Kind::Call(call) | Kind::Repeat { body: call, .. } = &mut op.kind {
            call.named.extend(options);
        } else if let Some(Name { text, place }) = options.first().map(|field| &field.name) {
            return Err(place.error(format_args!("`op` is not a call, so nothing takes `{text}`")));
        }
        Ok(Statement::Node { name, declared, op, stops_gradient })
    }

    /// Whether the hint stops gradients, which is all that a hint can do.
    fn hint(&mut self) -> Result<bool> {
        let Name { text, place } = self.word()?;
        if text != "no_grad" {
            self.warnings.add(&place, format!("`@hint {text}` has no effect"));
        }
        Ok(text == "no_grad")
    }

    fn output(&mut self, position: usize) -> Result<Statement> {
        let label = self.sees_label().then(|| self.name()).transpose()?;
        if label.is_some() {
            self.expect(":")?;
        }
        let value = self.expression()?;
        self.expect(";")?;
        let name = label.unwrap_or_else(|| {
            let text = match &value.kind {
                Kind::Name(bare) => bare.clone(),
                _ => format!("__output_{position}"),
            };
            Name { text, place: value.place.clone() }
        });
        Ok(Statement::Output { name, value })
    }

    fn claim(&mut self) -> Result<Statement> {
        let (condition, message) = (self.expression()?, self.after(",", Self::string)?);
        self.expect(";")?;
        Ok(Statement::Assert { condition, message })
    }

    pub(super) fn declared_type(&mut self) -> Result<Type> {
        let place = self.place();
        Ok(Type { kind: self.nested(Self::type_kind)?, place })
    }

    fn type_kind(&mut self) -> Result<TypeKind> {
        if self.eat("Tensor") {
            self.expect("<")?;
            let axes = self.separated(["[", "]"], |p| {
                if p.eat("?") || p.eat("_") { Ok(None) } else { p.expression().map(Some) }
            })?;
            if axes.len() > MAX_RANK {
                return Err(self
                    .place()
                    .error(format_args!("a type may have {MAX_RANK} axes at most")));
            }
            self.expect(",")?;
            let kind = self.elements(axes);
            let kind = kind.ok_or_else(|| self.expected("an element type, such as `f32`"))?;
            return self.expect(">").map(|()| kind);
        }
        if let Some(scalar) = self.elements(vec![]) {
            return Ok(scalar);
        }
        Ok(match self.peek(0) {
            Token::Int(_) => TypeKind::Tensor(DType::F32, [Some(self.atom()?)].into()),
            Token::Word(_) => TypeKind::Alias(self.name()?.text),
            Token::Symbol("?") => self.expect("?").map(|()| TypeKind::Any)?,
            Token::Symbol("[") => {
                self.separated(["[", "]"], Self::declared_type)?;
                TypeKind::Unsupported("list types")
            }
            Token::Symbol("(") => {
                self.separated(["(", ")"], Self::declared_type)?;
                TypeKind::Unsupported("tuple types")
            }
            _ => return Err(self.expected("a type")),
        })
    }

    /// A tensor with `axes`, if an element type comes next.
    fn elements(&mut self, axes: Vec<Option<Expression>>) -> Option<TypeKind> {
        if self.eat("complex64") || self.eat("complex128") {
            return Some(TypeKind::Unsupported("complex numbers"));
        }
        let dtype = DType::ALL.into_iter().find(|dtype| self.eat(dtype.name()))?;
        Some(TypeKind::Tensor(dtype, axes.into()))
    }
}
