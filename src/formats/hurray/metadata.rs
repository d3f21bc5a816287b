//! A file's keys and values. A value that is not a string is shown as JSON, and kept as it was.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{BufMut, Bytes};
use serde_json::{Value, json};

use crate::formats::cursor::{Cursor, put_counted};
use crate::formats::metadata::Metadata;

const STRING: u8 = 1;
const ARRAY: u8 = 7;

/// The values that are not strings, each with its tag.
type Typed = BTreeMap<String, Bytes>;

pub fn read(section: Bytes) -> Result<(Metadata, Typed)> {
    let (mut from, mut texts, mut typed) = (Cursor(section), Metadata::new(), Typed::new());
    for _ in 0..from.read::<u32>()? {
        let (key, start) = (from.text::<u16>()?, from.0.clone());
        let value = match from.read()? {
            ARRAY => {
                let tag = from.read()?;
                ensure!(
                    (STRING..ARRAY).contains(&tag),
                    "it is damaged: the list {key:?} is of an unknown type"
                );
                from.list::<u32, _>(|from| scalar(tag, from))?.into()
            }
            tag => scalar(tag, &mut from)?,
        };
        if start[0] != STRING {
            typed.insert(key.clone(), start.slice(..start.len() - from.0.len()));
        }
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        ensure!(
            !key.is_empty() && texts.insert(key, text).is_none(),
            "it is damaged: a metadata key is empty or repeated"
        );
    }
    Ok((texts, typed))
}

fn scalar(tag: u8, from: &mut Cursor) -> Result<Value> {
    Ok(match tag {
        STRING => json!(from.text::<u32>()?),
        2 => json!(from.read::<i64>()?),
        3 => json!(from.read::<u64>()?),
        4 => from
            .read()
            .map(|it: f64| if it.is_finite() { json!(it) } else { json!(it.to_string()) })?,
        5 => match from.read::<u8>()? {
            byte @ 0..=1 => json!(byte == 1),
            _ => bail!("it is damaged: a flag in its metadata is neither true nor false"),
        },
        6 => json!(BASE64_STANDARD.encode(from.counted::<u32>()?)),
        _ => bail!("it is damaged: its metadata has a value of the unknown type {tag}"),
    })
}

pub fn encode(metadata: &Metadata, typed: &Typed) -> Result<Vec<u8>> {
    let mut section = Vec::new();
    section.put_u32_le(metadata.len() as u32);
    for (key, text) in metadata {
        put_counted::<u16>(key.as_bytes(), &mut section)?;
        match typed.get(key) {
            Some(value) => section.extend(value),
            None => {
                section.put_u8(STRING);
                put_counted::<u32>(text.as_bytes(), &mut section)?;
            }
        }
    }
    Ok(section)
}
