//! Tells whether some tensors still have the values that they had, without keeping those alive.

use std::sync::{Arc, Weak};

use pelton_device::Array;
use pyo3::prelude::*;

use crate::arguments::TensorArg;
use crate::error::Result;

#[pyclass(frozen, module = "pelton._core")]
pub struct ValueStamp(Vec<Weak<Array>>);

#[pymethods]
impl ValueStamp {
    #[new]
    fn new(tensors: Vec<TensorArg>) -> Result<Self> {
        Ok(Self(tensors.iter().map(|x| x.array().map(Arc::downgrade)).collect::<pelton_ir::Result<_>>()?))
    }

    /// Memory that another library may write counts as changed.
    fn holds(&self, tensors: Vec<TensorArg>) -> bool {
        let is_same = |(old, x): (&Weak<Array>, &TensorArg)| {
            x.array().is_ok_and(|now| std::ptr::eq(old.as_ptr(), Arc::as_ptr(now)) && !now.is_shared())
        };
        self.0.len() == tensors.len() && self.0.iter().zip(&tensors).all(is_same)
    }
}
