//! Arithmetic on one element, with NumPy's results at the edges. Integers wrap, and nothing here panics.

use bytemuck::Pod;
use num_traits::Float;

/// The integers, `f32` and `f64`. A bool is a `u8` that holds 0 or 1.
pub trait Number: Pod + PartialOrd + Send + Sync {
    const ZERO: Self;
    const ONE: Self;
    /// For floats these two are infinite.
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    /// The quotient rounded down, and the remainder with the divisor's sign. Zeros for an integer divisor of zero.
    fn floor_div_rem(self, divisor: Self) -> (Self, Self);
    /// An integer exponent must not be negative.
    fn power(self, exponent: Self) -> Self;

    #[inline(always)]
    fn is_not_a_number(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// NaN wins.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if self > other || self.is_not_a_number() { self } else { other }
    }

    /// NaN wins.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if self < other || self.is_not_a_number() { self } else { other }
    }

    #[inline(always)]
    fn sign(self) -> Self {
        if self > Self::ZERO {
            Self::ONE
        } else if self < Self::ZERO {
            Self::ONE.negated()
        } else {
            self.magnitude()
        }
    }
}

pub trait Integer: Number + num_traits::PrimInt {
    /// A count that is negative or past the width shifts every bit out.
    fn shifted_left(self, count: Self) -> Self;
    fn shifted_right(self, count: Self) -> Self;
}

/// Defines inlined methods from a table. A row names `self` and any other operand, and then gives the result.
macro_rules! methods {
    ($($name:ident($first:ident $(, $second:ident)?) = $result:expr;)+) => {$(
        #[inline(always)]
        fn $name(self $(, $second: Self)?) -> Self {
            let $first = self;
            $result
        }
    )+};
}

macro_rules! integers {
    ($($int:ty)+) => {$(
        impl Number for $int {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            methods! {
                plus(a, b) = a.wrapping_add(b);
                minus(a, b) = a.wrapping_sub(b);
                times(a, b) = a.wrapping_mul(b);
                negated(x) = x.wrapping_neg();
                magnitude(x) = x.abs_diff(0) as Self;
            }

            #[inline]
            fn floor_div_rem(self, divisor: Self) -> (Self, Self) {
                if divisor == 0 {
                    return (0, 0);
                }
                let (quotient, remainder) = (self.wrapping_div(divisor), self.wrapping_rem(divisor));
                match remainder != 0 && (remainder < Self::ZERO) != (divisor < Self::ZERO) {
                    true => (quotient - 1, remainder + divisor),
                    false => (quotient, remainder),
                }
            }

            #[inline]
            fn power(self, exponent: Self) -> Self {
                let (mut result, mut square, mut bits) = (Self::ONE, self, exponent.abs_diff(0));
                while bits != 0 {
                    result = result.times(if bits & 1 == 1 { square } else { 1 });
                    (square, bits) = (square.times(square), bits >> 1);
                }
                result
            }
        }

        impl Integer for $int {
            methods! {
                shifted_left(x, count) = x.unbounded_shl(u32::try_from(i128::from(count)).unwrap_or(u32::MAX));
                shifted_right(x, count) = x.unbounded_shr(u32::try_from(i128::from(count)).unwrap_or(u32::MAX));
            }
        }
    )+};
}

integers!(i8 i16 i32 i64 u8 u16 u32 u64);

macro_rules! reals {
    ($($float:ty)+) => {$(
        impl Number for $float {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            methods! {
                plus(a, b) = a + b;
                minus(a, b) = a - b;
                times(a, b) = a * b;
                negated(x) = -x;
                magnitude(x) = x.abs();
                power(x, exponent) = x.powf(exponent);
            }

            #[inline]
            fn floor_div_rem(self, divisor: Self) -> (Self, Self) {
                let truncated = self % divisor;
                if divisor == 0.0 {
                    return (self / divisor, truncated);
                }
                let wraps = truncated != 0.0 && (truncated < 0.0) != (divisor < 0.0);
                let remainder = if wraps { truncated + divisor } else { truncated.copysign(divisor) };
                // The division is exact but for rounding, so the nearest integer is the quotient.
                let quotient = ((self - truncated) / divisor - Self::from(u8::from(wraps))).round_ties_even();
                (quotient.copysign(self / divisor), remainder)
            }
        }
    )+};
}

reals!(f32 f64);

/// The next float after `from` in the direction of `toward`, for a float of any width.
pub fn next_after<T: Float + Pod, Bits: Integer>(from: T, toward: T) -> T {
    if from.is_nan() || from == toward {
        return if from == toward { toward } else { from };
    }
    if toward.is_nan() {
        return toward;
    }
    if from.is_zero() {
        let least: T = bytemuck::cast(Bits::ONE);
        return if toward > from { least } else { -least };
    }
    let (bits, grows): (Bits, _) = (bytemuck::cast(from), (toward > from) == (from > T::zero()));
    bytemuck::cast(if grows { bits.plus(Bits::ONE) } else { bits.minus(Bits::ONE) })
}
