//! An empty folder to run shrew in.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{fs, str};

use flate2::read::GzDecoder;
use image::GrayImage;
use serde_json::Value;
use tempfile::TempDir;

pub const IDX_NAMES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];
/// Trains `mlp` on the data of [`Sandbox::with_data`].
pub const QUICK: &str = "train mlp --dataset mnist --data-dir data";

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The first `count` items of one of MNIST's files, without the header.
fn mnist_items(name: &str, count: usize) -> Vec<u8> {
    let (header, item) = if name.contains("images") { (16, 784) } else { (8, 1) };
    let mut bytes = vec![0; header + count * item];
    let file = fs::File::open(project_file(&format!("assets/mnist/{name}.gz"))).unwrap();
    GzDecoder::new(file).read_exact(&mut bytes).unwrap();
    bytes.split_off(header)
}

pub fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

/// The first of MNIST's test digits, each with its label.
pub fn test_digits(count: usize) -> Vec<(GrayImage, String)> {
    let (pixels, labels) = (mnist_items(IDX_NAMES[2], count), mnist_items(IDX_NAMES[3], count));
    let images = pixels.chunks(784).map(|it| GrayImage::from_raw(28, 28, it.to_vec()).unwrap());
    images.zip(labels.iter().map(u8::to_string)).collect()
}

/// The report and the file of the README's first command, which runs once for all tests.
pub static DEFAULT_RUN: LazyLock<(Value, Vec<u8>)> = LazyLock::new(|| {
    let sandbox = Sandbox::new();
    (sandbox.run("train --dataset mnist --json").json(), sandbox.read("mnist.safetensors"))
});

/// Inference packs and folds the weights, so it rounds otherwise than training does.
#[track_caller]
pub fn assert_same_metrics(one: &Value, other: &Value) {
    let [one, other] = [one, other].map(|report| &report["metrics"]);
    let gap = one["loss"].as_f64().unwrap() - other["loss"].as_f64().unwrap();
    assert!(one["accuracy"] == other["accuracy"] && gap.abs() < 1e-5, "{one} and {other}");
}

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with_data() -> Self {
        Self::new().and_data()
    }

    /// With 1,000 training and 200 test digits in `data`.
    pub fn and_data(self) -> Self {
        for (name, count) in IDX_NAMES.into_iter().zip([1000, 1000, 200, 200]) {
            let shape = &[count, 28, 28][..if name.contains("images") { 3 } else { 1 }];
            self.write(&format!("data/{name}"), idx(shape, &mnist_items(name, count as usize)));
        }
        self
    }

    /// With `mnist.safetensors` and `seven.png`.
    pub fn with_model() -> Self {
        let sandbox = Self::new();
        sandbox.write("mnist.safetensors", &DEFAULT_RUN.1);
        test_digits(1)[0].0.save(sandbox.path("seven.png")).unwrap();
        sandbox
    }

    /// Makes the folders that lead to it.
    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Sorted, hidden ones included.
    pub fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `arguments` are separated by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shrew"));
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command.env_remove("CLICOLOR_FORCE").env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.pipe(arguments, b"")
    }

    pub fn pipe(&self, arguments: &str, stdin: &[u8]) -> Ran {
        let output =
            assert_cmd::Command::from_std(self.command(arguments)).write_stdin(stdin).output();
        Ran(output.unwrap())
    }
}

pub struct Ran(pub Output);

impl Ran {
    pub fn stdout(&self) -> &str {
        str::from_utf8(&self.0.stdout).unwrap()
    }

    pub fn stderr(&self) -> &str {
        str::from_utf8(&self.0.stderr).unwrap()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.0.status.code(), Some(status), "{}", self.stderr());
        self
    }

    /// Standard error must hold `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr().contains(text), "{text:?} is not in:\n{}", self.stderr());
        self
    }

    /// The one document of a run that succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(self.exits(0).stdout()).unwrap()
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
