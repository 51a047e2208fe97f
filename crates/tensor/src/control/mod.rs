//! Branches and loops that depend on values. Eagerly they are plain control flow, and in a trace they are regions.
//!
//! The functions may use any outer tensor and change outer handles, the random stream among them.

mod branch;
mod repetition;
mod scan;

use std::sync::Arc;

use pelton_ir::{DType, Result, Shape, Size, ensure};

pub use self::branch::cond;
pub use self::repetition::{collecting_loop, while_loop};
pub use self::scan::{Scan, scan};
use crate::autograd::Edge;
use crate::slot::Slot;
use crate::{Tensor, watch};

/// Older slots, with what a region has put into them.
type Writes = Vec<(Arc<Slot>, Tensor)>;

/// Runs `work`, and keeps its writes from reaching older slots.
fn isolated<R>(work: impl FnOnce() -> Result<R>) -> Result<(R, Writes)> {
    let (result, last) = watch::run(watch::Scope::Replay, Vec::new(), work);
    let (result, mut writes) = (result?, Writes::new());
    for (slot, value) in last.into_iter().filter_map(|(slot, value)| Some((slot.upgrade()?, value))) {
        match slot.link() {
            None => writes.extend((!value.data.is(&slot.read(u64::MAX).data)).then_some((slot, value))),
            // A view follows its base, whose elements are carried without the view's history.
            Some(link) => {
                let order = |value: &Tensor| value.edge.as_ref().map(Edge::order);
                ensure!(
                    link.owner().is_some() || order(&value) == order(&slot.read(u64::MAX)),
                    Unsupported,
                    "a branch or a loop's body cannot record a change of an outside result of detach(); clone() it"
                );
            }
        }
    }
    Ok((result, writes))
}

fn written<'a>(writes: &'a Writes, slot: &Arc<Slot>) -> Option<&'a Tensor> {
    writes.iter().find(|(known, _)| Arc::ptr_eq(known, slot)).map(|(_, value)| value)
}

fn as_flag(condition: &Tensor, operation: &str) -> Result<Tensor> {
    let shape = condition.shape();
    ensure!(
        shape.element_count() == Size::ONE,
        Value,
        "{operation}: the condition must have one element, not shape {shape}; reduce it with any() or all()"
    );
    condition.detach().astype(DType::Bool)?.reshape(Shape::default())
}

fn is_true(flag: &Tensor) -> Result<bool> {
    Ok(flag.item::<u8>()? != 0)
}
