//! Every command on every format, from a file and from a pipe, as text and as JSON.

use std::fs;

use serde_json::Value;

use crate::sandbox::{QUICK, Sandbox, project_file, test_digits};
use crate::tiny::STORY;

/// `None` if it works, and else the reason that it must give.
type Cell = Option<&'static str>;

const OK: Cell = None;
const NO_GRAPH: Cell = Some("no graph");
const UNTRAINED: Cell = Some("no trained weights");
const QUANTIZED: Cell = Some("quantized already");
/// From a pipe, a model cannot reach the files that were beside it.
const NOT_ALONE: Cell = Some("must be named as a file");

const COMMANDS: [&str; 7] =
    ["inspect", "convert", "quantize", "infer", "train", "profile", "bench"];
const WHOLE: [Cell; 7] = [OK; 7];
const WEIGHTS: [Cell; 7] = [OK, OK, OK, NO_GRAPH, NO_GRAPH, NO_GRAPH, NO_GRAPH];
const PROGRAM: [Cell; 7] = [OK, UNTRAINED, UNTRAINED, UNTRAINED, OK, OK, OK];

/// The last word of a model is what goes through the pipe, if it is a file.
const MODELS: [(&str, [Cell; 7]); 19] = [
    ("net.safetensors", WHOLE),
    ("net.onnx", WHOLE),
    ("net.hrry", WHOLE),
    ("run.ckpt", WHOLE),
    ("llama.gguf", WHOLE),
    ("llama", WHOLE),
    ("shards/model.safetensors.index.json", WEIGHTS),
    ("net.int8.onnx", [OK, OK, QUANTIZED, OK, OK, OK, OK]),
    ("llama/model.safetensors", WEIGHTS),
    ("net.shrew", WEIGHTS),
    ("net.stream", WEIGHTS),
    ("net.npz", WEIGHTS),
    ("matrix.npy", WEIGHTS),
    ("zip.pt", WEIGHTS),
    ("legacy.pt", WEIGHTS),
    ("net.sw", PROGRAM),
    ("mlp", PROGRAM),
    ("net.sw --weights net.shrew", WHOLE),
    ("net.sw --weights net.npz", WHOLE),
];

fn with_every_format() -> Sandbox {
    let sandbox = Sandbox::with_tiny(&["llama"]).and_data();
    sandbox.write("story.txt", STORY.repeat(30));
    test_digits(1)[0].0.save(sandbox.path("seven.png")).unwrap();
    for (from, to) in [
        ("assets/networks/mlp.sw", "net.sw"),
        ("tests/fixtures/zip.pt", "zip.pt"),
        ("tests/fixtures/legacy.pt", "legacy.pt"),
    ] {
        fs::copy(project_file(from), sandbox.path(to)).unwrap();
    }
    for arguments in [
        &format!("{QUICK} --checkpoint run.ckpt -o net.safetensors"),
        "convert net.safetensors net.onnx",
        "convert net.safetensors net.hrry",
        "convert net.safetensors net.shrew",
        "convert net.safetensors net.npz",
        "convert net.safetensors net.stream --to hurray-stream",
        "convert llama llama.gguf",
        "convert llama/model.safetensors matrix.npy --only *embed_tokens*",
        "convert net.npz shards/ --shard-size 100kB",
        "quantize net.onnx --no-calibration",
    ] {
        sandbox.run(arguments).exits(0);
    }
    sandbox
}

/// What a command needs besides the model.
fn job(command: &str, model: &str) -> &'static str {
    match (command, model.starts_with("llama")) {
        ("convert", _) => "-fo out.hrry",
        ("quantize", _) => "--no-calibration -fo out.hrry",
        ("infer", true) => "--prompt The --max-tokens 2",
        ("infer", false) => "seven.png",
        ("train", true) => "--dataset story.txt --epochs 1 -fo out.hrry",
        ("train", false) => "--dataset mnist --data-dir data --epochs 1 -fo out.hrry",
        ("profile" | "bench", true) => "--runs 1 --prompt-tokens 4 --new-tokens 2",
        ("profile" | "bench", false) => "--runs 1",
        _ => "",
    }
}

fn fault(sandbox: &Sandbox, arguments: &str, stdin: &[u8], cell: Cell) -> Option<String> {
    let ran = sandbox.pipe(arguments, stdin);
    let (status, document) = (ran.0.status.code(), serde_json::from_str::<Value>(ran.stdout()));
    let has_results = match document {
        Ok(it) => {
            arguments.contains("--json") && it["device"] == "cpu" && it["warnings"].is_array()
        }
        Err(_) => !arguments.contains("--json") && !ran.stdout().is_empty(),
    };
    let has_written =
        || !arguments.contains("out.hrry") || sandbox.read("out.hrry").starts_with(b"HRRY");
    let holds = match cell {
        None => status == Some(0) && has_results && has_written(),
        Some(reason) => {
            status == Some(1) && ran.stderr().contains(reason) && ran.stdout().is_empty()
        }
    };
    let _ = fs::remove_file(sandbox.path("out.hrry"));
    (!holds).then(|| format!("shrew {arguments}: status {status:?}\n{}", ran.stderr()))
}

#[test]
fn every_command_takes_every_format_or_says_why_not() {
    let (sandbox, mut faults) = (with_every_format(), Vec::new());
    for (model, cells) in MODELS {
        let file = model.rsplit(' ').next().unwrap();
        let mut ways = vec![(model.to_owned(), Vec::new(), cells)];
        if let Ok(bytes) = fs::read(sandbox.path(file)) {
            let cells = if file.ends_with("index.json") { [NOT_ALONE; 7] } else { cells };
            ways.push((model.replace(file, "-"), bytes, cells));
        }
        for (named, stdin, cells) in ways {
            for (command, cell) in COMMANDS.into_iter().zip(cells) {
                for form in ["", "--json"] {
                    let arguments = format!("{command} {named} {} {form}", job(command, model));
                    let found = fault(&sandbox, &arguments, &stdin, cell);
                    faults.extend(found.map(|it| format!("[{model}] {it}")));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
