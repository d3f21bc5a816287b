//! A session: one device, and the stored tensors that all programs run on it share.

mod compiling;
mod queue;

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use queue::Queue;

use super::Device;
use super::backend::{Address, Backend, Link, Memory, Peaks, Routine};
use super::cuda::Listing;
use super::link::{Peers, Transfer};
use super::program::Type;
use super::tensor::{DType, Tensor};

/// Inputs that take no more than this together are written in one copy.
const MAX_JOINED_BYTES: usize = 16 << 10;

pub struct Session {
    backend: Box<dyn Backend>,
    store: HashMap<String, Resident>,
    /// With its size. Programs run one at a time, so they share it.
    arena: Option<(Memory, usize)>,
    queue: Queue,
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
            queue: Queue::default(),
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
