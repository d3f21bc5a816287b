//! Codes and scales that stand for a tensor's elements.
//!
//! A [`Tensor`](super::Tensor) over them can be viewed like any other. Kernels that know codes read
//! them as they are; for anything else the elements are decoded, once.

use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use half::f16;

use super::code::{Code, read_bits};
use super::convert::{RUN, to_f32};
use super::{DType, Layout, Packing, Scheme, Tensor, mapping};

pub struct Coded {
    pub code: Code,
    pub(super) codes: Bytes,
    pub(super) bits: usize,
    /// Of each code, if those have at most 8 bits.
    pub levels: Vec<f32>,
    pub(super) scales: Scales,
    /// None, one for all, or one for each scale.
    zero_points: Vec<i32>,
    shape: Vec<usize>,
    /// The box that shares a scale, and where each box's scale is.
    tile: Vec<usize>,
    grid: Layout,
    /// Whether the levels are whole numbers a step apart.
    is_uniform: bool,
    /// Whether a product with these weights may round its other factor to bytes.
    pub rounds_inputs: bool,
    /// For each type that tensors over it have asked for.
    decoded: [OnceLock<Bytes>; DType::ALL.len()],
}

pub enum Scales {
    Floats(Vec<f32>),
    /// As a file holds f16, which may be mapped.
    Halves(Bytes),
    /// They lie among the codes.
    Packed(&'static Packing),
}

impl From<Vec<f32>> for Scales {
    fn from(scales: Vec<f32>) -> Self {
        Self::Floats(scales)
    }
}

impl Coded {
    /// `codes` and `scales` must be as many as `shape` and `scheme` need.
    pub fn new(
        (code, codes): (Code, Bytes),
        shape: &[usize],
        scheme: &Scheme,
        (scales, zero_points): (impl Into<Scales>, Vec<i32>),
    ) -> Self {
        let (tile, grid) = scheme.grid(shape);
        let is_nf4 = matches!(scheme, Scheme::Nf4 { .. });
        let levels = match code.bits() {
            _ if is_nf4 => hurray_core::NF4_LUT.into(),
            ..=8 => code.levels(),
            _ => Vec::new(),
        };
        Self {
            code,
            codes,
            bits: code.bits(),
            levels,
            scales: scales.into(),
            zero_points,
            shape: shape.into(),
            tile,
            grid,
            is_uniform: !is_nf4 && matches!(code.dtype(), DType::I8 | DType::U8),
            rounds_inputs: false,
            decoded: Default::default(),
        }
    }

    /// The last axis of `shape` must be whole blocks, and `blocks` as many as it needs.
    pub fn packed(packing: &'static Packing, blocks: Bytes, shape: &[usize]) -> Self {
        let scheme = Scheme::Block { axis: shape.len() - 1, size: packing.group };
        let scales = (Scales::Packed(packing), Vec::new());
        Self { rounds_inputs: true, ..Self::new((packing.code, blocks), shape, &scheme, scales) }
    }

    pub fn size_bytes(&self) -> usize {
        let scales = match &self.scales {
            Scales::Floats(it) => size_of_val(&it[..]),
            Scales::Halves(it) => it.len(),
            Scales::Packed(_) => 0,
        };
        self.codes.len() + scales + size_of_val(&self.zero_points[..])
    }

    /// Whether f16 holds each scale exactly.
    pub fn has_half_scales(&self) -> bool {
        matches!(
            self.scales,
            Scales::Halves(_) | Scales::Packed(Packing { has_half_scales: true, .. })
        )
    }

    fn is_unscaled(&self) -> bool {
        matches!(&self.scales, Scales::Floats(it) if *it == [1.0]) && self.zero_points.is_empty()
    }

    /// The codes with their type, if they are plain f16 or bf16.
    pub fn halves(&self) -> Option<(DType, &Bytes)> {
        let is_half = matches!(self.code, Code::Plain(DType::F16 | DType::BF16));
        (is_half && self.is_unscaled()).then(|| (self.code.dtype(), &self.codes))
    }

    /// Not for scales that are packed.
    pub(super) fn scale(&self, which: usize) -> f32 {
        match &self.scales {
            Scales::Floats(it) => it[which],
            Scales::Halves(it) => f16::from_le_bytes(it.as_chunks().0[which]).to_f32(),
            Scales::Packed(_) => unreachable!("those are read with their blocks"),
        }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The codes, if they stand for themselves.
    pub fn unscaled(&self) -> Option<(Code, Bytes)> {
        (self.is_unscaled() && self.bits <= 8).then(|| (self.code, self.codes.clone()))
    }

    /// Whether its levels, less any zero point, are integers that integer kernels take.
    pub fn is_integral(&self) -> bool {
        self.is_uniform && {
            let least = self.lowest_level();
            self.zero_points.iter().all(|it| (least..least + self.levels.len() as i32).contains(it))
        }
    }

    pub fn lowest_level(&self) -> i32 {
        self.levels.iter().copied().fold(0.0, f32::min) as i32
    }

    pub fn has_only_zero_point(&self, zero: i32) -> bool {
        self.zero_point(0) == zero && self.zero_points.iter().all(|&it| it == zero)
    }

    pub(super) fn zero_point(&self, scale: usize) -> i32 {
        self.zero_points.get(scale).or(self.zero_points.first()).copied().unwrap_or(0)
    }

    /// The same codes, with the scales of each index of the first axis multiplied by its gain.
    pub fn with_gains(&self, gains: &[f32]) -> Option<Self> {
        let is_apart = !matches!(self.scales, Scales::Packed(_));
        (is_apart && self.shape.first() == Some(&gains.len())).then_some(())?;
        let (mut tile, mut counts) = (self.tile.clone(), self.grid.shape.clone());
        (tile[0], counts[0]) = (1, gains.len());
        let within = self.grid.sliced(0, 0, 1);
        let old = |index: usize| {
            within.positions().map(move |at| at + index / self.tile[0] * self.grid.strides[0])
        };
        let every = || (0..gains.len()).flat_map(|index| old(index).map(move |at| (index, at)));
        Some(Self {
            codes: self.codes.clone(),
            levels: self.levels.clone(),
            scales: Vec::from_iter(every().map(|(index, at)| self.scale(at) * gains[index])).into(),
            zero_points: every().map(|(_, at)| self.zero_point(at)).collect(),
            shape: self.shape.clone(),
            tile,
            grid: Layout::row_major(&counts),
            decoded: Default::default(),
            ..*self
        })
    }

    /// The element `number`'s scale, and how many elements from it on share that one.
    pub(super) fn block_at(&self, mut number: usize) -> (usize, usize) {
        let (mut which, mut length) = (0, None);
        for axis in (0..self.shape.len()).rev() {
            let (index, tile) = (number % self.shape[axis], self.tile[axis]);
            length.get_or_insert((tile - index % tile).min(self.shape[axis] - index));
            (which, number) =
                (which + index / tile * self.grid.strides[axis], number / self.shape[axis]);
        }
        (which, length.unwrap_or(1))
    }

    /// Fills `values` with the elements from the `start`th on, in row-major order.
    pub fn decode(&self, mut start: usize, mut values: &mut [f32]) {
        let (bits, numbers) = (self.bits, start..start + values.len());
        if let Scales::Packed(packing) = self.scales {
            return values.copy_from_slice(&packing.values(&self.codes, numbers));
        }
        if let Some((dtype, bytes)) = self.halves() {
            return values.copy_from_slice(&to_f32(&bytes[2 * start..2 * numbers.end], dtype));
        }
        while !values.is_empty() {
            let (which, length) = self.block_at(start);
            let run;
            (run, values) = values.split_at_mut(length.min(values.len()));
            let (zero, scale) = (f64::from(self.zero_point(which)), self.scale(which));
            let scaled = |level: f64| (level - zero) as f32 * scale;
            if bits <= 8 {
                for (value, at) in run.iter_mut().zip(start..) {
                    let code = read_bits(&self.codes, at * bits, bits);
                    *value = scaled(self.levels[usize::from(code)].into());
                }
            } else {
                let codes = self.codes.slice(start * bits / 8..(start + run.len()) * bits / 8);
                let levels = self.code.decode(&[run.len()], codes).expect("they are as many");
                run.iter_mut().zip(levels.scalars()).for_each(|(to, it)| *to = scaled(it.to_f64()));
            }
            start += run.len();
        }
    }

    pub fn values(&self, numbers: Range<usize>) -> Tensor {
        let mut values = vec![0.0; numbers.len()];
        for (run, start) in values.chunks_mut(RUN).zip(numbers.clone().step_by(RUN)) {
            self.decode(start, run);
        }
        Tensor::new(&[numbers.len()], values)
    }

    pub(super) fn decoded(&self, dtype: DType) -> &Bytes {
        self.decoded[dtype as usize].get_or_init(|| {
            let all = self.values(0..self.shape.iter().product()).cast(dtype);
            self.release();
            all.bytes()
        })
    }

    /// Gives the codes' pages back, if they are mapped.
    pub fn release(&self) {
        mapping::release(&self.codes);
        if let Scales::Halves(scales) = &self.scales {
            mapping::release(scales);
        }
    }
}
