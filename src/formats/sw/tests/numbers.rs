//! What compiled programs compute, against values worked by hand or by plain loops.

use anyhow::Result;
use proptest::prelude::*;
use proptest::sample::select;

use super::{compile, graph, model};
use crate::model::Model;
use crate::runtime::autodiff::gradients;
use crate::runtime::graph::Dim;
use crate::runtime::lower::{Mode, lower};
use crate::runtime::program::{Builder, Type};
use crate::runtime::tensor::Tensor;
use crate::runtime::{Device, Session};

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Inference,
    Training,
    /// Gives the gradient of the first output with respect to the input.
    Backward,
}

fn open(model: &Model) -> Result<Session> {
    let mut session = Session::open(Device::Cpu, 1)?;
    model.tensors.iter().try_for_each(|(key, named)| session.store(key, &named.tensor))?;
    Ok(session)
}

fn run_in(session: &mut Session, model: &Model, x: Tensor, pass: Pass) -> Result<Tensor> {
    let mut b = Builder::default();
    let (input, key) = (b.input(Type::of(&x)), b.constant(Tensor::new(&[], vec![1_i64])));
    let mode = if pass == Pass::Training {
        Mode::Training { key, share: crate::runtime::lower::Share::whole(1) }
    } else {
        Mode::Evaluation
    };
    let mut result = lower(&mut b, model.graph()?, &model.tensors, &[input], mode)?[0];
    if pass == Pass::Backward {
        result = gradients(&mut b, result, &[input])?[0].unwrap();
    }
    let executable = session.compile(b.finish(&[result]))?;
    Ok(session.run(&executable, &[x])?.remove(0))
}

fn run(model: &Model, x: Tensor, pass: Pass) -> Result<Tensor> {
    run_in(&mut open(model)?, model, x, pass)
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &[f64], case: &str) {
    let found: Vec<f64> = found.to_vec();
    let agrees = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-4 * b.abs().max(1.0));
    assert!(agrees && found.len() == expected.len(), "{case}: {found:?} is not {expected:?}");
}

fn matrix() -> Tensor {
    Tensor::new(&[2, 3], vec![1.0_f32, -2.0, 3.0, 0.0, 4.0, -1.0])
}

#[test]
fn operations_give_the_values_worked_by_hand() {
    let cases: &[(&str, &[f64])] = &[
        ("1 - x * 2 + 1", &[0., 6., -4., 2., -6., 4.]),
        ("-x ** 2", &[1., 4., 9., 0., 16., 1.]),
        ("pow(2, x)", &[2., 0.25, 8., 1., 16., 0.5]),
        ("x % 2.5", &[1., 0.5, 0.5, 0., 1.5, 1.5]),
        ("range(-2, 2) % 3", &[1., 2., 0., 1.]),
        ("sum(x) * (2 ** 3 ** 2 - 10 - 2 + -7 / 2 + -7 % 4)", &[2490.]),
        ("div(sub(mul(x, x), x), add(1, 1))", &[0., 3., 3., 0., 6., 1.]),
        ("x > 0 && x != 3 || x <= -2", &[1., 1., 0., 0., 1., 0.]),
        ("!x + (x >= 3) + (0 < x) + (x == 4)", &[1., 0., 2., 1., 3., 0.]),
        (
            "rms_norm(reshape(x, shape: [N, 3]), eps: 0)",
            &[0.46291, -0.92582, 1.38873, 0., 1.68034, -0.42008],
        ),
        (
            "group_norm(reshape(x, shape: [N, 3, 1]), eps: 0)",
            &[0.16222, -1.29777, 1.13555, -0.46291, 1.38873, -0.92582],
        ),
        ("avgpool2d(image, padding: [0, 1], stride: [1, 2])", &[0.25, 1.]),
        ("avgpool1d(reshape(x, shape: [1, N, D]), stride: 1)", &[-0.5, 0.5, 2., 1.5]),
        ("maxpool1d(reshape(x, shape: [1, N, D]), kernel: 3)", &[3., 4.]),
        (
            "conv1d(reshape(x, shape: [1, 2, 3]), reshape(kernel, shape: [2, 1, 2]), groups: 2)",
            &[-1., 1., 4., 3.],
        ),
        (r#"onnx("LeakyRelu", x, alpha: 0.5)"#, &[1., -1., 3., 0., 4., -0.5]),
        (r#"onnx("Clip", x, null, 2.0) + x"#, &[2., -4., 5., 0., 6., -2.]),
        (r#"onnx("TopK", x, [1], output: 1)"#, &[2., 1.]),
        (
            r#"flatten(onnx("Pad", x, [0, 1, 0, 0], mode: "edge"), dim: 0)"#,
            &[1., 1., -2., 3., 0., 0., 4., -1.],
        ),
        ("relu(x)", &[1., 0., 3., 0., 4., 0.]),
        ("sqrt(log(exp(x * x)))", &[1., 2., 3., 0., 4., 1.]),
        ("tanh(x)", &[0.76159, -0.96403, 0.99505, 0., 0.99933, -0.76159]),
        ("silu(x)", &[0.73106, -0.23841, 2.85772, 0., 3.92806, -0.26894]),
        ("gelu(x)", &[0.84119, -0.0454, 2.99636, 0., 3.99993, -0.15881]),
        ("softmax(x, dim: 0)", &[0.73106, 0.00247, 0.98201, 0.26894, 0.99753, 0.01799]),
        ("sum(x, dim: -1)", &[2., 3.]),
        ("max(x, dim: 0)", &[1., 4., 3.]),
        ("slice(x, start: 1, size: 2)", &[-2., 3., 4., -1.]),
        ("broadcast(slice(x, size: 1), shape: [N, 2])", &[1., 1., 0., 0.]),
        ("global_avgpool(image)", &[5. / 6.]),
        (r#"activation(x, name: "gelu")"#, &[0.84134, -0.0455, 2.99595, 0., 3.99987, -0.15866]),
        (r#"sum(x) * if contains("wide", "id") { item([1, 7], length([0])) } else { 0 }"#, &[35.]),
        // The second row's scores are -1.1 and 1.7, so it keeps 0.94268 of itself.
        (
            "attention(row, row, row, causal: true, scale: 0.1)",
            &[1., -2., 3., 0.05732, 3.65606, -0.7707],
        ),
        ("attention(row, row, row, causal: true, window: 1)", &[1., -2., 3., 0., 4., -1.]),
        (
            "rotary(slice(row, size: 2), slice(x, size: 1), 1 - slice(x, size: 1))",
            &[1., -2., -4., 0.],
        ),
        ("mean(x, dim: 0)", &[0.5, 1., 1.]),
        ("x @ transpose(x)", &[14., -11., -11., 17.]),
        ("linear(x, x, sum(x, dim: 1))", &[16., -8., -9., 20.]),
        ("linear(x, x, sum(x, dim: 1), bias: false)", &[14., -11., -11., 17.]),
        ("linear(reshape(x, shape: [N, 1, D]), x, sum(x, dim: 1))", &[16., -8., -9., 20.]),
        ("reshape(transpose(x), shape: [-1, N * D / 2])", &[1., 0., -2., 4., 3., -1.]),
        ("sum(cat(x, -x, x, dim: 1), dim: 0)", &[1., 2., 2., -1., -2., -2., 1., 2., 2.]),
        ("sum(x) * (N + 1) / sqrt(D * 3) + 1.0 / N", &[5.5]),
        ("range(D + 4, N, -2)", &[7., 5., 3.]),
        ("embedding(1 - range(N), x)", &[0., 4., -1., 1., -2., 3.]),
        ("repeat(3) { add(x, x) }", &[4., -8., 12., 0., 16., -4.]),
        ("if N > D || !(D % 2) { x } else { -x }", &[-1., 2., -3., 0., -4., 1.]),
        ("dropout(x, p: 0.9)", &[1., -2., 3., 0., 4., -1.]),
        ("mse_loss(x, relu(x))", &[5. / 6.]),
        // The rows' log-sum-exps are 3.13285 and 4.02474.
        ("cross_entropy(x, range(N))", &[(2.13285 + 0.02474) / 2.]),
        ("cross_entropy(x, x * 0 + 1 / 3.0)", &[(3.13285 - 2. / 3. + 4.02474 - 1.) / 2.]),
        // The rows have means 2/3 and 1, and variances 38/9 and 42/9.
        (
            "layer_norm(x, ones * 2, ones, eps: 0)",
            &[1.32444, -1.59554, 3.2711, 0.07418, 3.77746, -0.85164],
        ),
        ("maxpool2d(-relu(image) - 1, kernel: 2, padding: 1)", &[-2., -1., -1., -1.]),
        (
            "conv2d(image, kernel, sum(ones, keepdim: true), padding: [0, 1], stride: [1, 2])",
            &[4., 7.],
        ),
    ];
    for (expression, expected) in cases {
        let body = format!(
            r#"param ones: 3 {{ init: "ones"; }};
            param kernel: Tensor<[1, 1, 2, 2], f32> {{ init: "ones"; }};
            node row {{ op: reshape(x, shape: [1, N, 3]); }}
            node image {{ op: reshape(x, shape: [1, 1, N, D]); }}
            output {expression};"#
        );
        let result = run(&model(&graph("N, D", &body)), matrix(), Pass::Inference);
        assert_close(&result.expect(expression), expected, expression);
    }
}

#[test]
fn what_compiling_cannot_settle_is_checked_in_the_run() {
    for (shape, body, expected) in [
        ("N, D", r#"@assert D <= N, "too wide"; output x;"#, "too wide"),
        ("N, D", "node h: Tensor<[N, 4], f32> { op: x; } output h;", "declared as f32 [N, 4]"),
        ("N, D", r#"output onnx("Slice", x, [0], [5], [1]);"#, "axis 1 of Slice was taken to be 5"),
        ("N, 2 * N", "output x;", "declared as f32 [N, 2*N]"),
        ("N, D", "output embedding(range(N) - 1, x);", "outside a table of 2 rows"),
        ("N, D", "output cross_entropy(x, range(N) + 2);", "outside a table of 3 rows"),
    ] {
        let error = run(&model(&graph(shape, body)), matrix(), Pass::Inference).unwrap_err();
        assert!(format!("{error:#}").contains(expected), "{body}: {error:#}");
    }
}

#[test]
fn no_grad_stops_gradients() {
    let body = "node h { op: x * x; @hint no_grad; } output sum(h * x);";
    let gradient = run(&model(&graph("2, 3", body)), matrix(), Pass::Backward).unwrap();
    assert_close(&gradient, &[1., 4., 9., 0., 16., 1.], body);
}

#[test]
fn batch_norm_keeps_statistics_for_inference() {
    let model = model(&graph("N, 1, 1, 1", "output y: batch_norm(x, eps: 0);"));
    let (mut session, x) = (open(&model).unwrap(), Tensor::new(&[2, 1, 1, 1], vec![1.0_f32, 5.0]));
    let mut run = |pass| run_in(&mut session, &model, x.clone(), pass).unwrap();
    assert_close(&run(Pass::Training), &[-1., 1.], "mean 3, variance 4");
    assert_close(&run(Pass::Inference), &[0.61394, 4.12217], "mean 0.3, variance 1.3");
}

#[test]
fn dropout_zeroes_its_share_and_scales_the_rest() {
    let model = model(&graph("N", "output dropout(x, p: 0.75);"));
    let result = run(&model, Tensor::new(&[4000], vec![1.0_f32; 4000]), Pass::Training).unwrap();
    let kept: Vec<f32> = result.to_vec().into_iter().filter(|&value| value != 0.0).collect();
    assert!((900..1100).contains(&kept.len()) && kept.iter().all(|&value| value == 4.0));
}

type Rows = Vec<Vec<f64>>;

/// The layers that own parameters, for one sequence, in plain loops.
struct Reference<'a> {
    model: &'a Model,
    heads: usize,
}

impl Reference<'_> {
    fn tensor(&self, name: &str, suffix: &str) -> Option<Vec<f64>> {
        Some(self.model.tensors.get(&format!("G/{name}.{suffix}"))?.tensor.to_vec())
    }

    fn dense(&self, name: &str, x: &Rows) -> Rows {
        let (weight, bias) = (self.tensor(name, "weight").unwrap(), self.tensor(name, "bias"));
        let project = |row: &Vec<f64>| {
            let units = weight.chunks(row.len()).enumerate();
            units.map(|(i, unit)| dot(row, unit) + bias.as_ref().map_or(0.0, |it| it[i])).collect()
        };
        x.iter().map(project).collect()
    }

    fn normalise(&self, name: &str, x: &Rows) -> Rows {
        let [weight, bias] = ["weight", "bias"].map(|suffix| self.tensor(name, suffix).unwrap());
        let normalise = |row: &Vec<f64>| {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            let deviation = (dot(row, row) / row.len() as f64 - mean * mean + 1e-5).sqrt();
            (0..row.len()).map(|i| (row[i] - mean) / deviation * weight[i] + bias[i]).collect()
        };
        x.iter().map(normalise).collect()
    }

    fn attend(&self, name: &str, x: &Rows, seen_from: impl Fn(usize) -> usize) -> Rows {
        let [q, k, v] = ["q", "k", "v"].map(|part| self.dense(&format!("{name}.w_{part}"), x));
        let width = x[0].len() / self.heads;
        let mix = |position: usize, column: usize| {
            let head = column / width * width..(column / width + 1) * width;
            let score = |key: &Vec<f64>| dot(&q[position][head.clone()], &key[head.clone()]);
            let seen = k[..seen_from(position)].iter();
            let weights: Vec<f64> =
                seen.map(|key| (score(key) / (width as f64).sqrt()).exp()).collect();
            let values: Vec<f64> = v.iter().map(|row| row[column]).collect();
            dot(&weights, &values) / weights.iter().sum::<f64>()
        };
        let mixed = (0..x.len()).map(|i| (0..x[0].len()).map(|column| mix(i, column)).collect());
        self.dense(&format!("{name}.w_o"), &mixed.collect())
    }

    fn block(&self, name: &str, x: &Rows) -> Rows {
        let part = |suffix| format!("{name}.{suffix}");
        let h = add(x, &self.attend(&part("attn"), &self.normalise(&part("ln1"), x), |i| i + 1));
        let mut wide = self.dense(&part("ff1"), &self.normalise(&part("ln2"), &h));
        for x in wide.iter_mut().flatten() {
            *x *= 0.5 * (1.0 + (0.797_884_56 * (*x + 0.044715 * x.powi(3))).tanh());
        }
        add(&h, &self.dense(&part("ff2"), &wide))
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &Rows, b: &Rows) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(a, b)| a + b).collect()).collect()
}

#[test]
fn attention_and_blocks_match_plain_loops() {
    let body = "node a { op: multi_head_attention(x); n_heads: 2; }
        output y: repeat(2) { transformer_block(x + a, n_heads: 2) };";
    let mut model = model(&graph("B, S, 6", body));
    let wave = |count, phase| (0..count).map(move |i: usize| ((i * i + phase) as f32).sin());
    // Norms start as the identity, which would hide one that is mixed up with another.
    for (phase, named) in model.tensors.values_mut().enumerate() {
        named.tensor =
            Tensor::new(named.tensor.shape(), wave(named.tensor.count(), phase).collect());
    }
    let x = Tensor::new(&[2, 5, 6], wave(60, 99).collect());
    let reference = Reference { model: &model, heads: 2 };
    let mut expected = Vec::new();
    for sequence in x.to_vec::<f64>().chunks(30) {
        let rows: Rows = sequence.chunks(6).map(<[f64]>::to_vec).collect();
        let attended = add(&rows, &reference.attend("a", &rows, |_| 5));
        expected.extend(reference.block("y.1", &reference.block("y.0", &attended)).concat());
    }
    assert_close(&run(&model, x, Pass::Inference).unwrap(), &expected, body);
}

/// Operations on `x`, applied inside one another with no regard for shapes.
fn any_expression() -> impl Strategy<Value = String> {
    const FORMS: &[&str] = &[
        "(A + B)",
        "(A % 2 * B)",
        "(A @ B)",
        "transpose(A)",
        "permute(A, dims: [1, 0, 3, 2])",
        "flatten(A, dim: -2)",
        "reshape(A, shape: [2, -1, 3])",
        "reshape(A, shape: [N, -1])",
        "cat(A, B, dim: -1)",
        "cat(A, B)",
        "sum(A, dim: 1, keepdim: true)",
        "mean(A, dim: 0)",
        "softmax(A, dim: 1)",
        "linear(A, B)",
        "conv2d(A, B, padding: [2, 1], stride: [1, 2])",
        "maxpool2d(A, kernel: [2, 3], stride: 2, padding: 1)",
        "batch_norm(A)",
        "transformer_block(A)",
        "embedding(range(1), A)",
        "cross_entropy(A, B)",
    ];
    Just("x".to_string()).prop_recursive(3, 8, 2, |inner| {
        let parts = (select(FORMS), inner.clone(), inner);
        parts.prop_map(|(form, a, b)| form.replace('A', &a).replace('B', &b))
    })
}

proptest! {
    #![proptest_config(crate::runtime::seeded_cases(500))]

    /// With every size fixed, whatever compiles must run, and give the shape that was promised.
    /// With the sizes left open it must give the same.
    #[test]
    fn compiled_shapes_are_those_of_the_run(expression in any_expression()) {
        let body = format!("output {expression};");
        let x = Tensor::new(&[2, 3, 4, 6], (0..144).map(|i| (i as f32).sin()).collect());
        let Ok(fixed) = compile(&graph("2, 3, 4, 6", &body.replace('N', "2"))) else { return Ok(()) };
        let result = run(&fixed, x.clone(), Pass::Inference).unwrap();
        let shape: Vec<Dim> = result.shape().iter().map(|&size| Dim::Fixed(size)).collect();
        prop_assert_eq!(&fixed.graph().unwrap().outputs[0].shape, &Some(shape.clone()));
        match compile(&graph("N, 3, ?, W", &body)) {
            Ok(open) => prop_assert_eq!(run(&open, x, Pass::Inference).unwrap(), result),
            Err(error) => prop_assert!(error.to_string().contains("depends on the inputs"), "{error}"),
        }
    }
}

#[test]
fn a_wrong_call_of_an_operator_is_named() {
    for (call, expected) in [
        (r#"onnx("Wibble", x)"#, "Wibble"),
        (r#"onnx("Relu", x, alpha: 1.0)"#, "alpha"),
        (r#"onnx("NonZero", x)"#, "must be known before"),
        (r#"onnx("Relu", x, output: 3)"#, "Relu"),
        (r#"onnx("Add", x, "x")"#, "expected a tensor"),
        ("lstm(reshape(x, shape: [1, 2, 3]))", "hidden: 128"),
        ("group_norm(reshape(x, shape: [2, 3, 1]), groups: 2)", "do not divide"),
        (r#"onnx("Swish", x)"#, "not in opset 21"),
    ] {
        let error = super::error(&graph("2, 3", &format!("output {call};")));
        assert!(error.contains(expected), "{call}: {error}");
    }
}
