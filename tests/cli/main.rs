//! The binary, run as users run it: files in; output and exit status out.

mod bad_input;
mod bench;
mod convert;
#[cfg(unix)]
mod examples;
mod families;
mod infer;
mod infer_images;
mod infer_tensors;
mod inspect;
mod language;
#[cfg(target_os = "linux")]
mod limits;
mod long_runs;
mod man;
mod manual;
mod matrix;
mod models;
mod outputs;
mod pictures;
mod profile;
mod quantize;
mod sandbox;
mod tables;
mod texts;
mod tiny;
mod train;
mod user_text;
