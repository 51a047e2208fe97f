//! Matrix products of strided operands.
//!
//! `threaded` cuts the result into blocks, `serial` computes one by the `method` that suits it, `blocks` cuts that into
//! strips, and `tile` computes a strip in registers.
//! Operands are read in place unless packing pays, as it does for a transposed `B` or rows that lie far apart.

mod blocks;
mod bytes;
mod extras;
mod hint;
pub mod integer;
mod matrix;
mod method;
mod pack;
mod pairs;
mod panels;
mod parts;
mod routines;
mod serial;
mod threaded;
mod tile;
mod vector;
mod workspace;

use std::ops::Range;

pub use extras::{Epilogue, Extras, Patch};
pub use hint::Upcoming;
pub use matrix::{BatchAxis, Matrix, Start};
pub use method::FEW_ROWS;
pub use pairs::Pair;
pub use panels::{gains_from_packing, pack, suits_packing};
use routines::STRIP_ROWS;
pub use routines::{Float, Term};
pub use serial::multiply_serial;
pub use threaded::{TASK_WORK, finish_rows};
pub use threaded::{multiply, multiply_with};
pub use tile::{Strip, StripLayout};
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
