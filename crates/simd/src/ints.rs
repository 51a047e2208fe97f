//! Registers of 32-bit integers, for every instruction set at once.

use std::num::Wrapping;
use std::ops::Add;

use crate::{MOST_LANES, Register, Shuffle, Vector};

/// The lanes of the vector `V`, taken as integers that wrap. Loads, stores and shuffles only move bits, so those of `V`
/// serve.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints<V>(V);

impl<V: Vector> Add for Ints<V> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.add_bits(other.0))
    }
}

impl<V: Vector> Register for Ints<V> {
    type Element = Wrapping<i32>;

    #[inline(always)]
    fn splat(value: Wrapping<i32>) -> Self {
        Self(V::from_bits(value.0 as u32))
    }

    #[inline(always)]
    unsafe fn read(from: *const Wrapping<i32>, count: usize) -> Self {
        // SAFETY: the caller makes the same promise, and both types of lane have one size.
        Self(unsafe { V::read(from.cast(), count) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut Wrapping<i32>, count: usize) {
        // SAFETY: as in `read`.
        unsafe { self.0.write(to.cast(), count) }
    }

    #[inline(always)]
    fn sum(self) -> Wrapping<i32> {
        let mut lanes = [0.0; MOST_LANES];
        self.0.store(&mut lanes);
        lanes.into_iter().map(|lane| Wrapping(lane.to_bits() as i32)).sum()
    }
}

impl<V: Vector + Shuffle> Shuffle for Ints<V> {
    crate::isa::intrinsics! { unsafe
        fn read_pieces(from: *const Wrapping<i32>, stride: usize) -> Self { Self(V::read_pieces(from.cast(), stride)) }
        fn splat_piece(from: *const Wrapping<i32>) -> Self { Self(V::splat_piece(from.cast())) }
    }

    #[inline(always)]
    fn transpose_pieces(self) -> Self {
        Self(self.0.transpose_pieces())
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let [low, high] = self.0.interleave(other.0);
        [Self(low), Self(high)]
    }
}
