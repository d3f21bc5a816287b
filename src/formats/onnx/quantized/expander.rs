//! The nodes and the plain tensors that stand for one quantized tensor.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::added;
use crate::formats::onnx::rows::Rows;
use crate::model::{Entries, Entry, Scaling, Scheme, Stored};
use crate::runtime::graph::{Attribute, Graph, MICROSOFT_DOMAIN, Node};
use crate::runtime::tensor::{DType, Tensor};

fn ints<const N: usize>(pairs: [(&str, usize); N]) -> BTreeMap<String, Attribute> {
    pairs.into_iter().map(|(name, it)| (name.into(), Attribute::Int(it as i64))).collect()
}

/// Writes the nodes and tensors for one entry.
pub struct Expander<'a> {
    name: &'a str,
    entry: &'a Entry,
    opset: i64,
    nodes: &'a mut Vec<Node>,
    entries: &'a mut Entries,
    has_computed_codes: bool,
}

impl<'a> Expander<'a> {
    pub fn new(
        (name, entry): (&'a str, &'a Entry),
        opset: i64,
        (nodes, entries): (&'a mut Vec<Node>, &'a mut Entries),
    ) -> Self {
        Self { name, entry, opset, nodes, entries, has_computed_codes: false }
    }

    fn tensor(&mut self, what: &str, entry: Entry) -> String {
        self.entries.insert(added(self.name, what), entry);
        added(self.name, what)
    }

    fn sizes(&mut self, what: &str, sizes: &[usize]) -> String {
        self.tensor(
            what,
            Entry::of(Tensor::new(&[sizes.len()], sizes.iter().map(|&it| it as i64).collect())),
        )
    }

    /// `operator` may start with its domain.
    fn node(
        &mut self,
        what: &str,
        operator: &str,
        inputs: &[String],
        attributes: BTreeMap<String, Attribute>,
    ) -> String {
        let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", operator));
        let (inputs, outputs) = (inputs.into(), vec![added(self.name, what)]);
        self.nodes.push(Node {
            name: String::new(),
            domain: domain.into(),
            op_type: op_type.into(),
            inputs,
            outputs,
            attributes,
        });
        added(self.name, what)
    }

    fn reshape(&mut self, what: &str, x: &str, shape: &[usize]) -> String {
        let shape = self.sizes(&format!("{what} shape"), shape);
        self.node(what, "Reshape", &[x.into(), shape], ints([]))
    }

    fn cast(&mut self, what: &str, x: String, [from, to]: [DType; 2]) -> String {
        if from == to {
            x
        } else {
            self.node(what, "Cast", &[x], ints([("to", to.onnx_code() as usize)]))
        }
    }

    /// For bytes with a scale per channel, or one for all.
    pub fn dequantize(&mut self, scaling: &Scaling) -> Result<String> {
        let (code, shape) = (self.entry.encoding.code, &self.entry.shape);
        let (grid, [first, second, third]) =
            (scaling.scheme.scales_shape(shape), [(); 3].map(|()| self.entry.clone()));
        self.entries.insert(
            self.name.into(),
            Entry::new(code, shape, move || Ok(first.encoded()?.codes.into()))?,
        );
        let scales = Entry::new(scaling.scale, &grid, move || Ok(second.encoded()?.scales.into()))?;
        let count = scales.count();
        let zeros = Entry::new(DType::I32, &grid, move || {
            let stored = third.encoded()?.zero_points;
            Ok(if stored.is_empty() { vec![0; 4 * count].into() } else { stored }.into())
        })?;
        let mut zeros = zeros.converted(code.dtype());
        zeros.dtype = code.dtype();
        let inputs = [self.name.into(), self.tensor("scale", scales), self.tensor("zero", zeros)];
        let axis = if let Scheme::Channel { axis } = scaling.scheme {
            ints([("axis", axis)])
        } else {
            ints([])
        };
        let operator =
            if self.opset < 13 { "com.microsoft.DequantizeLinear" } else { "DequantizeLinear" };
        let floats = self.node("f32", operator, &inputs, axis);
        Ok(self.cast("floats", floats, [DType::F32, self.entry.dtype]))
    }

    fn scales_type(&self) -> DType {
        if self.entry.dtype == DType::F16 { DType::F16 } else { DType::F32 }
    }

    /// The codes, a scale for every block, and any zero points.
    pub fn blocks(&mut self, rows: &Rows) -> Result<Vec<String>> {
        let (codes, scales, zeros) = rows.split(self.entry)?;
        self.entries.insert(self.name.into(), codes);
        let (mut dtype, mut scales) = (scales.dtype, self.tensor("scale", scales));
        if rows.scales != [rows.count, rows.blocks] {
            // ONNX Runtime repeats no halves as it loads.
            scales = self.cast("wide", scales, [dtype, DType::F32]);
            let repeats = self.sizes("repeats", &[rows.count / rows.scales[0], rows.blocks]);
            (dtype, scales) =
                (DType::F32, self.node("scales", "Tile", &[scales, repeats], ints([])));
        }
        scales = self.cast("cast", scales, [dtype, self.scales_type()]);
        Ok([self.name.into(), scales]
            .into_iter()
            .chain(zeros.map(|it| self.tensor("zero", it)))
            .collect())
    }

    /// The whole tensor, as the one row of a table.
    pub fn decode(&mut self, rows: &Rows, parts: &[String]) -> String {
        let widths = [
            ("all codes", rows.row_bytes()),
            ("all scales", rows.blocks),
            ("all zeros", rows.zeros_bytes()),
        ];
        let mut inputs = Vec::from_iter(
            parts
                .iter()
                .zip(widths)
                .map(|(it, (what, width))| self.reshape(what, it, &[1, rows.count, width])),
        );
        inputs.insert(1, self.tensor("first", Entry::of(Tensor::new(&[], vec![0_i64]))));
        let mut x = self.node(
            "rows",
            "com.microsoft.GatherBlockQuantized",
            &inputs,
            gather_attributes(rows, 2),
        );
        if rows.length < rows.blocks * rows.block {
            let ends = [("starts", [0, 0]), ("ends", [rows.count, rows.length])];
            x = match self.opset {
                ..10 => self.node(
                    "cut",
                    "Slice",
                    &[x],
                    ends.map(|(name, it)| {
                        (name.into(), Attribute::Ints(it.map(|it| it as i64).into()))
                    })
                    .into(),
                ),
                _ => {
                    let [starts, ends] = ends.map(|(what, it)| self.sizes(what, &it));
                    self.node("cut", "Slice", &[x, starts, ends], ints([]))
                }
            };
        }
        x = self.reshape(
            "shaped",
            &x,
            &Vec::from_iter(rows.order.iter().map(|&it| self.entry.shape[it])),
        );
        if !rows.order.is_sorted() {
            let mut back = Vec::from_iter(0..rows.order.len() as i64);
            back.sort_by_key(|&it| rows.order[it as usize]);
            x = self.node(
                "ordered",
                "Transpose",
                &[x],
                [("perm".into(), Attribute::Ints(back))].into(),
            );
        }
        self.cast("floats", x, [self.scales_type(), self.entry.dtype])
    }

    /// With its optimizations off, ONNX Runtime gives wrong products of stored codes and computed
    /// `scales`. So the codes are then computed too.
    fn codes_beside(&mut self, scales: &str) -> String {
        if self.entries.contains_key(scales) {
            return self.name.into();
        }
        if !std::mem::replace(&mut self.has_computed_codes, true) {
            self.node("codes", "Identity", &[self.name.into()], ints([]));
        }
        added(self.name, "codes")
    }

    pub fn replacement(&mut self, node: &Node, rows: &Rows, parts: &[String]) -> Node {
        let (op_type, mut inputs, attributes) = match &*node.op_type {
            "Gather" => {
                let table = added(self.name, "table");
                if !self.entries.contains_key(&format!("{table} shape")) {
                    self.reshape("table", self.name, &[rows.count, rows.row_bytes()]);
                }
                (
                    "GatherBlockQuantized",
                    [&[table, node.inputs[1].clone()], &parts[1..]].concat(),
                    gather_attributes(rows, 1),
                )
            }
            _ => {
                let sizes = [
                    ("K", rows.length),
                    ("N", rows.count),
                    ("bits", rows.bits()),
                    ("block_size", rows.block),
                    ("accuracy_level", 4),
                ];
                let inputs = [&[node.inputs[0].clone(), self.codes_beside(&parts[1])], &parts[1..]];
                ("MatMulNBits", inputs.concat(), ints(sizes))
            }
        };
        if let Some(bias) = node.inputs.get(2) {
            inputs.resize(5, String::new());
            inputs.push(bias.clone());
        }
        Node {
            domain: MICROSOFT_DOMAIN.into(),
            op_type: op_type.into(),
            inputs,
            attributes,
            ..node.clone()
        }
    }
}

fn gather_attributes(rows: &Rows, last_axis: usize) -> BTreeMap<String, Attribute> {
    ints([
        ("gather_axis", 0),
        ("quantize_axis", last_axis),
        ("block_size", rows.block),
        ("bits", rows.bits()),
    ])
}

/// A layer with static scales takes its bias as integers. ONNX Runtime makes those itself, but with
/// a node that opsets before 13 lack. Returns the new bias for each such layer's output.
pub fn integer_biases(
    model: &Stored,
    graph: &Graph,
    floats: &HashMap<String, String>,
    (nodes, entries): (&mut Vec<Node>, &mut Entries),
) -> HashMap<String, String> {
    let opset = graph.opsets.0.get("").copied().unwrap_or(0);
    let static_inputs = graph.nodes.iter().filter(|it| it.op_type == "DequantizeLinear");
    let scales = HashMap::<_, _>::from_iter(
        static_inputs.filter_map(|it| Some((it.outputs.first()?, it.inputs.get(1)?))),
    );
    let layers = graph.nodes.iter().enumerate();
    let layers = layers.filter(|it| ["Conv", "Gemm"].contains(&&*it.1.op_type));
    let biases = layers.filter(|_| (11..13).contains(&opset)).filter_map(|(at, node)| {
        let ([x, weights, name], [output]) = (&node.inputs[..], &node.outputs[..]) else {
            return None;
        };
        let (entry, own) = (model.entries.get(name)?, added(weights, "scale"));
        let scale = scales.get(x).filter(|it| model.entries.contains_key(**it))?;
        if *floats.get(weights)? != added(weights, "f32") || entries[&own].shape != entry.shape {
            return None;
        }
        let mut it = Expander::new((name, entry), opset, (&mut *nodes, &mut *entries));
        let mut add = |operator: &str, inputs: &[String], attributes| {
            it.node(&format!("{operator} {at}"), operator, inputs, attributes)
        };
        let unit = add("Mul", &[scale.to_string(), own], ints([]));
        let units = add("Div", &[name.clone(), unit.clone()], ints([]));
        let rounded = add("Round", &[units], ints([]));
        let whole = add("Cast", &[rounded], ints([("to", DType::I32.onnx_code() as usize)]));
        let bias = add("com.microsoft.DequantizeLinear", &[whole, unit], ints([("axis", 0)]));
        Some((output.clone(), bias))
    });
    biases.collect()
}
