//! Quantized tensors as ONNX Runtime's operators on blocks take them: unsigned codes in rows of whole
//! blocks, a scale for each block, and zero points packed as the codes are.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

use crate::model::{Code, Encoded, Encoding, Entry, Scaling, Scheme, copy_bits, read_bits};
use crate::runtime::tensor::{DType, Layout};

/// The sizes of blocks that those operators have kernels for.
const SIZES: [usize; 5] = [256, 128, 64, 32, 16];

#[derive(Clone)]
pub struct Rows {
    /// The axes of the tensor, with those that run along a row last.
    pub order: Vec<usize>,
    shape: Vec<usize>,
    code: Code,
    pub count: usize,
    pub length: usize,
    pub block: usize,
    pub blocks: usize,
    /// How many rows and blocks have scales of their own: all, or 1.
    pub scales: [usize; 2],
}

pub fn holds(Encoding { code, scaling }: &Encoding) -> bool {
    let codes = [Code::I4, Code::U4, DType::I8.into(), DType::U8.into()];
    scaling.as_ref().is_some_and(|Scaling { scheme, scale, .. }| {
        let fits = match scheme {
            Scheme::Tensor | Scheme::Channel { .. } => true,
            Scheme::Block { size, .. } => SIZES.contains(size),
            Scheme::Nf4 { .. } | Scheme::Tiles(_) => false,
        };
        fits && codes.contains(code) && matches!(scale, Code::Plain(DType::F32 | DType::F16))
    })
}

impl Rows {
    /// The encoding must be [held](holds). With one scale for all, each index of `channel` is a row.
    pub fn new(encoding: &Encoding, shape: &[usize], channel: usize) -> Self {
        let (mut order, all) = (Vec::from_iter(0..shape.len()), shape.iter().product::<usize>());
        let scheme = encoding.scaling.as_ref().map(|it| &it.scheme);
        let (length, block) = match scheme {
            Some(&Scheme::Block { axis, size }) => {
                order[axis..].rotate_left(1);
                (shape[axis], size)
            }
            _ => {
                let axis =
                    if let Some(&Scheme::Channel { axis }) = scheme { axis } else { channel };
                order[..=axis].rotate_right(1);
                let length = all / shape[axis];
                // Larger blocks would round a runtime's activations more coarsely, for no gain in speed.
                (
                    length,
                    SIZES[1..].iter().copied().find(|&it| length.is_multiple_of(it)).unwrap_or(16),
                )
            }
        };
        let (count, blocks) = (all / length, length.div_ceil(block));
        let scales = match scheme {
            Some(Scheme::Block { .. }) => [count, blocks],
            Some(Scheme::Channel { .. }) => [count, 1],
            _ => [1, 1],
        };
        Self {
            order,
            shape: shape.into(),
            code: encoding.code,
            count,
            length,
            block,
            blocks,
            scales,
        }
    }

    pub fn bits(&self) -> usize {
        self.code.bits()
    }

    pub fn row_bytes(&self) -> usize {
        self.blocks * self.block * self.bits() / 8
    }

    pub fn zeros_bytes(&self) -> usize {
        self.code.size_bytes(self.blocks)
    }

    /// What turns a code into an unsigned one, and back.
    fn flip(&self) -> u8 {
        if self.code.dtype() == DType::I8 { 1 << (self.bits() - 1) } else { 0 }
    }

    /// Takes codes from their stored order into rows, or back.
    fn rearrange(&self, from: &[u8], is_into_rows: bool) -> Bytes {
        let (bits, flip) = (self.bits(), self.flip());
        if self.order.is_sorted() && self.length == self.blocks * self.block {
            let flips = if bits == 4 { flip * 0x11 } else { flip };
            return from.iter().map(|it| it ^ flips).collect();
        }
        let sizes = [self.code.size_bytes(self.count * self.length), self.count * self.row_bytes()];
        let mut to = vec![0; sizes[usize::from(is_into_rows)]];
        let (mut column, mut row, mask) = (0, 0, u8::MAX >> (8 - bits));
        Layout::row_major(&self.shape).permuted(&self.order).positions().for_each(|at| {
            let (stored, in_rows) = (at * bits, row + column * bits);
            let (start, place) = if is_into_rows { (stored, in_rows) } else { (in_rows, stored) };
            to[place / 8] |= ((from[start / 8] >> (start % 8)) & mask ^ flip) << (place % 8);
            column += 1;
            if column == self.length {
                (column, row) = (0, row + 8 * self.row_bytes());
            }
        });
        to.into()
    }

    /// The codes, the scales, and the zero points unless they are all in the middle.
    pub fn split(&self, entry: &Entry) -> Result<(Entry, Entry, Option<Entry>)> {
        let scaling = entry.encoding.scaling.as_ref().context("it is not quantized")?;
        let part = |code: Code, shape: &[usize], make: fn(&Self, Encoded) -> Result<Bytes>| {
            let (rows, entry) = (self.clone(), entry.clone());
            Entry::new(code, shape, move || Ok(make(&rows, entry.encoded()?)?.into()))
        };
        let has_zeros = scaling.has_zero_points || self.flip() == 0;
        Ok((
            part(
                DType::U8.into(),
                &[self.count, self.blocks, self.row_bytes() / self.blocks],
                |rows, it| Ok(rows.rearrange(&it.codes, true)),
            )?,
            part(scaling.scale, &self.scales, |_, it| Ok(it.scales))?,
            has_zeros
                .then(|| part(DType::U8.into(), &[self.count, self.zeros_bytes()], Self::zeros))
                .transpose()?,
        ))
    }

    fn zeros(&self, encoded: Encoded) -> Result<Bytes> {
        let (zeros, bits): (Vec<i32>, _) =
            (bytemuck::pod_collect_to_vec(&encoded.zero_points), self.bits());
        let mut packed = vec![0; self.count * self.zeros_bytes()];
        for (row, packed) in packed.chunks_mut(self.zeros_bytes()).enumerate() {
            for block in 0..self.blocks {
                let own = zeros.get(row % self.scales[0] * self.scales[1] + block % self.scales[1]);
                let zero = own.map_or(0, |&it| i64::from(it)) + i64::from(self.flip());
                ensure!(
                    (0..1 << bits).contains(&zero),
                    "ONNX cannot hold a zero point outside its type; use --dtype f32"
                );
                copy_bits(bits, &[zero as u8], 0, packed, block * bits);
            }
        }
        Ok(packed.into())
    }

    /// The reverse of [`Self::split`].
    pub fn join(
        &self,
        encoding: Encoding,
        (codes, scales, zeros): (Entry, Entry, Option<Entry>),
    ) -> Result<Entry> {
        let (it, bits) = (self.clone(), self.bits());
        let zeros =
            zeros.filter(|_| encoding.scaling.as_ref().is_some_and(|it| it.has_zero_points));
        ensure!(
            codes.codes_bytes() == self.count * self.row_bytes()
                && zeros.iter().all(|it| it.codes_bytes() == self.count * self.zeros_bytes()),
            "its parts do not fit it"
        );
        Entry::new(encoding, &self.shape, move || {
            let codes = it.rearrange(&codes.encoded()?.codes, false);
            let packed = zeros.as_ref().map(Entry::encoded).transpose()?.unwrap_or_default().codes;
            let own = packed.chunks(it.zeros_bytes()).take(it.scales[0]).flat_map(|row| {
                (0..it.scales[1]).map(|block| {
                    i32::from(read_bits(row, block * bits, bits)) - i32::from(it.flip())
                })
            });
            let zero_points = own.flat_map(i32::to_le_bytes).collect();
            Ok(Encoded { codes, scales: scales.encoded()?.codes, zero_points })
        })
    }
}
