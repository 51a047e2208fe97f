//! Plain arrays, which the compiler maps to the baseline vectors of the target (SSE2, NEON).

use std::array::from_fn;
use std::ops::{Add, Mul};

use crate::{Isa, MulAdd, Register, Shuffle, Vector, Widen};

/// How many registers a loop has for its vectors. SSE2 has sixteen, but needs several of them for copies.
pub const REGISTERS: usize = 12;
pub const ISA: Isa = Isa::Portable;

/// A register of a single piece.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array<T, const N: usize>([T; N]);

pub type Floats = Array<f32, 4>;
pub type Doubles = Array<f64, 2>;

impl<T: Copy + Add<Output = T>, const N: usize> Add for Array<T, N> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + other.0[lane]))
    }
}

impl<T: Copy + Default + Add<Output = T>, const N: usize> Register for Array<T, N> {
    type Element = T;

    #[inline(always)]
    fn splat(value: T) -> Self {
        Self([value; N])
    }

    super::intrinsics! { unsafe
        fn read(from: *const T, count: usize) -> Self {
            Self(from_fn(|lane| if lane < count { from.add(lane).read() } else { T::default() }))
        }
        fn write(self, to: *mut T, count: usize) {
            for lane in 0..N {
                if lane < count {
                    to.add(lane).write(self.0[lane]);
                }
            }
        }
    }

    #[inline(always)]
    fn sum(self) -> T {
        let lanes = &self.0[..];
        if N == 2 { lanes[0] + lanes[1] } else { (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]) }
    }
}

impl<T: Copy + Default + Add<Output = T>, const N: usize> Shuffle for Array<T, N> {
    super::intrinsics! { unsafe
        fn read_pieces(from: *const T, _stride: usize) -> Self { Self::read_all(from) }
        fn splat_piece(from: *const T) -> Self { Self::read_all(from) }
    }

    #[inline(always)]
    fn transpose_pieces(self) -> Self {
        self
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let half = |first: usize| Self(from_fn(|lane| [self.0, other.0][lane % 2][first + lane / 2]));
        [half(0), half(N / 2)]
    }
}

impl<T: Copy + Default + Add<Output = T> + Mul<Output = T>, const N: usize> MulAdd for Array<T, N> {
    const FUSED: bool = false;

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * factor.0[lane] + addend.0[lane]))
    }
}

/// The vector whose lane `$lane` is `$value`.
macro_rules! each {
    (|$lane:ident| $value:expr) => {{
        let mut lanes = [0.0; 4];
        for ($lane, result) in lanes.iter_mut().enumerate() {
            *result = $value;
        }
        Array(lanes)
    }};
    (bits, |$lane:ident| $value:expr) => {
        each!(|$lane| f32::from_bits($value))
    };
}

/// Defines methods of `Floats` from a table. A row names one lane of each operand, and gives that lane of the result.
macro_rules! lanewise {
    ($($method:ident($a:ident $(, $b:ident)?) = $result:expr;)+) => {$(
        #[inline(always)]
        fn $method(self $(, $b: Self)?) -> Self {
            each!(|lane| {
                let $a = self.0[lane];
                $(let $b = $b.0[lane];)?
                $result
            })
        }
    )+};
}

macro_rules! operators {
    ($($operator:ident::$method:ident($a:ident, $b:ident) = $result:expr;)+) => {$(
        impl std::ops::$operator for Floats {
            type Output = Self;
            lanewise! { $method($a, $b) = $result; }
        }
    )+};
}

operators! {
    Sub::sub(a, b) = a - b;
    Mul::mul(a, b) = a * b;
    Div::div(a, b) = a / b;
    BitAnd::bitand(a, b) = f32::from_bits(a.to_bits() & b.to_bits());
    BitOr::bitor(a, b) = f32::from_bits(a.to_bits() | b.to_bits());
    BitXor::bitxor(a, b) = f32::from_bits(a.to_bits() ^ b.to_bits());
}

/// One lane of a mask: all bits set for true, and none for false.
#[inline(always)]
fn flag(holds: bool) -> f32 {
    f32::from_bits(if holds { u32::MAX } else { 0 })
}

impl Floats {
    #[inline(always)]
    fn bits(self, lane: usize) -> u32 {
        self.0[lane].to_bits()
    }
}

impl Widen for Floats {
    lanewise! { to_floats(x) = x.to_bits() as i32 as f32; }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        each!(|lane| table[self.bits(lane) as usize % 16])
    }

    super::intrinsics! { unsafe
        fn read_u16(from: *const u16) -> Self { each!(bits, |lane| from.add(lane).read().into()) }
        fn read_u8(from: *const u8) -> Self { each!(bits, |lane| from.add(lane).read().into()) }
        fn write_u8(self, to: *mut u8, count: usize) { (0..count).for_each(|lane| to.add(lane).write(self.bits(lane) as u8)) }
    }
}

impl Vector for Floats {
    type Mask = Self;

    lanewise! {
        sqrt(x) = x.sqrt();
        max(a, b) = if a > b { a } else { b };
        min(a, b) = if a < b { a } else { b };
        lt(a, b) = flag(a < b);
        le(a, b) = flag(a <= b);
        eq(a, b) = flag(a == b);
        add_bits(a, b) = f32::from_bits(a.to_bits().wrapping_add(b.to_bits()));
    }

    #[inline(always)]
    fn first(count: usize) -> Self {
        each!(|lane| flag(lane < count))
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
    fn shift_left(self, bits: i32) -> Self {
        each!(bits, |lane| self.bits(lane) << bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: i32) -> Self {
        each!(bits, |lane| self.bits(lane) >> bits)
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        let [a, b, c, d] = self.0;
        a.max(c).max(b.max(d))
    }
}
