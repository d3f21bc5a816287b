//! The data that a model is calibrated or compared on, read a batch at a time.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::stages::Held;
use crate::data::tokens::{Tokenizer, padded};
use crate::data::{Dataset, Unit, files, image};
use crate::infer::fixed_batch;
use crate::infer::vision::Vision;
use crate::measure::inputs;
use crate::model::{Language, Model};
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::lower::check_inputs;
use crate::runtime::program::Type;
use crate::runtime::random;
use crate::runtime::tensor::Tensor;

/// Small samples run faster together. A token counts as the many numbers that it becomes.
const BATCH_VALUES: usize = 1 << 15;
const VALUES_PER_TOKEN: usize = 256;
const MAX_BATCH: usize = 128;
/// Of a longer text, lines are taken evenly from all of it.
const MAX_LINES: usize = 1 << 14;
const TARGET: &str = "target";

#[derive(Clone)]
pub struct Samples {
    /// How a report calls them.
    pub name: String,
    source: Rc<Source>,
    indices: Vec<usize>,
}

enum Source {
    Dataset(Dataset),
    /// Each with its class, if its folder names one.
    Images(Vec<PathBuf>, Vec<Option<usize>>),
    /// One for each input, and then any classes.
    Tensors {
        inputs: Vec<Column>,
        classes: Option<Column>,
        may_share: bool,
    },
    /// Each with the model's inputs, in shapes of its own.
    Listed(Vec<Vec<Tensor>>),
    /// With the shape of each input.
    MadeUp(Vec<Vec<usize>>, u64),
}

/// The values of one input for all samples.
struct Column {
    /// Its first axis is for the samples, unless one serves for all.
    all: Tensor,
    /// Of one sample, as the model takes it.
    of: Type,
}

pub struct Batch {
    pub inputs: Vec<Tensor>,
    /// How many of its samples count, of how many: a model may need its batch filled up.
    pub counts: [usize; 2],
    /// Empty if there are no labels.
    pub classes: Vec<Option<usize>>,
}

impl Column {
    /// A sample is a row, or as many rows as the model fixes, or an index of an axis that it lacks.
    fn new(info: &ValueInfo, tensor: Tensor) -> Result<Self> {
        let (shape, mut one) = (tensor.shape(), tensor.shape().to_vec());
        let rows = match info.dims().first() {
            _ if info.shape.as_ref().is_some_and(|it| it.len() + 1 == shape.len()) => {
                one.remove(0);
                None
            }
            Some(&Dim::Fixed(size @ 1..)) => Some(size),
            _ => Some(1),
        };
        one.iter_mut().zip(rows).for_each(|(size, rows)| *size = rows.min(*size));
        let is_alike = tensor.dtype().is_float() == info.dtype.is_float();
        let of = Type::new(if is_alike { info.dtype } else { tensor.dtype() }, &one);
        check_inputs(std::slice::from_ref(info), std::slice::from_ref(&of)).or_else(|_| {
            bail!("the model takes {info}, but it holds {} {shape:?}; put the samples along the first axis", tensor.dtype())
        })?;
        let count = tensor.count() / of.count().max(1);
        let whole = tensor.reshaped(&[tensor.count()]);
        let all = whole
            .view(whole.layout().sliced(0, 0, count * of.count()))
            .reshaped(&[count, of.count()]);
        Ok(Self { all, of })
    }

    fn count(&self) -> usize {
        self.all.shape()[0]
    }

    fn bytes(&self, sample: usize) -> Vec<u8> {
        if self.count() == 0 {
            return Vec::new();
        }
        let row = self.all.view(self.all.layout().sliced(0, sample % self.count(), 1));
        let bytes = row.cast(self.of.dtype).bytes().to_vec();
        // Reading a page maps those around it too.
        self.all.release();
        bytes
    }

    fn join(&self, samples: &[usize]) -> Result<Tensor> {
        let mut shape = self.of.shape.clone();
        shape.iter_mut().take(1).for_each(|it| *it *= samples.len());
        let bytes = Vec::from_iter(samples.iter().map(|&it| self.bytes(it))).concat();
        Tensor::from_bytes(self.of.dtype, &shape, bytes.into())
    }
}

impl Samples {
    fn new(name: String, source: Source, count: usize) -> Self {
        Self { name, source: source.into(), indices: (0..count).collect() }
    }

    pub fn of_dataset(name: String, data: Dataset, model: &Model) -> Result<Self> {
        if data.unit == Unit::Image {
            Vision::new(model)?;
        }
        let count = data.len();
        Ok(Self::new(name, Source::Dataset(data), count))
    }

    /// An image's class is the folder that it is in, if the model has a class of that name or number.
    pub fn images(folder: &Path, model: &Model) -> Result<Self> {
        Vision::new(model)?;
        let found =
            files::expand(&[folder.into()]).into_iter().map(|it| it.error.map_or(Ok(it.path), Err));
        let (paths, labels) = (found.collect::<Result<Vec<_>>>()?, &model.card.labels);
        let class = |path: &PathBuf| {
            let name = path.strip_prefix(folder).ok()?.parent()?.iter().next()?.to_str()?;
            if labels.is_empty() {
                name.parse().ok()
            } else {
                labels.iter().position(|it| it == name)
            }
        };
        let (classes, count) = (paths.iter().map(class).collect(), paths.len());
        Ok(Self::new(folder.display().to_string(), Source::Images(paths, classes), count))
    }

    pub fn tensors(name: String, found: Vec<(String, Tensor)>, model: &Model) -> Result<Self> {
        let (graph, mut found) = (model.graph()?, BTreeMap::from_iter(found));
        let target =
            graph.inputs.iter().all(|it| it.name != TARGET).then(|| found.remove(TARGET)).flatten();
        let (held, is_alone) = (
            Vec::from_iter(found.keys().cloned()).join(", "),
            graph.inputs.len() == 1 && found.len() == 1,
        );
        let inputs = graph.inputs.iter().map(|info| {
            let tensor =
                if is_alone { found.pop_first().map(|it| it.1) } else { found.remove(&info.name) };
            Column::new(
                info,
                tensor.with_context(|| {
                    format!("it has no tensor for the input {info}, only [{held}]")
                })?,
            )
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let count = inputs.iter().map(Column::count).max().unwrap_or(0);
        ensure!(count > 0, "it holds no samples");
        if let Some((info, short)) =
            graph.inputs.iter().zip(&inputs).find(|it| it.1.count() > 1 && it.1.count() != count)
        {
            bail!(
                "it holds {} samples of {:?}, but {count} of another input",
                short.count(),
                info.name
            );
        }
        let rows = target.as_ref().and_then(|it| it.shape().first().copied()).unwrap_or(count);
        ensure!(rows % count == 0, "it holds {count} samples, but {rows} rows of {TARGET:?}");
        let classes = target
            .filter(|it| it.count() >= count && it.scalars().all(|it| it.to_f64().fract() == 0.0));
        let classes = classes.and_then(|it| {
            let (dtype, shape) = (it.dtype(), Some(vec![Dim::Fixed(it.count() / count)]));
            Column::new(
                &ValueInfo { name: TARGET.into(), dtype, shape },
                it.reshaped(&[it.count()]),
            )
            .ok()
        });
        let batch_axis = graph.inputs[0].dims().first().filter(|it| matches!(it, Dim::Symbolic(_)));
        let may_share = batch_axis.is_some()
            && graph.inputs.iter().chain(&graph.outputs).all(|it| it.dims().first() == batch_axis)
            && inputs.iter().all(|it| it.of.shape.first() == Some(&1));
        Ok(Self::new(name, Source::Tensors { inputs, classes, may_share }, count))
    }

    pub fn listed(name: String, samples: Vec<Vec<Tensor>>) -> Self {
        let count = samples.len();
        Self::new(name, Source::Listed(samples), count)
    }

    /// The lines that are not empty, as far as the model takes each.
    pub fn lines(name: String, text: &str, language: &Language, model: &Model) -> Result<Self> {
        let (tokenizer, inputs) = (Tokenizer::new(language)?, &model.graph()?.inputs);
        let lines = Vec::from_iter(text.lines().filter(|it| !it.trim().is_empty()));
        ensure!(!lines.is_empty(), "it has no lines of text");
        let samples = lines.iter().step_by(lines.len().div_ceil(MAX_LINES)).map(|line| {
            let tokens = tokenizer.encode_texts(&[line], Some(language.context))?;
            padded(&[&tokens], tokens.ids.len(), inputs)
        });
        Ok(Self::listed(name, samples.collect::<Result<_>>()?))
    }

    pub fn made_up(shapes: Vec<Vec<usize>>, count: usize, seed: u64) -> Self {
        Self::new("made-up inputs".into(), Source::MadeUp(shapes, seed), count)
    }

    pub fn count(&self) -> usize {
        self.indices.len()
    }

    pub fn are_real(&self) -> bool {
        !matches!(*self.source, Source::MadeUp(..))
    }

    pub fn shuffle(&mut self, seed: u64) {
        self.indices.sort_by_cached_key(|&it| random::key(seed, it as u64));
    }

    /// Takes away all but the first `count`.
    pub fn split_off(&mut self, count: usize) -> Self {
        Self { indices: self.indices.split_off(count.min(self.count())), ..self.clone() }
    }

    /// The first `count` that `other` does not have too, under any name.
    pub fn without(&self, other: &Self, count: usize) -> Self {
        let theirs =
            HashSet::<u64>::from_iter(other.indices.iter().map(|&it| other.fingerprint(it)));
        let ours =
            self.indices.iter().copied().filter(|&it| !theirs.contains(&self.fingerprint(it)));
        Self { indices: ours.take(count).collect(), ..self.clone() }
    }

    fn fingerprint(&self, sample: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        match &*self.source {
            Source::Dataset(data) => data
                .inputs()
                .iter()
                .flat_map(|it| it.take(&[sample]))
                .for_each(|it| hasher.write(&it.bytes())),
            // One that cannot be read is reported when it is needed.
            Source::Images(paths, _) => {
                hasher.write(&std::fs::read(&paths[sample]).unwrap_or_default())
            }
            Source::Tensors { inputs, .. } => {
                inputs.iter().for_each(|it| hasher.write(&it.bytes(sample)))
            }
            Source::Listed(all) => all[sample].iter().for_each(|it| hasher.write(&it.bytes())),
            Source::MadeUp(_, seed) => hasher.write_u64(random::key(*seed, sample as u64)),
        }
        hasher.finish()
    }

    /// Those of each batch for a stage: what is `held`, or for the first the model's own.
    pub fn inputs<'a>(
        &'a self,
        model: &'a Model,
        held: Option<&'a Held>,
    ) -> Box<dyn Iterator<Item = Result<Vec<Tensor>>> + 'a> {
        match held {
            Some(held) => Box::new((0..held.count()).map(|it| held.get(it))),
            None => Box::new(self.batches(model).map(|it| Ok(it?.inputs))),
        }
    }

    fn batch_size(&self, model: &Model) -> usize {
        match (&*self.source, Vision::new(model).ok()) {
            _ if model.card.generating().is_some() => 1,
            (Source::Dataset(data), _) if data.unit != Unit::Image => {
                let values = data.columns[0].type_of(1).count()
                    * if !data.columns[0].type_of(1).dtype.is_float() {
                        VALUES_PER_TOKEN
                    } else {
                        1
                    };
                model
                    .graph
                    .as_ref()
                    .and_then(fixed_batch)
                    .unwrap_or((BATCH_VALUES / values).clamp(1, MAX_BATCH))
            }
            (Source::Dataset(_) | Source::Images(..), Some(vision)) => {
                vision.batch_size(self.count())
            }
            (Source::Tensors { inputs, may_share: true, .. }, _) => {
                let values = inputs.iter().map(|it| {
                    it.of.count() * if it.of.dtype.is_float() { 1 } else { VALUES_PER_TOKEN }
                });
                (BATCH_VALUES / values.sum::<usize>().max(1)).clamp(1, MAX_BATCH)
            }
            _ => 1,
        }
    }

    pub fn batch_count(&self, model: &Model) -> usize {
        self.count().div_ceil(self.batch_size(model))
    }

    pub fn batches<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = Result<Batch>> + 'a {
        let vision = Vision::new(model).ok();
        let size = self.batch_size(model);
        self.indices.chunks(size).map(move |samples| {
            let images = |pixels: Vec<&[u8]>, classes| {
                let input = vision.as_ref().context("it takes no images")?.input(size, &pixels);
                Ok(Batch { inputs: vec![input], counts: [samples.len(), size], classes })
            };
            match &*self.source {
                Source::Dataset(data) => {
                    let targets = data.target().take(samples)?.to_vec::<f32>();
                    let classes = targets
                        .iter()
                        .filter(|_| data.classes.is_some())
                        .map(|&it| Some(it as usize))
                        .collect();
                    if data.unit == Unit::Image {
                        let pixels = data.columns[0].take(samples)?.bytes();
                        return images(
                            pixels.chunks(pixels.len() / samples.len()).collect(),
                            classes,
                        );
                    }
                    let filled = Vec::from_iter(samples.iter().copied().cycle().take(size));
                    Ok(Batch {
                        inputs: data
                            .inputs()
                            .iter()
                            .map(|it| it.take(&filled))
                            .collect::<Result<_>>()?,
                        counts: [samples.len(), size],
                        classes,
                    })
                }
                Source::Images(paths, classes) => {
                    let preprocessing = model.card.image.as_ref().context("it takes no images")?;
                    let read = samples
                        .iter()
                        .map(|&it| image::read(&paths[it], preprocessing))
                        .collect::<Result<Vec<_>>>()?;
                    images(
                        read.iter().map(Vec::as_slice).collect(),
                        samples.iter().map(|&it| classes[it]).collect(),
                    )
                }
                Source::Tensors { inputs, classes, .. } => Ok(Batch {
                    inputs: inputs.iter().map(|it| it.join(samples)).collect::<Result<_>>()?,
                    counts: [samples.len(); 2],
                    classes: classes
                        .as_ref()
                        .map(|it| it.join(samples))
                        .transpose()?
                        .map_or(Vec::new(), |it| {
                            it.scalars().map(|it| it.to_int().try_into().ok()).collect()
                        }),
                }),
                Source::Listed(all) => Ok(Batch {
                    inputs: all[samples[0]].clone(),
                    counts: [1; 2],
                    classes: Vec::new(),
                }),
                Source::MadeUp(shapes, seed) => {
                    let inputs = inputs::complete(
                        model,
                        shapes,
                        BTreeMap::new(),
                        random::key(*seed, samples[0] as u64),
                    )?;
                    Ok(Batch { inputs, counts: [1; 2], classes: Vec::new() })
                }
            }
        })
    }
}
