//! Checkpoints, resuming and the log.

use serde_json::Value;

use crate::sandbox::{IDX_NAMES, QUICK, Sandbox};

/// With batch norm and dropout, whose state and random numbers must carry over too.
#[cfg(unix)]
const PROGRAM: &str = "@graph Net(x: Tensor<[N, 784], f32>) {
    param a: Tensor<[32, 784], f32> { init: \"xavier_uniform\"; };
    param b: Tensor<[10, 32], f32> { init: \"xavier_uniform\"; };
    param gain: Tensor<[32], f32> { init: \"ones\"; };
    param shift: Tensor<[32], f32> { init: \"zeros\"; };
    output linear(dropout(relu(batch_norm(linear(x, a), gain, shift)), p: 0.2), b);
}";

#[cfg(unix)]
#[test]
fn a_run_that_is_interrupted_again_and_again_ends_in_the_same_bits() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let sandbox = Sandbox::with_data();
    sandbox.write("my.sw", PROGRAM);
    let train = "train my.sw --dataset mnist --data-dir data --batch-size 7 --accumulate 2 --seed 3 \
        --optimizer radam --ema 0.9 --schedule plateau --warmup 20 --patience 1000000";
    let again = format!("{train} --epochs 1000000 -o parts --checkpoint c --resume c --log log");
    for (signal, status) in [("INT", Some(130)), ("KILL", None), ("TERM", Some(143))] {
        let mut child =
            sandbox.command(&again).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut rows = BufReader::new(child.stdout.take().unwrap());
        rows.read_line(&mut String::new()).unwrap();
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap();
        let ended = child.wait_with_output().unwrap();
        assert_eq!(ended.status.code(), status);
        assert_eq!(
            String::from_utf8_lossy(&ended.stderr).contains("with --resume c"),
            status.is_some()
        );
        assert!(!sandbox.path("parts").exists());
    }
    let logged = || sandbox.read("log").split_inclusive(|&it| it == b'\n').count();
    let epochs = logged() + 5;
    // The checkpoint has all the other settings.
    let last = format!(
        "train --dataset mnist --data-dir data --resume c -o parts --log log --epochs {epochs}"
    );
    sandbox.run(&last).exits(0).says("Going on from c");
    sandbox.run(&format!("{train} --epochs {epochs} -o whole")).exits(0);
    assert!(sandbox.read("parts") == sandbox.read("whole") && logged() == epochs);
}

#[test]
fn a_flag_beats_the_checkpoint_and_the_log_has_every_epoch() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("{QUICK} --epochs 1 --checkpoint c --log log")).exits(0);
    sandbox.run(&format!("{QUICK} --epochs 3 --resume c --log log -o longer")).exits(0);
    sandbox.run(&format!("{QUICK} --epochs 3 -o whole")).exits(0);
    assert!(sandbox.read("longer") == sandbox.read("whole"));
    let log = sandbox.read("log");
    let lines = serde_json::Deserializer::from_slice(&log).into_iter::<Value>().map(Result::unwrap);
    assert!(
        lines
            .map(|it| (it["epoch"].as_u64(), it["lr"].as_f64()))
            .eq([1, 2, 3].map(|it| (Some(it), Some(0.001))))
    );
}

#[test]
fn a_checkpoint_is_a_model_and_is_not_lost_or_misused() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("{QUICK} --checkpoint c -o m")).exits(0);
    sandbox.run(&format!("{QUICK} --seed 1 --log other -o n")).exits(0);
    let before = sandbox.read("c");
    sandbox.run("infer c --dataset mnist --data-dir data").exits(0);
    sandbox.run("convert c plain.safetensors").exits(0).says("only the model");
    assert!(sandbox.read("plain.safetensors") == sandbox.read("m"));
    for (flags, cause) in [
        ("--checkpoint c", "--force"),
        ("--resume c -fo c", "input"),
        ("--resume m", "not a checkpoint"),
        ("--resume m --checkpoint m", "not a checkpoint"),
        ("--resume missing", "missing"),
        ("--resume c --optimizer sgd", "state of Adam"),
        ("--resume c --log m", "--force"),
        ("--resume c --log other", "--force"),
        ("--resume c --patience 2", "--validation 0 --seed 0"),
        ("--resume c --freeze head.*", "another --freeze"),
        ("--checkpoint x --log x", "a name each"),
        #[cfg(unix)]
        ("--checkpoint /dev/null", "takes a file"),
    ] {
        assert!(!sandbox.run(&format!("{QUICK} {flags}")).says(cause).0.status.success());
    }
    let mut pixels = sandbox.read(&format!("data/{}", IDX_NAMES[0]));
    pixels[99] ^= 1;
    sandbox.write(&format!("data/{}", IDX_NAMES[0]), pixels);
    sandbox.run(&format!("{QUICK} --resume c --checkpoint c")).exits(1).says("other data");
    assert!(sandbox.read("c") == before);
}

#[test]
fn patience_that_comes_with_resuming_counts_from_there() {
    let sandbox = Sandbox::with_data();
    sandbox.run(&format!("{QUICK} --lr 0.03 --validation 0.2 --epochs 20 --checkpoint c")).exits(0);
    let ran = sandbox.run(&format!("{QUICK} --resume c --epochs 99 --patience 2 --json"));
    assert!(ran.says("Keeping epoch").json()["epochs"].as_array().unwrap().len() >= 23);
    sandbox.run(&format!("{QUICK} --resume c --checkpoint copy --log log")).exits(0);
    assert!(sandbox.path("copy").exists() && sandbox.path("log").exists());
}
