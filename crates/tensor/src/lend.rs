//! Lending a tensor's memory to a library that may write it. Only the tensor, its base and their views may see such a
//! write: never a value on the tape, in a program, or in work that is still queued.

use std::sync::Arc;

use pelton_cpu::Loan;
use pelton_device::{Array, Buffer, DeviceHandle, Interop, Value};
use pelton_ir::{Result, ensure, error};

use crate::slot::Slot;
use crate::tensor::Data;
use crate::{Handle, Tensor, trace};

/// Memory that is on loan: a [`Loan`] of the host's, or a [`Value`] on a device.
pub trait Lent: Sized {
    /// The array's own memory. Unless that is shared already, the array must be private.
    fn in_place(array: &Array, buffer: &Arc<dyn Buffer>, is_private: bool) -> Result<Option<Self>>;

    fn of_copy(value: &Tensor) -> Result<Self>;

    /// A buffer that sees what is written.
    fn buffer(&self) -> Arc<dyn Buffer>;
}

impl Lent for Loan {
    fn in_place(array: &Array, buffer: &Arc<dyn Buffer>, is_private: bool) -> Result<Option<Self>> {
        ensure!(array.device().is_host(), Runtime, "a tensor on {} is not in the host's memory", array.device());
        Ok(Self::in_place(&**buffer, &Vec::from_iter(is_private.then_some(&**buffer))))
    }

    fn of_copy(value: &Tensor) -> Result<Self> {
        Self::of_copy(&*value.to_value()?.buffer)
    }

    fn buffer(&self) -> Arc<dyn Buffer> {
        self.buffer()
    }
}

impl Lent for Value {
    fn in_place(array: &Array, buffer: &Arc<dyn Buffer>, is_private: bool) -> Result<Option<Self>> {
        let value = Self { ty: array.ty().clone(), buffer: buffer.clone() };
        Ok(interop(array.device())?.share(&value, is_private)?.then_some(value))
    }

    fn of_copy(value: &Tensor) -> Result<Self> {
        let copy = value.detach().copy()?;
        let array = copy.array()?;
        Self::in_place(array, array.wait()?, true)?.ok_or_else(|| error!(Runtime, "{} lends no copy", array.device()))
    }

    fn buffer(&self) -> Arc<dyn Buffer> {
        self.buffer.clone()
    }
}

pub fn interop(device: &DeviceHandle) -> Result<&dyn Interop> {
    device.interop().ok_or_else(|| error!(Unsupported, "{device} has no memory that can be shared"))
}

impl Handle {
    /// Waits. If others hold the value, the tensor first moves to a copy of its own, and lends that.
    pub fn lend<L: Lent>(&self) -> Result<L> {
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
        let _whole: L = lend_with_views(base.target())?;
        self.get().wait()?;
        lend_with_views(own)
    }
}

fn lend_with_views<L: Lent>(slot: &Arc<Slot>) -> Result<L> {
    // They are taken again from whatever memory is lent.
    slot.outdate_views();
    if let Some(loan) = lend_in_place(slot)? {
        return Ok(loan);
    }
    // Queued work holds its operands, and for a moment its results.
    let device = slot.contents().value.device().clone();
    device.stream().run(|| Ok(()))?;
    if let Some(loan) = lend_in_place(slot)? {
        return Ok(loan);
    }
    let value = slot.read(u64::MAX);
    let loan = L::of_copy(&value)?;
    slot.outdate_views();
    let mut contents = slot.contents();
    if contents.value.data.is(&value.data) {
        contents.value.data = Data::Array(Array::ready(value.ty().clone(), device, loan.buffer()));
    }
    Ok(loan)
}

fn lend_in_place<L: Lent>(slot: &Slot) -> Result<Option<L>> {
    let Ok(array) = slot.contents().value.array().cloned() else { return Ok(None) };
    let Some(buffer) = array.buffer() else { return Ok(None) };
    // The slot and this function hold the array. A weak reference may be a cache's key.
    L::in_place(&array, buffer, is_held(&array, 2) && is_held(buffer, 1))
}

fn is_held<T: ?Sized>(item: &Arc<T>, times: usize) -> bool {
    Arc::strong_count(item) == times && Arc::weak_count(item) == 0
}
