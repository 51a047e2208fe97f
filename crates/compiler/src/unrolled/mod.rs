//! Merges the thin products that an unrolled loop makes with one weight, since one tall product runs faster.

mod accumulations;
mod projections;

pub use accumulations::merge_accumulations;
use pelton_ir::Size;
pub use projections::merge_projections;

const FEWEST_MERGED: usize = 3;
/// What a lone symbol is taken for. It is most likely a batch size, while a product of symbols counts tokens or pixels.
const LIKELY_BATCH: i64 = 32;

fn likely_rows(rows: &Size) -> Option<i64> {
    rows.constant().or_else(|| rows.as_symbol().map(|_| LIKELY_BATCH))
}
