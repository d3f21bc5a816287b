//! Writes the man pages, from the flags and from the tables of `docs/command-line.md`.

use std::fs;

use clap::{Arg, Command};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use shrew::commands::grammar;

use crate::sandbox::project_file;

/// Each under its name.
pub fn pages() -> Vec<(String, String)> {
    let mut root = grammar().disable_help_subcommand(true);
    root.build();
    let commands = Vec::from_iter([&root].into_iter().chain(root.get_subcommands()));
    let names = Vec::from_iter(commands.iter().map(|it| it.get_display_name().unwrap_or("shrew")));
    let pages = commands.iter().zip(&names).map(|(&command, &name)| {
        let others = names.iter().filter(|it| **it != name).map(|it| format!("{it}(1)"));
        (name.into(), page(command, name, &Vec::from_iter(others).join(", ")))
    });
    pages.collect()
}

fn page(command: &Command, name: &str, others: &str) -> String {
    let source = concat!("shrew ", env!("CARGO_PKG_VERSION"));
    let mut roff = Roff::new();
    // A flag that is hyphenated can be neither searched for nor copied.
    roff.control("TH", [&*name.to_uppercase(), "1", "\"\"", source, "shrew manual"]);
    roff.control("nh", []).control("ad", ["l"]);
    roff.control("SH", ["NAME"])
        .text([roman(format!("{name} - {}", command.get_about().unwrap()))]);
    roff.control("SH", ["SYNOPSIS"]);
    verbatim(&mut roff, &command.clone().render_usage().to_string().replacen("Usage:", "", 1));
    roff.control("SH", ["DESCRIPTION"]);
    // The summary is the description's first sentence.
    let description = command.get_long_about().unwrap().to_string().replacen("\n\n", " ", 1);
    for (at, paragraph) in description.split("\n\n").enumerate() {
        if at > 0 {
            roff.control("PP", []);
        }
        roff.text([roman(paragraph)]);
    }
    if command.has_subcommands() {
        let commands = command.get_subcommands();
        let rows = commands.map(|it| [it.get_name().into(), it.get_about().unwrap().to_string()]);
        list(&mut roff, "COMMANDS", rows);
    }
    let head = roff.render();

    let mut options = Vec::new();
    let in_one_paragraph = |arg: Arg| match arg.get_long_help().map(ToString::to_string) {
        Some(help) => arg.long_help(help.replace("]\n\n", "]. ").replace("\n\n", " ")),
        None => arg,
    };
    Man::new(command.clone().mut_args(in_one_paragraph))
        .render_options_section(&mut options)
        .unwrap();
    let options = String::from_utf8(options).unwrap();
    let options = options.split_once(".SH OPTIONS").unwrap().1.replace(".SH ", ".SS ");

    let mut roff = Roff::new();
    // They are written to fit 80 columns with this indent.
    roff.control("SH", ["EXAMPLES"]).control("in", ["2n"]);
    verbatim(
        &mut roff,
        &command.get_after_help().unwrap().to_string().replacen("Examples:", "", 1),
    );
    list(&mut roff, "EXIT STATUS", table("Exit status"));
    list(&mut roff, "ENVIRONMENT", table("Environment"));
    roff.control("SH", ["SEE ALSO"]).text([roman(others)]).control("PP", []);
    roff.text([roman("The folder docs/ in shrew's source has a page for each job.")]);
    format!("{head}.SH OPTIONS{options}{}", roff.to_roff())
}

fn verbatim(roff: &mut Roff, text: &str) {
    roff.control("nf", []);
    text.trim().lines().for_each(|line| _ = roff.text([roman(line.trim())]));
    roff.control("fi", []);
}

fn list(roff: &mut Roff, title: &str, rows: impl IntoIterator<Item = [String; 2]>) {
    roff.control("SH", [title]);
    for [term, meaning] in rows {
        roff.control("TP", []).text([bold(term)]).text([roman(meaning)]);
    }
}

/// The rows under a heading of the manual, without their markup.
fn table(heading: &str) -> Vec<[String; 2]> {
    let manual = fs::read_to_string(project_file("docs/command-line.md")).unwrap();
    let section = manual.split("\n## ").find(|it| it.starts_with(heading)).unwrap();
    let plain = |cell: &str| {
        let parts = cell.trim().split('[').map(|it| match it.split_once("](") {
            Some((text, rest)) => [text, rest.split_once(')').unwrap().1].concat(),
            None => it.into(),
        });
        String::from_iter(parts).replace('`', "")
    };
    let rows = section.lines().filter(|it| it.starts_with('|')).skip(2);
    rows.map(|row| [1, 2].map(|at| plain(row.split('|').nth(at).unwrap()))).collect()
}
