//! Lending a tensor's memory to a library that may write it. Only the tensor, its base and their views may see such a
//! write: never a value on the tape, in a program, or in work that is still queued.

use std::sync::Arc;

use pelton_cpu::Loan;
use pelton_device::{Array, Buffer};
use pelton_ir::{Result, ensure};

use crate::slot::Slot;
use crate::tensor::Data;
use crate::{Handle, trace};

impl Handle {
    /// Waits. If others hold the value, the tensor first moves to a copy of its own, and lends that.
    pub fn lend(&self) -> Result<Loan> {
        let device = self.get().array()?.device().clone();
        ensure!(device.is_host(), Runtime, "a tensor on {device} has no memory that can be lent");
        ensure!(!trace::is_active(), Runtime, "a tensor's memory cannot be lent while a function is traced");
        self.get().wait()?;
        let own = self.target();
        let Some(link) = own.link_if_shared().filter(|link| !link.layout.repeats_elements()) else {
            return lend_with_views(own);
        };
        // The view is taken again from memory that only its family holds, and in which a reshape copies nothing.
        let base = Self::from(link.family.base());
        base.make_contiguous()?;
        base.get().wait()?;
        let _whole = lend_with_views(base.target())?;
        self.get().wait()?;
        lend_with_views(own)
    }
}

fn lend_with_views(slot: &Arc<Slot>) -> Result<Loan> {
    // They are taken again from whatever memory is lent.
    slot.outdate_views();
    if let Some(loan) = lend_in_place(slot) {
        return Ok(loan);
    }
    // Queued work holds its operands, and for a moment its results.
    let device = slot.contents().value.device().clone();
    device.stream().run(|| Ok(()))?;
    if let Some(loan) = lend_in_place(slot) {
        return Ok(loan);
    }
    let value = slot.read(u64::MAX);
    let loan = Loan::of_copy(&**value.array()?.wait()?)?;
    slot.outdate_views();
    let mut contents = slot.contents();
    if contents.value.data.is(&value.data) {
        contents.value.data = Data::Array(Array::ready(value.ty().clone(), device, loan.buffer()));
    }
    Ok(loan)
}

fn lend_in_place(slot: &Slot) -> Option<Loan> {
    let array = slot.contents().value.array().ok()?.clone();
    let buffer = array.buffer()?;
    // The slot and this function hold the array. A weak reference may be a cache's key.
    let is_private = is_held(&array, 2) && is_held(buffer, 1);
    Loan::in_place(&**buffer, &Vec::from_iter(is_private.then_some(&**buffer as &dyn Buffer)))
}

fn is_held<T: ?Sized>(item: &Arc<T>, times: usize) -> bool {
    Arc::strong_count(item) == times && Arc::weak_count(item) == 0
}
