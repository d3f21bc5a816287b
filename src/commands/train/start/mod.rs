//! Brings a network and the data together: the network is sized for the data, and its card learns
//! how to read that.

mod pictures;
mod tables;
mod tensors;
mod texts;

use anyhow::{Context, Error, Result, bail, ensure};

use super::Args;
use crate::commands::exit::usage;
use crate::commands::input::Network;
use crate::data::{BuiltIn, Classes, Column, Dataset, Listener, Location, Source, Split, Unit};
use crate::formats::networks::{self, Takes};
use crate::formats::sw;
use crate::formats::wording::some_of;
use crate::infer::Forward;
use crate::model::{Card, Loss, Model};
use crate::runtime::graph::{Dim, ValueInfo};
use crate::runtime::program::Type;
use crate::train::first_not_finite;
use crate::train::head::{self, Gives};

/// The network for data that comes with none.
pub fn usual_network(location: &Location, source: &Source) -> Result<networks::Network> {
    Ok(match source {
        Source::Pictures(_) if matches!(location, Location::BuiltIn(BuiltIn::Mnist, _)) => {
            networks::DIGITS
        }
        Source::Pictures(_) => networks::RESNET,
        Source::Table(_) => networks::TABULAR,
        Source::Text(_) => networks::LSTM,
        Source::Tensors(it) => {
            let ranks = Vec::from_iter(it.inputs.values().map(|it| it.shape().len()));
            match (&ranks[..], it.target.shape().len()) {
                ([2], ..=2) => networks::TABULAR,
                ([4], ..=2) => networks::RESNET,
                _ => return Err(usage("no built-in network takes these tensors; name a MODEL")),
            }
        }
    })
}

pub struct Start<'a> {
    pub args: &'a Args,
    pub network: &'a Network,
    /// How messages call the network, and the data.
    pub names: [&'a str; 2],
    pub seed: u64,
    /// The share of the data that will be kept back, if it has no test part.
    pub validation: f64,
    pub threads: usize,
    pub listener: &'a mut dyn Listener,
}

pub struct Started {
    pub model: Model,
    pub data: Dataset,
    /// The tensors of a new last layer.
    pub fresh: Vec<String>,
    /// A table's is settled already, since its columns are measured on the training part.
    pub split: Option<Split>,
}

/// What a model must give for a sample.
enum Wanted {
    Classes(Classes),
    Numbers(usize),
    /// Whatever it gives, as long as that scores this many classes.
    AtLeast(usize),
    /// This many values, which may as well be the probabilities of its own classes.
    Exactly(usize),
}

impl Start<'_> {
    pub fn run(&mut self, source: &Source) -> Result<Started> {
        self.check_flags(source)?;
        let mut split = None;
        let (mut model, wanted, probe) = match source {
            Source::Pictures(pictures) => self.for_pictures(pictures)?,
            Source::Table(sheet) if self.own_card().is_some_and(|it| it.language.is_some()) => {
                self.for_sentences(sheet)?
            }
            Source::Table(sheet) => {
                let (model, wanted, probe, own) = self.for_table(sheet)?;
                split = Some(own);
                (model, wanted, probe)
            }
            Source::Text(bytes) => self.for_text(bytes)?,
            Source::Tensors(tensors) => self.for_tensors(tensors)?,
        };
        model.warnings.drain(..).for_each(|it| self.listener.warn(it));
        self.args.preprocessing.apply_labels(&mut model.card)?;
        let fresh =
            self.settle_outputs(&mut model, wanted, &probe).context(self.names[0].to_owned())?;
        self.undo_scaling(&mut model, &fresh);
        let data = source
            .dataset(&model, self.threads, self.listener)
            .context(self.names[1].to_owned())?;
        if let Some(image) = model.card.image.as_mut().filter(|_| data.unit == Unit::Image) {
            if let (Column::Pictures(fitted), false) =
                (&data.columns[0], matches!(self.network, Network::Trained(_)))
            {
                [image.mean, image.std] = fitted.levels.mean_and_deviation();
            }
            self.args.preprocessing.apply_levels(image)?;
        }
        Ok(Started { model, data, fresh, split })
    }

    fn check_flags(&self, source: &Source) -> Result<()> {
        let Args { data, preprocessing, settings, .. } = self.args;
        let varies = settings.augment.is_some_and(|it| it != Default::default());
        let (kind, takes) = match source {
            Source::Pictures(_) => ("images", Some(Takes::Images { min_side: 0 })),
            Source::Table(_) => ("a table", Some(Takes::Numbers)),
            Source::Text(_) => ("a text", Some(Takes::Text)),
            Source::Tensors(_) => ("tensors", None),
        };
        for (is_given, flags, suited) in [
            (
                data.is_of_tables(),
                "--target, --ignore, --categorical and --standardize are",
                "a table",
            ),
            (data.context.is_some(), "--context is", "a text"),
            (
                preprocessing.is_of_images() || varies,
                "--augment, --resize, --crop, --mean and --std are",
                "images",
            ),
        ] {
            ensure!(
                !is_given || kind == suited,
                usage(format!("{flags} for {suited}, but {} holds {kind}", self.names[1]))
            );
        }
        if let (Network::BuiltIn(network), Some(takes)) = (self.network, takes) {
            let suits = std::mem::discriminant(&network.takes) == std::mem::discriminant(&takes);
            ensure!(
                suits,
                usage(format!(
                    "{} is not a network for {kind}; leave it out, and shrew picks one",
                    network.name
                ))
            );
        }
        Ok(())
    }

    fn own_card(&self) -> Option<&Card> {
        if let Network::Trained(model) = self.network { Some(&model.card) } else { None }
    }

    /// Empty for a built-in network, which takes whatever it is sized for.
    fn declared_inputs(&self) -> Result<Vec<ValueInfo>> {
        match self.network {
            Network::Trained(model) => {
                Ok(model.graph().context(self.names[0].to_owned())?.inputs.clone())
            }
            Network::Program(source) => source.inputs(),
            Network::BuiltIn(_) => Ok(Vec::new()),
        }
    }

    /// The loss that a flag or a program names.
    fn stated_loss(&self) -> Result<Option<Loss>> {
        let own = if let Network::Program(source) = self.network {
            source.recipe()?.and_then(|it| it.loss)
        } else {
            None
        };
        Ok(self.args.settings.loss.or(own))
    }

    /// `sizes` are for a built-in network, and `shapes` those of a sample for each input of a program.
    fn model(
        &self,
        sizes: &[(&str, usize)],
        shapes: impl FnOnce(&sw::Source) -> Result<Vec<Vec<Dim>>>,
    ) -> Result<Model> {
        match self.network {
            Network::Trained(model) => {
                if let Some(tensor) = first_not_finite(&model.tensors) {
                    bail!(
                        "{}: tensor {tensor:?} holds NaN or an infinity; start from another model",
                        self.names[0]
                    );
                }
                Ok(Model::clone(model))
            }
            Network::Program(source) => {
                source.compile(self.seed, &shapes(source).context(self.names[0].to_owned())?)
            }
            Network::BuiltIn(network) => network.source(sizes)?.compile(self.seed, &[]),
        }
    }

    /// Names the model's classes, and gives a trained one a new last layer if it has others. Returns
    /// the tensors of that.
    fn settle_outputs(
        &mut self,
        model: &mut Model,
        wanted: Wanted,
        probe: &Probe,
    ) -> Result<Vec<String>> {
        let (has_names, is_trained) =
            (self.args.preprocessing.labels.is_some(), matches!(self.network, Network::Trained(_)));
        let scores = match is_trained {
            true => Forward::new(model, probe.unit)?
                .output_shape(&probe.inputs, 2)
                .map_or(0, |it| it.iter().product()),
            false => 0,
        };
        let (count, fits) = match &wanted {
            Wanted::Classes(classes) => {
                let (count, labels) = (classes.names.len(), &model.card.labels);
                let is_known = !labels.is_empty()
                    && classes
                        .by_name(&model.card)
                        .is_some_and(|it| it.iter().all(|&it| it < scores.max(labels.len())));
                if has_names && !is_known && !classes.are_numbered {
                    classes.in_model(&model.card)?;
                }
                let count = if has_names { labels.len().max(count) } else { count };
                let is_alike = (scores == count || (scores, count) == (1, 2))
                    && (labels.is_empty() || has_names || classes.go_by_place(&model.card));
                if !has_names && !is_known {
                    model.card.labels = classes.names.clone();
                }
                (count, is_alike || (is_known && !has_names))
            }
            Wanted::Numbers(count) => {
                (*count, scores == *count && std::mem::take(&mut model.card.labels).is_empty())
            }
            Wanted::Exactly(count) => (*count, scores == *count),
            Wanted::AtLeast(count) => {
                if (2..scores).contains(count) {
                    self.listener.note(format!(
                        "It keeps its {scores} outputs, though the highest target is {}",
                        count - 1
                    ));
                }
                (*count, scores >= *count || (scores, *count) == (1, 2))
            }
        };
        if let (Wanted::Classes(_), true) = (&wanted, head::is_missing(model)) {
            let fresh = head::add(model, [scores, count], self.seed)?;
            self.listener
                .note(format!("It gets a last layer, with {count} outputs: {}", some_of(&fresh)));
            return Ok(fresh);
        }
        if fits || scores == 0 {
            return Ok(Vec::new());
        }
        let is_of_classes = matches!(wanted, Wanted::Classes(_) | Wanted::AtLeast(_));
        let gives = if is_of_classes { Gives::Scores } else { Gives::Quantities };
        let fresh = head::replace(model, [scores, count], gives, self.seed).with_context(|| format!("it gives {scores} scores where the data needs {count}, and cannot be given a new last layer"))?;
        if !matches!(wanted, Wanted::Classes(_)) && !has_names {
            model.card.labels.clear();
        }
        model.card.training.iter_mut().for_each(|it| it.loss = None);
        self.listener.note(format!(
            "Its last layer is new, with {count} outputs in place of {scores}: {}",
            some_of(&fresh)
        ));
        Ok(fresh)
    }
}

/// What one sample gives the model.
struct Probe {
    unit: Unit,
    inputs: Vec<Type>,
}

/// A program is compiled for any batch size, so what is wrong for just one shows only later, in
/// the graph, which has no lines. Compiling for that size finds the line.
pub fn error_at_batch_size(network: &Network, model: &Model, batch_size: usize) -> Option<Error> {
    let Network::Program(source) = network else { return None };
    let shapes = model.graph.as_ref()?.inputs.iter().map(|it| {
        [Dim::Fixed(batch_size)].into_iter().chain(it.dims().iter().skip(1).cloned()).collect()
    });
    let error = source.compile(0, &Vec::from_iter(shapes)).err()?;
    Some(error.context(format!("at a batch size of {batch_size}")))
}
