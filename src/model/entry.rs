//! A tensor as a file holds it. All is known of it but its bytes, which are produced on demand.

use std::fmt;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::{Code, Encoded, Encoding};
use crate::runtime::graph::Role;
use crate::runtime::lower::Unsupported;
use crate::runtime::room::ensure_room;
use crate::runtime::tensor::convert::{Losses, RUN, append_floats};
use crate::runtime::tensor::{Coded, DType, Packing, Tensor, element_count, mapping};

/// The size of an axis that a file leaves open.
pub const DYNAMIC: usize = usize::MAX;
/// A sparse or broadcast tensor is made dense, which a small file could make as large as it liked.
const MAX_EXPANDED_BYTES: usize = 4 << 30;
/// A larger one may take this many times what it does in its file.
const MAX_EXPANSION: usize = 32;
/// Mapped pages are given back after each write of this size.
const PIECE_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Entry {
    /// What the graph takes it as, which may be wider than what is stored.
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub role: Role,
    pub encoding: Encoding,
    /// What it takes in its file, with scales and indices.
    pub file_bytes: usize,
    pub scale_tensor: Option<ScaleTensor>,
    /// The blocks that its file holds it in, if those are what it runs from.
    pub packed: Option<(&'static Packing, Bytes)>,
    /// Whatever else its file says about it.
    pub details: Map<String, Value>,
    source: Source,
}

/// How its scales were stored, if as a tensor of their own by a convention that other tools know.
#[derive(Clone, Debug)]
pub struct ScaleTensor {
    /// The end of the entry's name, and what replaces it.
    pub endings: [&'static str; 2],
    pub shape: Vec<usize>,
}

#[derive(Clone)]
enum Source {
    Reader(Arc<dyn Fn() -> Result<Encoded> + Send + Sync>),
    Converted(Arc<Entry>, Arc<OnceLock<Losses>>),
    Refused { type_name: String, reason: String },
}

/// Fails if a tensor that takes `file_bytes` would be unreasonably large as a dense one.
pub fn check_expansion(code: Code, shape: &[usize], file_bytes: usize) -> Result<()> {
    let dense_bytes = code.size_bytes(element_count(shape)?);
    ensure!(
        dense_bytes <= MAX_EXPANDED_BYTES.max(file_bytes.saturating_mul(MAX_EXPANSION)),
        "as a dense tensor it would take {dense_bytes} bytes; the limit is {} GiB, or {MAX_EXPANSION} times its size in the file",
        MAX_EXPANDED_BYTES >> 30
    );
    Ok(())
}

pub fn zeroed(size_bytes: usize) -> Result<Vec<u8>> {
    ensure_room(size_bytes)?;
    Ok(vec![0; size_bytes])
}

/// Writes bytes that may be mapped, without leaving them in this process's memory.
pub fn write_bytes(bytes: &[u8], out: &mut dyn Write) -> Result<()> {
    for piece in bytes.chunks(PIECE_BYTES) {
        out.write_all(piece)?;
        mapping::release(piece);
    }
    Ok(())
}

impl Entry {
    pub fn new(
        encoding: impl Into<Encoding>,
        shape: &[usize],
        read: impl Fn() -> Result<Encoded> + Send + Sync + 'static,
    ) -> Result<Self> {
        let encoding: Encoding = encoding.into();
        element_count(&encoding.code.decoded_shape(shape))?;
        encoding.check(shape)?;
        let file_bytes = encoding.sizes_bytes(shape).iter().sum();
        Ok(Self {
            file_bytes,
            ..Self::with_source(encoding, shape, Source::Reader(Arc::new(read)))
        })
    }

    fn with_source(encoding: Encoding, shape: &[usize], source: Source) -> Self {
        let (dtype, shape) = (encoding.dtype(), shape.to_vec());
        let (role, details) = (Self::usual_role(dtype), Map::new());
        Self {
            dtype,
            shape,
            role,
            encoding,
            file_bytes: 0,
            scale_tensor: None,
            packed: None,
            details,
            source,
        }
    }

    /// Where a file gives no roles, whatever could be trained counts as a parameter.
    pub fn usual_role(dtype: DType) -> Role {
        if dtype.is_float() { Role::Parameter } else { Role::Constant }
    }

    pub fn of_bytes(code: impl Into<Code>, shape: &[usize], bytes: Bytes) -> Result<Self> {
        let (code, found): (Code, _) = (code.into(), bytes.len());
        let entry = Self::new(code, shape, move || Ok(bytes.clone().into()))?;
        let (name, expected) = (code.name(), entry.file_bytes);
        ensure!(found == expected, "{name} {shape:?} takes {expected} bytes, but has {found}");
        Ok(entry)
    }

    pub fn of(tensor: Tensor) -> Self {
        let (dtype, shape, file_bytes) =
            (tensor.dtype(), tensor.shape().to_vec(), tensor.size_bytes());
        let source = Source::Reader(Arc::new(move || Ok(tensor.bytes().into())));
        Self { file_bytes, ..Self::with_source(dtype.into(), &shape, source) }
    }

    /// One that can be listed, but not read.
    pub fn refused(
        type_name: impl Into<String>,
        shape: &[usize],
        reason: impl Into<String>,
    ) -> Self {
        let source = Source::Refused { type_name: type_name.into(), reason: reason.into() };
        Self::with_source(DType::U8.into(), shape, source)
    }

    pub fn refusal(&self) -> Option<&str> {
        if let Source::Refused { reason, .. } = &self.source { Some(reason) } else { None }
    }

    /// Of the stored codes.
    pub fn type_name(&self) -> &str {
        match (&self.source, &self.packed) {
            (Source::Refused { type_name, .. }, _) => type_name,
            (_, Some((packing, _))) => packing.name,
            _ => self.encoding.code.name(),
        }
    }

    /// 0 if it cannot be read.
    /// As its file has it, with any scheme of quantizing.
    pub fn stored_type(&self) -> String {
        match self.refusal().is_some() || self.packed.is_some() {
            true => self.type_name().into(),
            false => self.encoding.to_string(),
        }
    }

    pub fn count(&self) -> usize {
        if self.refusal().is_some() { 0 } else { self.shape.iter().product() }
    }

    pub fn codes_bytes(&self) -> usize {
        self.encoding.code.size_bytes(self.count())
    }

    /// The same values as plain `dtype`. A float beyond its range becomes the nearest one within.
    pub fn converted(&self, dtype: DType) -> Self {
        if self.encoding == dtype.into() {
            return Self { packed: None, ..self.clone() };
        }
        let shape = self.encoding.code.decoded_shape(&self.shape);
        let source = Source::Converted(self.clone().into(), Arc::default());
        Self {
            dtype: self.dtype,
            role: self.role,
            ..Self::with_source(dtype.into(), &shape, source)
        }
    }

    /// What converting has cost, once the entry has been read.
    pub fn losses(&self) -> Losses {
        match &self.source {
            Source::Converted(from, tally) => {
                tally.get().copied().unwrap_or_default().max(from.losses())
            }
            _ => Losses::default(),
        }
    }

    pub fn encoded(&self) -> Result<Encoded> {
        match &self.source {
            Source::Refused { reason, .. } => bail!(Unsupported(reason.clone())),
            Source::Reader(read) => {
                let encoded = read()?;
                let found = [&encoded.codes, &encoded.scales, &encoded.zero_points].map(Bytes::len);
                ensure!(
                    found == self.encoding.sizes_bytes(&self.shape),
                    "its data does not fit its shape"
                );
                Ok(encoded)
            }
            Source::Converted(..) => {
                let mut codes = Vec::new();
                ensure_room(self.codes_bytes())?;
                codes.reserve_exact(self.codes_bytes());
                self.write_codes(&mut codes)?;
                Ok(Bytes::from(codes).into())
            }
        }
    }

    pub fn write_codes(&self, out: &mut dyn Write) -> Result<()> {
        let Source::Converted(from, tally) = &self.source else {
            return write_bytes(&self.encoded()?.codes, out);
        };
        let (to, mut losses, mut buffer) = (self.encoding.dtype(), Losses::default(), Vec::new());
        for values in from.pieces()? {
            if values.dtype() != to && matches!(to, DType::F32 | DType::F16 | DType::BF16) {
                buffer.clear();
                for run in values.bytes().chunks(RUN * values.dtype().size_bytes()) {
                    append_floats(run, values.dtype(), to, &mut buffer, &mut losses);
                }
                out.write_all(&buffer)?;
            } else {
                let cast = values.cast(to);
                ensure!(
                    to.is_float() || cast.scalars().eq(values.scalars()),
                    "it has values that {to} cannot hold"
                );
                out.write_all(&cast.bytes())?;
            }
        }
        tally.get_or_init(|| losses);
        Ok(())
    }

    /// Its decoded values, a few at a time.
    pub fn pieces(&self) -> Result<impl Iterator<Item = Tensor> + use<>> {
        self.encoding.pieces(&self.shape, self.encoded()?)
    }

    /// Its values, in the type that its encoding decodes to.
    pub fn decoded(&self) -> Result<Tensor> {
        if self.encoding != self.encoding.dtype().into() {
            ensure_room(self.count() * self.encoding.dtype().size_bytes())?;
        }
        self.encoding.decode(&self.shape, self.encoded()?)
    }

    /// Its values, as the graph takes them. Codes of at most a byte stay as they are, and so does a
    /// matrix of 16-bit floats.
    pub fn tensor(&self) -> Result<Tensor> {
        let Encoding { code, scaling } = &self.encoding;
        if let Some((packing, blocks)) = &self.packed {
            return Ok(Tensor::from_codes(
                self.dtype,
                Coded::packed(packing, blocks.clone(), &self.shape),
            ));
        }
        let is_narrowed = self.dtype == DType::F32
            && self.shape.len() == 2
            && [DType::F16, DType::BF16].iter().any(|&it| self.encoding == it.into());
        if code.bits() < 8 || (code.bits() == 8 && scaling.is_some()) || is_narrowed {
            let coded = self.encoding.coded(&self.shape, self.encoded()?)?;
            return Ok(Tensor::from_codes(self.dtype, coded));
        }
        match self.encoding.dtype() == self.dtype {
            true => self.decoded(),
            false => self.converted(self.dtype).decoded(),
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.encoding, self.shape)
    }
}
