//! `shrew convert`, and `--weights`.

use serde_json::json;
use shrew::formats::safetensors;
use shrew::model::{Entry, Stored};
use shrew::runtime::tensor::Tensor;

use crate::models::saved;
use crate::sandbox::{Sandbox, project_file};

pub fn weights(tensors: &[(&str, &[usize], &[f32])]) -> Vec<u8> {
    let entries = tensors
        .iter()
        .map(|&(name, shape, values)| (name.into(), Entry::of(Tensor::new(shape, values.into()))));
    let mut file = Vec::new();
    safetensors::write(&Stored { entries: entries.collect(), ..Stored::default() }, &mut file)
        .unwrap();
    file
}

const PROGRAM: &str =
    "@graph G(x: Tensor<[N, 2], f32>) { param w: Tensor<[2], f32>; output y: x * w; }";

#[test]
fn a_whole_model_goes_round_the_formats_and_comes_back_the_same() {
    let sandbox = Sandbox::with_model();
    let told = sandbox.run("convert mnist.safetensors a.onnx").exits(0);
    assert!(
        told.stdout().contains("(byte / 255 - mean) / std, with mean [0.1307]"),
        "{}",
        told.stdout()
    );
    let piped = sandbox.run("convert a.onnx - --to hurray").exits(0).0.stdout;
    sandbox.pipe("convert - shards/ --shard-size 100kB", &piped).exits(0);
    sandbox.run("convert shards b.onnx").exits(0);
    assert!(sandbox.read("a.onnx") == sandbox.read("b.onnx"));
    sandbox.run("inspect mnist.safetensors --diff b.onnx").exits(0);
    let answer = |model: &str| sandbox.run(&format!("infer {model} seven.png")).exits(0).0.stdout;
    assert_eq!(answer("b.onnx"), answer("mnist.safetensors"));

    let index: serde_json::Value =
        serde_json::from_slice(&sandbox.read("shards/model.safetensors.index.json")).unwrap();
    let shard = index["weight_map"].as_object().unwrap().values().next().unwrap().as_str().unwrap();
    sandbox.run(&format!("convert shards shards/{shard} -f")).exits(1).says("also an input");
    std::fs::remove_file(sandbox.path(&format!("shards/{shard}"))).unwrap();
    sandbox.run("inspect shards").exits(1).says(&format!("{shard}, which is missing"));
}

#[test]
fn half_precision_halves_a_model_that_still_runs_in_every_format() {
    let sandbox = Sandbox::with_model();
    for name in ["h.safetensors", "h.onnx", "h.hrry"] {
        let report =
            sandbox.run(&format!("convert mnist.safetensors {name} --dtype f16 --json")).json();
        assert!(
            report["bytes"].as_u64().unwrap()
                < sandbox.read("mnist.safetensors").len() as u64 * 6 / 10
        );
        assert!(
            sandbox.run(&format!("infer {name} seven.png")).exits(0).stdout().contains("\t7\t")
        );
        sandbox.run(&format!("inspect mnist.safetensors --diff {name}")).exits(3);
        sandbox.run(&format!("inspect mnist.safetensors --diff {name} --tolerance 0.01")).exits(0);
    }
}

#[test]
fn a_mask_stays_finite_and_is_reported() {
    let file = weights(&[("mask", &[3], &[f32::MIN, 1.0, f32::NEG_INFINITY])]);
    for (dtype, lowest) in [("f16", -65504.0), ("bf16", f32::from_bits(0xff7f_0000))] {
        let sandbox = Sandbox::new();
        let narrow = sandbox
            .pipe(&format!("convert - - --dtype {dtype}"), &file)
            .exits(0)
            .says("\"mask\" has 1 value beyond")
            .0
            .stdout;
        let wide = sandbox.pipe("convert - - --dtype f32", &narrow).exits(0).0.stdout;
        assert_eq!(saved(&wide, "mask").1, [lowest, 1.0, f32::NEG_INFINITY]);
    }
}

#[test]
fn a_pytorch_checkpoint_is_picked_over_and_never_run() {
    let sandbox = Sandbox::new();
    std::fs::copy(project_file("tests/fixtures/zip.pt"), sandbox.path("in.pt")).unwrap();
    sandbox
        .run("convert in.pt out.safetensors --only model.* --only !*half --rename model.*=*")
        .exits(0)
        .says("trap (posix.system)");
    assert_eq!(sandbox.files(), ["in.pt", "out.safetensors"]);
    assert_eq!(
        saved(&sandbox.read("out.safetensors"), "corner"),
        (vec![2, 2], vec![4.0, 6.0, 8.0, 10.0])
    );
    let report = sandbox.run("inspect out.safetensors --json").json();
    assert_eq!(
        (report["tensors"].as_array().unwrap().len(), &report["metadata"]["format"]),
        (4, &json!("pt"))
    );
}

#[test]
fn what_cannot_be_done_is_refused_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("w", weights(&[("a", &[1], &[1.0]), ("b", &[1], &[2.0])]));
    sandbox.write("net.sw", PROGRAM);
    for (arguments, status, cause) in [
        ("w out.onnx", 1, "no graph"),
        ("w out.npy", 1, "--only"),
        ("w out.pt", 2, "does not write .pt"),
        ("w out/ --only c", 1, "matches no tensor"),
        ("w out --rename a=b", 1, "both be named"),
        ("w out.npz --layout tiled", 2, "--layout is for hurray"),
        ("w - --shard-size 4", 2, "cannot go to a pipe"),
        ("w w -f", 1, "also an input"),
        ("net.sw out.onnx", 1, "--weights"),
        ("net.sw out.onnx --weights w", 1, "lack \"G/w\""),
    ] {
        sandbox.run(&format!("convert {arguments}")).exits(status).says(cause);
        assert_eq!(sandbox.files(), ["net.sw", "w"]);
    }
}

#[test]
fn what_a_format_cannot_hold_is_said() {
    let sandbox = Sandbox::with_model();
    sandbox
        .run("convert mnist.safetensors w.npz -q")
        .exits(0)
        .says("no place for the graph, the preprocessing, the labels");
    sandbox.run("convert w.npz s --to hurray-stream").exits(0).says("names");
    sandbox.run("convert w.npz w.hrry --layout csr").exits(0).says("left row-major");
    sandbox.run("convert w.npz w.shrew --to shrew-v2").exits(0);
    sandbox.run("convert w.shrew w.safetensors").exits(0).says("epochs and steps");
    sandbox.run("convert w.shrew again.shrew").exits(0);
    assert!(sandbox.read("w.shrew") == sandbox.read("again.shrew"));
}

#[test]
fn weights_join_a_program_by_their_keys() {
    let sandbox = Sandbox::new();
    sandbox.write("net.sw", format!("{PROGRAM} @training {{ loss: mse; }}"));
    sandbox.write("x", weights(&[("x", &[1, 2], &[3.0, 4.0])]));
    for key in ["G/w", "w"] {
        sandbox
            .pipe(
                "convert - w.shrew -f",
                &weights(&[(key, &[2], &[2.0, -1.0]), ("spare", &[], &[0.0])]),
            )
            .exits(0);
        let report =
            sandbox.run("infer net.sw --weights w.shrew --input x --json").says("\"spare\"").json();
        assert_eq!(report["outputs"][0]["values"], json!([6.0, -4.0]));
    }
    sandbox.run("profile net.sw --weights w.shrew --runs 1").exits(0);
    let wrong = weights(&[("w", &[1, 2], &[2.0, -1.0])]);
    sandbox
        .pipe("infer net.sw --weights - --input x", &wrong)
        .exits(1)
        .says("[2] in the model, but [1, 2]");
}

#[test]
fn damage_that_shows_while_writing_leaves_the_old_file() {
    let sandbox = Sandbox::new();
    let mut archive = sandbox
        .pipe("convert - - --to npz", &weights(&[("a", &[9000], &[1.5; 9000])]))
        .exits(0)
        .0
        .stdout;
    let at = archive.windows(4).position(|it| it == 1.5_f32.to_le_bytes()).unwrap();
    archive[at] = 1;
    sandbox.write("old.safetensors", "old");
    sandbox.pipe("convert - old.safetensors -f", &archive).exits(1).says("checksum");
    assert_eq!((sandbox.files().len(), sandbox.read("old.safetensors")), (1, b"old".into()));
}

#[test]
fn a_model_that_is_sharded_otherwise_is_replaced_whole_and_only_by_force() {
    let sandbox = Sandbox::new();
    sandbox.write("w", weights(&[("a", &[1], &[1.0]), ("b", &[1], &[2.0])]));
    sandbox.run("convert w . --shard-size 4").exits(0);
    sandbox.run("convert w .").exits(1).says("--force");
    sandbox.run("convert . . -f").exits(1).says("also an input");
    sandbox.run("convert w . -f").exits(0).says("Removed 3 files");
    assert_eq!(sandbox.files(), ["model.safetensors", "w"]);
}

#[test]
fn values_that_vanish_and_failed_downloads_are_named() {
    let sandbox = Sandbox::new();
    sandbox
        .pipe("convert - - --dtype f16", &weights(&[("a", &[2], &[1e-9, 1.0])]))
        .exits(0)
        .says("1 value too small");
    sandbox.pipe("convert - -", b"Entry not found").exits(1).says("failed download");
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_for_lack_of_room_leaves_the_old_file() {
    let sandbox = Sandbox::new();
    sandbox.write("w", weights(&[("a", &[9000], &[1.5; 9000])]));
    sandbox.write("old", "old");
    let script = ["-c", r#"ulimit -f 4; exec "$0" convert w old -f"#, env!("CARGO_BIN_EXE_shrew")];
    let ran = std::process::Command::new("sh").args(script).current_dir(sandbox.path(".")).output();
    crate::sandbox::Ran(ran.unwrap()).exits(1).says("cannot write old");
    assert_eq!((sandbox.files().len(), sandbox.read("old")), (2, b"old".into()));
}
