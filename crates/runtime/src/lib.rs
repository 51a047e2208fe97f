//! What a process has once: the thread pool, the allocator, the way to wait, and the fork gate.

pub mod file;
pub mod fork;
pub mod memory;
pub mod pool;
pub mod sync;

mod disjoint;
mod pages;

pub use disjoint::DisjointSlice;
