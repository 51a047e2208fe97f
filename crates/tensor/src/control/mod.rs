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
pub use self::scan::scan;
use crate::Tensor;
use crate::slot::Slot;
use crate::watch::{self, Readings};

/// Older slots, with what a region has put into them.
type Writes = Vec<(Arc<Slot>, Tensor)>;

/// Runs `work`, which sees `readings` in their slots, and keeps its writes from reaching older slots.
fn isolated<R>(readings: Readings, work: impl FnOnce() -> Result<R>) -> Result<(R, Writes)> {
    let (result, last) = watch::replay(readings, work);
    let last = last.into_iter().filter_map(|(slot, value)| Some((slot.upgrade()?, value)));
    Ok((result?, last.filter(|(slot, value)| !value.data.is(&slot.read(u64::MAX).data)).collect()))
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
