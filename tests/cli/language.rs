//! Every command on a language model, and on the files that are made from it.

use std::fs;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, project_file};
use crate::tiny::{LANGUAGE_MODELS, STORY, TEXTS, assert_ends_like, expected};

#[test]
fn every_format_holds_the_whole_model() {
    let sandbox = Sandbox::with_tiny(&LANGUAGE_MODELS);
    for case in LANGUAGE_MODELS {
        // llama.cpp has no window for the two that slide one.
        let is_ggml = !["gpt2", "mistral", "qwen2"].contains(&case);
        for extension in
            ["safetensors", "hrry", "onnx", "gguf"].into_iter().take(if is_ggml { 4 } else { 3 })
        {
            let file = format!("{case}.{extension}");
            sandbox.run(&format!("convert {case} {file}")).exits(0);
            assert_eq!(sandbox.chat(&file)["tokens"], expected(case)["chat"], "{file}");
        }
    }
    assert_ends_like(
        &sandbox.logits("llama3.gguf", "llama3"),
        &expected("llama3")["logits"],
        1e-4,
        "gguf",
    );
    sandbox.run("convert gpt2 gpt2.gguf").exits(2).says("Llama family");
    sandbox.run("convert mistral mistral.gguf").exits(0).says("context becomes 9 tokens");
    // Through another format and back, a GGUF file keeps its tensors.
    sandbox.run("convert llama.gguf between.safetensors").exits(0);
    sandbox.run("convert between.safetensors back.gguf").exits(0);
    sandbox.run("inspect back.gguf --diff llama.gguf --tolerance 0").exits(0);
}

#[test]
fn gguf_keeps_a_tokenizer_of_letters_and_qwen_s_biases() {
    let sandbox = Sandbox::with_tiny(&["mistral", "qwen2"]);
    sandbox.write("story.txt", format!("{STORY} ☃"));
    for case in ["mistral", "qwen2"] {
        sandbox.edit(&format!("{case}/config.json"), |it| it["sliding_window"] = Value::Null);
        sandbox.run(&format!("convert {case} {case}.gguf")).exits(0);
        let [own, written] = ["", ".gguf"].map(|end| {
            let scores =
                sandbox.run(&format!("infer {case}{end} --dataset story.txt --json")).json();
            (
                sandbox.chat(&format!("{case}{end}"))["text"].take(),
                scores["metrics"]["loss"].as_f64().unwrap(),
            )
        });
        assert!(own.0 == written.0 && (own.1 - written.1).abs() < 1e-4, "{own:?} {written:?}");
    }
}

#[test]
fn quantizing_gives_one_file_and_gguf_rounds_no_further() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    sandbox.write(
        "notes.txt",
        Vec::from_iter((0..40).map(|it| format!("{it}: {}\n", &STORY[it..]))).concat(),
    );
    let report = sandbox.run("quantize --int4 llama --calibrate notes.txt --json").json();
    let plain = sandbox
        .run("quantize --int4 llama --no-calibration --dataset notes.txt -o plain.gguf --json")
        .json();
    let own = sandbox.run("quantize --int4 llama --dataset notes.txt -o own.gguf --json").json();
    assert!(own["calibration"]["on"] == "text that it wrote" && plain["calibration"].is_null());
    let [calibrated, plain, own] =
        [&report, &plain, &own].map(|it| it["comparison"]["kl"].as_f64().unwrap());
    assert!(calibrated < own && own < plain, "{calibrated} {own} {plain}");
    sandbox.run("quantize --int8 llama --no-calibration -o bytes.gguf").exits(0);
    sandbox.run("quantize --scheme nf4 llama -o odd.gguf").exits(2).says("Q4_0");

    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    sandbox.run("convert llama.int4.safetensors same.gguf").exits(0);
    let types = |file: &str| {
        let tensors = sandbox.run(&format!("inspect {file} --json")).json()["tensors"].take();
        std::collections::BTreeSet::from_iter(
            tensors.as_array().unwrap().iter().map(|it| it["dtype"].as_str().unwrap().to_owned()),
        )
    };
    assert!(
        types("same.gguf").iter().eq(["Q4_0", "Q8_0", "f32"])
            && types("bytes.gguf").iter().eq(["Q8_0", "f32"])
    );
    for (file, name) in [
        ("llama.int4.safetensors", "model.layers.1.mlp.up_proj.weight"),
        ("same.gguf", "blk.1.ffn_up.weight"),
    ] {
        sandbox.run(&format!("convert {file} {name}.npy --only {name} --dtype f32")).exits(0);
    }
    assert_eq!(
        sandbox.read("model.layers.1.mlp.up_proj.weight.npy"),
        sandbox.read("blk.1.ffn_up.weight.npy")
    );
    assert_eq!(
        sandbox.chat("same.gguf")["tokens"],
        sandbox.chat("llama.int4.safetensors")["tokens"]
    );
    sandbox.run("quantize --int4 same.gguf").exits(1).says("quantized already");
}

#[test]
fn the_manual_s_family_runs_and_its_folder_is_quantized_whole() {
    let (sandbox, manual) = (
        Sandbox::with_tiny(&["llama"]),
        fs::read_to_string(project_file("docs/extending.md")).unwrap(),
    );
    let program = manual.split("```text\n").nth(1).unwrap().split("```").next().unwrap();
    sandbox.write("own/model.sw", program);
    sandbox.run("convert llama/model.safetensors own/model.safetensors --only *embed* --rename model.embed_tokens=embed").exits(0);
    sandbox.write("own/config.json", r#"{"model_type": "bigram", "vocab_size": 352}"#);
    sandbox.write("own/tokenizer.json", sandbox.read("llama/tokenizer.json"));
    sandbox.run("quantize own").exits(0);
    sandbox.run("infer own.int8.safetensors --prompt the --max-tokens 2").exits(0);

    let mut bare = sandbox.command("quantize --no-calibration");
    assert!(bare.current_dir(sandbox.path("llama")).output().unwrap().status.success());
    sandbox.run("infer llama/llama.int8.safetensors --prompt the --max-tokens 2").exits(0);
    sandbox.run("infer someone/model --prompt the").exits(1).says("hf:someone/model");
}

#[test]
fn a_language_model_of_version_1_still_chats() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "old",
        fs::read(project_file("tests/fixtures/version-1-llama.safetensors")).unwrap(),
    );
    assert_eq!(sandbox.chat("old")["tokens"], expected("llama")["chat"]);
}

#[test]
fn writing_stops_where_it_is_told_to() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    let run = |flags: &[&str]| {
        sandbox.run_with("infer llama --raw --prompt shrew --max-tokens 40 --seed 3", flags)
    };
    let whole = run(&["--json"]).json();
    let (text, tokens) = (whole["text"].as_str().unwrap(), whole["tokens"].as_array().unwrap());
    assert!(whole["stop"] == "max-tokens" && whole["tokens_per_second"].as_f64() > Some(0.0));
    assert_eq!(run(&["--json"]).json()["tokens"], whole["tokens"]);

    let start = text.char_indices().skip(12).find(|it| it.1.is_ascii_alphabetic()).unwrap().0;
    let stop = String::from_iter(text[start..].chars().take_while(|&it| it != '\0').take(4));
    let cut = run(&["--json", "--stop", &stop]).json();
    assert!(cut["stop"] == "text" && cut["text"] == text[..text.find(&stop).unwrap()], "{cut}");
    assert!(
        !run(&[]).exits(0).stdout().contains(|it: char| it.is_control() && !"\n\t".contains(it))
    );

    let place = (5..40).find(|&it| !tokens[..it].contains(&tokens[it])).unwrap();
    sandbox
        .edit("llama/generation_config.json", |it| it["eos_token_id"] = json!([2, tokens[place]]));
    let ended = run(&["--json"]).json();
    assert!(ended["stop"] == "token" && ended["tokens"] == json!(tokens[..=place]), "{ended}");
}

#[test]
fn tract_writes_the_same_without_a_cache() {
    let sandbox = Sandbox::with_tiny(&["gpt2", "llama", "mistral", "mean"]);
    sandbox.run_with("infer mean --verify --text", &[TEXTS[1]]).exits(0).says("agree");
    for case in ["gpt2", "llama", "mistral"] {
        assert_eq!(
            sandbox.chat(&format!("{case} --engine tract"))["tokens"],
            expected(case)["chat"]
        );
    }
}

#[test]
fn perplexity_counts_every_token_of_a_text() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    sandbox.write("story.txt", STORY);
    let count = expected("llama")["ids"].as_array().unwrap().len() - 1;
    let scores = sandbox
        .run(&format!("infer llama --dataset story.txt --context {} --json", count - 1))
        .json();
    assert_eq!(scores["metrics"]["samples"], 2);
    assert!(sandbox.run("infer llama --dataset story.txt").exits(0).stdout().contains("per token"));
    sandbox.run("infer llama --dataset story.txt --context 129").exits(2).says("at most 128");
}

#[test]
fn the_prompt_and_decoding_are_measured_apart() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    let entry = &sandbox
        .run("bench llama --prompt-tokens 20 --new-tokens 4 --runs 2 --json")
        .json()["results"][0];
    assert!(
        entry["prompt_tokens"] == 20
            && entry["new_tokens"] == 4
            && entry["tokens_per_second"].is_f64()
    );
    let profile = sandbox.run("profile llama --prompt-tokens 40 --runs 2 --json").json();
    let [reading, writing] =
        [&profile, &profile["decoding"]].map(|it| it["flops"].as_u64().unwrap());
    assert!(profile["phase"] == "prompt" && reading > 10 * writing, "{reading} {writing}");
    assert!(
        sandbox.run("profile llama --dim sequence=8 --runs 1 --json").json()["phase"].is_null()
    );
    sandbox.run("bench llama --prompt-tokens 200").exits(1).says("at most 128");
}

#[test]
fn a_language_model_learns_a_text_and_an_encoder_learns_classes() {
    let sandbox = Sandbox::with_tiny(&["llama", "mean"]);
    sandbox.write("line.txt", format!("{}\n", TEXTS[0]).repeat(80));
    sandbox.run("train llama --dataset line.txt --epochs 12 --lr 0.003 -o tuned.gguf").exits(0);
    let answer = sandbox
        .run_with(
            "infer tuned.gguf --raw --temperature 0 --stop . --json",
            &["--prompt", "The shrew"],
        )
        .json();
    assert_eq!(answer["text"], " eats worms");

    let words = ["worms", "beetles", "spider", "night", "day", "leaves"];
    let rows = (0..72).map(|it| {
        format!(
            "{it},\"{}, {}\",{}\n",
            words[it % 6],
            ["it is", "the", "all", "again"][it / 6 % 4],
            ["food", "other"][it % 6 / 3]
        )
    });
    sandbox.write("notes.csv", format!("id,note,kind\n{}", String::from_iter(rows)));
    sandbox
        .run("train mean --dataset notes.csv --target kind --epochs 15 --lr 0.003")
        .exits(0)
        .says("gets a last layer");
    let answers = sandbox.run("infer notes.safetensors --text beetles --text night").exits(0);
    assert!(
        answers.stdout().starts_with("beetles\tfood\t")
            && answers.stdout().contains("night\tother\t")
    );
    assert_eq!(
        sandbox.run("infer notes.safetensors --dataset notes.csv --json").json()["metrics"]["accuracy"],
        1.0
    );
    sandbox.write("lines.txt", STORY.replace(", ", "\n"));
    assert!(
        sandbox.run("quantize mean --calibrate lines.txt --json").json()["comparison"]["cosine"]
            .as_f64()
            > Some(0.99)
    );
}
