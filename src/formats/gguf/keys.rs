//! A file's keys. Each value stays as it is encoded: the number of its type, and then its bytes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use crate::formats::GET_IT_AGAIN;
use crate::formats::cursor::{Cursor, cut_short, put_counted};
use crate::formats::metadata::OUR_PREFIX;
use crate::runtime::tensor::{DType, Scalar, Tensor};

const STRING: u32 = 8;
const ARRAY: u32 = 9;
const NUMBERS: [(u32, DType); 11] = [
    (0, DType::U8),
    (1, DType::I8),
    (2, DType::U16),
    (3, DType::I16),
    (4, DType::U32),
    (5, DType::I32),
    (6, DType::F32),
    (7, DType::Bool),
    (10, DType::U64),
    (11, DType::I64),
    (12, DType::F64),
];
const MAX_NESTING: usize = 8;

#[derive(Clone, Default)]
pub struct Keys(pub Vec<(String, Bytes)>);

fn dtype_of(kind: u32) -> Option<DType> {
    NUMBERS.iter().find(|it| it.0 == kind).map(|it| it.1)
}

fn skip(cursor: &mut Cursor, kind: u32, depth: usize) -> Result<()> {
    match (kind, dtype_of(kind)) {
        (_, Some(dtype)) => cursor.take(dtype.size_bytes() as u64).map(drop),
        (STRING, _) => cursor.counted::<u64>().map(drop),
        (ARRAY, _) => {
            ensure!(depth < MAX_NESTING, "its arrays are nested over {MAX_NESTING} deep");
            let (kind, count): (u32, u64) = (cursor.read()?, cursor.read()?);
            match dtype_of(kind) {
                Some(dtype) => cursor
                    .take(count.checked_mul(dtype.size_bytes() as u64).with_context(cut_short)?)
                    .map(drop),
                None => (0..count).try_for_each(|_| skip(cursor, kind, depth + 1)),
            }
        }
        _ => bail!("it is damaged: a key has the type {kind}; {GET_IT_AGAIN}"),
    }
}

impl Keys {
    pub fn read(cursor: &mut Cursor) -> Result<Self> {
        let keys = cursor.list::<u64, _>(|cursor| {
            let (key, rest) = (cursor.text::<u64>()?, cursor.0.clone());
            cursor.read().and_then(|kind| skip(cursor, kind, 0))?;
            Ok((key, rest.slice(..rest.len() - cursor.0.len())))
        });
        keys.map(Self)
    }

    pub fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        out.extend((self.0.len() as u64).to_le_bytes());
        self.0.iter().try_for_each(|(key, value)| {
            put_counted::<u64>(key.as_bytes(), out).map(|()| out.extend(value))
        })
    }

    fn find(&self, key: &str) -> Option<Value> {
        self.0.iter().find(|it| it.0 == key).map(|it| Value(it.1.clone()))
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.find(key)?.scalar().map(Scalar::to_f64)
    }

    pub fn count(&self, key: &str) -> Option<usize> {
        self.find(key)?.scalar()?.to_int().try_into().ok()
    }

    /// Those whose value is not the number 0.
    pub fn not_zero(&self) -> impl Iterator<Item = &str> {
        let is_zero = |bytes: &Bytes| Value(bytes.clone()).scalar().is_some_and(|it| !it.is_true());
        self.0.iter().filter(move |it| !is_zero(&it.1)).map(|it| &*it.0)
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.find(key)?.scalar().map(Scalar::is_true)
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.find(key)?.text()
    }

    /// Empty unless it is an array of them, as for the next.
    pub fn texts(&self, key: &str) -> Vec<String> {
        let read = || {
            let mut cursor = self
                .find(key)?
                .of_type(ARRAY)
                .filter(|it| it.0.starts_with(&STRING.to_le_bytes()))?;
            cursor
                .take(4)
                .and_then(|_| {
                    cursor.list::<u64, _>(|it| {
                        Ok(String::from_utf8_lossy(&it.counted::<u64>()?).into())
                    })
                })
                .ok()
        };
        read().unwrap_or_default()
    }

    pub fn numbers(&self, key: &str) -> Vec<f32> {
        let read = || {
            let mut cursor = self.find(key)?.of_type(ARRAY)?;
            let (dtype, count): (_, u64) = (dtype_of(cursor.read().ok()?)?, cursor.read().ok()?);
            Some(Tensor::from_bytes(dtype, &[count as usize], cursor.0).ok()?.to_vec())
        };
        read().unwrap_or_default()
    }

    /// The single values, as text. The tokenizer's are in the card in another form.
    pub fn described(&self) -> BTreeMap<String, String> {
        let shown = self
            .0
            .iter()
            .filter(|it| !it.0.starts_with("tokenizer.") && !it.0.starts_with(OUR_PREFIX));
        let pairs = shown.filter_map(|(key, bytes)| {
            let value = Value(bytes.clone());
            let number = value.scalar().map(|it| match it {
                Scalar::Int(it) => it.to_string(),
                Scalar::Float(it) => (it as f32).to_string(),
            });
            Some((key.clone(), value.text().or(number)?))
        });
        pairs.collect()
    }

    pub fn put<T: Encode>(&mut self, key: &str, value: T) {
        let mut bytes = T::KIND.to_le_bytes().to_vec();
        value.encode(&mut bytes);
        self.0.push((key.into(), bytes.into()));
    }
}

struct Value(Bytes);

impl Value {
    fn of_type(&self, kind: u32) -> Option<Cursor> {
        self.0.starts_with(&kind.to_le_bytes()).then(|| Cursor(self.0.slice(4..)))
    }

    fn scalar(&self) -> Option<Scalar> {
        let (dtype, cursor) =
            NUMBERS.iter().find_map(|&(kind, dtype)| Some((dtype, self.of_type(kind)?)))?;
        Tensor::from_bytes(dtype, &[], cursor.0).ok()?.uniform_value()
    }

    fn text(&self) -> Option<String> {
        self.of_type(STRING)?.text::<u64>().ok()
    }
}

pub trait Encode {
    const KIND: u32;
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! encodings {
    ($($type:ty, $kind:expr, $it:ident => $bytes:expr;)*) => {$(
        impl Encode for $type {
            const KIND: u32 = $kind;
            fn encode(&self, out: &mut Vec<u8>) {
                let $it = self;
                out.extend($bytes);
            }
        }
    )*};
}

encodings! {
    u32, 4, it => it.to_le_bytes();
    i32, 5, it => it.to_le_bytes();
    f32, 6, it => it.to_le_bytes();
    bool, 7, it => [u8::from(*it)];
    &str, STRING, it => [&(it.len() as u64).to_le_bytes(), it.as_bytes()].concat();
}

impl<T: Encode> Encode for Vec<T> {
    const KIND: u32 = ARRAY;
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend([&T::KIND.to_le_bytes()[..], &(self.len() as u64).to_le_bytes()].concat());
        self.iter().for_each(|it| it.encode(out));
    }
}
