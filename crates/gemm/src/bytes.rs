//! Several bytes as one term, so that the tiles of float products serve 8-bit integers too.

use std::ops::{Add, Mul, RangeInclusive};

use bytemuck::{Pod, Zeroable};

use super::Term;
use super::routines::{Routines, routines};
use pelton_simd::Isa;

/// In a left factor, `N` unsigned bytes; in a right one, signed ones; in a result, a sum that wraps. Two are widened.
///
/// The factors cannot change places, so the right one is always packed: only then does every method keep them apart.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(crate) struct Bytes<const N: usize>(pub i32);

// SAFETY: it is an `i32`.
unsafe impl<const N: usize> Zeroable for Bytes<N> {}
// SAFETY: as above.
unsafe impl<const N: usize> Pod for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    pub const BITS_EACH: usize = 32 / N;
}

impl<const N: usize> Add for Bytes<N> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl<const N: usize> Mul for Bytes<N> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let term = |shift: usize| i32::from((self.0 >> shift) as u8) * i32::from((other.0 >> shift) as i8);
        Self((0..N).map(|at| term(at * Self::BITS_EACH)).sum())
    }
}

impl<const N: usize> From<Bytes<N>> for f64 {
    fn from(sum: Bytes<N>) -> Self {
        sum.0.into()
    }
}

impl Term for Bytes<4> {
    fn rounded(value: f64) -> Self {
        Self(value as i64 as i32)
    }

    fn routines() -> &'static Routines<Self> {
        fastest_for_four().0
    }
}

impl Term for Bytes<2> {
    fn rounded(value: f64) -> Self {
        Self(value as i64 as i32)
    }

    fn routines() -> &'static Routines<Self> {
        match Isa::current() {
            #[cfg(target_arch = "x86_64")]
            isa @ (Isa::Avx2 | Isa::Avx512) => x86::for_two(isa),
            _ => routines!([Bytes<2>; 4], tiles: 1 => [1] [] []),
        }
    }
}

/// Routines, and the values in a right factor for which they are exact.
type ForFour = (&'static Routines<Bytes<4>>, RangeInclusive<i8>);

const ALL: RangeInclusive<i8> = i8::MIN..=i8::MAX;

/// The values that a right factor of `Bytes<4>` may hold, if that is not all of them.
pub(crate) fn limit_of_four() -> Option<RangeInclusive<i8>> {
    Some(fastest_for_four().1).filter(|range| *range != ALL)
}

fn fastest_for_four() -> ForFour {
    for_four(Isa::current()).next().expect("the portable routines run anywhere")
}

/// What this processor runs within `isa`, fastest first.
fn for_four(isa: Isa) -> impl Iterator<Item = ForFour> {
    #[cfg(target_arch = "x86_64")]
    let tuned = x86::for_four(isa).into_iter().flatten();
    #[cfg(not(target_arch = "x86_64"))]
    let tuned = {
        _ = isa;
        std::iter::empty()
    };
    tuned.chain([(routines!([Bytes<4>; 4], tiles: 1 => [4, 1] [] [], 2 => [4, 1] [] []), ALL)])
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::*;

    use super::*;
    use crate::vector::packed_vector;

    /// Before VNNI, two products are added in 16 bits, with saturation. Models are often quantized to suit that.
    const SEVEN_BITS: RangeInclusive<i8> = -64..=64;

    pub fn for_four(isa: Isa) -> [Option<ForFour>; 4] {
        let vnni_512 = routines!(#[target_feature(enable = "avx512f,avx512vnni")] Vnni512, tiles:
            1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] [], 3 => [8, 4, 1] [] [], 4 => [6, 4, 2, 1] [] []);
        let vnni_256 = routines!(#[target_feature(enable = "avx2,avxvnni")] Vnni256, tiles:
            1 => [8, 4, 1] [] [], 2 => [6, 4, 1] [] []);
        let four_512 = routines!(#[target_feature(enable = "avx512f,avx512bw")] Four512, tiles:
            1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] []);
        let four_256 =
            routines!(#[target_feature(enable = "avx2")] Four256, tiles: 1 => [4, 1] [] [], 2 => [4, 1] [] []);
        [
            (isa == Isa::Avx512 && has!("avx512vnni")).then_some((vnni_512, ALL)),
            (isa >= Isa::Avx2 && has!("avxvnni")).then_some((vnni_256, ALL)),
            (isa == Isa::Avx512).then_some((four_512, SEVEN_BITS)),
            (isa >= Isa::Avx2).then_some((four_256, SEVEN_BITS)),
        ]
    }

    pub fn for_two(isa: Isa) -> &'static Routines<Bytes<2>> {
        match isa {
            Isa::Avx512 => routines!(#[target_feature(enable = "avx512f,avx512bw")] Two512, tiles:
                1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] []),
            _ => routines!(#[target_feature(enable = "avx2")] Two256, tiles: 1 => [4, 1] [] [], 2 => [6, 4, 1] [] []),
        }
    }

    packed_vector!(Vnni512 of Bytes<4>: __m512, _mm512_add_epi32, |sums, a, b| _mm512_dpbusd_epi32(sums, a, b));
    packed_vector!(Vnni256 of Bytes<4>: __m256, _mm256_add_epi32, |sums, a, b| _mm256_dpbusd_avx_epi32(sums, a, b));
    packed_vector!(Four512 of Bytes<4>: __m512, _mm512_add_epi32, |sums, a, b|
        _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1))));
    packed_vector!(Four256 of Bytes<4>: __m256, _mm256_add_epi32, |sums, a, b|
        _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1))));
    packed_vector!(Two512 of Bytes<2>: __m512, _mm512_add_epi32, |sums, a, b|
        _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)));
    packed_vector!(Two256 of Bytes<2>: __m256, _mm256_add_epi32, |sums, a, b|
        _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)));
}

#[cfg(test)]
mod tests {
    use bytemuck::cast;

    use super::*;
    use crate::{Start, Strip, StripLayout, Upcoming};

    fn check<const N: usize>(routines: &Routines<Bytes<N>>, [a, b]: [Bytes<N>; 2], product: i32)
    where
        Bytes<N>: Term,
    {
        let (a, b) = ([a; 3], [b; 3 * 64]);
        for cols in 1..=routines.panel_cols() {
            let (mut c, c_rows) = ([Bytes(0); 15 * 64], std::array::from_fn::<_, 15, _>(|row| row * cols));
            let strip = Strip {
                a: a.as_ptr(),
                a_rows: &[0; 15],
                runs: &[0],
                run_len: 3,
                a_step: 1,
                b: b.as_ptr(),
                b_runs: &[],
                b_step: 64,
                c: c.as_mut_ptr(),
                c_rows: &c_rows,
                cols,
                start: Start::Zero,
            };
            // SAFETY: the arrays have room for the widest panel.
            unsafe { routines.multiply(&strip, StripLayout::General, &mut Upcoming::new([&[]; 2])) };
            assert_eq!(c, std::array::from_fn(|at| Bytes(if at < 15 * cols { 3 * product } else { 0 })));
        }
    }

    /// `PELTON_ISA` reaches only the fastest routines of each instruction set.
    #[test]
    fn no_tile_saturates_within_its_range() {
        for (routines, range) in for_four(Isa::current()) {
            let (least, most) = range.into_inner();
            let product = (255 + 255) * i32::from(least) + (255 + 254) * i32::from(most);
            check(routines, [cast([255u8, 255, 255, 254]), cast([least, least, most, most])], product);
        }
        check(Bytes::<2>::routines(), [cast([255i16, 254]), cast([-128i16, -127])], -255 * 128 - 254 * 127);
    }
}
