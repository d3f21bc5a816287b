//! Learning from CSV files, and answering for their rows.

use serde_json::json;

use crate::sandbox::{Sandbox, assert_same_metrics};

/// The kind depends on both measures together, and the price on the size and the colour.
fn table(rows: std::ops::Range<usize>) -> String {
    let lines = rows.map(|row| {
        let [size, weight] = [0.618_034, 0.414_214].map(|it: f64| (row as f64 * it).fract() - 0.5);
        let (colour, kind) =
            (["red", "green", "=cmd()"][row % 3], if size * weight > 0.0 { "odd" } else { "even" });
        let price = 1000.0 + 200.0 * size + 50.0 * (row % 3) as f64;
        format!(
            "{row},{:.2},{:.5},{colour},{price:.1},{kind}\n",
            5000.0 + 1000.0 * size,
            weight / 10.0
        )
    });
    "id,size,weight,colour,price,kind\n".to_owned() + &String::from_iter(lines)
}

fn with_tables() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("shop.csv", table(0..400));
    sandbox.write("new.csv", table(400..500));
    sandbox
}

#[test]
fn the_default_learns_an_interaction_and_answers_by_the_names_of_columns() {
    let sandbox = with_tables();
    let report =
        sandbox.run("train --dataset shop.csv --json").says("\"kind\"").says("\"id\"").json();
    assert_eq!(
        (&report["output"], &report["metrics"]["split"], &report["metrics"]["samples"]),
        (&json!("shop.safetensors"), &json!("validation"), &json!(40))
    );
    let scored = sandbox.run("infer shop.safetensors --dataset new.csv --json").json();
    assert!(scored["metrics"]["accuracy"].as_f64() > Some(0.9), "{scored}");

    let reordered = String::from_iter(table(400..500).lines().map(|line| {
        let cells = Vec::from_iter(line.split(',').map(|it| it.replace('.', ",")));
        format!("{};{};x;{};{}\r\n", cells[4], cells[3], cells[2], cells[1])
    }));
    let plain = sandbox.run("infer shop.safetensors new.csv").exits(0);
    assert_eq!(
        sandbox.pipe("infer shop.safetensors -", reordered.as_bytes()).exits(0).stdout(),
        plain.stdout()
    );
    assert!(plain.stdout().lines().count() == 100 && plain.stdout().starts_with("1\t"));
    for format in ["onnx", "hrry"] {
        sandbox.run(&format!("convert shop.safetensors shop.{format}")).exits(0);
        assert_same_metrics(
            &scored,
            &sandbox.run(&format!("infer shop.{format} --dataset new.csv --json")).json(),
        );
    }
    let quantized = sandbox
        .run("quantize shop.safetensors --calibrate shop.csv --dataset new.csv --json")
        .json();
    assert_eq!(quantized["comparison"]["accuracy_before"], scored["metrics"]["accuracy"]);
}

#[test]
fn numbers_come_back_in_their_own_units_and_no_text_becomes_a_formula() {
    let sandbox = with_tables();
    let report = sandbox.run("train --dataset shop.csv --target price --ignore kind --json").json();
    assert!(
        report["metrics"]["r2"].as_f64() > Some(0.99)
            && report["metrics"]["mae"].as_f64() < Some(5.0),
        "{report}"
    );
    sandbox.run("infer shop.safetensors new.csv -o answers.csv").exits(0);
    let text = String::from_utf8(sandbox.read("answers.csv")).unwrap();
    assert!(
        text.starts_with("id,size,weight,colour,price,kind,predicted_price\n")
            && !text.contains(",=")
            && text.contains(",-0.0")
    );
    for cells in text.lines().skip(1).map(|it| Vec::from_iter(it.split(','))) {
        assert!(
            (cells[4].parse::<f64>().unwrap() - cells[6].parse::<f64>().unwrap()).abs() < 15.0,
            "{cells:?}"
        );
    }
}

#[test]
fn every_loss_learns() {
    let sandbox = with_tables();
    for (target, metric, losses) in [
        ("kind", "accuracy", &["cross-entropy", "nll", "bce", "bce-with-logits"][..]),
        ("price,size", "r2", &["mse", "l1", "smooth-l1"]),
    ] {
        for loss in losses {
            let report = sandbox
                .run(&format!(
                    "train --dataset shop.csv --target {target} --loss {loss} --epochs 60 --json"
                ))
                .json();
            assert!(
                report["metrics"][metric].as_f64()
                    > Some(0.5 + 0.3 * f64::from(metric == "accuracy")),
                "{loss}: {report}"
            );
        }
    }
}

#[test]
fn one_score_serves_two_classes() {
    let sandbox = with_tables();
    for result in ["linear(hidden, b)", "sigmoid(linear(hidden, b))"] {
        let program = format!(
            "@graph Net(x: Tensor<[N, F], f32>) {{ param a: Tensor<[32, F], f32> {{ init: \"xavier_uniform\"; }};
            param b: Tensor<[1, 32], f32>; node hidden {{ op: relu(linear(x, a)); }}; output {result}; }}"
        );
        sandbox
            .pipe("train - --dataset shop.csv --epochs 50 --lr 0.02 -fo m", program.as_bytes())
            .exits(0);
        let accuracy =
            sandbox.run("infer m --dataset new.csv --json").json()["metrics"]["accuracy"]
                .as_f64()
                .unwrap();
        let (answers, truth) =
            (sandbox.run("infer m new.csv --json").json_lines(), table(400..500));
        let right = answers
            .iter()
            .zip(truth.lines().skip(1))
            .filter(|(it, line)| line.ends_with(it["top"][0]["label"].as_str().unwrap()));
        assert!(
            accuracy > 0.85 && right.count() as f64 / 100.0 == accuracy,
            "{result}: {accuracy}"
        );
    }
}

#[test]
fn a_bad_row_or_column_is_named_and_the_other_rows_are_answered() {
    let sandbox = with_tables();
    sandbox.run("train --dataset shop.csv --epochs 1").exits(0);
    let rows = b"size,weight,colour,price\n5000,0.01,pink,\nbig,0.01,red,3\n4900,0,red,3\n";
    let ran = sandbox
        .pipe("infer shop.safetensors - --json", rows)
        .exits(1)
        .says("line 3, column \"size\"")
        .says("\"pink\"");
    assert!(ran.json_lines().iter().map(|it| it.get("top").is_some()).eq([true, false, true]));
    sandbox
        .pipe("infer shop.safetensors -", b"size,wieght,colour,price\n1,2,red,4\n")
        .exits(1)
        .says("no column \"weight\"");
    sandbox.run("infer shop.safetensors .").exits(1).says("is a folder");
    sandbox.run("infer shop.safetensors new.csv -o a.xlsx").exits(2).says("as csv");
    sandbox.run("train --dataset shop.csv --target knd").exits(1).says("it has \"kind\"");
    sandbox.run("train cnn --dataset shop.csv").exits(2).says("not a network for a table");
    sandbox.run("train --dataset shop.csv --augment").exits(2).says("for images");
    sandbox.run("train --dataset shop.csv -fo shop.csv --to safetensors").exits(1).says("input");
}

#[test]
fn f16_skips_the_updates_that_overflow_and_resumes_with_its_scale() {
    let sandbox = with_tables();
    // The first gradients are above 1, which the first scale takes past the largest f16.
    let train = "train --dataset shop.csv --target price --batch-size 2 --schedule constant --precision f16";
    let report = sandbox.run(&format!("{train} --epochs 2 -o whole --json")).json();
    assert!(report["metrics"]["r2"].as_f64() > Some(0.9), "{report}");
    sandbox.run(&format!("{train} --epochs 1 --checkpoint c")).exits(0);
    assert!(
        crate::models::saved(&sandbox.read("c"), "__shrew__.checkpoint.scale.loss").1[0] < 65536.0
    );
    sandbox.run("train --dataset shop.csv --resume c --epochs 2 -o parts").exits(0);
    assert!(sandbox.read("parts") == sandbox.read("whole"));
}

#[test]
#[cfg(not(feature = "mpi"))]
fn without_mpi_it_refuses_to_be_one_of_several() {
    let sandbox = with_tables();
    let ran = sandbox.command("train --dataset shop.csv").env("OMPI_COMM_WORLD_SIZE", "2").output();
    crate::sandbox::Ran(ran.unwrap()).exits(1).says("--features mpi");
}

#[test]
fn a_class_is_one_however_it_is_typed() {
    let sandbox = Sandbox::new();
    let write = |name, classes: [&str; 8]| {
        let rows = (0..40).map(|row| format!("{}.5,{}\n", row % 8, classes[row % 8]));
        sandbox.write(name, format!("x,kind\n{}9.5,odd.\n", String::from_iter(rows)));
    };
    write("clean.csv", ["Café", "Café", "Café", "Café", "Café", "a", "A", "odd"]);
    write("typed.csv", ["Café", "CAFÉ", "Cafe\u{301}", "Ｃａｆé", "Café", "a", "A", "odd"]);
    let [clean, typed] = ["clean", "typed"].map(|it| {
        let ran = sandbox.run(&format!("train --dataset {it}.csv --epochs 2 --json"));
        ran.says("mistyped: \"odd.\"").json()
    });
    assert_eq!(typed["labels"].as_array().unwrap().len(), 5);
    assert!(clean["labels"] == typed["labels"] && clean["metrics"] == typed["metrics"]);
    write("loud.csv", ["CAFÉ", "CAFÉ", "CAFÉ", "CAFÉ", "CAFÉ", "a", "A", "ODD"]);
    let [clean, loud] = ["clean", "loud"].map(|it| {
        sandbox.run(&format!("infer clean.safetensors --dataset {it}.csv --json")).json()
    });
    assert_eq!(clean["metrics"], loud["metrics"]);
}

#[test]
fn a_trained_model_heeds_or_refuses_the_flags_of_tables() {
    let sandbox = Sandbox::new();
    for (name, least) in [("stars.csv", 1), ("shifted.csv", 0)] {
        let rows = (0..60).map(|row| {
            format!("{},{row}.5,{}\n", ["1", "2", "2", "1", "1", "3+"][row % 6], least + row % 3)
        });
        sandbox.write(name, format!("children,age,stars\n{}", String::from_iter(rows)));
    }
    sandbox.run("train --dataset stars.csv").exits(1).says("--categorical");
    sandbox.run("train --dataset stars.csv --categorical children --epochs 1 -o m").exits(0);
    sandbox.run("infer m --dataset shifted.csv").exits(1).says("no class \"0\"");
    sandbox.run("train m --dataset stars.csv --ignore age").exits(1).says("train a new one");
    let report = sandbox.run("train m --dataset stars.csv --loss mse --epochs 1 --json").json();
    assert!(report["metrics"]["mae"].is_number(), "{report}");
}

#[test]
fn quantizing_needs_no_target() {
    let sandbox = with_tables();
    sandbox.run("train --dataset shop.csv --epochs 5").exits(0);
    let cut = |line: &str| format!("{}\n", line.rsplit_once(',').unwrap().0);
    sandbox.write("bare.csv", String::from_iter(table(0..400).lines().map(cut)));
    let [whole, bare] = ["shop", "bare"].map(|it| {
        sandbox
            .run(&format!("quantize shop.safetensors --calibrate {it}.csv -o {it}.hrry --json"))
            .json()
    });
    assert!(
        whole["comparison"]["accuracy_before"].is_number()
            && bare["comparison"]["accuracy_before"].is_null()
    );
    assert_eq!(["calibration", "comparison"].map(|it| &bare[it]["samples"]), [320, 80]);
    assert!(bare["warnings"].to_string().contains("bare.csv gives no accuracy: it has no column"));
}

#[test]
fn a_handful_of_rows_to_validate_on_gets_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.write("few.csv", table(0..40));
    let train = "train --dataset few.csv --epochs 1";
    sandbox.run(train).exits(0).says("only 4 rows, so its score means little");
    for share in [0.0, 0.25] {
        let ran = sandbox.run(&format!("{train} --validation {share}")).exits(0);
        assert!(!ran.stderr().contains("means little"));
    }
}

#[test]
fn many_dates_are_left_out_unless_they_are_asked_for() {
    let sandbox = Sandbox::new();
    let rows =
        (0..200).map(|at| format!("2031-0{}-{},{at}.5,{}\n", 1 + at % 5, 10 + at % 9, at % 2));
    sandbox.write("t.csv", "day,size,kind\n".to_owned() + &String::from_iter(rows));
    let width = |flags: &str| {
        sandbox.run(&format!("train --dataset t.csv --epochs 1 -fo m {flags}")).exits(0);
        sandbox.run("inspect m --json").json()["inputs"][0]["shape"][1].clone()
    };
    assert_eq!([width(""), width("--categorical day")], [1, 1 + 45]);
    let versions = String::from_utf8(sandbox.read("t.csv")).unwrap().replace("2031-0", "1.");
    sandbox.write("t.csv", versions.replace('-', "."));
    assert_eq!(width(""), 1 + 45);
}
