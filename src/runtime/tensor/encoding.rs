//! How a tensor's values are stored: as *codes*, which may be scaled block by block.
//!
//! A scaled value is `(level of the code - zero point) × scale`, computed in f32.

use std::{fmt, iter};

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Code, Coded, DType, Layout, Scales, Tensor, mapping};

/// Elements, and a multiple of 8, so that each piece starts on a byte.
const PIECE: usize = 1 << 18;

#[derive(Clone, Debug, PartialEq)]
pub struct Encoding {
    pub code: Code,
    pub scaling: Option<Scaling>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scaling {
    pub scheme: Scheme,
    pub scale: Code,
    /// They are i32.
    pub has_zero_points: bool,
}

/// Which elements share a scale. The serialised names are part of the model file's format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Scheme {
    Tensor,
    Channel {
        axis: usize,
    },
    /// Runs of `size` along `axis`. The scales are in row-major order with that axis last.
    Block {
        axis: usize,
        size: usize,
    },
    /// Likewise, with codes that stand for quantiles of a normal distribution.
    Nf4 {
        axis: usize,
        size: usize,
    },
    /// Boxes of this shape.
    Tiles(Vec<usize>),
}

/// The bytes of a tensor, in row-major order. Those that its encoding lacks are empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoded {
    pub codes: Bytes,
    pub scales: Bytes,
    pub zero_points: Bytes,
}

impl From<Bytes> for Encoded {
    fn from(codes: Bytes) -> Self {
        Self { codes, ..Self::default() }
    }
}

impl<T: Into<Code>> From<T> for Encoding {
    fn from(code: T) -> Self {
        Self { code: code.into(), scaling: None }
    }
}

impl Scheme {
    /// The box that shares a scale, and where each box's scale is.
    pub fn grid(&self, shape: &[usize]) -> (Vec<usize>, Layout) {
        let size_along = |along: usize| match *self {
            Self::Channel { axis } if axis == along => 1,
            Self::Tensor | Self::Channel { .. } => usize::MAX,
            Self::Block { axis, size } | Self::Nf4 { axis, size } if axis == along => size,
            Self::Block { .. } | Self::Nf4 { .. } => 1,
            Self::Tiles(ref tile) => tile[along],
        };
        let tile: Vec<usize> = (0..shape.len()).map(size_along).collect();
        let count = |(&size, &tile): (&usize, &usize)| {
            if tile == usize::MAX { 1 } else { size.div_ceil(tile) }
        };
        let counts: Vec<usize> = shape.iter().zip(&tile).map(count).collect();
        (tile, Layout::dense(&counts, &self.order(shape.len())))
    }

    fn order(&self, rank: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..rank).collect();
        if let Self::Block { axis, .. } | Self::Nf4 { axis, .. } = *self {
            order[axis..].rotate_left(1);
        }
        order
    }

    /// Of the scales, as a tensor of their own.
    pub fn scales_shape(&self, shape: &[usize]) -> Vec<usize> {
        match *self {
            Self::Tensor => Vec::new(),
            Self::Channel { axis } => vec![shape[axis]],
            _ => self.grid(shape).1.permuted(&self.order(shape.len())).shape,
        }
    }

    pub fn scale_count(&self, shape: &[usize]) -> usize {
        self.scales_shape(shape).iter().product()
    }
}

impl Encoding {
    /// Fails unless it can encode a tensor of `shape`.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        let Some(Scaling { scheme, scale, .. }) = &self.scaling else { return Ok(()) };
        let fits = match *scheme {
            Scheme::Tensor => true,
            Scheme::Channel { axis } => axis < shape.len(),
            Scheme::Block { axis, size } => axis < shape.len() && size > 0,
            Scheme::Nf4 { axis, size } => axis < shape.len() && size > 0 && self.code == Code::U4,
            Scheme::Tiles(ref tile) => tile.len() == shape.len() && !tile.contains(&0),
        };
        let are_real = self.code.bits() <= 32 && !scale.is_complex();
        ensure!(fits && are_real, "its quantization, {self}, does not fit its shape {shape:?}");
        Ok(())
    }

    pub fn dtype(&self) -> DType {
        if self.scaling.is_some() { DType::F32 } else { self.code.dtype() }
    }

    /// Of the codes, the scales and the zero points.
    pub fn sizes_bytes(&self, shape: &[usize]) -> [usize; 3] {
        let [scales, zero_points] = self.scaling.as_ref().map_or([0; 2], |it| {
            let count = it.scheme.scale_count(shape);
            [it.scale.size_bytes(count), if it.has_zero_points { 4 * count } else { 0 }]
        });
        [self.code.size_bytes(shape.iter().product()), scales, zero_points]
    }

    /// `encoded` must have the sizes that `shape` needs.
    pub fn decode(&self, shape: &[usize], encoded: Encoded) -> Result<Tensor> {
        match self.scaling {
            None => self.code.decode(shape, encoded.codes),
            Some(_) => {
                Ok(self.coded(shape, encoded)?.values(0..shape.iter().product()).reshaped(shape))
            }
        }
    }

    /// Likewise. The codes must be real numbers of at most 32 bits.
    pub fn coded(&self, shape: &[usize], encoded: Encoded) -> Result<Coded> {
        let (scheme, scales) = match &self.scaling {
            None => (&Scheme::Tensor, Scales::Floats(vec![1.0])),
            Some(Scaling { scheme, scale: Code::Plain(DType::F16), .. }) => {
                (scheme, Scales::Halves(encoded.scales))
            }
            Some(Scaling { scheme, scale, .. }) => {
                let scales = scale.decode(&[scheme.scale_count(shape)], encoded.scales)?;
                (scheme, Scales::Floats(scales.to_vec()))
            }
        };
        let zero_points = bytemuck::pod_collect_to_vec(&encoded.zero_points);
        let mut coded =
            Coded::new((self.code, encoded.codes), shape, scheme, (scales, zero_points));
        coded.rounds_inputs = self.scaling.is_some();
        Ok(coded)
    }

    /// The values in row-major order, as vectors of a size that takes little memory.
    pub fn pieces(
        &self,
        shape: &[usize],
        encoded: Encoded,
    ) -> Result<impl Iterator<Item = Tensor> + use<>> {
        let (code, codes, count) = (self.code, encoded.codes.clone(), shape.iter().product());
        let scaled = self.scaling.as_ref().map(|_| self.coded(shape, encoded)).transpose()?;
        let (mut start, mut used) = (0, Bytes::new());
        Ok(iter::from_fn(move || {
            mapping::release(&used);
            let numbers = Some(start..(start + PIECE).min(count)).filter(|it| !it.is_empty())?;
            (start, used) = (
                numbers.end,
                codes.slice(code.size_bytes(numbers.start)..code.size_bytes(numbers.end)),
            );
            Some(match &scaled {
                Some(it) => it.values(numbers),
                None => code
                    .decode(&[numbers.len()], used.clone())
                    .expect("they are as many as the shape needs"),
            })
        }))
    }
}

/// As in `i4, block 32`.
impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let code = self.code.name();
        let Some(scaling) = &self.scaling else { return f.write_str(code) };
        match &scaling.scheme {
            Scheme::Tensor => write!(f, "{code}, scaled"),
            Scheme::Channel { .. } => write!(f, "{code}, per channel"),
            Scheme::Block { size, .. } if scaling.scale == Code::E8M0 => {
                write!(f, "{code}, MX block {size}")
            }
            Scheme::Block { size, .. } => write!(f, "{code}, block {size}"),
            Scheme::Nf4 { size, .. } => write!(f, "nf4, block {size}"),
            Scheme::Tiles(tile) => write!(f, "{code}, tiles {tile:?}"),
        }?;
        f.write_str(if scaling.has_zero_points { ", zero points" } else { "" })
    }
}
