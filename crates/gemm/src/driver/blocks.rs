//! The loops around the strips, which cut the factors into blocks that stay in cache.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::method::{FEW_ROWS, MODEST_ROWS, STREAMS, is_far};
use super::serial::Product;
use crate::formats::{Pair, is_term};
use crate::kernel::{ABREAST, STRIP_ROWS};
use crate::{
    Kernel, Lhs, Matrix, Patch, Start, Strip, StripLayout, Sum, Upcoming, WORKSPACE_BYTES, WeightFormat, spans,
};

/// The most of `B` that is kept in the L2 cache at a time.
pub(crate) const BLOCK_BYTES: usize = WORKSPACE_BYTES / 2;
/// The same for packed pairs. Their epilogue weighs twice as much, and is faster on long rows, and every processor that
/// multiplies them has a megabyte of L2.
const PACKED_PAIRS_BYTES: usize = 640 << 10;
/// Up to so many terms, a product spends its time on writing the result.
const FEW_TERMS: usize = 8;
/// Up to so many rows, converting `B` again in every tile costs less than decoding it once into the workspace.
const MOST_DIRECT_ROWS: usize = 2 * FEW_ROWS;

impl<F: WeightFormat> Product<'_, F> {
    /// Sums `depth` terms at a time. A block of `B` stays in cache while the strips of `A` pass over its panels.
    ///
    /// The tiles read `B` where it lies, unless its blocks are packed or decoded into the workspace first. For a `B`
    /// that is not packed beforehand, `pack_b` decides that.
    pub(crate) fn by_tiles(&self, depth: usize, pack_b: bool, workspace: &mut [F::Decoded]) {
        let Self { kernel, a, b, panels, .. } = *self;
        let panel_cols = kernel.panel_cols();
        let reads_in_place = match panels {
            Some(_) => is_term::<F>() || (a.rows <= MOST_DIRECT_ROWS && F::direct(kernel).is_some()),
            None => !pack_b,
        };
        let direct = reads_in_place.then(|| kernel.reading::<F>());
        let (block_cols, pack_a) = self.blocking(depth, reads_in_place);
        let (b_room, rest) = workspace.split_at_mut(BLOCK_BYTES / size_of::<F::Decoded>());
        let (a_room, c_room) = rest.split_at_mut(if pack_a { STRIP_ROWS * depth } else { 0 });
        let c_room =
            self.c.is_null().then(|| cast_slice_mut::<_, Sum<F>>(c_room)).map(|room| (room.as_mut_ptr(), room.len()));
        // Transient rows are a panel further apart than they are long, so that they do not crowd a few sets of the cache.
        let (block_cols, c_stride) = c_room.map_or((block_cols, self.c_stride), |(_, len)| {
            let cols = block_cols.min((len / STRIP_ROWS / panel_cols - 1) * panel_cols);
            (cols, cols.min(kernel.padded(b.cols)) + panel_cols)
        });
        // Writing is faster to a few rows at a time, if those lie far apart.
        let strip_rows = if depth <= FEW_TERMS && is_far::<Sum<F>>(c_stride) { FEW_ROWS } else { STRIP_ROWS };
        let layout = if a.row_stride == 1 { StripLayout::Adjacent } else { StripLayout::General };
        let a_rows: [_; STRIP_ROWS] = std::array::from_fn(|row| row.wrapping_mul(a.row_stride));
        let c_rows: [_; STRIP_ROWS] = std::array::from_fn(|row| row.wrapping_mul(c_stride));
        for block in spans(0..b.cols, block_cols) {
            let next_b = b.block(0..b.rows, block.end..b.cols.min(block.end + block_cols));
            let mut upcoming = Upcoming::new([&[], if panels.is_some() { &[] } else { next_b.dense_data() }]);
            // These columns go through the workspace. Tiles read whole vectors, so a last panel that ends within a
            // vector must go there too, unless it has been padded.
            let copied = match reads_in_place {
                false => block.clone(),
                true if panels.is_some() || kernel.padded(block.len()) == block.len() => block.end..block.end,
                true => block.end - block.len() % panel_cols..block.end,
            };
            let room_of = |cols: &Range<usize>| (cols.start - copied.start) * depth;
            for terms in spans(0..a.cols, depth) {
                if let Some(panels) = panels {
                    for cols in spans(copied.clone(), panel_cols) {
                        panels.decode(&terms, &cols, &mut b_room[room_of(&cols)..]);
                    }
                    let last = (block.end - 1) / panel_cols * panel_cols..block.end;
                    upcoming.expect_panel(panels.after(&terms, &last), a.rows);
                } else {
                    // Rows of `B` are read a few at a time and all along, which the hardware prefetcher can follow.
                    for some in spans(terms.clone(), if pack_b && b.col_stride == 1 { STREAMS / 2 } else { depth }) {
                        for cols in spans(copied.clone(), panel_cols) {
                            let width = kernel.padded(cols.len());
                            let to = &mut b_room[room_of(&cols) + (some.start - terms.start) * width..];
                            kernel.reading::<F>().pack(b.block(some.clone(), cols), to, width);
                        }
                    }
                }
                for rows in spans(0..a.rows, strip_rows) {
                    if block.start == 0 && terms.start == 0 {
                        let next_a = a.block(rows.end..a.rows.min(rows.end + STRIP_ROWS), 0..a.cols);
                        upcoming.parts[0] = cast_slice(next_a.dense_data());
                    }
                    let mut a = a.block(rows.clone(), terms.clone());
                    if pack_a {
                        // Packing a term only moves its bits, so it serves for the left factor's type too.
                        kernel.pack(a.transposed().cast(), a_room, STRIP_ROWS);
                        a = Matrix { data: cast_slice(a_room), col_stride: STRIP_ROWS, ..a };
                    }
                    // All transient strips take turns in one room, which therefore stays in this core's cache.
                    let c = c_room
                        .map_or(self.c.wrapping_add(rows.start * c_stride), |(room, _)| room.wrapping_sub(block.start));
                    let strips = Strips::<F> {
                        a,
                        a_rows: &a_rows[..rows.len()],
                        c,
                        c_rows: &c_rows,
                        start: if terms.start == 0 { self.start } else { Start::Output },
                        layout,
                        is_lone_row: self.a.rows == 1,
                    };
                    let in_place = |cols: &Range<usize>| match panels {
                        Some(panels) => (panels.starting_at(terms.start, cols), kernel.padded(cols.len())),
                        None => (&b.data[terms.start * b.row_stride + cols.start..], b.row_stride),
                    };
                    let in_room = |cols: &Range<usize>| (&b_room[room_of(cols)..], kernel.padded(cols.len()));
                    // The first strip meets a wide block of pairs cold, so each of its panels fetches the next one.
                    let cold = panels.filter(|_| F::NAME == Pair::NAME && rows.start == 0 && rows.len() > FEW_ROWS);
                    // SAFETY: the strips lie within the product, and their panels consist of whole vectors.
                    unsafe {
                        if let Some(direct) = direct {
                            let mut rest = block.start..copied.start;
                            while let Some(panels) = cold.filter(|_| rest.len() > panel_cols) {
                                let next = rest.start + panel_cols..rest.end.min(rest.start + 2 * panel_cols);
                                let mut following = Upcoming::new::<F>([&[], &[]]);
                                following.expect_panel(panels.part(&terms, &next), rows.len());
                                strips.multiply(direct, rest.start..next.start, in_place, &mut following);
                                rest.start = next.start;
                            }
                            strips.multiply(direct, rest, in_place, &mut upcoming);
                        }
                        strips.multiply(kernel, copied.clone(), in_room, &mut upcoming);
                    }
                    if let Some(completed) = self.completed.filter(|_| terms.end == self.a.cols) {
                        completed(Patch {
                            rows,
                            cols: block.clone(),
                            start: c.wrapping_add(block.start).cast(),
                            stride: c_stride,
                        });
                    }
                }
            }
        }
    }

    /// Chooses the columns in a block of `B`, and whether the strips of `A` are packed too.
    fn blocking(&self, depth: usize, reads_in_place: bool) -> (usize, bool) {
        let (a, panel_cols, is_packed) = (self.a, self.kernel.panel_cols(), self.panels.is_some());
        let widest = BLOCK_BYTES / size_of::<F::Decoded>() / depth.next_power_of_two();
        let widest = if is_packed && F::NAME == Pair::NAME {
            let blocks = (self.b.cols * depth * size_of::<F>()).div_ceil(PACKED_PAIRS_BYTES);
            self.b.cols.div_ceil(blocks).next_multiple_of(panel_cols)
        } else {
            widest
        };
        let least_panels_to_pack = if is_far::<Lhs<F>>(a.col_stride) { 2 } else { 8 };
        if a.row_stride == 1 && a.rows > FEW_ROWS && self.b.cols >= least_panels_to_pack * panel_cols {
            (widest, true)
        } else if reads_in_place && !is_packed && a.rows <= FEW_ROWS {
            (self.b.cols, false)
        } else if a.rows == 1 {
            (if reads_in_place { ABREAST * panel_cols } else { widest }, false)
        } else if !is_packed && self.b.col_stride == 1 && is_far::<F>(self.b.row_stride) {
            // A block of one panel would take only a cache line or so from each page of `B`.
            (widest, false)
        } else if self.completed.is_some() && a.rows > MODEST_ROWS {
            // An epilogue works on long rows in place, but must copy short ones.
            (widest, false)
        } else if a.rows.saturating_mul(a.cols) <= WORKSPACE_BYTES / size_of::<Lhs<F>>() && depth >= 32 {
            // Passing again over an `A` that stays in L2 is free, and a block of one panel stays nearer the core.
            (panel_cols, false)
        } else {
            (widest, false)
        }
    }
}

/// The strips that lie side by side over the same rows and terms. `c` and `start` are for the product's first column.
struct Strips<'a, F: WeightFormat> {
    a: Matrix<'a, Lhs<F>>,
    a_rows: &'a [usize],
    c: *mut Sum<F>,
    c_rows: &'a [usize],
    start: Start<'a, Sum<F>>,
    layout: StripLayout,
    /// Whether the whole product has a single row.
    is_lone_row: bool,
}

impl<F: WeightFormat> Strips<'_, F> {
    /// Computes the strips over `cols`. `panel` gives the memory of each one's panel, and the stride of its rows.
    ///
    /// # Safety
    /// All addresses are valid, the panels are evenly spaced, and nothing else uses the output.
    #[inline(always)]
    unsafe fn multiply<'b, G: WeightFormat<Decoded = F::Decoded>>(
        &self,
        kernel: &Kernel<G>,
        mut cols: Range<usize>,
        panel: impl Fn(&Range<usize>) -> (&'b [G], usize),
        upcoming: &mut Upcoming,
    ) {
        let strip_at = |cols: Range<usize>| {
            let (b, b_step) = panel(&cols);
            Strip::<G> {
                a: self.a.data.as_ptr(),
                a_rows: self.a_rows,
                runs: &[0],
                run_len: self.a.cols,
                a_step: self.a.col_stride,
                b: b.as_ptr(),
                b_runs: &[],
                b_step,
                c: self.c.wrapping_add(cols.start),
                c_rows: self.c_rows,
                cols: cols.len(),
                start: self.start.skip(cols.start),
                requantizer: None,
            }
        };
        let panel_cols = kernel.panel_cols();
        while self.is_lone_row && cols.len() >= ABREAST * panel_cols {
            let [first, second] = [0, 1].map(|at| cols.start + at * panel_cols).map(|col| col..col + panel_cols);
            // SAFETY: the caller vouches for the panels, which are whole.
            unsafe { kernel.multiply_abreast(&strip_at(first), strip_at(second).b) };
            cols.start += ABREAST * panel_cols;
        }
        for cols in spans(cols, panel_cols) {
            // SAFETY: the caller makes the same promise.
            unsafe { kernel.multiply_strip(&strip_at(cols), self.layout, upcoming) };
        }
    }
}
