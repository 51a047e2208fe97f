//! From a graph to the kernels that compute it, without touching a GPU or knowing its language.
//!
//! [`optimize`] runs once for a graph, and [`Plan::new`] once for each set of sizes and layouts of its inputs.

#![forbid(unsafe_code)]

pub mod expr;
pub mod kernel;

mod lower;
mod order;
mod passes;
mod plan;
mod slots;
mod view;

pub use passes::optimize;
pub use plan::{Access, Checks, Command, Input, Plan, Target, Work};
pub use slots::Slots;
pub use view::{Layout, StorageId, View, count, merge_axes, storage_bytes};
