//! Passes from graph to graph. They run once for a graph, whatever its sizes turn out to be.
//!
//! A pass looks at one graph and leaves its regions as they are; [`everywhere`] takes it into them.

#![forbid(unsafe_code)]

mod common;
mod constants;
mod dead_code;
mod fusion;
mod rewrite;
mod simplify;
mod tiled_updates;
mod uses;

pub use common::merge_common_nodes;
pub use constants::{Evaluator, fold_constants};
pub use dead_code::remove_dead_code;
pub use fusion::{LoopRules, fuse_loops};
pub use rewrite::{Rewriter, everywhere};
pub use simplify::simplify;
pub use tiled_updates::concatenate_updates;
pub use uses::Uses;
