//! Changing a thread's setting for a while.

use std::cell::Cell;
use std::thread::LocalKey;

/// Runs `work` with `value` in the cell, and puts the old one back, also after a panic.
#[inline]
pub fn scoped<T, R>(cell: &'static LocalKey<Cell<T>>, value: T, work: impl FnOnce() -> R) -> R {
    let old = cell.replace(value);
    let _restore = defer(|| cell.set(old));
    work()
}

/// Calls `cleanup` when the result is dropped, which also happens on an early return and after a panic.
#[inline]
#[must_use]
pub fn defer(cleanup: impl FnOnce()) -> impl Drop {
    Deferred(Some(cleanup))
}

struct Deferred<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for Deferred<F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(cleanup) = self.0.take() {
            cleanup();
        }
    }
}
