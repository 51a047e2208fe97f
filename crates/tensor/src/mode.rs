//! How this thread's operations are recorded and computed.

use std::cell::Cell;

use pelton_ir::{DType, Result, ensure};

#[derive(Clone, Copy)]
pub struct Mode {
    pub grad: bool,
    pub autocast: Option<DType>,
}

thread_local!(static MODE: Cell<Mode> = const { Cell::new(Mode { grad: true, autocast: None }) });

#[inline]
pub fn is_grad_enabled() -> bool {
    MODE.get().grad
}

/// Turns recording on the tape on or off for this thread, and returns the former setting.
pub fn set_grad_enabled(grad: bool) -> bool {
    MODE.replace(Mode { grad, ..MODE.get() }).grad
}

/// The dtype in which products of float32 tensors are taken, if not their own.
#[inline]
pub fn autocast() -> Option<DType> {
    MODE.get().autocast
}

/// Sets this thread's dtype for products, and returns the former setting.
pub fn set_autocast(autocast: Option<DType>) -> Result<Option<DType>> {
    if let Some(dtype) = autocast {
        ensure!(dtype.is_half(), DType, "autocast: the dtype must be bfloat16 or float16, not {dtype}");
    }
    Ok(MODE.replace(Mode { autocast, ..MODE.get() }).autocast)
}

impl Mode {
    pub(crate) fn current() -> Self {
        MODE.get()
    }

    /// The mode holds until the guard is dropped.
    pub fn enter(self) -> impl Drop {
        let outer = MODE.replace(self);
        pelton_runtime::defer(move || MODE.set(outer))
    }
}
