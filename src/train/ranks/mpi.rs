//! The ranks' link, over MPI.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::ffi::{self, MPI_Request};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator, CommunicatorCollectives, Equivalence, Root, Source};

use super::Ranks;
use crate::runtime::backend::Link;

/// The least that every MPI allows. Messages with one tag arrive in order.
const TAGS: usize = 32768;
/// MPI counts in 32 bits.
const MAX_PIECE: usize = 1 << 30;

/// A buffer that MPI may be using, until each of its requests is complete.
struct InFlight<T> {
    buffer: Vec<T>,
    requests: Vec<MPI_Request>,
}

impl<T> InFlight<T> {
    /// `start` begins an operation on a piece of the first `count` in `buffer`, and writes its request.
    fn new(
        mut buffer: Vec<T>,
        count: usize,
        start: impl Fn(*mut T, i32, *mut MPI_Request),
    ) -> Self {
        let first = buffer.as_mut_ptr();
        let requests = (0..count).step_by(MAX_PIECE).map(|at| {
            // SAFETY: MPI sets it before `main`, and never again.
            let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
            start(first.wrapping_add(at), MAX_PIECE.min(count - at) as i32, &raw mut request);
            request
        });
        Self { requests: requests.collect(), buffer }
    }

    /// Asking is also what makes MPI get on with it.
    fn is_done(&mut self) -> bool {
        self.requests.retain_mut(|request| {
            let mut is_done = 0;
            // SAFETY: the request is live, and so is its buffer.
            unsafe { ffi::MPI_Test(request, &raw mut is_done, ffi::RSMPI_STATUS_IGNORE) };
            is_done == 0
        });
        self.requests.is_empty()
    }

    fn wait(&mut self) {
        for mut request in self.requests.drain(..) {
            // SAFETY: likewise.
            unsafe { ffi::MPI_Wait(&raw mut request, ffi::RSMPI_STATUS_IGNORE) };
        }
    }
}

impl<T> Drop for InFlight<T> {
    fn drop(&mut self) {
        self.wait();
    }
}

struct Mpi {
    sums: RefCell<HashMap<usize, InFlight<f32>>>,
    sends: RefCell<Vec<InFlight<u8>>>,
    world: SimpleCommunicator,
    /// It ends MPI when it is dropped, and so comes last.
    _universe: Universe,
}

/// `expected` is how many processes were started.
pub fn join(expected: usize) -> Result<Ranks> {
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).context("MPI cannot start")?;
    let world = universe.world();
    ensure!(
        world.size() as usize == expected,
        "{expected} processes were started, but MPI connects only {}; use the mpirun of the MPI that shrew was built with, or `srun --mpi=pmix`",
        world.size()
    );
    let machine = world.split_shared(world.rank());
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cores = crc32c::crc32c(
        status.lines().find(|it| it.starts_with("Cpus_allowed:")).unwrap_or("").as_bytes(),
    );
    let mut all = vec![0; machine.size() as usize];
    machine.all_gather_into(&cores, &mut all[..]);
    let (local_rank, neighbours) =
        (machine.rank() as usize, all.iter().filter(|&&it| it == cores).count() - 1);
    let link =
        Mpi { sums: RefCell::default(), sends: RefCell::default(), world, _universe: universe };
    Ok(Ranks { link: Some(Rc::new(link)), local_rank, neighbours })
}

impl Mpi {
    fn make_progress(&self) {
        self.sums.borrow_mut().values_mut().for_each(|it| _ = it.is_done());
        self.sends.borrow_mut().retain_mut(|it| !it.is_done());
    }
}

impl Link for Mpi {
    fn rank(&self) -> usize {
        self.world.rank() as usize
    }

    fn size(&self) -> usize {
        self.world.size() as usize
    }

    fn sum(&self, values: &mut [f64]) {
        self.world.all_reduce_into(&Vec::from(&*values)[..], values, SystemOperation::sum());
    }

    fn sum_floats(&self, terms: &[f32], sums: &mut [f32]) {
        for (terms, sums) in terms.chunks(MAX_PIECE).zip(sums.chunks_mut(MAX_PIECE)) {
            self.world.all_reduce_into(terms, sums, SystemOperation::sum());
        }
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) {
        bytes
            .chunks_mut(MAX_PIECE)
            .for_each(|it| self.world.process_at_rank(root as i32).broadcast_into(it));
    }

    fn start_sum(&self, tag: usize, buffer: Vec<f32>) {
        let (float, add, world) = (
            f32::equivalent_datatype().as_raw(),
            SystemOperation::sum().as_raw(),
            self.world.as_raw(),
        );
        let half = buffer.len() / 2;
        // SAFETY: the piece holds `count` floats, and so does its place in the other half. Both stay
        // untouched until the request is complete.
        let sum = InFlight::new(buffer, half, |piece, count, request| unsafe {
            ffi::MPI_Iallreduce(
                piece.cast(),
                piece.add(half).cast(),
                count,
                float,
                add,
                world,
                request,
            );
        });
        self.sums.borrow_mut().insert(tag, sum);
        self.make_progress();
    }

    fn finish_sum(&self, tag: usize) -> Vec<f32> {
        let mut sum = self.sums.borrow_mut().remove(&tag).expect("it was started");
        sum.wait();
        std::mem::take(&mut sum.buffer)
    }

    fn send(&self, to: usize, tag: usize, bytes: Vec<u8>) {
        let (byte, world) = (u8::equivalent_datatype().as_raw(), self.world.as_raw());
        let all = bytes.len();
        // SAFETY: the piece holds `count` bytes, which stay until the request is complete.
        let send = InFlight::new(bytes, all, |piece, count, request| unsafe {
            ffi::MPI_Isend(
                piece.cast(),
                count,
                byte,
                to as i32,
                (tag % TAGS) as i32,
                world,
                request,
            );
        });
        self.sends.borrow_mut().push(send);
        self.make_progress();
    }

    fn receive(&self, from: usize, tag: usize, bytes: &mut [u8]) {
        for piece in bytes.chunks_mut(MAX_PIECE) {
            self.world
                .process_at_rank(from as i32)
                .receive_into_with_tag(piece, (tag % TAGS) as i32);
        }
    }

    fn abort(&self, status: u8) -> ! {
        self.world.abort(status.into())
    }
}
