//! The choice of how a product is summed.

use pelton_runtime::memory::ALIGNMENT;

use crate::formats::{commutes, is_term};
use crate::{Kernel, Matrix, Term, WORKSPACE_BYTES, WeightFormat};

/// The most terms that a tile sums before it goes back to memory.
const DEPTH: usize = 512;
/// With so few rows, each element of `B` is used too seldom to repay packing.
pub const FEW_ROWS: usize = 12;
/// Up to so many rows, packing `B` still takes a fair share of the time.
pub(crate) const MODEST_ROWS: usize = 96;
/// How many rows of a large unpacked `B` the hardware prefetcher follows side by side.
pub(crate) const STREAMS: usize = 16;
/// With more rows than this, packing `B` takes about a fortieth of a product's time or less.
const MANY_ROWS: usize = 512;
const FAR_BYTES: usize = 2048;
const L1_BYTES: usize = 32 << 10;

/// How a product is summed. It fixes the result's bits, however rows and columns are then shared among threads.
#[derive(Clone, Copy)]
pub(crate) enum Method {
    /// Dot products, for a thin result whose operands both run along the summed index.
    Dots,
    /// Tiles that sum `depth` terms at a time. If `pack`, each block of `B` is packed first.
    Tiles { depth: usize, pack: bool },
    /// Tiles for a few rows, against a large `B` that is read in place, some rows of it at a time.
    Streams { depth: usize },
    /// Each row of the result is a sum of multiples of the one or two rows of `B`.
    Multiples,
    /// Tiles for `(Bᵀ Aᵀ)ᵀ`, where transposing a small `A` and the result costs less than transposing `B`.
    TransposedTiles { depth: usize },
}

impl Method {
    /// Of `a`, only the shape and the strides matter.
    pub fn choose<F: WeightFormat>(kernel: &Kernel<F::Decoded>, a: Matrix<impl Copy>, b: Matrix<F>) -> Self {
        let (thinnest, k) = (if commutes::<F>() { a.rows.min(b.cols) } else { a.rows }, a.cols);
        if a.col_stride == 1 && b.row_stride == 1 && thinnest <= 4 && k >= 8 * thinnest.max(2) {
            return Self::Dots;
        }
        let (m, n, depth) = (a.rows, b.cols, depth_for(a));
        if b.col_stride != 1 {
            let saves_packing = kernel.padded(m).saturating_mul(k + 2 * n) < k.saturating_mul(n);
            // Tiles one vector wide run at half speed, which matters unless memory is slower still.
            let keeps_pace = m > kernel.lanes || k.saturating_mul(n) > WORKSPACE_BYTES / size_of::<F>();
            let may_transpose = commutes::<F>() && a.col_stride == 1 && b.row_stride == 1;
            let transpose = may_transpose && m <= MODEST_ROWS && saves_packing && keeps_pace;
            return if transpose { Self::TransposedTiles { depth } } else { Self::Tiles { depth, pack: true } };
        }
        if commutes::<F>() && k <= 2 && n >= 4 * kernel.panel_cols() {
            return Self::Multiples;
        }
        if m <= FEW_ROWS {
            let is_small = n <= kernel.panel_cols() || depth.saturating_mul(b.row_stride) <= L1_BYTES / size_of::<F>();
            // With more rows, the arithmetic leaves the memory more time, and each pass over the sums costs more.
            let streams = Self::Streams { depth: if m <= 2 { STREAMS } else { 2 * STREAMS } };
            return if is_small || k <= STREAMS { Self::Tiles { depth, pack: false } } else { streams };
        }
        let is_aligned = (b.data.as_ptr().addr() | b.row_stride.wrapping_mul(size_of::<F>())).is_multiple_of(ALIGNMENT);
        let is_crowded = b.row_stride.is_multiple_of(FAR_BYTES / size_of::<F>());
        let is_worth_it = is_far::<F>(b.row_stride) && (m > MODEST_ROWS || is_crowded);
        Self::Tiles { depth, pack: !is_aligned || is_worth_it || !is_term::<F>() }
    }
}

impl<T: Term> Kernel<T> {
    /// Whether the product would spend a fair share of its time on copying or transposing a factor, which a
    /// [`PackedWeight`](crate::PackedWeight) spares it. Where this holds, the packed `b` changes no bit of the result.
    pub fn gains_from_packing<F: WeightFormat<Decoded = T>>(&self, a: Matrix<impl Copy>, b: Matrix<F>) -> bool {
        let packs =
            matches!(Method::choose(self, a, b), Method::Tiles { pack: true, .. } | Method::TransposedTiles { .. });
        packs && (1..=MANY_ROWS).contains(&a.rows) && b.rows > 0 && b.cols > 1
    }

    /// Whether the product runs on tiles, which read a packed `b` at least as fast. Dot products read it as it lies.
    pub fn suits_packing<F: WeightFormat<Decoded = T>>(&self, a: Matrix<impl Copy>, b: Matrix<F>) -> bool {
        a.rows > 0 && b.rows > 0 && b.cols > 1 && !matches!(Method::choose(self, a, b), Method::Dots)
    }
}

/// How many terms a tile sums at a time.
pub(crate) fn depth_for<T>(a: Matrix<T>) -> usize {
    // A transposed `A` takes a cache line at each step, so fewer steps fit.
    let (k, most) = (a.cols, if a.row_stride == 1 { DEPTH / 4 } else { DEPTH });
    if k <= most { k } else { k.div_ceil(k.div_ceil(most)).next_multiple_of(16) }
}

/// Whether rows that are `stride` apart would crowd a few sets of the caches, and need a page each.
pub(crate) fn is_far<T>(stride: usize) -> bool {
    stride >= FAR_BYTES / size_of::<T>()
}
