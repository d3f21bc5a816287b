//! Reads `@training` into a recipe. A setting that a recipe cannot hold is an error,
//! unless the caller is going to replace it.

use anyhow::{Context, Result};

use super::compiler::constant_options;
use super::module::Module;
use super::options::{Bounds, Options};
use super::place::{At, Warnings};
use super::syntax::{Block, Field, Kind};
use crate::model::{
    Loss, Optimizer, OptimizerKind, Precision, Recipe, Sampling, Schedule, ScheduleKind,
};

const GROUPS: [&str; 3] = ["optimizer", "lr_schedule", "grad_clip"];
const DEFAULT_LEARNING_RATE: f64 = 0.01;
const LOSSES: [(&str, Loss); 9] = [
    ("cross_entropy", Loss::CrossEntropy),
    ("CrossEntropy", Loss::CrossEntropy),
    ("nll", Loss::Nll),
    ("mse", Loss::Mse),
    ("mse_loss", Loss::Mse),
    ("l1", Loss::L1),
    ("smooth_l1", Loss::SmoothL1),
    ("bce", Loss::Bce),
    ("bce_with_logits", Loss::BceWithLogits),
];
const PRECISIONS: [(&str, Precision); 5] = [
    ("fp32", Precision::F32),
    ("f32", Precision::F32),
    ("bf16", Precision::BF16),
    ("fp16", Precision::F16),
    ("f16", Precision::F16),
];

/// The settings that the caller has its own choice of.
#[derive(Clone, Copy, Default)]
pub struct Overruled {
    pub loss: bool,
    pub optimizer: bool,
    pub schedule: bool,
    pub clip: bool,
}

pub fn recipe(
    module: &Module,
    block: &Block,
    overruled: Overruled,
    warnings: &mut Warnings,
) -> Result<Recipe> {
    let is_plain =
        |field: &&Field| !GROUPS.contains(&&*field.name.text) && field.name.text != "model";
    let mut options = constant_options(module, block.fields.iter().filter(is_plain))?;
    let loss = options.choice("loss", &LOSSES);
    let loss = if overruled.loss { None } else { loss? };
    let [optimizer, schedule, clip] = GROUPS.map(|name| Group::new(module, block, name));
    let optimizer = optimizer?.read(warnings, Group::optimizer);
    let schedule = schedule?.read(warnings, Group::schedule);
    let clip = clip?.read(warnings, Group::clip).at(&block.place);
    let usual = Recipe::default();
    let recipe = Recipe {
        epochs: options.count("epochs")?.unwrap_or(1),
        batch_size: options.count("batch_size")?.unwrap_or(1),
        label_smoothing: options.number("label_smoothing", Bounds::Fraction)?.unwrap_or(0.0),
        optimizer: if overruled.optimizer { usual.optimizer } else { optimizer? },
        // One that is named again keeps its settings.
        schedule: if overruled.schedule { schedule.unwrap_or(usual.schedule) } else { schedule? },
        clip: if overruled.clip { usual.clip } else { clip? },
        accumulate: options.count("accumulation_steps")?.filter(|&it| it > 1),
        ema: options.number("ema", Bounds::Fraction)?.filter(|&it| it > 0.0),
        patience: options.count("patience")?,
        loss,
        augment: options.get_with("augment", |list: String| list.parse())?.unwrap_or_default(),
        precision: options.choice("precision", &PRECISIONS)?.unwrap_or_default(),
    };
    options.finish("@training")?;
    if loss.is_none() && !overruled.loss {
        return Err(block.place.error("`@training` needs a loss; add `loss: cross_entropy;`"));
    }
    Ok(recipe)
}

/// What `generation` in `@inference` asks for.
pub fn sampling(module: &Module) -> Result<Option<Sampling>> {
    let Some(block) = &module.syntax.inference else { return Ok(None) };
    let Group { mut options, .. } = Group::new(module, block, "generation")?;
    let strategies = [("greedy", true), ("top_p", false), ("top_k", false), ("sample", false)];
    let is_greedy = options.choice("strategy", &strategies)? == Some(true);
    let temperature = options.number("temperature", Bounds::NotNegative)?;
    let sampling = Sampling {
        repetition_penalty: None,
        temperature: if is_greedy { Some(0.0) } else { temperature },
        top_k: options.count("top_k")?,
        top_p: options.number("top_p", Bounds::Positive)?,
        max_tokens: options.count("max_tokens")?,
    };
    options.finish("generation")?;
    Ok(Some(sampling).filter(|it| *it != Sampling::default()))
}

/// A group of settings, in which `type` decides which of the others matter.
struct Group {
    name: &'static str,
    options: Options,
    /// The settings that the chosen type has no use for.
    idle: &'static [&'static str],
}

impl Group {
    /// A group that is left out is one with nothing set.
    fn new(module: &Module, block: &Block, name: &'static str) -> Result<Self> {
        let fields = match block.field(name)?.map(|field| (&field.value.kind, &field.value.place)) {
            None => &[][..],
            Some((Kind::Dictionary(fields), _)) => fields,
            Some((_, place)) => {
                return Err(place.error(format_args!("write it as `{name}: {{ type: \"...\"; }}`")));
            }
        };
        Ok(Self { name, options: constant_options(module, fields)?, idle: &[] })
    }

    fn read<T>(mut self, warnings: &mut Warnings, read: fn(&mut Self) -> Result<T>) -> Result<T> {
        let setting = read(&mut self);
        for key in self.idle {
            if let Some(place) = self.options.place(key) {
                warnings
                    .add(place, format!("`{key}` has no effect on this type of `{}`", self.name));
            }
        }
        setting.and_then(|setting| self.options.finish(self.name).map(|()| setting))
    }

    fn optimizer(&mut self) -> Result<Optimizer> {
        use OptimizerKind::{RmsProp, Sgd};
        let options = &mut self.options;
        let kind = options.choice("type", &OptimizerKind::ALL.map(|it| (it.name(), it)))?;
        let mut optimizer =
            Optimizer { lr: DEFAULT_LEARNING_RATE, ..Optimizer::new(kind.unwrap_or(Sgd)) };
        let rate = if options.place("learning_rate").is_some() { "learning_rate" } else { "lr" };
        for (key, bounds, setting) in [
            (rate, Bounds::Positive, &mut optimizer.lr),
            ("weight_decay", Bounds::NotNegative, &mut optimizer.weight_decay),
            ("momentum", Bounds::Fraction, &mut optimizer.momentum),
            ("beta1", Bounds::Fraction, &mut optimizer.beta1),
            (
                if optimizer.kind == RmsProp { "alpha" } else { "beta2" },
                Bounds::Fraction,
                &mut optimizer.beta2,
            ),
            ("eps", Bounds::Positive, &mut optimizer.eps),
        ] {
            *setting = options.number(key, bounds)?.unwrap_or(*setting);
        }
        optimizer.nesterov = options.get("nesterov")?.unwrap_or(false) && optimizer.kind == Sgd;
        self.idle = match optimizer.kind {
            Sgd => &["beta1", "beta2", "eps"],
            RmsProp => &["beta1", "nesterov"],
            _ => &["momentum", "nesterov"],
        };
        Ok(optimizer)
    }

    fn schedule(&mut self) -> Result<Schedule> {
        let options = &mut self.options;
        let names = ScheduleKind::ALL
            .map(|it| (if it == ScheduleKind::OneCycle { "one_cycle" } else { it.name() }, it));
        let kind = options.choice("type", &names)?.unwrap_or_default();
        self.idle = kind.idle_settings();
        let is_used = |key| !self.idle.contains(&key);
        Ok(Schedule {
            kind,
            warmup_steps: options
                .get("warmup_steps")?
                .filter(|_| is_used("warmup_steps"))
                .unwrap_or(0),
            min_lr: options
                .number("min_lr", Bounds::NotNegative)?
                .filter(|_| is_used("min_lr"))
                .unwrap_or(0.0),
            gamma: options.number("gamma", Bounds::Fraction)?.filter(|_| is_used("gamma")),
            step_size: options.count("step_size")?.filter(|_| is_used("step_size")),
        })
    }

    fn clip(&mut self) -> Result<Option<f64>> {
        let max_norm = self.options.number("max_norm", Bounds::Positive)?;
        if self.options.choice("type", &[("none", false), ("norm", true)])? == Some(true) {
            return max_norm.context("`grad_clip` of type \"norm\" needs a `max_norm`").map(Some);
        }
        self.idle = &["max_norm"];
        Ok(None)
    }
}
