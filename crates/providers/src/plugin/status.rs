//! Texts and failures as the ABI passes them.

use std::ffi::{CStr, c_char};

use pelton_abi::*;
use pelton_ir::{Error, ErrorKind, Result};

/// Lets `write` fill a text. One that is not terminated, or not UTF-8, is still read.
pub(super) fn with_text<R>(write: impl FnOnce(*mut c_char) -> R) -> (R, String) {
    let mut room = [0u8; PELTON_TEXT_BYTES];
    let result = write(room.as_mut_ptr().cast());
    let text = room.split(|&byte| byte == 0).next().unwrap_or_default();
    (result, String::from_utf8_lossy(text).into())
}

/// Calls a function that takes a `why`.
pub(super) fn checked(call: impl FnOnce(*mut c_char) -> PeltonStatus) -> Result<()> {
    let (status, why) = with_text(call);
    let kind = match status {
        PELTON_OK => return Ok(()),
        PELTON_INVALID_VALUE => ErrorKind::Value,
        PELTON_OUT_OF_RANGE => ErrorKind::Index,
        PELTON_DIVISION_BY_ZERO => ErrorKind::ZeroDivision,
        PELTON_OUT_OF_MEMORY => ErrorKind::Memory,
        PELTON_UNSUPPORTED => ErrorKind::Unsupported,
        _ => ErrorKind::Runtime,
    };
    Err(Error::new(kind, if why.is_empty() { format!("the plugin failed with status {status}") } else { why }))
}

/// # Safety
/// `text` is null, or ends with a zero.
pub(super) unsafe fn rust_text(text: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}
