//! One Python object for a gradient's handle, for as long as anybody holds it, so that `x.grad is x.grad`.
//!
//! The references are weak, so that they keep no memory alive. They have no callbacks, since Python would discard a
//! Ctrl-C that arrives in one, so dead ones are swept out as the table grows.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use pelton_runtime::sync::lock;
use pelton_tensor::Handle;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::arguments::Object;
use crate::tensor::PyTensor;

/// By [`Handle::id`], which no other handle can have while the object lives.
static OBJECTS: LazyLock<Mutex<HashMap<usize, Py<PyWeakrefReference>>>> = LazyLock::new(Mutex::default);

pub fn object_for(py: Python<'_>, handle: Handle) -> PyResult<Object<'_>> {
    let known = lock(&OBJECTS).get(&handle.id()).and_then(|reference| reference.bind(py).upgrade());
    if let Some(known) = known {
        return Ok(known);
    }
    let object = Bound::new(py, PyTensor(handle))?;
    remember(&object).map(|()| object.into_any())
}

pub fn remember(object: &Bound<'_, PyTensor>) -> PyResult<()> {
    let reference = PyWeakrefReference::new(object)?.unbind();
    let objects = &mut *lock(&OBJECTS);
    if objects.len() == objects.capacity() {
        objects.retain(|_, reference| reference.bind(object.py()).upgrade().is_some());
        objects.reserve(objects.len());
    }
    objects.insert(object.get().0.id(), reference);
    Ok(())
}
