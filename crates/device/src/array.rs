use std::sync::Arc;

use pelton_ir::{Error, Result, TensorType};

use crate::doubt::Doubts;
use crate::failure::Failure;
use crate::{Buffer, DeviceHandle, Event};

pub(crate) type Outcome = Result<Arc<dyn Buffer>, Arc<Failure>>;

/// Why an array has no buffer that is sure to be good.
#[derive(Clone)]
pub(crate) enum Setback {
    Failed(Arc<Failure>),
    InDoubt(Arc<(Arc<dyn Buffer>, Doubts)>),
}

/// What is known of an array once its work has been run or, on a device that works in the background, started.
pub(crate) type Standing = Result<Arc<dyn Buffer>, Setback>;

impl Setback {
    fn settle(&self) -> Result<&Arc<dyn Buffer>, Arc<Failure>> {
        match self {
            Self::Failed(failure) => Err(failure.clone()),
            Self::InDoubt(doubted) => doubted.1.settle().map(|()| &doubted.0),
        }
    }

    /// The buffer for work that takes on its doubts, or for work that cannot and so waits for them.
    pub fn into_outcome(self, doubts: Option<&mut Doubts>) -> Outcome {
        match (&self, doubts) {
            (Self::InDoubt(doubted), Some(doubts)) => doubts.include(&doubted.1).map(|()| doubted.0.clone()),
            _ => self.settle().cloned(),
        }
    }
}

/// An immutable result on a device. Its type is known at once, and its buffer or failure perhaps later.
pub struct Array {
    ty: TensorType,
    device: DeviceHandle,
    pub(crate) outcome: Event<Standing>,
}

impl Array {
    pub fn ready(ty: TensorType, device: DeviceHandle, buffer: Arc<dyn Buffer>) -> Arc<Self> {
        Self::new(ty, device, Event::ready(Ok(buffer)))
    }

    /// A result that is poisoned from the start.
    pub fn failed(ty: TensorType, device: &DeviceHandle, error: Error) -> Arc<Self> {
        Self::new(ty, device.clone(), Event::ready(Err(Setback::Failed(device.stream().fail(error)))))
    }

    #[inline]
    pub(crate) fn new(ty: TensorType, device: DeviceHandle, outcome: Event<Standing>) -> Arc<Self> {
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

    /// Whether its work has left the stream.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Whether reading it would return at once, if perhaps with an error.
    pub fn is_complete(&self) -> bool {
        self.outcome.get().is_some_and(|standing| match standing {
            Ok(buffer) => buffer.is_complete(),
            Err(Setback::Failed(_)) => true,
            Err(Setback::InDoubt(doubted)) => doubted.0.is_complete() && doubted.1.are_known(),
        })
    }

    /// The buffer, if it is known to have been computed without failure.
    #[inline]
    pub fn buffer(&self) -> Option<&Arc<dyn Buffer>> {
        match self.outcome.get()? {
            Ok(buffer) => Some(buffer),
            Err(Setback::InDoubt(doubted)) if doubted.1.have_passed() => Some(&doubted.0),
            Err(_) => None,
        }
    }

    pub(crate) fn complete(&self, outcome: Outcome) {
        self.outcome.complete(outcome.map_err(Setback::Failed));
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.buffer().is_some_and(|buffer| buffer.is_shared())
    }

    pub fn wait(&self) -> Result<&Arc<dyn Buffer>> {
        self.outcome.wait()?.as_ref().or_else(Setback::settle).map_err(|failure| failure.report())
    }

    /// Gives up a reference. The last holder hands on the buffer itself, so that its memory can be reused.
    #[inline]
    pub(crate) fn into_outcome(self: Arc<Self>, doubts: Option<&mut Doubts>) -> Outcome {
        self.outcome.wait().map_err(Failure::new)?;
        let standing = match Arc::strong_count(&self) {
            1 => Arc::try_unwrap(self)
                .map_or_else(|shared| shared.outcome.get().cloned(), |sole| sole.outcome.into_inner()),
            _ => self.outcome.get().cloned(),
        };
        standing.expect("the wait has returned").or_else(|setback| setback.into_outcome(doubts))
    }
}
