//! Names, labels and cells stay text, whatever is in them.

use crate::models::{floats, node, npy, onnx};
use crate::sandbox::{QUICK, Sandbox, test_digits};

/// Sets a terminal's title; clears it, by the 8-bit form of the same escape; and reverses what follows.
const TRICK: &str = "\x1b]0;x\x07\u{9b}2J\x7f\u{202e}";

#[test]
fn control_characters_never_reach_the_terminal() {
    let sandbox = Sandbox::with_data();
    let [x, y] = ["x", "y"].map(|it| format!("{it}{TRICK}"));
    let [inputs, outputs] = [[floats(&x, &format!("n{TRICK} 2"))], [floats(&y, "? 2")]];
    for (name, operator) in [("odd.onnx", "Relu".into()), ("unknown.onnx", format!("Op{TRICK}"))] {
        let nodes = [node(&format!("{y} = {operator} {x}"), &[])];
        sandbox.write(name, onnx(&inputs, &nodes, &outputs));
    }
    sandbox.write("x.npy", npy("(1, 2)", &[1.0, 2.0]));
    let header = serde_json::json!({
        "__metadata__": {TRICK: TRICK},
        TRICK: {"dtype": "F32", "shape": [32, 32], "data_offsets": [0, 4096]},
    });
    let header = header.to_string().into_bytes();
    let length = (header.len() as u64).to_le_bytes();
    sandbox.write("odd.safetensors", [&length[..], &header, &[60; 4096]].concat());
    sandbox.write("labels.txt", String::from_iter((0..10).map(|it| format!("{it}{TRICK}\n"))));
    test_digits(1)[0].0.save(sandbox.path("seven.png")).unwrap();
    let rows = (0..40).map(|at| format!("{at}.5,c{}{TRICK},k{}{TRICK}\n", at % 3, at / 20));
    sandbox.write("t.csv", format!("a{TRICK},b{TRICK},c{TRICK}\n") + &String::from_iter(rows));
    sandbox.write("odd.sw", format!("@model {{ name: \"\"; }} {:600} {TRICK}", ""));

    for arguments in [
        "inspect odd.onnx",
        "inspect odd.onnx --graph",
        "inspect unknown.onnx",
        "inspect odd.safetensors",
        "inspect odd.safetensors --stats",
        &format!("inspect odd.safetensors --tensor {TRICK} --spectrum {TRICK}"),
        "inspect odd.safetensors --diff odd.onnx",
        "inspect odd.sw",
        "infer odd.onnx --input x.npy",
        "infer unknown.onnx --input x.npy",
        "profile odd.onnx --runs 1",
        "profile odd.onnx --runs 1 --trace -",
        "quantize odd.safetensors -fo small.safetensors",
        &format!("{QUICK} --labels labels.txt --confusion -fo m.safetensors"),
        "infer m.safetensors seven.png --top 3",
        "inspect m.safetensors",
        "train --dataset t.csv --epochs 1 --confusion",
        "infer t.safetensors t.csv",
        "inspect t.safetensors",
    ] {
        for form in ["", "--json"] {
            let ran = sandbox.run(&format!("{arguments} {form}"));
            let all = [ran.stdout(), ran.stderr()].concat();
            assert!(
                !all.contains(|it| TRICK.contains(it) && !char::is_ascii_graphic(&it)),
                "{arguments} {form}: {all:?}"
            );
            let is_shown = all.contains("u{1b}") || all.contains("u001b");
            assert!(is_shown || !form.is_empty(), "{arguments} does not show the text: {all}");
        }
    }
    let slip = sandbox.run(&format!("inspect odd.onnx {TRICK}")).exits(2);
    assert!(!slip.stderr().contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']), "{:?}", slip.stderr());
    let document = sandbox.run("inspect odd.safetensors --json").json();
    assert_eq!(document["tensors"][0]["name"], TRICK);
}
