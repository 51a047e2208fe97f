use std::sync::Arc;

use pelton_ir::{Error, Result, TensorType};

use crate::failure::Failure;
use crate::{Buffer, DeviceHandle, Event};

pub(crate) type Outcome = Result<Arc<dyn Buffer>, Arc<Failure>>;

/// An immutable result on a device. Its type is known at once, and its buffer or failure perhaps later.
pub struct Array {
    ty: TensorType,
    device: DeviceHandle,
    pub(crate) outcome: Event<Outcome>,
}

impl Array {
    pub fn ready(ty: TensorType, device: DeviceHandle, buffer: Arc<dyn Buffer>) -> Arc<Self> {
        Self::new(ty, device, Event::ready(Ok(buffer)))
    }

    /// A result that is poisoned from the start.
    pub fn failed(ty: TensorType, device: &DeviceHandle, error: Error) -> Arc<Self> {
        Self::new(ty, device.clone(), Event::ready(Err(device.stream().fail(error))))
    }

    #[inline]
    pub(crate) fn new(ty: TensorType, device: DeviceHandle, outcome: Event<Outcome>) -> Arc<Self> {
        Arc::new(Self { ty, device, outcome })
    }

    #[inline]
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    #[inline]
    pub fn device(&self) -> &DeviceHandle {
        &self.device
    }

    /// Whether [`Array::wait`] would return at once, if perhaps with an error.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// The buffer, if it has been computed without failure.
    #[inline]
    pub fn buffer(&self) -> Option<&Arc<dyn Buffer>> {
        self.outcome.get()?.as_ref().ok()
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.buffer().is_some_and(|buffer| buffer.is_shared())
    }

    pub fn wait(&self) -> Result<&Arc<dyn Buffer>> {
        self.outcome.wait()?.as_ref().map_err(|failure| failure.report())
    }

    /// Gives up a reference. The last holder hands on the buffer itself, so that its memory can be reused.
    #[inline]
    pub(crate) fn into_outcome(self: Arc<Self>) -> Outcome {
        self.outcome.wait().map_err(Failure::new)?;
        let outcome = match Arc::strong_count(&self) {
            1 => Arc::try_unwrap(self)
                .map_or_else(|shared| shared.outcome.get().cloned(), |sole| sole.outcome.into_inner()),
            _ => self.outcome.get().cloned(),
        };
        outcome.expect("the wait has returned")
    }
}
