//! Programs that are damaged or greedy get an error: no panic, no hang, no huge allocation.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{compile, error, examples, graph, model};
use crate::runtime::seeded_cases;

/// A model that calls `F{last}`, where each `F{n}` is `body` with `F` standing for `F{n - 1}`.
fn tower(last: usize, body: &str) -> String {
    let floors = (1..=last).map(|n| {
        format!("@graph F{n}(x: ?) {{ output {}; }}", body.replace('F', &format!("F{}", n - 1)))
    });
    let floors: String = floors.collect();
    format!(
        "@graph F0(x: ?) {{ output x; }} {floors} @graph forward(x: 1) {{ output F{last}(x); }}"
    )
}

#[test]
fn greedy_programs_meet_a_limit() {
    let output = |expression: &str| graph("N, 4, 4", &format!("output {expression};"));
    let doubling: String = (0..99).map(|n| format!("a{}: [a{n}, a{n}];", n + 1)).collect();
    for (text, limit) in [
        (output(&"(".repeat(9999)), "nested over 64"),
        (output(&"-".repeat(9999)), "nested over 64"),
        (output(&"x ** ".repeat(9999)), "nested over 64"),
        (format!("@types {{ type A = {}", "[".repeat(9999)), "nested over 64"),
        (format!("@custom_op f {{ {}", "gradient g {".repeat(9999)), "nested over 64"),
        (tower(999, "F(x)"), "nested over 128"),
        (tower(40, "F(F(x))"), "over 1000000 steps"),
        (tower(3, "repeat(999) { F(-x) }").replace("output x;", "output -x;"), "over 100000 nodes"),
        (output("repeat(4097) { relu(x) }"), "at most 4096 rounds"),
        (output("repeat(4096) { transformer_block(x) }"), "over 100000 nodes"),
        (output("range(2 ** 40)"), "at most 16777216"),
        (output("reshape(x, shape: [2 ** 62, 2 ** 62, -1])"), "2^36"),
        (graph("1", "param w: Tensor<[2 ** 15, 2 ** 15 + 1], f32>; output w;"), "over 1073741824"),
        (graph("1, 1, 2 ** 30", "output transformer_block(x);"), "over 1073741824"),
        (format!("@config {{ {doubling} }}"), "at most 1024 items"),
        ("a".repeat(257), "at most 256"),
        (format!("{:?}", "a".repeat(4097)), "at most 4096"),
        (" ".repeat((1 << 20) + 1), "at most 1048576"),
    ] {
        let message = error(&text);
        assert!(message.contains(limit) && message.len() < 600, "{message}");
    }
}

#[test]
fn a_long_sum_is_not_deep() {
    let model = model(&graph("2", &format!("output x{};", " + x".repeat(20_000))));
    assert_eq!(model.graph().unwrap().nodes.len(), 20_001);
}

const PIECES: &[&str] = &[
    "",
    "0",
    "1",
    "-1",
    "3",
    "0.5",
    "9223372036854775807",
    "N",
    "T",
    "x",
    "?",
    "null",
    "true",
    "i64",
    "bool",
    "[]",
    "[1, 2]",
    "\"",
    "é",
    "(",
    ")",
    "{",
    "}",
    ";",
    ",",
    ":",
    "@",
    "**",
    "%",
    "/",
    "<",
    "&&",
    "relu",
    "linear",
    "cat",
    "range",
    "sum",
    "flatten",
    "batch_norm",
    "embedding",
    "cross_entropy",
    "maxpool2d",
    "layer_norm",
    "repeat",
    "if",
    "call",
    "output",
    "dim",
];

/// Words and numbers stay whole, so that most damage gets past the parser.
fn words(text: &str) -> Vec<&str> {
    let is_word = |c: &u8| c.is_ascii_alphanumeric() || b"_.@".contains(c);
    let runs = text.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b) || !b.is_ascii());
    runs.map(|run| str::from_utf8(run).unwrap()).filter(|run| *run != " ").collect()
}

proptest! {
    #![proptest_config(seeded_cases(2000))]

    #[test]
    fn damaged_programs_never_panic(
        example in select(examples()),
        edits in prop::collection::vec((any::<Index>(), select(PIECES)), 1..3),
    ) {
        let mut words = words(example);
        for (place, piece) in edits {
            *place.get_mut(&mut words) = piece;
        }
        if let Err(error) = compile(&words.join(" ")) {
            let message = format!("{error:#}");
            prop_assert!(message.starts_with("net.sw:") && message.ends_with('^'), "{message}");
        }
    }
}

#[test]
fn the_widest_attention_counts_its_heads() {
    let text = graph("1, 1, 2 ** 36", "output attention(x, x, x, n_heads: 2 ** 35);");
    let node = model(&text).graph.unwrap().nodes.remove(0);
    assert_eq!(node.attributes["kv_num_heads"], crate::runtime::graph::Attribute::Int(1 << 35));
}
