//! What an expression evaluates to, and the conversions that operations and settings ask for.

use std::fmt;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use serde_json::Value as Json;

use super::limits::MAX_LIST_ITEMS;
use super::size::{Size, show};
use crate::runtime::graph::ValueInfo;
use crate::runtime::tensor::{DType, Scalar};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Also an optional input or a parameter that is left out.
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    String(Arc<str>),
    List(Arc<[Value]>),
    /// An integer that depends on symbols.
    Size(Size),
    /// An f64 or a bool that depends on symbols, but on no tensor's elements.
    Deferred(Operand),
    Tensor(Operand),
}

/// A value of the graph being built.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Size>,
}

impl Operand {
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn info(&self) -> ValueInfo {
        let shape = self.shape.iter().map(Size::to_dim).collect();
        ValueInfo { name: self.name.clone(), dtype: self.dtype, shape: Some(shape) }
    }
}

impl Value {
    pub fn list(items: Vec<Self>) -> Result<Self> {
        let list = Self::List(items.into());
        ensure!(list.items() <= MAX_LIST_ITEMS, "a list may hold at most {MAX_LIST_ITEMS} items");
        Ok(list)
    }

    /// What the language has no value for stands as its text.
    pub fn from_json(json: &Json) -> Self {
        let other = || Self::String(json.to_string().into());
        match json {
            Json::Null => Self::Null,
            Json::Bool(it) => Self::Bool(*it),
            Json::Number(it) => {
                it.as_i64().map(Self::Int).or(it.as_f64().map(Self::Float)).unwrap_or_else(other)
            }
            Json::String(it) => Self::String(it.as_str().into()),
            Json::Array(items) => {
                Self::list(items.iter().map(Self::from_json).collect()).unwrap_or_else(|_| other())
            }
            Json::Object(_) => other(),
        }
    }

    /// Null unless it is a constant.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Bool(it) => (*it).into(),
            Self::Int(it) => (*it).into(),
            Self::Float(it) => (*it).into(),
            Self::String(it) => (**it).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            _ => Json::Null,
        }
    }

    fn items(&self) -> usize {
        let Self::List(items) = self else { return 0 };
        items.iter().map(|item| 1 + item.items()).sum()
    }

    pub fn to<T: FromValue>(&self) -> Result<T> {
        T::from_value(self)
    }

    /// A number or a truth value that is known now.
    pub fn scalar(&self) -> Option<Scalar> {
        match *self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(Scalar::Int(value.into())),
            Self::Float(value) => Some(Scalar::Float(value)),
            _ => None,
        }
    }

    pub fn is_not(&self, wanted: &str) -> Error {
        anyhow!("expected {wanted}, found {self}")
    }
}

impl From<Size> for Value {
    fn from(size: Size) -> Self {
        size.fixed().map_or(Self::Size(size), |fixed| Self::Int(fixed as i64))
    }
}

impl From<&Operand> for Value {
    fn from(operand: &Operand) -> Self {
        Self::Tensor(operand.clone())
    }
}

pub trait FromValue: Sized {
    fn from_value(value: &Value) -> Result<Self>;
}

macro_rules! conversions {
    ($($type:ty, $wanted:literal: $($pattern:pat => $result:expr),+;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self> {
                match value {
                    $($pattern => Ok($result),)+
                    _ => Err(value.is_not($wanted)),
                }
            }
        }
    )*};
}

conversions! {
    bool, "`true` or `false`": Value::Bool(value) => *value;
    i64, "a constant integer": Value::Int(value) => *value;
    usize, "a constant integer of 0 or more": Value::Int(value @ 0..) => *value as usize;
    f64, "a constant number": Value::Float(value) => *value, Value::Int(value) => *value as f64;
    String, "a string": Value::String(text) => text.to_string();
    Size, "a size of 1 or more":
        Value::Int(value @ 1..) => (*value as usize).into(), Value::Size(size) => size.clone();
    Operand, "a tensor": Value::Tensor(operand) => operand.clone();
}

impl FromValue for Value {
    fn from_value(value: &Value) -> Result<Self> {
        Ok(value.clone())
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::List(items) = value else { return Err(value.is_not("a list")) };
        items.iter().map(T::from_value).collect()
    }
}

/// As in `f32 [N, 10]`.
impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.dtype, show(&self.shape))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::String(text) => write!(f, "{text:?}"),
            Self::List(items) => write!(f, "a list of {}", items.len()),
            Self::Size(size) => write!(f, "{size}"),
            Self::Deferred(_) => f.write_str("a value that depends on the sizes of the inputs"),
            Self::Tensor(operand) => write!(f, "{operand}"),
        }
    }
}
