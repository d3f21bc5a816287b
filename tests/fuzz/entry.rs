//! The program that cargo-fuzz builds. `FUZZ_TARGET` says which reader it feeds.

#![no_main]

mod edits;
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("FUZZ_TARGET").expect("it is set"));

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = targets::fuzz(&TARGET, file);
});

libfuzzer_sys::fuzz_mutator!(|file: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let edits_graph = *TARGET == "lowering" && !seed.is_multiple_of(5);
    let edited = edits_graph.then(|| targets::edited(&file[..size], seed.into())).flatten();
    match edited.filter(|it| it.len() <= max_size) {
        Some(new) => {
            file[..new.len()].copy_from_slice(&new);
            new.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(file, size, max_size),
    }
});
