//! All that happens to the sums of an integer product on their way to memory.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::Types;
use crate::runtime::cpu::isa::Isa;
use crate::runtime::cpu::math::{self, ROUNDER};
use crate::runtime::cpu::memory::Operands;
use crate::runtime::program::{Affine, Integer, Steps};
use crate::runtime::tensor::DType;

/// For some columns of the result, from some row on. Threads must keep to their own elements.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    product: &'a Integer,
    types: Types,
    bias: &'a [f32],
    residual: &'a [u8],
    output: *mut u8,
    elements: usize,
    stride: usize,
    first: usize,
    columns: usize,
    /// Of the sums, which have only the weights' scales so far.
    gain: f32,
    borrowed: PhantomData<&'a mut [u8]>,
}

// SAFETY: the parts of a kernel store to disjoint regions.
unsafe impl Sync for Sink<'_> {}

impl<'a> Sink<'a> {
    pub fn new<'o: 'a>(
        product: &'a Integer,
        types: Types,
        operands: &mut Operands<'o>,
        stride: usize,
    ) -> Self {
        let output: &mut [u8] = operands.output();
        Self {
            product,
            types,
            bias: if product.epilogue.bias { operands.input(2) } else { &[] },
            residual: if product.epilogue.residual { operands.last_input() } else { &[] },
            elements: output.len() / types.output.size_bytes(),
            output: output.as_mut_ptr(),
            stride,
            first: 0,
            columns: stride,
            gain: 1.0,
            borrowed: PhantomData,
        }
    }

    /// For sums of bytes that stand for `input`.
    pub fn at(&self, row: usize, column: usize, columns: usize, input: Affine) -> Self {
        let bias = self.bias.get(column..).unwrap_or_default();
        Self { bias, first: row * self.stride + column, columns, gain: input.scale, ..*self }
    }

    pub fn is_raw(&self) -> bool {
        self.types.output == DType::I32
    }

    /// `sums` has `VECTORS` for each row from `row` on.
    #[inline(never)]
    pub fn store<I: Isa, const VECTORS: usize>(&self, isa: I, row: usize, sums: &[f32]) {
        isa.run(
            #[inline(always)]
            || match VECTORS * I::LANES {
                // With the count a constant, no load or store tests for a short vector.
                width if width == self.columns => {
                    self.store_rows::<I, VECTORS>(isa, row, sums, VECTORS * I::LANES)
                }
                _ => self.store_rows::<I, VECTORS>(isa, row, sums, self.columns),
            },
        );
    }

    #[inline(always)]
    fn store_rows<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        row: usize,
        sums: &[f32],
        columns: usize,
    ) {
        let Integer { epilogue, rounding, residual, output, .. } = *self.product;
        let Steps { scale: step, limits } =
            rounding.unwrap_or(Steps { scale: 1.0, limits: [0.0; 2] });
        // Values are counted in the steps of the next rounding, so that none has to be divided.
        let per_unit = output.map_or(1.0, |it| it.scale.recip());
        let first_unit = if rounding.is_some() { step.recip() } else { per_unit };
        let (gain, step) = (isa.splat(self.gain * first_unit), step * per_unit);
        let part = |vector: usize| {
            (vector * I::LANES).min(columns)..((vector + 1) * I::LANES).min(columns)
        };
        let mut bias = [isa.splat(0.0); VECTORS];
        for (vector, bias) in bias.iter_mut().enumerate() {
            *bias = isa.load(self.bias.get(part(vector)).unwrap_or_default()) * first_unit;
        }
        let mut clamp = epilogue.clamp.map(|it| it.map(|it| it * per_unit));
        if let Some(Affine { zero, .. }) = output {
            let least = if self.types.output == DType::I8 { -128.0 } else { 0.0 } - zero;
            let wanted = clamp.unwrap_or([f32::NEG_INFINITY, f32::INFINITY]);
            clamp = Some(wanted.map(|it| it.clamp(least, least + 255.0)));
        }
        let flip = if self.types.residual == DType::I8 { 128 } else { 0 };

        for (row, sums) in (row..).zip(sums.chunks_exact(VECTORS * I::LANES)) {
            let (at, mut values) = (self.first + row * self.stride, bias);
            macro_rules! each {
                ($vector:ident, $x:ident => $result:expr) => {
                    for $vector in 0..VECTORS {
                        let $x = values[$vector];
                        values[$vector] = $result;
                    }
                };
            }
            match self.is_raw() {
                true => each!(v, _x => isa.load(&sums[v * I::LANES..])),
                false => each!(v, x => isa.load(&sums[v * I::LANES..]).mul_add(gain, x)),
            }
            if rounding.is_some() {
                each!(v, x => math::clamp(isa, x, limits[0], limits[1]).round_ties_even() * step);
            }
            if let Some(Affine { scale, zero }) = residual {
                let (bytes, zero) = (&self.residual[at..][..columns], zero + flip as f32);
                each!(v, x => {
                    let steps = isa.to_floats(isa.load_bytes(&bytes[part(v)]) ^ flip) - zero;
                    steps.mul_add(scale * per_unit, x)
                });
            } else if epilogue.residual {
                let floats = &bytemuck::cast_slice(self.residual)[at..][..columns];
                each!(v, x => isa.load(&floats[part(v)]).mul_add(per_unit, x));
            }
            if let Some([low, high]) = clamp {
                each!(v, x => math::clamp(isa, x, low, high));
            }
            assert!(at + columns <= self.elements);
            if let Some(Affine { zero, .. }) = output {
                // SAFETY: these bytes were just checked to be the result's, and are this thread's.
                let bytes = unsafe { std::slice::from_raw_parts_mut(self.output.add(at), columns) };
                for (vector, x) in values.into_iter().enumerate() {
                    isa.store_bytes(
                        (x + ROUNDER).to_bits() + zero as i32 as u32,
                        &mut bytes[part(vector)],
                    );
                }
            } else {
                // SAFETY: likewise, and the other types take four bytes.
                let floats = unsafe {
                    std::slice::from_raw_parts_mut(self.output.cast::<f32>().add(at), columns)
                };
                for (vector, x) in values.into_iter().enumerate() {
                    isa.store(x, &mut floats[part(vector)]);
                }
            }
        }
    }
}
