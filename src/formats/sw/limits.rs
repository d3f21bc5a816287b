//! What a program may ask for. Within these, compiling neither hangs nor overflows the stack.

pub const MAX_FILE_BYTES: usize = 1 << 20;
/// A program's own file and all that it imports.
pub const MAX_FILES: usize = 64;
/// For names in the text, and for the keys of parameters.
pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_STRING_BYTES: usize = 4096;
/// Brackets, calls and operators inside one another.
pub const MAX_NESTING: usize = 64;
/// The same while evaluating, where it adds up across graphs that call one another.
pub const MAX_DEPTH: usize = 128;
/// Counting the items of the lists inside it.
pub const MAX_LIST_ITEMS: usize = 1024;
pub const MAX_ROUNDS: usize = 4096;
/// Expressions evaluated, types checked, parameters declared and arguments passed.
pub const MAX_STEPS: usize = 1_000_000;
pub const MAX_NODES: usize = 100_000;
/// In all the parameters together.
pub const MAX_PARAMETER_VALUES: usize = 1 << 30;
pub const MAX_RANGE: usize = 1 << 24;
/// For a kernel, a stride and padding.
pub const MAX_WINDOW: usize = 1 << 16;
