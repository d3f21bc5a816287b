//! What is too large is refused by name, within little memory and time.

use std::process::Command;

use shrew::runtime::graph::{Attribute, Subgraph};
use shrew::runtime::tensor::Tensor;

use crate::models::{constant, floats, node, npy, onnx};
use crate::sandbox::{Ran, Sandbox, idx};

/// With 1 GB of address space, and killed after 20 seconds of work.
fn capped(sandbox: &Sandbox, arguments: &str) -> Ran {
    let script = format!("ulimit -v 1000000; ulimit -t 20; exec \"$0\" {arguments} --threads 2");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_shrew")]).current_dir(sandbox.path("."));
    Ran(shell.env("CUDA_VISIBLE_DEVICES", "").output().unwrap())
}

fn integers(name: &str, values: &[i64]) -> shrew::runtime::graph::Node {
    constant(name, Tensor::new(&[values.len()], values.into()))
}

#[test]
fn what_passes_a_limit_is_refused_under_a_cap() {
    let sandbox = Sandbox::with_data();
    let graph = |name: &str, nodes: &[_]| {
        sandbox.write(name, onnx(&[floats("x", "N")], nodes, &[floats("y", "?")]));
    };
    graph("relu.onnx", &[node("y = Relu x", &[])]);
    let expand = || [node("all = Expand x shape", &[]), node("y = Exp all", &[])];
    for (name, shape) in [("large", &[1 << 30][..]), ("vast", &[1 << 30; 2]), ("axes", &[1; 17])] {
        graph(&format!("{name}.onnx"), &[&[integers("shape", shape)][..], &expand()].concat());
    }
    let (none, sizes) =
        (constant("none", Tensor::new::<f32>(&[0], vec![])), integers("to", &[1 << 28]));
    graph("resize.onnx", &[none, sizes, node("y = Resize x none none to", &[])]);
    let names = |all: &[&str]| all.iter().map(|&it| it.into()).collect();
    let (inputs, outputs) = (names(&["pass", "goes_on", "it"]), names(&["goes_on", "it"]));
    let body = Attribute::Graph(Subgraph { inputs, outputs, ..Subgraph::default() });
    let yes = node("yes = Cast count", &[("to", Attribute::Int(9))]);
    let count = constant("count", Tensor::new(&[], vec![1_i64 << 40]));
    graph("loop.onnx", &[count, yes, node("y = Loop count yes x", &[("body", body)])]);
    std::fs::File::create(sandbox.path("sparse.npy")).unwrap().set_len(2_000_000_000).unwrap();
    sandbox.write("claim.npy", npy("(1000000000, 10)", &[1.0]));
    sandbox.write("data/train-images-idx3-ubyte", idx(&[u32::MAX, 28, 28], &[0; 784]));
    let program = |body: &str| format!("@graph G(x: Tensor<[N, 4], f32>) {{ {body} }}");
    let nested = format!("output {}x{};", "(".repeat(100_000), ")".repeat(100_000));
    sandbox.write("nested.sw", program(&nested));
    sandbox.write("rounds.sw", program("output repeat(1000000) { relu(x) };"));
    let weights = "param w: Tensor<[250000000, 4], f32>; output linear(x, w);";
    sandbox.write("weights.sw", program(weights));
    sandbox.write("wide.csv", format!("{}\n", "1,".repeat(100_000)).repeat(3));

    for (arguments, cause) in [
        ("bench relu.onnx --dim N=1000000000", "4.0 GB of memory"),
        ("profile cnn --train --dim N=30000", "give it a smaller batch"),
        ("train resnet --dataset mnist --batch-size 50000", "smaller --batch-size"),
        ("bench large.onnx", "GB of memory"),
        ("bench resize.onnx", "(Resize): there is not 5.4 GB of memory"),
        ("bench vast.onnx", "elements"),
        ("bench axes.onnx", "16"),
        ("bench loop.onnx", "10000000 passes"),
        ("inspect sparse.npy", "sparse.npy: there is not 2.0 GB of memory"),
        ("inspect claim.npy", "cut short"),
        ("train mlp --dataset mnist --data-dir data", "train-images"),
        ("inspect nested.sw", "64"),
        ("inspect rounds.sw", "4096"),
        ("profile weights.sw", "4.0 GB of memory"),
        ("train --dataset wide.csv", "65536"),
    ] {
        capped(&sandbox, arguments).exits(1).says(cause);
    }
}
