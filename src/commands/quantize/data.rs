//! What `quantize` calibrates on, and what it compares on. No sample serves for both.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::stages::Stages;
use super::{ActivationsName, Args};
use crate::commands::context::Context;
use crate::commands::exit::usage;
use crate::commands::flags::count;
use crate::commands::input;
use crate::commands::preprocessing::{Preprocessing, as_flags};
use crate::commands::reading::Reading;
use crate::data::{BuiltIn, Listener, Location, Part, Source, read_text, table};
use crate::formats;
use crate::infer::Stepwise;
use crate::infer::vision::default_preprocessing;
use crate::measure::shapes::{self, Wishes};
use crate::model::{Model, Stored};
use crate::quantize::{self, Data, FEW_FILES, Samples, Settings};
use crate::runtime::Runner;

/// One in this many calibration samples is held out to compare on, up to the limit.
const HELD_OUT: usize = 5;
const MAX_HELD_OUT: usize = 2048;
/// For choosing widths, and as many others for comparing.
const MADE_UP: usize = 16;
const USUAL_SAMPLES: usize = 1024;
/// Each of a language model's passages is hundreds of samples in one.
const USUAL_PASSAGES: usize = 48;
const MAX_HELD_PASSAGES: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Calibrate on whatever `train --dataset` takes.
    ///
    /// It needs no targets. The default is the built-in set that the model was trained on, or text
    /// that a language model writes.
    #[arg(long, value_name = "DATA")]
    calibrate: Option<PathBuf>,

    /// Do not calibrate, even where there is a default
    #[arg(long, conflicts_with_all = ["calibrate", "samples"])]
    no_calibration: bool,

    /// Calibrate on at most this many [default: 1024]
    ///
    /// For a language model, the default is 48 passages.
    #[arg(long, value_name = "N", value_parser = count)]
    samples: Option<usize>,

    /// Compare the two models on this data.
    ///
    /// The default is a part held out of the calibration data, or else made-up inputs.
    #[arg(long, value_name = "DATA")]
    dataset: Option<PathBuf>,

    /// Keep a built-in set's files in this folder
    #[arg(long, value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
}

impl DataFlags {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.calibrate.iter().chain(&self.dataset)
    }

    /// Lets the flags overrule the card. Returns how images will be read, if the card did not say.
    pub fn settle_card(&self, model: &mut Stored, flags: &Preprocessing) -> Result<Option<String>> {
        let reads_images = self.paths().any(|it| it.is_dir() || BuiltIn::find(it).is_some());
        let lacks_card = model.card.image.is_none()
            && model.graph.is_some()
            && (reads_images || flags.is_of_images());
        if lacks_card {
            let image = model.graph.as_ref().and_then(default_preprocessing);
            model.card.image =
                Some(image.context("it takes no image; give it data as a file of tensors")?);
        }
        flags.apply(&mut model.card)?;
        flags.check_labels_of(model)?;
        Ok(model.card.image.as_ref().filter(|_| lacks_card).map(as_flags))
    }

    fn samples(
        &self,
        path: &Path,
        part: Part,
        model: &Model,
        context: &mut Context,
    ) -> Result<Samples> {
        let (mut name, card) = (input::name_of(path), &model.card);
        let location = Location::find(path, self.data_dir.as_deref(), card.table.is_some())?;
        match location {
            Location::BuiltIn(set, _) => {
                name = format!(
                    "{set}'s {} part",
                    if part == Part::Train { "training" } else { "test" }
                )
            }
            Location::Folder(_) => {
                let reading = &mut Reading::new(&mut context.console);
                return Samples::images(&Location::folder_of(path, part), model, reading);
            }
            Location::Table(_) => {}
            Location::Text(_) if card.text.is_some() || card.generating().is_some() => {}
            Location::Text(_) if card.language.is_some() => {
                let language = card.language.as_ref().expect("it has one");
                return Samples::lines(name.clone(), &read_text(path)?, language, model)
                    .context(name);
            }
            _ => {
                return Samples::tensors(name.clone(), formats::tensors::read(path)?, model)
                    .context(name);
            }
        }
        let mut reading = Reading::new(&mut context.console);
        let source = location.read(part, &mut reading)?;
        if let (Source::Table(sheet), Some(encoding)) = (&source, &card.table)
            && let Err(cause) = sheet.answered(&encoding.target)
        {
            reading.warn(format!("{name} gives no accuracy: {cause:#}"));
            let rows = table::inputs(sheet, encoding, &model.graph()?.inputs, &mut reading);
            return rows
                .and_then(|it| Samples::tensors(name.clone(), vec![(String::new(), it)], model))
                .context(name);
        }
        let data = source.dataset(model, context.results.threads, &mut reading);
        Samples::of_dataset(name.clone(), data.context(name)?, model)
    }

    /// `None` if the model cannot be run, and no flag needs it to.
    pub fn open(
        &self,
        args: &Args,
        (stored, settings): (&Stored, &Settings),
        model: Option<&Model>,
        context: &mut Context,
    ) -> Result<Option<Data>> {
        let needs_data =
            args.min_agreement.is_some() || args.activations == ActivationsName::Static;
        let Some(model) = model else {
            if needs_data || self.paths().count() > 0 {
                return Err(usage(
                    "it holds weights but no graph, so it cannot be run on data; name its .sw program, and these with --weights",
                ));
            }
            return Ok(None);
        };
        let (seed, own_set) = (
            args.machine.seed.unwrap_or(0),
            model.card.dataset.as_ref().map(Path::new).filter(|it| BuiltIn::find(it).is_some()),
        );
        let source = self.calibrate.as_deref().or(own_set).filter(|_| !self.no_calibration);
        let mut calibration =
            source.map(|it| self.samples(it, Part::Train, model, context)).transpose()?;
        calibration.iter_mut().for_each(|it| it.shuffle(seed));
        let writes = model.card.generating().is_some();
        let most = self.samples.unwrap_or(if writes { USUAL_PASSAGES } else { USUAL_SAMPLES });
        let most_held = if writes { MAX_HELD_PASSAGES } else { MAX_HELD_OUT };
        if source.is_none() && !self.no_calibration && Stepwise::of(model, 1).is_some() {
            let count = most + if self.dataset.is_some() { 0 } else { most_held };
            let stages = Stages::new(&context.console);
            let written =
                quantize::own_text(stored, settings, (count, seed), &mut context.session, &stages);
            calibration =
                Some(written.context("give --calibrate a text, since it cannot write one")?);
            drop(stages);
            context.renew_session()?;
        }
        if args.activations == ActivationsName::Static && calibration.is_none() {
            return Err(usage("--activations static needs --calibrate"));
        }
        let has_parts = |it: &&Path| Location::find(it, None, false).is_ok_and(|it| it.has_parts());
        let test_part = self.calibrate.as_deref().or(own_set).filter(has_parts);
        let mut comparison = self
            .dataset
            .as_deref()
            .or(test_part)
            .map(|it| self.samples(it, Part::Test, model, context))
            .transpose()?;

        let mut read = |samples: Option<Samples>, most| {
            let reading = &mut Reading::new(&mut context.console);
            samples.map(|it| it.read(most, model, context.results.threads, reading)).transpose()
        };
        // So that neither part is left with only files that cannot be read.
        if comparison.is_none() && calibration.as_ref().is_some_and(|it| it.count() <= FEW_FILES) {
            calibration = read(calibration, usize::MAX)?;
        }
        if let Some(all) = &mut calibration {
            comparison = separate(all, comparison, [all.with_spares(most), most_held]);
        }
        let (calibration, comparison) = (read(calibration, most)?, read(comparison, usize::MAX)?);
        if args.min_agreement.is_some() && comparison.is_none() {
            return Err(usage(
                "--min-agreement needs real data to compare on; give --dataset, or --calibrate with several samples",
            ));
        }
        if let Some(comparison) = comparison {
            let made_up =
                calibration.is_none().then(|| made_up(model, seed, context).ok()).flatten();
            return Ok(Some(Data { calibration, made_up, comparison }));
        }
        match made_up(model, seed, context) {
            Ok(mut all) => Ok(Some(Data {
                calibration,
                comparison: all.split_off(MADE_UP),
                made_up: Some(all),
            })),
            Err(cause) if calibration.is_some() => {
                Err(cause.context("one sample leaves none to compare on; give more"))
            }
            Err(cause) => {
                context.console.warn(format!("the result is not checked, since the model does not run on made-up inputs ({cause:#}); give it data with --dataset"));
                Ok(None)
            }
        }
    }
}

/// Leaves at `most` samples in `calibration`, and returns others to compare on, if there are any.
fn separate(
    calibration: &mut Samples,
    comparison: Option<Samples>,
    [most, most_held]: [usize; 2],
) -> Option<Samples> {
    let filled = |it: Samples| Some(it).filter(|it| it.count() > 0);
    if let Some(comparison) = comparison {
        if let Some(apart) = filled(calibration.without(&comparison, most)) {
            *calibration = apart;
            return Some(comparison);
        }
        if let Some(mut rest) = filled(comparison.without(calibration, usize::MAX)) {
            rest.name = format!("the rest of {}", rest.name);
            calibration.split_off(most);
            return Some(rest);
        }
    }
    let count = calibration.count();
    let mut held =
        calibration.split_off(count - count.div_ceil(HELD_OUT).min(most_held).min(count - 1));
    held.name = format!("a part held out of {}", held.name);
    calibration.split_off(most);
    filled(held.without(calibration, usize::MAX))
}

/// Fails unless the model runs on them.
fn made_up(model: &Model, seed: u64, context: &mut Context) -> Result<Samples> {
    let graph = model.graph()?;
    let samples = Samples::made_up(
        shapes::choose(&graph.inputs, Some(model), &Wishes::default(), 1)?.shapes,
        2 * MADE_UP,
        seed,
    );
    // Running it whole would take the memory that quantizing it in stages spares.
    if model.card.family.is_some() && quantize::is_large(model) {
        return Ok(samples);
    }
    let mut runner = Runner::new(graph, &model.tensors, seed)?;
    let ran = samples
        .batches(model)
        .take(1)
        .try_for_each(|it| runner.run(&mut context.session, &it?.inputs).map(drop));
    runner.close(&mut context.session);
    ran.map(|()| samples)
}
