//! Ends a run that has no memory left with an error, where Rust would abort it.
//!
//! What a model or its data makes large is asked for first, with [`ensure_room`], so that the error
//! can name it. This is for all the rest, which fails only under a tight limit.
//!
//! [`ensure_room`]: crate::runtime::room::ensure_room

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::process;

pub struct Allocator;

fn or_exit(memory: *mut u8, size_bytes: usize) -> *mut u8 {
    if memory.is_null() {
        // None of this allocates.
        let advice = "allow it more, or try a smaller model or batch";
        let _ = writeln!(
            io::stderr(),
            "error: out of memory, asking for {size_bytes} more bytes; {advice}"
        );
        process::exit(1);
    }
    memory
}

// SAFETY: each method passes its caller's promises on to the system's allocator, and none unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size_bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.realloc(old, layout, size_bytes) }, size_bytes)
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(old, layout) }
    }
}
