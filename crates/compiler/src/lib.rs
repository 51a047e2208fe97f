//! Passes from graph to graph. They run once for a graph, whatever its sizes turn out to be.
//!
//! A pass looks at one graph and leaves its regions as they are; [`everywhere`] takes it into them.

#![forbid(unsafe_code)]

mod dead_code;
mod rewrite;
mod uses;

pub use dead_code::remove_dead_code;
pub use rewrite::{Rewriter, everywhere};
pub use uses::Uses;
