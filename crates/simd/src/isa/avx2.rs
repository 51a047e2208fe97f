//! AVX2 with FMA and F16C: sixteen registers of 256 bits.

use std::arch::x86_64::*;

use super::{intrinsics, operators, tied};
use crate::{Isa, MulAdd, Register, Shuffle, Vector, Widen};

/// How many registers a loop has for its vectors.
pub const REGISTERS: usize = 16;
pub const ISA: Isa = Isa::Avx2;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(__m256);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Doubles(__m256d);

operators! { Doubles: Add::add = _mm256_add_pd }
operators! { Floats:
    Add::add = _mm256_add_ps,
    Sub::sub = _mm256_sub_ps,
    Mul::mul = _mm256_mul_ps,
    Div::div = _mm256_div_ps,
    BitAnd::bitand = _mm256_and_ps,
    BitOr::bitor = _mm256_or_ps,
    BitXor::bitxor = _mm256_xor_ps,
}

impl Floats {
    intrinsics! {
        fn bits(self) -> __m256i { _mm256_castps_si256(self.0) }
        fn with_bits(bits: __m256i) -> Self { Self(_mm256_castsi256_ps(bits)) }
        fn swap_halves(self) -> Self { Self(_mm256_permute2f128_ps::<1>(self.0, self.0)) }
        fn swap_pairs(self) -> Self { Self(_mm256_permute_ps::<0b01_00_11_10>(self.0)) }
        fn swap_neighbours(self) -> Self { Self(_mm256_permute_ps::<0b10_11_00_01>(self.0)) }
    }
}

/// Writes fewer than all lanes by plain stores. On AMD's processors a masked store takes as long as twenty of those.
///
/// # Safety
/// The processor has AVX, and `count` numbers are writable.
#[inline(always)]
unsafe fn store_first(lanes: __m256, mut to: *mut f32, count: usize) {
    // SAFETY: the parts add up to `count`.
    unsafe {
        let mut rest = _mm256_castps256_ps128(lanes);
        if count & 4 != 0 {
            _mm_storeu_ps(to, rest);
            (rest, to) = (_mm256_extractf128_ps::<1>(lanes), to.add(4));
        }
        if count & 2 != 0 {
            to.cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(rest)));
            (rest, to) = (_mm_movehl_ps(rest, rest), to.add(2));
        }
        if count & 1 != 0 {
            _mm_store_ss(to, rest);
        }
    }
}

impl Register for Floats {
    type Element = f32;

    intrinsics! { unsafe
        fn read(from: *const f32, count: usize) -> Self {
            Self(if count == 8 { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, Self::first(count).bits()) })
        }
        fn write(self, to: *mut f32, count: usize) {
            if count == 8 { _mm256_storeu_ps(to, self.0) } else { store_first(self.0, to, count) }
        }
    }
    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn sum(self) -> f32 {
            let four = self + self.swap_halves();
            let two = four + four.swap_pairs();
            _mm256_cvtss_f32((two + two.swap_neighbours()).0)
        }
    }
}

impl Shuffle for Floats {
    intrinsics! { unsafe
        fn read_pieces(from: *const f32, stride: usize) -> Self { Self(_mm256_loadu2_m128(from.add(stride), from)) }
        fn splat_piece(from: *const f32) -> Self { Self(_mm256_loadu2_m128(from, from)) }
    }
    intrinsics! {
        fn transpose_pieces(self) -> Self {
            Self(_mm256_permutevar8x32_ps(self.0, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn interleave(self, other: Self) -> [Self; 2] {
            [Self(_mm256_unpacklo_ps(self.0, other.0)), Self(_mm256_unpackhi_ps(self.0, other.0))]
        }
    }
}

impl Widen for Floats {
    intrinsics! {
        fn to_floats(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let low = Self(_mm256_permutevar8x32_ps(Self::load(table).0, self.bits()));
            let high = Self(_mm256_permutevar8x32_ps(Self::load(&table[8..]).0, self.bits()));
            Self::select(self.shift_left(28), high, low)
        }
    }
    intrinsics! { unsafe
        fn read_u16(from: *const u16) -> Self { Self::with_bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))) }
        fn read_u8(from: *const u8) -> Self { Self::with_bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))) }
        fn write_u8(self, to: *mut u8, count: usize) {
            let lowest = _mm256_shuffle_epi8(self.bits(), _mm256_set1_epi32(0x0c08_0400));
            let (low, high) = (_mm256_castsi256_si128(lowest), _mm256_extracti128_si256::<1>(lowest));
            to.copy_from_nonoverlapping(_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)).to_le_bytes().as_ptr(), count)
        }
        fn read_f16(from: *const u16) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
    }
}

impl MulAdd for Floats {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
    }
}

impl Vector for Floats {
    type Mask = Self;

    tied!("avx", ymm_reg);

    intrinsics! {
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn lt(self, other: Self) -> Self { Self(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)) }
        fn le(self, other: Self) -> Self { Self(_mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0)) }
        fn eq(self, other: Self) -> Self { Self(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)) }
        fn first(count: usize) -> Self {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            Self::with_bits(_mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes))
        }
        fn select(mask: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, mask.0))
        }
        fn all(mask: Self) -> bool { _mm256_movemask_ps(mask.0) == 0xff }
        fn add_bits(self, other: Self) -> Self { Self::with_bits(_mm256_add_epi32(self.bits(), other.bits())) }
        fn shift_left(self, bits: i32) -> Self {
            Self::with_bits(_mm256_sllv_epi32(self.bits(), _mm256_set1_epi32(bits)))
        }
        fn shift_right(self, bits: i32) -> Self {
            Self::with_bits(_mm256_srlv_epi32(self.bits(), _mm256_set1_epi32(bits)))
        }
        fn greatest(self) -> f32 {
            let four = self.max(self.swap_halves());
            let two = four.max(four.swap_pairs());
            _mm256_cvtss_f32(two.max(two.swap_neighbours()).0)
        }
    }
}

impl Register for Doubles {
    type Element = f64;

    intrinsics! { unsafe
        fn read(from: *const f64, count: usize) -> Self { Self(_mm256_castps_pd(Floats::read(from.cast(), 2 * count).0)) }
        fn write(self, to: *mut f64, count: usize) { Floats(_mm256_castpd_ps(self.0)).write(to.cast(), 2 * count) }
    }
    intrinsics! {
        fn splat(value: f64) -> Self { Self(_mm256_set1_pd(value)) }
        fn sum(self) -> f64 {
            let [a, b, c, d] = std::mem::transmute::<Self, [f64; 4]>(self);
            (a + c) + (b + d)
        }
    }
}

impl Shuffle for Doubles {
    intrinsics! { unsafe
        fn read_pieces(from: *const f64, stride: usize) -> Self { Self(_mm256_loadu2_m128d(from.add(stride), from)) }
        fn splat_piece(from: *const f64) -> Self { Self(_mm256_loadu2_m128d(from, from)) }
    }
    intrinsics! {
        fn transpose_pieces(self) -> Self { Self(_mm256_permute4x64_pd::<0b11_01_10_00>(self.0)) }
        fn interleave(self, other: Self) -> [Self; 2] {
            [Self(_mm256_unpacklo_pd(self.0, other.0)), Self(_mm256_unpackhi_pd(self.0, other.0))]
        }
    }
}

impl MulAdd for Doubles {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_pd(self.0, factor.0, addend.0)) }
    }
}
