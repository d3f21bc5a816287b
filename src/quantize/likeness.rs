//! How like the original's a quantized model's outputs are.

use std::borrow::Cow;

use serde::Serialize;

use super::samples::Batch;
use crate::infer::{ClassScores, best_class, lanes};
use crate::runtime::tensor::{DType, Tensor};

/// A shorter row is more likely a few measures than scores, and would have little left.
const MIN_CENTRED: usize = 8;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Likeness {
    /// The share of equal top classes, or of equal values where outputs are integers.
    pub agreement: Option<f64>,
    /// From the original's probabilities to the new ones, in nats.
    pub kl: Option<f64>,
    /// Of all of an output's values, for the output where it is least.
    pub cosine: Option<f64>,
    /// The same with each row of scores less its mean, which may be far larger than what matters.
    #[serde(skip)]
    centred_cosine: Option<f64>,
    pub accuracy_before: Option<f64>,
    pub accuracy_after: Option<f64>,
    /// How many finite values became NaN or infinite.
    #[serde(skip)]
    pub spoilt: usize,
    /// How many outputs had another shape, and were passed over.
    #[serde(skip)]
    pub reshaped: usize,
}

impl Likeness {
    /// What `--min-agreement` bounds.
    pub fn bounded(&self) -> Option<f64> {
        self.agreement.or(self.cosine)
    }

    /// From 0 for the same outputs.
    pub fn distance(&self) -> f64 {
        if self.spoilt > 0 {
            f64::INFINITY
        } else {
            1.0 - self
                .cosine
                .or(self.agreement)
                .unwrap_or(1.0)
                .min(self.centred_cosine.unwrap_or(1.0))
        }
    }

    /// What tells best how much a change matters.
    pub fn loss(&self) -> f64 {
        self.kl.filter(|_| self.spoilt == 0).unwrap_or(self.distance())
    }
}

#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    count: usize,
}

impl Mean {
    fn add(&mut self, value: impl Into<f64>) {
        (self.sum, self.count) = (self.sum + value.into(), self.count + 1);
    }

    fn value(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

#[derive(Default)]
pub struct Tally {
    /// For each output of floats: the sums of the products, and of each side's squares.
    products: Vec<Option<[f64; 3]>>,
    centred: Option<[f64; 3]>,
    agreement: Mean,
    kl: Mean,
    accuracies: [Mean; 2],
    spoilt: usize,
    reshaped: usize,
}

/// Adds the sums of the products, and of each side's squares, of the values less their `means`.
/// Returns how many pairs are finite, and how many are so only on the first side: those are passed over.
fn add_products(all: &mut [f64; 3], rows: [&[f32]; 2], means: [f64; 2]) -> [usize; 2] {
    let [both, olds, news, finite, spoilt] = lanes::sums(
        rows,
        #[inline(always)]
        |old, new| {
            let (was_finite, is_finite) = (old.is_finite(), old.is_finite() & new.is_finite());
            let old = if is_finite { f64::from(old) - means[0] } else { 0.0 };
            let new = if is_finite { f64::from(new) - means[1] } else { 0.0 };
            [old * new, old * old, new * new, is_finite.into(), (was_finite & !is_finite).into()]
        },
    );
    all.iter_mut().zip([both, olds, news]).for_each(|(sum, it)| *sum += it);
    [finite as usize, spoilt as usize]
}

/// One class's part of the divergence, from the logarithms of its probabilities. `q - p` sums to
/// nothing, unless the scores are sigmoids, and keeps each part positive.
#[inline(always)]
fn divergence(old: f32, new: f32) -> [f64; 1] {
    let (p, gap) = (lanes::exp(old), old - new);
    // The terms nearly cancel where the gap is small, and its series does not.
    let series = p * gap * gap * (0.5 - gap * (1.0 / 6.0 - gap / 24.0));
    let part = if gap.abs() < 0.05 { series } else { p * gap - p + lanes::exp(new) };
    [if old.is_finite() { part.into() } else { 0.0 }]
}

/// Without a copy, where it is f32 already.
fn floats<'a>(tensor: &Tensor, bytes: &'a [u8]) -> Cow<'a, [f32]> {
    let whole = bytemuck::try_cast_slice(bytes).ok().filter(|_| tensor.dtype() == DType::F32);
    whole.map_or_else(|| tensor.to_vec().into(), Cow::Borrowed)
}

impl Tally {
    /// Values that were not finite before are passed over.
    pub fn add(&mut self, scores: &ClassScores, batch: &Batch, [before, after]: [&[Tensor]; 2]) {
        self.products.resize(before.len(), None);
        for (index, (old, new)) in before.iter().zip(after).enumerate() {
            if old.shape() != new.shape() {
                self.reshaped += 1;
                continue;
            }
            let count = old.count() * batch.counts[0] / batch.counts[1];
            if !old.dtype().is_float() {
                let pairs =
                    old.scalars().zip(new.scalars()).take(if index == 0 { count } else { 0 });
                pairs.for_each(|(old, new)| self.agreement.add(old == new));
                continue;
            }
            let bytes = [old, new].map(Tensor::bytes);
            let values = [floats(old, &bytes[0]), floats(new, &bytes[1])];
            let (values, mut sums) = (
                values.each_ref().map(|it| &it[..count]),
                self.products[index].unwrap_or_default(),
            );
            let [finite, spoilt] = add_products(&mut sums, values, [0.0; 2]);
            self.spoilt += spoilt;
            if finite + spoilt > 0 {
                self.products[index] = Some(sums);
            }
            if let Some(classes) = scores.classes_in(old.shape()).filter(|_| index == 0) {
                self.add_classes(scores, batch, values, classes);
            }
        }
    }

    fn add_classes(
        &mut self,
        scores: &ClassScores,
        batch: &Batch,
        [old, new]: [&[f32]; 2],
        classes: usize,
    ) {
        let count = old.len();
        let is_one_hot = batch.classes.len() == count;
        let label = |row: usize| match is_one_hot {
            true => batch.classes[row * classes..][..classes].iter().position(|&it| it == Some(1)),
            false => batch
                .classes
                .get(row)
                .copied()
                .flatten()
                .filter(|_| batch.classes.len() == count / classes),
        };
        for (row, (old, new)) in old.chunks_exact(classes).zip(new.chunks(classes)).enumerate() {
            self.add_centred([old, new]);
            let [old, new] = [old, new].map(|it| scores.prediction(it));
            let [old, new] = [&old, &new].map(|it| it.log_probabilities());
            if lanes::has_nan(old) {
                continue;
            }
            let best = [old, new].map(best_class);
            self.agreement.add(best[0] == best[1]);
            self.kl.add(lanes::sums([old, new], divergence)[0]);
            for (accuracy, best) in self.accuracies.iter_mut().zip(best) {
                label(row).into_iter().for_each(|label| accuracy.add(label == best));
            }
        }
    }

    fn add_centred(&mut self, rows: [&[f32]; 2]) {
        let sums = lanes::sums(
            rows,
            #[inline(always)]
            |old, new| [old.into(), new.into()],
        );
        let means = sums.map(|it| it / rows[0].len() as f64);
        if rows[0].len() < MIN_CENTRED || !means.iter().all(|it| it.is_finite()) {
            return;
        }
        add_products(self.centred.get_or_insert_default(), rows, means);
    }

    pub fn likeness(&self) -> Likeness {
        let cosine = |[both, olds, news]: [f64; 3]| match (olds, news) {
            (0.0, 0.0) => 1.0,
            (0.0, _) | (_, 0.0) => 0.0,
            _ => (both / olds.sqrt() / news.sqrt()).min(1.0),
        };
        Likeness {
            agreement: self.agreement.value(),
            kl: self.kl.value(),
            cosine: self.products.iter().flatten().copied().map(cosine).min_by(f64::total_cmp),
            centred_cosine: self.centred.map(cosine),
            accuracy_before: self.accuracies[0].value(),
            accuracy_after: self.accuracies[1].value(),
            spoilt: self.spoilt,
            reshaped: self.reshaped,
        }
    }
}
