//! Quantized tensors as the nodes and plain tensors that ONNX Runtime takes, and back.
//!
//! Matrix products become `MatMulNBits`, and tables `GatherBlockQuantized`. Any other reader gets the
//! floats from a `DequantizeLinear`, or from nodes that a runtime works out as it loads. A note in the
//! metadata lets reading undo all this, as long as nobody has changed the graph.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::proto::NodeProto;
use super::rows::{self, Rows};
use super::tensors::TensorReader;
use super::{decode, encode};
use crate::formats::scales::joined;
use crate::model::{Code, Encoding, Entries, Entry, Scaling, Scheme, Stored};
use crate::runtime::graph::{Attribute, Graph, MICROSOFT_DOMAIN, Node};
use crate::runtime::tensor::{DType, Tensor};

pub const NOTE_KEY: &str = "shrew.quantized";
/// Starts the name of every value and tensor that is added.
const PREFIX: &str = "shrew.q:";

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Note {
    tensors: BTreeMap<String, Listing>,
    /// The nodes that were replaced, each by one with the same output: protobuf in base64.
    nodes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    code: String,
    shape: Vec<usize>,
    scheme: Scheme,
    has_zero_points: bool,
    dtype: String,
    /// What its rows run across, if it is in rows.
    channel: Option<usize>,
}

pub fn holds(entry: &Entry) -> bool {
    rows::holds(&entry.encoding) && entry.count() > 0 && !entry.shape.is_empty()
}

fn added(tensor: &str, what: &str) -> String {
    format!("{PREFIX}{tensor}:{what}")
}

fn number(node: &Node, name: &str) -> i64 {
    if let Some(&Attribute::Int(it)) = node.attributes.get(name) { it } else { 0 }
}

fn ints<const N: usize>(pairs: [(&str, usize); N]) -> BTreeMap<String, Attribute> {
    pairs.into_iter().map(|(name, it)| (name.into(), Attribute::Int(it as i64))).collect()
}

/// A node that one of the operators on blocks can stand for.
#[derive(Clone, Copy)]
struct Use<'a> {
    node: &'a Node,
    /// The axis of the matrix that the node sums over, or that it picks whole rows along.
    depth: usize,
}

/// The uses of each matrix.
fn uses<'a>(model: &'a Stored, graph: &'a Graph) -> HashMap<&'a str, Vec<Use<'a>>> {
    let nodes = Vec::from_iter(
        graph.all_nodes().into_iter().filter(|it| it.domain.is_empty() && it.outputs.len() == 1),
    );
    let is_matrix = |name: &str| {
        model.entries.get(name).is_some_and(|it| {
            holds(it) && it.shape.len() == 2 && matches!(it.dtype, DType::F32 | DType::F16)
        })
    };
    let flips = nodes.iter().filter(|it| {
        it.op_type == "Transpose"
            && it.attributes.values().all(|it| *it == Attribute::Ints(vec![1, 0]))
    });
    let flips = HashMap::<&str, &str>::from_iter(
        flips.filter_map(|it| Some((&*it.outputs[0], &**it.inputs.first()?))),
    );
    // Those belong with standard nodes, which a runtime joins into a product of bytes.
    let static_inputs = graph.all_nodes().into_iter().filter(|it| it.op_type == "DequantizeLinear");
    let static_inputs = HashSet::<&String>::from_iter(static_inputs.flat_map(|it| &it.outputs));
    let mut found = HashMap::<_, Vec<_>>::new();
    for node in nodes {
        let is_plain =
            |name: &str| node.attributes.get(name).is_none_or(|it| *it == Attribute::Float(1.0));
        let (name, depth) = match (&*node.op_type, &node.inputs[..]) {
            ("Gather", [table, _]) if number(node, "axis") == 0 => (table, 1),
            (_, [x, ..]) if static_inputs.contains(x) => continue,
            ("MatMul", [_, weights]) => (weights, 0),
            ("Gemm", [_, weights, ..])
                if number(node, "transA") == 0 && is_plain("alpha") && is_plain("beta") =>
            {
                (weights, usize::from(number(node, "transB") != 0))
            }
            _ => continue,
        };
        let (name, depth) = flips.get(&**name).map_or((&**name, depth), |&it| (it, 1 - depth));
        let is_bias = |it: &String| {
            model
                .entries
                .get(it)
                .is_some_and(|it| it.shape == [model.entries[name].shape[1 - depth]])
        };
        if is_matrix(name) && node.inputs.get(2).is_none_or(is_bias) {
            found.entry(name).or_default().push(Use { node, depth });
        }
    }
    found
}

/// Writes the nodes and tensors for one entry.
struct Expander<'a> {
    name: &'a str,
    entry: &'a Entry,
    opset: i64,
    nodes: &'a mut Vec<Node>,
    entries: &'a mut Entries,
    has_computed_codes: bool,
}

impl Expander<'_> {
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
    fn dequantize(&mut self, scaling: &Scaling) -> Result<String> {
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
    fn blocks(&mut self, rows: &Rows) -> Result<Vec<String>> {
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
    fn decode(&mut self, rows: &Rows, parts: &[String]) -> String {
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

    fn replacement(&mut self, node: &Node, rows: &Rows, parts: &[String]) -> Node {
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
fn integer_biases(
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
        let mut it = Expander { name, entry, opset, nodes, entries, has_computed_codes: false };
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

/// `model` with no quantized entries, and the note that undoes it, if there were any.
pub fn expand(model: &Stored) -> Result<(Stored, Option<Note>)> {
    let graph = model.graph.as_ref().context("it has no graph")?;
    let (mut expanded, mut note, mut first) = (model.clone(), Note::default(), Vec::new());
    let (mut uses, counts, mut replacements, mut floats) =
        (uses(model, graph), graph.use_counts(), HashMap::new(), HashMap::new());
    let all = graph.all_nodes();
    let mut makers = HashMap::<&str, Vec<&Node>>::new();
    all.iter().for_each(|&node| {
        node.outputs.iter().for_each(|it| makers.entry(it).or_default().push(node))
    });
    for (name, entry) in &model.entries {
        let Some(scaling) = entry.encoding.scaling.as_ref().filter(|_| holds(entry)) else {
            continue;
        };
        let mut own = uses.remove(&**name).unwrap_or_default();
        let channel = own.first().map_or(0, |it| 1 - it.depth);
        let rows = Rows::new(&entry.encoding, &entry.shape, channel);
        let is_whole = rows.length == rows.blocks * rows.block;
        own.retain(|it| {
            rows.order[1] == it.depth
                && (it.node.op_type != "Gather" || (is_whole && rows.order[0] == 0))
        });

        // A transpose that only replaced nodes read goes too.
        let mut reads = HashMap::<&str, usize>::new();
        own.iter().for_each(|it| {
            *reads.entry(&it.node.inputs[usize::from(it.node.op_type != "Gather")]).or_default() +=
                1
        });
        let mut idle = Vec::from_iter(
            reads
                .iter()
                .filter(|it| *it.0 != name && counts[it.0] == *it.1)
                .flat_map(|it| &makers[it.0]),
        );
        idle.sort_by_key(|it| &it.outputs);
        let is_read = counts.get(&**name).copied().unwrap_or(0)
            > reads.get(&**name).unwrap_or(&0) + idle.len();
        let is_linear = own.is_empty()
            && rows.bits() == 8
            && scaling.scale == DType::F32.into()
            && !matches!(scaling.scheme, Scheme::Block { .. });

        let opset = graph.opsets.0.get("").copied().unwrap_or(0);
        let mut it = Expander {
            name,
            entry,
            opset,
            nodes: &mut first,
            entries: &mut expanded.entries,
            has_computed_codes: false,
        };
        let parts = if is_linear { Vec::new() } else { it.blocks(&rows)? };
        if is_linear || is_read {
            floats.insert(
                name.clone(),
                if is_linear { it.dequantize(scaling)? } else { it.decode(&rows, &parts) },
            );
        }
        let unread = idle.into_iter().map(|&node| {
            (
                node,
                Node {
                    op_type: "Identity".into(),
                    inputs: vec![added(name, "scale")],
                    attributes: ints([]),
                    ..node.clone()
                },
            )
        });
        for (old, new) in
            own.iter().map(|own| (own.node, it.replacement(own.node, &rows, &parts))).chain(unread)
        {
            replacements.entry(&old.outputs[0]).or_insert_with(Vec::new).push((old, new));
        }
        let (code, dtype) = (entry.encoding.code.name().into(), entry.dtype.name().into());
        let Scaling { scheme, has_zero_points, .. } = scaling.clone();
        let listing = Listing {
            code,
            shape: entry.shape.clone(),
            scheme,
            has_zero_points,
            dtype,
            channel: (!is_linear).then_some(channel),
        };
        note.tensors.insert(name.clone(), listing);
    }
    let biases = integer_biases(model, graph, &floats, (&mut first, &mut expanded.entries));
    let Some(graph) = expanded.graph.as_mut().filter(|_| !note.tensors.is_empty()) else {
        return Ok((expanded, None));
    };
    graph.change_nodes(|node| {
        let bias = node.outputs.first().and_then(|it| biases.get(it));
        if let Some((input, bias)) = node.inputs.get_mut(2).zip(bias) {
            input.clone_from(bias);
        }
        let candidates = node.outputs.first().and_then(|it| replacements.get(it));
        match candidates.into_iter().flatten().find(|(old, _)| *old == node) {
            Some((old, new)) => {
                note.nodes.push(BASE64_STANDARD.encode(encode::node(old).encode_to_vec()));
                *node = new.clone();
            }
            None => node
                .inputs
                .iter_mut()
                .for_each(|it| floats.get(it).into_iter().for_each(|new| it.clone_from(new))),
        }
    });
    graph.nodes.splice(..0, first);
    if graph.all_nodes().iter().any(|it| it.domain == MICROSOFT_DOMAIN) {
        graph.opsets.0.entry(MICROSOFT_DOMAIN.into()).or_insert(1);
    }
    Ok((expanded, Some(note)))
}

/// The model that `expanded` was made of. `None` if expanding that would not give it again.
pub fn restore(expanded: &Stored, note: &str) -> Option<Stored> {
    let (note, mut model): (Note, _) = (serde_json::from_str(note).ok()?, expanded.clone());
    model.entries.retain(|name, _| !name.starts_with(PREFIX));
    for (name, listing) in note.tensors {
        let (codes, [scales, zeros]) = (
            expanded.entries.get(&name)?.clone(),
            ["scale", "zero"].map(|it| expanded.entries.get(&added(&name, it)).cloned()),
        );
        let Listing { code, shape, scheme, has_zero_points, dtype, channel } = listing;
        let scaling =
            Some(Scaling { scheme, scale: scales.as_ref()?.encoding.code, has_zero_points });
        let encoding = Encoding { code: Code::all().find(|it| it.name() == code)?, scaling };
        let declared =
            Entry::new(encoding.clone(), &shape, || Ok(Default::default())).ok().filter(holds)?;
        let mut entry = match channel {
            Some(channel) if channel < declared.shape.len() => {
                Rows::new(&encoding, &shape, channel).join(encoding, (codes, scales?, zeros))
            }
            _ => joined(
                encoding,
                &shape,
                [
                    Some(codes),
                    scales,
                    zeros.filter(|_| has_zero_points).map(|it| it.converted(DType::I32)),
                ],
            ),
        };
        entry.as_mut().ok()?.dtype = DType::from_name(&dtype).filter(|it| it.is_float())?;
        model.entries.insert(name, entry.ok()?);
    }

    let graph = model.graph.as_mut()?;
    graph.nodes.retain(|node| !node.outputs.iter().any(|it| it.starts_with(PREFIX)));
    let originals = note.nodes.iter().map(|text| {
        decode::node(
            &NodeProto::decode(&*BASE64_STANDARD.decode(text).ok()?).ok()?,
            &TensorReader::default(),
        )
        .ok()
    });
    let mut originals = originals.collect::<Option<Vec<_>>>()?.into_iter().peekable();
    graph.change_nodes(|node| {
        let is_replacement = node.inputs.iter().any(|it| it.starts_with(PREFIX));
        if let Some(original) = originals.next_if(|it| is_replacement && it.outputs == node.outputs)
        {
            *node = original;
        }
        for input in &mut node.inputs {
            if let Some((name, _)) = input.strip_prefix(PREFIX).and_then(|it| it.rsplit_once(':')) {
                *input = name.into();
            }
        }
    });
    if graph.all_nodes().iter().all(|it| it.domain != MICROSOFT_DOMAIN) {
        graph.opsets.0.remove(MICROSOFT_DOMAIN);
    }

    let (again, _) = expand(&model).ok()?;
    let is_same = |((name, a), (other, b)): ((&String, &Entry), (&String, &Entry))| {
        (name, &a.encoding, &a.shape) == (other, &b.encoding, &b.shape)
    };
    let holds = again.graph == expanded.graph && again.entries.len() == expanded.entries.len();
    (holds && again.entries.iter().zip(&expanded.entries).all(is_same)).then_some(model)
}
