//! Takes back what several backward passes have added to `grad`, for work that must count whole or not at all.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use pelton_ir::Result;
use pelton_runtime::sync::lock;

use crate::slot::Slot;
use crate::{Handle, Tensor, trace};

thread_local! {
    static KEPT: RefCell<Option<Journal>> = const { RefCell::new(None) };
}

/// A tensor, which the journal must not keep alive, and the gradient that it had.
type Entry = (Weak<Slot>, Option<Tensor>);

/// The gradients that tensors had before a pass first added to them, by the addresses of their slots.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<HashMap<usize, Entry>>>);

impl Journal {
    /// Notes what the backward passes of this thread change during `work`. Several threads may keep one journal.
    pub fn keep<R>(&self, work: impl FnOnce() -> R) -> R {
        let outer = KEPT.replace(Some(self.clone()));
        let _restore = pelton_runtime::defer(|| KEPT.set(outer));
        work()
    }

    pub fn roll_back(&self) -> Result<()> {
        let entries = std::mem::take(&mut *lock(&self.0));
        let mut alive = entries.into_values().filter_map(|(slot, grad)| Some((Handle::from(slot.upgrade()?), grad)));
        alive.try_for_each(|(owner, grad)| owner.set_grad(grad.map(Handle::new)))
    }
}

/// To be called before a pass adds to the gradient of `slot`.
pub(super) fn note(slot: &Arc<Slot>) {
    if let Some(journal) = KEPT.with_borrow(Option::clone).filter(|_| !trace::is_active()) {
        // Another thread notes the slot before it adds to it, so the first entry has the gradient from before both.
        let entry = (Arc::downgrade(slot), Handle::from(slot.clone()).grad().map(|grad| grad.get()));
        lock(&journal.0).entry(Arc::as_ptr(slot).addr()).or_insert(entry);
    }
}
