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
    value: Value<T>,
    awaited: AtomicBool,
    generation: u32,
}

/// Filling a `OnceLock` takes two atomic operations, even one that no other thread has seen.
enum Value<T> {
    Given(T),
    Promised(OnceLock<T>),
}

impl<T: Send + Sync> Event<T> {
    #[inline]
    pub fn pending() -> Self {
        Self::new(Value::Promised(OnceLock::new()))
    }

    #[inline]
    pub fn ready(value: T) -> Self {
        Self::new(Value::Given(value))
    }

    #[inline]
    fn new(value: Value<T>) -> Self {
        Self { value, awaited: AtomicBool::new(false), generation: generation() }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        match &self.value {
            Value::Given(value) => Some(value),
            Value::Promised(cell) => cell.get(),
        }
    }

    #[inline]
    pub fn into_inner(self) -> Option<T> {
        match self.value {
            Value::Given(value) => Some(value),
            Value::Promised(cell) => cell.into_inner(),
        }
    }

    /// The first value stays.
    pub fn complete(&self, value: T) {
        let Value::Promised(cell) = &self.value else { return };
        let _ = cell.set(value);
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
