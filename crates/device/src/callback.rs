//! A host callback holds up its stream. So what it asks for runs inline, and it cannot wait for that stream.

use std::cell::Cell;

use pelton_ir::{Result, TensorType, ensure};

use crate::{Host, Value};

thread_local!(static IS_RUNNING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is inside a host callback.
#[inline]
pub fn is_running() -> bool {
    IS_RUNNING.get()
}

pub(crate) fn check_may_wait() -> Result<()> {
    ensure!(
        !is_running(),
        Runtime,
        "a host callback cannot use a tensor that its own or later work computes; pass it as an argument instead"
    );
    Ok(())
}

/// Lets `work` wait even inside a callback. It must wait only for work that needs nothing of the callback's stream.
pub fn may_wait<R>(work: impl FnOnce() -> R) -> R {
    marked(false, work)
}

fn marked<R>(is_running: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_RUNNING.set(self.0);
        }
    }

    let _restore = Restore(IS_RUNNING.replace(is_running));
    work()
}

/// Marks the thread for as long as the host is called.
pub(crate) struct Marked<'a>(pub &'a dyn Host);

impl Host for Marked<'_> {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        marked(true, || self.0.call(function, arguments, results))
    }

    fn may_go_on(&self) -> Result<()> {
        self.0.may_go_on()
    }

    fn most_threads(&self) -> usize {
        self.0.most_threads()
    }
}
