//! Learning from folders of images and from the sets that are downloaded.

use std::net::TcpListener;

use image::{Rgb, RgbImage};
use serde_json::json;

use crate::models::saved;
use crate::sandbox::{Ran, Sandbox, test_digits};

/// Stripes that run across or down, in any size and colour.
fn stripes(sandbox: &Sandbox, folder: &str, count: u32) {
    for (class, index) in
        ["across", "down"].into_iter().flat_map(|class| (0..count).map(move |it| (class, it)))
    {
        let shade = |x: u32, y: u32| {
            (if class == "down" { x } else { y } / (6 + index % 4) % 2 * 150) as u8
        };
        let picture = RgbImage::from_fn(70 + index, 90 - index, |x, y| {
            Rgb([shade(x, y), (index * 4) as u8, shade(x, y) / 2])
        });
        picture
            .save(
                sandbox.path(&format!(
                    "{folder}/{class}/{index}.{}",
                    ["png", "jpg"][index as usize % 2]
                )),
            )
            .unwrap();
    }
}

#[test]
fn a_folder_is_learnt_without_its_bad_files() {
    let sandbox = Sandbox::new();
    stripes(&sandbox, "photos", 20);
    sandbox.write("photos/down/cut.png", b"\x89PNG\r\n\x1a\n");
    let train = "train --dataset photos/ --resize 24x24 --epochs 8 --batch-size 6";
    let report =
        sandbox.run(&format!("{train} --json")).says("cut.png").says("flips, crops").json();
    assert_eq!(
        (&report["labels"], &report["metrics"]["confusion"]),
        (&json!(["across", "down"]), &json!([[2, 0], [0, 2]]))
    );
    assert!(
        sandbox.run("infer photos.safetensors photos/down/3.jpg").stdout().contains("\tdown\t")
    );
    let [again, plain] = ["", "--augment none"]
        .map(|it| sandbox.run(&format!("{train} -o - {it}")).exits(0).0.stdout);
    assert!(
        again == sandbox.read("photos.safetensors")
            && saved(&again, "head.weight") != saved(&plain, "head.weight")
    );

    std::fs::remove_dir_all(sandbox.path("photos/across")).unwrap();
    assert_eq!(
        sandbox.run("infer photos.safetensors --dataset photos --json").json()["metrics"]["confusion"],
        json!([[0, 0], [0, 20]])
    );
    sandbox.run("train --dataset photos").exits(1).says("nothing to learn");
    sandbox.run("train --dataset photos/down").exits(1).says("subfolder");
}

#[test]
fn a_folder_may_have_its_own_test_part() {
    let sandbox = Sandbox::new();
    stripes(&sandbox, "set/train", 6);
    stripes(&sandbox, "set/val", 2);
    let report = sandbox.run("train mlp --dataset set --json").json();
    assert_eq!(
        (&report["labels"][0], &report["metrics"]["split"], &report["metrics"]["samples"]),
        (&json!("across"), &json!("test"), &json!(4))
    );
    sandbox.write("set/train/down/cut.png", &sandbox.read("set/train/down/0.png")[..60]);
    sandbox.write("set/val/down/phone.heic", [0; 64]);
    let small = sandbox.run("quantize set.safetensors --calibrate set --json");
    let small = small.says("cut.png: ").says("phone.heic: ").json();
    // Four of the twelve to train on are in the test part too.
    assert_eq!(["calibration", "comparison"].map(|it| &small[it]["samples"]), [8, 4]);
    assert!(small["calibration"]["on"].as_str().unwrap().ends_with("train"));
    assert!(small["comparison"]["on"].as_str().unwrap().ends_with("val"));
    assert!(small["comparison"]["accuracy_before"].is_number());
    stripes(&sandbox, "many", 20);
    (0..20).for_each(|it| sandbox.write(&format!("many/down/{it}.heic"), [it; 64]));
    let some = sandbox.run("quantize set.safetensors --calibrate many --samples 10 -f --json");
    assert_eq!(some.json()["calibration"]["samples"], 10);
    for seed in 0..6 {
        let few = sandbox
            .run(&format!("quantize set.safetensors --calibrate set/val --seed {seed} -f --json"));
        assert_eq!(few.json()["calibration"]["samples"], 3);
    }
}

#[test]
fn other_classes_get_a_new_last_layer_which_is_never_frozen() {
    let sandbox = Sandbox::with_model();
    for (index, (picture, digit)) in
        test_digits(200).into_iter().enumerate().filter(|it| ["1", "4", "7"].contains(&&*it.1.1))
    {
        picture.save(sandbox.path(&format!("known/{digit}/{index}.png"))).unwrap();
        picture.save(sandbox.path(&format!("other/is {digit}/{index}.png"))).unwrap();
    }
    sandbox.run("convert mnist.safetensors mnist.onnx").exits(0);
    let report = sandbox
        .run("train mnist.onnx --dataset other --freeze * --batch-size 8 --json")
        .says("3 outputs in place of 10")
        .json();
    assert!(report["output"] == "other.onnx" && report["metrics"]["accuracy"] == 1.0, "{report}");
    sandbox.run("convert other.onnx other.safetensors").exits(0);
    let (before, after) = (sandbox.read("mnist.safetensors"), sandbox.read("other.safetensors"));
    assert!(
        saved(&before, "hidden.weight") == saved(&after, "hidden.weight")
            && saved(&after, "head.weight").1.len() == 3 * 128
    );
    assert!(sandbox.run("infer other.onnx seven.png").stdout().contains("\tis 7\t"));
    let [slow, usual] = ["0.0001", "0.001"].map(|rate| {
        let flags = format!("--freeze * --optimizer sgd --epochs 1 --lr {rate} -o {rate}.onnx");
        sandbox.run(&format!("train mnist.onnx --dataset other {flags} --json")).json()
    });
    let [slow, usual] = [slow, usual].map(|it| it["metrics"]["loss"].as_f64().unwrap());
    assert!((slow - usual).abs() < 1e-5 && usual < 3_f64.ln() - 1e-3, "{slow} and {usual}");
    assert_eq!(
        sandbox.run("train mnist.onnx --dataset known --json").json()["labels"]
            .as_array()
            .unwrap()
            .len(),
        10
    );
}

#[test]
fn cifar_is_read_packed_or_not() {
    let (sandbox, mut archive) = (Sandbox::new(), tar::Builder::new(Vec::new()));
    let records = Vec::from_iter((0..20_u8).flat_map(|it| {
        [vec![it % 10], vec![it % 10 * 25; 1024], vec![0; 1024], vec![255; 1024]].concat()
    }));
    for name in [
        "data_batch_1",
        "data_batch_2",
        "data_batch_3",
        "data_batch_4",
        "data_batch_5",
        "test_batch",
    ] {
        sandbox.write(&format!("loose/cifar-10-batches-bin/{name}.bin"), &records);
    }
    archive.append_dir_all(".", sandbox.path("loose")).unwrap();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packed, &archive.into_inner().unwrap()).unwrap();
    sandbox.write("packed/cifar-10-binary.tar.gz", packed.finish().unwrap());
    let [loose, packed] = ["loose", "packed"].map(|it| {
        sandbox
            .run(&format!("train mlp --dataset cifar10 --data-dir {it} -o -"))
            .says("100 images")
            .0
            .stdout
    });
    assert!(loose == packed);
    let card = sandbox.pipe("inspect - --json", &loose).json();
    assert_eq!(
        (&card["preprocessing"]["mean"], &card["labels"][9]),
        (&json!([0.4412, 0.0, 1.0]), &json!("truck"))
    );
}

#[test]
fn a_download_that_fails_says_where_to_put_the_files() {
    let (sandbox, server) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || server.incoming().for_each(drop));
    let ran = sandbox
        .command("train --dataset cifar10")
        .envs([("SHREW_DATA_URL", &*url), ("SHREW_CACHE", "cache"), ("NO_PROXY", "*")])
        .output();
    Ran(ran.unwrap())
        .exits(1)
        .says("trying again")
        .says("Put cifar-10-binary.tar.gz in cache")
        .says("--data-dir");
    assert_eq!(std::fs::read_dir(sandbox.path("cache/cifar10")).unwrap().count(), 0);
}
