//! AVX-512 (F, BW, DQ and VL): thirty-two registers of 512 bits, and masks of one bit for each lane.

use std::arch::x86_64::*;

use super::{intrinsics, operators, tied};
use crate::{Isa, MulAdd, Register, Shuffle, Vector, Widen};

/// How many registers a loop has for its vectors.
pub const REGISTERS: usize = 32;
pub const ISA: Isa = Isa::Avx512;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(__m512);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Doubles(__m512d);

operators! { Doubles: Add::add = _mm512_add_pd }
operators! { Floats:
    Add::add = _mm512_add_ps,
    Sub::sub = _mm512_sub_ps,
    Mul::mul = _mm512_mul_ps,
    Div::div = _mm512_div_ps,
    BitAnd::bitand = _mm512_and_ps,
    BitOr::bitor = _mm512_or_ps,
    BitXor::bitxor = _mm512_xor_ps,
}

impl Floats {
    intrinsics! {
        fn bits(self) -> __m512i { _mm512_castps_si512(self.0) }
        fn with_bits(bits: __m512i) -> Self { Self(_mm512_castsi512_ps(bits)) }
    }
}

impl Register for Floats {
    type Element = f32;

    intrinsics! { unsafe
        fn read(from: *const f32, count: usize) -> Self { Self(_mm512_maskz_loadu_ps(Self::first(count), from)) }
        fn write(self, to: *mut f32, count: usize) { _mm512_mask_storeu_ps(to, Self::first(count), self.0) }
    }
    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
    }
}

impl Shuffle for Floats {
    intrinsics! { unsafe
        fn read_pieces(from: *const f32, stride: usize) -> Self {
            let pieces = _mm512_castps128_ps512(_mm_loadu_ps(from));
            let pieces = _mm512_insertf32x4::<1>(pieces, _mm_loadu_ps(from.add(stride)));
            let pieces = _mm512_insertf32x4::<2>(pieces, _mm_loadu_ps(from.add(2 * stride)));
            Self(_mm512_insertf32x4::<3>(pieces, _mm_loadu_ps(from.add(3 * stride))))
        }
        fn splat_piece(from: *const f32) -> Self { Self(_mm512_broadcast_f32x4(_mm_loadu_ps(from))) }
    }
    intrinsics! {
        fn transpose_pieces(self) -> Self {
            Self(_mm512_permutexvar_ps(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), self.0))
        }
        fn interleave(self, other: Self) -> [Self; 2] {
            [Self(_mm512_unpacklo_ps(self.0, other.0)), Self(_mm512_unpackhi_ps(self.0, other.0))]
        }
    }
}

impl Widen for Floats {
    intrinsics! {
        fn to_floats(self) -> Self { Self(_mm512_cvtepi32_ps(self.bits())) }
        fn look_up(self, table: &[f32; 16]) -> Self { Self(_mm512_permutexvar_ps(self.bits(), Self::load(table).0)) }
    }
    intrinsics! { unsafe
        fn read_u16(from: *const u16) -> Self { Self::with_bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))) }
        fn read_u8(from: *const u8) -> Self { Self::with_bits(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) }
        fn write_u8(self, to: *mut u8, count: usize) {
            match count {
                16 => _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(self.bits())),
                _ => _mm512_mask_cvtepi32_storeu_epi8(to.cast(), Self::first(count), self.bits()),
            }
        }
        fn read_f16(from: *const u16) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
    }
}

impl MulAdd for Floats {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
    }
}

impl Vector for Floats {
    type Mask = __mmask16;

    tied!("avx512f", zmm_reg);

    #[inline(always)]
    fn first(count: usize) -> __mmask16 {
        ((1u32 << count) - 1) as u16
    }

    #[inline(always)]
    fn all(mask: __mmask16) -> bool {
        mask == u16::MAX
    }

    intrinsics! {
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn lt(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn le(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __mmask16, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask, otherwise.0, then.0))
        }
        fn add_bits(self, other: Self) -> Self { Self::with_bits(_mm512_add_epi32(self.bits(), other.bits())) }
        fn shift_left(self, bits: i32) -> Self {
            Self::with_bits(_mm512_sllv_epi32(self.bits(), _mm512_set1_epi32(bits)))
        }
        fn shift_right(self, bits: i32) -> Self {
            Self::with_bits(_mm512_srlv_epi32(self.bits(), _mm512_set1_epi32(bits)))
        }
        fn greatest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn times_two_to(self, power: Self) -> Self { Self(_mm512_scalef_ps(self.0, power.0)) }
    }
}

impl Register for Doubles {
    type Element = f64;

    intrinsics! { unsafe
        fn read(from: *const f64, count: usize) -> Self { Self(_mm512_maskz_loadu_pd(Floats::first(count) as u8, from)) }
        fn write(self, to: *mut f64, count: usize) { _mm512_mask_storeu_pd(to, Floats::first(count) as u8, self.0) }
    }
    intrinsics! {
        fn splat(value: f64) -> Self { Self(_mm512_set1_pd(value)) }
        fn sum(self) -> f64 { _mm512_reduce_add_pd(self.0) }
    }
}

impl Shuffle for Doubles {
    intrinsics! { unsafe
        fn read_pieces(from: *const f64, stride: usize) -> Self {
            Self(_mm512_castps_pd(Floats::read_pieces(from.cast(), 2 * stride).0))
        }
        fn splat_piece(from: *const f64) -> Self { Self(_mm512_castps_pd(Floats::splat_piece(from.cast()).0)) }
    }
    intrinsics! {
        fn transpose_pieces(self) -> Self { Self(_mm512_permutexvar_pd(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), self.0)) }
        fn interleave(self, other: Self) -> [Self; 2] {
            [Self(_mm512_unpacklo_pd(self.0, other.0)), Self(_mm512_unpackhi_pd(self.0, other.0))]
        }
    }
}

impl MulAdd for Doubles {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_pd(self.0, factor.0, addend.0)) }
    }
}
