//! The flags of a training recipe, laid over the recipe that a model comes with.

use anyhow::Result;
use clap::Args;

use crate::commands::exit::usage;
use crate::commands::flags::{count, fraction, not_negative, one_of, positive};
use crate::formats::sw::Overruled;
use crate::model::{Augmentation, Loss, Optimizer, OptimizerKind, Recipe, Schedule, ScheduleKind};
use crate::report::Console;
use crate::report::text::{counted, grouped};

#[derive(Args)]
#[command(next_help_heading = "Recipe (the defaults are the model's own)")]
pub struct Settings {
    /// How many times to go through the data
    #[arg(long, value_name = "N", value_parser = count)]
    epochs: Option<usize>,

    /// How many samples each step learns from
    #[arg(long, value_name = "N", value_parser = count)]
    pub batch_size: Option<usize>,

    /// sgd, adam, adamw, radam or rmsprop.
    ///
    /// Naming one gives it PyTorch's defaults.
    #[arg(long, value_name = "NAME", ignore_case = true, hide_possible_values = true)]
    #[arg(value_parser = one_of(["sgd", "adam", "adamw", "radam", "rmsprop"], OptimizerKind::ALL))]
    optimizer: Option<OptimizerKind>,

    /// The learning rate, at the top of its schedule
    #[arg(long, value_name = "RATE", value_parser = positive)]
    lr: Option<f64>,

    /// How the rate changes
    #[arg(long, value_name = "NAME", value_parser = one_of(ScheduleKind::ALL.map(ScheduleKind::name), ScheduleKind::ALL))]
    schedule: Option<ScheduleKind>,

    /// First raise the rate over this many updates
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,

    /// Let the rate fall no lower
    #[arg(long, value_name = "RATE", value_parser = not_negative)]
    min_lr: Option<f64>,

    /// What each cut of the schedule leaves of the rate.
    ///
    /// It is for step, exponential and plateau.
    #[arg(long, value_name = "X", value_parser = fraction)]
    gamma: Option<f64>,

    /// The epochs between those cuts.
    ///
    /// For plateau, they are the epochs without progress.
    #[arg(long, value_name = "N", value_parser = count)]
    step_size: Option<usize>,

    /// The momentum of SGD or RMSProp
    #[arg(long, value_name = "X", value_parser = fraction)]
    momentum: Option<f64>,

    /// Use Nesterov's form of SGD's momentum
    #[arg(long)]
    nesterov: bool,

    /// An L2 penalty, or AdamW's decoupled decay
    #[arg(long, value_name = "X", value_parser = not_negative)]
    weight_decay: Option<f64>,

    /// Limit the joint L2 norm of the gradients
    #[arg(long, value_name = "NORM", value_parser = positive)]
    clip: Option<f64>,

    /// Make one update from this many batches
    #[arg(long, value_name = "N", value_parser = count)]
    accumulate: Option<usize>,

    /// Give a running average of the weights; 0 for none.
    ///
    /// It is what is validated, tested and written.
    #[arg(long, value_name = "DECAY", value_parser = fraction)]
    ema: Option<f64>,

    /// Stop after this many epochs without progress.
    ///
    /// Progress is a better validation loss, and the best epoch's model is written. 0 turns it off.
    #[arg(long, value_name = "N")]
    pub patience: Option<usize>,

    /// Vary the images: flip, crop, flip,crop or none.
    ///
    /// With no value, it is flip,crop.
    #[arg(long, value_name = "HOW", num_args = 0..=1, default_missing_value = "flip,crop")]
    pub augment: Option<Augmentation>,

    /// What to minimise
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = one_of(Loss::ALL.map(Loss::name), Loss::ALL))]
    pub loss: Option<Loss>,

    /// Spread this share of a target over all classes
    #[arg(long, value_name = "X", value_parser = fraction)]
    pub label_smoothing: Option<f64>,
}

impl Settings {
    pub fn overruled(&self) -> Overruled {
        Overruled {
            loss: self.loss.is_some(),
            optimizer: self.optimizer.is_some(),
            schedule: self.schedule.is_some(),
            clip: self.clip.is_some(),
        }
    }

    pub fn apply(&self, own: Recipe, console: &mut Console) -> Result<Recipe> {
        let optimizer = self.optimizer(own.optimizer)?;
        let mut schedule = self.schedule(own.schedule)?;
        if let (min_lr, lr) = (schedule.min_lr, optimizer.lr)
            && min_lr > lr
        {
            if self.min_lr.is_some() {
                return Err(usage(format!("--min-lr is above the rate of {lr}")));
            }
            console.warn(format!("the model's min_lr of {min_lr} is above the rate of {lr}, so the rate falls to 0 instead"));
            schedule.min_lr = 0.0;
        }
        Ok(Recipe {
            epochs: self.epochs.unwrap_or(own.epochs),
            batch_size: self.batch_size.unwrap_or(own.batch_size),
            optimizer,
            schedule,
            label_smoothing: self.label_smoothing.unwrap_or(own.label_smoothing),
            clip: self.clip.or(own.clip),
            accumulate: self.accumulate.or(own.accumulate).filter(|&it| it > 1),
            ema: self.ema.or(own.ema).filter(|&it| it > 0.0),
            patience: self.patience.or(own.patience).filter(|&it| it > 0),
            loss: self.loss.or(own.loss),
            augment: self.augment.unwrap_or(own.augment),
            precision: own.precision,
        })
    }

    fn optimizer(&self, own: Optimizer) -> Result<Optimizer> {
        let mut it = self.optimizer.map_or(own, Optimizer::new);
        it.lr = self.lr.unwrap_or(it.lr);
        it.momentum = self.momentum.unwrap_or(it.momentum);
        it.weight_decay = self.weight_decay.unwrap_or(it.weight_decay);
        it.nesterov |= self.nesterov;
        if self.momentum.is_some() && !it.kind.has_momentum() {
            return Err(usage("--momentum is for SGD and RMSProp; add --optimizer sgd"));
        }
        if self.nesterov && (it.kind != OptimizerKind::Sgd || it.momentum == 0.0) {
            return Err(usage("--nesterov needs --optimizer sgd and a --momentum"));
        }
        Ok(it)
    }

    /// One that is named again keeps its settings.
    fn schedule(&self, own: Schedule) -> Result<Schedule> {
        let it = self.schedule.filter(|&kind| kind != own.kind).map_or(own, Schedule::new);
        let given = [
            ("warmup_steps", "--warmup", self.warmup.is_some_and(|it| it > 0)),
            ("min_lr", "--min-lr", self.min_lr.is_some()),
            ("gamma", "--gamma", self.gamma.is_some()),
            ("step_size", "--step-size", self.step_size.is_some()),
        ];
        if let Some((_, flag, _)) = given
            .iter()
            .find(|(key, _, is_given)| *is_given && it.kind.idle_settings().contains(key))
        {
            return Err(usage(format!(
                "{flag} has no effect on the schedule {}; choose another with --schedule",
                it.kind.name()
            )));
        }
        Ok(Schedule {
            kind: it.kind,
            warmup_steps: self.warmup.unwrap_or(it.warmup_steps),
            min_lr: self.min_lr.unwrap_or(it.min_lr),
            gamma: self.gamma.or(it.gamma),
            step_size: self.step_size.or(it.step_size),
        })
    }
}

/// Every setting that has an effect, on two lines.
pub fn describe(recipe: &Recipe, seed: u64) -> String {
    let Optimizer { kind, lr, weight_decay, momentum, nesterov, beta1, beta2, eps } =
        recipe.optimizer;
    let if_set = |name: &str, x: f64| if x > 0.0 { format!(", {name} {x}") } else { String::new() };
    let eps =
        if eps == Optimizer::new(kind).eps { String::new() } else { format!(", eps {eps:e}") };
    let momentum = if_set(if nesterov { "Nesterov momentum" } else { "momentum" }, momentum);
    let own = match kind {
        OptimizerKind::Sgd => momentum,
        OptimizerKind::RmsProp => format!(" (alpha {beta2}{eps}){momentum}"),
        _ => format!(" (betas {beta1}, {beta2}{eps})"),
    };
    let schedule = recipe.schedule;
    let (gamma, step_size) = schedule.cuts(recipe.epochs).unwrap_or_default();
    let if_on = |text: &str, is_on: bool| if is_on { format!(", {text}") } else { String::new() };
    let batches = [
        recipe
            .loss
            .filter(|&it| it != Loss::CrossEntropy)
            .map(|it| format!(", loss {}", it.name()))
            .unwrap_or_default(),
        if_on("flips", recipe.augment.flip),
        if_on("crops", recipe.augment.crop),
        if_set("accumulate", recipe.accumulate.unwrap_or(0) as f64),
        if_set("label smoothing", recipe.label_smoothing),
        if_set("patience", recipe.patience.unwrap_or(0) as f64),
    ];
    let rates = [
        if_set("gamma", gamma),
        if_set("step size", step_size as f64),
        if_set("min_lr", schedule.min_lr),
        if_set("warm-up", schedule.warmup_steps as f64),
        if_set("weight decay", weight_decay),
        if_set("clip", recipe.clip.unwrap_or(0.0)),
        if_set("EMA", recipe.ema.unwrap_or(0.0)),
    ];
    format!(
        "{}, batch {}{}, seed {seed}\n{}{own}, {} rate {lr}{}",
        counted(recipe.epochs, "epoch", "epochs"),
        grouped(recipe.batch_size),
        batches.concat(),
        kind.name(),
        schedule.kind.name(),
        rates.concat(),
    )
}
