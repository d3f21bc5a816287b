//! A profile as text.

use console::truncate_str;

use super::{Phase, Summary};
use crate::measure::profile::{Group, Profile};
use crate::measure::roofline::rate;
use crate::report::table::{Table, bar};
use crate::report::text::{counted, grouped, printable};
use crate::report::units::{amount, bytes, figures, time};

const MAX_INPUTS_SHOWN: usize = 4;
/// Time outside the steps is mentioned from this share of a run.
const NOTABLE_SHARE: f64 = 0.05;
/// From this many columns there is room for longer bars and whole operator names.
const WIDE: usize = 110;
const COSTS: [&str; 7] = [">time", ">share", "", ">FLOPs", ">bytes", ">GFLOP/s", "bound"];

/// Each with its title, which is empty where it goes on from the one before.
pub fn facts(summary: &Summary, profile: &Profile) -> Vec<(&'static str, String)> {
    let Summary { total_ms, flops, peaks, inputs, .. } = summary;
    let (mut facts, mut inputs) = (Vec::new(), &inputs[..]);
    if let (Some(phase), Some(tokens), Some(speed)) =
        (summary.phase, summary.prompt_tokens, summary.tokens_per_second)
    {
        let (tokens, speed) = (counted(tokens, "token", "tokens"), figures(speed));
        facts.push(match phase {
            Phase::Prompt => ("Prompt", format!("{tokens}, at {speed} a second")),
            Phase::Decoding => {
                ("Decoding", format!("one token after {tokens}, at {speed} a second"))
            }
        });
        inputs = &[];
    }
    for (index, input) in inputs.iter().take(MAX_INPUTS_SHOWN).enumerate() {
        facts.push((if index == 0 { "Inputs" } else { "" }, input.to_string()));
    }
    if inputs.len() > MAX_INPUTS_SHOWN {
        facts.push(("", format!("and {} more", inputs.len() - MAX_INPUTS_SHOWN)));
    }
    facts.extend(summary.training.iter().map(|it| ("Training", format!("one step: {it}"))));
    let (runs, spread) = (counted(summary.runs, "run", "runs"), time(summary.spread_ms));
    facts.push(("Time", format!("{} ± {spread}, the median of {runs}", time(*total_ms))));
    let outside_ms = total_ms - profile.steps_ms();
    if outside_ms > NOTABLE_SHARE * total_ms {
        facts.push(("", format!("{} of it is outside the steps below", time(outside_ms))));
    }
    let speed = figures(rate(*flops, *total_ms));
    facts.push(("Work", format!("{} FLOPs, at {speed} GFLOP/s", amount(*flops as f64))));
    let peak = summary.peak_bytes.map(|it| format!("{} at the peak; ", bytes(it)));
    let (parameters, weights) = (grouped(summary.parameters), bytes(summary.weight_bytes));
    let peak = peak.unwrap_or_default();
    facts.push(("Memory", format!("{peak}{weights} of weights, {parameters} parameters")));
    let (load, plan) = (time(summary.load_ms), time(summary.plan_ms));
    facts.push(("Start", format!("{load} to load, {plan} to plan")));
    let [arithmetic, memory] = [peaks.gflops_per_second, peaks.gbytes_per_second].map(figures);
    let machine = &summary.machine;
    facts.push(("Machine", format!("{machine}; peaks of {arithmetic} GFLOP/s and {memory} GB/s")));
    facts
}

/// `room` is the terminal's width. Without a terminal there are no bars, and no name is cut.
pub fn render(summary: &Summary, profile: &Profile, top: usize, room: Option<usize>) -> String {
    let mut text = printable(summary.model);
    for (title, fact) in facts(summary, profile) {
        text += &format!("\n  {title:<9}{}", printable(&fact));
    }
    if profile.steps.is_empty() {
        return text + "\n\nThere are no steps: its outputs are constants or its own inputs.";
    }
    let (is_narrow, steps_ms) = (room.is_some_and(|it| it < WIDE), profile.steps_ms());
    let share = |ms: f64| format!("{:.1}%", 100.0 * ms / steps_ms.max(f64::MIN_POSITIVE));
    let costs = |group: &Group, slowest_ms: f64, bar_width: usize| {
        let Group { ms, work, .. } = *group;
        [
            time(ms),
            share(ms),
            room.map(|_| bar(ms / slowest_ms, bar_width)).unwrap_or_default(),
            amount(work.flops as f64),
            amount(work.bytes as f64),
            figures(rate(work.flops, ms)),
            summary.peaks.bound(work, ms).0.abbreviation().into(),
        ]
    };

    let operators = profile.by_operator();
    let mut table = Table::new(&[&["operator", ">steps"][..], &COSTS].concat());
    for group in &operators {
        let cells = [group.name.into(), grouped(group.steps)];
        table.add(cells.into_iter().chain(costs(group, operators[0].ms, 10)));
    }
    text += &format!("\n\n{}", table.render(room));

    let nodes = profile.by_node();
    let (shown, rest) = nodes.split_at(top.min(nodes.len()));
    let mut table = Table::new(&[&["node", "operator"][..], &COSTS].concat());
    for group in shown {
        let (op, bar_width) = match is_narrow {
            true => (truncate_str(&printable(group.op), 10, "…").into_owned(), 4),
            false => (group.op.into(), 10),
        };
        table.add([group.name.into(), op].into_iter().chain(costs(group, nodes[0].ms, bar_width)));
    }
    text += &format!("\n\n{}", table.render(room));
    if !rest.is_empty() {
        let (more, ms) =
            (counted(rest.len(), "more node", "more nodes"), rest.iter().map(|it| it.ms).sum());
        text +=
            &format!("\nand {more}: {}, {}; --top {} lists all", time(ms), share(ms), nodes.len());
    }
    text
}
