//! What every command sets up first: a session on a device, and the ways to report.

use std::io::Write;
use std::path::Path;
use std::thread;

use anyhow::Result;
use serde::Serialize;

use super::exit::{self, Stoppable, usage};
use super::flags::{Machine, Reporting};
use crate::formats::destination::{Destination, Overwrite};
use crate::formats::output::Fill;
use crate::report::text::counted;
use crate::report::{Console, Form, Results, Stream, Transfer};
use crate::runtime::tensor::DType;
use crate::runtime::{Device, Session};

pub struct Context {
    pub session: Session,
    pub console: Console,
    pub results: Results,
    report: Option<Destination>,
}

impl Reporting {
    pub fn overwrite(&self) -> Overwrite {
        if self.force { Overwrite::Allow } else { Overwrite::Refuse }
    }

    fn destination(
        &self,
        inputs: &[&Path],
        outputs: &[Destination],
    ) -> Result<Option<Destination>> {
        let Some(path) = &self.report else { return Ok(None) };
        if path == Path::new("-") {
            return Err(usage("--report takes a file; --json prints the same"));
        }
        let report = Destination::named(path, self.overwrite(), inputs)?;
        if outputs.iter().any(|output| output.is_same_as(&report)) {
            return Err(usage(format!(
                "{}: the model and the report need a name each",
                path.display()
            )));
        }
        Ok(Some(report))
    }
}

/// Those that this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

impl Context {
    /// `device` is used if no flag names one. The report may replace neither `inputs` nor `outputs`.
    pub fn open(
        machine: &Machine,
        device: Device,
        reporting: &Reporting,
        inputs: &[&Path],
        outputs: &[Destination],
    ) -> Result<Self> {
        let report = reporting.destination(inputs, outputs)?;
        let threads = machine.threads.map_or_else(cores, usize::from);
        let (backend, passed_over) =
            machine.device.unwrap_or(device).open(machine.local_rank, threads)?;
        let (mut session, mut console) = (Session::on(backend), Console::new(reporting.quiet));
        session.precision = machine.precision.unwrap_or_default().dtype();
        if let Some(reason) = passed_over {
            console.warn(format!("using the CPU and not the GPU: {reason:#}"));
        }
        let is_piped = outputs.iter().any(Destination::is_stdout);
        let results = Results {
            form: if reporting.json { Form::Json } else { Form::Text },
            stream: if is_piped { Stream::Stderr } else { Stream::Stdout },
            device: session.backend().device(),
            threads,
            transcript: report.is_some().then(Vec::new),
        };
        Ok(Self { session, console, results, report })
    }

    /// Frees all that the session holds.
    pub fn renew_session(&mut self) -> Result<()> {
        let precision = self.session.precision;
        self.session = Session::open(self.results.device.parse()?, self.results.threads)?;
        self.session.precision = precision;
        Ok(())
    }

    /// Such as `cpu: AVX2, 8 threads`.
    pub fn machine(&self) -> String {
        let (device, hardware) = (&self.results.device, self.session.backend().hardware());
        let hardware = match self.session.precision {
            DType::F32 => hardware,
            narrow if self.session.has_native_precision() => {
                format!("{hardware}, {narrow}")
            }
            narrow => format!("{hardware}, emulating {narrow}"),
        };
        match self.is_on_gpu() {
            true => format!("{device}: {hardware}"),
            false => format!(
                "{device}: {hardware}, {}",
                counted(self.results.threads, "thread", "threads")
            ),
        }
    }

    pub fn is_on_gpu(&self) -> bool {
        self.session.backend().free_bytes().is_some()
    }

    /// For a command whose results do not name the machine.
    pub fn note_gpu(&self) {
        if self.is_on_gpu() {
            self.console.note(&format!("Running on {}", self.machine()));
        }
    }

    pub fn saver(&self) -> Saver<'_> {
        Saver { console: &self.console }
    }

    /// Gives a command's one result, in the form that was asked for.
    pub fn conclude(&mut self, document: impl Serialize, text: &str) -> Result<()> {
        let printed = self.results.json(&self.console, document);
        // The report is owed even if the reader of the results has left.
        self.finish().and(printed)?;
        self.results.text(text)
    }

    /// Saves the report, if one was asked for.
    pub fn finish(&self) -> Result<()> {
        let Some((report, json)) = self.report.as_ref().zip(self.results.transcript.as_ref())
        else {
            return Ok(());
        };
        self.saver().save(report, |out| Ok(out.write_all(json)?))
    }
}

/// Writes files, and says what became of older ones.
pub struct Saver<'a> {
    pub console: &'a Console,
}

impl Saver<'_> {
    pub fn save(
        &self,
        to: &Destination,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.save_all([(to, Box::new(fill) as Fill)], 0).map(drop)
    }

    /// Writes all the files or none, and returns their size. A large `expected_bytes` gets a bar.
    pub fn save_all<'a>(
        &self,
        files: impl IntoIterator<Item = (&'a Destination, Fill<'a>)>,
        expected_bytes: usize,
    ) -> Result<u64> {
        let (files, transfer) =
            (Vec::from_iter(files), Transfer::new(self.console, expected_bytes as u64));
        let are_files = files.iter().all(|(to, _)| to.is_file());
        let write = || {
            let staged = files.into_iter().map(|(to, fill)| {
                Ok((to, to.stage(|out| fill(&mut transfer.counting(Stoppable(out))))?))
            });
            let staged = staged.collect::<Result<Vec<_>>>()?;
            exit::check_signals()?;
            for (to, staged) in staged {
                if let Some(copy) = staged.commit()?.older_copy {
                    self.console.note(&format!(
                        "Kept the older {} as {}",
                        to.path().display(),
                        copy.display()
                    ));
                }
            }
            Ok(transfer.bytes())
        };
        // A pipe can block for ever, so a signal must not wait for one.
        if are_files { exit::uninterrupted(write) } else { write() }
    }
}
