//! The CUDA back end: kernels that NVRTC compiles for the card, and cuBLAS for matrix products.
//!
//! Work is queued, and only reading waits for it.

mod blas;
mod compiler;
mod driver;
mod libraries;
mod listing;
mod nccl;
mod routine;
mod script;

use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use blas::Blas;
use compiler::{Compiler, Functions};
use driver::{Allocation, Gpu, Pointer, Ring};
pub use driver::{Card, cards};
pub use listing::Listing;
use nccl::Nccl;
use routine::{Bound, Prepared, Work};
use script::{Argument, Command, Constant, Form, Launch, Place, Region, Script};

use super::backend::{Address, Backend, DeviceSums, Link, Memory, Peaks, Piece, Routine, Routines};
use super::plan::Plan;
use super::program::reference::place_of;
use super::tensor::{DType, Identity};

pub const NO_DRIVER: &str = "NVIDIA's driver (libcuda.so.1) cannot be found; if this machine has an NVIDIA GPU, install the driver";
pub const NO_CARD: &str = "the NVIDIA driver finds no GPU";
/// Of `Fault`, in `kernels/indexing.cu`.
const FAULT_BYTES: usize = 16;

/// The libraries that would serve `card`, in words. Fails if any is missing or unfit.
pub fn libraries_for(card: &Card) -> Result<String> {
    let libraries = libraries::load(card)?;
    let [nvrtc, cublas] =
        [Compiler::new(libraries.nvrtc, card)?.version, blas::version(libraries.cublas)?];
    let Card { architecture, driver_major, .. } = card;
    Ok(format!(
        "sm_{architecture}, a driver for CUDA {driver_major}, NVRTC {}.{}, cuBLAS {}.{}",
        nvrtc[0], nvrtc[1], cublas[0], cublas[1]
    ))
}

/// `threads` compile its kernels.
pub fn open(card: Card, threads: usize) -> Result<Box<dyn Backend>> {
    let libraries = libraries::load(&card)?;
    let functions = Functions::new(Compiler::new(libraries.nvrtc, &card)?, threads);
    let gpu = Gpu::open(card)?;
    let mut ring = Ring::new(&gpu)?;
    Ok(Box::new(Cuda {
        routines: Routines::default(),
        blas: Blas::new(&libraries, &gpu, &mut ring)?,
        functions,
        ring,
        allocations: Vec::new(),
        constants: HashMap::new(),
        scratch: None,
        fault: gpu.allocate_zeroed(FAULT_BYTES)?,
        sites: HashMap::new(),
        may_have_fault: false,
        nccl: None,
        gpu,
    }))
}

struct Cuda {
    routines: Routines<Prepared>,
    blas: Blas,
    functions: Functions,
    ring: Ring,
    allocations: Vec<Allocation>,
    constants: HashMap<(Identity, Form), Weak<Allocation>>,
    /// With its size. Steps run one at a time, so they share it.
    scratch: Option<(Rc<Allocation>, usize)>,
    fault: Allocation,
    /// The number of each node that checks indices against a table of some size.
    sites: HashMap<(Arc<str>, usize), u64>,
    may_have_fault: bool,
    nccl: Option<Nccl>,
    gpu: Rc<Gpu>,
}

impl Cuda {
    fn pointer(&self, at: Address) -> Pointer {
        self.allocations[at.memory.0].raw + at.offset_bytes as u64
    }

    fn constant(&mut self, Constant { key, make }: &Constant) -> Result<Rc<Allocation>> {
        if let Some(shared) = key.as_ref().and_then(|it| self.constants.get(it)?.upgrade()) {
            return Ok(shared);
        }
        let bytes = make();
        let memory = Rc::new(self.gpu.allocate(bytes.len())?);
        self.ring.write(memory.raw, &bytes)?;
        if let Some(key) = key {
            if self.constants.len() == self.constants.capacity() {
                self.constants.retain(|_, it| it.strong_count() > 0);
            }
            self.constants.insert(key.clone(), Rc::downgrade(&memory));
        }
        Ok(memory)
    }

    fn scratch(&mut self, least_bytes: usize) -> Result<Rc<Allocation>> {
        if let Some((memory, _)) = self.scratch.as_ref().filter(|it| it.1 >= least_bytes) {
            return Ok(memory.clone());
        }
        self.scratch = None;
        Ok(self.scratch.insert((self.gpu.allocate(least_bytes)?.into(), least_bytes)).0.clone())
    }

    /// `nodes` name the script's steps.
    fn bind(
        &mut self,
        script: &Script,
        buffers: &[Pointer],
        nodes: &[Arc<str>],
    ) -> Result<Prepared> {
        let mut prepared = Prepared::default();
        let constants =
            script.constants.iter().map(|it| self.constant(it)).collect::<Result<Vec<_>>>()?;
        let scratch = self.scratch(script.scratch_bytes)?;
        let locate = |Place { region, offset_bytes }| {
            let start = match region {
                Region::Buffer(index) => buffers[index],
                Region::Constant(index) => constants[index].raw,
                Region::Scratch => scratch.raw,
            };
            start + offset_bytes as u64
        };
        self.functions.load(&self.gpu, script.launches().map(|it| &it.kernel))?;
        for (commands, node) in script.steps.iter().zip(nodes) {
            let mut bind = |Launch { kernel, blocks, arguments }: &Launch| {
                let arguments = arguments.iter().map(|&argument| match argument {
                    Argument::Pointer(place) => locate(place),
                    Argument::Bits(bits) => bits,
                    Argument::Fault => self.fault.raw,
                    Argument::Site(rows) => {
                        let next = self.sites.len() as u64 + 1;
                        prepared.may_fault = true;
                        *self.sites.entry((node.clone(), rows)).or_insert(next)
                    }
                });
                Bound {
                    arguments: arguments.collect(),
                    function: self.functions.get(kernel),
                    blocks: *blocks,
                }
            };
            let mut step = Vec::new();
            for command in commands {
                match command {
                    Command::Launch(launch) => step.push(Work::Launch(bind(launch))),
                    Command::Product(product) => {
                        let ready = self.blas.prepare(product, locate)?;
                        let finish = product.finish.as_ref().filter(|_| !ready.has_epilogue());
                        step.push(Work::Product(ready.into()));
                        step.extend(finish.map(|it| Work::Launch(bind(it))));
                    }
                    &Command::Repeat { ref body, is_done, most } => {
                        step.push(Work::Repeat {
                            body: body.iter().map(&mut bind).collect(),
                            is_done: locate(is_done),
                            most,
                        });
                    }
                }
            }
            prepared.steps.push(step);
        }
        prepared.memory = constants.into_iter().chain([scratch]).collect();
        Ok(prepared)
    }

    fn check_indices(&mut self) -> Result<()> {
        let mut fault = [0_i64; 2];
        if std::mem::take(&mut self.may_have_fault) {
            self.gpu.read(self.fault.raw, bytemuck::cast_slice_mut(&mut fault))?;
        }
        let [site @ (1..), index] = fault else { return Ok(()) };
        self.gpu.clear(self.fault.raw, FAULT_BYTES)?;
        let Some(((node, rows), _)) = self.sites.iter().find(|it| *it.1 == site as u64) else {
            bail!("the GPU's memory is damaged");
        };
        place_of(index, *rows).map(drop).with_context(|| format!("node {node:?}"))
    }
}

impl DeviceSums for Cuda {
    fn start(&mut self, tag: usize, pieces: &[Piece]) -> Result<()> {
        let pieces = Vec::from_iter(pieces.iter().map(|&(at, size)| (self.pointer(at), size)));
        self.nccl.as_mut().context("the ranks are not joined")?.start(tag, &pieces)
    }

    fn finish(&mut self, tag: usize, pieces: &[Piece]) -> Result<()> {
        let pieces = Vec::from_iter(pieces.iter().map(|&(at, size)| (self.pointer(at), size)));
        self.nccl.as_ref().context("the ranks are not joined")?.finish(tag, &pieces)
    }
}

impl Backend for Cuda {
    fn device(&self) -> String {
        self.gpu.card.device_name()
    }

    fn hardware(&self) -> String {
        self.gpu.card.name.clone()
    }

    fn free_bytes(&self) -> Option<usize> {
        Some(self.gpu.free_bytes())
    }

    fn narrow_factors(&self) -> &'static [DType] {
        if self.gpu.card.architecture >= 80 { &[DType::F16, DType::BF16] } else { &[DType::F16] }
    }

    fn join(&mut self, link: &dyn Link) -> Result<()> {
        Nccl::join(&self.gpu, link).map(|it| self.nccl = Some(it))
    }

    fn sums(&mut self) -> Option<&mut dyn DeviceSums> {
        self.nccl.is_some().then_some(self)
    }

    /// The loads are sized by the card's memory, which goes with its speed.
    fn measure_peaks(&mut self) -> Result<Peaks> {
        let size_bytes = self.gpu.card.memory_bytes.min(64 << 30);
        let (threads, [chains, rounds]) =
            ((size_bytes >> 16).next_multiple_of(script::THREADS), [8, 4096]);
        let floats = size_bytes.min(32 * self.gpu.free_bytes()) >> 8;
        let script = Script::for_peaks(threads, [chains, rounds], floats);
        let (mut prepared, mut best) =
            (self.bind(&script, &[], &["".into(), "".into()])?, [f64::INFINITY; 2]);
        self.gpu.clear(prepared.memory[0].raw, script.scratch_bytes)?;
        for _ in 0..8 {
            let times = prepared.time(&self.gpu, &self.blas)?;
            best = [0, 1].map(|at| best[at].min(times[at].as_secs_f64()));
        }
        Ok(Peaks {
            flops_per_second: (2 * threads * chains * rounds) as f64 / best[0],
            bytes_per_second: (4 * floats) as f64 / best[1],
        })
    }

    fn allocate(&mut self, size_bytes: usize) -> Result<Memory> {
        self.allocations.push(self.gpu.allocate_zeroed(size_bytes)?);
        Ok(Memory(self.allocations.len() - 1))
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.ring.write(self.pointer(to), bytes)
    }

    fn copy(&mut self, from: Address, to: Address, size_bytes: usize) -> Result<()> {
        if size_bytes == 0 {
            Ok(())
        } else {
            self.gpu.copy(self.pointer(from), self.pointer(to), size_bytes)
        }
    }

    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.gpu.read(self.pointer(from), bytes)?;
        }
        self.check_indices()
    }

    fn prepare(&mut self, plan: &Plan, addresses: &[Option<Address>]) -> Result<Routine> {
        let buffers =
            Vec::from_iter(addresses.iter().map(|it| it.map_or(0, |at| self.pointer(at))));
        let nodes = Vec::from_iter(plan.steps.iter().map(|it| it.node.clone()));
        let prepared = self.bind(&Script::of(plan)?, &buffers, &nodes)?;
        Ok(self.routines.add(prepared))
    }

    fn run(&mut self, routine: Routine, times: Option<&mut Vec<Duration>>) -> Result<()> {
        let prepared = self.routines.get(routine)?;
        self.may_have_fault |= prepared.may_fault;
        match times {
            Some(times) => prepared.time(&self.gpu, &self.blas).map(|it| times.extend(it)),
            None => prepared.queue(&self.gpu, &self.blas),
        }
    }

    fn discard(&mut self, routine: Routine) {
        self.routines.remove(routine);
    }
}
