//! What operations and programs share: the choice between running at once and queueing, and how work fails.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pelton_ir::{Error, Result, error};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::{lock, without_host};

use crate::{Array, Load, Ticket, callback, failure};

/// Waking the stream's thread and being woken by it costs tens of microseconds, so shorter work is done inline.
pub(crate) const INLINE_OPERATION_NANOSECONDS: usize = 250_000;
/// A program is most often waited for at once, so that its caller has nothing to gain from going on.
pub(crate) const INLINE_PROGRAM_NANOSECONDS: usize = 3_000_000;
/// A thread that is its own stream keeps the host's lock only for work that takes less than handing it over.
pub(crate) const LOCKED_NANOSECONDS: usize = 10_000;

thread_local!(static IS_OWN_STREAM: Cell<bool> = const { Cell::new(false) });

static BLOCKING: AtomicBool = AtomicBool::new(false);

/// In blocking mode all work finishes, or raises, before its call returns.
pub fn set_blocking(blocking: bool) {
    BLOCKING.store(blocking, Relaxed);
}

#[inline]
pub fn is_blocking() -> bool {
    BLOCKING.load(Relaxed)
}

/// Makes this thread a stream for the time of `work`: it runs all that it is given at once and in order, and lets the
/// host's other threads go on meanwhile.
pub fn as_own_stream<R>(work: impl FnOnce() -> R) -> R {
    pelton_runtime::scoped(&IS_OWN_STREAM, true, work)
}

/// Undoes [`as_own_stream`] for the time of `work`, whose operations are queued on their devices' streams again.
pub fn on_device_streams<R>(work: impl FnOnce() -> R) -> R {
    pelton_runtime::scoped(&IS_OWN_STREAM, false, work)
}

#[inline]
pub(crate) fn is_own_stream() -> bool {
    IS_OWN_STREAM.get()
}

#[inline]
pub(crate) fn runs_inline(is_short: bool, operands: &[Arc<Array>]) -> Result<bool> {
    match operands.iter().all(|operand| operand.is_ready()) {
        true => Ok(is_short || callback::is_running() || is_own_stream()),
        false => callback::check_may_wait().map(|()| is_own_stream()),
    }
}

/// Calls `install`, which makes pending results visible, and then runs or queues the work that completes them.
pub(crate) fn submit(
    ticket: Ticket,
    inline: bool,
    load: Load,
    install: impl FnOnce(),
    work: impl FnOnce() + Send + 'static,
) -> Result<()> {
    /// Once installed, results can become another thread's operands, so they must be queued first.
    static ORDER: ProcessLocal<Mutex<()>> = ProcessLocal::new();

    if inline {
        install();
        if is_own_stream() { without_host(move || (work(), drop(ticket)).0) } else { work() }
    } else {
        let ticket = ticket.started()?;
        let _in_order = lock(ORDER.get());
        install();
        ticket.submit(load, failure::as_awaited_as_now(work));
    }
    Ok(())
}

/// Turns a panic into an error.
#[inline]
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(from_panic(&*panic)))
}

fn from_panic(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    error!(Runtime, "internal error, please report it: {}", text.unwrap_or("a kernel panicked"))
}
