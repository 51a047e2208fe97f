//! Rotary position embedding, which turns pairs of features by angles that depend on the token's position.

use pelton_ir::Composite;

use crate::prelude::*;

/// Turns the first `2 * pairs` features of `x`, which is `(batch, heads, length, width)`. The tables are
/// `(batch, length, pairs)`. Interleaved pairs are neighbours, and the others lie `pairs` features apart.
pub fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor, is_interleaved: bool) -> Result<Tensor> {
    cos.sizes::<3>("the cosines")?;
    let dtype = x.dtype().widened();
    let [wide, cos, sin] = [x, cos, sin].map(|operand| operand.astype(dtype));
    Tensor::composite(Composite::Rotary { interleaved: is_interleaved }, &[&wide?, &cos?, &sin?])?[0].astype(x.dtype())
}
