//! A host callback holds up its stream. So what it asks for runs inline, and it cannot wait for that stream.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pelton_ir::{Result, TensorType, ensure};
use pelton_runtime::caller::Caller;
use pelton_runtime::{fork, scoped};

use crate::{Device, Host, Value};

/// A run that takes no longer was only queued at the wrong moment, and is not what Ctrl-C was meant for.
const SHORT_RUN: Duration = Duration::from_millis(50);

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
    scoped(&IS_RUNNING, false, work)
}

/// Runs code of the host's in the middle of a stream's work.
pub fn as_callback<R>(work: impl FnOnce() -> R) -> R {
    fork::away(|| scoped(&IS_RUNNING, true, work))
}

/// Marks the thread for as long as the host is called, and ends the long loops of a caller that has given up.
pub(crate) struct Marked<'a> {
    pub host: &'a dyn Host,
    pub caller: &'a Caller,
    pub began: Instant,
}

impl Host for Marked<'_> {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        self.caller.serve(|| as_callback(|| self.host.call(function, arguments, results)))
    }

    fn collective(&self, function: usize, device: &dyn Device, argument: Value, result: &TensorType) -> Result<Value> {
        self.caller.serve(|| as_callback(|| self.host.collective(function, device, argument, result)))
    }

    fn inner(&self) -> Option<&dyn Host> {
        Some(self.host)
    }

    fn may_repeat(&self) -> Result<()> {
        let is_unwanted = self.caller.has_given_up() && self.began.elapsed() > SHORT_RUN;
        ensure!(!is_unwanted, Runtime, "the compiled loop that computes this was interrupted");
        Ok(())
    }
}
