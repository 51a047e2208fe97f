//! Python's objects that the tape holds, and showing them to the collector.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use pelton_tensor::{Handle, Tensor};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

/// While there is none, the collector has nothing to look for.
static COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct Held(pub Py<PyAny>);

impl Held {
    /// With a reference for [`note`]. Whatever may use the object must hold a strong one, or the hook or rule that does.
    pub fn new(object: Py<PyAny>) -> (Arc<Self>, Weak<Self>) {
        COUNT.fetch_add(1, Relaxed);
        let held = Arc::new(Self(object));
        (held.clone(), Arc::downgrade(&held))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}

/// `outputs` are those of the one step that holds it.
pub fn note(outputs: &[Tensor], held: Weak<Held>) {
    if let Some(output) = outputs.iter().find(|output| output.requires_grad()) {
        output.note_held(held);
    }
}

pub fn traverse(handle: &Handle, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
    if COUNT.load(Relaxed) == 0 {
        return Ok(());
    }
    handle.visit_owned(&mut |object| visit.call(object.downcast_ref::<Held>().map(|held| &held.0)))
}
