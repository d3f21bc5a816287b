//! Holds a device's kernels against the reference, in a report that can go with a bug's.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::commands::context::Context;
use crate::commands::exit::Exit;
use crate::measure::check;
use crate::report::Progress;
use crate::report::table::Table;
use crate::runtime::cuda;

#[derive(Serialize)]
struct Entry {
    name: String,
    holds: bool,
    /// The largest difference, over the largest expected value.
    difference: Option<f64>,
    error: Option<String>,
}

pub fn run(context: &mut Context) -> Result<()> {
    let (cases, mut entries) = (check::cases()?, Vec::new());
    let progress = Progress::of_stage(&context.console, "Checking", cases.len() as u64);
    context.session.isolates_buffers = true;
    for case in cases {
        let found = case.difference(&mut context.session);
        let (difference, error) =
            (found.as_ref().ok().copied(), found.err().map(|it| format!("{it:#}")));
        entries.push(Entry {
            holds: difference.is_some_and(|it| it <= case.tolerance),
            name: case.name,
            difference,
            error,
        });
        progress.advance(1);
    }
    drop(progress);

    let mut cards = cuda::cards().unwrap_or_default().into_iter().flatten();
    let card = cards.find(|it| it.device_name() == context.results.device);
    let libraries = card.map(|it| cuda::libraries_for(&it)).transpose()?;
    let heading = [format!("shrew {}", env!("CARGO_PKG_VERSION")), context.machine()];
    let heading = Vec::from_iter(heading.into_iter().chain(libraries)).join("; ");
    let mut table = Table::new(&["case", ">difference", "result"]);
    for it in &entries {
        let result = it.error.clone().unwrap_or(if it.holds { "ok" } else { "MISMATCH" }.into());
        table.add([
            it.name.clone(),
            it.difference.map(|it| format!("{it:.1e}")).unwrap_or_default(),
            result,
        ]);
    }
    let (failed, all) = (entries.iter().filter(|it| !it.holds).count(), entries.len());
    let document = json!({"machine": heading, "holds": failed == 0, "results": entries});
    let text = format!("{heading}\n{}\n\n{} of {all} cases hold", table.render(None), all - failed);
    let printed = context.conclude(document, &text);
    match failed {
        0 => printed,
        _ => Err(Exit::Check(format!(
            "{failed} of {all} cases differ from the reference; please report this, with the table"
        ))
        .into()),
    }
}
