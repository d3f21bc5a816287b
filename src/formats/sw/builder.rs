//! The graph and the parameters, as they are being written.
//!
//! Nodes are written freely, and those that no output needs are dropped at the end. Parameters get
//! their values only then, so a program that is refused has allocated nothing.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::init::Init;
use super::limits::{MAX_NAME_BYTES, MAX_PARAMETER_VALUES};
use super::size::{Size, show};
use super::value::Operand;
use crate::runtime::graph::{Attribute, Graph, Node, Role, SHREW_DOMAIN};
use crate::runtime::tensor::{DType, Scalar, Tensor};

/// A longer description of a symbol would help no reader, and could double at every step.
const MAX_SYMBOL_BYTES: usize = 40;
/// It brought those operators, and gave the others nothing but more types.
const ATTENTION_OPSET: i64 = 23;

pub type Attributes<'a> = &'a [(&'a str, Attribute)];

#[derive(Clone, PartialEq)]
pub struct Parameter {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub init: Init,
    pub role: Role,
}

#[derive(Default)]
pub struct Builder {
    /// The statement being compiled. Nodes are named after it, for profiles and errors.
    pub label: String,
    /// Whether the parameters will never be made.
    pub is_outline: bool,
    nodes: Vec<Node>,
    /// Every name in use, and how often it has been asked for.
    names: HashMap<String, usize>,
    parameters: BTreeMap<String, Parameter>,
    parameter_values: usize,
    /// The i64 scalar that holds each symbol's size.
    symbols: HashMap<String, Operand>,
    shared: HashMap<String, Operand>,
}

impl Builder {
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Takes a name that the program chose: that of an input, an output or a parameter.
    pub fn claim(&mut self, name: &str) -> Result<()> {
        ensure!(self.names.insert(name.into(), 1).is_none(), "the name `{name}` is already in use");
        Ok(())
    }

    fn fresh_name(&mut self, op_type: &str) -> String {
        let mut name = format!("{}:{op_type}", self.label);
        while let Some(uses) = self.names.get_mut(&name) {
            *uses += 1;
            name = format!("{name}_{uses}");
        }
        self.names.insert(name.clone(), 1);
        name
    }

    pub fn node(
        &mut self,
        op_type: &str,
        inputs: &[&Operand],
        attributes: Attributes,
        dtype: DType,
        shape: &[Size],
    ) -> Operand {
        let name = self.fresh_name(op_type);
        let is_ours = ["Assert", "StopGradient"].contains(&op_type);
        self.nodes.push(Node {
            name: name.clone(),
            domain: if is_ours { SHREW_DOMAIN } else { "" }.into(),
            op_type: op_type.into(),
            inputs: inputs.iter().map(|input| input.name.clone()).collect(),
            outputs: vec![name.clone()],
            attributes: attributes.iter().map(|(key, it)| (key.to_string(), it.clone())).collect(),
        });
        Operand { name, dtype, shape: shape.to_vec() }
    }

    /// What `make` gives, or gave an earlier call with the same `description`.
    pub fn shared(
        &mut self,
        description: String,
        make: impl FnOnce(&mut Self) -> Operand,
    ) -> Operand {
        let made = self.shared.get(&description).cloned().unwrap_or_else(|| make(self));
        self.shared.entry(description).or_insert(made).clone()
    }

    /// Gives the last node `count` outputs, of which its result is the one at `index`.
    pub fn make_one_of(&mut self, index: usize, count: usize) {
        let mut outputs = Vec::from_iter((1..count).map(|_| self.fresh_name("unused")));
        let node = self.nodes.last_mut().expect("one was written");
        outputs.insert(index, node.outputs.remove(0));
        node.outputs = outputs;
    }

    /// A node whose result has the type and the shape of its first input.
    pub fn map(&mut self, op_type: &str, inputs: &[&Operand], attributes: Attributes) -> Operand {
        self.node(op_type, inputs, attributes, inputs[0].dtype, &inputs[0].shape)
    }

    pub fn constant(&mut self, value: Tensor) -> Operand {
        let shape: Vec<Size> = value.shape().iter().map(|&size| size.into()).collect();
        let dtype = value.dtype();
        self.node("Constant", &[], &[("value", Attribute::Tensor(value))], dtype, &shape)
    }

    pub fn scalar(&mut self, dtype: DType, value: Scalar) -> Operand {
        self.constant(Tensor::from_scalars(dtype, &[], [value]))
    }

    pub fn float(&mut self, dtype: DType, value: f64) -> Operand {
        self.scalar(dtype, Scalar::Float(value))
    }

    pub fn ints(&mut self, values: &[i64]) -> Operand {
        self.constant(Tensor::new(&[values.len()], values.to_vec()))
    }

    pub fn cast(&mut self, x: &Operand, dtype: DType) -> Operand {
        if x.dtype == dtype {
            return x.clone();
        }
        self.node(
            "Cast",
            &[x],
            &[("to", Attribute::Int(dtype.onnx_code().into()))],
            dtype,
            &x.shape,
        )
    }

    /// Stops a run whose inputs make `condition` false.
    pub fn assert(&mut self, condition: &Operand, message: String) {
        self.map("Assert", &[condition], &[("message", Attribute::String(message))]);
    }

    /// Makes the i64 scalar `value` a symbol. Equal descriptions must mean equal values.
    pub fn symbol(&mut self, description: Option<&str>, value: Operand) -> Size {
        let name = description.map_or_else(|| format!("?{}", self.symbols.len()), String::from);
        self.symbols.entry(name.clone()).or_insert(value);
        Size::symbol(&name)
    }

    /// A symbol for a value computed from others, as `formula` says.
    pub fn derived_symbol(&mut self, formula: &str, value: Operand) -> Size {
        self.symbol(Some(formula).filter(|text| text.len() <= MAX_SYMBOL_BYTES), value)
    }

    /// The i64 scalar that holds the size of an axis of `x`.
    pub fn measure(&mut self, x: &Operand, axis: usize) -> Operand {
        let axis = axis as i64;
        let bounds = [("start", Attribute::Int(axis)), ("end", Attribute::Int(axis + 1))];
        let sizes = self.node("Shape", &[x], &bounds, DType::I64, &[1.into()]);
        self.node("Squeeze", &[&sizes], &[], DType::I64, &[])
    }

    /// The i64 scalar that holds `size`.
    pub fn size(&mut self, size: &Size) -> Operand {
        let factor = self.scalar(DType::I64, Scalar::Int(size.factor as i128));
        let mut terms: Vec<Operand> =
            size.symbols.iter().map(|s| self.symbols[s].clone()).collect();
        let first = if size.factor == 1 { terms.pop().unwrap_or(factor) } else { factor };
        terms.iter().fold(first, |product, term| self.map("Mul", &[&product, term], &[]))
    }

    /// A key that is declared again names the same parameter: that is how calls share them.
    pub fn parameter(&mut self, key: &str, parameter: Parameter) -> Result<Operand> {
        let shape = parameter.shape.iter().map(|&size| size.into()).collect();
        let operand = Operand { name: key.into(), dtype: parameter.dtype, shape };
        if let Some(earlier) = self.parameters.get(key) {
            let (dtype, shape) = (earlier.dtype, show(&earlier.shape));
            ensure!(
                *earlier == parameter,
                "`{key}` is already a parameter, {dtype} {shape}, that differs from this {operand} \
                 in type, `init` or `frozen`; a call with a `scope` has parameters of its own"
            );
            return Ok(operand);
        }
        let length = 1..=MAX_NAME_BYTES;
        ensure!(length.contains(&key.len()), "a key must have 1 to {MAX_NAME_BYTES} characters");
        let total = self.parameter_values.checked_add(Size::product(&operand.shape).factor);
        self.parameter_values = total
            .filter(|&it| it <= MAX_PARAMETER_VALUES || self.is_outline)
            .with_context(|| {
            format!("with {operand}, the parameters hold over {MAX_PARAMETER_VALUES} values")
        })?;
        self.claim(key)?;
        self.parameters.insert(key.into(), parameter);
        Ok(operand)
    }

    /// `value` under the name of an output.
    pub fn output(&mut self, name: &str, value: &Operand) -> Result<Operand> {
        if value.name != name {
            self.claim(name)?;
            self.nodes.push(Node {
                name: name.into(),
                op_type: "Identity".into(),
                inputs: vec![value.name.clone()],
                outputs: vec![name.into()],
                ..Node::default()
            });
        }
        Ok(Operand { name: name.into(), ..value.clone() })
    }

    /// Gives `graph`, which has its inputs and outputs, the nodes that they need, and returns the parameters.
    pub fn finish(self, graph: &mut Graph) -> BTreeMap<String, Parameter> {
        let mut needed: HashSet<String> = graph.outputs.iter().map(|it| it.name.clone()).collect();
        for node in self.nodes.into_iter().rev() {
            if node.outputs.iter().any(|it| needed.contains(it)) || node.op_type == "Assert" {
                needed.extend(node.inputs.iter().cloned());
                graph.nodes.push(node);
            }
        }
        graph.nodes.reverse();
        if graph.nodes.iter().any(|it| ["Attention", "RotaryEmbedding"].contains(&&*it.op_type)) {
            graph.opsets.0.insert(String::new(), ATTENTION_OPSET);
        }
        self.parameters.into_iter().filter(|(key, _)| needed.contains(key)).collect()
    }
}
