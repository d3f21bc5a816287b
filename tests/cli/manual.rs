//! The manual stays true to the binary.

use std::{env, fs};

use shrew::commands::grammar;
use shrew::runtime::lower;

use crate::man;
use crate::sandbox::{Sandbox, project_file};

/// Fails unless the project's file is `fresh`, or makes it so.
#[track_caller]
fn keep_current(name: &str, fresh: &str) {
    let path = project_file(name);
    match env::var_os("UPDATE_MAN") {
        Some(_) => fs::write(path, fresh).unwrap(),
        None => assert!(
            fs::read_to_string(path).is_ok_and(|kept| kept == fresh),
            "{name} is out of date; run `UPDATE_MAN=1 cargo test manual`"
        ),
    }
}

fn command_names() -> Vec<String> {
    grammar().get_subcommands().map(|it| it.get_name().into()).collect()
}

#[test]
fn man_pages_match_the_flags() {
    let pages = man::pages();
    pages.iter().for_each(|(name, page)| keep_current(&format!("man/{name}.1"), page));
    assert_eq!(fs::read_dir(project_file("man")).unwrap().count(), pages.len());
}

#[test]
fn help_is_short_and_ends_with_examples_that_fit_a_terminal() {
    let sandbox = Sandbox::new();
    for name in command_names().into_iter().chain([String::new()]) {
        let ran = sandbox.command(&format!("{name} --help")).env("COLUMNS", "80").output().unwrap();
        let help = String::from_utf8(ran.stdout).unwrap();
        let (flags, examples) = help.split_once("\nExamples:\n").unwrap();
        assert!(flags.lines().count() <= 90, "{help}");
        // One that was too long has been wrapped, and its second line is no command.
        assert!(examples.lines().all(|it| it.contains("shrew ")), "{examples}");
    }
    let long = sandbox.run("help train").exits(0);
    assert!(long.stdout().contains("A flag beats a checkpoint's setting"));
}

#[test]
fn every_shell_learns_every_command() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let ran = sandbox.run(&format!("completions {shell}")).exits(0);
        for word in command_names().iter().map(String::as_str).chain(["min-agreement"]) {
            assert!(ran.stdout().contains(word), "{shell} lacks {word}");
        }
    }
    assert!(sandbox.run("completions bash").stdout().contains("compopt -o filenames"));
    assert!(sandbox.run("completions zsh").stdout().contains("'*:images"));
    sandbox.run("completions bsh").exits(2).says("'bash'");
}

#[test]
fn a_slip_gets_the_nearest_name() {
    let sandbox = Sandbox::with_model();
    sandbox.write("flowers.csv", "width,species\n1,a\n2,b\n3,a\n4,b\n");
    for (arguments, status, nearest) in [
        ("trian", 2, "'train'"),
        ("train --dataset mnist --epoch 1", 2, "'--epochs'"),
        ("train --dataset mnist --precision bf15", 2, "'bf16'"),
        ("quantize mnist.safetensors --scheme mxpf4", 2, "'mxfp4'"),
        ("train --dataset minst", 1, "did you mean `mnist`?"),
        ("train --dataset cifar", 1, "did you mean `cifar10`?"),
        ("train --dataset flower.csv", 1, "did you mean `flowers.csv`?"),
        ("train --dataset flowers.csv --target specis", 1, "species"),
        ("inspect ./flower.csv", 1, "did you mean `./flowers.csv`?"),
        ("train resent --dataset mnist", 1, "did you mean `resnet`?"),
        ("inspect mnist.safetensor", 1, "did you mean `mnist.safetensors`?"),
        ("inspect mlp --only dden", 1, "try \"*dden*\""),
        ("inspect mlp --only hodden*", 1, "the nearest is \"hid"),
        ("inspect flowers.csv", 1, "is a table, not a model"),
        ("inspect mlp --only haed.bias", 1, "the nearest is \"head.bias\""),
    ] {
        sandbox.run(arguments).exits(status).says(nearest);
    }
}

#[test]
fn the_first_example_of_the_language_trains() {
    let manual = fs::read_to_string(project_file("docs/sw-language.md")).unwrap();
    let sandbox = Sandbox::with_data();
    sandbox.write("my.sw", manual.split("```").nth(1).unwrap().strip_prefix("sw").unwrap());
    let report = sandbox.run("train my.sw --dataset mnist --data-dir data --json").json();
    assert!(report["metrics"]["accuracy"].as_f64().unwrap() > 0.85, "{report}");
}

#[test]
fn the_list_of_operators_matches_the_table() {
    const START: &str =
        "<!-- From here on, `UPDATE_MAN=1 cargo test manual` writes this page. -->\n";
    let kept = fs::read_to_string(project_file("docs/operators.md")).unwrap();
    let mut fresh = kept.split_once(START).unwrap().0.to_owned() + START;
    for (domain, operators) in lower::supported() {
        let domain = if domain.is_empty() { "ai.onnx" } else { domain };
        fresh += &format!("\n### `{domain}`: {} operators\n\n", operators.len());
        fresh += &operators.chunks(8).map(|it| it.join(", ")).collect::<Vec<_>>().join(",\n");
        fresh += "\n";
    }
    keep_current("docs/operators.md", &fresh);
}
