//! A right factor that is packed whole, so that many products can share the work.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;

use super::method::Method;
use super::{Matrix, Term, spans};

/// With more rows than this, packing takes about a fortieth of a product's time or less.
const MOST_ROWS: usize = 512;
const PACKED_PER_TASK: usize = 1 << 15;

/// Whether the product would spend a fair share of its time on what [`pack`] does.
pub fn gains_from_packing<T: Term>(a: Matrix<T>, b: Matrix<T>) -> bool {
    a.rows <= MOST_ROWS && suits_packing(a, b) && Method::choose(a, b).packs()
}

/// Whether the product is at least as fast with a packed `b`.
pub fn suits_packing<T: Term>(a: Matrix<T>, b: Matrix<T>) -> bool {
    a.rows > 0 && b.rows > 0 && b.cols > 1 && !matches!(Method::choose(a, b), Method::Dots)
}

/// Cuts `b` into panels of the widest tile's columns, and lays them out one after the other, each row by row.
pub fn pack<T: Term>(b: Matrix<T>) -> Result<Scratch<T>, OutOfMemory> {
    let routines = T::routines();
    let mut packed = Scratch::new(routines.padded(b.cols).saturating_mul(b.rows))?;
    for_each_panel(&mut packed, [b.rows, b.cols], |cols, panel| {
        routines.pack(b.block(0..b.rows, cols.clone()), panel, routines.padded(cols.len()));
    });
    Ok(packed)
}

/// Gives `fill` the columns and the room of each panel of a packed factor, on the pool.
pub(crate) fn for_each_panel<T: Term>(
    packed: &mut [T],
    [rows, cols]: [usize; 2],
    fill: impl Fn(Range<usize>, &mut [T]) + Sync,
) {
    let panel_cols = T::routines().panel_cols();
    let panel_len = panel_cols * rows.max(1);
    pool::for_each_chunk(packed, PACKED_PER_TASK.next_multiple_of(panel_len), |at, panels| {
        panels
            .chunks_mut(panel_len)
            .zip(spans(at / rows..cols, panel_cols))
            .for_each(|(panel, cols)| fill(cols, panel));
    });
}

/// What [`pack`] made, from some row and some panel on.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a, T> {
    data: &'a [T],
    rows: usize,
    first_row: usize,
}

impl<'a, T: Term> Panels<'a, T> {
    pub fn new(data: &'a [T], b: Matrix<T>) -> Self {
        assert_eq!(data.len(), T::routines().padded(b.cols).saturating_mul(b.rows), "packed from another shape");
        Self { data, rows: b.rows, first_row: 0 }
    }

    /// `cols` must be whole panels.
    pub fn skip(self, rows: usize, cols: usize) -> Self {
        Self { data: &self.data[cols * self.rows..], first_row: self.first_row + rows, ..self }
    }

    /// All from some row of the panel that holds `cols` on.
    pub fn starting_at(self, row: usize, cols: &Range<usize>) -> &'a [T] {
        let width = T::routines().padded(cols.len());
        &self.data[cols.start * self.rows + (self.first_row + row) * width..]
    }

    /// As many elements as some rows of a panel have, from their end on: the next rows, or else the next panel.
    pub fn after(self, rows: &Range<usize>, cols: &Range<usize>) -> &'a [T] {
        let (width, rest) = (T::routines().padded(cols.len()), self.starting_at(rows.end, cols));
        &rest[..rest.len().min(rows.len() * width)]
    }
}
