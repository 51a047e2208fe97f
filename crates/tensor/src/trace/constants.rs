//! Traces code whose plain tensors never change, such as the weights of a model that is only run.
//!
//! An operation on such tensors alone is computed at once, if the compiler's [`Folder`] admits it. A large tensor
//! becomes a hidden input of the graph, so that the graph holds no copy of it.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_compiler::Folder;
use pelton_device::Array;
use pelton_ir::{Few, Op};

use super::{is_active, with_session};
use crate::{Handle, Tensor};

/// A tensor up to this size stays a literal of the graph, whose values the passes can see.
const LITERAL_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Folding {
    /// It admits nothing outside [`folding`].
    folder: Folder,
    /// The hidden inputs, by the address of their array. The input's handle keeps the array alive.
    inputs: HashMap<usize, Tensor>,
    /// Whether [`folding`] has been called in this trace.
    is_used: bool,
}

/// Runs `work`. In a trace, its operations on plain tensors are computed at once, until the budget is spent.
pub fn folding<R>(budget: usize, work: impl FnOnce() -> R) -> R {
    if !is_active() {
        return work();
    }
    let outer = with_session(|session| {
        session.folding.is_used = true;
        std::mem::replace(&mut session.folding.folder, Folder::new(budget))
    });
    let result = work();
    with_session(|session| session.folding.folder = outer);
    result
}

/// Whether to compute the operation now. If so, it has been charged to the budget.
pub(crate) fn folds(op: &Op, inputs: &[&Tensor]) -> bool {
    let operands: Option<Few<_>> = inputs.iter().map(|input| (!input.is_traced()).then(|| input.ty())).collect();
    operands.is_some_and(|operands| with_session(|session| session.folding.folder.admit(op, &operands).is_some()))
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
            let position = session.add_hidden_input(handle.target(), &value, &[]).ok()?;
            session.folding.inputs.insert(address, session.stand_ins[position].input.clone());
        }
        session.folding.inputs.get(&address).cloned()
    })
}
