use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pelton_runtime::sync::lock;

use crate::autograd::Edge;
use crate::view::Sharing;
use crate::{Handle, Tensor, watch};

/// What handles point to.
pub(crate) struct Slot {
    contents: Mutex<Contents>,
    /// By the clock in `watch`. Zero is older than any function that is running.
    pub born: u64,
}

pub(crate) struct Contents {
    pub value: Tensor,
    pub grad: Option<Handle>,
    /// Outlasts a pause in `requires_grad`, so that hooks do.
    pub leaf: Option<Edge>,
    pub is_state: bool,
    pub sharing: Sharing,
}

/// Views outlive their base. They keep its elements, but neither its tape nor its gradient.
impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        let Contents { value, sharing, .. } = self.contents.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Sharing::Base(family) = sharing
            && let Some(family) = family.upgrade()
            && !family.dissolve()
        {
            family.inherit(value.detach(), self.born);
        }
    }
}

/// Dropping a value can run a host's code, so old values are dropped after the lock is released.
impl Slot {
    #[inline]
    pub fn new(value: Tensor, born: u64) -> Arc<Self> {
        let contents = Contents { value, grad: None, leaf: None, is_state: false, sharing: Sharing::Alone };
        Arc::new(Self { contents: Mutex::new(contents), born })
    }

    #[inline]
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    pub fn try_contents(&self) -> Option<MutexGuard<'_, Contents>> {
        self.contents.try_lock().ok()
    }

    /// The value as seen by, and through, the watches that began before `time`. For a view, it may run operations.
    #[inline]
    pub fn read(self: &Arc<Self>, time: u64) -> Tensor {
        let value = self.contents().value.clone();
        let value = watch::read(self, value, time);
        if value.data.is_outdated() { self.refresh(&value, time) } else { value }
    }

    /// Gives new elements to a slot that is no view, and so to its views.
    pub fn write(self: &Arc<Self>, value: Tensor) {
        self.outdate_views();
        self.replace(value);
    }

    /// Changes this slot alone. That suits a value with the same elements, such as one with another place on the tape.
    pub fn replace(self: &Arc<Self>, value: Tensor) {
        if let Some(value) = watch::write(self, value) {
            let new = value.edge.clone();
            let old = std::mem::replace(&mut self.contents().value, value);
            // A retained gradient is that of the latest value.
            if old.edge.as_ref().is_some_and(|old| !old.is_leaf() && old.stop_delivering_to(self))
                && let Some(new) = new
            {
                new.deliver_to(self);
            }
        }
    }

    pub fn set_grad(&self, grad: Option<Handle>) {
        let old = std::mem::replace(&mut self.contents().grad, grad);
        drop(old);
    }
}
