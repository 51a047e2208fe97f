//! Several vectors that act as one wider vector.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use crate::{MulAdd, Register, Vector};

/// Four vectors whose instructions are interleaved. A polynomial is one long chain of dependent instructions, and the
/// processor does not look far enough ahead to overlap more than two such chains by itself.
pub type Four<V> = Twin<Twin<V>>;

#[derive(Clone, Copy)]
pub struct Twin<V>(V, V);

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<V: Vector> $operator for Twin<V> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0), self.1.$method(other.1))
            }
        }
    )*};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div, BitAnd::bitand, BitOr::bitor, BitXor::bitxor);

macro_rules! on_both {
    ($(fn $name:ident(self $(, $other:ident)*) -> $result:ty;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> $result {
            Twin(self.0.$name($($other.0),*), self.1.$name($($other.1),*))
        }
    )*};
}

impl<V: Vector> Register for Twin<V> {
    type Element = f32;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(V::splat(value), V::splat(value))
    }

    #[inline(always)]
    unsafe fn read(from: *const f32, count: usize) -> Self {
        let first = count.min(V::LANES);
        // SAFETY: the two parts make up what the caller vouches for.
        unsafe { Self(V::read(from, first), V::read(from.add(first), count - first)) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, count: usize) {
        let first = count.min(V::LANES);
        // SAFETY: as in `read`.
        unsafe {
            self.0.write(to, first);
            self.1.write(to.add(first), count - first);
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0 + self.1).sum()
    }
}

impl<V: Vector> MulAdd for Twin<V> {
    const FUSED: bool = V::FUSED;

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        let (first, second) = self.0.mul_add(factor.0, addend.0).tied(self.1.mul_add(factor.1, addend.1));
        Self(first, second)
    }
}

impl<V: Vector> Vector for Twin<V> {
    type Mask = Twin<V::Mask>;

    on_both! {
        fn sqrt(self) -> Self;
        fn max(self, other) -> Self;
        fn min(self, other) -> Self;
        fn lt(self, other) -> Self::Mask;
        fn le(self, other) -> Self::Mask;
        fn eq(self, other) -> Self::Mask;
        fn add_bits(self, other) -> Self;
        fn times_two_to(self, power) -> Self;
    }

    #[inline(always)]
    fn tied(self, other: Self) -> (Self, Self) {
        let (last, first) = self.1.tied(other.0);
        (Self(self.0, last), Self(first, other.1))
    }

    #[inline(always)]
    fn first(count: usize) -> Self::Mask {
        Twin(V::first(count.min(V::LANES)), V::first(count.saturating_sub(V::LANES)))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, then: Self, otherwise: Self) -> Self {
        Self(V::select(mask.0, then.0, otherwise.0), V::select(mask.1, then.1, otherwise.1))
    }

    #[inline(always)]
    fn all(mask: Self::Mask) -> bool {
        V::all(mask.0) && V::all(mask.1)
    }

    #[inline(always)]
    fn shift_left(self, bits: i32) -> Self {
        Self(self.0.shift_left(bits), self.1.shift_left(bits))
    }

    #[inline(always)]
    fn shift_right(self, bits: i32) -> Self {
        Self(self.0.shift_right(bits), self.1.shift_right(bits))
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        self.0.max(self.1).greatest()
    }
}
