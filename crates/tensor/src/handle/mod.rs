//! The only thing that changes: a handle, which in-place operations point at a new value.

mod update;

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use pelton_ir::{BinaryOp, Op, Result, ensure};

use crate::autograd::{self, Edge};
use crate::slot::Slot;
use crate::view::{History, Link, Sharing};
use crate::{Tensor, host, trace, watch};

/// Clones point to one slot, and see each other's changes.
#[derive(Clone)]
pub struct Handle {
    slot: Arc<Slot>,
    /// Reads and writes bypass the tape, as an optimizer's do.
    pub(crate) untracked: bool,
}

impl From<Arc<Slot>> for Handle {
    #[inline]
    fn from(slot: Arc<Slot>) -> Self {
        Self { slot, untracked: false }
    }
}

impl Handle {
    #[inline]
    pub fn new(value: Tensor) -> Self {
        Slot::new(value, watch::now()).into()
    }

    /// The slot that it points to, even during a trace.
    #[inline]
    pub(crate) fn target(&self) -> &Arc<Slot> {
        &self.slot
    }

    /// Its slot or, during a trace that is younger than that, the slot's stand-in.
    #[inline]
    pub(crate) fn slot(&self) -> Cow<'_, Arc<Slot>> {
        if trace::is_active() { Cow::Owned(trace::stand_in(&self.slot)) } else { Cow::Borrowed(&self.slot) }
    }

    #[inline]
    pub fn get(&self) -> Tensor {
        let value = self.tracked();
        if self.untracked { value.data.into() } else { value }
    }

    /// For what no write changes behind a function's back, such as the shape. `look` must not use any handle.
    #[inline]
    pub fn peek<R>(&self, look: impl FnOnce(&Tensor) -> R) -> R {
        look(&self.slot().contents().value)
    }

    #[inline]
    fn tracked(&self) -> Tensor {
        self.slot().read(u64::MAX)
    }

    /// The same for handles that point to one slot, while it lives.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.slot).addr()
    }

    /// The same slot, read and changed without regard to the tape.
    #[must_use]
    pub fn off_tape(&self) -> Self {
        Self { untracked: true, ..self.clone() }
    }

    /// From now on, an update that fails leaves the old value.
    pub fn mark_state(&self) {
        self.slot.contents().is_state = true;
        self.slot.link().iter().for_each(|link| link.family.base().contents().is_state = true);
    }

    /// Whether it is state, or a view of some, as the entries of a state dict are.
    pub fn shows_state(&self) -> bool {
        self.is_state() || Self::from(self.slot.place().0).is_state()
    }

    /// A leaf that requires a gradient is a weight, marked or not.
    fn is_state(&self) -> bool {
        let contents = self.slot.contents();
        contents.is_state || contents.value.edge.as_ref().is_some_and(Edge::is_leaf)
    }

    /// Shows the host's objects on the tape that nothing but this handle keeps alive, for the host's collector.
    pub fn visit_owned<E>(&self, visit: &mut dyn FnMut(&dyn Any) -> Result<(), E>) -> Result<(), E> {
        fn if_sole(slot: &Arc<Slot>) -> Option<std::sync::MutexGuard<'_, crate::slot::Contents>> {
            slot.try_contents().filter(|_| Arc::strong_count(slot) == 1)
        }
        let Some(own) = if_sole(&self.slot) else { return Ok(()) };
        let owner = match &own.sharing {
            Sharing::View(link) if Arc::strong_count(link) == 1 => link.history.slot().and_then(if_sole),
            _ => None,
        };
        let slots = [&own].into_iter().chain(&owner);
        autograd::visit_owned(slots.flat_map(|slot| slot.value.edge.iter().chain(&slot.leaf)), visit)
    }
}

/// Gradients.
impl Handle {
    pub fn is_leaf(&self) -> bool {
        self.get().edge.is_none_or(|edge| edge.is_leaf())
    }

    pub fn set_requires_grad(&self, requires_grad: bool) -> Result<()> {
        let value = self.get();
        if value.requires_grad() == requires_grad {
            return Ok(());
        }
        ensure!(self.is_leaf(), Runtime, "only a leaf can stop requiring a gradient; use detach() on a result");
        ensure!(value.dtype().is_float(), DType, "only floats can require a gradient, not {}", value.dtype());
        let slot = self.slot();
        let leaf = || slot.contents().leaf.get_or_insert_with(|| Edge::leaf(&slot)).clone();
        // Its gradient will need a device.
        let settled = value.detach().settled_on(host()?)?;
        if settled.device() != value.device() {
            slot.leave_family();
        }
        self.begin_history(Tensor { edge: requires_grad.then(leaf), ..settled });
        slot.link().iter().for_each(|link| link.family.base().contents().is_state |= requires_grad);
        Ok(())
    }

    /// Keeps the value, and forgets where it came from.
    pub fn leave_tape(&self) {
        self.begin_history(self.get().detach());
    }

    /// Takes a value with the same elements and another place on the tape, which a view then no longer owes to its base.
    fn begin_history(&self, value: Tensor) {
        let slot = self.slot();
        slot.replace(value);
        if let Some(link) = slot.link().filter(|link| link.history.slot().is_some()) {
            slot.join(Link { family: link.family.clone(), layout: link.layout.clone(), history: History::Own });
        }
    }

    pub fn grad(&self) -> Option<Self> {
        let slot = self.slot();
        trace::touch_grad(&slot, true);
        slot.contents().grad.clone()
    }

    /// The handle itself becomes the gradient, so that it sees what backward passes add.
    pub fn set_grad(&self, grad: Option<Self>) -> Result<()> {
        let grad = grad.map(|grad| self.as_grad(grad)).transpose()?;
        let slot = self.slot();
        trace::touch_grad(&slot, false);
        slot.set_grad(grad);
        Ok(())
    }

    fn as_grad(&self, handle: Self) -> Result<Self> {
        let (given, (ty, device)) = (handle.get(), self.peek(|value| (value.ty().clone(), value.device().clone())));
        let grad = given.settled_on(&device)?.unshared()?;
        ensure!(*grad.device() == device, Runtime, "a tensor on {device} cannot have a gradient on {}", grad.device());
        ensure!(grad.dtype() == ty.dtype, DType, "a tensor of {ty} cannot have a gradient of {}", grad.ty());
        ensure!(*grad.ty() == ty, Value, "a tensor of {ty} cannot have a gradient of {}", grad.ty());
        let slot = handle.slot().into_owned();
        // A broadcast view could not be added to, and a leaf would own itself or refuse.
        let is_usable = !slot.link().is_some_and(|link| link.layout.repeats_elements())
            && !grad.edge.as_ref().is_some_and(Edge::is_leaf)
            && !Arc::ptr_eq(&slot, &self.slot());
        Ok(if is_usable && grad.data.is(&given.data) { slot.into() } else { Self::new(grad) })
    }

    /// Makes `backward` fill `grad` here, though this is no leaf.
    pub fn retain_grad(&self) -> Result<()> {
        self.get().tracked_edge("retain_grad")?.deliver_to(&self.slot());
        Ok(())
    }

    pub(crate) fn accumulate_grad(slot: Arc<Slot>, grad: Tensor) -> Result<()> {
        let owner = Self::from(slot);
        match owner.grad() {
            _ if !owner.peek(Tensor::requires_grad) => Ok(()),
            Some(sum) => sum.update(&Op::Binary(BinaryOp::Add), &[&grad]),
            None => owner.set_grad(Some(Self::new(grad))),
        }
    }
}
