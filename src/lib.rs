//! The inside of the `shrew` binary. This library exists for the tests and promises no API.
//!
//! Imports point down the list: commands, report, quantize, measure, train, infer, data, formats, model, runtime.

pub mod commands;
pub mod data;
pub mod formats;
pub mod infer;
pub mod measure;
pub mod model;
pub mod quantize;
pub mod report;
pub mod runtime;
pub mod train;
