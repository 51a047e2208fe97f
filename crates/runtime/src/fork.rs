//! Surviving `fork` and exit: a gate that lets queued work finish first, and state that a child makes anew.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::caller::{self, Caller};
use crate::sync::{Interrupt, POLL_INTERVAL, lock, wait_checking, wait_until};

/// Work in the host's own code may be waiting for the thread that closes the gate, so it is given only so long.
const PATIENCE: Duration = Duration::from_secs(1);

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the first process and this one.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

#[cfg(unix)]
fn count_forks() {
    extern "C" fn before() {
        crate::memory::hold_lock(true);
    }
    extern "C" fn in_parent() {
        crate::memory::hold_lock(false);
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
        crate::memory::hold_lock(false);
    }
    static REGISTERED: std::sync::Once = std::sync::Once::new();
    // SAFETY: the child's handler only changes atomics, which is allowed in a child of a threaded process.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

#[cfg(not(unix))]
fn count_forks() {}

/// A value of which each process has its own, made on first use.
///
/// A child abandons its parent's without dropping it: its locks may be held by threads that no longer exist.
pub struct ProcessLocal<T> {
    current: AtomicPtr<(u32, T)>,
    owns: PhantomData<T>,
}

impl<T: Default> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), owns: PhantomData }
    }

    #[inline]
    pub fn get(&self) -> &T {
        let seen = self.current.load(Ordering::Acquire);
        // SAFETY: a published pointer comes from a `Box` that only `drop` frees.
        match unsafe { seen.as_ref() } {
            Some((born, value)) if *born == generation() => value,
            _ => self.replace(seen),
        }
    }

    #[cold]
    fn replace(&self, stale: *mut (u32, T)) -> &T {
        count_forks();
        let fresh = Box::into_raw(Box::new((generation(), T::default())));
        if self.current.compare_exchange(stale, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread won the race, so `fresh` was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self.get()
    }
}

impl<T: Default> Default for ProcessLocal<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: the pointer is null or comes from a `Box`, and `&mut self` rules out borrowers.
        unsafe {
            if current.as_ref().is_some_and(|(born, _)| *born == generation()) {
                drop(Box::from_raw(current));
            }
        }
    }
}

#[derive(Default)]
struct Gate {
    state: Mutex<GateState>,
    changed: Condvar,
}

#[derive(Default)]
struct GateState {
    forks_waiting: usize,
    passes: usize,
    /// How many passes have been given back.
    progress: u64,
    /// For whom each thread works that is [`away`].
    away: Vec<Caller>,
}

static GATE: ProcessLocal<Gate> = ProcessLocal::new();

/// Held by work that runs on another thread, from before it is queued until it has finished.
pub struct Pass(&'static Gate);

impl Pass {
    /// Waits while a fork is being prepared.
    pub fn acquire() -> Result<Self, Interrupt> {
        let gate = GATE.get();
        loop {
            let mut state = lock(&gate.state);
            if state.forks_waiting == 0 {
                state.passes += 1;
                return Ok(Self(gate));
            }
            drop(state);
            wait_until(&gate.state, &gate.changed, |state| state.forks_waiting == 0)?;
        }
    }

    /// For work that is part of running work, which a fork is waiting for anyway.
    pub fn nested() -> Self {
        lock(&GATE.get().state).passes += 1;
        Self(GATE.get())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.passes -= 1;
        state.progress += 1;
        if state.passes == 0 && state.forks_waiting > 0 {
            self.0.changed.notify_all();
        }
    }
}

thread_local!(static IS_AWAY: Cell<bool> = const { Cell::new(false) });

/// Runs the part of some work that depends on the host's code or on other processes, and so may never end.
pub fn away<R>(work: impl FnOnce() -> R) -> R {
    let (gate, caller) = (GATE.get(), Caller::current());
    lock(&gate.state).away.push(caller.clone());
    let _return = crate::defer(|| {
        let away = &mut lock(&gate.state).away;
        away.iter().position(|known| known.is(&caller)).map(|at| away.swap_remove(at));
    });
    crate::scoped(&IS_AWAY, true, work)
}

/// Stops new work, and waits for the rest unless that is stuck. The parent calls [`open_gate`] after the fork, even if
/// this fails; the child has an open gate of its own.
pub fn close_gate() -> Result<(), Interrupt> {
    lock(&GATE.get().state).forks_waiting += 1;
    drain(|state| !state.away.is_empty()).map(drop)
}

/// The same for the end of the process, which waits for all work but that of the threads that are still running. Tells
/// whether no work is left.
pub fn close_gate_to_exit() -> Result<bool, Interrupt> {
    lock(&GATE.get().state).forks_waiting += 1;
    let deadline = Instant::now() + PATIENCE;
    let is_over = |state: &mut GateState| state.passes == 0 || Instant::now() > deadline;
    wait_checking(&GATE.get().state, &GATE.get().changed, POLL_INTERVAL, is_over)?;
    caller::dismiss_others();
    drain(|state| state.away.iter().any(Caller::is_dismissed))
}

fn drain(may_be_stuck: fn(&GateState) -> bool) -> Result<bool, Interrupt> {
    let gate = GATE.get();
    // The work that this thread is in the middle of will not end.
    let patience = if IS_AWAY.get() { Duration::ZERO } else { PATIENCE };
    let latest = Mutex::new((lock(&gate.state).progress, Instant::now()));
    wait_checking(&gate.state, &gate.changed, POLL_INTERVAL, |state| {
        let mut latest = lock(&latest);
        if latest.0 != state.progress || !may_be_stuck(state) {
            *latest = (state.progress, Instant::now());
        }
        state.passes == 0 || (may_be_stuck(state) && latest.1.elapsed() >= patience)
    })?;
    Ok(lock(&gate.state).passes == 0)
}

pub fn open_gate() {
    let gate = GATE.get();
    let mut state = lock(&gate.state);
    state.forks_waiting = state.forks_waiting.saturating_sub(1);
    gate.changed.notify_all();
}
