//! Matrix products.

use std::collections::BTreeMap;

use super::prelude::*;
use super::shapes::shuffle;

pub const RULES: Rules = &[
    ("Einsum", einsum),
    ("Gemm", gemm),
    ("MatMul", |site| site.inputs().and_then(|[a, b]| matmul(site, a, b))),
];

/// As NumPy's, which also takes vectors.
pub fn matmul(b: &mut Builder, left: Value, right: Value) -> Result<Value> {
    let (is_row, is_column) = (b.rank(left) == 1, b.rank(right) == 1);
    let left = if is_row { b.merge(left, 0..0)? } else { left };
    let right = if is_column { b.merge(right, 1..1)? } else { right };
    let product = b.matmul(left, right)?;
    let rank = b.rank(product);
    b.regroup(product, rank - 1 - usize::from(is_row)..rank - usize::from(!is_column), &[])
}

/// The first two inputs, each transposed if the node says so.
pub fn factors(site: &mut Site) -> Result<[Value; 2]> {
    let mut factors: [Value; 2] = site.inputs()?;
    for (factor, flag) in factors.iter_mut().zip(["transA", "transB"]) {
        if site.attributes.flag(flag, false)? {
            *factor = site.transpose(*factor)?;
        }
    }
    Ok(factors)
}

/// `x` times the attribute `name`.
pub fn scaled(site: &mut Site, x: Value, name: &str) -> Result<Value> {
    match site.attributes.float(name, 1.0)? {
        1.0 => Ok(x),
        factor => site.scale(x, factor),
    }
}

pub fn gemm(site: &mut Site) -> Result<Value> {
    let [left, right] = factors(site)?;
    site.dims::<2>(left).and(site.dims::<2>(right))?;
    let product = site.matmul(left, right).and_then(|product| scaled(site, product, "alpha"))?;
    let has_weight = site.attributes.float("beta", 1.0)? != 0.0;
    let Some(addend) = site.optional(2).filter(|_| has_weight) else { return Ok(product) };
    let addend = scaled(site, addend, "beta")?;
    site.add(product, addend)
}

/// A tensor with a label for each axis. Those of `...` are numbers that count back from its end.
struct Term {
    value: Value,
    labels: Vec<u8>,
}

fn labels_of(text: &str, rank: impl Fn(usize) -> usize) -> Result<Vec<u8>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    ensure!(
        before.chars().chain(after.chars()).all(|it| it.is_ascii_alphabetic()),
        "{text:?} is not a term of an equation"
    );
    let named = before.len() + after.len();
    let unnamed = if named < text.len() { rank(named).saturating_sub(named) } else { 0 };
    Ok(before.bytes().chain((0..unnamed as u8).rev()).chain(after.bytes()).collect())
}

fn einsum(site: &mut Site) -> Result<Value> {
    let equation =
        site.attributes.string("equation")?.with_context(|| missing("equation"))?.replace(' ', "");
    let (given, wanted) = equation
        .split_once("->")
        .map_or((&*equation, None), |(given, wanted)| (given, Some(wanted)));
    let (values, mut terms, mut uses) = (site.all_inputs()?, Vec::new(), BTreeMap::new());
    ensure!(
        given.split(',').count() == values.len(),
        "{equation:?} does not fit {} inputs",
        values.len()
    );
    for (text, value) in given.split(',').zip(values) {
        let labels = labels_of(text, |_| site.rank(value))?;
        ensure!(labels.len() == site.rank(value), "{text:?} does not fit {:?}", site.shape(value));
        labels.iter().for_each(|&label| *uses.entry(label).or_insert(0) += 1);
        terms.push(Term { value, labels }.without_repeats(site)?);
    }
    let unnamed = uses.range(..b'A').count();
    let implied = format!(
        "...{}",
        uses.range(b'A'..)
            .filter(|&(_, &uses)| uses == 1)
            .map(|(&it, _)| char::from(it))
            .collect::<String>()
    );
    let wanted = labels_of(wanted.unwrap_or(&implied), |named| named + unnamed)?;

    let mut last_use = BTreeMap::new();
    for (at, term) in terms.iter().enumerate() {
        last_use.extend(term.labels.iter().map(|&label| (label, at)));
    }
    last_use.extend(wanted.iter().map(|&label| (label, usize::MAX)));
    let mut result = terms.remove(0);
    for (at, next) in (1..).zip(terms) {
        let later = last_use.iter().filter(|&(_, &last)| last > at).map(|(&label, _)| label);
        result = result.times(site, next, &Vec::from_iter(later))?;
    }
    let result = result.keeping(site, &wanted)?;
    let order = result.axes_of(&wanted);
    ensure!(order.len() == wanted.len(), "{equation:?} asks for an axis that no input has");
    site.permute(result.value, &order)
}

impl Term {
    fn axes_of(&self, labels: &[u8]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|it| it == label)).collect()
    }

    /// Takes the diagonal wherever two axes share a label.
    fn without_repeats(mut self, b: &mut Builder) -> Result<Self> {
        while let Some(second) =
            (0..self.labels.len()).find(|&it| self.labels[..it].contains(&self.labels[it]))
        {
            let label = self.labels.remove(second);
            let first = self.axes_of(&[label])[0];
            let (size, other) = (b.shape(self.value)[first], b.shape(self.value)[second]);
            ensure!(size == other, "a diagonal needs equal sizes, not {size} and {other}");
            let square = b
                .move_axis(self.value, second, first + 1)
                .and_then(|it| b.merge(it, first..first + 2))?;
            self.value = b.slice_by(square, first, 0, size, size + 1)?;
        }
        Ok(self)
    }

    /// Sums over the axes with other labels.
    fn keeping(mut self, b: &mut Builder, labels: &[u8]) -> Result<Self> {
        let (kept, summed): (Vec<usize>, Vec<_>) =
            (0..self.labels.len()).partition(|&it| labels.contains(&self.labels[it]));
        let shape: Vec<usize> = kept.iter().map(|&axis| b.shape(self.value)[axis]).collect();
        self.value = b.sum(self.value, &summed).and_then(|sum| b.reshape(sum, &shape))?;
        self.labels.retain(|label| labels.contains(label));
        Ok(self)
    }

    /// One batched matrix product, which keeps the labels that are needed `later`.
    fn times(self, b: &mut Builder, other: Self, later: &[u8]) -> Result<Self> {
        let left = self.keeping(b, &[&other.labels, later].concat())?;
        let right = other.keeping(b, &[&left.labels, later].concat())?;
        let (shared, rows): (Vec<u8>, Vec<u8>) =
            left.labels.iter().partition(|it| right.labels.contains(it));
        let (batch, depth): (Vec<u8>, Vec<u8>) = shared.iter().partition(|it| later.contains(it));
        let columns: Vec<u8> =
            right.labels.iter().filter(|it| !shared.contains(it)).copied().collect();
        let sizes = |b: &Builder, term: &Self, labels: &[u8]| {
            term.axes_of(labels).into_iter().map(|it| b.shape(term.value)[it]).collect::<Vec<_>>()
        };
        let mut as_matrices = |term: &Self, down: &[u8], across: &[u8]| {
            let matrix = [down, across].map(|labels| sizes(b, term, labels).iter().product());
            let (shape, order) = (
                [&sizes(b, term, &batch)[..], &matrix].concat(),
                term.axes_of(&[&batch, down, across].concat()),
            );
            shuffle(b, term.value, &b.shape(term.value), &order, &shape)
        };
        let [first, second] =
            [as_matrices(&left, &rows, &depth)?, as_matrices(&right, &depth, &columns)?];
        let (product, own) = (
            b.matmul(first, second)?,
            [sizes(b, &left, &rows), sizes(b, &right, &columns)].concat(),
        );
        let value = b.regroup(product, batch.len()..batch.len() + 2, &own)?;
        Ok(Self { value, labels: [batch, rows, columns].concat() })
    }
}
