//! The CUDA source of a model. It is run once, since shapes may depend on data; the CPU will do.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::json;

use super::Args;
use crate::commands::context::Context;
use crate::commands::sizing::Sizing;
use crate::commands::workload::{Purpose, Subject};
use crate::report::Console;
use crate::runtime::{Device, Runner};
use crate::train::Rehearsal;

pub fn run(path: &Path, args: &Args) -> Result<()> {
    let subject = Subject::open(path, &args.weights, &args.reporting)?;
    let (name, inputs) =
        (subject.name.clone(), Vec::from_iter(subject.files.iter().map(PathBuf::as_path)));
    let mut context = Context::open(&args.machine, Device::Cpu, &args.reporting, &inputs, &[])?;
    let purpose = if args.train { Purpose::Training } else { Purpose::Inference };
    let quiet = &mut Console::new(true);
    let it = subject.prepare(&Sizing::default(), purpose, args.machine.seed, quiet)?;
    let session = &mut context.session;
    session.listing = Some(Default::default());
    let planned = match args.train {
        true => Rehearsal::compile(&it.model, &it.inputs, session).map(drop),
        false => Runner::new(it.model.graph()?, &it.model.tensors, it.seed)
            .and_then(|mut runner| runner.run(session, &it.inputs))
            .map(drop),
    };
    planned.context(name)?;
    let listing = session.listing.take().unwrap_or_default();
    let document = json!({"kernels": listing.names(), "source": listing.source()});
    context.conclude(document, listing.source().trim_end())
}
