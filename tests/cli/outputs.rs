//! Outputs are whole or absent, and nothing older is lost.

use serde_json::Value;

use crate::sandbox::{QUICK, Ran, Sandbox, assert_same_metrics};
use crate::train::program;

#[test]
fn a_rerun_keeps_a_different_older_model() {
    let sandbox = Sandbox::with_data();
    sandbox.run(QUICK).exits(0);
    sandbox.run(QUICK).exits(0);
    assert_eq!(sandbox.files(), ["data", "mnist.safetensors"]);
    let older = sandbox.read("mnist.safetensors");
    sandbox.run(&format!("{QUICK} --seed 1")).exits(0).says("mnist.1.safetensors");
    assert!(
        sandbox.read("mnist.1.safetensors") == older && sandbox.read("mnist.safetensors") != older
    );
}

#[test]
fn a_named_file_is_replaced_only_by_force_and_an_input_never() {
    let sandbox = Sandbox::with_data();
    sandbox.write("mine", "precious");
    for flag in ["-o", "--report"] {
        assert_eq!(
            sandbox.run(&format!("{QUICK} {flag} mine")).exits(1).says("--force").stdout(),
            ""
        );
        let arguments = format!("{QUICK} --force {flag} data/t10k-labels-idx1-ubyte");
        sandbox.run(&arguments).exits(1).says("also an input");
    }
    sandbox.run(&format!("{QUICK} --report ./mnist.safetensors")).exits(2).says("a name each");
    assert_eq!(sandbox.read("mine"), b"precious");
    sandbox.run(&format!("{QUICK} -o mine --force")).exits(0);
    sandbox.run("infer mine --dataset mnist --data-dir data").exits(0);
}

#[test]
fn imports_are_inputs() {
    let sandbox = Sandbox::with_data();
    sandbox.write("top.sw", program("linear(x, w)") + r#"@import "lib/near";"#);
    sandbox.write("lib/near", r#"@import "far";"#);
    sandbox.write("lib/far", "not yet valid");
    for output in ["-o lib/near", "--report lib/near", "--report lib/far"] {
        let arguments = format!("train top.sw --dataset mnist --data-dir data -f {output}");
        let ran = sandbox.run(&arguments).exits(1).says("also an input");
        assert!(!ran.stderr().contains(" -o"));
    }
}

#[test]
fn external_data_is_an_input() {
    // Protobuf, by hand: a graph whose one initializer is the f32 in `weights`.
    let field = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let location = [field(0x0a, b"location"), field(0x12, b"weights")].concat();
    let tensor = [vec![0x10, 1], field(0x42, b"w"), field(0x6a, &location), vec![0x70, 1]].concat();
    let model = [vec![0x08, 8], field(0x3a, &field(0x2a, &tensor)), field(0x42, &[0x10, 17])];
    let sandbox = Sandbox::new();
    sandbox.write("net/model.onnx", model.concat());
    sandbox.write("net/weights", [0; 4]);
    let arguments = "train net/model.onnx --dataset mnist -f -o net/weights";
    sandbox.run(arguments).exits(1).says("also an input");
}

#[cfg(unix)]
#[test]
fn a_link_to_standard_output_is_standard_output() {
    let sandbox = Sandbox::with_data();
    std::os::unix::fs::symlink("/dev/fd/1", sandbox.path("link")).unwrap();
    let file = std::fs::File::create(sandbox.path("file")).unwrap();
    let mut command = sandbox.command(&format!("{QUICK} -o link"));
    Ran(command.stdout(file).output().unwrap()).exits(0).says("Test");
    assert!(sandbox.path("link").is_symlink());
    sandbox.run("infer file --dataset mnist --data-dir data").exits(0);
    sandbox.run(&format!("{QUICK} -o - --report link")).exits(2).says("a name each");
}

#[test]
fn a_model_goes_through_a_pipe_and_its_report_to_standard_error() {
    let sandbox = Sandbox::with_data();
    let trained = sandbox.run(&format!("{QUICK} -o - --json --quiet")).exits(0);
    let report: Value = serde_json::from_str(trained.stderr()).unwrap();
    let scored = sandbox.pipe("infer - --dataset mnist --data-dir data --json", &trained.0.stdout);
    assert_same_metrics(&scored.json(), &report);
    assert_eq!(sandbox.files(), ["data"]);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let sandbox = Sandbox::with_model();
    for (arguments, status) in
        [("infer mnist.safetensors seven.png", 0), ("train mlp --dataset mnist -q", 141)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = Ran(sandbox.command(arguments).stdout(writer).output().unwrap());
        assert_eq!(ran.exits(status).stderr(), "");
    }
}

#[cfg(unix)]
#[test]
fn an_interrupt_leaves_no_file() {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    let sandbox = Sandbox::with_data();
    for (signal, status) in [("INT", 130), ("TERM", 143)] {
        let mut command = sandbox.command(&format!("{QUICK} --epochs 1000000"));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notes = BufReader::new(child.stderr.take().unwrap());
        notes.read_line(&mut String::new()).unwrap();
        let kill = format!("kill -{signal} {}", child.id());
        std::process::Command::new("sh").args(["-c", &kill]).status().unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(status));
        assert_eq!(sandbox.files(), ["data"]);
    }
}
