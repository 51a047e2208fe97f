//! Tracing code whose plain tensors never change, such as a model's weights when it is only run.
//!
//! What depends on such tensors alone is computed at once, and a large one becomes a hidden input, not a copy.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_device::Array;
use pelton_ir::{Op, TensorType};

use super::{is_active, with_session};
use crate::{Handle, Tensor};

/// A result may be this large, or so many times its operands.
const ALWAYS_BYTES: usize = 1 << 20;
const MOST_GROWTH: usize = 8;
/// Passes see the values of constants up to this size.
const LITERAL_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Folding {
    /// In bytes written, with a byte for every few multiply-adds. Zero outside [`folding`].
    budget: usize,
    /// By the address of the array, which the input's handle keeps alive.
    inputs: HashMap<usize, Tensor>,
    is_used: bool,
}

/// Runs `work`. In a trace, its operations on plain tensors are computed at once, until the budget is spent.
pub fn folding<R>(budget: usize, work: impl FnOnce() -> R) -> R {
    if !is_active() {
        return work();
    }
    let outer = with_session(|session| {
        session.folding.is_used = true;
        std::mem::replace(&mut session.folding.budget, budget)
    });
    let result = work();
    with_session(|session| session.folding.budget = outer);
    result
}

/// Whether to compute it now. If so, it has been charged to the budget.
pub(crate) fn folds(op: &Op, inputs: &[&Tensor]) -> bool {
    if inputs.iter().any(|input| input.is_traced()) || with_session(|session| session.folding.budget == 0) {
        return false;
    }
    let operands: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
    let Some(results) = op.infer(&operands).ok().filter(|_| op.symbolic_size().is_none()) else { return false };
    let bytes = |sum: usize, ty: &TensorType| sum.saturating_add(ty.known_bytes());
    let (read, written) = (operands.iter().copied().fold(0, bytes), results.iter().fold(0, bytes));
    if written > read.saturating_mul(MOST_GROWTH).max(ALWAYS_BYTES) {
        return false;
    }
    let cost = written.saturating_add(op.multiply_adds(&operands, &results[0]) / 16);
    with_session(|session| session.folding.budget.checked_sub(cost).map(|left| session.folding.budget = left).is_some())
}

/// The hidden input that stands for an array, if it should be one.
pub(super) fn as_input(array: &Arc<Array>) -> Option<Tensor> {
    if array.ty().known_bytes() <= LITERAL_BYTES || !with_session(|session| session.folding.is_used) {
        return None;
    }
    let (address, value) = (Arc::as_ptr(array).addr(), Tensor::from(array.clone()));
    let handle = Handle::new(value.clone());
    with_session(|session| {
        if !session.folding.inputs.contains_key(&address) {
            let position = session.add_stand_in(handle, &value, value.ty().clone());
            session.folding.inputs.insert(address, session.stand_ins[position].input.clone());
        }
        session.folding.inputs.get(&address).cloned()
    })
}
