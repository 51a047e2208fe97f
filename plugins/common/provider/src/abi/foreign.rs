//! Handles, arrays, texts and failures as they cross the interface.

use std::any::Any;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pelton_abi::{self as abi, PeltonStatus};
use pelton_ir::{Error, ErrorKind, Result, error};
use pelton_planner::Checks;

use crate::Backend;
use crate::context::{Context, Tensor};
use crate::program::Program;

/// A table in a static.
pub struct Shared<T>(pub T);

// SAFETY: the tables never change, and point only at functions and other constants.
unsafe impl<T> Sync for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Shared<T> {}

/// One of the interface's opaque types, and what its pointers really point at.
pub trait Handle {
    type Value<B: Backend>: Send + Sync;
}

impl Handle for abi::PeltonDevice {
    type Value<B: Backend> = Arc<Context<B>>;
}

impl Handle for abi::PeltonInstance {
    type Value<B: Backend> = Arc<B::Options>;
}

/// A flag is a record, with the checks that fill it.
impl Handle for abi::PeltonBuffer {
    type Value<B: Backend> = (Tensor<B>, Option<Checks>);
}

impl Handle for abi::PeltonProgram {
    type Value<B: Backend> = (Program<B>, Arc<Context<B>>);
}

pub fn handle<B: Backend, H: Handle>(value: H::Value<B>) -> *mut H {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// The handle came from [`handle`], and is not released while the reference lives.
pub unsafe fn value<'a, B: Backend, H: Handle>(handle: *mut H) -> &'a H::Value<B> {
    // SAFETY: as the caller promises.
    unsafe { &*handle.cast() }
}

/// # Safety
/// The handle came from [`handle`], and is not used again.
pub unsafe fn release<B: Backend, H: Handle>(handle: *mut H) {
    // SAFETY: as the caller promises.
    let value = unsafe { Box::<H::Value<B>>::from_raw(handle.cast()) };
    quietly(|| drop(value));
}

/// # Safety
/// Unless there are none, so many items lie there while the slice lives.
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// # Safety
/// As for [`items`], and nothing else uses them meanwhile.
pub unsafe fn items_mut<'a, T>(first: *mut T, count: usize) -> &'a mut [T] {
    // SAFETY: as the caller promises.
    if count == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(first, count) } }
}

/// # Safety
/// The text ends with a zero.
pub unsafe fn read_text(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Room that Pelton has passed for a text.
pub struct Text<'a>(&'a mut [u8]);

impl Text<'_> {
    /// # Safety
    /// There are `PELTON_TEXT_BYTES` of room while the value lives.
    pub unsafe fn at(room: *mut c_char) -> Self {
        // SAFETY: as the caller promises.
        Self(unsafe { items_mut(room.cast(), abi::PELTON_TEXT_BYTES) })
    }

    /// Cuts it short if it must.
    pub fn write(self, text: &str) {
        let len = text.floor_char_boundary(self.0.len() - 1);
        self.0[..len].copy_from_slice(&text.as_bytes()[..len]);
        self.0[len] = 0;
    }

    /// Runs the body of a function, and writes here why it has failed or panicked.
    pub fn report(self, body: impl FnOnce() -> Result<()>) -> PeltonStatus {
        match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(bug(&*payload))) {
            Ok(()) => abi::PELTON_OK,
            Err(error) => {
                self.write(&error.to_string());
                status_of(error.kind())
            }
        }
    }
}

/// Runs the body of a function that cannot report a failure.
pub fn quietly<T: Default>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_default()
}

fn bug(payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    error!(Runtime, "the GPU provider or its driver broke down: {}", text.unwrap_or("no reason was given"))
}

fn status_of(kind: ErrorKind) -> PeltonStatus {
    match kind {
        ErrorKind::Value | ErrorKind::DType | ErrorKind::Axis | ErrorKind::Overflow => abi::PELTON_INVALID_VALUE,
        ErrorKind::Index => abi::PELTON_OUT_OF_RANGE,
        ErrorKind::ZeroDivision => abi::PELTON_DIVISION_BY_ZERO,
        ErrorKind::Memory => abi::PELTON_OUT_OF_MEMORY,
        ErrorKind::Unsupported => abi::PELTON_UNSUPPORTED,
        ErrorKind::Runtime => abi::PELTON_FAILED,
    }
}
