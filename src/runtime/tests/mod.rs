//! Holds planned, tuned runs against the reference, and gradients against finite differences.

mod attention;
mod axes;
mod case;
mod integers;
mod kernels;
mod limits;
mod operators;
mod plans;
mod runner;
mod training;
mod weights;
