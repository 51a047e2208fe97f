use std::sync::{Arc, Mutex, MutexGuard, Weak};

use pelton_runtime::sync::lock;

use crate::autograd::Edge;
use crate::{Handle, Tensor, watch};

/// What handles point to.
pub(crate) struct Slot {
    contents: Mutex<Contents>,
    /// For a view: the slot that it was taken from, and the oldest living one behind that.
    pub bases: [Weak<Slot>; 2],
    /// By the clock in `watch`. Zero is older than any function that is running.
    pub born: u64,
}

pub(crate) struct Contents {
    pub value: Tensor,
    pub grad: Option<Handle>,
    /// Outlasts a pause in `requires_grad`, so that hooks do.
    pub leaf: Option<Edge>,
    pub is_state: bool,
}

/// Dropping a value can run a host's code, so old values are dropped after the lock is released.
impl Slot {
    #[inline]
    pub fn new(value: Tensor, bases: [Weak<Self>; 2], born: u64) -> Arc<Self> {
        Arc::new(Self {
            contents: Mutex::new(Contents { value, grad: None, leaf: None, is_state: false }),
            bases,
            born,
        })
    }

    #[inline]
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    /// The value as seen by, and through, the watches that began before `time`.
    #[inline]
    pub fn read(self: &Arc<Self>, time: u64) -> Tensor {
        let value = self.contents().value.clone();
        watch::read(self, value, time)
    }

    pub fn write(self: &Arc<Self>, value: Tensor) {
        if let Some(value) = watch::write(self, value) {
            let old = std::mem::replace(&mut self.contents().value, value);
            drop(old);
        }
    }

    pub fn set_grad(&self, grad: Option<Handle>) {
        let old = std::mem::replace(&mut self.contents().grad, grad);
        drop(old);
    }
}
