//! Arranges the heads of attention. Several heads of queries may share one head of keys and values.

use crate::prelude::*;

/// From `(batch, length, heads * width)` to `(batch, heads, length, width)`, unless it is so already.
pub fn split_heads(x: &Tensor, heads: Option<usize>) -> Result<Tensor> {
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    let Some(heads @ 1..) = heads else { bail!(Value, "it needs the number of heads") };
    let [.., all] = x.sizes::<3>("an input")?;
    x.split_axis(2, &[heads.into(), all.floor_div(&heads.into())])?.swap_axes(1, 2)
}

/// From `(batch, heads, length, width)` to `(batch, length, heads * width)`.
pub fn join_heads(x: &Tensor) -> Result<Tensor> {
    x.swap_axes(1, 2)?.merge_axes(2..4)
}

/// The number of heads of queries that share each head of keys.
fn sharers(heads: &Size, own: &Size) -> Result<Size> {
    let each = heads.floor_div(own);
    let divides = each.is_valid() && trace::are_equal(&[&each * own], std::slice::from_ref(heads));
    ensure!(divides, Value, "{heads} heads of queries cannot share {own} heads of keys");
    Ok(each)
}

/// Repeats each head of `x`, which is `(..., heads, length, width)`, for the heads of queries that share it.
pub(super) fn shared_by(x: &Tensor, heads: &Size) -> Result<Tensor> {
    let axis = x.axis(-3)?;
    if x.shape()[axis] == *heads { Ok(x.clone()) } else { x.repeat_each(axis, sharers(heads, &x.shape()[axis])?) }
}

/// `x @ shared`, where several heads of `x` may share one head of the other factor. Those become one long run of rows,
/// so that the shared factor is read once, in place.
pub(super) fn times_shared(x: &Tensor, shared: &Tensor) -> Result<Tensor> {
    let groups = shared.shape()[1].clone();
    let run = [sharers(&x.shape()[1], &groups)?, x.shape()[2].clone()];
    if run[0] == Size::ONE {
        return x.matmul(shared);
    }
    let joined = x.split_axis(1, &[groups, run[0].clone()])?.merge_axes(2..4)?;
    joined.matmul(shared)?.split_axis(2, &run)?.merge_axes(1..3)
}
