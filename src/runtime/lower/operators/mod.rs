//! The operators, each written with the primitives. A file's `RULES` are its part of the table.

mod activations;
mod attention;
mod codes;
mod control;
mod convolution;
mod indexing;
mod linear;
mod losses;
mod math;
mod microsoft;
mod microsoft_quantized;
mod norms;
mod pooling;
mod quantized;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod selection;
mod shapes;
mod signal;
mod sources;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;

use super::site::Site;
use crate::runtime::graph::{MICROSOFT_DOMAIN, Node, SHREW_DOMAIN};
use crate::runtime::program::Value;

/// What nearly every file of rules uses.
mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};

    pub use super::Rules;
    pub use crate::runtime::lower::Unsupported;
    pub use crate::runtime::lower::attributes::missing;
    pub use crate::runtime::lower::site::{Site, resolve_axes, resolve_axis};
    pub use crate::runtime::program::formula::*;
    pub use crate::runtime::program::limits::{check_unrolled, table_length};
    pub use crate::runtime::program::{Builder, Function, Value};
    pub use crate::runtime::tensor::{DType, Tensor};
}

/// Writes one node and returns its first output.
type Rule = fn(&mut Site) -> Result<Value>;
pub type Rules = &'static [(&'static str, Rule)];

const ONNX: &[Rules] = &[
    activations::RULES,
    attention::RULES,
    control::RULES,
    convolution::RULES,
    indexing::RULES,
    linear::RULES,
    losses::RULES,
    math::RULES,
    norms::RULES,
    pooling::RULES,
    quantized::RULES,
    recurrent::RULES,
    reductions::RULES,
    resize::RULES,
    sampling::RULES,
    selection::RULES,
    shapes::RULES,
    signal::RULES,
    sources::RULES,
];

/// By domain, then by name.
static TABLE: LazyLock<BTreeMap<&str, BTreeMap<&str, Rule>>> = LazyLock::new(|| {
    let domains = [
        ("", ONNX),
        (MICROSOFT_DOMAIN, &[microsoft::RULES, microsoft_quantized::RULES]),
        (SHREW_DOMAIN, &[control::SHREW_RULES, attention::SHREW_RULES]),
    ];
    domains
        .map(|(domain, parts)| (domain, parts.iter().copied().flatten().copied().collect()))
        .into()
});

pub fn rule_for(node: &Node) -> Option<Rule> {
    TABLE.get(node.domain.as_str())?.get(node.op_type.as_str()).copied()
}

pub fn is_supported(node: &Node) -> bool {
    rule_for(node).is_some()
}

/// Each domain with its operators, sorted.
pub fn supported() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    TABLE.iter().map(|(&domain, rules)| (domain, rules.keys().copied().collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_operator_has_two_rules() {
        assert_eq!(TABLE[""].len(), ONNX.iter().map(|rules| rules.len()).sum::<usize>());
    }
}
