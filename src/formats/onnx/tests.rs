use proptest::prelude::*;
use prost::Message;

use super::proto::*;
use super::*;
use crate::model::Entries;
use crate::runtime::graph::{Attribute, Dim, Graph, Node, ValueInfo};
use crate::runtime::seeded_cases;
use crate::runtime::tensor::{DType, Tensor};

fn one_node(attribute: Attribute, shape: Vec<Dim>) -> Graph {
    let value =
        |name: &str| ValueInfo { name: name.into(), dtype: DType::F32, shape: Some(shape.clone()) };
    let node = Node {
        name: "step".into(),
        op_type: "Op".into(),
        inputs: vec!["x".into(), String::new()],
        outputs: vec!["y".into()],
        attributes: [("a".into(), attribute)].into(),
        ..Node::default()
    };
    Graph {
        name: "g".into(),
        inputs: vec![value("x")],
        outputs: vec![value("y")],
        nodes: vec![node],
        ..Graph::default()
    }
}

fn encoded(graph: &Graph) -> Vec<u8> {
    encode_graph(graph, &Entries::new())
}

fn decoded(bytes: Vec<u8>) -> anyhow::Result<Graph> {
    decode_graph(bytes.into(), &Entries::new())
}

fn error_after(change: impl FnOnce(&mut ModelProto)) -> String {
    let mut model = ModelProto::decode(&encoded(&one_node(Attribute::Int(0), vec![]))[..]).unwrap();
    change(&mut model);
    format!("{:#}", decoded(model.encode_to_vec()).unwrap_err())
}

#[test]
fn a_zero_attribute_is_written_out() {
    // Field 1 (name) is "a", field 3 (i) is 0, and field 20 (type) is 2 (INT).
    let attribute = b"\x0a\x01a\x18\x00\xa0\x01\x02";
    let bytes = encoded(&one_node(Attribute::Int(0), vec![]));
    assert!(bytes.windows(attribute.len()).any(|window| window == attribute));
}

#[test]
fn what_a_model_cannot_hold_is_refused() {
    assert!(error_after(|model| model.graph = None).contains("no graph"));
}

#[test]
fn what_a_graph_cannot_hold_is_refused() {
    fn input_type(graph: &mut GraphProto) -> &mut TensorTypeProto {
        graph.input[0].r#type.as_mut().unwrap().tensor_type.as_mut().unwrap()
    }
    let refused = |expected: &str, change: fn(&mut GraphProto)| {
        let error = error_after(|model| change(model.graph.as_mut().unwrap()));
        assert!(error.contains(expected), "{expected}: {error}");
    };
    refused(r#"node "step" (Op): attribute "a": it is empty"#, |graph| {
        graph.node[0].attribute[0].set_type(AttributeType::Graph)
    });
    refused("cycle", |graph| graph.node[0].input[0] = "y".into());
    refused("other than tensors", |graph| graph.input[0].r#type = None);
    refused("input \"x\": ONNX element type 8", |graph| input_type(graph).elem_type = Some(8));
    refused("the undefined \"z\"", |graph| graph.node[0].input[0] = "z".into());
    refused("\"y\" is defined twice", |graph| graph.node.push(graph.node[0].clone()));
    refused("nothing computes the output \"y\"", |graph| graph.node.clear());
}

#[test]
fn impossible_sizes_are_refused() {
    for size in [1 << 40, usize::MAX >> 1] {
        assert!(decoded(encoded(&one_node(Attribute::Int(0), vec![Dim::Fixed(size)]))).is_err());
    }
}

#[test]
fn a_function_that_passes_on_an_ever_deeper_graph_is_refused() {
    let call = |attribute| NodeProto {
        op_type: Some("F".into()),
        attribute: vec![AttributeProto { name: Some("g".into()), ..attribute }],
        ..Default::default()
    };
    let around = |node| AttributeProto {
        g: Some(GraphProto { node: vec![node], ..Default::default() }),
        ..Default::default()
    };
    let given = call(AttributeProto { ref_attr_name: Some("g".into()), ..Default::default() });
    let node = vec![(0..25).fold(given, |inner, _| call(around(inner)))];
    let function = FunctionProto { name: Some("F".into()), node, ..Default::default() };
    let mut graph = around(call(around(NodeProto::default()))).g.unwrap();
    assert!(functions::inline(&mut graph, &[function]).unwrap_err().to_string().contains("deep"));
}

#[test]
fn a_sparse_index_must_be_inside_its_axis() {
    let read = |indices: Tensor| {
        let proto = |it: Tensor| TensorProto {
            raw_data: Some(it.bytes()),
            ..encode::initializer("", it.dtype().into(), it.shape())
        };
        let (values, indices) = (Some(proto(Tensor::new(&[1], vec![7_u8]))), Some(proto(indices)));
        let sparse = SparseTensorProto { values, indices, dims: vec![2, 3] };
        tensors::TensorReader::default().sparse(&sparse)?.tensor()
    };
    assert_eq!(
        read(Tensor::new(&[1, 2], vec![1_i64, 0])).unwrap().to_vec::<u8>(),
        [0, 0, 0, 7, 0, 0]
    );
    assert_eq!(read(Tensor::new(&[1], vec![2_i64])).unwrap().to_vec::<u8>(), [0, 0, 7, 0, 0, 0]);
    assert!(read(Tensor::new(&[1, 2], vec![0_i64, 3])).is_err());
    assert!(read(Tensor::new(&[1, 2], vec![1e300_f64; 2])).is_err());
}

fn any_graph() -> impl Strategy<Value = Graph> {
    let attribute = prop_oneof![
        any::<i64>().prop_map(Attribute::Int),
        any::<Vec<i64>>().prop_map(Attribute::Ints),
        any::<f32>().prop_map(Attribute::Float),
        ".{0,8}".prop_map(Attribute::String),
        any::<Vec<i16>>().prop_map(|ints| Attribute::Tensor(Tensor::new(&[ints.len()], ints))),
    ];
    let dim = prop_oneof![
        (0..4_usize).prop_map(Dim::Fixed),
        "[A-Z]".prop_map(Dim::Symbolic),
        Just(Dim::Unknown),
    ];
    (attribute, prop::collection::vec(dim, 0..4))
        .prop_map(|(attribute, shape)| one_node(attribute, shape))
}

proptest! {
    #![proptest_config(seeded_cases(1000))]

    #[test]
    fn graphs_survive_a_round_trip(graph in any_graph()) {
        prop_assert_eq!(decoded(encoded(&graph)).unwrap(), graph);
    }

    #[test]
    fn a_changed_byte_never_panics(graph in any_graph(), at: prop::sample::Index, byte: u8) {
        let mut bytes = encoded(&graph);
        *at.get_mut(&mut bytes) = byte;
        let _ = decoded(bytes);
    }
}
