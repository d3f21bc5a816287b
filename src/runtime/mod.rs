//! Runs graphs. Nothing here knows of file formats, flags or terminals.

pub mod autodiff;
pub mod backend;
pub mod cpu;
pub mod cuda;
mod device;
mod folding;
pub mod graph;
pub mod link;
pub mod lower;
pub mod plan;
pub mod program;
pub mod random;
pub mod room;
mod runner;
mod session;
pub mod tensor;
#[cfg(test)]
mod tests;

pub use device::Device;
pub use runner::{Runner, Sighting};
pub use session::{Executable, Session, StepCost, TimedRun};

/// Where compiled kernels and downloads are kept.
pub fn cache_folder() -> Option<std::path::PathBuf> {
    std::env::var_os("SHREW_CACHE")
        .map(Into::into)
        .or_else(|| Some(dirs::cache_dir()?.join("shrew")))
}

/// `SHREW_TEST_DEVICE`, which has the kernels' cases run there and not on each instruction set.
#[cfg(test)]
fn device_under_test() -> Option<Device> {
    Some(std::env::var("SHREW_TEST_DEVICE").ok()?.parse().unwrap())
}

/// Settings that make a property test repeatable.
#[cfg(test)]
pub(crate) fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        // On a GPU, a case may have kernels to compile.
        cases: if device_under_test().is_some() { cases.min(40) } else { cases },
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    }
}
