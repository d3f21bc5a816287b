//! Text, and the kinds of it that a failed download leaves in place of a file.

use anyhow::{Result, ensure};

/// How much of a file its format is told from.
pub const HEAD_BYTES: usize = 512;

pub fn is_text(bytes: &[u8]) -> bool {
    let head = &bytes[..bytes.len().min(HEAD_BYTES)];
    let is_binary = head.len() <= 8 && str::from_utf8(head).is_err();
    !is_binary && head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

pub fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// From its first letter on.
pub fn trimmed(text: &[u8]) -> &[u8] {
    without_byte_order_mark(text).trim_ascii_start()
}

pub fn check_not_lfs_pointer(text: &[u8]) -> Result<()> {
    ensure!(
        !trimmed(text).starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

/// For text where a model or its data should be.
pub fn check_not_placeholder(text: &[u8]) -> Result<()> {
    ensure!(!text.is_empty(), "it is empty; check the command or download that made it");
    ensure!(
        !trimmed(text).starts_with(b"<"),
        "it is a web page (HTML or XML), not the file itself; download the raw file instead"
    );
    check_not_lfs_pointer(text)
}
