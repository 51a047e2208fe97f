//! Max pooling, as reductions over a view of the windows.

use pelton_ir::CompareOp::{Eq, Ge, Lt};
use pelton_ir::{DType, Pooling, Reduction, Result, Scalar, UnaryOp};

use super::Planner;
use super::conv::margins;
use crate::expr::Expr;
use crate::kernel::identity_of;
use crate::{Layout, View};

/// The rank of a tap that is not a maximum.
const LOSER: i64 = i32::MAX as i64;

impl Planner<'_> {
    pub(super) fn max_pool(&mut self, x: &View, pooling: &Pooling, dims: &[usize]) -> Result<Vec<View>> {
        let space = &x.dims()[2..];
        let places = self.compute(space, &Expr::position(Layout::row_major(space)).cast(DType::I32))?;
        let places = self.windows(&places, pooling, dims, Scalar::Int(-1))?;
        let elements = self.windows(x, pooling, dims, identity_of(Reduction::Max, x.dtype))?;
        let (grid, taps) = (elements.dims(), &(dims.len()..elements.layout.rank()).collect::<Vec<_>>());
        let (element, place) = (Expr::load(&elements), Expr::load(&places));
        let maxima = self.allocate(x.dtype, dims)?;
        self.reduce_into(&maxima, grid, taps, Reduction::Max, &element)?;

        // The lowest rank wins. A maximum's is its place, and a NaN's the complement, so that the last NaN is first.
        let each_tap = maxima.layout.axes().chain(pooling.kernel.iter().map(|&len| (len, 0)));
        let is_maximum = element.is(Eq, Expr::load(&maxima.with(Layout::of_axes(0, each_tap)))) & place.is(Ge, 0);
        let rank = Expr::number(LOSER, DType::I32).unless(&is_maximum, &place);
        let rank = rank.unless(&element.is_nan(), place.unary(UnaryOp::Not));
        let ranks = self.allocate(DType::I32, dims)?;
        self.reduce_into(&ranks, grid, taps, Reduction::Min, &rank)?;
        let rank = Expr::load(&ranks);
        let winner = rank.unless(&rank.is(Lt, 0), rank.unary(UnaryOp::Not)).unless(&rank.is(Eq, LOSER), 0);
        Ok(vec![maxima, self.compute(dims, &winner.cast(DType::I64))?])
    }

    /// `(leading axes..., positions..., taps...)`, for a result with these dims.
    fn windows(&mut self, x: &View, pooling: &Pooling, dims: &[usize], padding: Scalar) -> Result<View> {
        let x = self.pad(x, &margins(&pooling.axes), padding)?;
        let leading = x.layout.rank() - pooling.axes.len();
        let space = || pooling.axes.iter().zip(&x.layout.strides[leading..]);
        let positions = space().zip(&dims[2..]).map(|((axis, stride), &len)| (len, stride * axis.stride as i64));
        let taps = space().zip(&pooling.kernel).map(|((axis, stride), &len)| (len, stride * axis.dilation as i64));
        Ok(x.with(Layout::of_axes(x.layout.offset, x.layout.axes().take(leading).chain(positions).chain(taps))))
    }
}
