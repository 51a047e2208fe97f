//! Waiting, done in one place so that the host language can release its lock and deliver signals.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::caller::{is_serving, note_interruption};
use crate::profile::{self, Category, Details};

/// Why the host ended a wait early: its own exception, to be handed back unchanged.
pub type Interrupt = Arc<dyn std::error::Error + Send + Sync>;

/// Calls its argument, which blocks for a short while, until that returns true or the host wants to stop.
pub type WaitHook = fn(&(dyn Fn() -> bool + Sync)) -> Result<(), Interrupt>;

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(25);

static WAIT_HOOK: OnceLock<WaitHook> = OnceLock::new();

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
    static IS_UNINTERRUPTED: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as one of ours, whose waits never enter the host.
pub fn become_worker() {
    IS_WORKER.set(true);
}

/// Routes every later wait through `hook`. The first hook stays.
pub fn set_wait_hook(hook: WaitHook) {
    let _ = WAIT_HOOK.set(hook);
}

/// Runs short work that must not stop halfway. The host delivers no signal during its waits, but only afterwards.
pub fn uninterrupted<R>(work: impl FnOnce() -> R) -> R {
    crate::scoped(&IS_UNINTERRUPTED, true, work)
}

/// Whether this thread is in [`uninterrupted`], and so should not begin a wait that it can do without.
#[inline]
pub fn is_uninterrupted() -> bool {
    IS_UNINTERRUPTED.get()
}

/// Blocks until `done` holds for the value in `mutex`. Whoever makes it hold must notify `changed`.
pub fn wait_until<T: Send>(
    mutex: &Mutex<T>,
    changed: &Condvar,
    done: impl Fn(&mut T) -> bool + Sync,
) -> Result<(), Interrupt> {
    // No signal comes to a thread that works for another, so it can sleep soundly.
    let interval = if IS_WORKER.get() || is_serving() { Duration::from_secs(3600) } else { POLL_INTERVAL };
    wait_checking(mutex, changed, interval, done)
}

/// The same, and `done` is also asked after each `interval`.
pub(crate) fn wait_checking<T: Send>(
    mutex: &Mutex<T>,
    changed: &Condvar,
    interval: Duration,
    done: impl Fn(&mut T) -> bool + Sync,
) -> Result<(), Interrupt> {
    if done(&mut lock(mutex)) {
        return Ok(());
    }
    let _span = profile::span(Category::Wait, || Details::named("wait"));
    let step = || {
        let waited = changed.wait_timeout_while(lock(mutex), interval, |value| !done(value));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    };
    match WAIT_HOOK.get().filter(|_| !IS_WORKER.get()) {
        Some(hook) if !is_uninterrupted() => hook(&step).inspect_err(|_| note_interruption()),
        _ => {
            without_host(|| while !step() {});
            Ok(())
        }
    }
}

/// Lets the host run its other threads for as long as `work` takes.
pub fn without_host<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    let Some(hook) = WAIT_HOOK.get().filter(|_| !IS_WORKER.get()) else { return work() };
    let cell = Mutex::new((Some(work), None));
    // A hook is interrupted only between steps, and this is one.
    let _ = hook(&|| {
        let (work, result) = &mut *lock(&cell);
        *result = work.take().map(|work| work());
        true
    });
    lock(&cell).1.take().expect("the hook has called its argument")
}

/// For a long computation that never waits: now and then, lets the host run its other threads and deliver signals.
pub fn poll() -> Result<(), Interrupt> {
    thread_local!(static LAST: Cell<Instant> = Cell::new(Instant::now()));
    let is_due = || !IS_WORKER.get() && !is_uninterrupted() && LAST.get().elapsed() >= POLL_INTERVAL;
    let Some(hook) = WAIT_HOOK.get().filter(|_| is_due()) else { return Ok(()) };
    let has_paused = AtomicBool::new(false);
    let outcome = hook(&|| has_paused.swap(true, Relaxed)).inspect_err(|_| note_interruption());
    LAST.set(Instant::now());
    outcome
}

/// Locks without regard to poisoning: a panic becomes an error for one call, and must not wedge the process.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
