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

macro_rules! integers {
    ($($int:ty)+) => {$(
        impl Number for $int {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn negated(self) -> Self {
                self.wrapping_neg()
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs_diff(0) as Self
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
            #[inline(always)]
            fn shifted_left(self, count: Self) -> Self {
                self.unbounded_shl(u32::try_from(i128::from(count)).unwrap_or(u32::MAX))
            }

            #[inline(always)]
            fn shifted_right(self, count: Self) -> Self {
                self.unbounded_shr(u32::try_from(i128::from(count)).unwrap_or(u32::MAX))
            }
        }
    )+};
}

integers!(i8 i16 i32 i64 u8 u16 u32 u64);

/// `f32` and `f64`. These functions come from `libm`, since the standard library lacks them or overflows early.
pub trait Real: Number + Float {
    fn error_function(self) -> Self;
    fn inverse_sinh(self) -> Self;
    fn inverse_cosh(self) -> Self;
    fn inverse_tanh(self) -> Self;
}

macro_rules! reals {
    ($($float:ty)+) => {$(
        impl Number for $float {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self - other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn negated(self) -> Self {
                -self
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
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

            #[inline]
            fn power(self, exponent: Self) -> Self {
                self.powf(exponent)
            }
        }

        impl Real for $float {
            fn error_function(self) -> Self {
                libm::Libm::<Self>::erf(self)
            }

            fn inverse_sinh(self) -> Self {
                libm::Libm::<Self>::asinh(self)
            }

            fn inverse_cosh(self) -> Self {
                if self < 1.0 { Self::NAN } else { libm::Libm::<Self>::acosh(self) }
            }

            fn inverse_tanh(self) -> Self {
                libm::Libm::<Self>::atanh(self)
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
