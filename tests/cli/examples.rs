//! The examples of the README, the manual and the help run as they are written, in a shell.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use shrew::commands::grammar;
use shrew::runtime::tensor::Tensor;

use crate::models::{constant, floats, node, npy, onnx};
use crate::sandbox::{DEFAULT_RUN, Sandbox, project_file, test_digits};
use crate::tiny::{STORY, noise};

/// An example with one of these needs a network, a GPU or another program.
const ELSEWHERE: [&str; 6] = ["hf:", "fashion-mnist", "cuda", "mpirun", "srun", "ssh"];
/// The word after one of these is a file that the example makes.
const WRITERS: [&str; 2] = ["-o", ">"];

/// The commands of each example, which may read what the earlier ones wrote.
fn examples() -> Vec<Vec<String>> {
    let docs = fs::read_dir(project_file("docs")).unwrap().map(|it| it.unwrap().path());
    let mut pages = Vec::from_iter(docs.filter(|it| it.extension().unwrap() == "md"));
    pages.sort();
    let mut blocks = Vec::new();
    for page in [project_file("README.md")].iter().chain(&pages) {
        let page = fs::read_to_string(page).unwrap();
        blocks.extend(page.split("```").filter_map(|it| Some(it.strip_prefix("sh\n")?.to_owned())));
    }
    let root = grammar();
    let commands = root.get_subcommands().chain([&root]);
    blocks.extend(commands.map(|it| it.get_after_help().unwrap().to_string()));

    let mut seen = HashSet::new();
    let mut commands = |block: &String| {
        let lines = block.lines().map(|it| it.split(" # ").next().unwrap().trim());
        let own = lines.filter(|it| it.starts_with("shrew ") || it.contains("| shrew "));
        let here = own.filter(|line| !ELSEWHERE.iter().any(|it| line.contains(it)));
        here.map(String::from).filter(|it| seen.insert(it.clone())).collect()
    };
    blocks.iter().map(&mut commands).collect()
}

/// All that the examples take a user to have.
fn users_files() -> Sandbox {
    let it = Sandbox::with_tiny(&["llama", "timm"]).and_data();
    fs::rename(it.path("data"), it.path("letters")).unwrap();
    it.write("letters.txt", "a\nb\nc\nd\ne\nf\ng\nh\ni\nj\n");
    it.write("classes.txt", "a\nb\nc\n");
    it.write("mnist.safetensors", &DEFAULT_RUN.1);
    for (at, (digit, label)) in test_digits(30).into_iter().enumerate() {
        let class = if label.as_str() < "4" { "cat" } else { "dog" };
        let names = [format!("photos/{class}/{at}.jpg"), format!("digits/{at}.png")];
        for name in names.iter().map(String::as_str).chain(["seven.png", "a.png", "cat.jpg"]) {
            digit.save(it.path(name)).unwrap();
        }
    }
    let rows =
        (0..40).map(|at| format!("{at}.5,{},{}\n", at % 7, ["setosa", "virginica"][at / 20]));
    let table = "length,width,species\n".to_owned() + &String::from_iter(rows);
    ["flowers.csv", "iris.csv", "new.csv", "checked.csv"]
        .iter()
        .for_each(|name| it.write(name, &table));
    ["notes.txt", "other.txt"].iter().for_each(|name| it.write(name, STORY.repeat(4)));

    let weights = Tensor::new(&[32, 8], noise("w", 256).map(f32::from).collect());
    let nodes =
        [constant("w", weights), node("seen = Mul x mask", &[]), node("y = MatMul seen w", &[])];
    let inputs = ["x", "mask"].map(|name| floats(name, "batch 32"));
    let model = onnx(&inputs, &nodes, &[floats("y", "batch 8")]);
    ["model.onnx", "other.onnx"].iter().for_each(|name| it.write(name, &model));
    it.write("x.npy", npy("(1, 32)", &[1.0; 32]));
    // A TensorProto of f32 [1, 32], with raw data.
    it.write("mask.pb", [&b"\x08\x01\x08\x20\x10\x01\x4a\x80\x01"[..], &[0; 128]].concat());
    let samples = [("x", 32), ("target", 8)].map(|(name, width)| {
        (name, TensorView::new(Dtype::F32, vec![20, width], &[60; 2560][..80 * width]).unwrap())
    });
    it.write("samples", safetensors::serialize(samples, None).unwrap());
    for name in ["net.sw", "my.sw"] {
        fs::copy(project_file("assets/networks/mlp.sw"), it.path(name)).unwrap();
    }
    // Its content tells a file's format, and this one has the names that checkpoints do.
    it.write("model.pt", it.read("llama/model.safetensors"));
    for arguments in [
        "train --dataset iris.csv",
        "train --dataset flowers.csv",
        "convert samples samples.npz",
        "train --dataset samples.npz --epochs 1 -o net.onnx",
        "train net.sw --dataset mnist --data-dir letters -o letters.safetensors",
        "convert letters.safetensors net.shrew",
        "convert model.pt model.safetensors",
        "convert timm resnet18.onnx",
        "convert llama smol.gguf",
    ] {
        it.run(arguments).exits(0);
    }
    it
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

#[test]
fn the_examples_that_need_no_network_run() {
    let (users, mut faults, mut count) = (users_files(), Vec::new(), 0);
    let binaries = Path::new(env!("CARGO_BIN_EXE_shrew")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), env::var("PATH").unwrap());
    for lines in examples() {
        let sandbox = Sandbox::new();
        copy(&users.path("cat.jpg"), &sandbox.path("cat.jpg"));
        [".zfunc/_", ".config/fish/completions/_"].iter().for_each(|it| _ = sandbox.path(it));
        for line in lines {
            let words = Vec::from_iter(line.split(' '));
            for (at, word) in words.iter().enumerate().skip(2) {
                let name = word.rsplit('=').next().unwrap().trim_end_matches('/');
                let is_output =
                    WRITERS.contains(&words[at - 1]) || (words[1], at) == ("convert", 3);
                if !is_output
                    && users.files().iter().any(|it| it == name)
                    && !sandbox.path(name).exists()
                {
                    copy(&users.path(name), &sandbox.path(name));
                }
            }
            let mut shell = Command::new("sh");
            shell.args(["-c", &line]).current_dir(sandbox.path(".")).env("PATH", &path);
            let ran = shell
                .env("HOME", sandbox.path("."))
                .env("CUDA_VISIBLE_DEVICES", "")
                .output()
                .unwrap();
            if !ran.status.success() {
                faults.push(format!("{line}\n{}", String::from_utf8_lossy(&ran.stderr)));
            }
            count += 1;
        }
    }
    assert!(faults.is_empty() && count > 50, "of {count}:\n{}", faults.join("\n"));
}
