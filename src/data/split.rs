//! Which samples are learnt from, and which are kept back to watch the learning.

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::runtime::random;

/// The uses of a seed each have numbers of their own. Training has the others.
const SPLIT_STREAM: u64 = 0;

pub struct Split {
    pub training: Vec<usize>,
    pub validation: Vec<usize>,
}

impl Split {
    /// Keeps back the last samples.
    pub fn at_end(samples: usize, share: f64) -> Result<Self> {
        let kept_back = (samples as f64 * share).ceil() as usize;
        ensure!(
            kept_back < samples,
            "validation leaves no sample to train on; add data, or give --validation 0"
        );
        let mut training = Vec::from_iter(0..samples);
        Ok(Self { validation: training.split_off(samples - kept_back), training })
    }

    /// Keeps back the same share of each class, if the samples have `classes`, and leaves each
    /// class a sample to learn from as long as there are others to take.
    pub fn at_random(samples: usize, classes: &[usize], share: f64, seed: u64) -> Result<Self> {
        let count = Self::at_end(samples, share)?.training.len();
        let mut training = Vec::from_iter(0..samples);
        training.shuffle(&mut ChaCha8Rng::seed_from_u64(random::key(seed, SPLIT_STREAM)));
        if count < samples && !classes.is_empty() {
            let mut sizes = vec![0_usize; classes.iter().max().map_or(0, |it| it + 1)];
            classes.iter().for_each(|&class| sizes[class] += 1);
            let mut seen = vec![0_usize; sizes.len()];
            // How far through its class each sample is.
            let mut places = Vec::from_iter(training.iter().map(|&sample| {
                let class = classes[sample];
                seen[class] += 1;
                let place = (seen[class] as f64 - 0.5) / sizes[class] as f64;
                (if seen[class] == 1 { 0.0 } else { place }, sample)
            }));
            places.sort_by(|a, b| a.0.total_cmp(&b.0));
            training = places.into_iter().map(|it| it.1).collect();
        }
        Ok(Self { validation: training.split_off(count), training })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_gives_its_share_and_keeps_a_sample() {
        let classes = [vec![0; 80], vec![1; 19], vec![2]].concat();
        for seed in 0..20 {
            let Split { mut training, validation } =
                Split::at_random(100, &classes, 0.2, seed).unwrap();
            let held = [0, 1, 2]
                .map(|class| validation.iter().filter(|&&it| classes[it] == class).count());
            assert_eq!(held, [16, 4, 0]);
            training.extend(validation);
            training.sort_unstable();
            assert!(training.into_iter().eq(0..100));
        }
    }
}
