//! Repeating elements, and shifting them round.

use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(repeat(x, count, axis)),
    operation!(repeat_by(x, counts, axis)),
    operation!(roll(x, steps, axis)),
    operation!(tile(x, counts)).aten("repeat"),
];

/// Repeats each axis as a whole, and each position along it, by the pair of counts that `counts` gives for that axis.
fn spread_out(x: &Tensor, counts: impl Fn(usize) -> [Size; 2]) -> Result<Tensor> {
    let (mut before, mut after, mut shape) = (Vec::new(), Vec::new(), Vec::new());
    for (axis, len) in x.shape().iter().enumerate() {
        let [whole, each] = counts(axis);
        shape.push(&whole * len * &each);
        // Without the factors of 1, the steps stay within the limit on dimensions.
        for (old, new) in [(Size::ONE, whole), (len.clone(), len.clone()), (Size::ONE, each)] {
            if new != Size::ONE {
                before.push(old);
                after.push(new);
            }
        }
    }
    x.reshape(&before[..])?.broadcast_to(after[..].into())?.copy()?.reshape(&shape[..])
}

/// Repeats the whole of `x`, so many times along each of its last axes.
pub fn tile(x: &Tensor, counts: &[Size]) -> Result<Tensor> {
    let x = x.with_rank(counts.len())?;
    let count = |axis: usize| (axis + counts.len()).checked_sub(x.rank()).map_or(Size::ONE, |at| counts[at].clone());
    spread_out(&x, |axis| [count(axis), Size::ONE])
}

/// Repeats each position along an axis `count` times in a row.
pub fn repeat(x: &Tensor, count: &Size, axis: usize) -> Result<Tensor> {
    spread_out(x, |each| [Size::ONE, if each == axis { count.clone() } else { Size::ONE }])
}

/// Repeats each position along an axis by its own count. The result's length depends on data.
pub fn repeat_by(x: &Tensor, counts: &Tensor, axis: usize) -> Result<Tensor> {
    let counts = counts.astype(DType::I64)?.broadcast_to([&x.shape()[axis]].into())?;
    let ends = counts.scan(Reduction::Sum, 0)?;
    let is_sound = counts.lt(0)?.or(ends.lt(0)?)?.sum_all()?.eq(0)?;
    let problem = "repeat: the counts must not be negative, and their sum must fit in int64";
    let total = counts.sum_all()?.require(&is_sound, problem)?.to_size()?;
    x.take(&ends.search_sorted(arange(total)?.into(), true)?, axis)
}

/// Shifts elements along an axis, and brings those that leave at one end in at the other.
pub fn roll(x: &Tensor, steps: &Size, axis: usize) -> Result<Tensor> {
    let len = &x.shape()[axis];
    let (Some(len), Some(steps)) = (len.constant(), steps.constant()) else {
        return x.take(&arange(len)?.sub(steps.clone())?.rem(len.maximum(&Size::ONE))?, axis);
    };
    let cut = len - steps.rem_euclid(len.max(1));
    concat(&[x.range(axis, Some(cut), None)?, x.range(axis, None, Some(cut))?], axis as i64)
}
