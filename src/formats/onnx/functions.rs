//! Replaces each call of a model's local functions with the function's nodes.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use prost::Message;

use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};

/// Functions that call each other can stand for more nodes than any machine holds.
const MAX_NODES: usize = 2_000_000;
/// For calls and subgraphs together.
const MAX_DEPTH: usize = 64;
/// A few nodes can be large too, by their names or their attributes.
const MAX_COPIED_BYTES: usize = 1 << 30;

pub fn inline(graph: &mut GraphProto, functions: &[FunctionProto]) -> Result<()> {
    let functions =
        functions.iter().map(|it| ([it.domain(), it.name(), it.overload()], it)).collect();
    Inliner { functions, calls: 0, nodes: 0, copied_bytes: 0 }.expand(&mut graph.node, 0)
}

struct Inliner<'a> {
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    calls: usize,
    nodes: usize,
    copied_bytes: usize,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: &mut Vec<NodeProto>, depth: usize) -> Result<()> {
        check_depth(depth)?;
        for mut node in std::mem::take(nodes) {
            self.nodes += 1;
            ensure!(self.nodes <= MAX_NODES, "it has more than the {MAX_NODES} nodes allowed");
            let Some(&function) =
                self.functions.get(&[node.domain(), node.op_type(), node.overload()])
            else {
                let mut subgraphs = node.attribute.iter_mut().filter_map(|it| it.g.as_mut());
                subgraphs.try_for_each(|subgraph| self.expand(&mut subgraph.node, depth + 1))?;
                nodes.push(node);
                continue;
            };
            self.calls += 1;
            let mut body = Call::new(&node, function, self.calls, &mut self.copied_bytes).body()?;
            self.expand(&mut body, depth + 1)?;
            nodes.append(&mut body);
        }
        Ok(())
    }
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        "its functions call themselves, or nest more than {MAX_DEPTH} deep"
    );
    Ok(())
}

fn label(node: &NodeProto) -> &str {
    if node.name().is_empty() { node.op_type() } else { node.name() }
}

/// Roughly the memory that `nodes` take beyond their encoded size.
fn overhead_bytes(nodes: &[NodeProto], depth: usize) -> Result<usize> {
    check_depth(depth)?;
    let mut sum = size_of_val(nodes);
    for NodeProto { input, output, attribute, .. } in nodes {
        sum += size_of_val(&**input) + size_of_val(&**output) + size_of_val(&**attribute);
        for graph in attribute.iter().filter_map(|it| it.g.as_ref()) {
            sum += size_of_val(&*graph.initializer) + overhead_bytes(&graph.node, depth + 1)?;
        }
    }
    Ok(sum)
}

struct Call<'a> {
    node: &'a NodeProto,
    function: &'a FunctionProto,
    number: usize,
    /// What the call gives for each of the function's inputs.
    inputs: HashMap<&'a str, &'a str>,
    attributes: HashMap<&'a str, &'a AttributeProto>,
    copied_bytes: &'a mut usize,
}

impl<'a> Call<'a> {
    fn new(
        node: &'a NodeProto,
        function: &'a FunctionProto,
        number: usize,
        copied_bytes: &'a mut usize,
    ) -> Self {
        let given = |at: usize| node.input.get(at).map_or("", String::as_str);
        // Of two with one name, the first counts.
        let inputs = function.input.iter().enumerate().rev().map(|(at, it)| (&**it, given(at)));
        let attributes = node.attribute.iter().chain(&function.attribute_proto).rev();
        let attributes = attributes.map(|it| (it.name(), it)).collect();
        Self { node, function, number, inputs: inputs.collect(), attributes, copied_bytes }
    }

    fn spend(&mut self, size_bytes: usize) -> Result<()> {
        *self.copied_bytes += size_bytes;
        ensure!(
            *self.copied_bytes <= MAX_COPIED_BYTES,
            "its functions unfold to more than the {} GiB allowed",
            MAX_COPIED_BYTES >> 30
        );
        Ok(())
    }

    fn body(mut self) -> Result<Vec<NodeProto>> {
        let (call, function) = (self.node, self.function);
        self.spend(function.encoded_len() + overhead_bytes(&function.node, 0)?)?;
        let mut nodes = function.node.clone();
        nodes.iter_mut().try_for_each(|node| self.adapt(node))?;
        for (inner, outer) in function.output.iter().zip(&call.output).filter(|it| !it.1.is_empty())
        {
            let mut input = inner.clone();
            self.rename(&mut input)?;
            self.spend(label(call).len())?;
            nodes.push(NodeProto {
                name: Some(label(call).into()),
                op_type: Some("Identity".into()),
                input: vec![input],
                output: vec![outer.clone()],
                ..Default::default()
            });
        }
        Ok(nodes)
    }

    fn rename(&mut self, name: &mut String) -> Result<()> {
        *name = match self.inputs.get(name.as_str()) {
            _ if name.is_empty() => return Ok(()),
            Some(&outer) => outer.into(),
            None => format!("{name}#{}", self.number),
        };
        self.spend(name.len())
    }

    fn adapt(&mut self, node: &mut NodeProto) -> Result<()> {
        node.name = Some(format!("{}/{}", label(self.node), label(node)));
        self.spend(node.name().len())?;
        node.input.iter_mut().chain(&mut node.output).try_for_each(|name| self.rename(name))?;
        for graph in node.attribute.iter_mut().filter_map(|it| it.g.as_mut()) {
            let ports = graph.input.iter_mut().chain(&mut graph.output).map(|it| &mut it.name);
            ports
                .chain(graph.initializer.iter_mut().map(|it| &mut it.name))
                .flatten()
                .try_for_each(|name| self.rename(name))?;
            graph.node.iter_mut().try_for_each(|node| self.adapt(node))?;
        }
        for attribute in std::mem::take(&mut node.attribute) {
            if attribute.ref_attr_name().is_empty() {
                node.attribute.push(attribute);
            } else if let Some(&given) = self.attributes.get(attribute.ref_attr_name()) {
                let nodes = given.g.as_ref().map_or(&[][..], |it| &it.node);
                self.spend(overhead_bytes(nodes, 0)? + given.encoded_len())?;
                node.attribute.push(AttributeProto { name: attribute.name, ..given.clone() });
            }
        }
        Ok(())
    }
}
