//! Rotary position embedding, which turns pairs of features by angles that depend on the token's position.

use crate::prelude::*;

/// Turns the first `2 * pairs` features of `x`, which is `(batch, heads, length, width)`. The tables are
/// `(batch, length, pairs)`. Interleaved pairs are neighbours, and the others lie `pairs` features apart.
pub fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor, is_interleaved: bool) -> Result<Tensor> {
    let ([.., pairs], width) = (cos.sizes::<3>("the cosines")?, &x.shape()[3]);
    let (cos, sin, turned) = (cos.unsqueeze(1)?, sin.unsqueeze(1)?, &pairs * 2);
    let (sizes, axis) = if is_interleaved { ([pairs, 2usize.into()], 4) } else { ([2usize.into(), pairs], 3) };
    let halves = x.part(3, Size::ZERO, &turned)?.split_axis(3, &sizes)?;
    let (a, b) = (halves.at(axis, 0usize)?, halves.at(axis, 1usize)?);
    let halves = stack(&[a.mul(&cos)?.sub(b.mul(&sin)?)?, a.mul(&sin)?.add(b.mul(&cos)?)?], axis)?;
    let y = halves.merge_axes(3..5)?;
    if turned == *width { Ok(y) } else { concat(&[y, x.part(3, &turned, width - &turned)?], 3) }
}
