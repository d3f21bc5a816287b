//! Reads a file of text, whatever its line endings.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::formats;

/// Texts and tables are held in memory.
const MAX_TEXT_BYTES: u64 = 2 << 30;

/// [Decoded](decode). An error starts with its name.
pub fn read_text(path: &Path) -> Result<String> {
    read_limited(path).and_then(|it| decode(&it)).context(formats::name_of(path))
}

/// Of a file, or of standard input for `-`.
pub fn read_limited(path: &Path) -> Result<Vec<u8>> {
    let too_large = format!("it is over the limit of {} GiB", MAX_TEXT_BYTES >> 30);
    ensure!(path.metadata().map_or(0, |it| it.len()) <= MAX_TEXT_BYTES, too_large);
    let file: Box<dyn Read> = if formats::is_standard_stream(path) {
        Box::new(io::stdin())
    } else {
        Box::new(formats::open_file(path)?)
    };
    let mut bytes = Vec::new();
    ensure!(
        file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MAX_TEXT_BYTES,
        too_large
    );
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte-order mark, with `\n` at the ends of its lines.
pub fn decode(bytes: &[u8]) -> Result<String> {
    ensure!(!bytes.is_empty(), "it is empty");
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !malformed && !text.contains('\0'),
        "it is not valid {} text; save it as UTF-8 (in Excel, as \"CSV UTF-8\")",
        encoding.name()
    );
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
