//! Tiny repositories of each family, with what transformers and timm make of them. The script
//! beside the cases made those, from the same weights.

use std::fs;
use std::sync::LazyLock;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;

use crate::sandbox::{Ran, Sandbox, project_file};

pub const LANGUAGE_MODELS: [&str; 7] =
    ["llama", "llama3", "linear", "yarn", "mistral", "qwen2", "gpt2"];
pub const STORY: &str = "The shrew eats all day, since it is small. It eats 12 worms, then 345 beetles, and a naïve \
    spider. When the night comes, the shrew is hungry again, and it runs under the leaves.";
pub const TEXTS: [&str; 3] =
    ["The shrew eats worms.", "It is SMALL, naïve and hungry all day and night", ""];

static CASES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&fixture("cases.json")).unwrap());

fn fixture(name: &str) -> Vec<u8> {
    fs::read(project_file(&format!("tests/fixtures/tiny/{name}"))).unwrap()
}

pub fn expected(case: &str) -> &'static Value {
    &CASES[case]["expected"]
}

/// Bytes that depend on nothing but the name.
pub fn noise(name: &str, count: usize) -> impl Iterator<Item = u8> + use<> {
    let start = name
        .bytes()
        .fold(2_166_136_261_u32, |hash, it| (hash ^ u32::from(it)).wrapping_mul(16_777_619));
    (0..count as u32).map(move |at| {
        let mixed = at.wrapping_mul(2_654_435_761).wrapping_add(start);
        let mixed = (mixed ^ mixed >> 15).wrapping_mul(2_246_822_519);
        ((mixed ^ mixed >> 13) >> 8) as u8
    })
}

fn weights(name: &str, shape: &[usize]) -> impl Iterator<Item = f32> + use<> {
    let count: usize = shape.iter().product();
    let is_gain =
        shape.len() == 1 && ["weight", "running_var", "gamma"].iter().any(|it| name.ends_with(it));
    let halvings = if shape.len() > 1 { (count / shape[0]).ilog2() / 2 } else { 2 };
    let size = if shape.len() == 4 { 1.0 } else { 2.0 } / (128 << halvings) as f32;
    noise(name, count).map(move |it| {
        if is_gain { 0.5 + f32::from(it / 2) / 128.0 } else { (f32::from(it) - 128.0) * size }
    })
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|it| it.as_f64().unwrap()).collect()
}

/// `wanted` is the end of what was `found`, within this share of its largest value.
#[track_caller]
pub fn assert_ends_like(found: &[f64], wanted: &Value, tolerance: f64, case: &str) {
    let wanted = numbers(wanted);
    let (end, largest) = (
        &found[found.len() - wanted.len()..],
        wanted.iter().fold(0.0, |most, it| it.abs().max(most)),
    );
    assert!(
        end.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= tolerance * largest),
        "{case}: {end:?}, not {wanted:?}"
    );
}

impl Sandbox {
    /// Each case is a folder of its name.
    pub fn with_tiny(cases: &[&str]) -> Self {
        let sandbox = Self::new();
        for (folder, case) in cases.iter().map(|&it| (it, &CASES[it])) {
            for (name, content) in case["files"].as_object().unwrap() {
                sandbox.write(
                    &format!("{folder}/{name}"),
                    content.as_str().map_or_else(|| content.to_string(), String::from),
                );
            }
            if let Some(tokenizer) = case["tokenizer"].as_str() {
                sandbox.write(&format!("{folder}/tokenizer.json"), fixture(tokenizer));
            }
            let tensors =
                Vec::from_iter(case["tensors"].as_object().unwrap().iter().map(|(name, shape)| {
                    let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
                    let values = weights(name, &shape);
                    let (dtype, bytes): (_, Vec<u8>) = match case["dtype"].as_str().unwrap() {
                        "F16" => (
                            Dtype::F16,
                            values.flat_map(|it| f16::from_f32(it).to_le_bytes()).collect(),
                        ),
                        "BF16" => (
                            Dtype::BF16,
                            values.flat_map(|it| bf16::from_f32(it).to_le_bytes()).collect(),
                        ),
                        _ => (Dtype::F32, values.flat_map(f32::to_le_bytes).collect()),
                    };
                    (name, dtype, shape, bytes)
                }));
            let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
                (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
            });
            sandbox.write(
                &format!("{folder}/model.safetensors"),
                safetensors::serialize(views, None).unwrap(),
            );
        }
        sandbox
    }

    /// Changes one of a case's JSON files.
    pub fn edit(&self, file: &str, change: impl FnOnce(&mut Value)) {
        let mut json =
            serde_json::from_slice(&fs::read(self.path(file)).unwrap_or(b"{}".into())).unwrap();
        change(&mut json);
        self.write(file, json.to_string());
    }

    /// For arguments with spaces in them, which follow the others.
    pub fn run_with(&self, arguments: &str, more: &[&str]) -> Ran {
        Ran(self.command(arguments).args(more).output().unwrap())
    }

    /// The tensor `name` of a safetensors file of f32.
    pub fn floats(&self, file: &str, name: &str) -> Vec<f64> {
        let bytes = self.read(file);
        let data = safetensors::SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensor(name)
            .unwrap()
            .data()
            .to_vec();
        data.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it).into()).collect()
    }

    /// What `model` gives for the ids of a case.
    pub fn logits(&self, model: &str, case: &str) -> Vec<f64> {
        let ids = Vec::from_iter(
            numbers(&expected(case)["ids"]).into_iter().flat_map(|it| (it as i64).to_le_bytes()),
        );
        let view = TensorView::new(Dtype::I64, vec![1, ids.len() / 8], &ids).unwrap();
        self.write("ids.safetensors", safetensors::serialize([("input_ids", view)], None).unwrap());
        self.run(&format!("infer {model} --input input_ids=ids.safetensors -fo out.safetensors"))
            .exits(0);
        self.floats("out.safetensors", "logits")
    }

    /// Its greedy answer to a chat, as the cases have it.
    pub fn chat(&self, model: &str) -> Value {
        let arguments = format!("infer {model} --temperature 0 --max-tokens 20 --json");
        self.run_with(&arguments, &["--system", "Be brief.", "--prompt", TEXTS[1]]).json()
    }
}
