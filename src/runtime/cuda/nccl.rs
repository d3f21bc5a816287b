//! Sums over the GPUs of a job, by NCCL. They run in a stream of their own, beside the backward pass.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUstream;

use super::driver::{Allocation, Event, Gpu, Owned, Pointer};
use super::libraries::{self, Library};
use crate::runtime::backend::Link;

/// As `nccl.h` has them.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

type Communicator = *mut c_void;
type GetUniqueId = unsafe extern "C" fn(*mut UniqueId) -> c_int;
type InitRank = unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> c_int;
type AllReduce =
    unsafe extern "C" fn(Pointer, Pointer, usize, c_int, c_int, Communicator, CUstream) -> c_int;
type ErrorString = unsafe extern "C" fn(c_int) -> *const c_char;

/// Its communicator lasts as long as the process: ending it would wait for ranks that may be dead.
pub struct Nccl {
    library: Library,
    communicator: Communicator,
    stream: Owned<CUstream>,
    /// By their tags and sizes.
    buckets: HashMap<(usize, usize), Bucket>,
    gpu: Rc<Gpu>,
}

struct Bucket {
    memory: Allocation,
    is_filled: Event,
    is_summed: Event,
}

fn check(library: Library, status: c_int) -> Result<()> {
    // SAFETY: that is the function's type, and it gives a static string for any status.
    let meaning =
        || unsafe { CStr::from_ptr(library.function::<ErrorString>("ncclGetErrorString")(status)) };
    ensure!(status == 0, "NCCL reports: {}", meaning().to_string_lossy());
    Ok(())
}

/// `own`, unless another rank has failed.
fn together<T>(link: &dyn Link, own: Result<T>) -> Result<T> {
    let mut failures = [f64::from(own.is_err())];
    link.sum(&mut failures);
    ensure!(own.is_err() || failures == [0.0], "NCCL cannot be used on another rank");
    own
}

impl Nccl {
    pub fn join(gpu: &Rc<Gpu>, link: &dyn Link) -> Result<Self> {
        let (mut id, mut communicator) = (UniqueId([0; 128]), null_mut());
        let mut start = || {
            let library = libraries::nccl(&gpu.card)?;
            if link.rank() == 0 {
                // SAFETY: that is the function's type, and it writes one id.
                check(library, unsafe {
                    library.function::<GetUniqueId>("ncclGetUniqueId")(&raw mut id)
                })?;
            }
            Ok((library, gpu.side_stream()?))
        };
        let (library, stream) = together(link, start())?;
        link.broadcast(0, &mut id.0);
        let (size, rank) = (link.size() as c_int, link.rank() as c_int);
        // SAFETY: that is the function's type, it writes one handle, and the GPU's context is current.
        let status = unsafe {
            library.function::<InitRank>("ncclCommInitRank")(&raw mut communicator, size, id, rank)
        };
        together(
            link,
            check(library, status)
                .context("NCCL cannot connect the ranks, each of which needs a GPU of its own"),
        )?;
        Ok(Self { library, communicator, stream, buckets: HashMap::new(), gpu: gpu.clone() })
    }

    /// Each piece is where some f32 are, and their size in bytes.
    pub fn start(&mut self, tag: usize, pieces: &[(Pointer, usize)]) -> Result<()> {
        let (gpu, key) = (&self.gpu, (tag, pieces.iter().map(|it| it.1).sum()));
        if let Entry::Vacant(place) = self.buckets.entry(key) {
            place.insert(Bucket {
                memory: gpu.allocate(key.1)?,
                is_filled: gpu.event()?,
                is_summed: gpu.event()?,
            });
        }
        let Bucket { memory, is_filled, is_summed } = &self.buckets[&key];
        pieces.iter().try_fold(memory.raw, |to, &(from, size)| {
            gpu.copy(from, to, size).map(|()| to + size as u64)
        })?;
        is_filled.record_in(gpu.stream).and_then(|()| is_filled.hold_up(self.stream.raw))?;
        // SAFETY: that is the function's type, and it touches no memory of the host's.
        check(self.library, unsafe {
            let all_reduce = self.library.function::<AllReduce>("ncclAllReduce");
            all_reduce(
                memory.raw,
                memory.raw,
                key.1 / size_of::<f32>(),
                FLOAT32,
                SUM,
                self.communicator,
                self.stream.raw,
            )
        })?;
        is_summed.record_in(self.stream.raw)
    }

    pub fn finish(&self, tag: usize, pieces: &[(Pointer, usize)]) -> Result<()> {
        let Bucket { memory, is_summed, .. } =
            &self.buckets[&(tag, pieces.iter().map(|it| it.1).sum())];
        is_summed.hold_up(self.gpu.stream)?;
        pieces
            .iter()
            .try_fold(memory.raw, |from, &(to, size)| {
                self.gpu.copy(from, to, size).map(|()| from + size as u64)
            })
            .map(drop)
    }
}
