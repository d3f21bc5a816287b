//! AVX2 and AVX-512, with the few operations that portable SIMD has no good form for.

use std::arch::x86_64::*;

use fearless_simd::{Avx2, Avx512, SimdFrom, f32x8, f32x16, u32x8, u32x16};

use super::{Isa, Pairs};

impl Isa for Avx2 {
    type Simd = Self;
    type Vector = f32x8<Self>;
    type Bits = u32x8<Self>;
    const NAME: &str = "AVX2";
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn load_short(self, values: &[f32]) -> Self::Vector {
        // SAFETY: `self` proves AVX2, and the mask keeps the load within `values`.
        f32x8::simd_from(self, unsafe { _mm256_maskload_ps(values.as_ptr(), first(self, values)) })
    }

    #[inline(always)]
    fn store_short(self, vector: Self::Vector, values: &mut [f32]) {
        let mask = first(self, values);
        // SAFETY: `self` proves AVX2, and the mask keeps the store within `values`.
        unsafe { _mm256_maskstore_ps(values.as_mut_ptr(), mask, vector.into()) }
    }

    #[inline(always)]
    fn at_least(self, x: Self::Vector, low: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX2.
        f32x8::simd_from(self, unsafe { _mm256_max_ps(low.into(), x.into()) })
    }

    #[inline(always)]
    fn at_most(self, x: Self::Vector, high: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX2.
        f32x8::simd_from(self, unsafe { _mm256_min_ps(high.into(), x.into()) })
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Self::Bits {
        let word = bytes.first_chunk().map_or_else(
            || bytes.iter().rfold(0, |word, &byte| word << 8 | i64::from(byte)),
            |&whole| i64::from_le_bytes(whole),
        );
        // SAFETY: `self` proves AVX2.
        u32x8::simd_from(self, unsafe { _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(word)) })
    }

    #[inline(always)]
    fn store_bytes(self, lanes: Self::Bits, bytes: &mut [u8]) {
        // SAFETY: `self` proves AVX2.
        let word = unsafe {
            let halves = _mm256_shuffle_epi8(lanes.into(), _mm256_set1_epi32(0x0c08_0400));
            let (low, high) =
                (_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)).to_le_bytes()
        };
        match bytes.first_chunk_mut() {
            Some(whole) => *whole = word,
            None => bytes.iter_mut().zip(word).for_each(|(to, byte)| *to = byte),
        }
    }

    #[inline(always)]
    fn to_floats(self, lanes: Self::Bits) -> Self::Vector {
        // SAFETY: `self` proves AVX2.
        f32x8::simd_from(self, unsafe { _mm256_cvtepi32_ps(lanes.into()) })
    }

    /// The bytes are widened first, since `vpmaddubsw` saturates at 16 bits.
    #[inline(always)]
    fn dot(self, sums: Self::Bits, unsigned: Self::Bits, signed: Self::Bits) -> Self::Bits {
        let (a, b) = (unsigned.into(), signed.into());
        // SAFETY: `self` proves AVX2.
        let products = unsafe {
            let even = _mm256_madd_epi16(
                _mm256_and_si256(a, _mm256_set1_epi16(255)),
                _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(b)),
            );
            _mm256_add_epi32(
                even,
                _mm256_madd_epi16(_mm256_srli_epi16::<8>(a), _mm256_srai_epi16::<8>(b)),
            )
        };
        sums + u32x8::simd_from(self, products)
    }

    #[inline(always)]
    fn nibble_dot(self, sums: Self::Bits, nibbles: Self::Bits, signed: Self::Bits) -> Self::Bits {
        // SAFETY: `self` proves AVX2.
        let products = unsafe {
            _mm256_madd_epi16(
                _mm256_maddubs_epi16(nibbles.into(), signed.into()),
                _mm256_set1_epi16(1),
            )
        };
        sums + u32x8::simd_from(self, products)
    }

    #[inline(always)]
    unsafe fn native_dot(
        self,
        sums: Self::Bits,
        unsigned: Self::Bits,
        signed: Self::Bits,
    ) -> Self::Bits {
        // SAFETY: `self` proves AVX2, and the caller AVX-VNNI.
        u32x8::simd_from(self, unsafe { vnni_dot(sums.into(), unsigned.into(), signed.into()) })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch of any address is harmless.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn transpose(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        // SAFETY: `self` proves AVX, and the caller vouches for the pointers.
        unsafe { transpose(from, from_stride, to, to_stride) }
    }
}

impl Isa for Avx512 {
    type Simd = Self;
    type Vector = f32x16<Self>;
    type Bits = u32x16<Self>;
    const NAME: &str = "AVX-512";
    const REGISTERS: usize = 32;
    const MAY_PAIR: bool = true;

    fn pairs(self) -> Option<Pairs<Self>> {
        // SAFETY: the instruction was just found.
        is_x86_feature_detected!("avx512bf16").then(|| unsafe { Pairs::new(self) })
    }

    #[inline(always)]
    unsafe fn multiply_pairs(
        self,
        a: Self::Vector,
        b: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector {
        // SAFETY: `self` proves AVX-512, and the caller its BF16 extension.
        f32x16::simd_from(self, unsafe { bf16_dot(sums.into(), a.into(), b.into()) })
    }

    #[inline(always)]
    unsafe fn round_to_pairs(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        // SAFETY: likewise.
        f32x16::simd_from(self, unsafe { bf16_pairs(low.into(), high.into()) })
    }

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn load_short(self, values: &[f32]) -> Self::Vector {
        let mask = ((1_u32 << values.len().min(16)) - 1) as u16;
        // SAFETY: `self` proves AVX-512, and the mask keeps the load within `values`.
        f32x16::simd_from(self, unsafe { _mm512_maskz_loadu_ps(mask, values.as_ptr()) })
    }

    #[inline(always)]
    fn store_short(self, vector: Self::Vector, values: &mut [f32]) {
        let mask = ((1_u32 << values.len().min(16)) - 1) as u16;
        // SAFETY: `self` proves AVX-512, and the mask keeps the store within `values`.
        unsafe { _mm512_mask_storeu_ps(values.as_mut_ptr(), mask, vector.into()) }
    }

    // A comparison and a choice by mask take several times as long as these.
    #[inline(always)]
    fn at_least(self, x: Self::Vector, low: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX-512.
        f32x16::simd_from(self, unsafe { _mm512_max_ps(low.into(), x.into()) })
    }

    #[inline(always)]
    fn at_most(self, x: Self::Vector, high: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX-512.
        f32x16::simd_from(self, unsafe { _mm512_min_ps(high.into(), x.into()) })
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Self::Bits {
        let mask = ((1_u32 << bytes.len().min(16)) - 1) as u16;
        // SAFETY: `self` proves AVX-512, and the mask keeps the load within `bytes`.
        let lanes =
            unsafe { _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, bytes.as_ptr().cast())) };
        u32x16::simd_from(self, lanes)
    }

    #[inline(always)]
    fn store_bytes(self, lanes: Self::Bits, bytes: &mut [u8]) {
        let mask = ((1_u32 << bytes.len().min(16)) - 1) as u16;
        // SAFETY: `self` proves AVX-512, and the mask keeps the store within `bytes`.
        unsafe {
            _mm_mask_storeu_epi8(
                bytes.as_mut_ptr().cast(),
                mask,
                _mm512_cvtepi32_epi8(lanes.into()),
            )
        }
    }

    #[inline(always)]
    fn to_floats(self, lanes: Self::Bits) -> Self::Vector {
        // SAFETY: `self` proves AVX-512.
        f32x16::simd_from(self, unsafe { _mm512_cvtepi32_ps(lanes.into()) })
    }

    #[inline(always)]
    fn dot(self, sums: Self::Bits, unsigned: Self::Bits, signed: Self::Bits) -> Self::Bits {
        // SAFETY: `self` proves AVX-512, with VNNI.
        u32x16::simd_from(self, unsafe {
            _mm512_dpbusd_epi32(sums.into(), unsigned.into(), signed.into())
        })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch of any address is harmless.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn transpose(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        // SAFETY: `self` proves AVX, and the caller vouches for the pointers.
        unsafe { transpose(from, from_stride, to, to_stride) }
    }
}

/// As assembly, so that code compiled for plain AVX2 can inline it.
///
/// # Safety
/// The processor must have AVX-VNNI.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn vnni_dot(mut sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
    // SAFETY: the caller's promise. It touches only these registers.
    unsafe {
        std::arch::asm!(
            "{{vex}} vpdpbusd {}, {}, {}",
            inout(ymm_reg) sums,
            in(ymm_reg) unsigned,
            in(ymm_reg) signed,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// A mask of the lanes that `values` can fill.
#[inline(always)]
fn first(_proof: Avx2, values: &[f32]) -> __m256i {
    let count = values.len().min(8) as i32;
    // SAFETY: AVX2 is present.
    unsafe {
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }
}

/// Rows `i` and `i + 4` are paired as they load, so no shuffle crosses the halves of a register.
///
/// # Safety
/// As for [`Isa::transpose`], and AVX must be present.
#[inline(always)]
unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    // SAFETY: every access is to rows and columns below 8.
    unsafe {
        for across in [0, 4] {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (index, row) in rows.iter_mut().enumerate() {
                let low = from.add(index * from_stride + across);
                *row = _mm256_loadu2_m128(low.add(4 * from_stride), low);
            }
            let [a, b, c, d] = rows;
            let (left_ab, left_cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let (right_ab, right_cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            let columns = [
                _mm256_shuffle_ps::<0x44>(left_ab, left_cd),
                _mm256_shuffle_ps::<0xee>(left_ab, left_cd),
                _mm256_shuffle_ps::<0x44>(right_ab, right_cd),
                _mm256_shuffle_ps::<0xee>(right_ab, right_cd),
            ];
            for (index, column) in columns.into_iter().enumerate() {
                _mm256_storeu_ps(to.add((across + index) * to_stride), column);
            }
        }
    }
}

/// In assembly, so that kernels which are compiled without the extension can take it in.
///
/// # Safety
/// The processor must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn bf16_dot(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the caller's promise, and it touches only these registers.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {sums}, {a}, {b}",
            sums = inout(zmm_reg) sums,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// # Safety
/// As for [`bf16_dot`].
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn bf16_pairs(low: __m512, high: __m512) -> __m512 {
    let halves: __m512i;
    // SAFETY: likewise.
    unsafe {
        std::arch::asm!(
            "vcvtne2ps2bf16 {halves}, {high}, {low}",
            halves = lateout(zmm_reg) halves,
            high = in(zmm_reg) high,
            low = in(zmm_reg) low,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    // Lane n takes the words n and 16 + n.
    let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    let uppers = _mm512_slli_epi32::<16>(_mm512_add_epi32(lanes, _mm512_set1_epi32(16)));
    _mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_or_si512(lanes, uppers), halves))
}
