//! Tells a file's format from its first bytes, and says what it is if shrew cannot open it.

use anyhow::{Result, bail, ensure};

use super::cursor::cut_short;
use super::text::{HEAD_BYTES, check_not_placeholder, is_text, trimmed};
use super::{checkpoint, gguf, hurray, npy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    Safetensors,
    Onnx,
    Hurray,
    HurrayStream,
    Gguf,
    Checkpoint,
    Zip,
    Pickle,
    Npy,
    Json,
    Text,
}

const MAGICS: [(&[u8], Signature); 7] = [
    (gguf::MAGIC, Signature::Gguf),
    (hurray::FILE_MAGIC, Signature::Hurray),
    (b"HRRY\x01", Signature::HurrayStream),
    (checkpoint::MAGIC, Signature::Checkpoint),
    (b"PK\x03\x04", Signature::Zip),
    (b"PK\x05\x06", Signature::Zip),
    (npy::MAGIC, Signature::Npy),
];

const KNOWN: &str =
    "shrew reads safetensors, ONNX, GGUF, PyTorch checkpoints, Hurray, .shrew, npy, npz and .sw";

pub fn identify(bytes: &[u8]) -> Result<Signature> {
    let head = &bytes[..bytes.len().min(HEAD_BYTES)];
    // Safetensors has no signature, only a 64-bit length and then JSON. It goes first because the
    // length's low bytes can spell another format's.
    if is_safetensors(head) {
        return Ok(Signature::Safetensors);
    }
    let fits =
        |magic: &[u8]| head.starts_with(magic) || (!head.is_empty() && magic.starts_with(head));
    if let Some((magic, signature)) = MAGICS.into_iter().find(|it| fits(it.0)) {
        ensure!(head.len() > magic.len(), cut_short());
        return Ok(signature);
    }
    if is_text(head) { identify_text(head) } else { identify_binary(head) }
}

fn identify_text(head: &[u8]) -> Result<Signature> {
    check_not_placeholder(head)?;
    match trimmed(head) {
        [b'{' | b'[', ..] => Ok(Signature::Json),
        // A safetensors header is text too, once damage leaves no zero in its length.
        _ if has_json_after_length(head) => Ok(Signature::Safetensors),
        _ => Ok(Signature::Text),
    }
}

fn identify_binary(head: &[u8]) -> Result<Signature> {
    match head {
        [0x80, 2..=5, ..] if head.len() > 8 => Ok(Signature::Pickle),
        [b'H', b'R', b'R', b'Y', major, ..] => {
            bail!("it is a Hurray stream of version {major}, and shrew reads version 1")
        }
        [0x89, b'H', b'D', b'F', ..] => bail!("it is an HDF5 file; {KNOWN}"),
        [0x1f, 0x8b, ..] => bail!("it is compressed with gzip; unpack it with `gunzip` first"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("it is UTF-16 text; save it as UTF-8"),
        // ONNX has no signature either: this is the IR version, then the tag of a later field.
        [0x08, 1..=127, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => Ok(Signature::Onnx),
        // Its length is damaged, which its reader will say.
        _ if has_json_after_length(head) => Ok(Signature::Safetensors),
        _ if head.len() <= 8 => bail!(cut_short()),
        _ if image::guess_format(head).is_ok() => {
            bail!(
                "it is an image, not a model; name the model first, as in `shrew infer MODEL IMAGE`"
            )
        }
        _ => bail!("it is damaged, or in a format that shrew does not know; {KNOWN}"),
    }
}

fn is_safetensors(head: &[u8]) -> bool {
    matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

fn has_json_after_length(head: &[u8]) -> bool {
    head.get(8..10) == Some(b"{\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_files_are_named() {
        let cases: [(&[u8], &str); 10] = [
            (b"", "empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "lfs pull"),
            (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
            (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "image"),
            (b"\xff\xd8\xff\xe0\0\x10JFIF\0", "image"),
            (b"HRRYF", "cut short"),
            (b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
            (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", "gunzip"),
            (b"\xff\xfe@\0m\0o\0d\0", "UTF-8"),
            (&[0; 64], "does not know"),
        ];
        for (bytes, expected) in cases {
            let error = identify(bytes).unwrap_err().to_string();
            assert!(error.contains(expected), "{expected}: {error}");
        }
    }

    #[test]
    fn a_header_length_may_spell_another_signature() {
        for start in [b"\x1f\x8b\x08\0", b"\x80\x02\0\0", b"BM\0\0", b"\x08\x07\x12\0"] {
            let head = [&start[..], b"\0\0\0\0{\"a\":"].concat();
            assert_eq!(identify(&head).unwrap(), Signature::Safetensors);
        }
    }

    #[test]
    fn other_text_is_left_to_the_compiler() {
        assert_eq!(identify("// réseau\r\n\t@model {}".as_bytes()).unwrap(), Signature::Text);
    }
}
