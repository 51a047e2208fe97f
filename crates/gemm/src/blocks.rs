//! The loops around the tiles, which keep operands in cache.

use std::ops::Range;

use super::method::{FEW_ROWS, MODEST_ROWS, STREAMS, is_far};
use super::routines::ABREAST;
use super::serial::Product;
use super::{Matrix, STRIP_ROWS, Start, Strip, StripLayout, Term, Upcoming, WORKSPACE_BYTES, spans};

/// The most of `B` that is kept in L2 at a time.
pub(crate) const BLOCK_BYTES: usize = WORKSPACE_BYTES / 2;
const FEW_TERMS: usize = 8;

impl<T: Term> Product<'_, T> {
    /// A block of `B` stays in cache while strips of `A` pass over its panels.
    pub(crate) fn by_tiles(&self, depth: usize, pack_b: bool, workspace: &mut [T]) {
        let Self { a, b, panels, c, c_stride, .. } = *self;
        let routines = T::routines();
        let panel_cols = routines.panel_cols();
        let (block_cols, pack_a) = self.blocking(depth, pack_b);
        let (b_room, a_room) = workspace.split_at_mut(BLOCK_BYTES / size_of::<T>());
        // With so few terms the time goes into writing, which is faster to a few rows at a time.
        let strip_rows = if depth <= FEW_TERMS && is_far::<T>(c_stride) { FEW_ROWS } else { STRIP_ROWS };
        let form = if a.row_stride == 1 { StripLayout::Adjacent } else { StripLayout::General };
        let a_rows: [_; STRIP_ROWS] = std::array::from_fn(|row| row.wrapping_mul(a.row_stride));
        let c_rows: [_; STRIP_ROWS] = std::array::from_fn(|row| row.wrapping_mul(c_stride));
        for block in spans(0..b.cols, block_cols) {
            let next_b = b.block(0..b.rows, block.end..b.cols.min(block.end + block_cols));
            let mut upcoming = Upcoming::new([&[], if panels.is_some() { &[] } else { next_b.dense_data() }]);
            for terms in spans(0..a.cols, depth) {
                // An unpacked `B` still has its last panel packed, if that ends within a vector.
                let packed_at = |cols: &Range<usize>| match pack_b {
                    true => Some((cols.start - block.start) * depth),
                    false => (routines.padded(cols.len()) != cols.len()).then_some(0),
                };
                if let Some(panels) = panels {
                    let last = (block.end - 1) / panel_cols * panel_cols..block.end;
                    upcoming.expect_panel(panels.after(&terms, &last), a.rows);
                } else {
                    // Rows of `B` are read a few at a time and all along, which the hardware prefetcher can follow.
                    for some in spans(terms.clone(), if pack_b && b.col_stride == 1 { STREAMS / 2 } else { depth }) {
                        let first = if pack_b { block.start } else { block.end - block.len() % panel_cols };
                        for cols in spans(first..block.end, panel_cols) {
                            let (Some(at), width) = (packed_at(&cols), routines.padded(cols.len())) else { continue };
                            let to = &mut b_room[at + (some.start - terms.start) * width..];
                            routines.pack(b.block(some.clone(), cols), to, width);
                        }
                    }
                }
                for rows in spans(0..a.rows, strip_rows) {
                    if block.start == 0 && terms.start == 0 {
                        upcoming.parts[0] =
                            a.block(rows.end..a.rows.min(rows.end + STRIP_ROWS), 0..a.cols).dense_data();
                    }
                    let mut a = a.block(rows.clone(), terms.clone());
                    if pack_a {
                        routines.pack(a.transposed(), a_room, STRIP_ROWS);
                        a = Matrix { data: a_room, col_stride: STRIP_ROWS, ..a };
                    }
                    let strip_at = |cols: Range<usize>| {
                        let (panel, b_step) = match (panels, packed_at(&cols)) {
                            (Some(panels), _) => (panels.starting_at(terms.start, &cols), routines.padded(cols.len())),
                            (None, Some(at)) => (&b_room[at..], routines.padded(cols.len())),
                            (None, None) => (&b.data[terms.start * b.row_stride + cols.start..], b.row_stride),
                        };
                        Strip {
                            a: a.data.as_ptr(),
                            a_rows: &a_rows[..rows.len()],
                            runs: &[0],
                            run_len: terms.len(),
                            a_step: a.col_stride,
                            b: panel.as_ptr(),
                            b_runs: &[],
                            b_step,
                            c: c.wrapping_add(rows.start * c_stride + cols.start),
                            c_rows: &c_rows,
                            cols: cols.len(),
                            start: if terms.start == 0 { self.start.skip(cols.start) } else { Start::Output },
                        }
                    };
                    let mut rest = block.clone();
                    while self.a.rows == 1 && rest.len() >= ABREAST * panel_cols {
                        let [first, second] =
                            [0, 1].map(|at| rest.start + at * panel_cols).map(|col| col..col + panel_cols);
                        // SAFETY: the panels are whole, evenly spaced and within the product.
                        unsafe { routines.multiply_abreast(&strip_at(first), strip_at(second).b) };
                        rest.start += ABREAST * panel_cols;
                    }
                    for cols in spans(rest, panel_cols) {
                        // SAFETY: the strip lies within the product, and its panel consists of whole vectors.
                        unsafe { routines.multiply(&strip_at(cols), form, &mut upcoming) };
                    }
                    if terms.end == self.a.cols {
                        self.complete(rows, block.clone());
                    }
                }
            }
        }
    }

    /// The columns in a block of `B`, and whether strips of `A` are packed too.
    fn blocking(&self, depth: usize, pack_b: bool) -> (usize, bool) {
        let (a, panel_cols) = (self.a, T::routines().panel_cols());
        let widest = BLOCK_BYTES / size_of::<T>() / depth.next_power_of_two();
        let least_panels_to_pack = if is_far::<T>(a.col_stride) { 2 } else { 8 };
        if a.row_stride == 1 && a.rows > FEW_ROWS && self.b.cols >= least_panels_to_pack * panel_cols {
            (widest, true)
        } else if !pack_b && a.rows <= FEW_ROWS {
            (self.b.cols, false)
        } else if a.rows == 1 {
            (if self.panels.is_some() { ABREAST * panel_cols } else { widest }, false)
        } else if self.panels.is_none() && self.b.col_stride == 1 && is_far::<T>(self.b.row_stride) {
            // A lone panel would take a cache line or so from each page.
            (widest, false)
        } else if self.completed.is_some() && a.rows > MODEST_ROWS {
            // An epilogue works on long rows in place, but must copy short ones.
            (widest, false)
        } else if a.rows.saturating_mul(a.cols) <= WORKSPACE_BYTES / size_of::<T>() && depth >= 32 {
            // Passing over an `A` that stays in L2 is free, and a lone panel stays nearer the core.
            (panel_cols, false)
        } else {
            (widest, false)
        }
    }
}
