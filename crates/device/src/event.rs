use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::{Condvar, Mutex, OnceLock};

use pelton_ir::{Result, ensure};
use pelton_runtime::fork::{ProcessLocal, generation};
use pelton_runtime::sync::{lock, wait_until};

use crate::callback;

/// Few threads ever wait, so all events share one condition variable and stay small.
static COMPLETION: ProcessLocal<(Mutex<()>, Condvar)> = ProcessLocal::new();

/// A value that some thread will provide, once.
pub struct Event<T = ()> {
    value: OnceLock<T>,
    awaited: AtomicBool,
    generation: u32,
}

impl<T: Send + Sync> Event<T> {
    #[inline]
    pub fn pending() -> Self {
        Self { value: OnceLock::new(), awaited: AtomicBool::new(false), generation: generation() }
    }

    #[inline]
    pub fn ready(value: T) -> Self {
        Self { value: value.into(), ..Self::pending() }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    #[inline]
    pub fn into_inner(self) -> Option<T> {
        self.value.into_inner()
    }

    /// The first value stays.
    pub fn complete(&self, value: T) {
        let _ = self.value.set(value);
        // With the fence in `wait`: either we see the waiter, or it sees the value.
        fence(SeqCst);
        if self.awaited.load(SeqCst) {
            let (mutex, completed) = COMPLETION.get();
            drop(lock(mutex));
            completed.notify_all();
        }
    }

    pub fn wait(&self) -> Result<&T> {
        loop {
            if let Some(value) = self.get() {
                return Ok(value);
            }
            ensure!(self.generation == generation(), Runtime, "this value was still being computed at a fork");
            callback::check_may_wait()?;
            self.awaited.store(true, SeqCst);
            fence(SeqCst);
            let (mutex, completed) = COMPLETION.get();
            wait_until(mutex, completed, |()| self.get().is_some())?;
        }
    }
}
