//! What is done with each kind of file. Any error is fine; a panic, a hang or a huge allocation is a fault.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use shrew::data::idx;
use shrew::formats::export::Target;
use shrew::formats::sw::Source;
use shrew::formats::{self, Content, Format};
use shrew::measure::{inputs, shapes};
use shrew::model::{Model, Stored};
use shrew::runtime::program::{Builder, Type};
use shrew::runtime::{Device, Runner, Session, lower};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::edits::Editor;

pub fn fuzz(target: &str, file: &[u8]) -> Result<()> {
    match target {
        "sw" => compile_and_run(file),
        "idx" => idx::parse::<1>(file).map(drop).or_else(|_| idx::parse::<3>(file).map(drop)),
        "hurray" => read_and_write(file, &[Format::Hurray, Format::HurrayStream]),
        "pickle" => read_and_write(file, &[Format::PyTorch])
            .or_else(|_| read_and_write(&archived(file)?, &[Format::PyTorch])),
        "checkpoint" => read_and_write(file, &[Format::Checkpoint]),
        "gguf" => read_and_write(file, &[Format::Gguf]),
        "npy" => read_and_write(file, &[Format::Npy, Format::Npz]),
        "safetensors" => read_and_write(file, &[Format::Safetensors]),
        "onnx" => read_and_write(file, &[Format::Onnx]),
        "lowering" => run(&parse(file)?.1.load()?),
        _ => panic!("there is no target {target}"),
    }
}

/// An ONNX file with one change to its graph.
pub fn edited(file: &[u8], seed: u64) -> Option<Vec<u8>> {
    let (_, mut stored) = parse(file).ok()?;
    Editor(ChaCha8Rng::seed_from_u64(seed)).edit(&mut stored)?;
    write(stored, Format::Onnx).ok()
}

/// Larger tensors are legal, but would only slow the search.
const MAX_VALUES: usize = 1 << 16;

pub fn is_small(shape: &[usize]) -> bool {
    shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size.max(1))) <= MAX_VALUES
}

fn parse(file: &[u8]) -> Result<(Format, Stored)> {
    let opened = formats::parse(Bytes::copy_from_slice(file), None)?;
    let Content::Model(model) = opened.content else { bail!("it is a program") };
    ensure!(model.entries.values().all(|it| is_small(&it.shape)));
    Ok((opened.format, *model))
}

/// As `inspect --stats` and `convert` would, if the file is of one of `formats`.
fn read_and_write(file: &[u8], formats: &[Format]) -> Result<()> {
    let (format, stored) = parse(file)?;
    ensure!(formats.contains(&format));
    stored.entries.values().try_for_each(|entry| entry.decoded().map(drop))?;
    for format in [format, Format::Safetensors, Format::Onnx] {
        let _ = write(stored.clone(), format);
    }
    stored.load().map(drop)
}

fn write(mut stored: Stored, format: Format) -> Result<Vec<u8>> {
    ensure!(format != Format::PyTorch, "shrew only reads those");
    let (target, mut file) = (Target::from(format), Vec::new());
    target.fit(&mut stored)?;
    for output in target.outputs(&stored, "model")? {
        (output.fill)(&mut file)?;
    }
    Ok(file)
}

/// As `bench` would, on inputs that are made up.
fn run(model: &Model) -> Result<()> {
    let graph = model.graph()?;
    let shapes = shapes::choose(&graph.inputs, None, &Default::default(), 2)?.shapes;
    ensure!(shapes.iter().all(|it| is_small(it)));
    let inputs = inputs::complete(model, &shapes, BTreeMap::new(), 0)?;

    let mut b = Builder::default();
    let values = Vec::from_iter(inputs.iter().map(|it| b.input(Type::of(it))));
    let _ = lower::lower(&mut b, graph, &model.tensors, &values, lower::Mode::Evaluation);
    let types = Vec::from_iter(inputs.iter().map(Type::of));
    let (types, _) = lower::infer_types(graph, &model.tensors, &types);
    ensure!(types.values().all(|it| is_small(&it.shape)));
    // A loop may rightly run for minutes.
    ensure!(graph.all_nodes().iter().all(|it| it.op_type != "Loop"));

    let mut session = Session::open(Device::Cpu, 1)?;
    Runner::new(graph, &model.tensors, 0)?.run(&mut session, &inputs).map(drop)
}

/// A checkpoint of today's kind, with true checksums, around `pickle`.
fn archived(pickle: &[u8]) -> Result<Vec<u8>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let storages = ["0", "1", "2", "3"].map(|key| (format!("a/data/{key}"), &[1; 256][..]));
    for (name, bytes) in storages.into_iter().chain([("a/data.pkl".into(), pickle)]) {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        zip.start_file(name, options)?;
        zip.write_all(bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}

fn compile_and_run(text: &[u8]) -> Result<()> {
    let source = Source::parse("fuzz.sw", text, None)?;
    let (_, parameters) = source.outline()?;
    ensure!(parameters.values().all(|it| is_small(&it.shape)));
    run(&source.compile(0, &[])?)
}
