//! The calls by which a pickle rebuilds a tensor.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

use super::pickle::{Id, Object, Pickle};
use crate::formats::cursor::cut_short;
use crate::formats::strided;
use crate::model::{Code, Entry, check_expansion};
use crate::runtime::tensor::DType;

/// With the name of the storage class, and of the dtype.
const TYPES: [(Code, &str, &str); 20] = [
    (Code::Plain(DType::F64), "Double", "float64"),
    (Code::Plain(DType::F32), "Float", "float32"),
    (Code::Plain(DType::F16), "Half", "float16"),
    (Code::Plain(DType::BF16), "BFloat16", "bfloat16"),
    (Code::Plain(DType::I64), "Long", "int64"),
    (Code::Plain(DType::I32), "Int", "int32"),
    (Code::Plain(DType::I16), "Short", "int16"),
    (Code::Plain(DType::I8), "Char", "int8"),
    (Code::Plain(DType::U8), "Byte", "uint8"),
    (Code::Plain(DType::Bool), "Bool", "bool"),
    (Code::C64, "ComplexFloat", "complex64"),
    (Code::C128, "ComplexDouble", "complex128"),
    (Code::Plain(DType::U16), "", "uint16"),
    (Code::Plain(DType::U32), "", "uint32"),
    (Code::Plain(DType::U64), "", "uint64"),
    (Code::Plain(DType::F8E4M3), "", "float8_e4m3fn"),
    (Code::Plain(DType::F8E5M2), "", "float8_e5m2"),
    (Code::E4M3Fnuz, "", "float8_e4m3fnuz"),
    (Code::E5M2Fnuz, "", "float8_e5m2fnuz"),
    (Code::E8M0, "", "float8_e8m0fnu"),
];

pub struct Storage {
    pub size_bytes: usize,
    pub read: Arc<dyn Fn() -> Result<Bytes> + Send + Sync>,
}

/// Finds a storage by its key.
pub type Storages<'a> = &'a dyn Fn(&str) -> Result<Storage>;

/// How a pickle points to a storage.
pub struct Reference<'a> {
    class: &'a str,
    pub key: &'a str,
    count: usize,
    /// In the oldest files, where it starts within the storage of that key.
    first: usize,
}

fn code_named(name: &str) -> Option<Code> {
    let name = name.rsplit('.').next()?;
    let found = TYPES
        .iter()
        .find(|(_, class, dtype)| name.strip_suffix("Storage") == Some(class) || name == *dtype);
    found.map(|it| it.0)
}

impl<'a> Reference<'a> {
    pub fn at(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let Object::Persistent(fields) = pickle.objects[id] else { return None };
        let &[_, class, key, _device, count, ref view @ ..] = pickle.items(fields) else {
            return None;
        };
        let first =
            view.first().and_then(|&it| pickle.size(*pickle.items(it).get(1)?)).unwrap_or(0);
        Some(Self {
            class: pickle.name(class)?,
            key: pickle.name(key)?,
            count: pickle.size(count)?,
            first,
        })
    }

    pub fn size_bytes(&self) -> usize {
        // The other classes are of bytes, but for this quantized one.
        let other = if self.class.ends_with("QInt32Storage") { DType::I32 } else { DType::U8 };
        code_named(self.class).unwrap_or(other.into()).size_bytes(self.count)
    }
}

/// `arguments` are those of `_rebuild_tensor`, of `_v2`, or of `_v3`, which names the type itself.
pub fn rebuild(
    pickle: &Pickle,
    maker: &str,
    arguments: &[Id],
    storages: Storages,
) -> Result<Entry> {
    let sizes = |id| pickle.items(id).iter().map(|&it| pickle.size(it)).collect::<Option<Vec<_>>>();
    let parse = || {
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        let (reference, shape) = (Reference::at(pickle, storage)?, sizes(shape)?);
        let offset = pickle.size(offset)?.checked_add(reference.first)?;
        Some((reference, offset, sizes(strides).filter(|it| it.len() == shape.len())?, shape))
    };
    let (reference, offset, strides, shape) = parse().with_context(cut_short)?;
    let own_type =
        arguments.get(6).filter(|_| maker.ends_with("v3")).and_then(|&it| pickle.name(it));
    let type_name = own_type.unwrap_or(reference.class);
    let Some(code) = code_named(type_name) else {
        return Ok(Entry::refused(type_name, &shape, "shrew does not know its type"));
    };
    // There are two flags, in the argument after the hooks or after the type.
    let mut flags =
        arguments.iter().skip(6).take(2).flat_map(|&it| pickle.pairs(it).iter().take(2));
    if flags.any(|&(_, value)| matches!(pickle.objects[value], Object::Bool(true))) {
        return Ok(Entry::refused(
            code.name(),
            &shape,
            "it is a negated or conjugated view; save a clone of it",
        ));
    }

    let Storage { size_bytes, read } = storages(reference.key)?;
    if let Err(cause) = check_expansion(code, &shape, size_bytes) {
        return Ok(Entry::refused(code.name(), &shape, cause.to_string()));
    }
    let reach = shape
        .iter()
        .zip(&strides)
        .map(|(size, &stride)| size.saturating_sub(1).saturating_mul(stride));
    let last = reach.fold(offset, usize::saturating_add);
    ensure!(
        shape.contains(&0) || last < size_bytes / code.size_bytes(1),
        "it reaches past its storage: {}",
        cut_short()
    );
    let (own_shape, start) = (shape.clone(), code.size_bytes(offset));
    let mut entry = Entry::new(code, &shape, move || {
        Ok(strided::read(code, &own_shape, &strides, &read()?, start)?.into())
    })?;
    entry.file_bytes = entry.file_bytes.min(size_bytes);
    Ok(entry)
}
