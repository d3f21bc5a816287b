//! Lists the model families, so that adding one takes only its file.

use std::path::PathBuf;
use std::{env, fs, io};

const FOLDER: &str = "assets/families";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let mut rows = Vec::new();
    for entry in fs::read_dir(FOLDER)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".sw") {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/{FOLDER}/{name}")"#);
            rows.push(format!("({name:?}, include_str!({path})),"));
        }
    }
    rows.sort();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("families.rs"), format!("&[{}]", rows.concat()))
}
