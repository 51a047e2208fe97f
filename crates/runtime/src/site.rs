//! Where work comes from: a line of the user's program, or a node of a model.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

pub type Site = Arc<str>;

static HOOK: OnceLock<fn() -> Option<Site>> = OnceLock::new();

thread_local! {
    static ENTERED: RefCell<Option<Site>> = const { RefCell::new(None) };
    static STARTED_AT: RefCell<Option<Site>> = const { RefCell::new(None) };
}

/// `hook` finds the user's line. That takes microseconds, so it is asked only where the answer may be needed.
pub fn set_hook(hook: fn() -> Option<Site>) {
    let _ = HOOK.set(hook);
}

/// The site that this thread has entered, or else the user's line.
pub fn current() -> Option<Site> {
    entered().or_else(|| HOOK.get()?()).or_else(|| STARTED_AT.try_with(|site| site.borrow().clone()).ok()?)
}

/// For a thread that may run no line of the user's: the one that it was started for.
pub fn set_start(site: Option<Site>) {
    STARTED_AT.set(site);
}

pub(crate) fn entered() -> Option<Site> {
    ENTERED.try_with(|entered| entered.borrow().clone()).ok()?
}

/// What this thread does comes from `site`, until the guard is dropped.
#[must_use]
pub fn enter(site: Site) -> Entered {
    Entered(ENTERED.replace(Some(site)))
}

/// For the user's own code, which has its own lines whoever calls it.
#[must_use]
pub fn leave() -> Entered {
    Entered(ENTERED.take())
}

pub struct Entered(Option<Site>);

impl Drop for Entered {
    fn drop(&mut self) {
        ENTERED.set(self.0.take());
    }
}
