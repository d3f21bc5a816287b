//! Each mistake gets a message that names its cause, before any training, and leaves no file.

use crate::sandbox::{IDX_NAMES, QUICK, Sandbox, idx};
use crate::train::program;

#[track_caller]
fn assert_refused(sandbox: &Sandbox, arguments: &str, status: i32, cause: &str) {
    let before = sandbox.files();
    let ran = sandbox.run(arguments).exits(status).says(cause);
    assert!(ran.stdout().is_empty() && ran.stderr().contains("error: "), "{}", ran.stderr());
    assert_eq!(sandbox.files(), before);
}

#[test]
fn wrong_flags() {
    let sandbox = Sandbox::with_data();
    for (flags, status, cause) in [
        ("--epochs 0", 2, "from 1 to"),
        ("--lr -1", 2, "above 0"),
        ("--lr nan", 2, "above 0"),
        ("--validation 1", 2, "less than 1"),
        ("--threads 0", 2, "--threads"),
        ("--std 0", 2, "above 0"),
        ("--mean 1,2,3", 2, "one per channel"),
        ("--momentum 0.9", 2, "--optimizer sgd"),
        ("--device gpu", 2, "cuda:N"),
        ("-o net.pt", 2, "name a .safetensors"),
        ("--device cuda:99", 1, "cannot use cuda:99"),
        ("--validation 0.9999", 1, "leaves no sample"),
        ("-o nowhere/net.safetensors", 1, "no folder nowhere"),
        ("-o data", 1, "names a folder"),
    ] {
        assert_refused(&sandbox, &format!("{QUICK} {flags}"), status, cause);
    }
    assert_refused(&sandbox, "train lenet --dataset mnist", 1, "digits, cnn, mlp");
}

#[test]
fn wrong_idx_files() {
    let cut = Sandbox::with_data().read(&format!("data/{}", IDX_NAMES[2]))[..5000].to_vec();
    for (name, content, cause) in [
        (IDX_NAMES[2], cut, IDX_NAMES[2]),
        (IDX_NAMES[0], b"<html>Not found</html>".to_vec(), IDX_NAMES[0]),
        (IDX_NAMES[1], idx(&[3], &[1, 2, 3]), "3 labels"),
        (IDX_NAMES[1], idx(&[1000], &[0; 1000]), "all the labels are 0"),
        (IDX_NAMES[2], idx(&[200, 1, 2], &[0; 400]), "[1, 2]"),
        (IDX_NAMES[3], idx(&[200], &[11; 200]), "data: the test labels go up to 11"),
    ] {
        let sandbox = Sandbox::with_data();
        sandbox.write(&format!("data/{name}"), content);
        assert_refused(&sandbox, QUICK, 1, cause);
    }
}

#[test]
fn wrong_programs() {
    let sandbox = Sandbox::with_data();
    for (text, cause) in [
        (program("linaer(x, w)"), "my.sw:3:20"),
        (program("linear(x, w"), "^"),
        (program("x * w"), "at a batch size of 64: my.sw:3:"),
        (program("x; @assert N < 9"), "my.sw:3:"),
        (program("x"), "nothing to train"),
        (program("sum(linear(x, w))"), "[N, classes]"),
        (program("linear(x, w)").replace("[10,", "[3,"), "3 scores"),
        (program("linear(x, w)").replace("784", "100"), "[N, 784]"),
    ] {
        sandbox.write("my.sw", text);
        assert_refused(&sandbox, "train my.sw --dataset mnist --data-dir data", 1, cause);
    }
}

#[test]
fn a_model_that_holds_nan_is_not_trained() {
    let sandbox = Sandbox::with_model();
    let mut model = sandbox.read("mnist.safetensors");
    *model.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    sandbox.write("nan.safetensors", model);
    assert_refused(&sandbox, "train nan.safetensors --dataset mnist", 1, "nan.safetensors: tensor");
}

#[test]
fn wrong_models() {
    let sandbox = Sandbox::with_model();
    let model = sandbox.read("mnist.safetensors");
    for length in [0, 5, 100, model.len() - 1] {
        sandbox.write("cut.safetensors", &model[..length]);
        assert_refused(&sandbox, "infer cut.safetensors seven.png", 1, "cut.safetensors: ");
    }
    assert_refused(&sandbox, "infer cnn seven.png", 1, "no trained weights");
    assert_refused(&sandbox, "infer seven.png mnist.safetensors", 2, "model first");
    assert_refused(&sandbox, "infer - -", 2, "only once");
    assert_refused(&sandbox, "infer mnist.safetensors", 2, "--dataset");
}
