//! Merges tensors that are parts of one: the members of a composite, and shards that lie together.

use std::iter::Peekable;
use std::vec;

use anyhow::{Context, Result, bail, ensure};
use hurray_core::{
    CombineOp, CompositeLayout, CompositeValidator, CompositionRule, LayoutDescriptor, Shape,
};
use serde_json::json;

use super::{Record, sizes, sparse, tensor};
use crate::model::{Code, Entries, Entry, zeroed};
use crate::runtime::program::Function;
use crate::runtime::program::reference::apply;
use crate::runtime::tensor::{Layout, Tensor};

const MAX_DEPTH: usize = 8;
/// Checking that boxes do not overlap takes time by the square of their number.
const MAX_MEMBERS: usize = 1 << 14;

type Records = Peekable<vec::IntoIter<Record>>;

#[derive(Clone)]
struct Member {
    record: Record,
    /// One, unless it is a group.
    entries: Vec<(String, Entry)>,
}

/// Also returns warnings.
pub fn entries(records: Vec<Record>) -> Result<(Entries, Vec<String>)> {
    let mut names = Vec::from_iter(records.iter().map(|it| &it.name));
    names.sort();
    if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
        bail!("it holds {:?} twice", pair[0]);
    }
    let (mut records, mut members, mut warnings) =
        (records.into_iter().peekable(), Vec::new(), Vec::new());
    while records.peek().is_some() {
        members.push(member(&mut records, 0)?);
    }
    let mut entries = Entries::new();
    for run in members.chunk_by(|a, b| parent(a).is_some() && parent(a) == parent(b)) {
        for shards in wholes(run) {
            match merge_shards(shards) {
                Some(entry) => {
                    let name = &shards[0].record.name;
                    warnings.push(format!(
                        "{} shards make up one tensor, which is named {name:?} after the first",
                        shards.len()
                    ));
                    entries.insert(name.clone(), entry);
                }
                None => entries.extend(shards.iter().flat_map(|it| it.entries.clone())),
            }
        }
    }
    Ok((entries, warnings))
}

fn parent(member: &Member) -> Option<&[u64]> {
    Some(&member.record.descriptor.shard.as_ref()?.parent_shape)
}

/// Cuts shards of parents of one shape wherever they have added up to a parent's size.
fn wholes(run: &[Member]) -> impl Iterator<Item = &[Member]> {
    let volume = |dims: &[u64]| dims.iter().fold(1, |all: u64, &it| all.saturating_mul(it));
    let (whole, mut sum) = (parent(&run[0]).map_or(0, volume), 0_u64);
    run.split_inclusive(move |it| {
        sum = sum.saturating_add(volume(it.record.descriptor.shape.dims()));
        let is_whole = sum >= whole;
        sum = if is_whole { 0 } else { sum };
        is_whole
    })
}

/// If there are several, and they are a partition of their parent in all but the head.
fn merge_shards(shards: &[Member]) -> Option<Entry> {
    let [first, _, ..] = shards else { return None };
    let mut head = Record { buffers: Vec::new(), ..first.record.clone() };
    let descriptor = &mut head.descriptor;
    descriptor.shape = Shape::new(parent(first)?).ok()?;
    descriptor.layout = LayoutDescriptor::Composite(
        CompositeLayout::new(CompositionRule::Partition, shards.len() as u32).ok()?,
    );
    if descriptor.quantization.take().is_some() {
        descriptor.element_type = hurray_core::ElementType::Float32;
    }
    (descriptor.buffers, descriptor.shard, descriptor.statistics, descriptor.byte_offset) =
        (vec![], None, None, 0);
    merge(&head, None, shards.to_vec()).ok()
}

/// The next tensor, with all that belongs to it.
fn member(records: &mut Records, depth: usize) -> Result<Member> {
    let record =
        records.next().context("it is cut short: a composite lacks some of its members")?;
    let mut build = || {
        let LayoutDescriptor::Composite(layout) = &record.descriptor.layout else {
            return Ok(vec![(record.name.clone(), tensor::entry(&record)?)]);
        };
        ensure!(depth < MAX_DEPTH, "composites are nested over {MAX_DEPTH} deep");
        let members = (0..layout.member_count)
            .map(|_| member(records, depth + 1))
            .collect::<Result<Vec<_>>>()?;
        let combine = match layout.rule {
            CompositionRule::Partition => None,
            CompositionRule::Overlay(combine) => Some(combine),
            _ => {
                let mut entries = Vec::from_iter(members.into_iter().flat_map(|it| it.entries));
                entries.iter_mut().for_each(|(_, it)| {
                    _ = it.details.entry("group").or_insert(json!(record.name))
                });
                return Ok(entries);
            }
        };
        Ok(vec![(record.name.clone(), merge(&record, combine, members)?)])
    };
    let entries = build().with_context(|| format!("tensor {:?}", record.name))?;
    Ok(Member { record, entries })
}

fn merge(head: &Record, combine: Option<CombineOp>, members: Vec<Member>) -> Result<Entry> {
    let all = || members.iter().flat_map(|it| &it.entries);
    let file_bytes = all().map(|(_, it)| it.file_bytes).sum();
    let code = tensor::interpretable(head, file_bytes).and_then(|code| {
        ensure!(members.len() <= MAX_MEMBERS, "it has more than {MAX_MEMBERS} members");
        match all().find_map(|(name, it)| Some((name, it.refusal()?))) {
            Some((name, reason)) => bail!("of its member {name:?}: {reason}"),
            None => Ok(code),
        }
    });
    let listed = Vec::from_iter(
        all().map(|(name, it)| json!({"name": name, "shape": it.shape, "layout": it.details.get("layout"), "details": it.details})),
    );
    let mut entry = match code {
        Err(reason) => tensor::refused(head, reason.to_string()),
        Ok(code) => {
            let mut validator = CompositeValidator::new(&head.descriptor)?;
            for Member { record, entries } in &members {
                let is_box = matches!(&entries[..], [(name, _)] if *name == record.name);
                ensure!(is_box, "a group cannot be a part of a tensor");
                validator.push_member(&record.descriptor)?;
            }
            validator.finish()?;
            // Members may differ in their scaling, so they meet in the type that the head decodes to.
            let (code, shape) =
                (if code.is_complex() { code } else { code.dtype().into() }, head.shape());
            let read = move || Ok(assemble(code, &shape, combine, &members)?.bytes().into());
            tensor::described(Entry::new(code, &head.shape(), read)?, head)
        }
    };
    entry.file_bytes = file_bytes;
    entry.details.insert("members".into(), listed.into());
    Ok(entry)
}

fn assemble(
    code: Code,
    shape: &[usize],
    combine: Option<CombineOp>,
    members: &[Member],
) -> Result<Tensor> {
    let (dtype, width, whole) = (code.dtype(), code.size_bytes(1), Layout::row_major(shape));
    let mut merged = zeroed(code.size_bytes(whole.count()))?;
    for (index, Member { record, entries }) in members.iter().enumerate() {
        let (name, entry) = &entries[0];
        let values = entry.decoded().with_context(|| format!("its member {name:?}"))?.cast(dtype);
        ensure!(
            values.size_bytes() == entry.count() * width,
            "its member {name:?} is of another type"
        );
        let offset =
            sizes(&record.descriptor.shard.as_ref().context("a member has no place")?.shard_offset);
        let own = (0..shape.len())
            .fold(whole.clone(), |it, axis| it.sliced(axis, offset[axis], entry.shape[axis]));
        let mut bytes = values.bytes();
        if index > 0 && combine == Some(CombineOp::Add) {
            let old =
                own.positions().flat_map(|at| &merged[at * width..][..width]).copied().collect();
            let old = Tensor::from_bytes(dtype, values.shape(), old)?;
            let sums =
                old.scalars().zip(values.scalars()).map(|(a, b)| apply(Function::Add, &[a, b]));
            bytes = Tensor::from_scalars(dtype, values.shape(), sums).bytes();
        }
        let mut put = |from: usize, to: usize| {
            merged[to * width..][..width].copy_from_slice(&bytes[from * width..][..width])
        };
        // A sparse correction changes only the elements that it has.
        match sparse::value_count(&record.descriptor.layout) {
            Some(_) => {
                sparse::positions(record)?.into_iter().for_each(|at| put(at, own.position_of(at)))
            }
            None => own.positions().enumerate().for_each(|(from, to)| put(from, to)),
        }
    }
    Tensor::from_bytes(dtype, &code.decoded_shape(shape), merged.into())
}
