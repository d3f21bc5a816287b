//! An instruction set whose products take two bf16 in the place of each f32.

use super::Isa;

#[derive(Clone, Copy)]
pub struct Pairs<I>(I);

impl<I> Pairs<I> {
    /// # Safety
    /// The processor must have what [`Isa::multiply_pairs`] needs.
    #[cfg(any(test, target_arch = "x86_64"))]
    pub(super) unsafe fn new(isa: I) -> Self {
        Self(isa)
    }
}

impl<I: Isa> Isa for Pairs<I> {
    type Simd = I::Simd;
    type Vector = I::Vector;
    type Bits = I::Bits;
    const NAME: &str = I::NAME;
    const REGISTERS: usize = I::REGISTERS;
    const IS_PAIRED: bool = true;

    #[inline(always)]
    fn simd(self) -> I::Simd {
        self.0.simd()
    }

    #[inline(always)]
    fn multiply_add(self, a: I::Vector, b: I::Vector, sums: I::Vector) -> I::Vector {
        // SAFETY: the promise of whoever made `self`.
        unsafe { self.0.multiply_pairs(a, b, sums) }
    }

    #[inline(always)]
    fn pair(self, low: I::Vector, high: I::Vector) -> I::Vector {
        // SAFETY: likewise.
        unsafe { self.0.round_to_pairs(low, high) }
    }

    #[inline(always)]
    fn load_short(self, values: &[f32]) -> I::Vector {
        self.0.load_short(values)
    }

    #[inline(always)]
    fn store_short(self, vector: I::Vector, values: &mut [f32]) {
        self.0.store_short(vector, values);
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    unsafe fn transpose(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.0.transpose(from, from_stride, to, to_stride) }
    }
}
