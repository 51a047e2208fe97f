//! The cache in which a decoder keeps the keys or the values of earlier tokens.

use pelton_ir::Combine;

use crate::prelude::*;

/// Appends new keys or values, which are `(batch, heads, length, width)`, to the earlier ones if there are any.
pub fn after_past(past: Option<Tensor>, new: Tensor) -> Result<Tensor> {
    if let Some(past) = past { concat(&[past, new], 2) } else { Ok(new) }
}

/// Writes `new`, which is `(batch, heads, length, width)`, at its `places` in each row of the cache. A buffer with room
/// for `total` positions changes nowhere else, and so can be updated in place. Any other cache grows to that length,
/// and is cleared past each row's end.
pub fn write_cache(past: Option<Tensor>, new: &Tensor, places: &Tensor, ends: &Tensor, total: &Size) -> Result<Tensor> {
    let past = past.map_or_else(|| new.part(2, Size::ZERO, Size::ZERO), Ok)?;
    let [_, _, held, _] = past.sizes("the past")?;
    let write = |cache: Tensor| {
        let places = places.part(1, Size::ZERO, &new.shape()[2])?.check_indices(cache.shape()[2].clone(), false)?;
        cache.put_along_axis(&places.unsqueeze(1)?.unsqueeze(3)?, new.in_dtype_of(&cache)?.into(), 2, Combine::Replace)
    };
    if trace::decide(&(&held - total), trace::Relation::NotNegative) == Some(true) {
        return write(past);
    }
    let room = held.maximum(total);
    let cache = write(past.pad_axis(2, Size::ZERO, &room - held, 0.into())?)?;
    cache.unless(&arange(&room)?.ge(ends)?.unsqueeze(1)?.unsqueeze(3)?, 0)
}

/// One step of a cache that holds only the latest tokens of each row, in order. When it is full, it forgets all but the
/// window at once. Positions are `(batch, 1)`.
pub struct SlidingCache {
    capacity: Size,
    starts: Tensor,
    /// The position of each row's first token in the cache, before the step and after it.
    firsts: [Tensor; 2],
}

impl SlidingCache {
    /// There is none if `past` has room for all `total` tokens, since it then forgets nothing.
    pub fn of(past: &Tensor, window: i64, total: &Size, starts: &Tensor, ends: &Tensor) -> Result<Option<Self>> {
        let [_, _, held, _] = past.sizes("the past")?;
        if trace::decide(&(&held - total), trace::Relation::NotNegative) == Some(true) {
            return Ok(None);
        }
        let capacity = held.maximum(&total.minimum(&window.into()));
        let at_once = (&capacity - (window - 1)).maximum(&Size::ONE);
        let first = |count: &Tensor| {
            let excess = count.sub(capacity.clone())?.maximum(0)?;
            excess.add(&at_once - 1)?.floor_div(at_once.clone())?.mul(at_once.clone())
        };
        Ok(Some(Self { firsts: [first(starts)?, first(ends)?], starts: starts.clone(), capacity }))
    }

    /// Where a position lies in a staged cache.
    pub fn place(&self, position: &Tensor) -> Result<Tensor> {
        position.sub(&self.firsts[0])
    }

    /// The past followed by the new tokens, which is all that the step's queries may read.
    pub fn staged(&self, past: &Tensor, new: &Tensor) -> Result<Tensor> {
        let [_, _, len, _] = new.sizes("the new tokens")?;
        let (room, start) = (&self.capacity + &len, self.place(&self.starts)?);
        write_cache(Some(past.clone()), new, &start.add(arange(&len)?)?, &start.add(len)?, &room)
    }

    /// What the next step gets of a staged cache.
    pub fn evicted(&self, staged: &Tensor) -> Result<Tensor> {
        let places = self.place(&self.firsts[1])?.add(arange(&self.capacity)?)?.minimum(&staged.shape()[2] - 1)?;
        staged.take_along_axis(&places.unsqueeze(1)?.unsqueeze(3)?, 2)
    }
}
