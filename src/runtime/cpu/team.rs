//! The threads that share a kernel's work.
//!
//! Kernels last microseconds, so workers spin between them and sleep only after a lull. Work is cut
//! into *parts* by its size and the number of threads alone, so results never depend on timing.
//! Part `i` is offered to thread `i`, which keeps data in one core's cache from kernel to kernel;
//! the caller takes back any part that a sleeping or descheduled worker has not begun.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::memory::Scratch;

/// Less work than this, in processor cycles, is done sooner than it is handed over. Tests
/// split even their small cases.
const MIN_PART_CYCLES: usize = if cfg!(test) { 1 } else { 8000 };
/// Some tens of microseconds.
const SPINS: usize = 2000;
/// Then up to a few hundred more, in which other processes may have the core.
const YIELDS: usize = 500;

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const RUNNING: u8 = 2;
const PANICKED: u8 = 3;
const DISMISSED: u8 = 4;

type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct Desk {
    state: AtomicU8,
    job: UnsafeCell<Option<Job<'static>>>,
    /// What the job unwound with, once the state is PANICKED.
    cause: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the caller writes `job` only while the state is IDLE; the worker reads it only in RUNNING.
unsafe impl Sync for Desk {}

pub struct Team {
    workers: Vec<(Arc<Desk>, JoinHandle<()>)>,
    scratch: Scratch,
    common: Vec<Scratch>,
}

/// The items that fall to `part` when `items` are dealt out in runs.
pub fn share(items: usize, part: usize, parts: usize) -> Range<usize> {
    items * part / parts..items * (part + 1) / parts
}

/// Cuts `items` into the fewest equal blocks of at most `most`.
pub fn blocks(items: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (first, all, count) = (items.start, items.len(), items.len().div_ceil(most));
    (0..count)
        .map(move |block| share(all, block, count))
        .map(move |it| first + it.start..first + it.end)
}

impl Team {
    pub fn new(threads: usize) -> Result<Self> {
        let mut team =
            Self { workers: Vec::new(), scratch: Scratch::default(), common: Vec::new() };
        for part in 1..threads {
            let desk = Arc::new(Desk::default());
            let theirs = desk.clone();
            let worker = thread::Builder::new().spawn(move || theirs.serve(part));
            team.workers
                .push((desk, worker.with_context(|| format!("cannot start {threads} threads"))?));
        }
        Ok(team)
    }

    /// Lends working memory that all the parts of a kernel can share.
    pub fn with_common<T>(&mut self, work: impl FnOnce(&mut Self, &mut Scratch) -> T) -> T {
        let mut common = self.common.pop().unwrap_or_default();
        let result = work(self, &mut common);
        self.common.push(common);
        result
    }

    /// How many parts suit `items` that take about `cycles` in all.
    pub fn parts(&self, items: usize, cycles: usize) -> usize {
        (cycles / MIN_PART_CYCLES).min(items).clamp(1, self.workers.len() + 1)
    }

    /// Calls `job` with each part's number, and returns when all are done.
    pub fn run(&mut self, parts: usize, job: impl Fn(usize, &mut Scratch) + Sync) {
        self.run_job(parts, &job);
    }

    /// Deals out `items`, each of which owns an equal run of every output. `job` gets a part's
    /// items and their runs.
    pub fn deal<T: Send, const N: usize>(
        &mut self,
        (items, cycles): (usize, usize),
        outputs: [&mut [T]; N],
        job: impl Fn(Range<usize>, [&mut [T]; N], &mut Scratch) + Sync,
    ) {
        let parts = self.parts(items, cycles);
        let runs =
            outputs.map(|all| (all.as_mut_ptr().expose_provenance(), all.len() / items.max(1)));
        self.run(parts, |part, scratch| {
            let ours = share(items, part, parts);
            let outputs = runs.map(|(address, run)| {
                let start = std::ptr::with_exposed_provenance_mut::<T>(address);
                // SAFETY: shares are disjoint and within the slice, which this call has borrowed.
                unsafe {
                    std::slice::from_raw_parts_mut(start.add(ours.start * run), ours.len() * run)
                }
            });
            job(ours, outputs, scratch);
        });
    }

    fn run_job(&mut self, parts: usize, job: Job) {
        let helpers = &self.workers[..parts - 1];
        for (desk, worker) in helpers {
            // SAFETY: the desk is IDLE between calls. The job outlives its use, since this function
            // neither returns nor unwinds until every desk is IDLE again.
            unsafe { *desk.job.get() = Some(std::mem::transmute::<Job, Job<'static>>(job)) };
            desk.state.store(OFFERED, Release);
            worker.thread().unpark();
        }
        let mut attempt = |part| catch_unwind(AssertUnwindSafe(|| job(part, &mut self.scratch)));
        let mut outcome = attempt(0);
        for (part, (desk, _)) in (1..).zip(helpers) {
            let untouched = desk.state.load(Relaxed) == OFFERED
                && desk.state.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed).is_ok();
            outcome = outcome.and(if untouched { attempt(part) } else { desk.collect() });
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        for (desk, worker) in &self.workers {
            desk.state.store(DISMISSED, Release);
            worker.thread().unpark();
        }
    }
}

impl Desk {
    fn serve(&self, part: usize) {
        let mut scratch = Scratch::default();
        while self.wait_for(|state| state == OFFERED || state == DISMISSED, thread::park) == OFFERED
        {
            if self.state.compare_exchange(OFFERED, RUNNING, Acquire, Relaxed).is_ok() {
                // SAFETY: the state is RUNNING, so the caller leaves the job alone and alive.
                let job = unsafe { *self.job.get() };
                let run = AssertUnwindSafe(|| job.map(|job| job(part, &mut scratch)));
                let outcome = catch_unwind(run).map_err(|cause| *self.cause() = Some(cause));
                self.state.store(if outcome.is_ok() { IDLE } else { PANICKED }, Release);
            }
        }
    }

    fn collect(&self) -> thread::Result<()> {
        if self.wait_for(|state| state != RUNNING, thread::yield_now) == IDLE {
            return Ok(());
        }
        self.state.store(IDLE, Relaxed);
        self.cause().take().map_or(Ok(()), Err)
    }

    fn cause(&self) -> MutexGuard<'_, Option<Box<dyn Any + Send>>> {
        self.cause.lock().expect("nothing panics while it is locked")
    }

    fn wait_for(&self, wanted: impl Fn(u8) -> bool, rest: fn()) -> u8 {
        let mut tries = 0;
        loop {
            let state = self.state.load(Acquire);
            match tries {
                _ if wanted(state) => return state,
                ..SPINS => std::hint::spin_loop(),
                _ if tries < SPINS + YIELDS => thread::yield_now(),
                _ => rest(),
            }
            tries += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::cpu::memory::within_memory;

    #[test]
    fn scratch_beyond_memory_is_an_error_on_any_thread() {
        let mut team = Team::new(3).unwrap();
        for greedy in 0..3 {
            let outcome = within_memory(|| {
                team.run(3, |part, scratch| {
                    // The caller dawdles, so that the workers take their own parts.
                    thread::sleep(std::time::Duration::from_millis(if part == 0 { 20 } else { 0 }));
                    scratch.areas([if part == greedy { 10_usize.pow(15) } else { 1 }]);
                });
                Ok(())
            });
            assert_eq!(
                outcome.unwrap_err().to_string(),
                "there is not 4000000.0 GB of memory free"
            );
        }
    }

    #[test]
    fn every_item_is_dealt_once_even_after_a_panic() {
        let mut team = Team::new(5).unwrap();
        for failing in 0..5 {
            let run = || team.run(5, |part, _| assert_ne!(part, failing));
            assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
        }
        for items in 0..300 {
            let mut cells = vec![0; items * 3];
            team.deal((items, usize::MAX), [&mut cells], |ours, [cells], _| {
                cells.iter_mut().zip(ours.start * 3..).for_each(|(cell, index)| *cell += index);
            });
            assert!(cells.into_iter().eq(0..items * 3));
        }
    }
}
