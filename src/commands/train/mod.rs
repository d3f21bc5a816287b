//! `shrew train`.

mod args;
mod keeping;
mod outputs;
mod recipe;
mod resuming;
mod settings;
mod start;
mod training;
mod watcher;

use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
pub use args::Args;
use keeping::{Resumed, Run};
use outputs::Outputs;
use start::{Start, Started};
use training::Training;

use super::context::{Context, cores};
use super::exit::{self, Exit, usage};
use super::flags::{Machine, Reporting};
use super::input::{self, Network};
use super::reading::Reading;
use crate::data::{Dataset, Location, Part, Source, Split, Unit};
use crate::formats::wording::some_of;
use crate::formats::{Format, sw};
use crate::model::Recipe;
use crate::report::{Console, Form};
use crate::runtime::Device;
use crate::train::{Ranks, exported};

/// The share that is kept back, unless there is a test part and the recipe needs none.
const USUAL_VALIDATION: f64 = 0.1;
/// An error that all ranks meet is the lead's to report. The others wait this long for it to end them.
const WAIT_FOR_LEAD: Duration = Duration::from_secs(3);

pub fn run(args: &Args) -> Result<()> {
    let ranks = Ranks::open()?;
    let outcome = Opened::new(args, &ranks).and_then(Opened::train);
    match (&outcome, &ranks.link) {
        (Err(error), Some(link)) if !matches!(error.downcast_ref(), Some(Exit::Signalled(_))) => {
            if ranks.is_lead() {
                link.abort(exit::report(error).max(1));
            }
            thread::sleep(WAIT_FOR_LEAD);
            link.abort(exit::report(&anyhow::anyhow!("rank {}: {error:#}", ranks.rank())))
        }
        _ => outcome,
    }
}

/// All that can be checked before the data is read.
struct Opened<'a> {
    args: &'a Args,
    ranks: &'a Ranks,
    location: Location,
    /// `None` if the data is to decide.
    network: Option<(Network, String)>,
    /// It has learnt in another framework.
    is_exported: bool,
    resumed: Option<Resumed>,
    seed: u64,
    outputs: Outputs,
    context: Context,
}

impl<'a> Opened<'a> {
    fn new(args: &'a Args, ranks: &'a Ranks) -> Result<Self> {
        input::check_stdin(args.model.iter().chain(&args.weights.path).chain([&args.dataset]))?;
        let (checkpoint, resumed) = args.keeping.resumed()?.unzip();
        let given = args.model.as_deref().map(input::name_of);
        let (mut network, format) = match (checkpoint.zip(resumed.as_ref()), &args.model) {
            (Some((model, resumed)), _) => {
                let format = [Format::Onnx, Format::Hurray, Format::Gguf]
                    .into_iter()
                    .find(|it| it.name() == resumed.run.format);
                (
                    Some((Network::Trained(model.into()), resumed.run.model.clone())),
                    format.unwrap_or(Format::Safetensors),
                )
            }
            (None, Some(path)) => input::open_with_format(path, &args.weights, &args.reporting)
                .map(|(it, format)| (Some((it, input::name_of(path))), format))?,
            (None, None) if args.weights.path.is_some() => {
                return Err(usage("--weights needs a MODEL to give them to"));
            }
            (None, None) => (None, Format::Program),
        };
        let (mut preferences, mut is_exported, mut has_table) =
            (sw::Preferences::default(), false, !args.data.target.is_empty());
        match &mut network {
            Some((Network::Program(source), _)) => {
                source.overruled = args.settings.overruled();
                preferences = source.preferences();
            }
            Some((Network::Trained(model), _)) => {
                is_exported = model.card.training.is_none() && format != Format::Program;
                has_table |= model.card.expects_table();
            }
            _ => {}
        }
        let location = Location::find(&args.dataset, args.data.data_dir.as_deref(), has_table)?;
        ensure!(
            args.data.data_dir.is_none() || matches!(location, Location::BuiltIn(..)),
            usage("--data-dir is for the built-in data sets")
        );
        let outputs = if ranks.is_lead() {
            Outputs::new(
                args,
                &location,
                (network.as_ref().map(|it| &it.0), format),
                resumed.as_ref(),
            )?
        } else {
            Outputs::default()
        };
        let mut context =
            open_context(args, preferences.device.unwrap_or(Device::Auto), &outputs, ranks)?;
        if let Some((given, (_, name))) =
            given.zip(network.as_ref()).filter(|(given, it)| *given != it.1)
        {
            context.console.warn(format!("the checkpoint is of {name}, so {given} is not read"));
        }
        let seed = args
            .machine
            .seed
            .or(resumed.as_ref().map(|it| it.run.seed))
            .or(preferences.seed)
            .unwrap_or(0);
        Ok(Self { args, ranks, location, network, is_exported, resumed, seed, outputs, context })
    }

    fn train(self) -> Result<()> {
        let Self {
            args,
            ranks,
            location,
            network,
            is_exported,
            resumed,
            seed,
            outputs,
            mut context,
        } = self;
        let validation = args.data.validation.or(resumed
            .as_ref()
            .map(|it| it.run.validation)
            .filter(|&it| it > 0.0 || !location.has_parts()));
        let (threads, mut reading) = (context.results.threads, Reading::new(&mut context.console));
        let (source, test) = ranks.lead_first(|| {
            let source = location.read(Part::Train, &mut reading)?;
            Ok((
                source,
                location
                    .has_parts()
                    .then(|| location.read(Part::Test, &mut reading))
                    .transpose()?,
            ))
        })?;
        let usual = || {
            start::usual_network(&location, &source)
                .map(|it| (Network::BuiltIn(it), it.name.into()))
        };
        let (mut network, name) = network.map_or_else(usual, Ok)?;
        let buffers = if let (Network::Trained(model), true) = (&mut network, is_exported) {
            exported::prepare(model)
        } else {
            Vec::new()
        };
        let (names, share) = ([&*name, &location.name()], validation.unwrap_or(USUAL_VALIDATION));
        let mut started = Start {
            args,
            network: &network,
            names,
            seed,
            validation: share,
            threads,
            listener: &mut reading,
        }
        .run(&source)?;
        let test = test
            .map(|it| {
                test_part(&it, &source, &started, threads, &mut reading).context(location.name())
            })
            .transpose()?;
        drop((reading, source));
        if !buffers.is_empty() {
            context.console.note(&format!(
                "These look like masks or fixed tables, and are not trained: {}",
                some_of(&buffers)
            ));
        }

        let own_split = started.split.take();
        let Started { model, data, fresh, .. } = &started;
        let own = model.card.training.clone().unwrap_or_else(|| {
            if is_exported { recipe::for_fine_tuning(&model.card) } else { Recipe::default() }
        });
        let mut recipe = args.settings.apply(own.clone(), &mut context.console)?;
        recipe.precision = args.machine.precision.unwrap_or(own.precision);
        let validation = validation.unwrap_or(if test.is_some() && !recipe.needs_validation() {
            0.0
        } else {
            USUAL_VALIDATION
        });
        // With nothing kept back, a recipe's own early stopping gives way.
        recipe.patience =
            recipe.patience.filter(|_| validation > 0.0 || args.settings.patience.is_some());
        ensure!(
            validation > 0.0 || !recipe.needs_validation(),
            usage("--patience and --schedule plateau need some --validation data")
        );
        let split = match own_split {
            Some(split) => Ok(split),
            None if data.unit == Unit::Passage => Split::at_end(data.len(), validation),
            None => Split::at_random(data.len(), &data.class_of_each(), validation, seed),
        };
        let run = Run {
            frozen: args.frozen(&started, &name, resumed.as_ref())?,
            fresh: resumed.as_ref().map_or(fresh, |it| &it.run.fresh).clone(),
            format: outputs.model.as_ref().map_or("", |it| it.1.name()).into(),
            model: name,
            seed,
            validation,
            checksum: data.checksum(),
            progress: Default::default(),
        };
        resumed.as_ref().map_or(Ok(()), |it| it.check(&run, &own, &recipe))?;
        let set =
            if let Location::BuiltIn(set, None) = location { Some(set.to_string()) } else { None };
        let split = split.context(location.name())?;
        Training {
            args,
            ranks,
            network: &network,
            started: &started,
            split,
            test,
            set,
            recipe,
            run,
            resumed,
            outputs,
        }
        .run(&mut context)
    }
}

fn test_part(
    test: &Source,
    training: &Source,
    started: &Started,
    threads: usize,
    reading: &mut Reading,
) -> Result<Dataset> {
    if let (Source::Pictures(test), Source::Pictures(training)) = (test, training)
        && let Some((test, training)) = test.set().zip(training.set())
    {
        let ([_, size @ ..], [_, test_size @ ..]) = (training.sample_shape(), test.sample_shape());
        ensure!(
            size == test_size,
            "the training images are {size:?} but the test images {test_size:?}; take both from the same data set"
        );
    }
    test.dataset(&started.model, threads, reading)
}

/// Each rank takes a GPU and a share of the cores. Only the lead says anything.
fn open_context(args: &Args, device: Device, outputs: &Outputs, ranks: &Ranks) -> Result<Context> {
    let share = u16::try_from(cores() / (ranks.neighbours + 1)).ok().map(|it| it.max(1));
    let machine = Machine {
        threads: args.machine.threads.or(share),
        local_rank: ranks.local_rank,
        ..args.machine.clone()
    };
    let written = Vec::from_iter(
        outputs.keeper.destinations().chain(outputs.model.iter().map(|it| it.0.main.clone())),
    );
    let reporting = if ranks.is_lead() { &args.reporting } else { &Reporting::default() };
    let mut context = Context::open(&machine, device, reporting, &outputs.inputs(), &written)?;
    if !ranks.is_lead() {
        (context.console, context.results.form) = (Console::muted(), Form::Neither);
    }
    if let Some(link) = &ranks.link {
        context.session.join(link.clone());
        let sums_on_gpus = ranks.all(context.is_on_gpu()) && !args.sharing.pipeline;
        if sums_on_gpus && let Err(cause) = context.session.join_devices(&**link) {
            context
                .console
                .warn(format!("gradients pass through the host, which is slower: {cause:#}"));
        }
    }
    Ok(context)
}
