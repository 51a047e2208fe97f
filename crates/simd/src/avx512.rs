use std::arch::x86_64::*;

use super::{Vector, intrinsics, operators, tied};

#[derive(Clone, Copy)]
pub struct Floats(__m512);

operators! {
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

impl Vector for Floats {
    const LANES: usize = 16;
    type Mask = __mmask16;

    tied!("avx512f", zmm_reg);

    #[inline(always)]
    unsafe fn read(from: *const f32, count: usize) -> Self {
        // SAFETY: the masked lanes are not touched, and the caller vouches for the others.
        unsafe { Self(_mm512_maskz_loadu_ps(Self::first(count), from)) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, count: usize) {
        // SAFETY: as in `read`.
        unsafe { _mm512_mask_storeu_ps(to, Self::first(count), self.0) }
    }

    #[inline(always)]
    fn first(count: usize) -> __mmask16 {
        ((1u32 << count) - 1) as u16
    }

    #[inline(always)]
    fn all(mask: __mmask16) -> bool {
        mask == u16::MAX
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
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
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn greatest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn times_two_to(self, power: Self) -> Self { Self(_mm512_scalef_ps(self.0, power.0)) }
    }
}
