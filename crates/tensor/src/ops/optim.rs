use pelton_ir::{Composite, Result, ensure};
use smallvec::SmallVec;

use crate::{Handle, Tensor};

/// One step of [`Composite::Adam`] or [`Composite::Sgd`], in place and off the tape.
/// If it or one of its operands fails, all of `state` stays as it was.
pub fn update_state(optimizer: Composite, state: &[&Handle], grad: &Tensor, settings: &Tensor) -> Result<()> {
    ensure!(!state.is_empty(), Value, "{}: needs a weight to update", optimizer.name());
    let state: SmallVec<[_; 5]> = state.iter().map(|handle| handle.off_tape()).collect();
    Handle::update_all(&state.iter().collect::<SmallVec<[_; 5]>>(), true, &optimizer.into(), &[grad, settings], |_| {})
}
