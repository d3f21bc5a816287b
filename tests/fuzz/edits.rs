//! Changes to a graph that leave its file well-formed, and so reach further than changed bytes do.

use rand::prelude::*;
use rand_chacha::ChaCha8Rng;
use shrew::model::{Entry, Stored};
use shrew::runtime::graph::{Attribute, Dim, Node};
use shrew::runtime::lower;
use shrew::runtime::tensor::{DType, Scalar, Tensor};

const EXTREMES: [i64; 6] = [i64::MIN, i64::MAX, 1 << 31, -(1 << 31), 1 << 62, (1 << 32) + 1];
const FLOATS: [f32; 8] = [0.0, -1.0, 0.5, 1e-30, 3e38, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

pub struct Editor(pub ChaCha8Rng);

impl Editor {
    pub fn edit(&mut self, model: &mut Stored) -> Option<()> {
        let graph = model.graph.as_mut()?;
        match self.0.random_range(0..10) {
            0..3 => {
                let input = graph.inputs.choose_mut(&mut self.0)?;
                match self.0.random_ratio(1, 4) {
                    true => input.dtype = self.dtype(),
                    false => self.list(input.shape.as_mut()?, |it| Dim::Fixed(it.size())),
                }
            }
            3..6 => {
                let entry = model.entries.values_mut().choose(&mut self.0)?;
                *entry = Entry::of(self.tensor(&entry.decoded().ok()?)?);
            }
            6 => _ = graph.opsets.0.insert(String::new(), self.0.random_range(1..30)),
            _ => {
                let mut skips = (0..graph.all_nodes().len()).choose(&mut self.0)?..;
                graph.change_nodes(|node| {
                    if skips.start == 0 {
                        self.node(node);
                    }
                    skips.start = skips.start.wrapping_sub(1);
                });
            }
        }
        Some(())
    }

    fn node(&mut self, node: &mut Node) -> Option<()> {
        match self.0.random_range(0..10) {
            0 => {
                let (domain, operators) = lower::supported().choose(&mut self.0)?;
                (node.domain, node.op_type) =
                    (domain.into(), operators.choose(&mut self.0)?.to_string());
                node.attributes.retain(|_, _| self.0.random());
            }
            1 => {
                let names = [&node.inputs[..], &[String::new()]].concat();
                self.list(&mut node.inputs, |it| names[it.0.random_range(..names.len())].clone());
            }
            2 => self.list(&mut node.outputs, |it| format!("output{}", it.size())),
            3 => _ = node.attributes.remove(&node.attributes.keys().choose(&mut self.0)?.clone()),
            _ => match node.attributes.values_mut().choose(&mut self.0)? {
                Attribute::Int(it) => *it = self.integer(),
                Attribute::Ints(it) => self.list(it, Self::integer),
                Attribute::Float(it) => *it = self.float(),
                Attribute::Floats(it) => self.list(it, Self::float),
                Attribute::Strings(it) => self.list(it, |_| "Tanh".into()),
                Attribute::Tensor(it) => *it = self.tensor(it)?,
                Attribute::Graph(it) => self.list(&mut it.outputs, |_| String::new()),
                Attribute::String(it) => _ = it.pop(),
            },
        }
        Some(())
    }

    fn tensor(&mut self, old: &Tensor) -> Option<Tensor> {
        let (mut dtype, mut shape) = (old.dtype(), old.shape().to_vec());
        let mut values = Vec::from_iter(old.scalars());
        match self.0.random_range(0..5) {
            0 => dtype = self.dtype(),
            1 | 2 => self.list(&mut shape, Self::size),
            _ if dtype.is_float() => {
                *values.choose_mut(&mut self.0)? = Scalar::Float(self.float().into())
            }
            _ => *values.choose_mut(&mut self.0)? = Scalar::Int(self.integer().into()),
        }
        let count = crate::targets::is_small(&shape).then(|| shape.iter().product())?;
        values.push(Scalar::Int(1));
        Some(Tensor::from_scalars(dtype, &shape, values.into_iter().cycle().take(count)))
    }

    /// Drops, adds or replaces an item.
    fn list<T>(&mut self, items: &mut Vec<T>, mut make: impl FnMut(&mut Self) -> T) {
        let (at, kind) = (self.0.random_range(..=items.len()), self.0.random_range(0..3));
        if kind != 0 && at < items.len() {
            items.remove(at);
        }
        if kind != 1 {
            items.insert(at, make(self));
        }
    }

    fn integer(&mut self) -> i64 {
        match self.0.random_ratio(1, 4) {
            true => EXTREMES[self.0.random_range(..EXTREMES.len())],
            false => self.0.random_range(-5..9),
        }
    }

    fn float(&mut self) -> f32 {
        FLOATS[self.0.random_range(..FLOATS.len())]
    }

    fn size(&mut self) -> usize {
        self.0.random_range(0..6)
    }

    fn dtype(&mut self) -> DType {
        DType::ALL[self.0.random_range(..DType::ALL.len())]
    }
}
