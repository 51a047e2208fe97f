//! Large matrix products, for the device's library. A small one gains more from running its epilogue in the same kernel.

use pelton_ir::{DType, Result};

use super::Planner;
use super::product::THIN;
use crate::expr::{Expr, Term};
use crate::kernel::{Gemm, Map};
use crate::{Command, Layout, View, Work, count};

/// The library has tensor cores for half precision, and so wins on products that are so many times smaller.
const HALF_ADVANTAGE: usize = 64;
const MOST_BATCHES: usize = u16::MAX as usize;
/// Of a bias, in bytes.
const ALIGNMENT: usize = 16;

impl Planner<'_> {
    /// The operands have all the axes of the batch.
    pub(super) fn suits_gemm(&self, [a, b]: [&View; 2], dtype: DType) -> bool {
        let batch = a.layout.rank() - 2;
        let (rows, columns) = (count(&a.dims()[..=batch]), b.dims()[batch + 1]);
        let work = a.layout.count().saturating_mul(columns * if dtype.is_half() { HALF_ADVANTAGE } else { 1 });
        dtype.is_float()
            && [a.dtype, b.dtype] == [dtype; 2]
            && self.target.least_gemm.is_some_and(|least| work >= least.max(1))
            && columns > THIN
            && if is_one_matrix(b) {
                rows > THIN
            } else {
                a.dims()[batch] > THIN && count(&a.dims()[..batch]) <= MOST_BATCHES
            }
    }

    pub(super) fn gemm(&mut self, [a, b]: [View; 2], bias: Option<&View>, epilogue: &Map) -> Result<()> {
        let axis = a.layout.rank() - 2;
        let (mut batch, mut rows) = (count(&a.dims()[..axis]), a.dims()[axis]);
        let (depth, columns) = (b.dims()[axis], b.dims()[axis + 1]);
        let b = if is_one_matrix(&b) {
            (batch, rows) = (1, batch * rows);
            b.select([axis, axis + 1])
        } else {
            b
        };
        let operands = [self.matrices(&a, [batch, rows, depth])?, self.matrices(&b, [batch, depth, columns])?];
        let is_plain = |bias: &View| {
            bias.dtype == a.dtype && bias.layout.is_row_major() && bias.bytes().start.is_multiple_of(ALIGNMENT)
        };
        let bias = match bias {
            Some(bias) if !is_plain(bias) => Some(self.compute(bias.dims(), &Expr::load(bias).cast(a.dtype))?),
            bias => bias.cloned(),
        };
        // If the epilogue keeps the sums as they are, they go straight there.
        let mut epilogue = epilogue.clone();
        let kept = epilogue.stores.iter().position(|store| matches!(store.value.term, Term::Total(_)));
        let sums =
            kept.map_or_else(|| self.allocate(a.dtype, &epilogue.dims), |at| Ok(epilogue.stores.remove(at).target))?;
        let target = sums.with(Layout::row_major(&[batch, rows, columns]));
        self.plan.steps.push(Command::Launch(Work::Gemm(Gemm { operands, bias, target })));
        self.map(epilogue.given(&[Expr::load(&sums.with(Layout::row_major(&epilogue.dims)))]));
        Ok(())
    }

    /// The operand with these dims, copied if the library cannot read it where it is.
    fn matrices(&mut self, x: &View, dims: [usize; 3]) -> Result<View> {
        let suits = |layout: &Layout| {
            let runs =
                |inner: usize, outer: usize| layout.strides[inner] == 1 && layout.strides[outer] >= dims[inner] as i64;
            layout.strides[0] >= 0 && (runs(2, 1) || runs(1, 2))
        };
        match x.layout.reshape(&dims).filter(suits) {
            Some(layout) => Ok(x.with(layout)),
            None => Ok(self.copy(x)?.with(Layout::row_major(&dims))),
        }
    }
}

fn is_one_matrix(x: &View) -> bool {
    x.layout.axes().take(x.layout.rank() - 2).all(|(len, stride)| len == 1 || stride == 0)
}
