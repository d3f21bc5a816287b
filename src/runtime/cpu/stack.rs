//! The matrices of one operand of a batched product.

use super::copy::Matrix;
use super::product::Factor;
use crate::runtime::program::Levels;
use crate::runtime::tensor::Layout;

pub struct Stack {
    pub starts: Layout,
    pub shape: [usize; 2],
    pub strides: [usize; 2],
    /// What its bytes stand for, if it is not floats.
    pub levels: Option<Levels>,
}

impl Stack {
    pub fn new(Layout { shape, strides, .. }: &Layout, levels: Option<Levels>) -> Self {
        let axis = shape.len() - 2;
        Self {
            starts: Layout {
                shape: shape[..axis].to_vec(),
                strides: strides[..axis].to_vec(),
                offset: 0,
            },
            shape: [shape[axis], shape[axis + 1]],
            strides: [strides[axis], strides[axis + 1]],
            levels,
        }
    }

    #[inline]
    pub fn floats<'a>(&self, operand: &'a [f32], index: usize) -> Matrix<'a> {
        let values = &operand[self.starts.position_of(index)..];
        Matrix { values, shape: self.shape, strides: self.strides }
    }

    pub fn matrix<'a>(&self, operand: &'a [u8], index: usize) -> Factor<'a> {
        let Some(levels) = self.levels else {
            return Factor::Floats(self.floats(bytemuck::cast_slice(operand), index));
        };
        let values = &operand[self.starts.position_of(index)..];
        Factor::Bytes(Matrix { values, shape: self.shape, strides: self.strides }, levels)
    }
}
