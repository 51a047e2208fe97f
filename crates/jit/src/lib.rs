//! Compiled functions. An [`Executable`] is a traced function that can be called again without its source.
//!
//! The tensor crate traces a function, and gives its graphs and its [`Boundary`](pelton_tensor::boundary::Boundary),
//! which says how the graph reads and changes the caller's tensors. This crate compiles those graphs for the devices
//! and sizes of each call, runs them, stores them as bytes, and splits them into the stages of a pipeline.

#![forbid(unsafe_code)]

mod backward;
mod bytes;
mod compiled;
mod executable;
mod homes;
mod staged;

pub use executable::{Call, Executable};
pub use pelton_tensor::boundary::{GradChange, Mismatch, Port, Source};
pub use staged::{Item, Staged};
