//! What a program may ask of the host while it is written. Those of one tensor are in
//! [`tensor`](crate::runtime::tensor).

use anyhow::{Result, ensure};

/// Each takes some hundreds of bytes.
pub const MAX_INSTRUCTIONS: usize = 1 << 22;
/// The passes of one operator that each become instructions of their own.
const MAX_UNROLLED: usize = 1 << 16;
/// The entries of a table of positions or weights.
pub const MAX_TABLE_LENGTH: usize = 1 << 28;
/// The elements of a tensor that is computed from small constants by the slow reference.
pub const MAX_WORKED_OUT: usize = 1 << 24;
/// How many views in a row a pass looks through, so that its time stays in proportion to the program.
pub const MAX_VIEWS: usize = 64;

/// The product of `sizes`, if a table may have that many entries.
pub fn table_length(sizes: &[usize]) -> Result<usize> {
    let length = sizes.iter().copied().fold(1, usize::saturating_mul);
    ensure!(
        length <= MAX_TABLE_LENGTH,
        "it needs a table of {sizes:?}, which is more than the {MAX_TABLE_LENGTH} entries allowed"
    );
    Ok(length)
}

/// Fails if `count` of `what` are too many to write one by one.
pub fn check_unrolled(count: usize, what: &str) -> Result<()> {
    ensure!(count <= MAX_UNROLLED, "it has {count} {what}, more than the {MAX_UNROLLED} allowed");
    Ok(())
}
