//! Determinants, by Gaussian elimination.

use std::ops::Range;

use pelton_ir::Extreme;

use crate::chunks::checkpointed;
use crate::prelude::*;

/// The determinant of each matrix in the last two axes.
pub fn determinant(x: &Tensor) -> Result<Tensor> {
    let [batch @ .., rows, columns] = x.shape().as_slice() else { bail!(Value, "shape {} is no matrix", x.shape()) };
    let is_square = trace::are_equal(std::slice::from_ref(rows), std::slice::from_ref(columns));
    ensure!(is_square, Value, "the matrices of shape {} are not square", x.shape());
    let matrices = x.merge_axes(0..batch.len())?;
    let ones = Tensor::full(TensorType::new(x.dtype(), &matrices.shape()[..1]), 1)?;
    eliminated(&[ones, matrices], 1..trace::specialize(rows)? + 1)?[0].reshape(batch)
}

/// Steps of Gaussian elimination, with the largest element of each column as the pivot. The state is the product of the
/// pivots and the matrices that are left, whose sizes go down through `lens`.
fn eliminated(state: &[Tensor], lens: Range<i64>) -> Result<Vec<Tensor>> {
    const MOST_TAPED: i64 = 16;
    let (mut product, mut rest) = (state[0].clone(), state[1].clone());
    // The tape would keep a matrix for each step. With a checkpoint around half of the steps, it keeps one per halving.
    if rest.requires_grad() && lens.end - lens.start > MOST_TAPED {
        let (start, middle, end) = (lens.start, (lens.start + lens.end) / 2, lens.end);
        let halfway = checkpointed(state, move |state| eliminated(state, middle..end))?;
        return eliminated(&halfway, start..middle);
    }
    for len in lens.rev() {
        let best = rest.part(2, Size::ZERO, Size::ONE)?.abs()?.arg_reduce(Extreme::Max, 1, true)?;
        let (row, others) = (rest.take_along_axis(&best, 1)?, arange(len - 1)?.add(1)?.along_axis(1, 3)?);
        let others = rest.take_along_axis(&others.unless(&others.eq(&best)?, 0)?, 1)?;
        let pivot = row.part(2, Size::ZERO, Size::ONE)?;
        product = product.mul(pivot.unless(&best.ne(0)?, pivot.neg()?)?.flat()?)?;
        let factors = others.part(2, Size::ZERO, Size::ONE)?.div(pivot.unless(&pivot.eq(0)?, 1)?)?;
        rest = others.sub(factors.mul(row)?)?.part(2, Size::ONE, len - 1)?;
    }
    Ok(vec![product, rest])
}
