//! How likely a classifier finds each class.

use super::lanes;

/// The logarithm of each class's probability.
pub struct Prediction(pub(super) Vec<f32>);

impl Prediction {
    pub fn from_logits(logits: &[f32]) -> Self {
        // Shifted by the maximum, since exp overflows f32 a little above 88.
        let highest = lanes::highest(logits);
        let [sum] = lanes::sums(
            [logits; 2],
            #[inline(always)]
            |logit, _| [lanes::exp(logit - highest).into()],
        );
        let log_sum = sum.ln() as f32;
        Self(logits.iter().map(|logit| logit - highest - log_sum).collect())
    }

    /// A probability that was rounded to 0 is raised, so that a loss stays finite.
    pub fn from_probabilities(probabilities: &[f32]) -> Self {
        Self(probabilities.iter().map(|it| it.clamp(f32::MIN_POSITIVE, 1.0).ln()).collect())
    }

    pub fn log_probabilities(&self) -> &[f32] {
        &self.0
    }

    /// The likeliest classes, best first, each with its probability.
    pub fn top(&self, count: usize) -> Vec<(usize, f32)> {
        let mut classes: Vec<usize> = (0..self.0.len()).collect();
        classes.sort_by(|&a, &b| self.0[b].total_cmp(&self.0[a]));
        classes.into_iter().take(count).map(|class| (class, self.0[class].exp())).collect()
    }
}

/// Of equal scores, the first.
pub fn best_class(scores: &[f32]) -> usize {
    let highest = lanes::highest(scores);
    scores.iter().position(|&it| it == highest).unwrap_or(0)
}
