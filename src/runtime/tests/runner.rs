//! Graphs that are cut into segments, whose plans are kept from run to run.

use super::limits::body;
use super::operators::node;
use crate::runtime::graph::{Attribute, Graph, NamedTensors, Node, ValueInfo};
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::{Device, Runner, Session};

pub fn graph(inputs: &[(&str, DType)], nodes: Vec<Node>) -> Graph {
    let info = |&(name, dtype): &(&str, DType)| ValueInfo { name: name.into(), dtype, shape: None };
    let (inputs, outputs) = (inputs.iter().map(info).collect(), vec![info(&("y", DType::F32))]);
    Graph { inputs, nodes, outputs, ..Graph::default() }
}

/// The output for each set of inputs, all from one runner.
fn outputs<const N: usize>(graph: &Graph, runs: [Vec<Tensor>; N]) -> [Tensor; N] {
    let (tensors, mut session) = (NamedTensors::new(), Session::open(Device::Cpu, 1).unwrap());
    let mut runner = Runner::new(graph, &tensors, 0).unwrap();
    runs.map(|inputs| runner.run(&mut session, &inputs).unwrap().remove(0))
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec())
}

#[test]
fn a_kept_plan_serves_only_the_values_that_it_assumed() {
    let nodes = vec![
        node("Abs", &["sizes"], "shape", &[]),
        node("Reshape", &["x", "shape"], "matrix", &[]),
        node("Transpose", &["matrix"], "y", &[]),
    ];
    let graph = graph(&[("x", DType::F32), ("sizes", DType::I64)], nodes);
    let run =
        |sizes: [i64; 2]| vec![floats(&[0., 1., 2., 3., 4., 5.]), Tensor::new(&[2], sizes.into())];
    let [tall, wide, again] = outputs(&graph, [run([2, 3]), run([3, 2]), run([2, 3])]);
    assert_eq!(tall.to_vec::<f32>(), [0., 3., 1., 4., 2., 5.]);
    assert_eq!(wide.to_vec::<f32>(), [0., 2., 4., 1., 3., 5.]);
    assert_eq!(again, tall);
}

#[test]
fn a_shape_may_depend_on_the_data() {
    let nodes =
        vec![node("NonZero", &["x"], "places", &[]), node("Gather", &["x", "places"], "y", &[])];
    let runs = [[0., 7., 8.], [5., 6., 0.], [0., 0., 0.], [0., 0., 9.]].map(|it| vec![floats(&it)]);
    let found = outputs(&graph(&[("x", DType::F32)], nodes), runs).map(|it| it.to_vec::<f32>());
    assert_eq!(found, [&[7., 8.][..], &[5., 6.], &[], &[9.]]);
}

#[test]
fn a_loop_may_need_more_plans_than_are_kept() {
    let append = node("Concat", &["so_far", "x"], "longer", &[("axis", Attribute::Int(0))]);
    let body = body(&["pass", "goes_on", "so_far"], &["goes_on", "longer"], vec![append]);
    let repeat = node("Loop", &["count", "", "x"], "y", &[("body", body)]);
    let graph = graph(&[("x", DType::F32), ("count", DType::I64)], vec![repeat]);
    let run = |x: f32, count: i64| vec![floats(&[x]), Tensor::new(&[], vec![count])];
    let found = outputs(&graph, [run(1., 1100), run(2., 3), run(3., 0)]);
    assert_eq!(found, [floats(&[1.; 1101]), floats(&[2.; 4]), floats(&[3.])]);
}

#[test]
fn each_pass_of_a_loop_draws_new_numbers() {
    let draw = || node("RandomUniformLike", &["x"], "drawn", &[]);
    let branches =
        ["then_branch", "else_branch"].map(|it| (it, body(&[], &["drawn"], vec![draw()])));
    for source in [draw(), node("If", &["goes_on"], "drawn", &branches)] {
        let nodes = vec![source, node("Less", &["drawn", "x"], "more", &[])];
        let body = [("body", body(&["pass", "goes_on"], &["more", "drawn"], nodes))];
        let graph = graph(&[("x", DType::F32)], vec![node("Loop", &["", ""], "y", &body)]);
        let [first, again] = outputs(&graph, [(); 2].map(|()| vec![floats(&[0.999])]));
        assert_eq!(first, again);
        let drawn = first.to_vec::<f32>();
        let mean = drawn.iter().sum::<f32>() / drawn.len() as f32;
        // Four standard errors of a uniform number's mean.
        assert!(
            drawn.len() > 20 && (mean - 0.5).abs() < 1.2 / (drawn.len() as f32).sqrt(),
            "{drawn:?}"
        );
    }
}
