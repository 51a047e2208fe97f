//! Four bytes as one term, so that the tiles of float products serve 8-bit integers too.

use std::ops::{Add, Mul};

use bytemuck::{Pod, Zeroable};

use super::Term;
use super::routines::{Routines, routines};
use crate::isa::Isa;

/// In a left factor, four unsigned bytes; in a right one, four signed bytes; in a result, a sum that wraps.
///
/// The factors cannot change places, so the right one is always packed: only then does every method keep them apart.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(super) struct Quad(pub i32);

// SAFETY: it is an `i32`.
unsafe impl Zeroable for Quad {}
// SAFETY: as above.
unsafe impl Pod for Quad {}

impl Add for Quad {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Mul for Quad {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let term = |shift: u32| i32::from((self.0 >> shift) as u8) * i32::from((other.0 >> shift) as i8);
        Self(term(0) + term(8) + term(16) + term(24))
    }
}

impl From<Quad> for f64 {
    fn from(sum: Quad) -> Self {
        sum.0.into()
    }
}

impl Term for Quad {
    fn rounded(value: f64) -> Self {
        Self(value as i64 as i32)
    }

    fn routines() -> &'static Routines<Self> {
        available(Isa::current()).next().expect("the portable routines run anywhere")
    }
}

/// The routines that this processor runs within `isa`, fastest first.
fn available(isa: Isa) -> impl Iterator<Item = &'static Routines<Quad>> {
    #[cfg(target_arch = "x86_64")]
    let tuned = x86::available(isa).into_iter().flatten();
    #[cfg(not(target_arch = "x86_64"))]
    let tuned = {
        _ = isa;
        std::iter::empty()
    };
    tuned.chain([routines!([Quad; 4], tiles: 1 => [4, 1] [] [], 2 => [4, 1] [] [])])
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Isa, Quad, Routines, routines};
    use crate::gemm::vector::{Vector, vector};

    pub fn available(isa: Isa) -> [Option<&'static Routines<Quad>>; 3] {
        [
            (isa == Isa::Avx512 && has!("avx512vnni"))
                .then_some(routines!(#[target_feature(enable = "avx512f,avx512vnni")] Vnni512, tiles:
                    1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] [], 3 => [8, 4, 1] [] [], 4 => [6, 4, 2, 1] [] [])),
            (isa >= Isa::Avx2 && has!("avxvnni"))
                .then_some(routines!(#[target_feature(enable = "avx2,avxvnni")] Vnni256, tiles:
                    1 => [8, 4, 1] [] [], 2 => [6, 4, 1] [] [])),
            (isa >= Isa::Avx2).then_some(
                routines!(#[target_feature(enable = "avx2")] Pairs256, tiles: 1 => [4, 1] [] [], 2 => [4, 1] [] []),
            ),
        ]
    }

    /// A vector of quads, which moves as the vector of floats of its size does.
    macro_rules! quads {
        ($name:ident($integers:ty) like $floats:ty, $splat:ident, $add:ident, $mul_add:ident) => {
            #[derive(Clone, Copy)]
            #[repr(transparent)]
            struct $name($integers);

            impl $name {
                #[inline(always)]
                fn of(floats: $floats) -> Self {
                    // SAFETY: any bits are valid in both.
                    unsafe { transmute::<$floats, Self>(floats) }
                }

                #[inline(always)]
                fn floats(self) -> $floats {
                    // SAFETY: as above.
                    unsafe { transmute::<Self, $floats>(self) }
                }
            }

            vector! { $name, Quad,
                fn splat(value: Quad) -> Self { Self($splat(value.0)) }
                fn mul_add(self, factor: Self, addend: Self) -> Self { Self($mul_add(addend.0, self.0, factor.0)) }
                fn add(self, other: Self) -> Self { Self($add(self.0, other.0)) }
                fn sum(self) -> Quad { transmute::<Self, [Quad; Self::LANES]>(self).sum() }
                fn load_first(from: *const Quad, count: usize) -> Self {
                    Self::of(<$floats>::load_first(from.cast(), count))
                }
                fn store_first(self, to: *mut Quad, count: usize) { self.floats().store_first(to.cast(), count) }
                fn load_pieces(from: *const Quad, stride: usize) -> Self {
                    Self::of(<$floats>::load_pieces(from.cast(), stride))
                }
                fn splat_piece(from: *const Quad) -> Self { Self::of(<$floats>::splat_piece(from.cast())) }
                fn transpose_pieces(self) -> Self { Self::of(self.floats().transpose_pieces()) }
                fn interleave(self, other: Self) -> [Self; 2] { self.floats().interleave(other.floats()).map(Self::of) }
            }
        };
    }

    quads!(Vnni512(__m512i) like __m512, _mm512_set1_epi32, _mm512_add_epi32, _mm512_dpbusd_epi32);
    quads!(Vnni256(__m256i) like __m256, _mm256_set1_epi32, _mm256_add_epi32, _mm256_dpbusd_avx_epi32);
    quads!(Pairs256(__m256i) like __m256, _mm256_set1_epi32, _mm256_add_epi32, by_pairs);

    /// Widens the even bytes and the odd ones, since AVX2's own product of bytes saturates.
    #[inline(always)]
    unsafe fn by_pairs(sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: the caller has AVX2.
        unsafe {
            let even_b = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(b));
            let even = _mm256_madd_epi16(_mm256_and_si256(a, _mm256_set1_epi16(0xff)), even_b);
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(a), _mm256_srai_epi16::<8>(b));
            _mm256_add_epi32(sums, _mm256_add_epi32(even, odd))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gemm::{Form, Start, Strip, Upcoming};

    /// `PELTON_ISA` reaches only the fastest routines of each instruction set.
    #[test]
    fn no_tile_saturates() {
        let (a, b) = ([255, 254, 253, 252], [-128i8, -127, 127, -126]);
        let expected: i32 = a.iter().zip(b).map(|(&a, b)| 3 * i32::from(a) * i32::from(b)).sum();
        let (a, b): ([Quad; 3], [Quad; 3 * 64]) = ([bytemuck::cast::<[u8; 4], _>(a); _], [bytemuck::cast(b); _]);
        for routines in available(Isa::current()) {
            for cols in 1..=routines.panel_cols() {
                let (mut c, c_rows) = ([Quad(0); 15 * 64], std::array::from_fn::<_, 15, _>(|row| row * cols));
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
                unsafe { routines.multiply(&strip, Form::General, &mut Upcoming::new([&[]; 2])) };
                assert_eq!(c, std::array::from_fn(|at| Quad(if at < 15 * cols { expected } else { 0 })));
            }
        }
    }
}
