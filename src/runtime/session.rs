//! A session: one device, and the stored tensors that all programs run on it share.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};

use super::backend::{Address, Backend, Memory, Peaks, Routine};
use super::cuda::Listing;
use super::link::{Link, Peers, Transfer};
use super::plan::{self, Buffer, Operand, Plan};
use super::program::{Op, Primitive, Program, Type};
use super::tensor::{DType, Tensor};
use super::{Device, folding};

/// Inputs that take no more than this together are written in one copy.
const MAX_JOINED_BYTES: usize = 16 << 10;

pub struct Session {
    backend: Box<dyn Backend>,
    store: HashMap<String, Resident>,
    /// With its size. Programs run one at a time, so they share it.
    arena: Option<(Memory, usize)>,
    /// Where the outputs of queued runs wait, with its size.
    queue: Option<(Memory, usize)>,
    queued: Vec<Vec<Type>>,
    queued_bytes: usize,
    peers: Option<Peers>,
    /// The float that the factors of products are rounded to.
    pub precision: DType,
    /// Gives each buffer an allocation of its own, so that a checker of memory sees any overrun.
    pub isolates_buffers: bool,
    /// While this is set, it takes the CUDA kernels of every plan.
    pub listing: Option<Listing>,
    /// While this is set, every run is timed step by step and added to it.
    pub timeline: Option<Vec<TimedRun>>,
    /// The time that runners have spent lowering and compiling.
    pub planning: Duration,
}

/// One step of a plan.
#[derive(Clone, Debug)]
pub struct StepCost {
    /// The label of the node that it came from; of several that were fused, the main one.
    pub node: Arc<str>,
    pub kind: &'static str,
    pub flops: u64,
    pub bytes: u64,
}

pub struct TimedRun {
    pub start: Instant,
    /// The same allocation for every run of one executable.
    pub steps: Arc<[StepCost]>,
    pub times: Vec<Duration>,
}

/// A row-major tensor on the device.
struct Resident {
    address: Address,
    of: Type,
    /// The last download. Its memory serves again once its reader has let go.
    downloaded: Cell<Bytes>,
}

/// A program made ready to run in the session that compiled it.
pub struct Executable {
    parts: Vec<Part>,
    steps: Arc<[StepCost]>,
    inputs: Vec<Resident>,
    outputs: Vec<Resident>,
}

enum Part {
    Routine(Routine),
    Transfer(Transfer),
}

impl Session {
    pub fn open(device: Device, threads: usize) -> Result<Self> {
        Ok(Self::on(device.open(0, threads)?.0))
    }

    pub fn on(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            store: HashMap::new(),
            arena: None,
            queue: None,
            queued: Vec::new(),
            queued_bytes: 0,
            peers: None,
            precision: DType::F32,
            isolates_buffers: false,
            listing: None,
            timeline: None,
            planning: Duration::ZERO,
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Whether the device multiplies in the session's precision, and does not just round to it.
    pub fn has_native_precision(&self) -> bool {
        self.backend.narrow_factors().contains(&self.precision)
            || self.backend.rounds_factors_to() == Some(self.precision)
    }

    /// Lets programs exchange tensors with the other ranks.
    pub fn join(&mut self, link: Rc<dyn Link>) {
        self.peers = Some(Peers::new(link));
    }

    /// As [`Backend::join`].
    pub fn join_devices(&mut self, link: &dyn Link) -> Result<()> {
        self.backend.join(link)
    }

    pub fn measure_peaks(&mut self) -> Result<Peaks> {
        self.backend.measure_peaks()
    }

    /// Sets a stored tensor. Its type is fixed from then on, since plans depend on it.
    pub fn store(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        if self.store.contains_key(name) {
            let address = self.stored_as(name, &Type::of(tensor))?;
            self.backend.write(address, &tensor.bytes())?;
        } else {
            let resident = Resident::new(self.upload(tensor)?, Type::of(tensor));
            self.store.insert(name.to_owned(), resident);
        }
        Ok(())
    }

    /// Stores zeros, unless there is a tensor of that name. They take no memory until they are written.
    pub fn reserve(&mut self, name: &str, of: &Type) -> Result<()> {
        if !self.holds(name) {
            let address =
                Address { memory: self.backend.allocate(of.size_bytes())?, offset_bytes: 0 };
            self.store.insert(name.to_owned(), Resident::new(address, of.clone()));
        }
        Ok(())
    }

    pub fn holds(&self, name: &str) -> bool {
        self.store.contains_key(name)
    }

    pub fn fetch(&mut self, name: &str) -> Result<Tensor> {
        let resident = self.store.get(name).with_context(|| format!("{name:?} is not stored"))?;
        resident.download(&mut *self.backend)
    }

    /// Every tensor that `program` reads or updates must be stored already.
    pub fn compile(&mut self, mut program: Program) -> Result<Executable> {
        program.order_exchanges();
        let factors = self.backend.rounds_factors_to().filter(|&it| it == self.precision);
        if factors.is_none() {
            plan::round_factors(&mut program, self.precision);
        }
        for instruction in &program.instructions {
            if let Op::Stored(name) = &instruction.op {
                self.stored_as(name, program.type_of(instruction.outputs[0]))?;
            }
        }
        for (name, value) in &program.updates {
            self.stored_as(name, program.type_of(*value))?;
        }
        if let Some(mut listing) = self.listing.take() {
            let plan =
                self.plan(program.clone(), &[DType::F16, DType::BF16], |it| listing.add(it))?;
            listing.add(&plan)?;
            self.listing = Some(listing);
        }
        let plan = self.plan(program, self.backend.narrow_factors(), |_| Ok(()))?;
        self.prepare(Plan { factors, ..plan })
    }

    /// `watch` sees the plan of each constant that is folded.
    fn plan(
        &mut self,
        mut program: Program,
        narrow: &[DType],
        mut watch: impl FnMut(&Plan) -> Result<()>,
    ) -> Result<Plan> {
        plan::narrow_factors(&mut program, narrow);
        folding::fold(&mut program, |constant| {
            let plan = Plan::of(constant);
            watch(&plan)?;
            let executable = self.prepare(plan)?;
            let result = self
                .execute(&executable, None)
                .and_then(|()| executable.outputs[0].download(&mut *self.backend));
            self.discard(executable);
            result
        })?;
        Ok(Plan::of(program))
    }

    fn prepare(&mut self, mut plan: Plan) -> Result<Executable> {
        let memory = self.arena_of(plan.arena_bytes)?;
        let addresses = plan.buffers.iter().map(|buffer| {
            Ok(match *buffer {
                Buffer::Arena { size_bytes, .. } if self.isolates_buffers => {
                    Some(Address { memory: self.backend.allocate(size_bytes)?, offset_bytes: 0 })
                }
                Buffer::Arena { offset_bytes, .. } => Some(Address { memory, offset_bytes }),
                Buffer::Stored(ref name) => Some(self.store[name].address),
                Buffer::Constant(_) => None,
            })
        });
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let locate = |Operand { buffer, dtype, layout }: &Operand| {
            let mut address =
                addresses[buffer.index()].expect("inputs and outputs are in the arena");
            address.offset_bytes += layout.offset.min(layout.extent()) * dtype.size_bytes();
            Resident::new(address, Type::new(*dtype, &layout.shape))
        };
        let costs = plan.steps.iter().map(|it| StepCost {
            node: it.node.clone(),
            kind: it.kind(),
            flops: it.flops(),
            bytes: it.bytes(&plan),
        });
        let (steps, mut parts) = (costs.collect(), Vec::new());
        let is_own = |step: &plan::Step| !matches!(step.primitive, Primitive::Exchange(_));
        for run in std::mem::take(&mut plan.steps).chunk_by(|a, b| is_own(a) && is_own(b)) {
            parts.push(if let Primitive::Exchange(exchange) = run[0].primitive {
                let [inputs, outputs] = [&run[0].inputs, &run[0].outputs].map(|all| {
                    all[..all.len() - 1]
                        .iter()
                        .map(locate)
                        .map(|it| (it.address, it.of.size_bytes()))
                        .collect()
                });
                Part::Transfer(Transfer { exchange, inputs, outputs })
            } else {
                plan.steps = run.to_vec();
                Part::Routine(self.backend.prepare(&plan, &addresses)?)
            });
        }
        Ok(Executable {
            parts,
            steps,
            inputs: plan.inputs.iter().map(locate).collect(),
            outputs: plan.outputs.iter().map(locate).collect(),
        })
    }

    /// An arena that is outgrown stays with the programs that use it, so a new one at least doubles.
    fn arena_of(&mut self, least_bytes: usize) -> Result<Memory> {
        let size_bytes = match self.arena {
            Some((memory, size_bytes)) if size_bytes >= least_bytes => return Ok(memory),
            old => least_bytes.max(old.map_or(0, |(_, size_bytes)| 2 * size_bytes)),
        };
        let is_spare = self.backend.free_bytes().is_none_or(|free| size_bytes < free / 2);
        let size_bytes = if is_spare { size_bytes } else { least_bytes };
        Ok(self.arena.insert((self.backend.allocate(size_bytes)?, size_bytes)).0)
    }

    pub fn discard(&mut self, executable: Executable) {
        for part in executable.parts {
            if let Part::Routine(routine) = part {
                self.backend.discard(routine);
            }
        }
    }

    pub fn run(&mut self, executable: &Executable, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.start(executable, inputs)?;
        executable.outputs.iter().map(|output| output.download(&mut *self.backend)).collect()
    }

    /// Runs without waiting for the device, and keeps the outputs there for [`Self::collect`]. There
    /// is room for `most` runs like the first.
    pub fn enqueue(
        &mut self,
        executable: &Executable,
        inputs: &[Tensor],
        most: usize,
    ) -> Result<()> {
        let needed: usize = executable.outputs.iter().map(|it| it.of.size_bytes()).sum();
        if self.queued.is_empty() && self.queue.is_none_or(|(_, size)| size < most * needed) {
            self.queue = Some((self.backend.allocate(most * needed)?, most * needed));
        }
        let queue = self.queue.filter(|(_, size)| self.queued_bytes + needed <= *size);
        let (memory, _) = queue.context("the queue is full")?;
        self.start(executable, inputs)?;
        for Resident { address, of, .. } in &executable.outputs {
            let to = Address { memory, offset_bytes: self.queued_bytes };
            self.backend.copy(*address, to, of.size_bytes())?;
            self.queued_bytes += of.size_bytes();
        }
        self.queued.push(executable.outputs.iter().map(|it| it.of.clone()).collect());
        Ok(())
    }

    /// The outputs of each run that has been queued since the last call.
    pub fn collect(&mut self) -> Result<Vec<Vec<Tensor>>> {
        let (runs, mut bytes) = (
            std::mem::take(&mut self.queued),
            BytesMut::zeroed(std::mem::take(&mut self.queued_bytes)),
        );
        if let Some((memory, _)) = self.queue {
            self.backend.read(Address { memory, offset_bytes: 0 }, &mut bytes)?;
        }
        let mut next = |of: &Type| {
            Tensor::from_bytes(of.dtype, &of.shape, bytes.split_to(of.size_bytes()).freeze())
        };
        runs.iter().map(|outputs| outputs.iter().map(&mut next).collect()).collect()
    }

    fn start(&mut self, executable: &Executable, inputs: &[Tensor]) -> Result<()> {
        let expected = executable.inputs.iter().map(|input| input.of.clone());
        ensure!(expected.eq(inputs.iter().map(Type::of)), "these are not the program's inputs");
        self.write_inputs(&executable.inputs, inputs)?;
        let (start, mut times) = (Instant::now(), self.timeline.is_some().then(Vec::new));
        self.execute(executable, times.as_mut())?;
        if let Some((timeline, times)) = self.timeline.as_mut().zip(times) {
            timeline.push(TimedRun { start, steps: executable.steps.clone(), times });
        }
        Ok(())
    }

    fn execute(
        &mut self,
        executable: &Executable,
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<()> {
        executable.parts.iter().try_for_each(|part| match part {
            Part::Routine(routine) => self.backend.run(*routine, times.as_deref_mut()),
            Part::Transfer(transfer) => self
                .peers
                .as_mut()
                .context("there are no other ranks")?
                .run(transfer, &mut *self.backend),
        })
    }

    fn write_inputs(&mut self, places: &[Resident], inputs: &[Tensor]) -> Result<()> {
        let end = |it: &Resident| it.address.offset_bytes + it.of.size_bytes();
        let size_bytes = places.iter().map(end).max().unwrap_or(0);
        let mut pairs = places.iter().zip(inputs);
        if places.len() < 2 || size_bytes > MAX_JOINED_BYTES || self.isolates_buffers {
            return pairs
                .try_for_each(|(place, it)| self.backend.write(place.address, &it.bytes()));
        }
        // They lie in the arena, of which nothing else is live yet.
        let mut joined = vec![0; size_bytes];
        pairs.for_each(|(place, it)| {
            joined[place.address.offset_bytes..end(place)].copy_from_slice(&it.bytes())
        });
        self.backend.write(Address { offset_bytes: 0, ..places[0].address }, &joined)
    }

    fn stored_as(&self, name: &str, of: &Type) -> Result<Address> {
        let resident = self.store.get(name).filter(|resident| resident.of == *of);
        let address = resident.map(|resident| resident.address);
        address.with_context(|| format!("{name:?} is not stored as {} {:?}", of.dtype, of.shape))
    }

    fn upload(&mut self, tensor: &Tensor) -> Result<Address> {
        let address =
            Address { memory: self.backend.allocate(tensor.size_bytes())?, offset_bytes: 0 };
        self.backend.write(address, &tensor.bytes())?;
        Ok(address)
    }
}

impl Resident {
    fn new(address: Address, of: Type) -> Self {
        Self { address, of, downloaded: Cell::default() }
    }

    fn download(&self, backend: &mut dyn Backend) -> Result<Tensor> {
        let spare = self
            .downloaded
            .take()
            .try_into_mut()
            .ok()
            .filter(|it| it.len() == self.of.size_bytes());
        let mut bytes = spare.unwrap_or_else(|| BytesMut::zeroed(self.of.size_bytes()));
        backend.read(self.address, &mut bytes)?;
        let bytes = bytes.freeze();
        self.downloaded.set(bytes.clone());
        Tensor::from_bytes(self.of.dtype, &self.of.shape, bytes)
    }
}
