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
    let divides = each.is_valid() && (&each * own).may_equal(heads);
    ensure!(divides, Value, "{heads} heads of queries cannot share {own} heads of keys");
    Ok(each)
}

/// Repeats each head of `x`, which is `(..., heads, length, width)`, for the heads of queries that share it.
pub(super) fn shared_by(x: &Tensor, heads: &Size) -> Result<Tensor> {
    let axis = x.axis(-3)?;
    if x.shape()[axis] == *heads { Ok(x.clone()) } else { x.repeat_each(axis, sharers(heads, &x.shape()[axis])?) }
}

/// Joins the heads that share keys into one long run of queries, so that a cache of keys is read once, in place.
pub(super) struct Runs {
    groups: Size,
    /// The number of heads in a group, and the number of queries of a head.
    run: [Size; 2],
}

impl Runs {
    pub fn new(query: &Tensor, key: &Tensor) -> Result<Self> {
        let groups = key.shape()[1].clone();
        Ok(Self { run: [sharers(&query.shape()[1], &groups)?, query.shape()[2].clone()], groups })
    }

    /// Joins the queries, or a mask that broadcasts to their heads and their length.
    pub fn joined(&self, x: &Tensor) -> Result<Tensor> {
        if self.run[0] == Size::ONE || x.shape()[1..3] == [Size::ONE; 2] {
            return Ok(x.clone());
        }
        let x = match x.shape()[1] == Size::ONE {
            true => x.unsqueeze(2)?,
            false => x
                .broadcast_to(x.shape().with(1, &self.groups * &self.run[0]))?
                .split_axis(1, &[self.groups.clone(), self.run[0].clone()])?,
        };
        x.broadcast_to(x.shape().spliced(2..4, &self.run))?.merge_axes(2..4)
    }

    /// Parts a result for joined queries into heads again.
    pub fn parted(&self, y: &Tensor) -> Result<Tensor> {
        if self.run[0] == Size::ONE { Ok(y.clone()) } else { y.split_axis(2, &self.run)?.merge_axes(1..3) }
    }
}

/// `x @ shared`, where several heads of `x` may share one head of the other factor.
pub(super) fn times_shared(x: &Tensor, shared: &Tensor) -> Result<Tensor> {
    let runs = Runs::new(x, shared)?;
    runs.parted(&runs.joined(x)?.matmul(shared)?)
}
