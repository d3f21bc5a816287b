//! Where time and memory go: inputs for any model, timed runs, and what they add up to.

pub mod check;
pub mod comparison;
pub mod inputs;
pub mod kernels;
pub mod memory;
pub mod phases;
pub mod profile;
pub mod roofline;
pub mod shapes;
pub mod spectrum;
pub mod timing;
