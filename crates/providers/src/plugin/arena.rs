//! The memory behind the pointers in the structs that a plugin is given.

use std::any::Any;
use std::ffi::{CString, c_char};

use pelton_ir::{Result, error};

/// Each pointer that an arena gives is valid until the arena is dropped.
#[derive(Default)]
pub(super) struct Arena(Vec<Box<dyn Any>>);

impl Arena {
    pub fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let first = items.as_ptr();
        self.0.push(Box::new(items));
        first
    }

    /// An array of pointers to the structs, which is how the ABI lists structs that may grow in later versions.
    pub fn list<T: 'static>(&mut self, items: Vec<T>) -> *const *const T {
        let (count, first) = (items.len(), self.array(items));
        self.array((0..count).map(|at| first.wrapping_add(at)).collect())
    }

    pub fn text(&mut self, text: &str) -> Result<*const c_char> {
        let text =
            CString::new(text).map_err(|_| error!(Value, "a plugin cannot take {text:?}, which has a zero byte"))?;
        Ok(self.array(text.into_bytes_with_nul()).cast())
    }
}
