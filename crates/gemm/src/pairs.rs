//! Two bfloat16 numbers as one term, so that the tiles of float products serve the processor's dot product of them.

use std::ops::{Add, Mul};

use bytemuck::{Pod, Zeroable};

use super::routines::{Routines, routines};
use super::{Float, Term};

/// In a factor, the bits of two neighbours along the summed index; in a result or a bias, a float32.
///
/// As in the instruction, subnormal factors count as zero.
#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub struct Pair(f32);

// SAFETY: it is an `f32`.
unsafe impl Zeroable for Pair {}
// SAFETY: as above.
unsafe impl Pod for Pair {}

impl Pair {
    /// Whether products of pairs beat those of the widened numbers on this processor.
    pub fn is_faster() -> bool {
        native().is_some()
    }
}

impl Add for Pair {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Mul for Pair {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let half = |pair: Self, shift: u32| match f32::from_bits(pair.0.to_bits() >> shift << 16) {
            number if number.is_subnormal() => 0.0,
            number => number,
        };
        Self(half(self, 16) * half(other, 16) + half(self, 0) * half(other, 0))
    }
}

impl From<Pair> for f64 {
    fn from(sum: Pair) -> Self {
        sum.0.into()
    }
}

impl Float for Pair {}

impl Term for Pair {
    fn rounded(value: f64) -> Self {
        Self(value as f32)
    }

    fn routines() -> &'static Routines<Self> {
        native().unwrap_or(routines!([Pair; 4], tiles: 1 => [4, 1] [] []))
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn native() -> Option<&'static Routines<Pair>> {
    None
}

#[cfg(target_arch = "x86_64")]
fn native() -> Option<&'static Routines<Pair>> {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::{__m512, _mm512_add_ps, _mm512_dpbf16_ps};

    super::vector::packed_vector!(Pairs512 of Pair: __m512, _mm512_add_ps, |sums, a, b| _mm512_dpbf16_ps(sums, a, b));
    // Only AMD has SSE4a. Intel's processors take at least as long for the instruction as for two multiply-adds.
    let suits = pelton_simd::Isa::current() == pelton_simd::Isa::Avx512 && has!("avx512bf16") && has!("sse4a");
    suits.then_some(routines!(#[target_feature(enable = "avx512f,avx512bf16")] Pairs512, tiles:
        1 => [8, 4, 1] [12, 4, 1] [], 2 => [8, 4, 1] [12, 4, 1] [], 3 => [8, 4, 1] [8, 4, 1] [], 4 => [6, 4, 2, 1] [6, 4, 1] []))
}
