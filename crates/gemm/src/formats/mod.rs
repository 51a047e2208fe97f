//! The formats that a right factor can be stored in. A format is named by the type of its elements.
//!
//! | right factor | left factor | sums | decoded to |
//! |---|---|---|---|
//! | `f32`, `f64` | the same | the same | itself |
//! | `f16`, `bf16` | `f32` | `f32` | `f32` |
//! | [`Pair`] of `bf16` | the same | `f32` | itself |
//! | [`Group`] of 4 `i8`, or of 2 `i16` | as many unsigned integers | `i32` | itself |

mod bfloat16;
mod float;
mod float16;
mod int8;

use std::any::TypeId;
use std::ops::{Add, Range};

use bytemuck::{Pod, Zeroable};

pub use self::bfloat16::Pair;
pub(crate) use self::float::float32_kernel;
use crate::{Kernel, Matrix};

/// A way to store a right factor. Tiles of some [`Term`] compute the product, on panels that are decoded to that type
/// a block at a time, so a format needs no kernel of its own.
///
/// By default one element is one term, and the format has a [direct](Self::direct) kernel that decodes it. A format
/// of blocks with scales overrides [`stored_len`](Self::stored_len) and [`decode_panel`](Self::decode_panel) instead,
/// and exists only as a [`PackedWeight`](crate::PackedWeight).
pub trait WeightFormat: Pod + Send + Sync {
    const NAME: &str;
    type Decoded: Term;

    /// The kernel that has the tile sizes of `kernel`, but reads this format as it is stored. It spares a product of
    /// few rows the pass that decodes, and it reads a factor that is not packed. A format that builds its kernels here
    /// marks this `#[inline(never)]`, or else every crate that calls it would compile them again.
    fn direct(_kernel: &'static Kernel<Self::Decoded>) -> Option<&'static Kernel<Self>> {
        None
    }

    /// How many elements hold `terms` rows of `cols` packed columns. It must be proportional to `cols`, which is
    /// always a whole number of vectors.
    #[inline]
    fn stored_len(terms: usize, cols: usize) -> usize {
        terms.saturating_mul(cols)
    }

    /// Decodes some rows of a packed panel that is `width` columns wide, to rows that follow one another in `to`.
    fn decode_panel(
        kernel: &'static Kernel<Self::Decoded>,
        panel: &[Self],
        terms: Range<usize>,
        width: usize,
        to: &mut [Self::Decoded],
    ) {
        kernel.reading::<Self>().pack(
            Matrix::row_major(&panel[terms.start * width..], terms.len(), width, width),
            to,
            width,
        );
    }
}

/// A format that tiles multiply as it is. It, its left factor and its sums each fill one lane of a register.
pub trait Term: WeightFormat<Decoded = Self> {
    type Lhs: Pod + Send + Sync;
    type Sum: Accumulator;

    /// What one term adds to a sum.
    fn product(lhs: Self::Lhs, rhs: Self) -> Self::Sum;
    /// Every kernel that this processor can run, from the slowest to the fastest, whatever `PELTON_ISA` says.
    fn kernels() -> Vec<&'static Kernel<Self>>;
    /// The fastest kernel within the current instruction set.
    fn kernel() -> &'static Kernel<Self>;
}

/// The type of the left factor that goes with a format.
pub type Lhs<F> = <<F as WeightFormat>::Decoded as Term>::Lhs;
/// The type of the sums, and so of the result and the bias.
pub type Sum<F> = <<F as WeightFormat>::Decoded as Term>::Sum;

/// A type that sums are kept in. The parts of a very long sum are combined in `f64`.
pub trait Accumulator: Pod + Default + Send + Sync + Add<Output = Self> {
    fn widened(self) -> f64;
    fn rounded(value: f64) -> Self;
}

/// A type that serves for both factors and for the sums.
pub trait Float: Term<Lhs = Self, Sum = Self> + Accumulator + Into<f64> {}

/// `N` neighbours along the summed index that share a 32-bit lane. A dot-product instruction takes them as one term.
#[derive(Debug, Clone, Copy)]
#[repr(C, align(4))]
pub struct Group<T, const N: usize>(pub [T; N]);

macro_rules! groups {
    ($($group:ty),*) => {$(
        // SAFETY: the numbers fill its four bytes, and any bits are valid for them.
        unsafe impl Zeroable for $group {}
        // SAFETY: as above.
        unsafe impl Pod for $group {}
    )*};
}
groups!(Pair, Group<u8, 4>, Group<i8, 4>, Group<u16, 2>, Group<i16, 2>);

/// Whether tiles multiply the format as it is stored.
#[inline]
pub(crate) fn is_term<F: WeightFormat>() -> bool {
    TypeId::of::<F>() == TypeId::of::<F::Decoded>()
}

/// Whether both factors have one type, so that the driver may compute `(Bᵀ Aᵀ)ᵀ` where that is faster.
#[inline]
pub(crate) fn commutes<F: WeightFormat>() -> bool {
    TypeId::of::<F>() == TypeId::of::<Lhs<F>>()
}

/// Implements [`Term`] and [`WeightFormat`] for a type, given its name, its partners, its product and its kernels.
macro_rules! term {
    ($term:ty, $name:literal, Lhs = $lhs:ty, Sum = $sum:ty, |$a:ident, $b:ident| $product:expr, $kernels:expr) => {
        impl $crate::WeightFormat for $term {
            const NAME: &str = $name;
            type Decoded = Self;

            #[inline]
            fn direct(kernel: &'static $crate::Kernel<Self>) -> Option<&'static $crate::Kernel<Self>> {
                Some(kernel)
            }
        }

        impl $crate::Term for $term {
            type Lhs = $lhs;
            type Sum = $sum;

            #[inline(always)]
            fn product($a: $lhs, $b: Self) -> $sum {
                $product
            }

            fn kernels() -> Vec<&'static $crate::Kernel<Self>> {
                $kernels
            }

            #[inline]
            fn kernel() -> &'static $crate::Kernel<Self> {
                static SELECTED: std::sync::OnceLock<&$crate::Kernel<$term>> = std::sync::OnceLock::new();
                SELECTED.get_or_init($crate::Kernel::select)
            }
        }
    };
}
use term;
