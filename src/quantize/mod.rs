//! Makes a model's weights small, and measures what that costs.
//!
//! Quantizing changes the encodings of tensors. Only static scales for activations change the graph.

mod activations;
mod calibration;
mod columns;
mod comparison;
mod draft;
mod feedback;
mod gather;
mod layers;
mod levels;
mod likeness;
mod lines;
mod moments;
mod outcome;
mod own_text;
mod parallel;
mod rounding;
mod samples;
mod scheme;
mod search;
mod stages;
mod tensor;
#[cfg(test)]
mod tests;
mod tuning;

use std::collections::{BTreeMap, BTreeSet};
use std::{error, fmt};

pub use activations::obstacle;
use anyhow::{Context, Result, bail, ensure};
use draft::Draft;
pub use gather::gather_weights;
pub use likeness::Likeness;
use outcome::outcome;
pub use outcome::{Outcome, Verdict};
pub use own_text::own_text;
pub use samples::{FEW_FILES, Samples};
pub use scheme::{Axes, Family, Granularity, MIN_BLOCK, Request};
pub use stages::is_large;
use tuning::Tuner;

use crate::formats::wording::some_of;
use crate::model::{Model, Stored};
use crate::runtime::Session;
use crate::runtime::graph::Graph;

/// Outputs with a cosine under this bear no likeness to the original's.
const MIN_COSINE: f64 = 0.5;
/// The least share of the weights that must stay quantized for `--min-agreement` to count as met.
const MIN_QUANTIZED: f64 = 0.5;

/// How GPTQ, AWQ, compressed-tensors and bitsandbytes name the parts of a quantized weight.
const PACKED_ENDINGS: [&str; 5] = [".qweight", ".qzeros", ".weight_packed", ".absmax", ".SCB"];

/// Which layers' inputs get static scales, given calibration data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    /// Those of convolutions. A row's own scale is as fast as a static one, and far better with outliers.
    Auto,
    Static,
    Dynamic,
}

pub struct Settings {
    pub request: Request,
    pub activations: Activations,
    pub kept: BTreeSet<String>,
    /// The share by which the weights may grow to give some 8 bits.
    pub budget: f64,
    pub min_agreement: Option<f64>,
    pub threads: usize,
}

/// No sample is in two of these.
pub struct Data {
    pub calibration: Option<Samples>,
    /// What widths are chosen on where there is nothing to calibrate on.
    pub made_up: Option<Samples>,
    pub comparison: Samples,
}

impl Data {
    /// What widths are chosen on.
    fn probes(&self) -> &Samples {
        self.calibration.as_ref().or(self.made_up.as_ref()).unwrap_or(&self.comparison)
    }
}

pub trait Watcher {
    fn begin(&self, stage: &str, steps: usize);
    fn advance(&self, steps: usize);
}

/// The error of a quantized model that is not good enough to write.
#[derive(Debug)]
pub struct Rejected(pub String);

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for Rejected {}

/// What shows that `model` is quantized, if it is.
pub fn sign_of_quantizing(model: &Stored) -> Option<String> {
    let mut nodes = model.graph.iter().flat_map(Graph::all_nodes);
    let mut entries = model.in_order().into_iter();
    let tensor = entries.find(|(_, it)| it.encoding.scaling.is_some() || it.packed.is_some());
    let tensor = tensor.map(|(name, it)| format!("{name:?} is {}", it.stored_type()));
    let packed =
        model.entries.keys().find(|name| PACKED_ENDINGS.iter().any(|it| name.ends_with(it)));
    tensor.or(packed.map(|name| format!("it has {name:?}"))).or_else(|| {
        nodes.find(|it| layers::is_quantized(it)).map(|it| format!("it has {} nodes", it.op_type))
    })
}

/// `original` is `stored` loaded, with the data to run it on; weights alone have neither. `save`
/// writes a model, and returns with that what reading it back gives.
pub fn quantize<T>(
    stored: &Stored,
    runnable: Option<(&Model, &Data)>,
    settings: &Settings,
    (session, watcher): (&mut Session, &dyn Watcher),
    mut save: impl FnMut(Stored) -> Result<(T, Stored)>,
) -> Result<Outcome<T>> {
    let layers::Survey { layers, left } = layers::survey(stored, &settings.kept)?;
    if settings.activations == Activations::Static
        && let Some(cause) = stored.graph.as_ref().and_then(obstacle)
    {
        bail!("{cause}; export it again with a later opset, or leave out --activations");
    }
    let calibration = runnable.and_then(|(_, data)| data.calibration.as_ref());
    let mut draft = Draft::new(stored, layers, settings, calibration.is_some());
    let (may_cut, mut stages) = (!draft.has_static_inputs(), Vec::new());
    if let Some((original, data)) = runnable {
        let first = data.probes().batches(original).next().context("there are no samples")??;
        stages = stages::of(original, &first.inputs, may_cut)?;
    }
    if stages.len() != 1 {
        draft.spool()?;
    }
    match runnable.zip(calibration) {
        Some(((original, _), samples)) => draft
            .calibrate((original, &stages), samples, session, watcher)
            .with_context(|| format!("cannot calibrate it on {}", samples.name))?,
        None => tuning::spare_raw_features(&mut draft)?,
    }
    draft.make_all(watcher)?;
    check_something_is_left(&draft, &left)?;
    let Some((original, data)) = runnable else {
        let (saved, read_back) = save(draft.finish())?;
        return Ok(outcome(&draft, left, (saved, &read_back), None));
    };

    let mut tuner = Tuner::new((original, &stages), &draft, data.probes())?;
    tuner.tune(&mut draft, (data.probes().are_real(), settings.budget), session, watcher)?;
    check_something_is_left(&draft, &left)?;
    loop {
        let (saved, read_back) = save(draft.finish())?;
        let quantized = read_back.load().context("the quantized model does not load")?;
        let (likeness, latency_ms) = comparison::compare(
            [original, &quantized],
            &data.comparison,
            may_cut,
            session,
            watcher,
        )?;
        let Some((objection, share)) = objection(&likeness, settings, &data.comparison.name) else {
            return Ok(outcome(&draft, left, (saved, &read_back), Some((likeness, latency_ms))));
        };
        let is_retried = settings.min_agreement.is_some()
            && tuner.raise_worst(&mut draft, share, session, watcher)?
            && quantized_share(&draft) >= MIN_QUANTIZED;
        ensure!(is_retried, Rejected(objection));
    }
}

fn quantized_share(draft: &Draft) -> f64 {
    let count = |is_counted: fn(&draft::Weight) -> bool| {
        draft
            .weights
            .iter()
            .filter(|it| is_counted(it))
            .map(|it| draft.entry(it).count())
            .sum::<usize>() as f64
    };
    count(|it| it.request().is_some()) / count(|_| true)
}

fn check_something_is_left(draft: &Draft, left: &BTreeMap<String, String>) -> Result<()> {
    if draft.weights.iter().any(|it| it.request().is_some()) {
        return Ok(());
    }
    let mut reasons = BTreeMap::<&str, Vec<&str>>::new();
    let spared = draft.weights.iter().filter_map(|it| Some((&it.layer.name, it.reason.as_ref()?)));
    spared.chain(left).for_each(|(name, reason)| reasons.entry(reason).or_default().push(name));
    let lines =
        reasons.into_iter().map(|(reason, names)| format!("\n  {}: {reason}", some_of(&names)));
    bail!(
        "none of its tensors can be quantized, so nothing was written{}",
        String::from_iter(lines)
    )
}

/// Why the model will not do, and about what share of its loss must go for that to change.
fn objection(it: &Likeness, settings: &Settings, data: &str) -> Option<(String, f64)> {
    let remedy = "nothing was written. Try more bits, --calibrate with real data, or --keep for the layers that need it";
    if it.spoilt > 0 {
        return Some((
            format!(
                "on {data}, {} finite values of its outputs became NaN or infinite; {remedy}",
                it.spoilt
            ),
            0.5,
        ));
    }
    if let Some(cosine) = it.cosine.filter(|&it| it < MIN_COSINE) {
        return Some((
            format!(
                "on {data}, its outputs bear no likeness to the original's (cosine {cosine:.3}); {remedy}"
            ),
            0.5,
        ));
    }
    let (wanted, what) = (
        settings.min_agreement?,
        if it.agreement.is_some() { "top-1 agreement" } else { "cosine" },
    );
    let Some(found) = it.bounded() else {
        return Some((
            format!(
                "on {data}, it has no outputs that --min-agreement can compare; nothing was written"
            ),
            1.0,
        ));
    };
    let message = format!(
        "on {data}, the {what} reaches only {found:.6}, not {wanted}, with most weights still quantized; nothing was written. Lower --min-agreement"
    );
    (found < wanted).then(|| (message, (1.0 - (1.0 - wanted) / (1.0 - found)).clamp(0.25, 0.75)))
}
