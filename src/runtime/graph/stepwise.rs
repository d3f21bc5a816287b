//! Derives, from a graph that scores whole sequences of tokens, one that goes on from a cache.
//!
//! The graph's positions must meet only in causal attention, and be numbered only by a `Range` over
//! its length. Its attention then keeps keys and values, and its positions become a second input.

use std::collections::HashMap;

use super::{Attribute, Dim, Graph, Node, SHREW_DOMAIN, ValueInfo};
use crate::runtime::tensor::DType;

const POSITIONS: &str = "shrew.positions";
/// These would let positions meet in other ways.
const MIXING: [&str; 9] = ["Conv", "CumSum", "GRU", "If", "LSTM", "Loop", "RNN", "Scan", "Softmax"];

impl Graph {
    /// For texts of up to `capacity` tokens. `None` if it is no such graph.
    pub fn stepwise(&self, capacity: usize) -> Option<Self> {
        let [ids] = &self.inputs[..] else { return None };
        let outputs =
            self.nodes.iter().flat_map(|it| it.outputs.iter().map(move |name| (&**name, it)));
        let producers = HashMap::<&str, &Node>::from_iter(outputs);
        let constant = |name: &String| match producers.get(&**name)?.attributes.get("value")? {
            Attribute::Tensor(it) => Some(it.uniform_value()?.to_int() as i64),
            _ => None,
        };
        let (mut graph, mut caches) = (self.clone(), 0);
        for node in &mut graph.nodes {
            match (&*node.op_type, &node.inputs[..]) {
                ("Range", [start, end, step]) if constant(end).is_none() => {
                    ([start, step].map(constant) == [Some(0), Some(1)]).then_some(())?;
                    (node.op_type, node.inputs) = ("Identity".into(), vec![POSITIONS.into()]);
                }
                ("Attention", [_, _, _, mask @ ..]) => {
                    (node.attributes.remove("is_causal")? == Attribute::Int(1)).then_some(())?;
                    // The only mask that is known is a band.
                    if let [mask, rest @ ..] = mask {
                        let bias = producers.get(&**mask).filter(|it| it.op_type == "Where")?;
                        let band = producers
                            .get(&**bias.inputs.first()?)
                            .filter(|it| it.op_type == "Trilu" && rest.is_empty())?;
                        let window = 1_i64.checked_sub(constant(band.inputs.get(1)?)?)?;
                        node.attributes.insert("window".into(), Attribute::Int(window));
                    }
                    caches += 1;
                    let own = [("capacity", capacity as i64), ("number", caches)];
                    node.attributes.extend(own.map(|(name, it)| (name.into(), Attribute::Int(it))));
                    node.inputs.splice(3.., [POSITIONS.into()]);
                    (node.domain, node.op_type) = (SHREW_DOMAIN.into(), "CachedAttention".into());
                }
                (other, _) if MIXING.contains(&other) => return None,
                _ => {}
            }
        }
        let shape =
            Some(vec![ids.dims().get(1).filter(|it| !matches!(it, Dim::Fixed(_)))?.clone()]);
        graph.inputs.push(ValueInfo { name: POSITIONS.into(), dtype: DType::I64, shape });
        graph.opsets.0.insert(SHREW_DOMAIN.into(), 1);
        graph.outputs.truncate(1);
        graph.prune(|_| false);
        (caches > 0).then_some(graph)
    }
}
