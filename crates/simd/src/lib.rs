//! Vectors of `f32`, so that a loop is written once and compiled for each instruction set.
//!
//! A kernel is an `#[inline(always)]` function that is generic over [`Vector`] and is entered through `dispatch!`.
//! All that it calls must be `#[inline(always)]` too: a function or closure that stays out of line is compiled without
//! the instruction set, and is correct but many times slower.

// These are public for the sake of `dispatch!`, which alone may name them.
#[cfg(target_arch = "x86_64")]
#[doc(hidden)]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
#[doc(hidden)]
pub mod avx512;
#[doc(hidden)]
pub mod portable;

mod isa;
mod lanes;
mod prefetch;
mod twin;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

pub use isa::Isa;
pub use lanes::Lanes;
pub use prefetch::prefetch;
pub use twin::Four;

/// The lanes of the widest register.
pub const MOST_LANES: usize = 16;

/// One register of `f32`. The bitwise operators work on the lanes' bits.
///
/// Only `dispatch!` names the types that implement this, so one is in use only where its instructions exist.
pub trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    const LANES: usize;
    /// Whether `mul_add` rounds once.
    const FUSED: bool = true;
    /// One truth value for each lane.
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    /// Reads the first `count` lanes; the others are zero.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many numbers are readable.
    unsafe fn read(from: *const f32, count: usize) -> Self;
    /// Writes the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many numbers are writable.
    unsafe fn write(self, to: *mut f32, count: usize);

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Gives `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// Gives `other` if either is NaN.
    fn min(self, other: Self) -> Self;

    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    /// Holds in the first `count` lanes.
    fn first(count: usize) -> Self::Mask;
    fn select(mask: Self::Mask, then: Self, otherwise: Self) -> Self;
    fn all(mask: Self::Mask) -> bool;

    /// Adds the lanes' bits as wrapping integers.
    fn add_bits(self, other: Self) -> Self;
    fn shift_left(self, bits: i32) -> Self;
    /// Shifts zeros in.
    fn shift_right(self, bits: i32) -> Self;

    fn sum(self) -> f32;
    /// The greatest lane, if none is NaN.
    fn greatest(self) -> f32;

    /// Gives both back, but keeps the compiler from going on with one before it has the other.
    #[inline(always)]
    fn tied(self, other: Self) -> (Self, Self) {
        (self, other)
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn from_bits(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }

    /// The first `LANES` numbers of a slice.
    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        // SAFETY: the slicing checks that the numbers are there.
        unsafe { Self::read(from[..Self::LANES].as_ptr(), Self::LANES) }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: as in `load`.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr(), Self::LANES) }
    }

    #[inline(always)]
    fn neg(self) -> Self {
        self ^ Self::splat(-0.0)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self & Self::from_bits(u32::MAX >> 1)
    }

    /// Zero, with the sign of `self`.
    #[inline(always)]
    fn sign_bit(self) -> Self {
        self & Self::splat(-0.0)
    }

    /// `self * 2^power`, for a whole `power` from -252 to 254.
    #[inline(always)]
    fn times_two_to(self, power: Self) -> Self {
        // Adding this leaves a biased exponent in the low bits. Two factors reach subnormals and infinity.
        let bias = Self::splat(ROUNDER + 127.0);
        let first = power.mul_add(Self::splat(0.5), bias);
        let second = power - (first - bias) + bias;
        self * first.shift_left(23) * second.shift_left(23)
    }
}

/// Adding this to a number below 2^22 in magnitude rounds it to a whole one, which lands in the sum's low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// `dispatch!(|V| kernel::<V>(...))` evaluates the expression with the current instruction set and its [`Vector`].
#[macro_export]
macro_rules! dispatch {
    (|$vector:ident| $body:expr) => {
        match $crate::Isa::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 => {
                $crate::dispatch!(avx512, "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl", $vector, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 => $crate::dispatch!(avx2, "avx2,fma,f16c", $vector, $body),
            _ => $crate::dispatch!(portable, $vector, $body),
        }
    };
    ($isa:ident, $($features:literal,)? $vector:ident, $body:expr) => {{
        #[allow(dead_code)]
        type $vector = $crate::$isa::Floats;
        // Defined at each use, so that a profile names the kernel.
        $(#[target_feature(enable = $features)])?
        unsafe fn $isa<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        let work = $crate::once(
            #[inline(always)]
            || $body,
        );
        // SAFETY: the current instruction set is one that the processor has.
        unsafe { $isa(work) }
    }};
}

/// Makes a closure `FnOnce` and no more. Any other is called through a shim, which need not be inlined.
#[doc(hidden)]
#[inline(always)]
pub fn once<R, F: FnOnce() -> R>(work: F) -> F {
    work
}

/// Runs plain Rust with the current instruction set, so that the compiler vectorizes its loops for that set.
///
/// The closure must be marked `#[inline(always)]`, and so must any large function that it calls.
///
/// ```
/// let mut values = [1.0f32; 100];
/// pelton_simd::vectorized(
///     #[inline(always)]
///     || values.iter_mut().for_each(|value| *value *= 2.0),
/// );
/// assert_eq!(values, [2.0; 100]);
/// ```
#[inline]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    dispatch!(|V| work())
}

/// Defines methods that are each one expression of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: this type is in use only where its instructions exist; see `Vector`.
            unsafe { $body }
        }
    )*};
}

/// Implements [`Vector::tied`] for the `Floats` in scope.
#[cfg(target_arch = "x86_64")]
macro_rules! tied {
    ($feature:literal, $register:ident) => {
        #[inline(always)]
        fn tied(self, other: Self) -> (Self, Self) {
            #[inline]
            #[target_feature(enable = $feature)]
            unsafe fn tie(mut a: Floats, mut b: Floats) -> (Floats, Floats) {
                // SAFETY: there is no instruction.
                unsafe {
                    std::arch::asm!("/* {} {} */", inout($register) a.0, inout($register) b.0, options(pure, nomem, nostack, preserves_flags));
                }
                (a, b)
            }
            // SAFETY: this type is in use only where its instructions exist; see `Vector`.
            unsafe { tie(self, other) }
        }
    };
}

/// Implements operators for the `Floats` in scope, each by one intrinsic.
#[cfg(target_arch = "x86_64")]
macro_rules! operators {
    ($($operator:ident::$method:ident = $intrinsic:ident),* $(,)?) => {$(
        impl std::ops::$operator for Floats {
            type Output = Self;
            super::intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use {intrinsics, operators, tied};
