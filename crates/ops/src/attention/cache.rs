//! The cache in which a decoder keeps the keys or the values of earlier tokens.

use pelton_ir::Combine;

use crate::prelude::*;

/// Appends new keys or values, which are `(batch, heads, length, width)`, to the earlier ones if there are any.
pub fn after_past(past: Option<Tensor>, new: Tensor) -> Result<Tensor> {
    if let Some(past) = past { concat(&[past, new], 2) } else { Ok(new) }
}

/// Writes `new`, which is `(batch, heads, length, width)`, at its `places` in each row of the cache, and clears what
/// lies past the row's end. A cache grows to `total` positions, unless it is a buffer with room to spare.
pub fn write_cache(past: Option<Tensor>, new: &Tensor, places: &Tensor, ends: &Tensor, total: &Size) -> Result<Tensor> {
    let past = past.map_or_else(|| new.part(2, Size::ZERO, Size::ZERO), Ok)?;
    let [_, _, held, _] = past.sizes("the past")?;
    let room = held.maximum(total);
    let places = places.part(1, Size::ZERO, &new.shape()[2])?.check_indices(room.clone(), false)?;
    // What a buffer holds past a row's end may be anything, and no mask hides a NaN.
    let is_unused = arange(&room)?.ge(ends)?.unsqueeze(1)?.unsqueeze(3)?;
    let cache = past.pad_axis(2, Size::ZERO, room - held, 0.into())?;
    cache.put_along_axis(&places.unsqueeze(1)?.unsqueeze(3)?, new.into(), 2, Combine::Replace)?.unless(&is_unused, 0)
}
