//! The many ways in which ONNX stores a tensor's elements.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

use super::proto::{SparseTensorProto, TensorProto};
use crate::formats::read_beside;
use crate::formats::text::{check_not_placeholder, is_text};
use crate::model::{Code, Entry, check_expansion, zeroed};
use crate::runtime::lower::Unsupported;
use crate::runtime::tensor::{DType, Tensor, element_count};

/// The value of `data_location` for data in another file.
pub const EXTERNAL: i32 = 1;
const STRING: i32 = 8;

#[derive(Default)]
pub struct TensorReader<'a> {
    /// Where external data is, if the model came from a file.
    folder: Option<&'a Path>,
    files: RefCell<BTreeMap<String, Bytes>>,
    /// The bytes of what [`Self::for_node`] has read: dense, and in the file.
    in_nodes: Cell<[usize; 2]>,
}

impl<'a> TensorReader<'a> {
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, ..Self::default() }
    }

    /// Those that have been read so far.
    pub fn external_files(&self) -> Vec<PathBuf> {
        self.files.borrow().keys().filter_map(|name| Some(self.folder?.join(name))).collect()
    }

    /// Of a type that the runtime has.
    pub fn dense(&self, proto: &TensorProto) -> Result<Tensor> {
        Tensor::from_bytes(
            dtype(proto.data_type())?,
            &sizes(&proto.dims)?,
            self.entry(proto)?.encoded()?.codes,
        )
    }

    pub fn entry(&self, proto: &TensorProto) -> Result<Entry> {
        let shape = sizes(&proto.dims)?;
        let Some(code) =
            Code::all().find(|&it| type_number(it) == proto.data_type && proto.data_type.is_some())
        else {
            let type_name = if proto.data_type() == STRING { "string" } else { "unknown" };
            return Ok(Entry::refused(
                type_name,
                &shape,
                format!("ONNX element type {} ({type_name}) is not supported", proto.data_type()),
            ));
        };
        if proto.data_location() == EXTERNAL {
            return Entry::of_bytes(
                code,
                &shape,
                self.external(proto, code.size_bytes(element_count(&shape)?))?,
            );
        }
        if let Some(bytes) = &proto.raw_data {
            return Entry::of_bytes(code, &shape, bytes.clone());
        }
        // Every type of four bytes or fewer but f32 and u32 is listed as the bits of an i32.
        let low_bytes = |words: &mut dyn Iterator<Item = u64>| {
            words
                .flat_map(|it| it.to_le_bytes().into_iter().take(code.size_bytes(1)))
                .collect::<Vec<u8>>()
        };
        let bytes = match code {
            Code::Plain(DType::F32) | Code::C64 => bytemuck::cast_slice(&proto.float_data).to_vec(),
            Code::Plain(DType::F64) | Code::C128 => {
                bytemuck::cast_slice(&proto.double_data).to_vec()
            }
            Code::Plain(DType::I64) => bytemuck::cast_slice(&proto.int64_data).to_vec(),
            Code::Plain(DType::U32 | DType::U64) => {
                low_bytes(&mut proto.uint64_data.iter().copied())
            }
            _ => low_bytes(&mut proto.int32_data.iter().map(|&it| it as u64)),
        };
        Entry::of_bytes(code, &shape, bytes.into())
    }

    /// It is made dense when it is read.
    pub fn sparse(&self, proto: &SparseTensorProto) -> Result<Entry> {
        let [values, indices] = [&proto.values, &proto.indices]
            .map(|it| self.dense(it.as_ref().context("it is incomplete")?));
        let (values, indices, shape) = (values?, indices?, sizes(&proto.dims)?);
        let (dtype, count) = (values.dtype(), element_count(&shape)?);
        let file_bytes = values.size_bytes() + indices.size_bytes();
        check_expansion(dtype.into(), &shape, file_bytes)?;
        // An index is either a number for each axis, or one for the flattened tensor.
        let axes = if indices.shape().len() == 2 { shape.clone() } else { vec![count] };
        ensure!(
            indices.count() == values.count() * axes.len() && !axes.is_empty(),
            "its indices do not fit its values"
        );
        let position = |index: &[i64]| {
            index.iter().zip(&axes).try_fold(0, |outer, (&at, &size)| {
                Some(outer * size + usize::try_from(at).ok().filter(|&it| it < size)?)
            })
        };
        let positions: Option<Vec<usize>> =
            indices.to_vec::<i64>().chunks(axes.len()).map(position).collect();
        let positions = positions.context("an index is outside the tensor")?;
        let mut entry = Entry::new(dtype, &shape, move || {
            let size = dtype.size_bytes();
            let mut dense = zeroed(count * size)?;
            for (position, value) in positions.iter().zip(values.bytes().chunks(size)) {
                dense[position * size..][..size].copy_from_slice(value);
            }
            Ok(Bytes::from(dense).into())
        })?;
        entry.file_bytes = file_bytes;
        Ok(entry)
    }

    /// The values of a tensor that a node holds. All those are read at once, so together they
    /// may stand for only as much as one may.
    pub fn for_node(&self, entry: &Entry) -> Result<Tensor> {
        let [dense_bytes, file_bytes] = self.in_nodes.get();
        let sums = [dense_bytes + entry.codes_bytes(), file_bytes + entry.file_bytes];
        self.in_nodes.set(sums);
        check_expansion(DType::U8.into(), &sums[..1], sums[1])
            .context("with the tensors of the nodes before it")?;
        entry.tensor()
    }

    fn external(&self, proto: &TensorProto, size_bytes: usize) -> Result<Bytes> {
        let entry =
            |key: &str| proto.external_data.iter().find(|it| it.key() == key).map(|it| it.value());
        let number = |key: &str| {
            entry(key)
                .map(|it| it.parse::<usize>().with_context(|| format!("its {key} is {it:?}")))
                .transpose()
        };
        let location = entry("location").context("it does not say where its data is")?;
        let (file, start) = (self.file(location)?, number("offset")?.unwrap_or(0));
        let end = start.saturating_add(number("length")?.unwrap_or(size_bytes));
        if end > file.len() && is_text(&file) {
            check_not_placeholder(&file).context(location.to_owned())?;
        }
        ensure!(
            end <= file.len(),
            "{location} is cut short, ending at byte {} before its data; download it again",
            file.len()
        );
        Ok(file.slice(start..end))
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        if let Some(bytes) = self.files.borrow().get(location) {
            return Ok(bytes.clone());
        }
        let (_, bytes) = read_beside(self.folder, location)?;
        self.files.borrow_mut().insert(location.into(), bytes.clone());
        Ok(bytes)
    }
}

pub fn holds(entry: &Entry) -> bool {
    entry.encoding.scaling.is_none() && type_number(entry.encoding.code).is_some()
}

/// ONNX's number for a type that it has.
pub fn type_number(code: Code) -> Option<i32> {
    Some(match code {
        Code::Plain(dtype) => dtype.onnx_code(),
        Code::C64 => 14,
        Code::C128 => 15,
        Code::E4M3Fnuz => 18,
        Code::E5M2Fnuz => 20,
        Code::U4 => 21,
        Code::I4 => 22,
        Code::E2M1 => 23,
        Code::E8M0 => 24,
        Code::U2 => 25,
        Code::I2 => 26,
        Code::E2M3 | Code::E3M2 | Code::F128 => return None,
    })
}

pub fn sizes(dims: &[i64]) -> Result<Vec<usize>> {
    let sizes = dims.iter().map(|&dim| {
        usize::try_from(dim).ok().with_context(|| format!("an axis cannot have size {dim}"))
    });
    let shape = sizes.collect::<Result<Vec<_>>>()?;
    element_count(&shape).map(|_| shape)
}

pub fn dtype(code: i32) -> Result<DType> {
    let other = Code::all().find(|&it| type_number(it) == Some(code));
    let name = other.map_or(if code == STRING { "string" } else { "unknown" }, Code::name);
    DType::from_onnx_code(code.into())
        .with_context(|| Unsupported(format!("ONNX element type {code} ({name}) is not supported")))
}
