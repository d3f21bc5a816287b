//! Control flow. A branch whose condition is known is written in place; all else is left for
//! the runner, which has the data. Training has no runner, so there loops are unrolled, and a
//! branch is chosen from the results of both.

use super::prelude::*;
use crate::runtime::lower::Deferred;
use crate::runtime::tensor::Scalar;

pub const RULES: Rules = &[
    ("If", branch),
    ("Loop", repeat),
    ("Scan", scan),
    // A tensor is an optional that is present, and a missing input one that is not.
    ("Optional", |site| {
        site.attributes.accept("type");
        site.input(0)
    }),
    ("OptionalGetElement", |site| site.input(0)),
    ("OptionalHasElement", |site| {
        let is_present = site.optional(0).is_some();
        site.filled(DType::Bool, &[], f64::from(is_present))
    }),
];

pub const SHREW_RULES: Rules =
    &[("Assert", assert), ("StopGradient", |site| site.input(0).and_then(|x| site.detach(x)))];

fn branch(site: &mut Site) -> Result<Value> {
    let (yes, no) = (site.attributes.graph("then_branch")?, site.attributes.graph("else_branch")?);
    let condition = site.input(0)?;
    ensure!(site.type_of(condition).count() == 1, "the condition must be a single value");
    if site.is_whole() && site.work_out(condition)?.is_none() {
        let (condition, results) =
            (site.reshape(condition, &[])?, [site.inline(yes, &[])?, site.inline(no, &[])?]);
        let chosen = results[0].iter().zip(&results[1]).map(|(&yes, &no)| {
            ensure!(site.type_of(yes) == site.type_of(no), Deferred::Control);
            site.eval(select(condition, yes, no))
        });
        let chosen = chosen.collect::<Result<Vec<_>>>()?;
        return site.give(chosen);
    }
    let holds = site.known(0)?.is_some_and(|it| it.scalars().all(Scalar::is_true));
    let outputs = site.inline(if holds { yes } else { no }, &[])?;
    site.give(outputs)
}

/// Each pass becomes instructions of its own.
const MAX_TRAINED_PASSES: usize = 4096;

fn check_passes(passes: usize) -> Result<()> {
    ensure!(
        passes <= MAX_TRAINED_PASSES,
        "a loop that is trained may make at most {MAX_TRAINED_PASSES} passes"
    );
    Ok(())
}

fn repeat(site: &mut Site) -> Result<Value> {
    ensure!(site.is_whole(), Deferred::Control);
    let (body, count) =
        (site.attributes.graph("body")?, site.known_number(0)?.unwrap_or(f64::INFINITY));
    let goes_on = site.optional(1).map_or_else(|| site.filled(DType::Bool, &[], 1.0), Ok);
    let rest = (2..site.input_count()).map(|index| site.input(index));
    let mut carried = [goes_on].into_iter().chain(rest).collect::<Result<Vec<_>>>()?;
    let kept = carried.len();
    let mut collected =
        vec![
            Vec::new();
            body.outputs.len().checked_sub(kept).context("its body gives too few outputs")?
        ];
    for pass in (0..).take_while(|&pass| (pass as f64) < count) {
        if !site.work_out(carried[0])?.context(Deferred::Control)?.scalars().all(Scalar::is_true) {
            break;
        }
        check_passes(pass + 1)?;
        carried.insert(0, site.filled(DType::I64, &[], pass as f64)?);
        carried = site.inline(body, &carried)?;
        collected.iter_mut().zip(carried.split_off(kept)).for_each(|(all, one)| all.push(one));
    }
    for parts in collected {
        carried.push(site.stack(&parts, 0)?);
    }
    site.give(carried.split_off(1))
}

fn scan(site: &mut Site) -> Result<Value> {
    ensure!(site.is_whole() && site.version >= 9, Deferred::Control);
    let (body, mut states) = (site.attributes.graph("body")?, site.all_inputs()?);
    let kept = states.len().checked_sub(site.attributes.count("num_scan_inputs", None)?);
    let kept = kept
        .filter(|&it| it < states.len() && it <= body.outputs.len())
        .context("its inputs do not fit its body")?;
    let [input_axes, input_directions, output_axes, output_directions] =
        ["scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"]
            .map(|name| site.attributes.ints(name));
    let ways = |axes: Option<&[i64]>, directions: Option<&[i64]>, at: usize| {
        [axes, directions].map(|it| it.and_then(|it| it.get(at).copied()).unwrap_or(0))
    };
    let (inputs, outputs) = ((input_axes?, input_directions?), (output_axes?, output_directions?));
    let mut sequences = states.split_off(kept);
    for (at, sequence) in sequences.iter_mut().enumerate() {
        let [axis, direction] = ways(inputs.0, inputs.1, at);
        let axis = resolve_axis(axis, site.rank(*sequence))?;
        let steps_first = site.move_axis(*sequence, axis, 0)?;
        *sequence = if direction == 0 { steps_first } else { site.flip(steps_first, 0)? };
    }
    let (steps, mut collected) =
        (site.shape(sequences[0])[0], vec![Vec::new(); body.outputs.len() - kept]);
    check_passes(steps)?;
    for step in 0..steps {
        for &sequence in &sequences {
            states.push(site.pick(sequence, 0, step)?);
        }
        states = site.inline(body, &states)?;
        collected.iter_mut().zip(states.split_off(kept)).for_each(|(all, one)| all.push(one));
    }
    for (at, mut parts) in collected.into_iter().enumerate() {
        let [axis, direction] = ways(outputs.0, outputs.1, at);
        if direction != 0 {
            parts.reverse();
        }
        let rank = parts.first().map_or(0, |&it| site.rank(it));
        states.push(site.stack(&parts, resolve_axis(axis, rank + 1)?)?);
    }
    site.give(states)
}

fn assert(site: &mut Site) -> Result<Value> {
    let message = site.attributes.string("message")?.unwrap_or("an assertion is false");
    ensure!(
        site.known(0)?.context("it has no condition")?.scalars().all(Scalar::is_true),
        "{message}"
    );
    site.input(0)
}
