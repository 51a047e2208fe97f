//! Pelton's provider for CUDA: runs the planner's kernels as CUDA C++, and its large products through a library.
//!
//! All that it asks of NVIDIA's software is the [`Driver`] trait, which the tests also implement without a GPU.

pub mod driver;
pub mod libraries;
pub mod nvrtc;

mod backend;
mod kernels;
mod ranks;
mod sequence;
mod timeline;
mod transfer;

pub use backend::Cuda;
pub use driver::Driver;
