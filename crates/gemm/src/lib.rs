//! Matrix products (GEMM): `C = A B`, where `A` is the left factor and `B`, often a weight, is the right one.
//!
//! | word | meaning |
//! |---|---|
//! | term | one step along the summed index |
//! | tile | a few rows and vectors of `C`, which stay in registers while their terms are added up |
//! | strip | the tiles that lie below one another, and so read the same columns of `B` |
//! | panel | the columns of `B` under the widest tile |
//! | packing | copying a panel so that its rows follow one another in memory, converting its elements if need be |
//! | epilogue | elementwise work on sums that are complete and still in cache |
//!
//! | module | its job |
//! |---|---|
//! | [`formats`] | the types that `B` can be stored in, each with the types of `A` and of the sums that go with it |
//! | `kernel` | the loops over one tile or panel, written once for all formats and instruction sets |
//! | `arch` | those loops compiled for each instruction set, with the tile sizes and instructions that suit it |
//! | `packed` | a whole `B` that is packed once for many products |
//! | [`quantized`] | products with weights of a few bits, whose block length and scales are known only at run time |
//! | `driver` | cutting a product into tasks for threads, blocks for caches, and strips for the kernel |
//!
//! The order of each sum depends on the shapes and layouts alone, so any number of threads gives the same bits.

mod arch;
mod driver;
mod extras;
pub mod formats;
mod kernel;
mod matrix;
mod packed;
pub mod quantized;
mod requantize;
mod workspace;

use std::ops::Range;

pub use driver::method::FEW_ROWS;
pub use driver::serial::multiply_serial;
pub use driver::{TASK_WORK, finish_rows, integer, multiply, multiply_with};
pub use extras::{Epilogue, Extras, Patch};
pub use formats::{Float, Lhs, Sum, Term, WeightFormat};
pub use kernel::Kernel;
pub use kernel::hint::Upcoming;
pub use kernel::tile::{Strip, StripLayout};
pub use matrix::{BatchAxis, Matrix, Start};
pub use packed::{Error, PackedWeight, Panels};
pub use requantize::Requantizer;
pub use workspace::{WORKSPACE_BYTES, with_workspace};

/// Cuts `range` into consecutive ranges of `len`, and a shorter last one.
#[inline]
pub fn spans(mut range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let span = range.start..range.end.min(range.start + len);
        range.start = span.end;
        (!span.is_empty()).then_some(span)
    })
}
