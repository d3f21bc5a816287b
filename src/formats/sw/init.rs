//! The first values of parameters.

use anyhow::{Result, bail, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::formats::wording::suggestion;
use crate::runtime::tensor::{DType, Scalar, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Fill(f64),
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, std: f64 },
}

impl Init {
    pub fn within(bound: f64) -> Self {
        Self::Uniform { low: -bound, high: bound }
    }

    /// Reads the `init` of a parameter of `shape`, which is laid out as `[out, in, kernel...]`.
    pub fn parse(text: &str, shape: &[usize]) -> Result<Self> {
        let kernel: f64 = shape.iter().skip(2).map(|&size| size as f64).product();
        let fan = |size: Option<&usize>| size.map_or(1.0, |&size| size as f64 * kernel);
        let (fan_out, fan_in) = (fan(shape.first()), fan(shape.get(1).or(shape.first())));
        let centred = |variance: f64| Self::Normal { mean: 0.0, std: variance.sqrt() };
        let named = [
            ("zeros", Self::Fill(0.0)),
            ("ones", Self::Fill(1.0)),
            ("xavier_uniform", Self::within((6.0 / (fan_in + fan_out)).sqrt())),
            ("xavier_normal", centred(2.0 / (fan_in + fan_out))),
            ("kaiming_uniform", Self::within((3.0 / fan_in).sqrt())),
            ("kaiming_normal", centred(2.0 / fan_in)),
        ];
        if let Some((_, init)) = named.iter().find(|(name, _)| *name == text) {
            Ok(*init)
        } else if let Some([mean, std]) = arguments(text, "normal") {
            ensure!(std >= 0.0, "the standard deviation {std} is negative");
            Ok(Self::Normal { mean, std })
        } else if let Some([low, high]) = arguments(text, "uniform") {
            ensure!(low <= high, "the lower bound {low} is above the upper bound {high}");
            Ok(Self::Uniform { low, high })
        } else {
            let names = named.map(|(name, _)| name);
            let mut hint = suggestion(text, names);
            if hint.is_empty() {
                hint =
                    format!("; use {}, normal(mean, std) or uniform(low, high)", names.join(", "));
            }
            bail!("{text:?} is not an initialiser{hint}")
        }
    }

    /// Each key has its own stream, so adding a parameter leaves the others as they were.
    pub fn tensor(self, dtype: DType, shape: &[usize], seed: u64, key: &str) -> Tensor {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(fnv1a(key));
        let values = (0..shape.iter().product::<usize>()).map(|_| match self {
            Self::Fill(value) => value,
            Self::Uniform { low, high } => low + (high - low) * random.random::<f64>(),
            Self::Normal { mean, std } => mean + std * random.sample::<f64, _>(StandardNormal),
        });
        Tensor::from_scalars(dtype, shape, values.map(Scalar::Float))
    }
}

/// The numbers in `function(a, b)`.
fn arguments(text: &str, function: &str) -> Option<[f64; 2]> {
    let inside = text.strip_prefix(function)?.trim().strip_prefix('(')?.strip_suffix(')')?;
    let number = |text: &str| text.trim().parse().ok().filter(|value: &f64| value.is_finite());
    let (first, second) = inside.split_once(',')?;
    Some([number(first)?, number(second)?])
}

/// The standard library's hashes may change between releases; initial weights must not.
fn fnv1a(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
