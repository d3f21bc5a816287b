//! The data that a model is calibrated or compared on, read a batch at a time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::columns::Columns;
use super::stages::Held;
use crate::data::files::{self, Entry};
use crate::data::tokens::{Tokenizer, padded};
use crate::data::{Classes, Dataset, Listener, Unit, loose_images};
use crate::infer::batching;
use crate::infer::vision::Vision;
use crate::measure::inputs;
use crate::model::{Language, Model};
use crate::runtime::program::Type;
use crate::runtime::random;
use crate::runtime::tensor::Tensor;

/// Of no more image files than this, all might be unreadable by chance.
pub const FEW_FILES: usize = 32;
/// Of a longer text, lines are taken evenly from all of it.
const MAX_LINES: usize = 1 << 14;

#[derive(Clone)]
pub struct Samples {
    /// How a report calls them.
    pub name: String,
    source: Rc<Source>,
    indices: Vec<usize>,
    /// Those that a passage is cut to.
    most_tokens: usize,
}

enum Source {
    Dataset(Dataset),
    /// Each with its class, if its folder names one. They can be chosen from, and then [`Samples::read`].
    Files(Vec<(PathBuf, Option<usize>)>),
    Tensors(Columns),
    /// Each with the model's inputs, in shapes of its own.
    Listed(Vec<Vec<Tensor>>),
    /// With the shape of each input.
    MadeUp(Vec<Vec<usize>>, u64),
}

pub struct Batch {
    pub inputs: Vec<Tensor>,
    /// How many of its samples count, of how many: a model may need its batch filled up.
    pub counts: [usize; 2],
    /// Empty if there are no labels.
    pub classes: Vec<Option<usize>>,
}

impl Batch {
    fn cut_to(mut self, most_tokens: usize) -> Self {
        if let [ids] = &mut self.inputs[..]
            && let [_, length] = *ids.shape()
            && length > most_tokens
        {
            *ids = ids.view(ids.layout().sliced(1, 0, most_tokens));
            // They are those of the tokens, or of no use.
            self.classes.truncate(if self.classes.len() == length { most_tokens } else { 0 });
        }
        self
    }
}

impl Samples {
    fn new(name: String, source: Source, count: usize) -> Self {
        Self { name, source: source.into(), indices: (0..count).collect(), most_tokens: usize::MAX }
    }

    pub fn of_dataset(name: String, data: Dataset, model: &Model) -> Result<Self> {
        if data.unit == Unit::Image {
            Vision::new(model)?;
        }
        let count = data.len();
        Ok(Self::new(name, Source::Dataset(data), count))
    }

    /// An image's class is the folder that it is in, if the model has a class of that name or number.
    pub fn images(folder: &Path, model: &Model, listener: &mut dyn Listener) -> Result<Self> {
        Vision::new(model)?;
        let (mut paths, labels) = (Vec::new(), &model.card.labels);
        for Entry { path, error } in files::expand(&[folder.into()]) {
            match error {
                Some(error) if path == folder => return Err(error),
                Some(error) => listener.warn(format!("{error:#}; it is left out")),
                None => paths.push(path),
            }
        }
        let names = Vec::from_iter(paths.iter().map(|it| files::class_of(it, folder)));
        let all = Classes::named(names.iter().flatten().cloned());
        let numbers =
            HashMap::<_, _>::from_iter(all.names.iter().zip(all.each_by_name(&model.card)));
        let class = |name: &Option<String>| {
            numbers[name.as_ref()?].filter(|&it| labels.is_empty() || it < labels.len())
        };
        let files = Vec::from_iter(paths.into_iter().zip(names.iter().map(class)));
        Ok(Self::new(folder.display().to_string(), Source::Files(files), names.len()))
    }

    /// How many to choose so as to have `count`, since some files may not be readable.
    pub fn with_spares(&self, count: usize) -> usize {
        let are_files = matches!(*self.source, Source::Files(_));
        if are_files { count.saturating_mul(2).max(FEW_FILES) } else { count }
    }

    /// Decodes the first image files that can be, up to `most`, and leaves out the rest.
    pub fn read(
        self,
        most: usize,
        model: &Model,
        threads: usize,
        listener: &mut dyn Listener,
    ) -> Result<Self> {
        let Source::Files(all) = &*self.source else { return Ok(self) };
        let files = self.indices.iter().map(|&it| all[it].clone()).collect();
        let data = loose_images(files, most, Vision::new(model)?.image, threads, listener);
        Self::of_dataset(self.name.clone(), data.context(self.name)?, model)
    }

    pub fn tensors(name: String, found: Vec<(String, Tensor)>, model: &Model) -> Result<Self> {
        let columns = Columns::new(found, model.graph()?)?;
        let count = columns.count;
        Ok(Self::new(name, Source::Tensors(columns), count))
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

    /// With only the start of each passage, if `model` writes text.
    pub fn cut_to(&self, most_tokens: usize, model: &Model) -> Self {
        match model.card.generating() {
            Some(_) => Self { most_tokens, ..self.clone() },
            None => self.clone(),
        }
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
            Source::Files(files) => {
                hasher.write(&std::fs::read(&files[sample].0).unwrap_or_default())
            }
            Source::Tensors(Columns { inputs, .. }) => {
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
        let inputs: Vec<Type> = match (&*self.source, Vision::new(model)) {
            (Source::Dataset(data), _) if data.unit != Unit::Image => {
                data.inputs().iter().map(|it| it.type_of(1)).collect()
            }
            (Source::Dataset(_), Ok(vision)) => {
                return vision.batch_size(self.count());
            }
            (Source::Tensors(Columns { inputs, may_share: true, .. }), _) => {
                inputs.iter().map(|it| it.of.clone()).collect()
            }
            _ => return 1,
        };
        let batch_axis = model.graph.as_ref().and_then(|it| it.inputs.first()?.dims().first());
        batching::size(model, batch_axis, inputs, self.count())
    }

    pub fn batch_count(&self, model: &Model) -> usize {
        self.count().div_ceil(self.batch_size(model))
    }

    pub fn batches<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = Result<Batch>> + 'a {
        let vision = Vision::new(model).ok();
        let size = self.batch_size(model);
        let whole = self.indices.chunks(size).map(move |samples| {
            let numbers =
                |it: Tensor| Vec::from_iter(it.scalars().map(|it| it.to_int().try_into().ok()));
            match &*self.source {
                Source::Dataset(data) => {
                    let targets = data.classes.map(|_| data.target().take(samples)).transpose()?;
                    let inputs = if data.unit == Unit::Image {
                        let pixels = data.columns[0].take(samples)?.bytes();
                        let pixels = Vec::from_iter(pixels.chunks(pixels.len() / samples.len()));
                        vec![vision.as_ref().context("it takes no images")?.input(size, &pixels)]
                    } else {
                        let filled = Vec::from_iter(samples.iter().copied().cycle().take(size));
                        data.inputs().iter().map(|it| it.take(&filled)).collect::<Result<_>>()?
                    };
                    Ok(Batch {
                        inputs,
                        counts: [samples.len(), size],
                        classes: targets.map(numbers).unwrap_or_default(),
                    })
                }
                Source::Files(_) => bail!("its images have not been read"),
                Source::Tensors(Columns { inputs, classes, .. }) => {
                    let targets = classes.as_ref().map(|it| it.join(samples)).transpose()?;
                    Ok(Batch {
                        inputs: inputs.iter().map(|it| it.join(samples)).collect::<Result<_>>()?,
                        counts: [samples.len(); 2],
                        classes: targets.map(numbers).unwrap_or_default(),
                    })
                }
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
        });
        whole.map(|batch| batch.map(|it| it.cut_to(self.most_tokens)))
    }
}
