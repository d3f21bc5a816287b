//! Which back end a name stands for.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use super::backend::Backend;
use super::{cpu, cuda};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let gpu = || name.strip_prefix("cuda:")?.parse().ok().map(Self::Cuda);
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => gpu().context("a device is auto, cpu, cuda or cuda:N"),
        }
    }
}

impl Device {
    /// With the reason for which `Auto` passed over a GPU, if it did. The ranks of a job on one
    /// machine take the GPUs in turn, from the one that is named.
    pub fn open(
        self,
        local_rank: usize,
        threads: usize,
    ) -> Result<(Box<dyn Backend>, Option<Error>)> {
        let on_cpu = |reason| Ok((cpu::open(threads)?, reason));
        match self {
            Self::Cpu => on_cpu(None),
            Self::Cuda(number) => {
                let gpu = open_gpu(number, local_rank, threads);
                Ok((gpu.with_context(|| format!("cannot use cuda:{number}"))?, None))
            }
            Self::Auto => {
                let first =
                    cuda::cards().map(|it| it?.into_iter().cycle().nth(local_rank)).transpose();
                match first.map(|card| cuda::open(card?, threads)).transpose() {
                    Ok(Some(gpu)) => Ok((gpu, None)),
                    other => on_cpu(other.err()),
                }
            }
        }
    }
}

fn open_gpu(number: usize, local_rank: usize, threads: usize) -> Result<Box<dyn Backend>> {
    let cards = cuda::cards()?.context(cuda::NO_DRIVER)?;
    let last = cards.len().checked_sub(1).context(cuda::NO_CARD)?;
    ensure!(number <= last, "the last GPU is cuda:{last}");
    cuda::open(cards[(number + local_rank) % cards.len()].clone(), threads)
}
