//! Pelton's provider for GPUs: runs the generator's plans on wgpu, behind the C interface of plugins.

mod abi;
mod adapters;
mod batches;
mod cache;
mod context;
mod counters;
mod gpu;
mod options;
mod pipelines;
mod pool;
mod program;
mod routine;
mod transfer;
mod words;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic is reported as an error of its own call, and must not fail all later ones.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
