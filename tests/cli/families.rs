//! Each family against transformers or timm, and repositories that are not what they should be.

use std::fs;

use image::{DynamicImage, RgbImage};
use serde_json::json;

use crate::sandbox::Sandbox;
use crate::tiny::{LANGUAGE_MODELS, STORY, TEXTS, assert_ends_like, expected, noise, numbers};

#[test]
fn language_models_score_and_write_as_in_transformers() {
    let sandbox = Sandbox::with_tiny(&LANGUAGE_MODELS);
    sandbox.write("story.txt", STORY);
    for case in LANGUAGE_MODELS {
        let wanted = expected(case);
        assert_ends_like(&sandbox.logits(case, case), &wanted["logits"], 1e-4, case);
        assert_eq!(sandbox.chat(case)["tokens"], wanted["chat"], "{case}");
        let raw = format!(
            "infer {case} --raw --temperature 0 --max-tokens 20 --repetition-penalty 1.3 --json"
        );
        assert_eq!(
            sandbox.run_with(&raw, &["--prompt", TEXTS[0]]).json()["tokens"],
            wanted["raw"],
            "{case}"
        );
        let found =
            &sandbox.run(&format!("infer {case} --dataset story.txt --json")).json()["metrics"];
        let ratio = found["perplexity"].as_f64().unwrap() / wanted["perplexity"].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-4, "{case}: {found}");
    }
}

#[test]
fn embeddings_are_pooled_as_in_sentence_transformers_whatever_they_are_batched_with() {
    let cases = ["mean", "cls", "max"];
    let sandbox = Sandbox::with_tiny(&cases);
    let order = [1, 0, 2, 0, 1, 1, 0];
    sandbox
        .write("lines.txt", format!("\u{feff}{}\r\n \r\n", order.map(|it| TEXTS[it]).join("\r\n")));
    for case in cases {
        let answers = sandbox
            .run(&format!("infer {case} --lines lines.txt --json -fo all.safetensors"))
            .exits(0)
            .json_lines();
        assert_eq!(answers.len(), order.len());
        for (answer, text) in answers.iter().zip(order) {
            assert_eq!(answer["input"], TEXTS[text]);
            assert_ends_like(
                &numbers(&answer["embedding"]),
                &expected(case)["rows"][text],
                1e-4,
                case,
            );
        }
        assert_ends_like(
            &sandbox.floats("all.safetensors", "embedding"),
            &expected(case)["rows"][0],
            1e-4,
            case,
        );
    }
}

#[test]
fn bert_s_heads_score_as_in_transformers() {
    let sandbox = Sandbox::with_tiny(&["classes", "tags", "masked"]);
    for case in ["classes", "tags", "masked"] {
        assert_ends_like(&sandbox.logits(case, case), &expected(case)["logits"], 1e-4, case);
    }
    let pair = ["--query", TEXTS[0], "--text", TEXTS[1]];
    let answer = sandbox.run_with("infer classes --json -fo pair.safetensors", &pair).json();
    let wanted = &expected("classes")["rows"][1];
    assert_ends_like(&sandbox.floats("pair.safetensors", "logits"), wanted, 1e-4, "a pair");
    let (logits, best) = (numbers(wanted), &answer["top"][0]);
    let index = best["index"].as_u64().unwrap() as usize;
    assert_eq!(best["label"], ["no", "perhaps", "yes"][index]);
    let share = logits[index].exp() / logits.iter().map(|it| it.exp()).sum::<f64>();
    assert!(
        share > 1.0 / 3.0 && (best["score"].as_f64().unwrap() - share).abs() < 1e-4,
        "{answer}"
    );
    let tags = sandbox.run_with("infer tags --json", &pair[2..]).json();
    assert_eq!(tags["tokens"][5]["token"], "naive");
}

#[test]
fn images_are_read_and_classified_as_in_transformers_and_timm() {
    let cases = ["vit", "bottleneck", "basic", "timm"];
    let sandbox = Sandbox::with_tiny(&cases);
    let colours = RgbImage::from_raw(58, 75, noise("picture", 75 * 58 * 3).collect()).unwrap();
    // Both libraries drop the alpha.
    let mut picture = DynamicImage::from(colours).into_rgba8();
    picture.pixels_mut().for_each(|it| it[3] = it[0]);
    picture.save(sandbox.path("picture.png")).unwrap();
    for case in cases {
        sandbox.run(&format!("infer {case} picture.png -fo out.safetensors")).exits(0);
        assert_ends_like(
            &sandbox.floats("out.safetensors", "logits"),
            &expected(case)["picture"],
            2e-5,
            case,
        );
    }
}

#[test]
fn a_text_that_is_too_long_is_never_cut_silently() {
    let sandbox = Sandbox::with_tiny(&["mean", "llama"]);
    sandbox.write("lines.txt", format!("worms\n{STORY}\nleaves\n"));
    let ran = sandbox
        .run("infer mean --lines lines.txt --json -o all.npy")
        .exits(1)
        .says("line 2 has")
        .says("at most 24");
    let answers = ran.says("all.npy was not written").json_lines();
    assert!(answers[1]["error"].is_string() && answers[2]["embedding"].is_array());
    sandbox.run("infer mean --lines lines.txt --truncate --quiet").exits(0).says("1 text was cut");

    sandbox.write("long.txt", STORY.repeat(2));
    sandbox.run("infer llama --prompt-file long.txt").exits(1).says("at most 128");
    let answer = sandbox
        .run_with("infer llama --raw --temperature 0 --json", &["--prompt", STORY])
        .says("at most 128")
        .json();
    let written = answer["tokens"].as_array().unwrap().len() as u64;
    assert!(
        answer["stop"] == "context" && answer["prompt_tokens"].as_u64().unwrap() + written == 129,
        "{answer}"
    );
}

#[test]
fn settings_that_would_change_the_result_are_refused() {
    for (case, file, key, value, cause) in [
        (
            "llama",
            "config.json",
            "model_type",
            json!("mamba"),
            "does not know the architecture \"mamba\"",
        ),
        (
            "llama",
            "config.json",
            "rope_scaling",
            json!({"rope_type": "longrope"}),
            "rope_type must be",
        ),
        ("llama", "config.json", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama", "config.json", "is_causal", json!(false), "is_causal"),
        (
            "llama",
            "tokenizer_config.json",
            "split_special_tokens",
            json!(true),
            "split_special_tokens",
        ),
        ("llama", "config.json", "hidden_act", json!("mish"), "\"mish\" is not one of"),
        (
            "llama",
            "config.json",
            "architectures",
            json!(["LlamaForSequenceClassification"]),
            "CausalLM",
        ),
        ("llama", "config.json", "num_hidden_layers", json!(1), "have no use for"),
        ("llama", "config.json", "num_hidden_layers", json!(3), "tensors that it lacks"),
        ("llama", "config.json", "hidden_size", json!("wide"), "not supported"),
        ("llama", "config.json", "num_attention_heads", json!(0), "not supported"),
        ("llama", "config.json", "vocab_size", json!(1_000_000), "call for f32 [1000000, 64]"),
        (
            "mean",
            "config.json",
            "position_embedding_type",
            json!("relative_key"),
            "position_embedding_type",
        ),
        ("mean", "1_Pooling/config.json", "pooling_mode_max_tokens", json!(true), "pooling_mode"),
        ("vit", "preprocessor_config.json", "resample", json!(0), "resample 0"),
        ("vit", "preprocessor_config.json", "image_processor_type", json!("Fancy"), "Fancy"),
    ] {
        let sandbox = Sandbox::with_tiny(&[case]);
        sandbox.edit(&format!("{case}/{file}"), |it| it[key] = value);
        sandbox.run(&format!("bench {case}")).exits(1).says(cause);
        // Its weights can still be looked at.
        assert!(
            sandbox.run(&format!("inspect {case} --json")).says(cause).json()["tensors"][0]
                .is_object()
        );
    }
}

#[test]
fn settings_that_transformers_passes_over_change_nothing() {
    for (case, changes) in [
        ("llama", json!({"sliding_window": 4, "use_sliding_window": true})),
        ("mistral", json!({"use_sliding_window": false})),
        // Its file has a table of scores with values of its own.
        ("mistral", json!({"tie_word_embeddings": true})),
        (
            "llama",
            json!({"rope_scaling": {"rope_type": "default", "type": "linear", "factor": 4.0}}),
        ),
    ] {
        let sandbox = Sandbox::with_tiny(&[case]);
        sandbox.edit(&format!("{case}/config.json"), |it| {
            it.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone())
        });
        assert_ends_like(
            &sandbox.logits(case, case),
            &expected(case)["logits"],
            1e-4,
            &changes.to_string(),
        );
    }
}

#[test]
fn yarn_lengthens_the_context_and_dynamic_scaling_does_not() {
    let sandbox = Sandbox::with_tiny(&["llama"]);
    sandbox.edit("llama/config.json", |it| it["max_position_embeddings"] = json!(32));
    sandbox.edit("llama/generation_config.json", |it| {
        *it = json!({"max_new_tokens": 3, "eos_token_id": []})
    });
    let scale = |kind| {
        sandbox.edit("llama/config.json", |it| {
            it["rope_scaling"] = json!({"type": kind, "factor": 4.0})
        })
    };
    scale("yarn");
    let answer = sandbox.run_with("infer llama --raw --json --prompt", &[STORY]).json();
    assert!(
        answer["prompt_tokens"] == 74 && answer["tokens"].as_array().unwrap().len() == 3,
        "{answer}"
    );
    scale("dynamic");
    sandbox.run("bench llama --shape 1x40").exits(1).says("dynamic RoPE");
}

#[test]
fn the_files_beside_a_tokenizer_and_a_pooling_count() {
    let sandbox = Sandbox::with_tiny(&["mean", "tags"]);
    let embed = || numbers(&sandbox.run("infer mean --json --text worms").json()["embedding"]);
    let whole = embed();
    sandbox.edit("mean/config_sentence_transformers.json", |it| it["truncate_dim"] = json!(5));
    assert_eq!(embed(), whole[..5]);
    sandbox.run("infer mean --query a --text b").exits(2).says("reranker");

    let words = String::from_utf8(sandbox.read("tags/vocab.txt")).unwrap();
    let (kept, _) = words.trim_end().rsplit_once('\n').unwrap();
    sandbox.write("tags/vocab.txt", kept);
    sandbox.write("tags/added_tokens.json", json!({"<new>": kept.lines().count()}).to_string());
    sandbox.edit("tags/tokenizer_config.json", |it| {
        (it["truncation_side"], it["model_max_length"]) = (json!("left"), json!(3));
    });
    let tags = sandbox.run_with("infer tags --truncate --json --text", &["the shrew<new>"]).json();
    assert_eq!(tags["tokens"][1]["token"], "<new>", "{tags}");
}

#[test]
fn a_folder_may_bring_its_own_family_and_an_old_tokenizer() {
    let sandbox = Sandbox::with_tiny(&["gpt2"]);
    sandbox.edit("gpt2/config.json", |it| it["model_type"] = json!("mine"));
    fs::copy(
        crate::sandbox::project_file("assets/families/gpt2.sw"),
        sandbox.path("gpt2/model.sw"),
    )
    .unwrap();
    let model = serde_json::from_slice::<serde_json::Value>(&sandbox.read("gpt2/tokenizer.json"))
        .unwrap()["model"]
        .take();
    let merges = model["merges"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}\r\n", it[0].as_str().unwrap(), it[1].as_str().unwrap()));
    sandbox.write("gpt2/merges.txt", format!("#version: 0.2\r\n{}", String::from_iter(merges)));
    sandbox.write("gpt2/vocab.json", model["vocab"].to_string());
    sandbox.edit("gpt2/tokenizer_config.json", |it| it["tokenizer_class"] = json!("GPT2Tokenizer"));
    fs::remove_file(sandbox.path("gpt2/tokenizer.json")).unwrap();
    assert_eq!(sandbox.chat("gpt2")["tokens"], expected("gpt2")["chat"]);
    fs::remove_file(sandbox.path("gpt2/merges.txt")).unwrap();
    sandbox.run("infer gpt2 --prompt hello").exits(1).says("no tokenizer");
}
