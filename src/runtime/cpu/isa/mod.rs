//! Instruction sets. A kernel is written once, generic over a value that proves one is present.

mod pairs;
#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, u32x4};
pub use pairs::Pairs;

pub trait Isa: Copy + Send + Sync + 'static {
    type Simd: Simd;
    type Vector: SimdFloat<Self::Simd, Element = f32, Bits = Self::Bits>;
    type Bits: SimdInt<Self::Simd, Element = u32>;
    const NAME: &str;
    const REGISTERS: usize;
    const LANES: usize = Self::Vector::LEN;
    /// Whether [`Self::pairs`] ever gives any. It keeps kernels that cannot run out of the binary.
    const MAY_PAIR: bool = false;
    /// Whether the lanes of factors are [`Pairs`].
    const IS_PAIRED: bool = false;

    fn simd(self) -> Self::Simd;

    /// If the processor multiplies bf16.
    fn pairs(self) -> Option<Pairs<Self>> {
        None
    }

    /// One step of a product.
    #[inline(always)]
    fn multiply_add(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector {
        a.mul_add(b, sums)
    }

    /// The same for lanes that each hold two bf16.
    ///
    /// # Safety
    /// [`Self::pairs`] must give some.
    #[inline(always)]
    unsafe fn multiply_pairs(
        self,
        a: Self::Vector,
        b: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector {
        let (a, b, float) = (a.to_bits(), b.to_bits(), Self::Vector::from_bits);
        float(a << 16)
            .mul_add(float(b << 16), float(a & 0xffff_0000).mul_add(float(b & 0xffff_0000), sums))
    }

    /// A factor for [`Self::multiply_add`]. Only where that takes pairs does `_high` count.
    #[inline(always)]
    fn pair(self, low: Self::Vector, _high: Self::Vector) -> Self::Vector {
        low
    }

    /// # Safety
    /// As for [`Self::multiply_pairs`].
    #[inline(always)]
    unsafe fn round_to_pairs(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        // Arithmetic has made any NaN quiet, so its upper half is one too.
        let (low, high) = (round_to_bf16(self, low).to_bits(), round_to_bf16(self, high).to_bits());
        Self::Vector::from_bits(low >> 16 | high & 0xffff_0000)
    }

    /// Compiles `body` for this instruction set. It and all that it calls must be inlined.
    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        self.simd().vectorize(body)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        Self::Vector::splat(self.simd(), value)
    }

    #[inline(always)]
    fn lanes_below(self, count: usize) -> <Self::Vector as SimdBase<Self::Simd>>::Mask {
        Self::Vector::from_fn(self.simd(), |lane| lane as f32).simd_lt(count as u32 as f32)
    }

    /// The first `LANES` of `values`, with zeros for any that are missing.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Vector {
        match values.get(..Self::LANES) {
            Some(whole) => Self::Vector::from_slice(self.simd(), whole),
            // An empty slice may point at no page, and even a masked load would look for one.
            None if values.is_empty() => self.splat(0.0),
            None => self.load_short(values),
        }
    }

    /// As many lanes as `values` has room for.
    #[inline(always)]
    fn store(self, vector: Self::Vector, values: &mut [f32]) {
        match values.get_mut(..Self::LANES) {
            Some(whole) => vector.store_slice(whole),
            None => self.store_short(vector, values),
        }
    }

    /// # Safety
    /// `LANES` floats at `from` must be readable.
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller's promise.
        self.load(unsafe { std::slice::from_raw_parts(from, Self::LANES) })
    }

    /// # Safety
    /// `LANES` floats at `to` must be writable, and no other thread may touch them.
    #[inline(always)]
    unsafe fn write(self, vector: Self::Vector, to: *mut f32) {
        // SAFETY: the caller's promise.
        self.store(vector, unsafe { std::slice::from_raw_parts_mut(to, Self::LANES) });
    }

    #[inline(always)]
    fn load_short(self, values: &[f32]) -> Self::Vector {
        Self::Vector::from_fn(self.simd(), |lane| values.get(lane).copied().unwrap_or(0.0))
    }

    #[inline(always)]
    fn store_short(self, vector: Self::Vector, values: &mut [f32]) {
        values.iter_mut().zip(vector.as_slice()).for_each(|(value, lane)| *value = *lane);
    }

    /// `x` where either is NaN.
    #[inline(always)]
    fn at_least(self, x: Self::Vector, low: Self::Vector) -> Self::Vector {
        x.simd_lt(low).select(low, x)
    }

    /// `x` where either is NaN.
    #[inline(always)]
    fn at_most(self, x: Self::Vector, high: Self::Vector) -> Self::Vector {
        x.simd_gt(high).select(high, x)
    }

    #[inline(always)]
    fn splat_bits(self, value: u32) -> Self::Bits {
        Self::Bits::splat(self.simd(), value)
    }

    /// The first `LANES` of `words`, which must have as many.
    #[inline(always)]
    fn load_bits(self, words: &[u32]) -> Self::Bits {
        Self::Bits::from_slice(self.simd(), &words[..Self::LANES])
    }

    /// A lane for each of at most `LANES` bytes, and zeros after them.
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Self::Bits {
        Self::Bits::from_fn(self.simd(), |lane| bytes.get(lane).map_or(0, |&it| it.into()))
    }

    /// The lowest byte of each lane, for at most `LANES` bytes.
    #[inline(always)]
    fn store_bytes(self, lanes: Self::Bits, bytes: &mut [u8]) {
        bytes.iter_mut().zip(lanes.as_slice()).for_each(|(byte, &lane)| *byte = lane as u8);
    }

    /// Of lanes that are signed.
    #[inline(always)]
    fn to_floats(self, lanes: Self::Bits) -> Self::Vector {
        Self::Vector::from_fn(self.simd(), |lane| lanes.as_slice()[lane] as i32 as f32)
    }

    /// Adds to each lane the products of its four unsigned bytes with its four signed ones, exactly.
    #[inline(always)]
    fn dot(self, mut sums: Self::Bits, unsigned: Self::Bits, signed: Self::Bits) -> Self::Bits {
        for shift in [0, 8, 16, 24] {
            sums += ((unsigned >> shift) & 255) * ((((signed >> shift) & 255) ^ 128) - 128);
        }
        sums
    }

    /// The same where the unsigned bytes are below 16.
    #[inline(always)]
    fn nibble_dot(self, sums: Self::Bits, nibbles: Self::Bits, signed: Self::Bits) -> Self::Bits {
        self.dot(sums, nibbles, signed)
    }

    /// [`Self::dot`] by one instruction, which only some processors with this set have.
    ///
    /// # Safety
    /// This processor must be one of them.
    #[inline(always)]
    unsafe fn native_dot(
        self,
        sums: Self::Bits,
        unsigned: Self::Bits,
        signed: Self::Bits,
    ) -> Self::Bits {
        self.dot(sums, unsigned, signed)
    }

    /// Starts to bring the cache line at `address` near, if there is one.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// For `words` that are read once and in order: starts to fetch as many from further on.
    #[inline(always)]
    fn stream(self, words: &[u32]) {
        /// Far enough to cover the latency of main memory.
        const AHEAD_BYTES: usize = 4096;
        for line in 0..size_of_val(words).div_ceil(64) {
            self.prefetch(words.as_ptr().cast::<u8>().wrapping_add(AHEAD_BYTES + 64 * line));
        }
    }

    /// Transposes a block of 8 × 8.
    ///
    /// # Safety
    /// Eight rows of eight floats must be readable at `from`, and writable at `to` by this thread.
    #[inline(always)]
    unsafe fn transpose(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for (down, across) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
            let mut rows = [f32x4::splat(self.simd(), 0.0); 4];
            for (index, row) in rows.iter_mut().enumerate() {
                // SAFETY: these four floats lie within the block.
                let values = unsafe { &*from.add((down + index) * from_stride + across).cast() };
                *row = f32x4::load_array_ref(self.simd(), values);
            }
            let (even, odd) = (rows[0].interleave(rows[2]), rows[1].interleave(rows[3]));
            let ((a, b), (c, d)) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
            for (index, column) in [a, b, c, d].into_iter().enumerate() {
                // SAFETY: likewise.
                column.store_array(unsafe {
                    &mut *to.add((across + index) * to_stride + down).cast()
                });
            }
        }
    }
}

#[inline(always)]
pub fn round_to_bf16<I: Isa>(_: I, x: I::Vector) -> I::Vector {
    let bits = x.to_bits();
    x.is_nan().select(x, I::Vector::from_bits((bits + ((bits >> 16) & 1) + 0x7fff) & 0xffff_0000))
}

/// The 128-bit vectors that every processor of the target has: NEON on Arm, SSE2 on x86.
#[derive(Clone, Copy)]
pub struct Portable<S>(pub S);

impl<S: Simd> Isa for Portable<S> {
    type Simd = S;
    type Vector = f32x4<S>;
    type Bits = u32x4<S>;
    const NAME: &str = if cfg!(target_arch = "aarch64") { "NEON" } else { "portable SIMD" };
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }
}

/// The lanes and tile shapes of AVX-512 in narrower instructions, to test them on any machine.
#[cfg(test)]
#[derive(Clone, Copy)]
pub struct Wide<S>(pub S);

#[cfg(test)]
impl<S: Simd> Isa for Wide<S> {
    type Simd = S;
    type Vector = fearless_simd::f32x16<S>;
    type Bits = fearless_simd::u32x16<S>;
    const NAME: &str = "16 lanes";
    const REGISTERS: usize = 32;
    const MAY_PAIR: bool = true;

    fn pairs(self) -> Option<Pairs<Self>> {
        // SAFETY: it multiplies them with portable instructions.
        Some(unsafe { Pairs::new(self) })
    }

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }
}
