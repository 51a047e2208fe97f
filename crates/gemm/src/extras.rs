//! What a product or a convolution may be given beside its two factors.

use std::ops::Range;

/// A part of the output whose sums are complete, and still in this core's cache. The output counts as a row-major
/// matrix: all items of a batch, or all positions of a convolution, lie below one another.
#[derive(Clone)]
pub struct Patch {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// The patch's first element. Nothing else uses its elements until the epilogue returns.
    pub start: *mut u8,
    /// How many elements its rows are apart.
    pub stride: usize,
}

impl Patch {
    /// The same sums, as a part of a larger output in which their own begins at this row and column.
    pub(crate) fn moved(self, row: usize, col: usize) -> Self {
        Self {
            rows: row + self.rows.start..row + self.rows.end,
            cols: col + self.cols.start..col + self.cols.end,
            ..self
        }
    }
}

/// A function that is called, on any thread, with patches that cover the output once. The patches may be cut differently
/// for each thread count.
pub type Epilogue<'a> = &'a (dyn Fn(Patch) + Sync);

/// `T` is the type of the sums, and `P` that of the packed right factor.
#[derive(Clone, Copy)]
pub struct Extras<'a, T, P = &'a [T]> {
    /// One value for each column, or channel, which is added to each row.
    pub bias: Option<&'a [T]>,
    /// The right factor or the filters, packed beforehand. Their own elements are then not read, and may be absent.
    /// Wherever `gains_from_packing` holds, this changes no bit of the result.
    pub packed: Option<P>,
    pub epilogue: Option<Epilogue<'a>>,
}

impl<T, P> Default for Extras<'_, T, P> {
    fn default() -> Self {
        Self { bias: None, packed: None, epilogue: None }
    }
}
