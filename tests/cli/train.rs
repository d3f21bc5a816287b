//! Training on images in memory: networks, recipes and their flags.

use serde_json::{Value, json};

use crate::models::saved;
use crate::sandbox::{DEFAULT_RUN, IDX_NAMES, QUICK, Sandbox, idx};

const MY_PROGRAM: &str = "train my.sw --dataset mnist --data-dir data";

fn accuracy(report: &Value) -> f64 {
    report["metrics"]["accuracy"].as_f64().unwrap()
}

/// A linear classifier that ends in `result`.
pub fn program(result: &str) -> String {
    format!(
        "@graph Net(x: Tensor<[N, 784], f32>) {{
            param w: Tensor<[10, 784], f32> {{ init: \"xavier_uniform\"; }};
            output {result};
        }}"
    )
}

#[test]
fn the_default_command_reaches_99_percent() {
    let report = &DEFAULT_RUN.0;
    assert!(accuracy(report) >= 0.99, "{report}");
    assert_eq!(report["metrics"]["samples"], 10_000);
    assert_eq!(report["metrics"]["split"], "test");
    assert_eq!(report["output"], "mnist.safetensors");
    assert_eq!((&report["device"], &report["warnings"]), (&json!("cpu"), &json!([])));
    let epochs = report["epochs"].as_array().unwrap();
    assert!(epochs[0]["loss"].as_f64() > epochs[1]["loss"].as_f64());
}

#[test]
fn the_benchmark_networks_have_their_published_sizes() {
    let sandbox = Sandbox::with_data();
    for (name, parameters) in [("mlp", 101_770), ("cnn", 225_546)] {
        let report = sandbox.run(&(QUICK.replace("mlp", name) + " --json")).json();
        assert_eq!(report["parameters"], parameters);
        assert!(accuracy(&report) > 0.75, "{report}");
    }
}

#[test]
fn results_go_to_standard_output_and_notes_to_standard_error() {
    let sandbox = Sandbox::with_data();
    let ran = sandbox.run(&format!("{QUICK} --epochs 3 --validation 0.1")).exits(0);
    let ran = ran.says("900 images").says("3 epochs, batch 64, seed 0\n  Adam");
    let starts: Vec<_> = ran.stdout().lines().flat_map(|it| it.split_whitespace().next()).collect();
    assert_eq!(starts, ["epoch", "1", "2", "3", "Test", "Precision", "Wrote"]);
    assert!(ran.stdout().contains("val. accuracy") && !ran.stderr().contains(['\r', '\x1b']));
    assert_eq!(sandbox.run(&format!("{QUICK} --quiet")).exits(0).stderr(), "");
}

#[test]
fn the_same_seed_and_threads_give_the_same_bits() {
    let sandbox = Sandbox::with_data();
    let model = |seed| {
        let arguments =
            format!("train --dataset mnist --data-dir data --threads 3 -o - --seed {seed}");
        sandbox.run(&arguments).exits(0).0.stdout
    };
    assert!(model(1) == model(1) && model(1) != model(2));
}

#[test]
fn every_optimizer_and_schedule_learns() {
    let sandbox = Sandbox::with_data();
    for flags in [
        "--optimizer sgd --lr 0.1",
        "--optimizer sgd --lr 0.1 --momentum 0.9 --clip 1 --schedule cosine",
        "--optimizer adamw --lr 0.01 --schedule one-cycle --label-smoothing 0.1",
        "--weight-decay 0.001 --batch-size 7 --loss cross-entropy",
        "--optimizer sgd --lr 0.05 --momentum 0.9 --nesterov --schedule linear --warmup 4",
        "--optimizer radam --lr 0.01 --schedule exponential --gamma 0.5",
        "--optimizer rmsprop --lr 0.001 --momentum 0.5 --schedule step --ema 0.8",
        "--schedule plateau --accumulate 3 --batch-size 11",
        "--batch-size 100000 --epochs 30",
    ] {
        let report = sandbox.run(&format!("{QUICK} --json {flags}")).json();
        assert!(accuracy(&report) > 0.75, "{flags}: {report}");
    }
}

#[test]
fn a_flag_beats_the_program_which_beats_the_default() {
    let sandbox = Sandbox::with_data();
    let settings =
        "@config { seed: 5; } @training { loss: cross_entropy; epochs: 3; batch_size: 50; }";
    sandbox.write("my.sw", program("linear(x, w)") + settings);
    let report =
        sandbox.run("train my.sw --dataset mnist --data-dir data --json --epochs 4").json();
    assert_eq!(report["epochs"].as_array().unwrap().len(), 4);
    assert_eq!((&report["seed"], &report["recipe"]["batch_size"]), (&json!(5), &json!(50)));
}

#[test]
fn a_flag_replaces_a_setting_that_is_not_supported() {
    let sandbox = Sandbox::with_data();
    for (setting, flag) in [
        ("loss: hinge;", "--loss cross-entropy"),
        ("", "--loss cross-entropy"),
        ("loss: cross_entropy; optimizer: { type: lion; }", "--optimizer adam"),
        ("loss: cross_entropy; lr_schedule: { type: wave; length: 4; }", "--schedule cosine"),
        ("loss: cross_entropy; grad_clip: { type: value; }", "--clip 1"),
    ] {
        sandbox.write("my.sw", format!("{} @training {{ {setting} }}", program("linear(x, w)")));
        sandbox.run(MY_PROGRAM).exits(1).says("my.sw:4:");
        sandbox.run(&format!("{MY_PROGRAM} {flag}")).exits(0);
    }
}

#[test]
fn a_cosine_never_climbs_to_its_floor() {
    let sandbox = Sandbox::with_data();
    let settings =
        "@training { loss: cross_entropy; lr_schedule: { type: cosine; min_lr: 0.005; } }";
    sandbox.write("my.sw", program("linear(x, w)") + settings);
    sandbox.run(MY_PROGRAM).exits(0).says("cosine rate 0.01, min_lr 0.005");
    for flag in ["--lr 0.001", "--optimizer sgd"] {
        let report = sandbox.run(&format!("{MY_PROGRAM} --json {flag}")).says("falls to 0").json();
        assert_eq!(report["recipe"]["schedule"]["min_lr"], 0.0);
    }
}

#[test]
fn a_program_may_limit_its_batch_size() {
    let sandbox = Sandbox::with_data();
    for claim in ["N <= 64", "N == 64"] {
        sandbox.write("my.sw", program(&format!("linear(x, w); @assert {claim}")));
        assert!(accuracy(&sandbox.run(&format!("{MY_PROGRAM} --json")).json()) > 0.6);
    }
}

#[test]
fn batch_norm_counts_no_sample_twice() {
    // Each of 7 samples lights a pixel of its own, so a pixel's mean shows that sample's weight.
    let sandbox = Sandbox::new();
    let pixels: Vec<u8> = (0..49).map(|at| if at % 8 == 0 { 255 } else { 0 }).collect();
    for names in IDX_NAMES.chunks(2) {
        sandbox.write(&format!("data/{}", names[0]), idx(&[7, 1, 7], &pixels));
        sandbox.write(&format!("data/{}", names[1]), idx(&[7], &[0, 1, 0, 1, 0, 1, 0]));
    }
    let (first, short, filled) = (0.9 * 0.1 / 4.0, 0.1 / 3.0, 0.1 / 4.0);
    for (batch, expected) in [
        ("N", [first, first, first, first, short, short, short]),
        ("4", [first, first, first, filled, filled, filled, first + filled]),
    ] {
        let text = program("linear(batch_norm(x), w)").replace("784", "7");
        sandbox.write("my.sw", text.replace("[N,", &format!("[{batch},")));
        let flags = "--mean 0 --std 1 --batch-size 4 --epochs 1 -o -";
        let file = sandbox.run(&format!("{MY_PROGRAM} {flags}")).exits(0).0.stdout;
        let tensors = safetensors::SafeTensors::deserialize(&file).unwrap().tensors();
        let (_, means) = tensors.iter().find(|(name, _)| name.ends_with("running_mean")).unwrap();
        let mut means: Vec<f32> = bytemuck::pod_collect_to_vec(means.data());
        means.sort_by(f32::total_cmp);
        assert!(means.iter().zip(expected).all(|(x, y)| (x - y).abs() < 1e-6), "{means:?}");
    }
}

#[test]
fn labels_that_do_not_fit_the_classes_get_a_warning() {
    let sandbox = Sandbox::with_data();
    let mut model = sandbox.run(&format!("{QUICK} -o -")).exits(0).0.stdout;
    let last = br#",\"9\""#;
    let at = model.windows(last.len()).position(|it| it == last).unwrap();
    model[at..][..last.len()].fill(b' ');
    let ran = sandbox.pipe("train - --dataset mnist --data-dir data", &model);
    ran.exits(0).says("9 labels for 10 classes");
}

#[test]
fn a_final_softmax_is_not_applied_twice() {
    let sandbox = Sandbox::with_data();
    let [plain, with_softmax] = ["linear(x, w)", "softmax(linear(x, w))"].map(|result| {
        sandbox
            .pipe("train - --dataset mnist --data-dir data --json", program(result).as_bytes())
            .json()
    });
    assert_eq!(plain["metrics"], with_softmax["metrics"]);
}

#[test]
fn training_goes_on_from_a_model_and_leaves_it_alone() {
    let sandbox = Sandbox::with_data();
    let first = sandbox.run(&format!("{QUICK} --json")).json();
    let model = sandbox.read("mnist.safetensors");
    let second =
        sandbox.run("train mnist.safetensors --dataset mnist --data-dir data --json").json();
    assert!(second["epochs"][0]["loss"].as_f64() < first["epochs"][1]["loss"].as_f64());
    assert_eq!(second["output"], "mnist.new.safetensors");
    assert!(sandbox.read("mnist.safetensors") == model);
}

#[test]
fn idx_files_may_have_any_size_and_classes() {
    let sandbox = Sandbox::new();
    let classes: Vec<u8> = (0..300).map(|sample| (sample % 3) as u8).collect();
    let band = |class: u8| (0..15 * 13).map(move |pixel| if pixel / 65 == class { 200 } else { 9 });
    let pixels: Vec<u8> = classes.iter().copied().flat_map(band).collect();
    for names in IDX_NAMES.chunks(2) {
        sandbox.write(names[0], idx(&[300, 15, 13], &pixels));
        sandbox.write(names[1], idx(&[300], &classes));
    }
    for network in ["mlp", "cnn", "digits"] {
        let arguments = format!("train {network} --dataset mnist --data-dir . --epochs 10 --json");
        assert_eq!(accuracy(&sandbox.run(&arguments).json()), 1.0, "{network}");
    }
}

#[test]
fn a_loss_that_is_not_a_number_stops_the_run_and_suggests_a_cause() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("{QUICK} --optimizer sgd --lr 1e12")).exits(1).says("try --lr");
    sandbox.run(&format!("{QUICK} --optimizer sgd --std 1e-30")).exits(1).says("a --std");
    let broken = program("log(linear(x, w))");
    let ran = sandbox.pipe("train - --dataset mnist --data-dir data", broken.as_bytes());
    ran.exits(1).says("NaN at step 1").says("a log");
    assert_eq!(sandbox.files(), ["data"]);
}

#[test]
fn a_model_that_learns_nothing_gets_a_warning_even_when_quiet() {
    let ran = Sandbox::with_data().run(&format!("{QUICK} --lr 1e-12 --quiet --json"));
    assert_eq!(ran.says("guessing").json()["warnings"].as_array().unwrap().len(), 1);
}

fn trained(sandbox: &Sandbox, flags: &str, name: &str) -> Vec<f32> {
    saved(&sandbox.run(&format!("{QUICK} {flags} -o -")).exits(0).0.stdout, name).1
}

fn largest_gap(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn accumulated_batches_make_the_update_of_one_large_batch() {
    let sandbox = Sandbox::with_data();
    let [whole, parts, apart] =
        ["--batch-size 96", "--batch-size 32 --accumulate 3", "--batch-size 32"].map(|it| {
            trained(
                &sandbox,
                &format!("--optimizer sgd --lr 0.1 --momentum 0.5 --clip 1 --schedule cosine {it}"),
                "head.weight",
            )
        });
    assert!(largest_gap(&whole, &parts) < 1e-5 && largest_gap(&whole, &apart) > 1e-3);
}

#[test]
fn the_running_average_weighs_each_update_by_its_age() {
    let sandbox = Sandbox::with_data();
    let [first, second, average] = ["--epochs 1", "--epochs 2", "--epochs 2 --ema 0.5"].map(|it| {
        trained(&sandbox, &format!("--batch-size 1000 --validation 0.1 {it}"), "head.weight")
    });
    let expected = Vec::from_iter(first.iter().zip(&second).map(|(a, b)| (a + 2.0 * b) / 3.0));
    assert!(largest_gap(&average, &expected) < 1e-6 && largest_gap(&average, &second) > 1e-4);
}

#[test]
fn frozen_parameters_stay_as_they_are() {
    let sandbox = Sandbox::with_data();
    let after = |epochs, name| {
        trained(&sandbox, &format!("--freeze hidden.* --weight-decay 0.1 --epochs {epochs}"), name)
    };
    assert!(
        after(1, "hidden.weight") == after(2, "hidden.weight")
            && after(1, "head.weight") != after(2, "head.weight")
    );
    sandbox.run(&format!("{QUICK} --freeze *")).exits(1).says("not frozen");
    sandbox.run(&format!("{QUICK} --freeze hiden.weight")).exits(1).says("\"hidden.weight\"");
}

#[test]
fn patience_ends_the_run_with_its_best_epoch() {
    let sandbox = Sandbox::with_data();
    let report =
        sandbox.run(&format!("{QUICK} --lr 0.02 --epochs 99 --patience 2 -o best --json")).json();
    let losses = report["epochs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["validation"]["loss"].as_f64().unwrap());
    let losses = Vec::from_iter(losses);
    let best = losses.len() - 2;
    assert!(losses.len() < 99 && losses.iter().all(|&it| it >= losses[best - 1] * 0.9999));
    let expected =
        trained(&sandbox, &format!("--lr 0.02 --epochs {best} --validation 0.1"), "head.weight");
    assert_eq!(saved(&sandbox.read("best"), "head.weight").1, expected);
    sandbox.run(&format!("{QUICK} --patience 2 --validation 0")).exits(2).says("--validation");
}

#[test]
fn a_flag_that_would_do_nothing_is_refused() {
    let sandbox = Sandbox::with_data();
    for flags in [
        "--gamma 0.5",
        "--schedule one-cycle --warmup 5",
        "--nesterov",
        "--schedule linear --min-lr 1",
    ] {
        sandbox.run(&format!("{QUICK} {flags}")).exits(2);
    }
}
