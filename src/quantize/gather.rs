//! Makes each of a graph's weights one named tensor, however its exporter left it.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::layers::{axes_in, producers, source};
use crate::model::{Entries, Entry, Stored};
use crate::runtime::graph::{Attribute, Graph, NamedTensor, Node, ValueInfo};
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::{Runner, Session};

/// Smaller constants are not worth a name.
const MIN_ELEMENTS: usize = 32;
/// What exporters rearrange and rescale weights with.
const PURE: [&str; 17] = [
    "Add",
    "Cast",
    "Concat",
    "Constant",
    "Div",
    "Flatten",
    "Identity",
    "Mul",
    "ReduceL2",
    "Reshape",
    "Slice",
    "Split",
    "Sqrt",
    "Squeeze",
    "Sub",
    "Transpose",
    "Unsqueeze",
];

/// Returns each tensor that was dropped for being a copy, with the one that serves for it.
/// The `kept` ones stay as they are.
pub fn gather_weights(
    model: &mut Stored,
    kept: &BTreeSet<String>,
    session: &mut Session,
) -> Result<Vec<[String; 2]>> {
    let Some(graph) = &mut model.graph else { return Ok(Vec::new()) };
    let outputs = Vec::from_iter(graph.outputs.iter().map(|it| it.name.clone()));
    let mut taken = HashMap::new();
    for name in graph.all_nodes().into_iter().flat_map(|it| &it.outputs).chain(model.entries.keys())
    {
        *taken.entry(name.clone()).or_default() += 1;
    }
    name_constants(&mut graph.nodes, &outputs, &mut model.entries, &mut taken);
    work_out_weights(model, kept, session)?;
    tie_copies(model, kept)
}

/// Two branches may each have a constant of the same name, so some get another.
fn name_constants(
    nodes: &mut Vec<Node>,
    outputs: &[String],
    entries: &mut Entries,
    taken: &mut HashMap<String, usize>,
) {
    let mut renamed = HashMap::new();
    nodes.retain(|node| match (&*node.op_type, &node.outputs[..], node.attributes.get("value")) {
        ("Constant", [name], Some(Attribute::Tensor(it)))
            if it.dtype().is_float()
                && it.shape().len() > 1
                && it.count() >= MIN_ELEMENTS
                && !outputs.contains(name) =>
        {
            let mut numbered = (1..).map(|number| format!("{name}.{number}"));
            let own = if taken[name] == 1 {
                name.clone()
            } else {
                numbered.find(|it| !taken.contains_key(it)).expect("they never end")
            };
            taken.entry(own.clone()).or_insert(1);
            entries.insert(own.clone(), Entry::of(it.clone()));
            renamed.insert(name.clone(), own);
            false
        }
        _ => true,
    });
    let mut scope = Graph { nodes: std::mem::take(nodes), ..Graph::default() };
    scope.rename(&renamed);
    *nodes = scope.nodes;
    for attribute in nodes.iter_mut().flat_map(|it| it.attributes.values_mut()) {
        if let Attribute::Graph(body) = attribute {
            name_constants(&mut body.nodes, &body.outputs, entries, taken);
        }
    }
}

/// Weights that nodes cut, join or scale from other tensors are stored as they come out.
fn work_out_weights(
    model: &mut Stored,
    kept: &BTreeSet<String>,
    session: &mut Session,
) -> Result<()> {
    let Some(graph) = &model.graph else { return Ok(()) };
    let (producers, mut fixed) = (producers(graph), HashSet::new());
    for node in graph.nodes.iter().filter(|it| PURE.contains(&&*it.op_type)) {
        if node
            .reads()
            .into_iter()
            .all(|it| fixed.contains(it) || (model.entries.contains_key(it) && !kept.contains(it)))
        {
            fixed.extend(node.outputs.iter().map(String::as_str));
        }
    }
    let read = graph.all_nodes().into_iter().flat_map(|node| {
        node.inputs
            .iter()
            .enumerate()
            .filter(move |it| axes_in(node, it.0, 2).is_some())
            .map(|it| it.1)
    });
    let is_worked_out = |name: &&String| {
        fixed.contains(name.as_str())
            && producers[name.as_str()].outputs.len() == 1
            && source(model, &producers, name).is_none()
    };
    let wanted = BTreeSet::from_iter(read.filter(is_worked_out));
    let outputs =
        wanted.iter().map(|&name| ValueInfo { name: name.clone(), dtype: DType::F32, shape: None });
    let mut part = Graph { inputs: Vec::new(), outputs: outputs.collect(), ..graph.clone() };
    part.prune(|_| false);
    let sources = Vec::from_iter(
        part.use_counts().into_keys().filter_map(|it| model.entries.get_key_value(it)),
    );
    let tensors = sources
        .iter()
        .map(|&(name, it)| Ok((name.clone(), NamedTensor { tensor: it.tensor()?, role: it.role })));
    let tensors = tensors.collect::<Result<_>>()?;
    let mut runner = Runner::new(&part, &tensors, 0)?;
    let results = runner.run(session, &[]);
    runner.close(session);

    let mut changed = model.clone();
    let is_weights = |(_, it): &(&ValueInfo, Tensor)| it.dtype().is_float() && it.shape().len() > 1;
    let found = part.outputs.iter().zip(results?).filter(is_weights);
    let found = Entries::from_iter(found.map(|(info, it)| (info.name.clone(), Entry::of(it))));
    let Some(graph) = changed.graph.as_mut().filter(|_| !found.is_empty()) else { return Ok(()) };
    graph.nodes.retain(|node| !node.outputs.iter().any(|it| found.contains_key(it)));
    graph.prune(|it| !PURE.contains(&&*it.op_type));
    let uses = graph.use_counts();
    changed.entries.retain(|name, _| uses.contains_key(&**name) || !tensors.contains_key(name));
    changed.entries.extend(found);
    // Where the tensors that they came from are still needed, it would only add to the model.
    let size = |it: &Stored| it.entries.values().map(Entry::count).sum::<usize>();
    if size(&changed) <= size(model) {
        *model = changed;
    }
    Ok(())
}

/// Exporters store a tied matrix once for each use, transposed where that saves a node.
fn tie_copies(model: &mut Stored, kept: &BTreeSet<String>) -> Result<Vec<[String; 2]>> {
    let Some(graph) = &mut model.graph else { return Ok(Vec::new()) };
    let (mut alike, mut ties) = (HashMap::<_, Vec<(&String, Tensor)>>::new(), Vec::new());
    let is_matrix =
        |it: &Entry| it.shape.len() == 2 && it.dtype.is_float() && it.count() >= MIN_ELEMENTS;
    // A table comes before the product that is tied to it, which can be transposed for nothing.
    let mut order =
        Vec::from_iter(model.entries.iter().filter(|it| is_matrix(it.1) && !kept.contains(it.0)));
    order.sort_by_key(|it| std::cmp::Reverse(it.1.shape[0]));
    for (name, entry) in
        order.into_iter().filter(|it| graph.outputs.iter().all(|output| output.name != *it.0))
    {
        let tensor = entry.decoded()?;
        // Both a copy and a transposed one have these.
        let last = tensor.view(tensor.layout().sliced(0, entry.shape[0] - 1, 1).sliced(
            1,
            entry.shape[1] - 1,
            1,
        ));
        let corners =
            tensor.scalars().take(1).chain(last.scalars()).map(|it| it.to_f64().to_bits());
        let earlier =
            alike.entry((entry.count(), entry.dtype, Vec::from_iter(corners))).or_default();
        let found = earlier.iter().find_map(|(first, it)| match it {
            _ if *it == tensor => Some((*first, false)),
            _ => (it.view(it.layout().permuted(&[1, 0])) == tensor).then_some((*first, true)),
        });
        match found {
            Some((first, is_transposed)) => {
                ties.push(([name.clone(), first.clone()], is_transposed))
            }
            None => earlier.push((name, tensor)),
        }
    }
    let (mut renamed, mut transposes) = (HashMap::new(), Vec::new());
    for ([copy, first], is_transposed) in ties.iter().rev() {
        model.entries.remove(copy);
        if *is_transposed {
            transposes.push(Node {
                name: copy.clone(),
                op_type: "Transpose".into(),
                inputs: vec![first.clone()],
                outputs: vec![copy.clone()],
                ..Node::default()
            });
        } else {
            renamed.insert(copy.clone(), first.clone());
        }
    }
    graph.rename(&renamed);
    graph.nodes.splice(..0, transposes);
    Ok(ties.into_iter().map(|it| it.0).collect())
}
