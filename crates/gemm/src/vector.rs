//! The few register operations that products need, for each instruction set.

use std::ops::{Add, Mul};

/// A SIMD register of terms, made of 128-bit pieces.
///
/// # Safety
/// Every method needs the processor to have the type's instruction set, and its pointers to be valid for the lanes
/// that it touches.
pub(crate) trait Vector: Copy {
    type Element: Copy + Default + Add<Output = Self::Element>;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Element>();
    const PIECE_LANES: usize = 16 / size_of::<Self::Element>();

    unsafe fn splat(value: Self::Element) -> Self;
    /// `self * factor + addend`.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sum(self) -> Self::Element;
    /// Loads the first `count` lanes, and zeroes the rest.
    unsafe fn load_first(from: *const Self::Element, count: usize) -> Self;
    /// Stores fewer than all lanes.
    unsafe fn store_first(self, to: *mut Self::Element, count: usize);
    /// Loads each piece from `stride` elements after the one before.
    unsafe fn load_pieces(from: *const Self::Element, stride: usize) -> Self;
    /// Repeats one piece.
    unsafe fn splat_piece(from: *const Self::Element) -> Self;
    /// Lists the first lane of every piece, then the second lane of every piece, and so on.
    unsafe fn transpose_pieces(self) -> Self;
    /// Within each piece, interleaves the lower halves of the two, and the upper halves.
    unsafe fn interleave(self, other: Self) -> [Self; 2];

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::splat(Self::Element::default()) }
    }

    #[inline(always)]
    unsafe fn load(from: *const Self::Element) -> Self {
        // SAFETY: as the caller promises.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Element) {
        // SAFETY: as the caller promises.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// One piece, as an array that the compiler vectorizes.
impl<T: Copy + Default + Add<Output = T> + Mul<Output = T>, const N: usize> Vector for [T; N] {
    type Element = T;

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        [value; N]
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        std::array::from_fn(|lane| self[lane] * factor[lane] + addend[lane])
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn sum(self) -> T {
        self.into_iter().fold(T::default(), T::add)
    }

    #[inline(always)]
    unsafe fn load_first(from: *const T, count: usize) -> Self {
        // SAFETY: only the lanes that the caller vouches for are read.
        std::array::from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { T::default() })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut T, count: usize) {
        // SAFETY: only the lanes that the caller vouches for are written.
        unsafe { to.copy_from_nonoverlapping(self.as_ptr(), count) }
    }

    #[inline(always)]
    unsafe fn load_pieces(from: *const T, _stride: usize) -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::load(from) }
    }

    #[inline(always)]
    unsafe fn splat_piece(from: *const T) -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::load(from) }
    }

    #[inline(always)]
    unsafe fn transpose_pieces(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        let half = |first: usize| std::array::from_fn(|lane| [self, other][lane % 2][first + lane / 2]);
        [half(0), half(N / 2)]
    }
}

/// Implements [`Vector`] with methods that consist of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! vector {
    ($vector:ty, $element:ty, $(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {
        #[allow(unused_unsafe)]
        impl Vector for $vector {
            type Element = $element;
            $(
                #[inline(always)]
                unsafe fn $name($($parameters)*) $(-> $result)? {
                    // SAFETY: the caller vouches for the instruction set and the pointers.
                    unsafe { $body }
                }
            )*
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(crate) use vector;

/// Defines a vector of 32-bit terms that hold several numbers each. It moves as a vector of floats does.
#[cfg(target_arch = "x86_64")]
macro_rules! packed_vector {
    ($name:ident of $term:ty: $floats:ty, $add:ident, |$sums:ident, $a:ident, $b:ident| $dot:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($floats);

        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        const _: () = {
            use std::mem::transmute;

            use $crate::vector::{Vector, vector};

            vector! { $name, $term,
                fn splat(value: $term) -> Self { Self(<$floats>::splat(bytemuck::cast(value))) }
                fn mul_add(self, factor: Self, addend: Self) -> Self {
                    let ($sums, $a, $b) = (transmute(addend), transmute(self), transmute(factor));
                    transmute($dot)
                }
                fn add(self, other: Self) -> Self { transmute($add(transmute(self), transmute(other))) }
                fn sum(self) -> $term { transmute::<Self, [$term; Self::LANES]>(self).sum() }
                fn load_first(from: *const $term, count: usize) -> Self { Self(<$floats>::load_first(from.cast(), count)) }
                fn store_first(self, to: *mut $term, count: usize) { self.0.store_first(to.cast(), count) }
                fn load_pieces(from: *const $term, stride: usize) -> Self {
                    Self(<$floats>::load_pieces(from.cast(), stride))
                }
                fn splat_piece(from: *const $term) -> Self { Self(<$floats>::splat_piece(from.cast())) }
                fn transpose_pieces(self) -> Self { Self(self.0.transpose_pieces()) }
                fn interleave(self, other: Self) -> [Self; 2] { transmute(self.0.interleave(other.0)) }
            }
        };
    };
}
#[cfg(target_arch = "x86_64")]
pub(crate) use packed_vector;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::Vector;

    /// An AVX2 mask of the first `words` 32-bit words.
    #[inline(always)]
    unsafe fn first_words(words: usize) -> __m256i {
        // SAFETY: the caller has AVX2.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(words as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }

    vector! { __m256, f32,
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_fmadd_ps(self, factor, addend) }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn sum(self) -> f32 { let [low, high] = transmute::<Self, [[f32; 4]; 2]>(self); low.add(high).sum() }
        fn load_first(from: *const f32, count: usize) -> Self { _mm256_maskload_ps(from, first_words(count)) }
        fn store_first(self, to: *mut f32, count: usize) { pelton_simd::avx2::store_first(self, to, count) }
        fn load_pieces(from: *const f32, stride: usize) -> Self { _mm256_loadu2_m128(from.add(stride), from) }
        fn splat_piece(from: *const f32) -> Self { _mm256_loadu2_m128(from, from) }
        fn transpose_pieces(self) -> Self { _mm256_permutevar8x32_ps(self, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)) }
        fn interleave(self, other: Self) -> [Self; 2] {
            [_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other)]
        }
    }

    vector! { __m256d, f64,
        fn splat(value: f64) -> Self { _mm256_set1_pd(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_fmadd_pd(self, factor, addend) }
        fn add(self, other: Self) -> Self { _mm256_add_pd(self, other) }
        fn sum(self) -> f64 { let [low, high] = transmute::<Self, [[f64; 2]; 2]>(self); low.add(high).sum() }
        fn load_first(from: *const f64, count: usize) -> Self { _mm256_maskload_pd(from, first_words(2 * count)) }
        fn store_first(self, to: *mut f64, count: usize) { _mm256_maskstore_pd(to, first_words(2 * count), self) }
        fn load_pieces(from: *const f64, stride: usize) -> Self { _mm256_loadu2_m128d(from.add(stride), from) }
        fn splat_piece(from: *const f64) -> Self { _mm256_loadu2_m128d(from, from) }
        fn transpose_pieces(self) -> Self { _mm256_permute4x64_pd::<0b11_01_10_00>(self) }
        fn interleave(self, other: Self) -> [Self; 2] {
            [_mm256_unpacklo_pd(self, other), _mm256_unpackhi_pd(self, other)]
        }
    }

    vector! { __m512, f32,
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_fmadd_ps(self, factor, addend) }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self) }
        fn load_first(from: *const f32, count: usize) -> Self {
            _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from)
        }
        fn store_first(self, to: *mut f32, count: usize) {
            _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, self)
        }
        fn load_pieces(from: *const f32, stride: usize) -> Self {
            let pieces = _mm512_castps128_ps512(_mm_loadu_ps(from));
            let pieces = _mm512_insertf32x4::<1>(pieces, _mm_loadu_ps(from.add(stride)));
            let pieces = _mm512_insertf32x4::<2>(pieces, _mm_loadu_ps(from.add(2 * stride)));
            _mm512_insertf32x4::<3>(pieces, _mm_loadu_ps(from.add(3 * stride)))
        }
        fn splat_piece(from: *const f32) -> Self { _mm512_broadcast_f32x4(_mm_loadu_ps(from)) }
        fn transpose_pieces(self) -> Self {
            _mm512_permutexvar_ps(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), self)
        }
        fn interleave(self, other: Self) -> [Self; 2] {
            [_mm512_unpacklo_ps(self, other), _mm512_unpackhi_ps(self, other)]
        }
    }

    vector! { __m512d, f64,
        fn splat(value: f64) -> Self { _mm512_set1_pd(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_fmadd_pd(self, factor, addend) }
        fn add(self, other: Self) -> Self { _mm512_add_pd(self, other) }
        fn sum(self) -> f64 { _mm512_reduce_add_pd(self) }
        fn load_first(from: *const f64, count: usize) -> Self {
            _mm512_maskz_loadu_pd(((1u32 << count) - 1) as u8, from)
        }
        fn store_first(self, to: *mut f64, count: usize) {
            _mm512_mask_storeu_pd(to, ((1u32 << count) - 1) as u8, self)
        }
        fn load_pieces(from: *const f64, stride: usize) -> Self {
            _mm512_castps_pd(__m512::load_pieces(from.cast(), 2 * stride))
        }
        fn splat_piece(from: *const f64) -> Self { _mm512_castps_pd(__m512::splat_piece(from.cast())) }
        fn transpose_pieces(self) -> Self { _mm512_permutexvar_pd(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), self) }
        fn interleave(self, other: Self) -> [Self; 2] {
            [_mm512_unpacklo_pd(self, other), _mm512_unpackhi_pd(self, other)]
        }
    }
}
