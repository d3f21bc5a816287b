//! Finds the tensors among a pickle's containers, and names each by the keys that lead to it.
//!
//! Numbers and strings become metadata. Objects of other classes are skipped and listed.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::pickle::{Id, Object, Pickle};
use super::tensors::{self, Storages};
use crate::formats::metadata::{Metadata, OUR_PREFIX};
use crate::formats::scales;
use crate::model::{Entries, Stored};

const MAX_DEPTH: usize = 100;
/// Containers that share their items can stand for vastly more than the file holds. Each item
/// that is reached costs `ITEM_COST` and the length of its name and its text, and each object in the
/// file adds to the budget.
const BUDGET: usize = 256 << 20;
const ITEM_COST: usize = 128;
/// A long history of training is not worth its place in a header.
const MAX_METADATA_KEYS: usize = 10_000;
/// More are only counted.
const MAX_LISTED: usize = 50;

const DICTS: [&str; 2] = ["collections.OrderedDict", "collections.defaultdict"];
const SEQUENCES: [&str; 3] = ["torch.Size", "builtins.set", "__builtin__.set"];
/// Where a `torch.nn.Module` keeps its tensors and its children.
const MODULE_FIELDS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

struct Walk<'a> {
    pickle: &'a Pickle,
    storages: Storages<'a>,
    entries: Entries,
    metadata: Metadata,
    skipped: Vec<String>,
    /// The first name that two paths led to.
    clash: Option<String>,
    /// The containers that are being walked.
    open: Vec<Id>,
    spent: usize,
}

pub fn collect(pickle: &Pickle, storages: Storages) -> Result<Stored> {
    let (entries, metadata) = Default::default();
    let mut walk = Walk {
        pickle,
        storages,
        entries,
        metadata,
        skipped: vec![],
        clash: None,
        open: vec![],
        spent: 0,
    };
    walk.visit("", pickle.root)?;
    let mut model = scales::weights_alone(walk.entries);
    let is_full = walk.metadata.len() == MAX_METADATA_KEYS;
    model.warnings.extend(is_full.then(|| {
        format!("only its first {MAX_METADATA_KEYS} numbers and strings are kept as metadata")
    }));
    model.warnings.extend(walk.clash.map(|name| {
        format!("several tensors would be named {name:?}, so later ones have a number after #")
    }));
    model.card.metadata = walk.metadata;
    if !walk.skipped.is_empty() {
        let rest = walk.skipped.split_off(MAX_LISTED.min(walk.skipped.len())).len();
        let rest = if rest > 0 { format!(", and {rest} more") } else { String::new() };
        model.warnings.push(format!(
            "skipped what is not a tensor or plain data: {}{rest}",
            walk.skipped.join(", ")
        ));
    }
    Ok(model)
}

fn joined(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

impl Walk<'_> {
    fn spend(&mut self, cost: usize) -> Result<()> {
        self.spent += cost;
        ensure!(
            self.spent <= BUDGET + 2 * ITEM_COST * self.pickle.objects.len(),
            "its containers are shared so often that they unfold to far more than it holds; save its state_dict alone"
        );
        Ok(())
    }

    fn scalar(&mut self, id: Id) -> Result<Option<Value>> {
        let object = &self.pickle.objects[id];
        self.spend(1 + if let Object::Text(text) = object { text.len() } else { 0 })?;
        Ok(Some(match object {
            Object::None => Value::Null,
            Object::Bool(flag) => json!(flag),
            Object::Int(number) => {
                i64::try_from(*number).map_or_else(|_| json!(number.to_string()), Value::from)
            }
            Object::Float(number) if number.is_finite() => json!(number),
            Object::Float(number) => json!(number.to_string()),
            Object::Text(text) => json!(text),
            _ => return Ok(None),
        }))
    }

    /// A scalar or a list of them, as text.
    fn plain(&mut self, id: Id) -> Result<Option<String>> {
        let value = match &self.pickle.objects[id] {
            Object::Sequence(items) => {
                items.iter().map(|&it| self.scalar(it)).collect::<Result<Option<Value>>>()?
            }
            _ => self.scalar(id)?,
        };
        Ok(value.map(|it| it.as_str().map_or_else(|| it.to_string(), String::from)))
    }

    fn skip(&mut self, path: &str, what: &str) {
        self.skipped
            .push(format!("{} ({what:.80})", if path.is_empty() { "the whole" } else { path }));
    }

    fn visit(&mut self, path: &str, id: Id) -> Result<()> {
        self.spend(ITEM_COST + path.len())?;
        if self.open.contains(&id) {
            return Ok(());
        }
        ensure!(self.open.len() < MAX_DEPTH, "its containers are nested over {MAX_DEPTH} deep");
        if let Some(text) = self.plain(id)? {
            let escape = if path.is_empty() || path.starts_with(OUR_PREFIX) { "_" } else { "" };
            if self.metadata.len() < MAX_METADATA_KEYS {
                self.metadata.insert(format!("{escape}{path}"), text);
            }
            return Ok(());
        }
        self.open.push(id);
        let pickle = self.pickle;
        match &pickle.objects[id] {
            Object::Sequence(items) => {
                for (index, &item) in items.iter().enumerate() {
                    self.visit(&joined(path, &index.to_string()), item)?;
                }
            }
            Object::Dict(pairs) => self.visit_pairs(path, pairs)?,
            &Object::Call { maker, arguments, state, ref items } => {
                // A legacy file names a module's class within a reference, beside its source.
                let class = match pickle.objects[maker] {
                    Object::Persistent(fields) => {
                        pickle.items(fields).get(1).copied().unwrap_or(maker)
                    }
                    _ => maker,
                };
                self.visit_call(
                    path,
                    pickle.name(class).unwrap_or("a call"),
                    arguments,
                    state,
                    items,
                )?;
            }
            Object::Global(name) => self.skip(path, name),
            Object::Persistent(_) => self.skip(path, "a storage"),
            _ => self.skip(path, "bytes"),
        }
        self.open.pop();
        Ok(())
    }

    fn visit_pairs(&mut self, path: &str, pairs: &[(Id, Id)]) -> Result<()> {
        for (index, &(key, value)) in pairs.iter().enumerate() {
            let key = self.plain(key)?.unwrap_or_else(|| index.to_string());
            self.visit(&joined(path, &key), value)?;
        }
        Ok(())
    }

    fn visit_call(
        &mut self,
        path: &str,
        maker: &str,
        arguments: Id,
        state: Option<Id>,
        items: &[(Id, Id)],
    ) -> Result<()> {
        let pickle = self.pickle;
        let fields = state.map_or(&[][..], |it| pickle.pairs(it));
        self.spend(fields.len() + items.len())?;
        let field = |name| fields.iter().find(|it| pickle.name(it.0) == Some(name)).map(|it| it.1);
        match (
            maker.strip_prefix("torch._utils._rebuild_").unwrap_or(maker),
            pickle.items(arguments),
        ) {
            ("tensor" | "tensor_v2" | "tensor_v3", arguments) => {
                let name = if path.is_empty() { "tensor" } else { path };
                let entry = tensors::rebuild(pickle, maker, arguments, self.storages)
                    .with_context(|| format!("tensor {name:?}"))?;
                self.spend(8 * entry.shape.len())?;
                let mut name = name.to_owned();
                if self.entries.contains_key(&name) {
                    self.clash.get_or_insert(name.clone());
                    name += &format!("#{}", self.entries.len());
                }
                ensure!(
                    self.entries.insert(name, entry).is_none(),
                    "the names of its tensors clash"
                );
            }
            ("parameter" | "parameter_with_state", &[tensor, ..]) => self.visit(path, tensor)?,
            // A subclass of `Tensor`, or one with attributes.
            ("torch._tensor._rebuild_from_type_v2", &[inner, _, arguments, ..])
                if pickle.name(inner).is_some_and(|it| !it.ends_with("from_type_v2")) =>
            {
                self.visit_call(
                    path,
                    pickle.name(inner).unwrap_or_default(),
                    arguments,
                    None,
                    &[],
                )?;
            }
            (maker, &[items]) if SEQUENCES.contains(&maker) => self.visit(path, items)?,
            (maker, arguments) if DICTS.contains(&maker) || !items.is_empty() => {
                // Python 2 passed the pairs as an argument.
                let listed = arguments.first().map_or(&[][..], |&it| pickle.items(it));
                self.spend(listed.len())?;
                let listed = listed.iter().filter_map(|&it| {
                    Some((*pickle.items(it).first()?, *pickle.items(it).get(1)?))
                });
                self.visit_pairs(path, &Vec::from_iter(listed.chain(items.iter().copied())))?;
            }
            _ if field("_modules").is_some() => {
                if path.is_empty() || !maker.starts_with("torch.nn.") {
                    self.skip(path, &format!("{maker}, apart from its parameters and buffers"));
                }
                for own in MODULE_FIELDS.into_iter().filter_map(field) {
                    let present = pickle
                        .pairs(own)
                        .iter()
                        .filter(|it| !matches!(pickle.objects[it.1], Object::None));
                    self.spend(pickle.pairs(own).len())?;
                    self.visit_pairs(path, &Vec::from_iter(present.copied()))?;
                }
            }
            // A TorchScript module has its tensors and its children as plain fields.
            _ if maker.starts_with("__torch__.") => {
                if path.is_empty() {
                    self.skip(path, "TorchScript code, apart from its tensors");
                }
                let calls =
                    fields.iter().filter(|it| matches!(pickle.objects[it.1], Object::Call { .. }));
                self.visit_pairs(path, &Vec::from_iter(calls.copied()))?;
            }
            _ => self.skip(path, maker),
        }
        Ok(())
    }
}
