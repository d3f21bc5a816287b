//! Reads a pickle as data. A call is recorded and never made, and nothing is imported.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::formats::cursor::{Cursor, cut_short};

const MAX_OBJECTS: usize = 10_000_000;
/// A deflated pickle can be a thousand times its file, and fill its lists with one object.
const MAX_OPCODES: usize = 5 * MAX_OBJECTS;
/// Of a class, a field or a storage. Any number of objects may share one name.
const MAX_NAME_BYTES: usize = 512;

/// An object's place in [`Pickle::objects`]. Objects may be shared, and may hold themselves.
pub type Id = usize;

#[derive(Debug)]
pub enum Object {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    Bytes,
    /// A list, a tuple or a set.
    Sequence(Vec<Id>),
    Dict(Vec<(Id, Id)>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// What calling `maker` would give, with the state and the items that it would then get.
    Call {
        maker: Id,
        arguments: Id,
        state: Option<Id>,
        items: Vec<(Id, Id)>,
    },
    /// A reference to something stored beside the pickle.
    Persistent(Id),
}

pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

#[derive(Default)]
struct Machine {
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

impl Pickle {
    /// Leaves `from` after its end.
    pub fn read(from: &mut Cursor) -> Result<Self> {
        let mut machine = Machine::default();
        for _ in 0..MAX_OPCODES {
            match from.read()? {
                b'.' => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                opcode => machine.step(opcode, from)?,
            }
            let Machine { objects, stack, marks, memo } = &machine;
            let size = objects.len().max(stack.len() + marks.len()).max(memo.len());
            ensure!(size <= MAX_OBJECTS, "it holds more than {MAX_OBJECTS} Python objects");
        }
        bail!("its pickle has more than {MAX_OPCODES} opcodes")
    }

    /// Empty if it is not a sequence.
    pub fn items(&self, id: Id) -> &[Id] {
        if let Object::Sequence(items) = &self.objects[id] { items } else { &[] }
    }

    /// Empty if it is not a dictionary.
    pub fn pairs(&self, id: Id) -> &[(Id, Id)] {
        match &self.objects[id] {
            Object::Dict(items) | Object::Call { items, .. } => items,
            _ => &[],
        }
    }

    /// A global, or a string that is short enough to be a name.
    pub fn name(&self, id: Id) -> Option<&str> {
        match &self.objects[id] {
            Object::Text(text) | Object::Global(text) if text.len() <= MAX_NAME_BYTES => Some(text),
            _ => None,
        }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(number) = self.objects[id] { number.try_into().ok() } else { None }
    }
}

fn line(from: &mut Cursor) -> Result<String> {
    let length = from.0.iter().position(|&it| it == b'\n').with_context(cut_short)?;
    Ok(String::from_utf8_lossy(&from.take(length as u64 + 1)?[..length]).into())
}

fn text(bytes: bytes::Bytes) -> Object {
    Object::Text(String::from_utf8_lossy(&bytes).into())
}

/// Two's complement, of any length.
fn long(bytes: bytes::Bytes) -> Object {
    let sign = if bytes.last().is_some_and(|&it| it > 127) { -1 } else { 0 };
    match bytes.len() {
        ..=16 => {
            Object::Int(bytes.iter().rev().fold(sign, |sum, &byte| sum << 8 | i128::from(byte)))
        }
        _ => Object::Bytes,
    }
}

fn pairs(ids: &[Id]) -> impl Iterator<Item = (Id, Id)> {
    ids.chunks_exact(2).map(|pair| (pair[0], pair[1]))
}

impl Machine {
    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().with_context(cut_short)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().with_context(cut_short)
    }

    /// The last `count`, or with none, all since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Id>> {
        let start = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&it| it <= self.stack.len()),
        };
        Ok(self.stack.split_off(start.with_context(cut_short)?))
    }

    fn step(&mut self, opcode: u8, from: &mut Cursor) -> Result<()> {
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'J' => Object::Int(from.read::<i32>()?.into()),
            b'K' => Object::Int(from.read::<u8>()?.into()),
            b'M' => Object::Int(from.read::<u16>()?.into()),
            0x8a => long(from.counted::<u8>()?),
            0x8b => long(from.counted::<u32>()?),
            b'G' => Object::Float(f64::from_be_bytes(from.read()?)),
            b'U' | 0x8c => text(from.counted::<u8>()?),
            b'T' | b'X' => text(from.counted::<u32>()?),
            0x8d => text(from.counted::<u64>()?),
            b'C' => from.counted::<u8>().map(|_| Object::Bytes)?,
            b'B' => from.counted::<u32>().map(|_| Object::Bytes)?,
            0x8e | 0x96 => from.counted::<u64>().map(|_| Object::Bytes)?,
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop_many(Some(usize::from(opcode - 0x84)))?),
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_many(None)?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(pairs(&self.pop_many(None)?).collect()),
            b'c' => Object::Global(format!("{}.{}", line(from)?, line(from)?)),
            0x93 => {
                let parts = self.pop_many(Some(2))?;
                let [Object::Text(module), Object::Text(name)] =
                    [0, 1].map(|at| &self.objects[parts[at]])
                else {
                    bail!(cut_short());
                };
                Object::Global(format!("{module:.200}.{name:.200}"))
            }
            // REDUCE, NEWOBJ, and NEWOBJ_EX, which has keyword arguments too.
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_many(Some(2 + usize::from(opcode == 0x92)))?;
                Object::Call {
                    maker: parts[0],
                    arguments: parts[1],
                    state: None,
                    items: Vec::new(),
                }
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(opcode, from),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8, from: &mut Cursor) -> Result<()> {
        match opcode {
            0x80 => drop(from.take(1)?),
            0x95 => drop(from.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop_many(Some(1))?),
            b'1' => drop(self.pop_many(None)?),
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | b'h' | b'j' | 0x94 => {
                let key = match opcode {
                    b'q' | b'h' => from.read::<u8>()?.into(),
                    b'r' | b'j' => from.read()?,
                    _ => self.memo.len() as u32,
                };
                match opcode {
                    b'h' | b'j' => self.stack.push(*self.memo.get(&key).with_context(cut_short)?),
                    _ => _ = self.memo.insert(key, self.top()?),
                }
            }
            b'a' | b'e' | 0x90 => {
                let (new, list) = (self.pop_many((opcode == b'a').then_some(1))?, self.top()?);
                if let Object::Sequence(items) = &mut self.objects[list] {
                    items.extend(new);
                }
            }
            b's' | b'u' => {
                let (new, dict) = (self.pop_many((opcode == b's').then_some(2))?, self.top()?);
                if let Object::Dict(items) | Object::Call { items, .. } = &mut self.objects[dict] {
                    items.extend(pairs(&new));
                }
            }
            b'b' => {
                let (new, object) = (self.pop()?, self.top()?);
                if let Object::Call { state, .. } = &mut self.objects[object] {
                    *state = Some(new);
                }
            }
            _ => bail!(
                "its pickle has the unknown opcode {opcode:#04x}: it is damaged, or older than protocol 2"
            ),
        }
        Ok(())
    }
}
