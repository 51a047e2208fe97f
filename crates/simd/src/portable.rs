//! Plain arrays, which the compiler maps to the baseline vectors of the target (SSE2, NEON).

use super::Vector;

#[derive(Clone, Copy)]
pub struct Floats([f32; 4]);

/// The vector whose lane `$lane` is `$value`.
macro_rules! each {
    (|$lane:ident| $value:expr) => {{
        let mut lanes = [0.0; 4];
        for ($lane, result) in lanes.iter_mut().enumerate() {
            *result = $value;
        }
        Floats(lanes)
    }};
    (bits, |$lane:ident| $value:expr) => {
        each!(|$lane| f32::from_bits($value))
    };
}

macro_rules! operators {
    ($($operator:ident::$method:ident),* ; $($bitwise:ident::$bitwise_method:ident),*) => {
        $(impl std::ops::$operator for Floats {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(|lane| self.0[lane].$method(other.0[lane]))
            }
        })*
        $(impl std::ops::$bitwise for Floats {
            type Output = Self;
            #[inline(always)]
            fn $bitwise_method(self, other: Self) -> Self {
                each!(bits, |lane| self.bits(lane).$bitwise_method(other.bits(lane)))
            }
        })*
    };
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div; BitAnd::bitand, BitOr::bitor, BitXor::bitxor);

impl Floats {
    #[inline(always)]
    fn bits(self, lane: usize) -> u32 {
        self.0[lane].to_bits()
    }
}

impl Vector for Floats {
    const LANES: usize = 4;
    const FUSED: bool = false;
    type Mask = Self;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn read(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller vouches for the first `count` numbers.
        unsafe { each!(|lane| if lane < count { from.add(lane).read() } else { 0.0 }) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, count: usize) {
        for lane in 0..4 {
            if lane < count {
                // SAFETY: as in `read`.
                unsafe { to.add(lane).write(self.0[lane]) };
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        each!(|lane| self.0[lane].sqrt())
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        each!(|lane| if self.0[lane] > other.0[lane] { self.0[lane] } else { other.0[lane] })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        each!(|lane| if self.0[lane] < other.0[lane] { self.0[lane] } else { other.0[lane] })
    }

    #[inline(always)]
    fn lt(self, other: Self) -> Self {
        each!(bits, |lane| if self.0[lane] < other.0[lane] { u32::MAX } else { 0 })
    }

    #[inline(always)]
    fn le(self, other: Self) -> Self {
        each!(bits, |lane| if self.0[lane] <= other.0[lane] { u32::MAX } else { 0 })
    }

    #[inline(always)]
    fn eq(self, other: Self) -> Self {
        each!(bits, |lane| if self.0[lane] == other.0[lane] { u32::MAX } else { 0 })
    }

    #[inline(always)]
    fn first(count: usize) -> Self {
        each!(bits, |lane| if lane < count { u32::MAX } else { 0 })
    }

    #[inline(always)]
    fn select(mask: Self, then: Self, otherwise: Self) -> Self {
        otherwise ^ (mask & (then ^ otherwise))
    }

    #[inline(always)]
    fn all(mask: Self) -> bool {
        mask.bits(0) & mask.bits(1) & mask.bits(2) & mask.bits(3) != 0
    }

    #[inline(always)]
    fn add_bits(self, other: Self) -> Self {
        each!(bits, |lane| self.bits(lane).wrapping_add(other.bits(lane)))
    }

    #[inline(always)]
    fn shift_left(self, bits: i32) -> Self {
        each!(bits, |lane| self.bits(lane) << bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: i32) -> Self {
        each!(bits, |lane| self.bits(lane) >> bits)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        let [a, b, c, d] = self.0;
        a.max(c).max(b.max(d))
    }
}
