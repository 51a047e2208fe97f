//! Kernels as text. Sizes, strides and numbers are parameters of a launch, so the text depends on structure alone.
//!
//! Each kernel's body is written once, in the subset of WGSL that is also C++ after a short prelude. A `Dialect` supplies
//! the rest: types, arithmetic on single elements, and access to memory.

#![forbid(unsafe_code)]

pub mod cuda;
pub mod wgsl;

mod bodies;
mod dialect;
mod library;
mod support;
mod writer;

pub use writer::Array;
