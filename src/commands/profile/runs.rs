//! The three kinds of work that can be profiled.

use std::time::Instant;

use anyhow::{Result, anyhow};
use serde::Serialize;

use crate::commands::workload::Workload;
use crate::infer::Decoder;
use crate::measure::phases::Phases;
use crate::measure::profile::Profile;
use crate::measure::timing::{Budget, ms};
use crate::model::Model;
use crate::runtime::room::NoRoom;
use crate::runtime::{Runner, Session};
use crate::train::Rehearsal;

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Prompt,
    Decoding,
}

pub struct Measured {
    pub profile: Profile,
    pub plan_ms: f64,
    pub training: Option<String>,
    pub phase: Option<Phase>,
}

pub fn inference(workload: &Workload, session: &mut Session, budget: Budget) -> Result<Measured> {
    let (model, graph) = (&workload.model, workload.model.graph()?);
    let mut runner = Runner::new(graph, &model.tensors, workload.seed)?;
    let mut run = |session: &mut Session| {
        runner.run(session, &workload.inputs).map(drop).map_err(|error| workload.advise(error))
    };
    run(session)?;
    let plan_ms = ms(session.planning);
    Ok(Measured {
        profile: Profile::record(graph, session, budget, run)?,
        plan_ms,
        training: None,
        phase: None,
    })
}

/// Both phases, unless `only` one is wanted.
pub fn writing(
    (model, phases): (&Model, &Phases),
    only: Option<Phase>,
    session: &mut Session,
    budget: Budget,
) -> Result<Vec<Measured>> {
    let mut decoder = Decoder::new(&phases.stepwise, model)?;
    phases.read(&mut decoder, session)?;
    let plan_ms = ms(session.planning);
    let wanted = [Phase::Prompt, Phase::Decoding]
        .into_iter()
        .filter(|&it| only.is_none_or(|only| it == only));
    let measured = wanted.map(|phase| {
        let profile =
            Profile::record(&phases.stepwise.graph, session, budget, |session| match phase {
                Phase::Prompt => phases.read(&mut decoder, session),
                Phase::Decoding => phases.write(1, &mut decoder, session),
            })?;
        Ok(Measured { profile, plan_ms, training: None, phase: Some(phase) })
    });
    measured.collect()
}

pub fn training(workload: &Workload, session: &mut Session, budget: Budget) -> Result<Measured> {
    let start = Instant::now();
    let step =
        Rehearsal::compile(&workload.model, &workload.inputs, session).map_err(
            |error| match error.is::<NoRoom>() {
                true => anyhow!("cannot train it: {error:#}; give it a smaller batch with --dim"),
                false => anyhow!("cannot train it: {error:#}; profile it without --train"),
            },
        )?;
    let plan_ms = ms(start.elapsed());
    let run = |session: &mut Session| step.run(session).map_err(|error| workload.advise(error));
    let mut profile = Profile::record(workload.model.graph()?, session, budget, run)?;
    profile.mark_gradients();
    Ok(Measured { profile, plan_ms, training: Some(step.description), phase: None })
}
