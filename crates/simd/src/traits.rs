//! The traits that the registers of every instruction set implement.
//!
//! Only the macros in `isa` name the types that implement them, so a type is in use only on a processor that has its
//! instructions. That is why the methods that touch no memory are safe.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

/// The lanes of the widest register.
pub const MOST_LANES: usize = 16;

/// A SIMD register: a fixed number of lanes, each of which holds one number.
pub trait Register: Copy + Add<Output = Self> {
    type Element: Copy + Default;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Element>();

    /// Puts `value` in every lane.
    fn splat(value: Self::Element) -> Self;
    /// Reads the first `count` lanes, and sets the others to zero.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many numbers are readable.
    unsafe fn read(from: *const Self::Element, count: usize) -> Self;
    /// Writes the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many numbers are writable.
    unsafe fn write(self, to: *mut Self::Element, count: usize);
    /// Adds up the lanes, in an order that is fixed for each instruction set.
    fn sum(self) -> Self::Element;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(Self::Element::default())
    }
}

/// A register whose lanes can be rearranged, and whose memory is that of an array of its lanes.
///
/// A *piece* is 128 bits of a register. Processors move lanes within a piece more cheaply than between pieces.
pub trait Shuffle: Register {
    const PIECE_LANES: usize = 16 / size_of::<Self::Element>();

    /// Reads each piece from `stride` elements after the one before.
    ///
    /// # Safety
    /// All those pieces are readable.
    unsafe fn read_pieces(from: *const Self::Element, stride: usize) -> Self;
    /// Reads one piece, and repeats it across the register.
    ///
    /// # Safety
    /// That piece is readable.
    unsafe fn splat_piece(from: *const Self::Element) -> Self;
    /// Lists the first lane of every piece, then the second lane of every piece, and so on.
    fn transpose_pieces(self) -> Self;
    /// Within each piece, interleaves the lower halves of the two registers, and then their upper halves.
    fn interleave(self, other: Self) -> [Self; 2];

    /// # Safety
    /// `LANES` numbers are readable.
    #[inline(always)]
    unsafe fn read_all(from: *const Self::Element) -> Self {
        // SAFETY: the caller makes the same promise.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` numbers are writable.
    #[inline(always)]
    unsafe fn write_all(self, to: *mut Self::Element) {
        // SAFETY: the caller makes the same promise.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// A register of floating-point numbers.
pub trait MulAdd: Register {
    /// Whether `mul_add` rounds once.
    const FUSED: bool = true;

    /// Computes `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
}

/// A register of `f32`. The bitwise operators work on the lanes' bits.
pub trait Vector:
    MulAdd<Element = f32>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    /// One truth value for each lane.
    type Mask: Copy;

    fn sqrt(self) -> Self;
    /// Gives `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// Gives `other` if either is NaN.
    fn min(self, other: Self) -> Self;

    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    /// The mask that is true in the first `count` lanes.
    fn first(count: usize) -> Self::Mask;
    fn select(mask: Self::Mask, then: Self, otherwise: Self) -> Self;
    fn all(mask: Self::Mask) -> bool;

    /// Adds the lanes' bits as wrapping integers.
    fn add_bits(self, other: Self) -> Self;
    fn shift_left(self, bits: i32) -> Self;
    /// Shifts each lane's bits to the right, and fills them with zeros from the left.
    fn shift_right(self, bits: i32) -> Self;

    /// The greatest lane, if none is NaN.
    fn greatest(self) -> f32;

    /// Returns both vectors unchanged, but makes the compiler compute both before it uses either. That keeps the
    /// instructions of two independent chains interleaved.
    #[inline(always)]
    fn tied(self, other: Self) -> (Self, Self) {
        (self, other)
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
        // Adding `bias` leaves a biased exponent in the low bits. The power is applied as two factors, so that the result
        // can be subnormal or infinite.
        let bias = Self::splat(ROUNDER + 127.0);
        let first = power.mul_add(Self::splat(0.5), bias);
        let second = power - (first - bias) + bias;
        self * first.shift_left(23) * second.shift_left(23)
    }
}

/// A vector that can be made from narrower numbers, and turned into bytes.
pub trait Widen: Vector + Shuffle {
    /// Takes the bits of each lane as an `i32`, and converts that.
    fn to_floats(self) -> Self;
    /// Takes the lowest four bits of each lane as a position in the table.
    fn look_up(self, table: &[f32; 16]) -> Self;

    /// Reads `LANES` integers, and puts the bits of each in the low half of a lane.
    ///
    /// # Safety
    /// `LANES` integers are readable.
    unsafe fn read_u16(from: *const u16) -> Self;

    /// Reads `LANES` bytes, and puts each in the lowest byte of a lane.
    ///
    /// # Safety
    /// `LANES` bytes are readable.
    unsafe fn read_u8(from: *const u8) -> Self;

    /// Writes the lowest byte of each of the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many bytes are writable.
    unsafe fn write_u8(self, to: *mut u8, count: usize);

    /// Reads the bits of `LANES` float16 numbers, and converts each number exactly.
    ///
    /// # Safety
    /// `LANES` numbers are readable.
    #[inline(always)]
    unsafe fn read_f16(from: *const u16) -> Self {
        const SMALLEST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
        // SAFETY: the caller makes the same promise.
        let bits = unsafe { Self::read_u16(from) };
        // Moving the exponent and the fraction into place, and changing the exponent's bias, converts a normal number.
        let normal = bits.shift_left(17).shift_right(4).add_bits(Self::from_bits((127 - 15) << 23));
        let subnormal = normal + normal - Self::splat(SMALLEST_NORMAL);
        let finite = Self::select(normal.lt(Self::splat(SMALLEST_NORMAL)), subnormal, normal);
        let magnitude = Self::select(normal.lt(Self::splat(65536.0)), finite, normal | Self::splat(f32::INFINITY));
        magnitude | bits.shift_left(16).sign_bit()
    }
}

/// Adding this to a number below 2^22 in magnitude rounds it to a whole one, which lands in the sum's low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;
