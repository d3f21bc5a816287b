//! What quantizing gained and lost.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::commands::context::Context;
use crate::formats::destination::Destination;
use crate::formats::wording::some_of;
use crate::quantize::{Data, Likeness, Outcome, Request, Samples, Verdict};
use crate::report::table::Table;
use crate::report::text::{counted, percent, printable, wrapped};
use crate::report::units::{bytes, figures, number, time};

const WORST: usize = 5;
/// A model that keeps more of its size than this, or takes more of its time, gets a warning.
const HARDLY_SMALLER: f64 = 0.8;
const SLOWER: f64 = 1.25;
/// Shorter runs are too short to warn about.
const MIN_WARNED_MS: f64 = 1.0;

pub struct Report<'a, T> {
    pub output: &'a Destination,
    pub request: Request,
    /// Before and after.
    pub bytes: [u64; 2],
    pub data: Option<&'a Data>,
    pub ties: &'a [[String; 2]],
    pub outcome: &'a Outcome<T>,
}

#[derive(Serialize)]
struct Run<'a> {
    on: &'a str,
    samples: usize,
    #[serde(flatten)]
    likeness: Option<&'a Likeness>,
}

impl<'a> Run<'a> {
    fn new(samples: &'a Samples, likeness: Option<&'a Likeness>) -> Self {
        Self { on: &samples.name, samples: samples.count(), likeness }
    }

    fn describe(&self) -> String {
        format!("on {}, {}", printable(self.on), counted(self.samples, "sample", "samples"))
    }
}

impl<T> Report<'_, T> {
    fn calibration(&self) -> Option<Run<'_>> {
        Some(Run::new(self.data?.calibration.as_ref()?, None))
    }

    fn comparison(&self) -> Option<Run<'_>> {
        Some(Run::new(&self.data?.comparison, self.outcome.likeness.as_ref()))
    }

    pub fn give(&self, context: &mut Context) -> Result<()> {
        self.warnings().into_iter().for_each(|it| context.console.warn(it));
        let Outcome { tensors, bits_per_weight, latency_ms, .. } = self.outcome;
        let document = json!({
            "output": self.output.path().to_string_lossy(),
            "scheme": self.request.family.name(),
            "bytes_before": self.bytes[0],
            "bytes_after": self.bytes[1],
            "bits_per_weight": bits_per_weight,
            "latency_ms_before": latency_ms.map(|it| it[0]),
            "latency_ms_after": latency_ms.map(|it| it[1]),
            "calibration": self.calibration(),
            "comparison": self.comparison(),
            "tensors": tensors,
            "tied": BTreeMap::from_iter(self.ties.iter().map(|[copy, first]| (copy, first))),
        });
        let width = context.results.width();
        let parts = [self.summary(), self.worst(width), wrapped(&self.exceptions(), width)];
        let text = Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join("\n\n");
        context.conclude(document, &text)
    }

    fn warnings(&self) -> Vec<String> {
        let (Outcome { likeness, latency_ms, not_finite, .. }, mut all) =
            (self.outcome, Vec::new());
        if *not_finite > 0 {
            let values = counted(*not_finite, "value", "values");
            all.push(format!("the calibration data has {values} of NaN or infinity; what those reach was passed over"));
        }
        if let Some(it) = likeness.as_ref().filter(|it| it.reshaped > 0) {
            all.push(format!(
                "{} changed shape, and could not be compared",
                counted(it.reshaped, "output", "outputs")
            ));
        }
        if likeness.as_ref().is_some_and(|it| it.bounded().is_none()) {
            all.push("the result is not checked, since the original gave no finite outputs to compare with".into());
        }
        if self.bytes[1] as f64 > HARDLY_SMALLER * self.bytes[0] as f64 {
            all.push(
                "the file is hardly smaller, since little of it is weights that could be quantized"
                    .into(),
            );
        }
        if latency_ms.is_some_and(|[before, after]| after > SLOWER * before.max(MIN_WARNED_MS)) {
            let remedy = if self.request.family.is_integer() {
                ""
            } else {
                "; int8 and int4 have faster kernels"
            };
            all.push(format!("it runs slower than the original here{remedy}"));
        }
        all
    }

    fn summary(&self) -> String {
        let Outcome { tensors, bits_per_weight, latency_ms, likeness, .. } = self.outcome;
        let place = if self.output.is_stdout() {
            "standard output".into()
        } else {
            printable(&self.output.path().to_string_lossy())
        };
        let mut schemes = BTreeMap::<&str, usize>::new();
        tensors
            .iter()
            .filter(|it| it.is_quantized)
            .for_each(|it| *schemes.entry(&it.scheme).or_default() += 1);
        let mut schemes =
            Vec::from_iter(schemes.into_iter().map(|(scheme, count)| format!("{count} {scheme}")));
        let fixed = tensors.iter().filter(|it| it.static_inputs).count();
        schemes.extend((fixed > 0).then(|| format!("{fixed} with static scales for their inputs")));

        let [before, after] = self.bytes;
        let share = figures(100.0 * after as f64 / before as f64);
        let size = format!(
            "{} → {} ({share}%), {} bits per weight",
            bytes(before),
            bytes(after),
            figures(*bits_per_weight)
        );
        let it = likeness.clone().unwrap_or_default();
        let accuracy = it.accuracy_before.zip(it.accuracy_after);
        let advice = if self.data.is_some_and(|it| it.comparison.are_real()) {
            ""
        } else {
            "; --dataset gives real figures"
        };
        let rows = [
            ("Size", Some(size)),
            ("Tensors", Some(schemes.join(", "))),
            (
                "Latency",
                latency_ms.map(|[before, after]| format!("{} → {}", time(before), time(after))),
            ),
            ("Calibrated", self.calibration().map(|it| it.describe())),
            (
                "Compared",
                Some(self.comparison().map_or("on nothing, since it was not run".into(), |it| {
                    it.describe() + advice
                })),
            ),
            (
                "Accuracy",
                accuracy.map(|(before, after)| format!("{} → {}", percent(before), percent(after))),
            ),
            ("Agreement", it.agreement.map(|it| format!("{} of top answers", percent(it)))),
            ("KL", it.kl.map(number)),
            ("Cosine", it.cosine.map(|it| format!("{it:.6}"))),
        ];
        let lines =
            rows.into_iter().filter_map(|(title, text)| Some(format!("\n  {title:<11} {}", text?)));
        format!("Wrote {place}{}", String::from_iter(lines))
    }

    /// By their share of the loss if that was measured, and else by the error in their weights.
    fn worst(&self, width: Option<usize>) -> String {
        let mut worst = Vec::from_iter(
            self.outcome.tensors.iter().filter(|it| it.is_quantized && it.reason.is_none()),
        );
        let total: f64 = worst.iter().filter_map(|it| it.loss).sum();
        let badness = |it: &Verdict| it.loss.unwrap_or(it.error);
        worst.sort_by(|a, b| badness(b).total_cmp(&badness(a)));
        let mut table =
            Table::new(&["worst layers", "encoding", ">error in weights", ">share of loss"]);
        for it in worst.iter().take(WORST) {
            let share = it.loss.map(|it| it / total).filter(|it| it.is_finite());
            table.add([
                it.name.clone(),
                it.encoding.clone(),
                percent(it.error),
                share.map(percent).unwrap_or_default(),
            ]);
        }
        if worst.is_empty() { String::new() } else { table.render(width) }
    }

    fn exceptions(&self) -> String {
        let mut groups = BTreeMap::<_, Vec<&str>>::new();
        for it in &self.outcome.tensors {
            let what = if it.is_quantized {
                format!("Raised to {}", it.encoding)
            } else {
                "Left as it was".into()
            };
            it.reason.iter().for_each(|reason| {
                groups.entry((!it.is_quantized, what.clone(), reason)).or_default().push(&it.name)
            });
        }
        let mut lines = Vec::from_iter(groups.into_iter().map(|((_, what, reason), names)| {
            format!(
                "{}:\n  {}",
                printable(&format!("{what}, since {reason}")),
                printable(&some_of(&names))
            )
        }));
        let copies = Vec::from_iter(self.ties.iter().map(|[copy, _]| copy));
        lines.extend((!copies.is_empty()).then(|| {
            format!(
                "Stored once, since it is a copy of another:\n  {}",
                printable(&some_of(&copies))
            )
        }));
        lines.join("\n")
    }
}
