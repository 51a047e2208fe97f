//! From a graph to the kernels that compute it, without touching a GPU.
//!
//! [`optimize`] runs once for a graph, and [`KernelPlan::new`] once for each layout of its inputs. Neither knows a shading
//! language. [`wgsl`] turns each kernel of a plan into text.

#![forbid(unsafe_code)]

pub mod expr;
pub mod kernel;
pub mod wgsl;

mod lower;
mod passes;
mod plan;
mod view;

pub use passes::optimize;
pub use plan::{Check, Command, KernelPlan};
pub use view::{Layout, StorageId, View, storage_bytes, word_bytes};
