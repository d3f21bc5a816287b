//! The processes of a job that `mpirun` or `srun` has started. A process on its own is a job of one.

#[cfg(feature = "mpi")]
mod mpi;

use std::env;
use std::rc::Rc;

use anyhow::Result;

use crate::runtime::backend::Link;

/// Where Open MPI, MPICH and Slurm say how many processes they have started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

#[derive(Default)]
pub struct Ranks {
    pub link: Option<Rc<dyn Link>>,
    /// Among those on this machine.
    pub local_rank: usize,
    /// The other ranks that may use the same cores as this one.
    pub neighbours: usize,
}

impl Ranks {
    pub fn open() -> Result<Self> {
        match SIZE_VARIABLES.iter().find_map(|it| env::var(it).ok()?.parse::<usize>().ok()) {
            None | Some(0 | 1) => Ok(Self::default()),
            #[cfg(feature = "mpi")]
            Some(size) => mpi::join(size),
            #[cfg(not(feature = "mpi"))]
            Some(size) => anyhow::bail!(
                "this is one of {size} processes, but shrew was built without MPI, so each would train a copy of its own; install it with `cargo install --locked --features mpi`"
            ),
        }
    }

    pub fn rank(&self) -> usize {
        self.link.as_ref().map_or(0, |it| it.rank())
    }

    pub fn size(&self) -> usize {
        self.link.as_ref().map_or(1, |it| it.size())
    }

    /// Whether this is the one that reports and saves.
    pub fn is_lead(&self) -> bool {
        self.rank() == 0
    }

    pub fn sum(&self, values: &mut [f64]) {
        self.link.iter().for_each(|it| it.sum(values));
    }

    /// What each rank says, in their order.
    pub fn gather(&self, value: f64) -> Vec<f64> {
        let mut all = vec![0.0; self.size()];
        all[self.rank()] = value;
        self.sum(&mut all);
        all
    }

    /// Whether it holds on every rank.
    pub fn all(&self, holds: bool) -> bool {
        self.gather(holds.into()).into_iter().all(|it| it != 0.0)
    }

    /// Has the lead do `work` before the others, who may then find it done.
    pub fn lead_first<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_lead() {
            work().inspect(|_| _ = self.all(true))
        } else {
            self.all(true);
            work()
        }
    }
}
