//! Graphs that ask for too much, or for nonsense, are refused with the reason.

use anyhow::Result;

use super::operators::node;
use super::runner::graph;
use crate::runtime::graph::Attribute::{self, Int, Ints};
use crate::runtime::graph::{NamedTensor, NamedTensors, Node, Role, Subgraph};
use crate::runtime::lower::infer_types;
use crate::runtime::program::{Type, Window};
use crate::runtime::tensor::{DType, Tensor};
use crate::runtime::{Device, Runner, Session};

const HUGE: usize = 1 << 35;
const LARGEST_SIZE: i64 = i32::MAX as i64;

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::filled(DType::F32, shape, 0.0)
}

fn ints(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec())
}

fn constants(named: &[(&str, Tensor)]) -> NamedTensors {
    let constant = |tensor: &Tensor| NamedTensor { tensor: tensor.clone(), role: Role::Constant };
    named.iter().map(|(name, tensor)| (name.to_string(), constant(tensor))).collect()
}

/// Lowers one node, whose first input is f32 of `shape` and whose others are constants.
#[track_caller]
fn assert_refused(
    op_type: &str,
    attributes: &[(&str, Attribute)],
    shape: &[usize],
    others: &[Tensor],
    reason: &str,
) {
    let names = ["x", "second", "third", "fourth"];
    let tensors =
        constants(&Vec::from_iter(names[1..].iter().copied().zip(others.iter().cloned())));
    let graph =
        graph(&[("x", DType::F32)], vec![node(op_type, &names[..=others.len()], "y", attributes)]);
    let (_, error) = infer_types(&graph, &tensors, &[Type::new(DType::F32, shape)]);
    let error = format!("{:#}", error.expect(op_type));
    assert!(error.contains(reason), "{error}");
}

fn run(nodes: Vec<Node>, named: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let (graph, tensors) = (graph(&[], nodes), constants(named));
    Runner::new(&graph, &tensors, 0)?.run(&mut Session::open(Device::Cpu, 1)?, &[])
}

pub fn body(inputs: &[&str], outputs: &[&str], nodes: Vec<Node>) -> Attribute {
    let [inputs, outputs] =
        [inputs, outputs].map(|all| all.iter().map(|it| it.to_string()).collect());
    Attribute::Graph(Subgraph { inputs, outputs, nodes, ..Subgraph::default() })
}

#[test]
fn a_resize_is_refused_before_any_table_is_built() {
    let (none, sizes) = (zeros(&[0]), ints(&[1 << 27, 1 << 27]));
    let whole = "[134217728, 134217728]";
    assert_refused("Resize", &[], &[1, 1], &[none.clone(), none, sizes], whole);
}

#[test]
fn sizes_that_would_overflow_are_refused() {
    let (largest, reason) = (|name| [(name, Int(LARGEST_SIZE))], "elements allowed");
    assert_refused("Shape", &[], &[HUGE, HUGE], &[], reason);
    assert_refused("DepthToSpace", &largest("blocksize"), &[1, 1, HUGE, 1], &[], reason);
    let (image, one) = ([HUGE, 1, 1, 1], zeros(&[1; 4]));
    assert_refused("DeformConv", &largest("offset_group"), &image, &[one.clone(), one], reason);
    assert_refused("ConvTranspose", &largest("group"), &[1; 3], &[zeros(&[1, HUGE, 1])], reason);
    assert_refused(
        "CausalConvWithState",
        &largest("dilation"),
        &[1; 3],
        &[zeros(&[1, 1, HUGE])],
        reason,
    );
    let (kernel, sizes) = ([("kernel_shape", Ints(vec![1]))], [ints(&[1]), ints(&[0])]);
    assert_refused("Col2Im", &kernel, &[1; 3], &sizes, "do not fit");
}

#[test]
fn huge_tables_and_lists_are_refused_before_they_are_made() {
    let (long, reason) = ([1, 1, HUGE], "entries allowed");
    assert_refused("AveragePool", &[("kernel_shape", Ints(vec![2]))], &long, &[], reason);
    assert_refused("LRN", &[("size", Int(3))], &[1, HUGE, 1], &[], reason);
    assert_refused("Reshape", &[], &[1], &[Tensor::filled(DType::I64, &[HUGE], 1.0)], "numbers");
    assert_refused("Compress", &[], &[1], &[zeros(&[HUGE])], "worked out");
    assert_refused("Unsqueeze", &[], &[1], &[ints(&Vec::from_iter(0..100))], "axes are more");
    let weights = [zeros(&[1; 3]), zeros(&[1; 3])];
    assert_refused("RNN", &[], &[HUGE, 1, 1], &weights, "time steps");
    let deep = [1, 1, 1000, 1000, 1, 1];
    assert_refused("Conv", &[], &deep, &[zeros(&deep)], "taps");
}

#[test]
fn a_region_that_is_not_a_number_is_refused() {
    let text = |it: &str| Attribute::String(it.into());
    let attributes =
        [("mode", text("linear")), ("coordinate_transformation_mode", text("tf_crop_and_resize"))];
    let others = [Tensor::new(&[2], vec![f32::NAN; 2]), Tensor::new(&[1], vec![2_f32])];
    assert_refused("Resize", &attributes, &[2], &others, "no place to sample");
}

#[test]
fn a_window_of_padding_alone_is_found_without_visiting_every_place() {
    for number in 0..3 * 3 * 3 * 6 * 6 * 4 {
        let mut rest: usize = number;
        let [kernel, stride, dilation, before, after, pixels] = [3, 3, 3, 6, 6, 4].map(|base| {
            let digit = rest % base;
            rest /= base;
            digit
        });
        let window = Window {
            kernel: [kernel + 1, 1],
            stride: [stride + 1, 1],
            dilation: [dilation + 1, 1],
            pad_before: [before, 0],
            pad_after: [after, 0],
        };
        if window.check([pixels, 1]).is_ok() {
            let meets =
                |place| (0..=kernel).any(|tap| window.pixel(0, place, tap, pixels).is_some());
            let expected = (0..window.output([pixels, 1])[0]).all(meets);
            assert_eq!(window.always_meets([pixels, 1]), expected, "{window:?} on {pixels}");
        }
    }
}

#[test]
fn loops_that_are_too_long_are_refused() {
    let forever = [("body", body(&["pass", "goes_on", "it"], &["goes_on", "it"], vec![]))];
    let scan = [("body", body(&["it"], &["it"], vec![])), ("num_scan_inputs", Int(1))];
    for node in [node("Loop", &["", "", "x"], "y", &forever), node("Scan", &["x"], "y", &scan)] {
        let error = run(vec![node], &[("x", zeros(&[HUGE, 0]))]).unwrap_err();
        assert!(format!("{error:#}").contains("passes allowed"), "{error:#}");
    }
}

#[test]
fn a_loop_is_given_up_only_if_nothing_can_end_it() {
    // Each pass moves `far` on by `step`, which reaches the condition through `near` a pass later.
    let search = |step: f32, ends_on: &str| {
        let nodes = vec![
            node("Add", &["far", "step"], "further", &[]),
            node("Cast", &["pass"], "passes", &[("to", Int(1))]),
            node("Greater", &[ends_on, "goal"], "is_there", &[]),
            node("Not", &["is_there"], "more", &[]),
            // It fails from the 99th pass on, so that the limit itself is never what ends a run.
            node("Gather", &["table", "pass"], "entry", &[]),
        ];
        let outputs = ["more", "far", "further", "entry"];
        let body = [("body", body(&["pass", "goes_on", "near", "far"], &outputs, nodes))];
        let number = |it: f32| Tensor::new(&[], vec![it]);
        let inputs = [
            ("x", number(0.0)),
            ("step", number(step)),
            ("goal", number(20.0)),
            ("table", zeros(&[99])),
        ];
        run(vec![node("Loop", &["", "", "x", "x"], "y", &body)], &inputs)
    };
    assert_eq!(search(1.0, "near").unwrap()[0].to_vec::<f32>(), [22.0]);
    assert_eq!(search(0.0, "passes").unwrap()[0].to_vec::<f32>(), [0.0]);
    for (step, ends_on) in [(0.0, "near"), (f32::NAN, "near"), (1.0, "goal")] {
        let error = search(step, ends_on).unwrap_err();
        assert!(format!("{error:#}").contains("passes allowed"), "{error:#}");
    }
}

#[test]
fn subgraphs_may_nest_only_so_deep() {
    let nested = |depth: usize| {
        let innermost = node("Neg", &["x"], "y", &[]);
        let outermost = (0..depth).fold(innermost, |inner, _| {
            let mut branch =
                node("If", &["yes"], "y", &[("else_branch", body(&[], &["x"], vec![]))]);
            branch.attributes.insert("then_branch".into(), body(&[], &["y"], vec![inner]));
            branch
        });
        let yes = Tensor::filled(DType::Bool, &[], 1.0);
        run(vec![outermost], &[("x", Tensor::new(&[], vec![2_f32])), ("yes", yes)])
    };
    assert_eq!(nested(64).unwrap()[0].to_vec::<f32>(), [-2.0]);
    assert!(nested(65).unwrap_err().to_string().contains("nested over 64 deep"));
}
