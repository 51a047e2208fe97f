//! SIMD registers behind traits, so that a loop is written once and compiled for each instruction set.
//!
//! | trait | what it adds | implemented by |
//! |---|---|---|
//! | [`Register`] | loads, stores and sums, for any type of lane | all below |
//! | [`Shuffle`] | the moves between lanes that transposing needs | `Floats`, `Doubles`, [`Ints`] |
//! | [`MulAdd`] | the multiply-add of floats | `Floats`, `Doubles`, [`Four`] |
//! | [`Vector`] | other arithmetic, comparisons and bit operations on `f32` | `Floats`, [`Four`] |
//! | [`Widen`] | conversions from 16-bit numbers, integers and codes | `Floats` |
//!
//! Each file in `isa` defines `Floats` and `Doubles` for one instruction set, and [`Isa`] chooses among those files.
//!
//! A kernel is an `#[inline(always)]` function that is generic over [`Vector`] and is entered through [`dispatch!`].
//! All that it calls must be `#[inline(always)]` too: a function or closure that stays out of line is compiled without
//! the instruction set, and is correct but many times slower.

mod ints;
// The macros of this crate name the files in it from other crates.
#[doc(hidden)]
pub mod isa;
mod lanes;
mod prefetch;
mod traits;
mod twin;

pub use ints::Ints;
pub use isa::{Isa, vectorized};
pub use lanes::Lanes;
pub use prefetch::prefetch;
pub use traits::{MOST_LANES, MulAdd, ROUNDER, Register, Shuffle, Vector, Widen};
pub use twin::Four;
