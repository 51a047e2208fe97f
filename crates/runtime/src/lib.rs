//! What a process has once: the thread pool, the allocator, the way to wait, the fork gate and the profiler.

pub mod caller;
pub mod file;
pub mod fork;
pub mod memory;
pub mod pool;
pub mod profile;
pub mod site;
pub mod sync;

mod disjoint;
#[cfg(unix)]
mod headroom;
mod pages;
mod scoped;

pub use disjoint::DisjointSlice;
pub use scoped::{defer, scoped};
