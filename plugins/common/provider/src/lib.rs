//! What the GPU providers share: programs, their plans for each set of sizes, a pool of memory, and the C interface.
//!
//! A provider implements [`Backend`], and exports the [`table`] for it.

mod abi;
mod backend;
mod cache;
mod context;
mod counters;
mod pool;
mod program;
mod registry;
mod routine;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use abi::{Answer, Datum, Function, table};
pub use backend::{Backend, Exchange, Memory, Place, Ticket};
pub use cache::Cache;
pub use counters::Counters;
pub use registry::Registry;

/// A panic is reported as an error of its own call, and must not fail all later ones.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
