use proptest::prelude::*;
use safetensors::SafeTensors;
use serde_json::Value;

use super::*;
use crate::formats::parse;
use crate::model::{
    Card, Fit, ImagePreprocessing, Model, Optimizer, OptimizerKind, Recipe, Schedule, ScheduleKind,
};
use crate::runtime::graph::{Attribute, Dim, Graph, NamedTensor, Node, Role, ValueInfo};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::Tensor;

/// Never regenerate this file: it stands for the models that users already have.
const VERSION_1: &[u8] = include_bytes!("../../../tests/fixtures/version-1.safetensors");

fn version_1_graph() -> Graph {
    let value = |name: &str, sizes: &[usize]| {
        let fixed = sizes.iter().map(|&size| Dim::Fixed(size));
        let shape = [Dim::Symbolic("N".into())].into_iter().chain(fixed).collect();
        ValueInfo { name: name.into(), dtype: DType::F32, shape: Some(shape) }
    };
    let node = |op_type: &str, inputs: &[&str], output: &str, (key, attribute): (&str, _)| Node {
        name: op_type.to_lowercase(),
        domain: String::new(),
        op_type: op_type.into(),
        inputs: inputs.iter().map(|&name| name.into()).collect(),
        outputs: vec![output.into()],
        attributes: [(key.into(), attribute)].into(),
    };
    let flat_shape = Attribute::Tensor(Tensor::new(&[2], vec![-1_i64, 2]));
    let nodes = vec![
        node("Pad", &["image", "pads"], "padded", ("mode", Attribute::String("edge".into()))),
        node("MaxPool", &["padded"], "pooled", ("kernel_shape", Attribute::Ints(vec![1, 2]))),
        node("Constant", &[], "shape", ("value", flat_shape)),
        node("Reshape", &["pooled", "shape"], "flat", ("allowzero", Attribute::Int(0))),
        node("Gemm", &["flat", "weight", "bias"], "logits", ("alpha", Attribute::Float(0.5))),
    ];
    let (inputs, outputs) = (vec![value("image", &[1, 1, 2])], vec![value("logits", &[2])]);
    Graph { name: "tiny".into(), inputs, outputs, nodes, ..Graph::default() }
}

fn version_1_card() -> Card {
    let (mean, std) = (vec![0.1307], vec![0.3081]);
    let optimizer = Optimizer {
        kind: OptimizerKind::AdamW,
        lr: 0.003,
        weight_decay: 0.01,
        momentum: 0.0,
        nesterov: false,
        beta1: 0.9,
        beta2: 0.999,
        eps: 1e-8,
    };
    Card {
        language: None,
        family: None,
        image: Some(ImagePreprocessing {
            channels: 1,
            height: 1,
            width: 2,
            fit: Fit::Glyph,
            interpolation: Default::default(),
            resizer: Default::default(),
            mean,
            std,
        }),
        table: None,
        text: None,
        sampling: None,
        labels: vec!["0".into(), "1".into()],
        dataset: Some("mnist".into()),
        training: Some(Recipe {
            epochs: 3,
            batch_size: 32,
            optimizer,
            schedule: Schedule {
                warmup_steps: 10,
                min_lr: 1e-5,
                ..Schedule::new(ScheduleKind::Cosine)
            },
            label_smoothing: 0.1,
            clip: Some(1.0),
            ..Recipe::default()
        }),
        metadata: [("author".into(), "shrew".into())].into(),
    }
}

fn version_1_model() -> Model {
    let tensors = [
        ("weight", Role::Parameter, Tensor::new(&[2, 2], vec![1.0_f32, -2.0, 3.0, 0.5])),
        ("bias", Role::State, Tensor::new(&[2], vec![0.25_f32, -1.0])),
        ("pads", Role::Constant, Tensor::new(&[8], vec![0_i64, 0, 0, 0, 0, 0, 0, 1])),
    ];
    let tensors = tensors.map(|(name, role, tensor)| (name.into(), NamedTensor { tensor, role }));
    Model {
        graph: Some(version_1_graph()),
        tensors: tensors.into(),
        card: version_1_card(),
        ..Model::default()
    }
}

fn read(file: Bytes) -> Result<Model> {
    description::assemble(super::read(file)?)?.load()
}

fn written(model: &Model) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&model.into(), &mut bytes).unwrap();
    bytes
}

fn framed(header: &Value, data: &[u8]) -> Bytes {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat().into()
}

/// The frozen file, with a change to its header.
fn edited(change: impl FnOnce(&mut Value)) -> Bytes {
    let (header_bytes, _) = SafeTensors::read_metadata(VERSION_1).unwrap();
    let (json, data) = VERSION_1[8..].split_at(header_bytes);
    let mut header = serde_json::from_slice(json).unwrap();
    change(&mut header);
    framed(&header, data)
}

#[track_caller]
fn assert_refused(file: impl Into<Bytes>, expected: &str) {
    let error = format!("{:#}", parse(file.into(), None).unwrap_err());
    assert!(error.contains(expected), "{expected}: {error}");
}

#[test]
fn a_version_1_file_opens_whole() {
    assert_eq!(read(VERSION_1.into()).unwrap(), version_1_model());
}

#[test]
fn weights_alone_open_without_a_graph() {
    let header = json!({
        "__metadata__": {"format": "pt"},
        "mask": {"dtype": "BOOL", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "BF16", "shape": [2], "data_offsets": [1, 5]},
    });
    let model = read(framed(&header, &[1, 0x80, 0x3f, 0x00, 0xc0])).unwrap();
    assert_eq!(model.graph, None);
    assert_eq!(model.tensors["w"].tensor.to_vec::<f32>(), [1.0, -2.0]);
    assert_eq!(model.tensors["w"].role, Role::Parameter);
    assert_eq!(model.tensors["mask"].role, Role::Constant);
    let (_, rewritten) = SafeTensors::read_metadata(&written(&model)).unwrap();
    assert_eq!(rewritten.metadata().as_ref().unwrap()["format"], "pt");
}

#[test]
fn additions_that_leave_the_meaning_alone_are_skipped() {
    let file = edited(|header| {
        header[METADATA_KEY]["shrew.later"] = json!("anything");
        header["__shrew__.later"] = json!({"dtype": "U8", "shape": [0], "data_offsets": [0, 0]});
    });
    assert_eq!(read(file).unwrap(), version_1_model());
}

#[test]
fn metadata_that_cannot_be_trusted_is_refused() {
    for (key, value, expected) in [
        ("shrew.version", "2", "format 2, and this shrew reads up to 1; install a newer"),
        ("shrew.version", "one", "damaged"),
        ("shrew.graph", "not base64", "damaged (shrew.graph"),
        ("shrew.card", r#"{"labels":3}"#, "damaged (shrew.card"),
        ("shrew.tensors", "{}", "not listed"),
        ("shrew.tensors", r#"{"gone":{"role":"state"}}"#, "\"gone\" is missing"),
        ("shrew.tensors", r#"{"bias":{"role":"state","cipher":"int4"}}"#, "unknown field"),
    ] {
        assert_refused(edited(|header| header[METADATA_KEY][key] = json!(value)), expected);
    }
}

#[test]
fn tensors_must_be_what_the_graph_takes() {
    assert_refused(
        edited(|header| header["weight"]["shape"] = json!([4, 1])),
        "tensor \"weight\": the graph takes f32 [2, 2], but the file holds f32 [4, 1]",
    );
    assert_refused(edited(|header| header["bias"]["dtype"] = json!("I32")), "holds i32 [2]");
    assert_refused(edited(|header| header["pads"]["dtype"] = json!("C64")), "holds c64 [8]");
}

#[test]
fn every_cut_is_named_as_one() {
    for length in 2..VERSION_1.len() {
        assert_refused(&VERSION_1[..length], "cut short");
    }
}

#[test]
fn sizes_are_checked_against_the_file() {
    assert_refused([VERSION_1, b"more"].concat(), "damaged");
    assert_refused([&[0xf0; 8], &VERSION_1[8..]].concat(), "header claims");
    let huge =
        json!({"w": {"dtype": "U8", "shape": [1_u64 << 60], "data_offsets": [0, 1_u64 << 60]}});
    assert_refused(framed(&huge, &[]), "cut short");
}

#[test]
fn reserved_names_are_not_written() {
    for name in ["__metadata__", "__shrew__.tokenizer"] {
        let mut model = version_1_model();
        model.tensors.insert(name.into(), model.tensors["bias"].clone());
        assert!(write(&Stored::from(&model), &mut Vec::new()).is_err());
    }
    let mut model = version_1_model();
    model.card.metadata.insert("shrew.version".into(), "7".into());
    assert!(write(&Stored::from(&model), &mut Vec::new()).is_err());
}

fn any_weights() -> impl Strategy<Value = Model> {
    let dtype = prop::sample::select(&DType::ALL[..]);
    let role = prop::sample::select(&[Role::Constant, Role::Parameter, Role::State][..]);
    let shape = prop::collection::vec(0..4_usize, 0..4);
    let named = (dtype, role, shape, any::<i8>()).prop_map(|(dtype, role, shape, first)| {
        let values = (i32::from(first)..).take(shape.iter().product()).collect();
        NamedTensor { tensor: Tensor::new(&shape, values).cast(dtype), role }
    });
    let metadata = prop::collection::btree_map(".{0,4}", ".{0,4}", 0..4);
    let tensors = prop::collection::btree_map(".{0,4}", named, 0..6);
    (tensors, metadata, any::<f64>()).prop_map(|(tensors, metadata, label_smoothing)| {
        let training = Some(Recipe { label_smoothing, ..Recipe::default() });
        Model {
            graph: None,
            tensors,
            card: Card { metadata, training, ..Card::default() },
            ..Model::default()
        }
    })
}

proptest! {
    #![proptest_config(seeded_cases(500))]

    #[test]
    fn a_round_trip_keeps_the_model_and_its_bytes(model in any_weights()) {
        let bytes = written(&model);
        let reopened = read(bytes.clone().into()).unwrap();
        prop_assert_eq!(&reopened, &model);
        prop_assert_eq!(written(&reopened), bytes);
    }

    #[test]
    fn the_safetensors_library_finds_each_tensor_aligned(model in any_weights()) {
        let bytes = written(&model);
        let file = SafeTensors::deserialize(&bytes).unwrap();
        for (name, NamedTensor { tensor, .. }) in &model.tensors {
            let view = file.tensor(name).unwrap();
            prop_assert_eq!(view.dtype().to_string().to_lowercase(), tensor.dtype().name());
            prop_assert_eq!(view.data(), &tensor.bytes()[..]);
            let offset = view.data().as_ptr().addr() - bytes.as_ptr().addr();
            prop_assert!(offset.is_multiple_of(tensor.dtype().size_bytes()));
        }
    }

    #[test]
    fn changed_bytes_never_panic(
        changes in prop::collection::vec((0..VERSION_1.len(), 0..128_u8), 1..4),
    ) {
        let mut bytes = VERSION_1.to_vec();
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        let _ = parse(bytes.into(), None);
    }
}
