//! Runs the original on the calibration data, and keeps only sums of what it sees.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::activations::{Histogram, Placement};
use super::layers::Layer;
use super::moments::{Moments, Squarer};
use super::stages::Held;
use crate::model::Model;
use crate::runtime::graph::{Graph, ValueInfo};
use crate::runtime::program::Affine;
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::{Runner, Session};

#[derive(Default)]
pub struct Calibration {
    /// By tensor.
    pub moments: HashMap<String, Vec<Moments>>,
    /// By value.
    pub ranges: BTreeMap<String, Affine>,
    /// How many of the inputs' values were NaN or infinite.
    pub not_finite: usize,
}

impl Calibration {
    /// Adds what one `stage` of `model` sees. Returns its outputs for each batch, if they are `wanted`.
    pub fn add(
        &mut self,
        (model, stage): (&Model, &Graph),
        (layers, placement): (&[&Layer], &Placement),
        (batches, wanted): (impl Iterator<Item = Result<Vec<Tensor>>>, bool),
        session: &mut Session,
    ) -> Result<Option<Held>> {
        let (mut graph, mut held) = (stage.clone(), wanted.then(Held::new).transpose()?);
        graph.outputs.retain(|_| wanted);
        let mut histograms =
            BTreeMap::from_iter(placement.values.values().map(|it| (it, Histogram::default())));
        let own_outputs = graph.outputs.len();
        graph.outputs.extend(histograms.keys().map(|&name| ValueInfo {
            name: name.clone(),
            dtype: DType::F32,
            shape: None,
        }));
        let (mut runner, mut squarer) =
            (Runner::new(&graph, &model.tensors, 0)?, Squarer::default());
        runner.sightings = Some(Vec::new());
        let names = HashMap::<_, _>::from_iter(
            layers.iter().map(|it| (model.tensors[&it.name].tensor.storage_id(), &it.name)),
        );

        for inputs in batches {
            let mut outputs = runner.run(session, &inputs?)?;
            histograms
                .values_mut()
                .zip(outputs.split_off(own_outputs))
                .for_each(|(it, values)| it.add(&values.to_vec()));
            held.iter_mut().try_for_each(|it| it.push(outputs.clone()))?;
            for sighting in runner.sightings.replace(Vec::new()).into_iter().flatten() {
                let Some(&name) = names.get(&sighting.weights.storage_id()) else { continue };
                let all = self.moments.entry(name.clone()).or_default();
                let at = all.iter().position(|it| it.is_for(&sighting)).unwrap_or_else(|| {
                    all.push(Moments::new(&sighting));
                    all.len() - 1
                });
                all[at].add(&sighting, &mut squarer, session)?;
            }
        }
        for all in self.moments.values_mut() {
            for mut moments in std::mem::take(all) {
                all.extend(moments.finish(&mut squarer, session)?.then_some(moments));
            }
        }
        runner.close(session);
        squarer.close(session);
        self.ranges.extend(histograms.into_iter().map(|(name, it)| (name.clone(), it.best())));
        Ok(held)
    }
}
