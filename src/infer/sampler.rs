//! Draws the next token of a text.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{best_class, lanes};
use crate::model::Sampling;

pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    repetition_penalty: f32,
    random: ChaCha8Rng,
}

impl Sampler {
    /// What `settings` leave out changes nothing.
    pub fn new(settings: Sampling, seed: u64) -> Self {
        Self {
            temperature: settings.temperature.unwrap_or(1.0),
            top_k: settings.top_k.unwrap_or(usize::MAX).max(1),
            top_p: settings.top_p.unwrap_or(1.0),
            repetition_penalty: settings.repetition_penalty.unwrap_or(1.0) as f32,
            random: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    /// The penalty on `earlier` tokens comes first, then the temperature, then `top_k`, then `top_p`
    /// of what that leaves. `logits` has no NaN.
    pub fn draw(&mut self, mut logits: Vec<f32>, earlier: &[u32]) -> u32 {
        if self.repetition_penalty != 1.0 {
            for &token in BTreeSet::from_iter(earlier) {
                let Some(logit) = logits.get_mut(token as usize) else { break };
                *logit *= if *logit < 0.0 {
                    self.repetition_penalty
                } else {
                    self.repetition_penalty.recip()
                };
            }
        }
        let (highest, sharpness) = (lanes::highest(&logits), self.temperature.recip() as f32);
        if !(sharpness.is_finite() && highest.is_finite()) {
            return best_class(&logits) as u32;
        }
        logits.iter_mut().for_each(|it| *it = lanes::exp((*it - highest) * sharpness));
        let [mut total] = lanes::sums(
            [&logits; 2],
            #[inline(always)]
            |weight, _| [weight.into()],
        );
        // Together, those below this weigh too little to be within `top_p`, and most tokens are.
        let least = ((1.0 - self.top_p) / logits.len() as f64) as f32;
        let mut tokens = Vec::from_iter(
            (0..)
                .zip(logits.iter().copied())
                .filter(|it| it.1 >= least || self.top_k < logits.len()),
        );
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if self.top_k < tokens.len() {
            tokens.select_nth_unstable_by(self.top_k, likelier);
            tokens.truncate(self.top_k);
            total = tokens.iter().map(|it| f64::from(it.1)).sum();
        }
        if self.top_p < 1.0 {
            tokens.sort_unstable_by(likelier);
        }
        let sums = Vec::from_iter(tokens.iter().scan(0.0, |sum, it| {
            *sum += f64::from(it.1);
            Some(*sum)
        }));
        let last = sums.partition_point(|&it| it < self.top_p * total).min(sums.len() - 1);
        let mark = self.random.random::<f64>() * sums[last];
        tokens[sums.partition_point(|&it| it <= mark).min(last)].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_as_often_as_the_settings_say() {
        let logits = [0.1, 0.4, 0.2, 0.3].map(f32::ln);
        for (temperature, top_k, top_p, expected) in [
            (1.0, 9, 1.0, [0.1, 0.4, 0.2, 0.3]),
            (0.5, 9, 1.0, [1.0, 16.0, 4.0, 9.0].map(|it| it / 30.0)),
            (1.0, 3, 1.0, [0.0, 4.0, 2.0, 3.0].map(|it| it / 9.0)),
            (1.0, 9, 0.6, [0.0, 4.0, 0.0, 3.0].map(|it| it / 7.0)),
            (0.0, 9, 1.0, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let (temperature, top_k, top_p) = (Some(temperature), Some(top_k), Some(top_p));
            let settings = Sampling { temperature, top_k, top_p, ..Sampling::default() };
            let (mut sampler, mut shares) = (Sampler::new(settings, 0), [0.0_f64; 4]);
            (0..10_000).for_each(|_| shares[sampler.draw(logits.into(), &[]) as usize] += 1e-4);
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.015), "{shares:?}");
        }
    }
}
