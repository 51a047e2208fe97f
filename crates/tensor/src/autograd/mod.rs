//! Reverse-mode differentiation. Operations leave nodes on a tape, and the engine walks them from the newest.

mod checkpoint;
mod either;
mod engine;
mod gate;
mod journal;
mod node;
mod ownership;
mod part;
mod pending;
mod rules;
mod side_by_side;

pub use checkpoint::checkpoint;
pub(crate) use checkpoint::recompute;
pub use engine::{Options, Root, backward, depends_on_more, gradients};
pub(crate) use engine::{is_spent, lead_to_others};
pub use gate::{Combination, Combiner, combine_behind, disarm};
pub use journal::Journal;
pub(crate) use node::{Edge, record_between, record_move};
pub use node::{Hook, Pull, record_custom};
pub use ownership::Held;
pub(crate) use ownership::visit_owned;
pub(crate) use part::TapePart;
pub(crate) use rules::{has_rule, record};
pub use side_by_side::{Recorded, Runner, join};
