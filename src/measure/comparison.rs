//! What differs between two models, whatever their formats.

use anyhow::{Context, Result};
use serde::Serialize;

use crate::model::{Entry, Stored};
use crate::runtime::graph::{Graph, Node, SHREW_DOMAIN};
use crate::runtime::tensor::{Tensor, mapping};

#[derive(Default, Serialize)]
pub struct Comparison {
    pub holds: bool,
    pub tolerance: f64,
    /// How many tensors have the same values in both.
    pub equal: usize,
    pub only_in_first: Vec<String>,
    pub only_in_second: Vec<String>,
    /// Those whose type, shape or values differ.
    pub tensors: Vec<Difference>,
    /// Of the graphs, the preprocessing and the labels, where both have them.
    pub conflicts: Vec<String>,
    /// Whatever else differs, which does not count.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Difference {
    pub name: String,
    pub dtypes: [String; 2],
    pub shapes: [Vec<usize>; 2],
    /// How many elements differ at all.
    pub elements: usize,
    /// Infinite if the shapes differ, or a NaN or an infinity has no match.
    pub max_difference: f64,
}

impl Comparison {
    pub fn of(first: &Stored, second: &Stored, tolerance: f64) -> Result<Self> {
        let only_in = |this: &Stored, other: &Stored| {
            this.in_order()
                .into_iter()
                .map(|it| it.0)
                .filter(|it| !other.entries.contains_key(*it))
                .cloned()
                .collect()
        };
        let mut it = Self {
            tolerance,
            only_in_first: only_in(first, second),
            only_in_second: only_in(second, first),
            ..Self::default()
        };
        for (name, entry) in first.in_order() {
            let Some(other) = second.entries.get(name) else { continue };
            let difference =
                compare(name, [entry, other]).with_context(|| format!("tensor {name:?}"))?;
            it.equal += usize::from(difference.max_difference == 0.0);
            if difference.max_difference > 0.0 || difference.dtypes[0] != difference.dtypes[1] {
                it.tensors.push(difference);
            }
        }
        it.part("a graph", [first, second].map(|it| it.graph.as_ref()), graph_conflict);
        it.part("preprocessing", [first, second].map(|it| it.card.image.as_ref()), |a, b| {
            (a != b).then(|| "the preprocessing differs".into())
        });
        let labels = [first, second].map(|it| Some(&it.card.labels).filter(|it| !it.is_empty()));
        it.part("labels", labels, |a, b| (a != b).then(|| "the labels differ".into()));
        let [ours, theirs] = [first, second].map(|it| &it.card.metadata);
        let keys = ours.keys().chain(theirs.keys().filter(|it| !ours.contains_key(*it)));
        let keys = Vec::from_iter(
            keys.filter(|&key| ours.get(key) != theirs.get(key)).map(String::as_str),
        );
        it.notes.extend(
            (!keys.is_empty()).then(|| format!("the metadata differs in {}", keys.join(", "))),
        );
        it.holds = it.only_in_first.len() + it.only_in_second.len() + it.conflicts.len() == 0
            && it.tensors.iter().all(|it| it.max_difference <= tolerance);
        Ok(it)
    }

    fn part<T>(
        &mut self,
        what: &str,
        both: [Option<&T>; 2],
        conflict: impl Fn(&T, &T) -> Option<String>,
    ) {
        match both {
            [Some(first), Some(second)] => self.conflicts.extend(conflict(first, second)),
            [Some(_), None] => self.notes.push(format!("only the first has {what}")),
            [None, Some(_)] => self.notes.push(format!("only the second has {what}")),
            [None, None] => {}
        }
    }
}

fn graph_conflict(first: &Graph, second: &Graph) -> Option<String> {
    // ONNX has an `Identity` for each of shrew's own operators.
    let is_same = |a: &Node, b: &Node| {
        a == b
            || ([a, b].iter().any(|it| it.domain == SHREW_DOMAIN)
                && (&a.inputs, &a.outputs) == (&b.inputs, &b.outputs))
    };
    if (&first.inputs, &first.outputs) != (&second.inputs, &second.outputs) {
        return Some("the graphs differ in their inputs or outputs".into());
    }
    if let Some((node, _)) = first.nodes.iter().zip(&second.nodes).find(|(a, b)| !is_same(a, b)) {
        return Some(format!(
            "the graphs differ from the node {:?} ({}) on",
            node.label(),
            node.op_type
        ));
    }
    let [first, second] = [first, second].map(|it| (it.nodes.len(), it.opsets.0.get("")));
    (first != second).then(|| "the graphs differ in their length or their opset".into())
}

fn compare(name: &str, entries: [&Entry; 2]) -> Result<Difference> {
    let shapes = entries.map(|it| it.encoding.code.decoded_shape(&it.shape));
    let (elements, max_difference) = match shapes[0] == shapes[1] {
        true => distance([entries[0].decoded()?, entries[1].decoded()?]),
        false => (0, f64::INFINITY),
    };
    Ok(Difference {
        name: name.into(),
        dtypes: entries.map(Entry::stored_type),
        shapes,
        elements,
        max_difference,
    })
}

fn distance([a, b]: [Tensor; 2]) -> (usize, f64) {
    let tally =
        |(count, most): (usize, f64), gap: f64| (count + usize::from(gap > 0.0), most.max(gap));
    if a == b {
        [a, b].iter().for_each(|it| mapping::release(&it.bytes()));
        return (0, 0.0);
    }
    if !a.dtype().is_float() && !b.dtype().is_float() {
        // f64 would take large neighbours for equal.
        return a
            .scalars()
            .zip(b.scalars())
            .map(|(a, b)| a.to_int().abs_diff(b.to_int()) as f64)
            .fold((0, 0.0), tally);
    }
    let gap = |(a, b): (f64, f64)| match (a - b).abs() {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    };
    a.runs().zip(b.runs()).flat_map(|(a, b)| a.into_iter().zip(b)).map(gap).fold((0, 0.0), tally)
}
