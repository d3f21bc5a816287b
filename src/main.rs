use std::process::ExitCode;

use shrew::commands::{self, Allocator};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn main() -> ExitCode {
    commands::main()
}
