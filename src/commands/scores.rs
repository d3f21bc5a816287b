//! How well a model did on some data, as `train` and `infer` both report it.

use serde::Serialize;

use crate::infer::Metrics;
use crate::model::Card;
use crate::report::table::Table;
use crate::report::text::{grouped, loss, percent};
use crate::report::units::number;

/// The usual `k` of top-k accuracy.
pub const TOP: usize = 5;

#[derive(Serialize)]
pub struct Scores {
    #[serde(flatten)]
    pub metrics: Metrics,
    /// `test`, `validation` or `training`.
    pub split: &'static str,
}

impl Scores {
    pub fn text(&self, card: &Card, shows_confusion: bool) -> String {
        let unit = if card.language.is_some() { "token" } else { "byte" };
        let Metrics { accuracy, samples, top, classes, errors, perplexity, ref confusion, .. } =
            self.metrics;
        let (split, loss) =
            (self.split[..1].to_uppercase() + &self.split[1..], loss(self.metrics.loss));
        let mut text = match (errors, perplexity, accuracy.unwrap_or(0.0)) {
            (Some(it), ..) => format!(
                "{split} R² {:.4}, MAE {}, RMSE {}, loss {loss}",
                it.r2,
                number(it.mae),
                number(it.rmse)
            ),
            (_, Some(it), _) => {
                format!("{split} perplexity {} per {unit}, loss {loss}", number(it))
            }
            (.., accuracy) => {
                let answers = confusion.iter().flatten().sum::<usize>().max(samples);
                let correct = grouped((accuracy * answers as f64).round() as usize);
                format!(
                    "{split} accuracy {} ({correct} of {}), loss {loss}",
                    percent(accuracy),
                    grouped(answers)
                )
            }
        };
        if let Some(it) = classes {
            let top =
                top.map(|it| format!(", top-{} {}", it.k, percent(it.top_k))).unwrap_or_default();
            text += &format!(
                "\nPrecision {}, recall {}, F1 {}{top}",
                percent(it.precision),
                percent(it.recall),
                percent(it.f1)
            );
        }
        if shows_confusion && !confusion.is_empty() {
            let numbers = Vec::from_iter((0..confusion.len()).map(|it| format!(">{it}")));
            let mut table = Table::new(&Vec::from_iter(
                ["true \\ answer"].into_iter().chain(numbers.iter().map(String::as_str)),
            ));
            for (class, row) in confusion.iter().enumerate() {
                let label = Some(card.label(class))
                    .filter(|it| *it != class.to_string())
                    .unwrap_or_default();
                table.add(
                    [format!("{class} {label}")]
                        .into_iter()
                        .chain(row.iter().map(usize::to_string)),
                );
            }
            text += &format!("\n\n{}\n", table.render(None));
        }
        text
    }
}
