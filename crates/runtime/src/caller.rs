//! The thread on whose behalf work is done. Work that could go on for ever ends when that has lost interest.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// This counts the interruptions of all threads.
static INTERRUPTIONS: AtomicU64 = AtomicU64::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Thread {
    /// The number of its latest interruption.
    interrupted: AtomicU64,
    /// Whether it has ended, or is the one that ends the process. The exit then waits for its work.
    is_done: AtomicBool,
}

struct Own(Arc<Thread>);

impl Drop for Own {
    fn drop(&mut self) {
        self.0.is_done.store(true, Relaxed);
    }
}

thread_local! {
    static OWN: Own = Own(Arc::default());
    static SERVED: RefCell<Option<Caller>> = const { RefCell::new(None) };
}

/// A thread as it was when it asked for some work.
#[derive(Clone, Default)]
pub struct Caller {
    thread: Arc<Thread>,
    interruptions: u64,
}

impl Caller {
    /// This thread, or the one that it serves.
    pub fn current() -> Self {
        let own = |Own(thread): &Own| Self { thread: thread.clone(), interruptions: INTERRUPTIONS.load(Relaxed) };
        let served = SERVED.try_with(|served| served.borrow().clone()).ok().flatten();
        served.unwrap_or_else(|| OWN.try_with(own).unwrap_or_default())
    }

    /// Does `work` on behalf of this caller.
    pub fn serve<R>(&self, work: impl FnOnce() -> R) -> R {
        let old = SERVED.replace(Some(self.clone()));
        let _restore = crate::defer(|| SERVED.set(old));
        work()
    }

    /// Whether a wait of its has been interrupted since, or the process is ending without it. Once it has ended,
    /// any thread's interruption counts, since nothing else could stop its work.
    #[inline]
    pub fn has_given_up(&self) -> bool {
        let latest = if self.thread.is_done.load(Relaxed) { &INTERRUPTIONS } else { &self.thread.interrupted };
        latest.load(Relaxed) > self.interruptions || self.is_dismissed()
    }

    #[inline]
    pub(crate) fn is_dismissed(&self) -> bool {
        IS_EXITING.load(Relaxed) && !self.thread.is_done.load(Relaxed)
    }

    fn is_another(&self) -> bool {
        OWN.try_with(|own| !Arc::ptr_eq(&own.0, &self.thread)).unwrap_or(false)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.thread, &other.thread)
    }
}

pub(crate) fn is_serving() -> bool {
    SERVED.try_with(|served| served.borrow().as_ref().is_some_and(Caller::is_another)).unwrap_or(false)
}

pub(crate) fn note_interruption() {
    let _ = OWN.try_with(|own| own.0.interrupted.store(INTERRUPTIONS.fetch_add(1, Relaxed) + 1, Relaxed));
}

/// This thread ends the process, and all others that are still running give up.
pub(crate) fn dismiss_others() {
    OWN.with(|own| own.0.is_done.store(true, Relaxed));
    IS_EXITING.store(true, Relaxed);
}
