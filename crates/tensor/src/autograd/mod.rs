//! Reverse-mode differentiation. Operations leave nodes on a tape, and the engine walks them from the newest.

mod checkpoint;
mod engine;
mod node;
mod rules;

pub use checkpoint::checkpoint;
pub use engine::{Options, Root, backward, depends_on_more, gradients};
pub(crate) use node::Edge;
pub use node::{Hook, Pull, record_custom};
pub(crate) use rules::{has_rule, record};
