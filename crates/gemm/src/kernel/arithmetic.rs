//! The two steps in which kernels differ: loading the right factor, and adding a term to the sums.

use std::marker::PhantomData;

use bytemuck::Zeroable;
use pelton_simd::{MOST_LANES, MulAdd, Register, Shuffle, Widen};

use crate::{Float, Requantizer, Sum, WeightFormat};

/// How one format is multiplied in one kind of register.
///
/// # Safety
/// Every method needs the processor to have the instructions, and `from` to be readable for the elements that it loads.
pub(crate) trait Arithmetic {
    type Rhs: WeightFormat;
    /// The register of the sums. The bits of both factors are loaded into the same type.
    type Register: Shuffle<Element = Sum<Self::Rhs>>;
    /// Whether the right factor's elements are narrower than a lane, so that loading them converts them.
    const CONVERTS: bool = size_of::<Self::Rhs>() != size_of::<Sum<Self::Rhs>>();

    /// Whether it has [`Arithmetic::requantize`].
    const REQUANTIZES: bool = false;

    /// [`Requantizer::write`], for a register of int32 sums.
    unsafe fn requantize(_: &Requantizer, _: Self::Register, _: [usize; 2], _: *mut u8) {
        unreachable!("only a kernel that requantizes is asked to")
    }

    /// Adds the product of the left factor `a` and the right factor `b` to `sums`, in each lane.
    unsafe fn mul_add(a: Self::Register, b: Self::Register, sums: Self::Register) -> Self::Register;

    /// Loads a whole vector of the right factor.
    #[inline(always)]
    unsafe fn read_all(from: *const Self::Rhs) -> Self::Register {
        // SAFETY: the caller vouches for the elements, each of which fills a lane.
        unsafe { Self::Register::read_all(from.cast()) }
    }

    /// Loads the first `count` lanes, and sets the others to zero.
    #[inline(always)]
    unsafe fn read(from: *const Self::Rhs, count: usize) -> Self::Register {
        // SAFETY: the caller vouches for `count` elements, and the copy has room for a whole vector.
        unsafe {
            if count == Self::Register::LANES {
                Self::read_all(from)
            } else if Self::CONVERTS {
                let mut padded = [Self::Rhs::zeroed(); MOST_LANES];
                padded.as_mut_ptr().copy_from_nonoverlapping(from, count);
                Self::read_all(padded.as_ptr())
            } else {
                Self::Register::read(from.cast(), count)
            }
        }
    }
}

/// Both factors are floats of the kind that the register `V` holds.
pub(crate) struct Plain<V>(PhantomData<V>);

impl<T: Float, V: Shuffle<Element = T> + MulAdd> Arithmetic for Plain<V> {
    type Rhs = T;
    type Register = V;

    #[inline(always)]
    unsafe fn mul_add(a: V, b: V, sums: V) -> V {
        a.mul_add(b, sums)
    }
}

/// A format whose elements are narrower than `f32`, and convert to it one by one.
pub(crate) trait Narrow: WeightFormat<Decoded = f32> {
    /// # Safety
    /// `V::LANES` elements are readable.
    unsafe fn widen<V: Widen>(from: *const Self) -> V;
}

/// The right factor is of the format `F`, and is widened to `f32` as it is loaded.
pub(crate) struct Widening<V, F>(PhantomData<(V, F)>);

impl<V: Widen, F: Narrow> Arithmetic for Widening<V, F> {
    type Rhs = F;
    type Register = V;

    #[inline(always)]
    unsafe fn mul_add(a: V, b: V, sums: V) -> V {
        a.mul_add(b, sums)
    }

    #[inline(always)]
    unsafe fn read_all(from: *const F) -> V {
        // SAFETY: the caller vouches for the elements.
        unsafe { F::widen(from) }
    }
}
