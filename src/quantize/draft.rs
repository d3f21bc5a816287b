//! A model on its way to being quantized: the width of each weight so far, and what that gives.
//!
//! Each weight stands on a *rung* of its ladder of schemes. Above the last, it is left as it was.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;

use super::activations::{Placement, obstacle};
use super::calibration::Calibration;
use super::layers::{Layer, biases, last_weights};
use super::scheme::Request;
use super::tensor::{Job, Quantized, floats_of};
use super::{Activations, Samples, Settings, Watcher};
use crate::formats::spool::Spool;
use crate::model::{Entry, Model, Statistics, Stored, entries_of};
use crate::runtime::Session;
use crate::runtime::graph::{Graph, NamedTensor, NamedTensors};
use crate::runtime::tensor::DType;

/// Other runtimes hold a bias as an i32, in units of the input's scale times the weights'.
const MAX_BIAS_UNITS: f32 = (1 << 30) as f32;

pub struct Weight {
    pub layer: Layer,
    pub ladder: Vec<Request>,
    pub rung: usize,
    /// Why it is not on the first rung.
    pub reason: Option<String>,
    /// What quantizing it alone on its first rung costs the outputs, if that was measured.
    pub loss: Option<f64>,
    /// The nodes whose inputs have static scales while it is on the first rung.
    static_nodes: Vec<usize>,
    /// What is added to the result of each of those.
    biases: Vec<Vec<Entry>>,
    made: BTreeMap<usize, Quantized>,
}

pub struct Draft<'a> {
    pub stored: &'a Stored,
    pub weights: Vec<Weight>,
    pub calibration: Calibration,
    threads: usize,
    spool: Option<Spool>,
}

impl Weight {
    /// `None` if it is left as it was.
    pub fn request(&self) -> Option<Request> {
        self.ladder.get(self.rung).copied()
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        self.made.get(&self.rung)
    }

    pub fn has_static_inputs(&self) -> bool {
        self.rung == 0 && !self.static_nodes.is_empty()
    }

    pub fn raise(&mut self, rung: usize, reason: &str) {
        (self.rung, self.reason) = (rung, Some(reason.into()));
    }

    pub fn size_bytes(&self, entry: &Entry, rung: usize) -> usize {
        let encoding =
            self.ladder.get(rung).map_or(entry.encoding.clone(), |it| it.encoding(self.layer.axes));
        encoding.sizes_bytes(&entry.shape).iter().sum()
    }
}

impl<'a> Draft<'a> {
    /// Static scales need `is_calibrated`.
    pub fn new(
        stored: &'a Stored,
        layers: Vec<Layer>,
        settings: &Settings,
        is_calibrated: bool,
    ) -> Self {
        let may_be_static = is_calibrated
            && settings.request.suits_static_scales()
            && stored.graph.as_ref().and_then(obstacle).is_none();
        let scoring = stored.graph.as_ref().and_then(|it| last_weights(stored, it));
        let biases_of = stored.graph.as_ref().map(|it| (&it.nodes, biases(stored, it)));
        let weights = layers.into_iter().map(|layer| {
            let entry = &stored.entries[&layer.name];
            let is_static = |&at: &usize| {
                let is_conv =
                    stored.graph.as_ref().is_some_and(|it| it.nodes[at].op_type == "Conv");
                let is_wanted = settings.activations == Activations::Static
                    || (settings.activations == Activations::Auto && is_conv);
                may_be_static && is_wanted && entry.dtype == DType::F32
            };
            let static_nodes = Vec::from_iter(layer.products.iter().copied().filter(is_static));
            let biases = static_nodes
                .iter()
                .filter_map(|&at| biases_of.as_ref().map(|(nodes, of)| of(&nodes[at])))
                .collect();
            let ladder = settings.request.ladder(entry.shape[layer.axes.depth]);
            let mut it = Weight {
                layer,
                ladder,
                rung: 0,
                reason: None,
                loss: None,
                static_nodes,
                biases,
                made: BTreeMap::new(),
            };
            let gainful = (0..it.ladder.len())
                .take_while(|&rung| it.size_bytes(entry, rung) < entry.codes_bytes());
            it.ladder.truncate(gainful.count());
            if it.ladder.is_empty() {
                (it.reason, it.static_nodes) = (Some("it would be no smaller".into()), Vec::new());
            }
            let scores_tokens =
                stored.card.generating().is_some() && scoring == Some(&*it.layer.name);
            if scores_tokens
                && settings.budget > 0.0
                && it.ladder.len() > 1
                && it.ladder[0].family.bits() < 8
            {
                it.raise(1, "it scores every token");
            }
            it
        });
        Self {
            stored,
            weights: weights.collect(),
            calibration: Calibration::default(),
            threads: settings.threads,
            spool: None,
        }
    }

    pub fn entry(&self, weight: &Weight) -> &'a Entry {
        &self.stored.entries[&weight.layer.name]
    }

    /// Of the weights, on their rungs.
    pub fn size_bytes(&self) -> usize {
        self.weights.iter().map(|it| it.size_bytes(self.entry(it), it.rung)).sum()
    }

    /// Quantizes the weight at `index` for its rung, unless that is done.
    pub fn make(&mut self, index: usize) -> Result<()> {
        let weight = &self.weights[index];
        let Some(request) = weight.request().filter(|_| weight.quantized().is_none()) else {
            return Ok(());
        };
        let moments =
            self.calibration.moments.get(&weight.layer.name).map_or(&[][..], Vec::as_slice);
        let (entry, axes, least_scales) =
            (self.entry(weight), weight.layer.axes, &self.least_scales(weight)?);
        let mut made =
            Job { entry, request, axes, moments, least_scales, threads: self.threads }.run()?;
        if let Some(spool) = &mut self.spool {
            made.entry = spool.keep(&made.entry)?;
        }
        let weight = &mut self.weights[index];
        weight.made.insert(weight.rung, made);
        Ok(())
    }

    pub fn make_all(&mut self, watcher: &dyn Watcher) -> Result<()> {
        let waiting = Vec::from_iter(
            (0..self.weights.len()).filter(|&it| self.weights[it].quantized().is_none()),
        );
        watcher.begin(
            "Quantizing",
            waiting.iter().map(|&it| self.entry(&self.weights[it]).count()).sum(),
        );
        waiting.into_iter().try_for_each(|it| {
            self.make(it).map(|()| watcher.advance(self.entry(&self.weights[it]).count()))
        })
    }

    /// What is made from now on waits in a temporary file.
    pub fn spool(&mut self) -> Result<()> {
        self.spool = Some(Spool::new()?);
        Ok(())
    }

    /// Whether any layer's inputs are to have static scales, which need the graph whole.
    pub fn has_static_inputs(&self) -> bool {
        self.weights.iter().any(|it| !it.static_nodes.is_empty())
    }

    /// With several stages, the weights of each are made as soon as it has run, and its moments dropped.
    pub fn calibrate(
        &mut self,
        (original, stages): (&Model, &[Graph]),
        samples: &Samples,
        session: &mut Session,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        let (placement, mut held) = (Self::placement(original.graph()?, &self.weights), None);
        let batches = samples.batch_count(original);
        watcher.begin("Calibrating", stages.len() * batches);
        for (at, stage) in stages.iter().enumerate() {
            let (layers, mut not_finite) =
                (Vec::from_iter(self.weights.iter().map(|it| &it.layer)), 0);
            let inputs = samples.inputs(original, held.as_ref()).inspect(|inputs| {
                let Statistics { nan, inf, .. } =
                    Statistics::of(inputs.iter().flatten().filter(|_| at == 0).cloned());
                not_finite += nan + inf;
                watcher.advance(1);
            });
            held = self.calibration.add(
                (original, stage),
                (&layers, &placement),
                (inputs, at + 1 < stages.len()),
                session,
            )?;
            self.calibration.not_finite += not_finite;
            let later = HashSet::<&str>::from_iter(
                stages[at + 1..].iter().flat_map(|it| it.use_counts().into_keys()),
            );
            for index in (0..self.weights.len()).filter(|_| stages.len() > 1) {
                let name = self.weights[index].layer.name.clone();
                if !later.contains(&*name) {
                    self.make(index)?;
                    self.calibration.moments.remove(&name);
                }
            }
        }
        Ok(())
    }

    /// The scales below which a channel's bias would overflow.
    fn least_scales(&self, weight: &Weight) -> Result<Vec<f32>> {
        let (Some(graph), true) = (&self.stored.graph, weight.has_static_inputs()) else {
            return Ok(Vec::new());
        };
        let mut least = vec![0.0_f32; self.entry(weight).shape[weight.layer.axes.channel]];
        for (&at, biases) in weight.static_nodes.iter().zip(&weight.biases) {
            let unit = self.calibration.ranges[&graph.nodes[at].inputs[0]].scale * MAX_BIAS_UNITS;
            for bias in biases {
                let sizes = floats_of(bias)?
                    .into_iter()
                    .map(|it| if it.is_finite() { it.abs() / unit } else { 0.0 });
                least
                    .iter_mut()
                    .zip(sizes.cycle())
                    .for_each(|(least, size)| *least = least.max(size));
            }
        }
        Ok(least)
    }

    pub fn placement<'w>(
        graph: &Graph,
        weights: impl IntoIterator<Item = &'w Weight>,
    ) -> Placement {
        let fixed = weights.into_iter().filter(|it| it.has_static_inputs());
        Placement::new(
            graph,
            &HashSet::from_iter(fixed.flat_map(|it| it.static_nodes.iter().copied())),
        )
    }

    fn with_scales<'w>(
        &self,
        graph: &mut Option<Graph>,
        weights: impl IntoIterator<Item = &'w Weight>,
    ) -> NamedTensors {
        let apply = |graph: &mut Graph| {
            Self::placement(graph, weights).apply(graph, &self.calibration.ranges)
        };
        graph.as_mut().map(apply).unwrap_or_default()
    }

    /// `original` with only these `weights` quantized. It shares the rest, and what is packed of it.
    pub fn trial(&self, original: &Model, weights: &[Weight]) -> Result<Model> {
        let mut model = original.clone();
        let scales = self.with_scales(&mut model.graph, weights);
        model.tensors.extend(scales);
        for weight in weights {
            if let Some(Quantized { entry, .. }) = weight.quantized() {
                model.tensors.insert(
                    weight.layer.name.clone(),
                    NamedTensor { tensor: entry.tensor()?, role: entry.role },
                );
            }
        }
        Ok(model)
    }

    pub fn finish(&self) -> Stored {
        let mut model = self.stored.clone();
        let scales = self.with_scales(&mut model.graph, &self.weights);
        model.entries.extend(entries_of(&scales));
        let made = self
            .weights
            .iter()
            .filter_map(|it| Some((it.layer.name.clone(), it.quantized()?.entry.clone())));
        model.entries.extend(made);
        model
    }
}
