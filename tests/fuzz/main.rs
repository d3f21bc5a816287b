//! A short, seeded run of what `tests/fuzz/run` does for minutes.

mod edits;
mod targets;

use std::fs;
use std::path::Path;

#[test]
fn edited_graphs_run_or_are_refused() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/version-1-digits.int8.onnx");
    let file = fs::read(path).unwrap();
    let edited = (0..400).filter_map(|seed| targets::edited(&file, seed));
    let (ran, refused): (Vec<_>, Vec<_>) =
        edited.map(|it| targets::fuzz("lowering", &it)).partition(Result::is_ok);
    assert!(ran.len() > 20 && refused.len() > 20, "{} ran, {} refused", ran.len(), refused.len());
}
