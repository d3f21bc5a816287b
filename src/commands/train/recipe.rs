//! Fits the recipe that the flags and the model ask for to the model and the data.

use anyhow::{Result, ensure};

use super::Args;
use crate::commands::exit::usage;
use crate::commands::input::Network;
use crate::data::{Dataset, Unit};
use crate::infer::{ClassScores, Forward, Task};
use crate::model::{Augmentation, Card, Loss, Optimizer, OptimizerKind, Recipe};
use crate::report::Console;
use crate::report::text::counted;

/// For a model that has learnt elsewhere, and must not forget it.
pub fn for_fine_tuning(card: &Card) -> Recipe {
    // A passage is hundreds of samples, each with a score for every token.
    let (epochs, batch_size, lr) = match &card.language {
        None => (5, 16, 1e-4),
        Some(_) if card.generating().is_some() => (2, 4, 5e-5),
        Some(_) => (3, 16, 5e-5),
    };
    Recipe {
        epochs,
        batch_size,
        optimizer: Optimizer { lr, ..Optimizer::new(OptimizerKind::Adam) },
        ..Recipe::default()
    }
}

impl Args {
    /// Settles the batch size for this many `samples`, and what suits only some data.
    pub(super) fn fit(
        &self,
        recipe: &mut Recipe,
        forward: &Forward,
        (unit, samples): (Unit, usize),
        console: &mut Console,
    ) {
        recipe.batch_size = match (forward.fixed_batch(), self.settings.batch_size) {
            (Some(fixed), None) => recipe.batch_size.min(samples).next_multiple_of(fixed),
            _ => recipe.batch_size.min(samples),
        };
        if let Some(fixed) = forward.fixed_batch().filter(|&it| it != recipe.batch_size) {
            console.note(&format!("The model takes {} at a time, so a batch goes through it in parts; a named first axis would be faster", counted(fixed, "sample", "samples")));
        }
        if unit != Unit::Image {
            recipe.augment = Augmentation::default();
        }
        let updates = recipe.updates(samples);
        if recipe.schedule.warmup_steps > updates {
            let updates = counted(updates, "update", "updates");
            console.warn(format!(
                "the warm-up is longer than the run's {updates}, so the rate never reaches --lr"
            ));
        }
    }

    /// Settles the loss, for passes of this many `samples`.
    pub(super) fn task(
        &self,
        recipe: &mut Recipe,
        (network, forward): (&Network, &Forward),
        (data, samples): (&Dataset, usize),
        console: &mut Console,
    ) -> Result<Task> {
        let last = ClassScores::of(forward.model);
        let lack = match (recipe.loss, last.last_operator()) {
            (Some(Loss::Nll), "Gemm" | "MatMul" | "Conv" | "Add" | "Softmax") => {
                Some(("log-probabilities", Loss::CrossEntropy))
            }
            (Some(Loss::Bce), "Gemm" | "MatMul" | "Conv" | "Add") => {
                Some(("probabilities", Loss::BceWithLogits))
            }
            _ => None,
        };
        if let Some(((wanted, better), loss)) = lack.zip(recipe.loss) {
            let (loss, name) = (loss.name(), better.name());
            if let Network::BuiltIn(_) = network {
                console.note(&format!(
                    "Using {name}, which is {loss} for a network that gives logits"
                ));
                recipe.loss = Some(better);
            } else {
                console.warn(format!("{loss} takes {wanted}, which the model does not seem to give; use --loss {name}"));
            }
        }
        let task = forward.task(data, samples, recipe.loss)?;
        recipe.loss = Some(task.loss);
        if !matches!(task.loss, Loss::CrossEntropy | Loss::Nll) {
            ensure!(
                self.settings.label_smoothing.is_none_or(|it| it == 0.0),
                usage("--label-smoothing is for cross-entropy and nll")
            );
            recipe.label_smoothing = 0.0;
        }
        Ok(task)
    }
}
