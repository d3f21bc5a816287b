//! Questions about lists and strings.

use anyhow::Context;

use super::Table;
use crate::formats::sw::value::Value;

pub const TABLE: Table = &[
    (&["length"], |site| Ok(Value::Int(site.next::<Vec<Value>>("list")?.len() as i64))),
    (&["item"], |site| {
        let (list, index): (Vec<Value>, usize) = (site.next("list")?, site.next("index")?);
        list.get(index)
            .cloned()
            .with_context(|| format!("a list of {} has no item {index}", list.len()))
    }),
    (&["contains"], |site| {
        let (text, part): (String, String) = (site.next("text")?, site.next("part")?);
        Ok(Value::Bool(text.contains(&part)))
    }),
];
