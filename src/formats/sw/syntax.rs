//! A file as the parser leaves it: nothing is evaluated, and no name is looked up.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::place::Place;
use super::value::Value;
use crate::formats::wording::suggestion;
use crate::runtime::tensor::DType;

#[derive(Default)]
pub struct Syntax {
    pub imports: Vec<Import>,
    pub description: Vec<Field>,
    pub config: Vec<Field>,
    pub aliases: BTreeMap<String, Type>,
    pub graphs: BTreeMap<String, GraphDefinition>,
    pub custom_ops: Vec<Name>,
    pub training: Option<Block>,
    pub inference: Option<Block>,
}

#[derive(Clone)]
pub struct Name {
    pub text: String,
    pub place: Place,
}

pub struct Import {
    pub path: String,
    pub alias: Name,
}

pub struct Field {
    pub name: Name,
    pub value: Expression,
}

/// `@training` or `@inference`. A group of settings is a field whose value is a dictionary.
pub struct Block {
    pub place: Place,
    pub fields: Vec<Field>,
}

pub struct GraphDefinition {
    pub name: Name,
    /// Those of the header, then those of the `input` statements.
    pub inputs: Vec<Input>,
    pub returns: Option<Type>,
    pub statements: Vec<Statement>,
}

pub struct Input {
    pub name: Name,
    pub declared: Type,
    /// The header's type, when an `input` statement declares the input again.
    pub in_header: Option<Type>,
    pub optional: bool,
}

pub enum Statement {
    Param { name: Name, declared: Type, fields: Vec<Field> },
    Node { name: Name, declared: Vec<Type>, op: Expression, stops_gradient: bool },
    Output { name: Name, value: Expression },
    Assert { condition: Expression, message: Option<String> },
}

#[derive(Clone)]
pub struct Type {
    pub kind: TypeKind,
    pub place: Place,
}

#[derive(Clone)]
pub enum TypeKind {
    /// An axis without an expression has any size.
    Tensor(DType, Arc<[Option<Expression>]>),
    Any,
    Alias(String),
    /// In the grammar, but without a meaning.
    Unsupported(&'static str),
}

pub struct Expression {
    pub kind: Kind,
    pub place: Place,
}

pub enum Kind {
    Literal(Value),
    Name(String),
    List(Vec<Expression>),
    Dictionary(Vec<Field>),
    Negate(Box<Expression>),
    Not(Box<Expression>),
    /// Operators applied from left to right. Being flat, a long sum needs no deep recursion.
    Chain(Box<Expression>, Vec<Link>),
    Call(Call),
    Repeat {
        count: Box<Expression>,
        body: Call,
    },
    If {
        condition: Box<Expression>,
        then: Box<Expression>,
        otherwise: Option<Box<Expression>>,
    },
    /// In the grammar, but without a meaning.
    Unsupported(&'static str),
}

pub struct Link {
    pub operator: &'static str,
    pub place: Place,
    pub operand: Expression,
}

pub struct Call {
    /// The aliases of the imports that lead to `name`.
    pub path: Vec<Name>,
    pub name: Name,
    pub positional: Vec<Expression>,
    pub named: Vec<Field>,
}

impl Syntax {
    /// The type that an alias stands for, or else `declared` itself.
    pub fn resolve<'a>(&'a self, declared: &'a Type) -> Result<&'a Type> {
        let TypeKind::Alias(alias) = &declared.kind else { return Ok(declared) };
        self.aliases.get(alias).ok_or_else(|| {
            let known = self.aliases.keys().map(String::as_str).chain(["Tensor"]);
            let hint = suggestion(alias, known.chain(DType::ALL.map(DType::name)));
            declared.place.error(format_args!("unknown type `{alias}`{hint}"))
        })
    }
}

impl Statement {
    /// The name that later statements know this one's value by.
    pub fn declares(&self) -> Option<&Name> {
        match self {
            Self::Param { name, .. } | Self::Node { name, .. } => Some(name),
            Self::Output { .. } | Self::Assert { .. } => None,
        }
    }
}

impl Block {
    pub fn field(&self, key: &str) -> Result<Option<&Field>> {
        let mut found = self.fields.iter().filter(|field| field.name.text == key);
        match (found.next(), found.next()) {
            (_, Some(again)) => Err(again.name.place.error(format_args!("`{key}` is given twice"))),
            (first, None) => Ok(first),
        }
    }
}
