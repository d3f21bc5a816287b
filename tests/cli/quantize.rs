//! Quantizing: its schemes, its data, its report, and what it refuses to write.

use serde_json::Value;
use shrew::formats::onnx::encode_graph;
use shrew::formats::tensors::TensorFormat;
use shrew::model::Entries;
use shrew::runtime::graph::{Attribute, Graph, Node};
use shrew::runtime::random;
use shrew::runtime::tensor::Tensor;

use crate::models::{constant, floats, node, npy, onnx, saved};
use crate::sandbox::{DEFAULT_RUN, Ran, Sandbox, project_file};
use crate::tiny::STORY;

const SCHEMES: [&str; 6] = ["int8", "int4", "nf4", "mxfp4", "mxfp6", "mxfp8"];

/// From -1 to 1.
fn noise(count: usize, seed: u64) -> Vec<f32> {
    (0..count as u64).map(|at| (random::key(seed, at) >> 40) as f32 / 8388608.0 - 1.0).collect()
}

fn matrix(shape: [usize; 2], seed: u64) -> Tensor {
    Tensor::new(&shape, noise(shape[0] * shape[1], seed))
}

/// `m.onnx`, from `x` of `N` × `sizes[0]` to `y` of `N` × `sizes[1]`.
fn with_graph(sizes: [usize; 2], nodes: Vec<Node>, weights: &[(&str, Tensor)]) -> Sandbox {
    let [inputs, outputs] =
        [("x", sizes[0]), ("y", sizes[1])].map(|(name, it)| vec![floats(name, &format!("N {it}"))]);
    let constants = weights.iter().map(|(name, it)| constant(name, it.clone()));
    let sandbox = Sandbox::new();
    sandbox.write("m.onnx", onnx(&inputs, &Vec::from_iter(constants.chain(nodes)), &outputs));
    sandbox
}

fn nodes(texts: &[&str]) -> Vec<Node> {
    texts.iter().map(|it| node(it, &[])).collect()
}

/// With 200 samples in `x.npy`.
fn with_two_layers() -> Sandbox {
    let weights = [("a", matrix([64, 172], 1)), ("b", matrix([172, 10], 2))];
    let layers = nodes(&["h = MatMul x a", "r = Relu h", "y = MatMul r b"]);
    let sandbox = with_graph([64, 10], layers, &weights);
    sandbox.write("x.npy", npy("(200, 64)", &noise(200 * 64, 3)));
    sandbox
}

fn answer(sandbox: &Sandbox, model: &str, input: &str) -> Vec<f32> {
    saved(&sandbox.run(&format!("infer {model} --input {input} -o -")).exits(0).0.stdout, "y").1
}

fn gap(found: &[f32], expected: &[f32]) -> f32 {
    let errors = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2));
    (errors.sum::<f32>() / expected.iter().map(|it| it * it).sum::<f32>()).sqrt()
}

fn verdict<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["tensors"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn the_default_model_takes_a_fifth_of_its_size_and_keeps_its_accuracy_through_pipes() {
    let (sandbox, (trained, model)) = (Sandbox::new(), &*DEFAULT_RUN);
    let small = sandbox.pipe("quantize --int4 --report r.json", model).exits(0).0.stdout;
    let scored = sandbox.pipe("infer - --dataset mnist --json", &small).json();
    let [before, after] = [trained, &scored].map(|it| number(&it["metrics"]["accuracy"]));
    assert!(5 * small.len() < model.len() && before - after <= 0.002, "{before} to {after}");

    let report: Value = serde_json::from_slice(&sandbox.read("r.json")).unwrap();
    let comparison = &report["comparison"];
    assert_eq!([&report["bytes_before"], &report["bytes_after"]], [model.len(), small.len()]);
    assert_eq!(
        ["accuracy_before", "accuracy_after"].map(|it| number(&comparison[it])),
        [before, after]
    );
    assert_eq!(report["calibration"]["on"], "mnist's training part");
    assert_eq!(comparison["on"], "mnist's test part");
    assert_eq!(sandbox.files(), ["r.json"]);
}

#[test]
fn without_a_name_it_takes_the_only_model_that_is_not_quantized() {
    let sandbox = with_two_layers();
    sandbox.run("quantize --int4").exits(0).says("Quantizing m.onnx");
    sandbox.run("quantize").exits(0).says("Quantizing m.onnx");
    assert_eq!(sandbox.files(), ["m.int4.onnx", "m.int8.onnx", "m.onnx", "x.npy"]);
    sandbox.write("other.onnx", sandbox.read("m.onnx"));
    sandbox.run("quantize").exits(2).says("m.onnx, other.onnx");
    Sandbox::new().run("quantize").exits(2).says("no model");
}

#[test]
fn every_scheme_runs_as_its_decoded_weights_do_and_is_carried_between_formats() {
    let sandbox = with_two_layers();
    let original = answer(&sandbox, "m.onnx", "x.npy");
    for scheme in SCHEMES {
        let report =
            sandbox.run(&format!("quantize m.onnx --scheme {scheme} -fo q.hrry --json")).json();
        assert_eq!(verdict(&report, "a")["scheme"], scheme);
        assert_eq!(report["comparison"]["on"], "made-up inputs");
        sandbox.run("convert q.hrry q.safetensors -f").exits(0);
        sandbox.run("convert q.hrry plain.onnx --dtype f32 -f").exits(0);
        let [found, carried, plain] =
            ["q.hrry", "q.safetensors", "plain.onnx"].map(|it| answer(&sandbox, it, "x.npy"));
        assert!(found == carried && gap(&found, &plain) < 0.015, "{scheme}");
        assert!((1e-4..0.2).contains(&gap(&found, &original)), "{scheme}");
        if !scheme.starts_with("int") {
            sandbox.run(&format!("quantize m.onnx --scheme {scheme}")).exits(2).says("--int4");
            sandbox.run("convert q.hrry no.onnx -f").exits(0).says("onnx cannot hold");
        }
    }
}

#[test]
fn the_report_gives_the_cosine_of_the_written_model_on_data_that_it_did_not_calibrate_on() {
    let sandbox = with_two_layers();
    let report = sandbox.run("quantize m.onnx --int4 --dataset x.npy --json").json();
    let [old, new] = ["m.onnx", "m.int4.onnx"].map(|it| answer(&sandbox, it, "x.npy"));
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let cosine = dot(&old, &new) / (dot(&old, &old) * dot(&new, &new)).sqrt();
    assert!((number(&report["comparison"]["cosine"]) - cosine).abs() < 1e-6);

    sandbox.write("copy.npy", sandbox.read("x.npy"));
    for flags in ["", "--dataset x.npy", "--dataset copy.npy"] {
        let report =
            sandbox.run(&format!("quantize m.onnx --calibrate x.npy {flags} --json")).json();
        assert_eq!(["calibration", "comparison"].map(|it| &report[it]["samples"]), [160, 40]);
    }
}

#[test]
fn calibration_lessens_the_error_on_correlated_inputs() {
    let sandbox = with_two_layers();
    for (name, seed) in [("x.npy", 3), ("other.npy", 4)] {
        let smooth =
            Vec::from_iter(noise(400 * 64 + 15, seed).windows(16).map(|it| it.iter().sum()));
        sandbox.write(name, npy("(400, 64)", &smooth));
    }
    let [plain, calibrated] = ["", "--calibrate x.npy --budget 0"].map(|flags| {
        sandbox.run(&format!("quantize m.onnx --int4 {flags} -fo q.onnx")).exits(0);
        gap(&answer(&sandbox, "q.onnx", "other.npy"), &answer(&sandbox, "m.onnx", "other.npy"))
    });
    assert!(calibrated < 0.6 * plain, "{calibrated} and {plain}");
}

#[test]
fn min_agreement_raises_layers_or_writes_nothing() {
    let sandbox = with_two_layers();
    sandbox.run("quantize m.onnx --min-agreement 0.9").exits(2).says("real data");
    let command = "quantize m.onnx --int4 --dataset x.npy --json";
    let agreement = |report: &Value| number(&report["comparison"]["agreement"]);
    assert!(agreement(&sandbox.run(command).json()) < 0.97);
    let raised = sandbox.run(&format!("{command} --min-agreement 0.97")).json();
    assert!(agreement(&raised) >= 0.97 && verdict(&raised, "a")["scheme"] == "int8");

    let sandbox = with_two_layers();
    sandbox.write("x.npy", npy("(8000, 64)", &noise(8000 * 64, 3)));
    sandbox.run(&format!("{command} --min-agreement 1")).exits(3).says("nothing was written");
    assert_eq!(sandbox.files(), ["m.onnx", "x.npy"]);
}

#[test]
fn outputs_that_are_spoilt_or_unlike_are_not_written() {
    let weights = matrix([64, 64], 1);
    let nearly = Vec::from_iter(weights.to_vec::<f32>().iter().map(|it| it - 1e-5));
    let weights = [("a", weights), ("b", Tensor::new(&[64, 64], nearly))];
    let difference = ["s = Abs x", "p = MatMul s a", "q = MatMul s b", "d = Sub p q"];
    for (last, cause) in [("y = Identity d", "no likeness"), ("y = Sqrt d", "NaN")] {
        let sandbox = with_graph([64, 64], nodes(&[&difference[..], &[last]].concat()), &weights);
        sandbox.run("quantize m.onnx --keep b").exits(1).says(cause);
        assert_eq!(sandbox.files(), ["m.onnx"]);
    }
}

#[test]
fn features_of_very_different_ranges_do_not_share_a_scale() {
    let size = |feature: usize| 10_f32.powi(feature as i32 % 8 - 3);
    let scaled = |values: Vec<f32>, size: &dyn Fn(usize) -> f32| {
        Vec::from_iter(values.iter().enumerate().map(|(at, it)| it * size(at)))
    };
    let first = Tensor::new(&[32, 64], scaled(noise(32 * 64, 1), &|at| size(at / 64).recip()));
    let layers = nodes(&["h = MatMul x a", "y = MatMul h b"]);
    let sandbox = with_graph([32, 64], layers, &[("a", first), ("b", matrix([64, 64], 2))]);
    sandbox.write("x.npy", npy("(200, 32)", &scaled(noise(200 * 32, 3), &size)));
    for flags in
        ["", "--dataset x.npy", "--calibrate x.npy", "--calibrate x.npy --activations static"]
    {
        let report = sandbox.run(&format!("quantize m.onnx {flags} -fo q.onnx --json")).json();
        assert!(
            verdict(&report, "a")["reason"].is_string()
                && verdict(&report, "b")["scheme"] == "int8"
        );
        let [old, new] = ["m.onnx", "q.onnx"].map(|it| answer(&sandbox, it, "x.npy"));
        assert!(gap(&new, &old) < 0.02, "{flags}: {}", gap(&new, &old));
    }
}

#[test]
fn nan_in_the_input_never_becomes_a_number_nor_spoils_other_rows() {
    let (sandbox, mut values) = (
        with_graph([64, 64], nodes(&["y = MatMul x a"]), &[("a", matrix([64, 64], 1))]),
        noise(200 * 64, 3),
    );
    values[70] = f32::NAN;
    values[640] = f32::NAN;
    sandbox.write("x.npy", npy("(200, 64)", &values));
    let original = answer(&sandbox, "m.onnx", "x.npy");
    for flags in ["--int8", "--int4"] {
        sandbox
            .run(&format!("quantize m.onnx {flags} --calibrate x.npy -fo q.onnx"))
            .exits(0)
            .says("NaN");
        let found = answer(&sandbox, "q.onnx", "x.npy");
        assert!(found.iter().zip(&original).all(|(a, b)| a.is_nan() == b.is_nan()));
        assert!(gap(&found[..64], &original[..64]) < 0.1);
    }
    sandbox.run("quantize m.onnx --calibrate x.npy --activations static -fo q.onnx").exits(0);
    sandbox.run("infer q.onnx --input x.npy").exits(1).says("holds NaN");
}

#[test]
fn a_model_is_not_quantized_twice() {
    let sandbox = with_two_layers();
    for name in ["q.onnx", "q.hrry", "q.safetensors"] {
        sandbox.run(&format!("quantize m.onnx -o {name}")).exits(0);
        sandbox.run(&format!("quantize {name} --int4")).exits(1).says("quantized already");
    }
}

#[test]
fn a_tied_weight_is_stored_once_and_others_are_listed_with_a_reason() {
    let table = matrix([64, 96], 1);
    let copy = table.view(table.layout().permuted(&[1, 0]));
    let weights = [
        ("a", table),
        ("copy", copy),
        ("kept", matrix([64, 64], 2)),
        ("shift", matrix([1, 64], 3)),
    ];
    let layers =
        nodes(&["h = MatMul x a", "i = MatMul h copy", "j = MatMul i kept", "y = Add j shift"]);
    let sandbox = with_graph([64, 64], layers, &weights);
    let report = sandbox.run("quantize m.onnx --keep kept -o q.safetensors --json").json();
    assert_eq!(report["tied"].as_object().unwrap().len(), 1);
    assert!(number(&report["bytes_after"]) < f64::from(64 * 96 * 3 / 2 + 65 * 64 * 4));
    assert_eq!(verdict(&report, "kept")["reason"], "--keep names it");
    assert!(verdict(&report, "shift")["reason"].as_str().unwrap().contains("Add"));
    sandbox.write("x.npy", npy("(1, 64)", &noise(64, 4)));
    let [old, new] = ["m.onnx", "q.safetensors"].map(|it| answer(&sandbox, it, "x.npy"));
    assert!(gap(&new, &old) < 0.03);
    sandbox.run("quantize m.onnx --keep nothing").exits(1).says("matches no tensor");
    sandbox.run("quantize m.onnx --keep ept").exits(1).says(r#"try "*ept""#);
    sandbox.run("quantize m.onnx --keep *").exits(1).says("none of its tensors");
}

#[test]
fn weights_alone_are_quantized_without_being_run() {
    let (sandbox, values) = (Sandbox::new(), noise(40 * 172, 1));
    sandbox.write("w.npy", npy("(40, 172)", &values));
    let report = sandbox.run("quantize w.npy --int4 --json").json();
    assert!(report["comparison"].is_null() && number(&report["bits_per_weight"]) < 4.6);
    sandbox.run("convert w.int4.safetensors plain.safetensors --dtype f32").exits(0);
    let name = report["tensors"][0]["name"].as_str().unwrap();
    let found = gap(&saved(&sandbox.read("plain.safetensors"), name).1, &values);
    assert!(
        found < 0.1 && (f64::from(found) - number(&report["tensors"][0]["error"])).abs() < 1e-4
    );
    sandbox.run("quantize w.npy --calibrate w.npy").exits(2).says("no graph");
}

#[test]
fn an_old_graph_gets_static_scales_only_if_a_later_opset_means_the_same() {
    let clip = node("y = Clip h", &[("min", Attribute::Float(0.0))]);
    let (inputs, outputs) = (vec![floats("x", "N 64")], vec![floats("y", "N 64")]);
    let nodes = vec![constant("a", matrix([64, 64], 1)), node("h = MatMul x a", &[]), clip];
    let mut graph = Graph { inputs, nodes, outputs, ..Graph::default() };
    graph.opsets.0.insert(String::new(), 9);
    let sandbox = with_two_layers();
    sandbox.write("m.onnx", encode_graph(&graph, &Entries::new()));
    let command = "quantize m.onnx --calibrate x.npy";
    sandbox.run(&format!("{command} --activations static")).exits(1).says("Clip nodes of opset 9");
    sandbox.run(command).exits(0);
}

#[test]
fn quantized_models_of_version_1_still_read_digits() {
    let sandbox = Sandbox::with_data();
    for name in ["version-1-digits.int4.safetensors", "version-1-digits.int8.onnx"] {
        sandbox
            .write(name, std::fs::read(project_file(&format!("tests/fixtures/{name}"))).unwrap());
        let scored = sandbox.run(&format!("infer {name} --dataset mnist --data-dir data --json"));
        assert!(number(&scored.json()["metrics"]["accuracy"]) > 0.9, "{name}");
    }
}

#[test]
fn a_large_mean_in_the_scores_does_not_hide_a_spoilt_layer() {
    // One huge feature adds the same to every score, and takes the whole range of its row.
    let (mut weights, mut x) = (noise(64 * 40, 1), noise(200 * 64, 2));
    weights[..40].fill(1.0);
    x.iter_mut().step_by(64).for_each(|it| *it = 300.0);
    let weights = [("a", Tensor::new(&[64, 40], weights)), ("b", matrix([40, 512], 3))];
    let sandbox = with_graph([64, 40], nodes(&["y = MatMul x a", "z = MatMul y b"]), &weights);
    sandbox.write("x.npy", npy("(200, 64)", &x));
    let report = sandbox.run("quantize m.onnx --calibrate x.npy --json").json();
    assert!(number(&report["comparison"]["agreement"]) > 0.95, "{report}");
}

#[test]
fn calibration_data_within_the_data_set_leaves_the_rest_to_compare_on() {
    let sandbox = with_two_layers();
    sandbox.write("some.npy", npy("(30, 64)", &noise(30 * 64, 3)));
    let report = sandbox.run("quantize m.onnx --calibrate some.npy --dataset x.npy --json").json();
    assert_eq!(["calibration", "comparison"].map(|it| &report[it]["samples"]), [30, 170]);
    sandbox.write("same.npy", npy("(30, 64)", &noise(64, 3).repeat(30)));
    let report = sandbox.run("quantize m.onnx --calibrate same.npy --json").json();
    assert_eq!(report["comparison"]["on"], "made-up inputs");
}

#[test]
fn the_steps_of_a_fixed_sequence_stay_together() {
    let (sandbox, x) = (Sandbox::new(), matrix([73, 64], 3));
    let (mut sums, mut classes) = ([0.0; 3], Vec::new());
    for (step, row) in x.to_vec::<f32>().chunks(64).enumerate() {
        sums = [0, 1, 2].map(|it| row[it] + if step % 7 == 0 { 0.0 } else { sums[it] });
        classes.extend((0..3_i64).max_by(|&a, &b| sums[a as usize].total_cmp(&sums[b as usize])));
    }
    let (tensors, mut file) =
        ([("x".into(), x), ("target".into(), Tensor::new(&[73], classes))], Vec::new());
    TensorFormat::Safetensors.write(tensors.into(), &mut file).unwrap();
    sandbox.write("d.safetensors", file);
    let first_three =
        Tensor::new(&[64, 3], (0..192).map(|it| f32::from(it / 3 == it % 3)).collect());
    let constants = [constant("w", first_three), constant("axis", Tensor::new(&[], vec![0_i64]))];
    let all = [&constants[..], &nodes(&["sums = CumSum x axis", "y = MatMul sums w"])].concat();
    sandbox.write("m.onnx", onnx(&[floats("x", "7 64")], &all, &[floats("y", "7 3")]));
    let report = sandbox.run("quantize m.onnx --calibrate d.safetensors --json").json();
    assert_eq!(report["comparison"]["accuracy_before"], 1.0);
}

#[test]
fn a_normed_output_is_held_to_its_cosine() {
    let layers = nodes(&["h = MatMul x a", "y = LpNormalization h"]);
    let sandbox = with_graph([64, 64], layers, &[("a", matrix([64, 64], 1))]);
    let report = sandbox.run("quantize m.onnx --json").json();
    assert!(report["comparison"]["agreement"].is_null());
}

#[test]
fn a_sliding_window_shorter_than_the_passages_is_no_obstacle_to_gguf() {
    let sandbox = Sandbox::with_tiny(&["mistral"]);
    sandbox.write("notes.txt", String::from_iter((0..20).map(|it| format!("{it}: {STORY}\n"))));
    for flags in ["--no-calibration", "--calibrate notes.txt"] {
        let ran = sandbox.run(&format!("quantize mistral {flags} -fo q.gguf --json"));
        assert!(number(&ran.says("becomes 9 tokens").json()["comparison"]["cosine"]) > 0.9);
    }
}

#[test]
fn a_diff_calls_gguf_s_blocks_by_their_names() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    sandbox.run("convert llama plain.gguf").exits(0);
    sandbox.run("quantize llama --no-calibration -o small.gguf").exits(0);
    let ran = sandbox.run("inspect plain.gguf --diff small.gguf").exits(3);
    assert!(ran.stdout().contains("→ Q8_0"), "{}", ran.stdout());
}

#[test]
fn without_a_name_it_takes_a_folder_that_has_its_own_family() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    sandbox
        .write("llama/model.sw", std::fs::read(project_file("assets/families/llama.sw")).unwrap());
    sandbox.edit("llama/config.json", |it| it["model_type"] = "mine".into());
    let ran =
        sandbox.command("quantize --no-calibration").current_dir(sandbox.path("llama")).output();
    Ran(ran.unwrap()).exits(0);
    sandbox.run("infer llama/llama.int8.safetensors --prompt the --max-tokens 2").exits(0);
}
