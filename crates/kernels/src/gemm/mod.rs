//! Matrix products of strided operands.
//!
//! `threaded` cuts the result into blocks, `serial` cuts a block into strips, and `tile` computes a strip in registers.
//! `A` is always read in place. `B` is packed into panels where that pays.

mod matrix;
mod pack;
mod routines;
mod serial;
mod threaded;
mod tile;
mod vector;
mod workspace;

use std::ops::Range;

pub use matrix::{BatchAxis, Matrix, Start};
pub use routines::Float;
pub(crate) use routines::STRIP_ROWS;
pub use serial::multiply_serial;
pub(crate) use threaded::TASK_WORK;
pub use threaded::{multiply, multiply_with};
pub(crate) use tile::Strip;
pub(crate) use workspace::{WORKSPACE_BYTES, with_workspace};

/// Cuts `range` into consecutive ranges of `len`, and a shorter last one.
#[inline]
pub(crate) fn spans(mut range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let span = range.start..range.end.min(range.start + len);
        range.start = span.end;
        (!span.is_empty()).then_some(span)
    })
}
