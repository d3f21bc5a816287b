//! The boundary between plans and devices: a back end is memory, copies, and a kernel per primitive.

use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Result};

use super::plan::Plan;
use super::tensor::DType;

/// An allocation, which lasts as long as its back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub memory: Memory,
    pub offset_bytes: usize,
}

/// Steps that a back end has made ready to run.
#[derive(Clone, Copy, Debug)]
pub struct Routine(pub usize);

/// What a back end keeps for each. Those that were discarded are `None`, until their numbers serve again.
pub struct Routines<T>(Vec<Option<T>>);

impl<T> Default for Routines<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Routines<T> {
    pub fn add(&mut self, prepared: T) -> Routine {
        let number = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        self.0.resize_with(self.0.len().max(number + 1), || None);
        self.0[number] = Some(prepared);
        Routine(number)
    }

    pub fn get(&mut self, routine: Routine) -> Result<&mut T> {
        self.0[routine.0].as_mut().context("the routine was discarded")
    }

    pub fn remove(&mut self, routine: Routine) {
        self.0[routine.0] = None;
    }
}

/// The error of a device whose own memory is full.
#[derive(Clone, Copy, Debug)]
pub struct OutOfMemory {
    pub needed_bytes: usize,
    pub free_bytes: usize,
}

impl OutOfMemory {
    /// A batch that should fit, if one of `batch` did not.
    pub fn fitting_batch(self, batch: usize) -> Option<usize> {
        // Half is left for what had yet to be allocated.
        let share = self.free_bytes as f64 / 2.0 / self.needed_bytes as f64;
        Some(1 << ((batch as f64 * share.min(0.5)) as usize).checked_ilog2()?)
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [needed, free] = [self.needed_bytes, self.free_bytes].map(|it| it as f64 / 1e6);
        write!(
            f,
            "the GPU is out of memory: it needs {needed:.1} MB more at least, and has {free:.1} MB free; free some, or use a smaller batch or --device cpu"
        )
    }
}

impl error::Error for OutOfMemory {}

/// The most that a device can do in a second.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// In f32, two for a multiply-add.
    pub flops_per_second: f64,
    /// Read from main memory.
    pub bytes_per_second: f64,
}

/// How the ranks of a job reach each other. All make the calls that involve them all in the same
/// order. A failure ends the job.
pub trait Link {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Waits for the others.
    fn sum(&self, values: &mut [f64]);
    fn sum_floats(&self, terms: &[f32], sums: &mut [f32]);
    /// Gives all the ranks the `bytes` of `root`.
    fn broadcast(&self, root: usize, bytes: &mut [u8]);
    /// Returns at once. The sum of the first half of `buffer` goes to the second.
    fn start_sum(&self, tag: usize, buffer: Vec<f32>);
    fn finish_sum(&self, tag: usize) -> Vec<f32>;
    /// Returns at once.
    fn send(&self, to: usize, tag: usize, bytes: Vec<u8>);
    fn receive(&self, from: usize, tag: usize, bytes: &mut [u8]);
    /// Ends all the ranks.
    fn abort(&self, status: u8) -> !;
}

/// Where a tensor lies, and its size in bytes.
pub type Piece = (Address, usize);

/// Sums of f32 over all ranks that stay on their devices.
pub trait DeviceSums {
    /// `pieces` may change once this has returned.
    fn start(&mut self, tag: usize, pieces: &[Piece]) -> Result<()>;
    fn finish(&mut self, tag: usize, pieces: &[Piece]) -> Result<()>;
}

pub trait Backend {
    /// As `--device` names it.
    fn device(&self) -> String;

    /// What runs the kernels, such as an instruction set or the model of a GPU.
    fn hardware(&self) -> String;

    /// Of its own memory. `None` if it works in the host's.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// The 16-bit floats that its products take as they are, to sum in f32.
    fn narrow_factors(&self) -> &'static [DType] {
        &[]
    }

    /// The one that its products can round f32 factors to as they read them, if a plan says so.
    fn rounds_factors_to(&self) -> Option<DType> {
        None
    }

    /// Lets [`Self::sums`] work, on all ranks or on none. They must all be on this kind of device.
    fn join(&mut self, _link: &dyn Link) -> Result<()> {
        Ok(())
    }

    /// `None` if sums over the ranks must pass through the host.
    fn sums(&mut self) -> Option<&mut dyn DeviceSums> {
        None
    }

    /// Takes a fraction of a second, and up to a gigabyte.
    fn measure_peaks(&mut self) -> Result<Peaks>;

    /// Zeroed, and aligned to 64 bytes.
    fn allocate(&mut self, size_bytes: usize) -> Result<Memory>;

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Between two allocations.
    fn copy(&mut self, from: Address, to: Address, size_bytes: usize) -> Result<()>;

    /// Waits for all that has been asked of the device, and so may give the error of a run.
    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()>;

    /// Does all that can be done once for `plan`. Its buffers lie at `addresses`, but for the
    /// constants, which the back end keeps in whatever form suits its kernels.
    fn prepare(&mut self, plan: &Plan, addresses: &[Option<Address>]) -> Result<Routine>;

    /// Appends the time of each step to `times`, if that is given.
    fn run(&mut self, routine: Routine, times: Option<&mut Vec<Duration>>) -> Result<()>;

    /// Frees what `prepare` made.
    fn discard(&mut self, routine: Routine);
}
