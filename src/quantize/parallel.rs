//! Shares the work on one tensor among threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use fearless_simd::{Level, dispatch};

/// The weights that a thread takes at once.
pub const SHARE: usize = 1 << 16;

/// `work` for each number below `count`, compiled for this processor's vectors.
pub fn in_parallel<T: Send>(
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let serve = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let each = |at| (at, dispatch!(Level::new(), _ => work(at)));
        Vec::from_iter(taken.take_while(|&at| at < count).map(each))
    };
    let mut results = thread::scope(|scope| {
        let helpers = Vec::from_iter((1..threads.min(count)).map(|_| scope.spawn(serve)));
        let theirs = helpers.into_iter().flat_map(|it| it.join().expect("a helper panicked"));
        Vec::from_iter(serve().into_iter().chain(theirs))
    });
    results.sort_by_key(|&(at, _)| at);
    results.into_iter().map(|(_, result)| result).collect()
}
