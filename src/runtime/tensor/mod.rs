//! Tensors on the host: an element type and a strided view of shared, immutable bytes.

mod code;
mod coded;
mod coded_matrix;
pub mod convert;
mod dtype;
mod encoding;
pub mod float8;
mod layout;
pub mod mapping;
mod packing;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
pub use code::{Code, copy_bits, read_bits};
pub use coded::{Coded, Scales};
pub use coded_matrix::{CodedColumn, CodedMatrix};
pub(crate) use dtype::with_element;
pub use dtype::{DType, Element, Scalar};
pub use encoding::{Encoded, Encoding, Scaling, Scheme};
pub use layout::{Layout, broadcast_shapes, coalesce};
pub use packing::{Packing, Unpacked};

pub const MAX_RANK: usize = 16;
/// The most elements in one tensor. No size computed from a shape within it can overflow.
pub const MAX_ELEMENTS: usize = 1 << 36;

/// The number of elements in `shape`, or an error if it is past the limits.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, "{} axes are more than the {MAX_RANK} allowed", shape.len());
    match shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1))) {
        Some(count) if count <= MAX_ELEMENTS => Ok(shape.iter().product()),
        _ => bail!("shape {shape:?} has more than the 2^36 elements allowed"),
    }
}

/// Cloning and taking views share the bytes, which are little-endian and need not be aligned.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    layout: Layout,
    storage: Storage,
    storage_id: u64,
}

#[derive(Clone)]
enum Storage {
    Plain(Bytes),
    Coded(Arc<Coded>),
}

/// Equal only for the same view of the same storage, even after that is gone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity(u64, DType, Layout);

fn new_storage_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

struct Owned<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// Takes row-major `values`, which must be as many as `shape` holds.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Self {
        let layout = Layout::row_major(shape);
        assert_eq!(layout.count(), values.len(), "values for shape {shape:?}");
        Self {
            dtype: T::DTYPE,
            layout,
            storage: Storage::Plain(Bytes::from_owner(Owned(values))),
            storage_id: new_storage_id(),
        }
    }

    /// Takes row-major bytes from outside, such as part of a mapped file.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Self> {
        let expected = element_count(shape)? * dtype.size_bytes();
        let found = bytes.len();
        ensure!(found == expected, "{dtype} {shape:?} takes {expected} bytes, but has {found}");
        Ok(Self {
            dtype,
            layout: Layout::row_major(shape),
            storage: Storage::Plain(bytes),
            storage_id: new_storage_id(),
        })
    }

    /// The elements that `coded` stands for, rounded to `dtype`.
    pub fn from_codes(dtype: DType, coded: Coded) -> Self {
        let layout = Layout::row_major(coded.shape());
        Self { dtype, layout, storage: Storage::Coded(coded.into()), storage_id: new_storage_id() }
    }

    /// What its layout indexes, if that is codes.
    pub fn coded(&self) -> Option<&Arc<Coded>> {
        if let Storage::Coded(coded) = &self.storage { Some(coded) } else { None }
    }

    /// Whether it is stored in codes of at most a byte, and not just in a narrower float.
    pub fn is_quantized(&self) -> bool {
        self.coded().is_some_and(|it| it.halves().is_none())
    }

    /// Its codes, if it is all of them in their own order.
    pub fn whole_coded(&self) -> Option<&Arc<Coded>> {
        let is_whole = |it: &&Arc<Coded>| it.shape().iter().product::<usize>() == self.count();
        self.coded().filter(is_whole).filter(|_| self.layout.is_row_major())
    }

    /// The same codes as f32, without the rounding to a narrower float.
    pub fn coded_as_f32(&self) -> Option<Self> {
        self.coded().map(|_| Self { dtype: DType::F32, ..self.clone() })
    }

    #[inline]
    fn storage(&self) -> &Bytes {
        match &self.storage {
            Storage::Plain(bytes) => bytes,
            Storage::Coded(coded) => coded.decoded(self.dtype),
        }
    }

    /// Gives back the pages that it lies in, if they are mapped.
    pub fn release(&self) {
        match &self.storage {
            Storage::Plain(_) => mapping::release(&self.stored_bytes()),
            Storage::Coded(coded) => coded.release(),
        }
    }

    /// The same for all views of one storage, and for no other.
    pub fn storage_id(&self) -> u64 {
        self.storage_id
    }

    /// Rounds row-major `values` to `dtype`.
    pub fn from_scalars(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = Scalar>,
    ) -> Self {
        let rounded = values.into_iter().map(|value| dtype.round(value));
        let stored = with_element!(dtype, T => {
            Self::new(shape, rounded.map(T::from_scalar).collect())
        });
        Self { dtype, ..stored }
    }

    /// One stored element, repeated.
    pub fn filled(dtype: DType, shape: &[usize], value: f64) -> Self {
        let single = Self::from_scalars(dtype, &[], [Scalar::Float(value)]);
        single.view(single.layout.broadcast(shape))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn count(&self) -> usize {
        self.layout.count()
    }

    pub fn size_bytes(&self) -> usize {
        self.count() * self.dtype.size_bytes()
    }

    /// The elements of its storage, in this view or not.
    pub fn stored_count(&self) -> usize {
        match &self.storage {
            Storage::Plain(bytes) => bytes.len() / self.dtype.size_bytes(),
            Storage::Coded(coded) => coded.shape().iter().product(),
        }
    }

    /// The same storage under a layout derived from this tensor's.
    pub fn view(&self, layout: Layout) -> Self {
        assert!(layout.extent() <= self.stored_count());
        Self { layout, storage: self.storage.clone(), ..*self }
    }

    /// The same bits as another type of the same size.
    pub fn reinterpreted(&self, dtype: DType) -> Self {
        assert_eq!(dtype.size_bytes(), self.dtype.size_bytes());
        if dtype == self.dtype {
            return self.clone();
        }
        Self { dtype, storage: Storage::Plain(self.storage().clone()), ..self.clone() }
    }

    pub fn identity(&self) -> Identity {
        Identity(self.storage_id, self.dtype, self.layout.clone())
    }

    /// The storage from the first element to the last, in which the layout's strides apply.
    pub fn stored_bytes(&self) -> Bytes {
        let (end, size) = (self.layout.extent(), self.dtype.size_bytes());
        self.storage().slice(self.layout.offset.min(end) * size..end * size)
    }

    /// Copies only if strides cannot express the new shape.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(self.count(), shape.iter().product::<usize>());
        match self.layout.reshaped(shape) {
            Some(layout) => self.view(layout),
            None => Self {
                dtype: self.dtype,
                layout: Layout::row_major(shape),
                storage: Storage::Plain(self.bytes()),
                storage_id: new_storage_id(),
            },
        }
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        Self::from_scalars(dtype, self.shape(), self.scalars())
    }

    /// The elements in row-major order, copied only if they are not stored so.
    pub fn bytes(&self) -> Bytes {
        if self.count() == 0 {
            Bytes::new()
        } else if self.layout.is_row_major() {
            let start = self.layout.offset * self.dtype.size_bytes();
            self.storage().slice(start..start + self.size_bytes())
        } else {
            with_element!(self.dtype, T => {
                let values = self.layout.positions().map(|at| self.element::<T>(at));
                Bytes::from_owner(Owned(values.collect()))
            })
        }
    }

    /// The elements in row-major order.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> + '_ {
        (self.layout.positions())
            .map(|at| with_element!(self.dtype, T => self.element::<T>(at).to_scalar()))
    }

    /// The value of every element, if they are all one stored element.
    pub fn uniform_value(&self) -> Option<Scalar> {
        (self.layout.extent() == self.layout.offset + 1).then(|| self.scalars().next())?
    }

    /// The elements in row-major order, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        if self.dtype == T::DTYPE {
            return bytemuck::pod_collect_to_vec(&self.bytes());
        }
        self.scalars().map(T::from_scalar).collect()
    }

    fn element<T: Element>(&self, position: usize) -> T {
        bytemuck::pod_read_unaligned(&self.storage()[position * size_of::<T>()..][..size_of::<T>()])
    }
}

/// Tensors are equal when their types, shapes and bits are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape() == other.shape() && self.bytes() == other.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let first: Vec<f64> = self.scalars().take(8).map(Scalar::to_f64).collect();
        write!(f, "{} {:?} starting {first:?}", self.dtype, self.shape())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_read_in_row_major_order() {
        let matrix = Tensor::new(&[2, 3], vec![1_i16, 2, 3, 4, 5, 6]);
        let transposed = matrix.view(matrix.layout().permuted(&[1, 0]));
        assert_eq!(transposed.reshaped(&[6]).to_vec::<i16>(), [1, 4, 2, 5, 3, 6]);
        let column = matrix.view(matrix.layout().sliced(1, 2, 1).broadcast(&[2, 2]));
        assert_eq!(column.to_vec::<f32>(), [3.0, 3.0, 6.0, 6.0]);
    }

    #[test]
    fn casts_round_as_their_type_does() {
        let values = Tensor::new(&[3], vec![1.0 + 1.0 / 512.0, -2.7, 0.0_f64]);
        let cast = |dtype| values.cast(dtype).to_vec::<f64>();
        assert_eq!(cast(DType::F16), [1.001953125, -2.69921875, 0.0]);
        assert_eq!(cast(DType::BF16), [1.0, -2.703125, 0.0]);
        assert_eq!(cast(DType::I32), [1.0, -2.0, 0.0]);
        assert_eq!(cast(DType::Bool), [1.0, 1.0, 0.0]);
        let large = Tensor::new(&[1], vec![i64::MAX]);
        assert_eq!(large.cast(DType::U64).to_vec::<u64>(), [(1 << 63) - 1]);
    }

    #[test]
    fn bytes_from_outside_may_be_unaligned_but_not_short() {
        let bytes = Bytes::from(vec![9, 0, 0, 0x80, 0x3f]);
        let one = Tensor::from_bytes(DType::F32, &[1], bytes.slice(1..)).unwrap();
        assert_eq!(one.to_vec::<f32>(), [1.0]);
        assert!(Tensor::from_bytes(DType::F32, &[2], bytes.clone()).is_err());
        assert!(Tensor::from_bytes(DType::U8, &[usize::MAX, 0, 5], bytes).is_err());
    }
}
