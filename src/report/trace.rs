//! A profile in Chrome's trace format, which Perfetto opens.

use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::text::printable_json;
use crate::measure::profile::Profile;

pub fn write(title: &str, profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let names = [("process_name", title), ("thread_name", "steps")].map(
        |(what, name)| json!({"name": what, "ph": "M", "pid": 1, "tid": 1, "args": {"name": name}}),
    );
    let calls = profile.events.iter().map(|event| {
        let step = &profile.steps[event.step];
        // Cut to whole nanoseconds, a call could seem to outlast the start of the next, and be dropped.
        let duration_us = (event.ms * 1e3 - 0.002).max(0.0);
        let [flops, bytes] = [step.work.flops, step.work.bytes].map(|it| it / step.calls as u64);
        json!({
            "name": step.name, "cat": step.op, "ph": "X", "pid": 1, "tid": 1,
            "ts": event.start_ms * 1e3, "dur": duration_us,
            "args": {"op": step.op, "kernel": step.kernel, "flops": flops, "bytes": bytes},
        })
    });
    let events = Vec::from_iter(names.into_iter().chain(calls));
    let trace = json!({"displayTimeUnit": "ms", "traceEvents": events});
    Ok(writeln!(out, "{}", printable_json(&trace.to_string()))?)
}
