//! The only thing that changes: a handle, which in-place operations point at a new value.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use pelton_ir::{BinaryOp, Combine, Op, Result, Window, ensure};
use smallvec::SmallVec;

use crate::autograd::{self, Edge};
use crate::ops::{Assignment, Index, Operand, assignment, binary, promoted_in_place};
use crate::placement::mixed;
use crate::slot::{Branch, Slot};
use crate::tensor::Data;
use crate::{Tensor, dispatch, host, lane, mode, observe, placement, trace, watch};

/// Clones point to one slot, and see each other's changes.
#[derive(Clone)]
pub struct Handle {
    slot: Arc<Slot>,
    /// Only for [`Handle::data`].
    branch: Option<Arc<Branch>>,
    /// Reads and writes bypass the tape, as through PyTorch's `.data`.
    pub(crate) untracked: bool,
}

impl From<Arc<Slot>> for Handle {
    #[inline]
    fn from(slot: Arc<Slot>) -> Self {
        Self { slot, branch: None, untracked: false }
    }
}

impl Handle {
    #[inline]
    pub fn new(value: Tensor) -> Self {
        Slot::new(value, Default::default(), watch::now()).into()
    }

    /// A handle to a slice or other view of this one's value. It refuses changes, which this one would not see.
    pub fn view(&self, value: Tensor) -> Self {
        Slot::new(value, self.target().as_base(), watch::now()).into()
    }

    /// The slot that it points to now.
    #[inline]
    pub(crate) fn target(&self) -> &Arc<Slot> {
        self.branch.as_ref().and_then(|branch| branch.get()).unwrap_or(&self.slot)
    }

    /// Its slot or, during a trace that is younger than that, the slot's stand-in.
    #[inline]
    pub(crate) fn slot(&self) -> Cow<'_, Arc<Slot>> {
        if trace::is_active() { Cow::Owned(trace::stand_in(self.target())) } else { Cow::Borrowed(self.target()) }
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
        Arc::as_ptr(self.target()).addr()
    }

    /// PyTorch's `.data`: it sees and makes changes in place, but stays with the old value after a [`Handle::set_data`].
    #[must_use]
    pub fn data(&self) -> Self {
        if self.untracked { self.clone() } else { Self { branch: Some(self.slot().branch()), ..self.off_tape() } }
    }

    pub(crate) fn off_tape(&self) -> Self {
        Self { untracked: true, ..self.clone() }
    }

    /// From now on, an update that fails leaves the old value.
    pub fn mark_state(&self) {
        self.target().contents().is_state = true;
    }

    /// A leaf that requires a gradient is a weight, marked or not.
    fn is_state(&self) -> bool {
        let contents = self.target().contents();
        contents.is_state || contents.value.edge.as_ref().is_some_and(Edge::is_leaf)
    }

    pub fn is_view(&self) -> bool {
        self.target().is_view()
    }

    /// Shows the host's objects on the tape that nothing but this handle keeps alive, for the host's collector.
    pub fn visit_owned<E>(&self, visit: &mut dyn FnMut(&dyn Any) -> Result<(), E>) -> Result<(), E> {
        let Some(contents) = self.slot.try_contents().filter(|_| Arc::strong_count(&self.slot) == 1) else {
            return Ok(());
        };
        autograd::visit_owned(contents.value.edge.iter().chain(&contents.leaf), visit)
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
        ensure!(!self.untracked, Runtime, "`.data` cannot require a gradient; use detach().requires_grad_()");
        ensure!(value.dtype().is_float(), DType, "only floats can require a gradient, not {}", value.dtype());
        let slot = self.slot();
        let leaf = || slot.contents().leaf.get_or_insert_with(|| Edge::leaf(&slot)).clone();
        // Its gradient will need a device.
        self.store(Tensor { edge: requires_grad.then(leaf), ..value.detach().settled_on(host()?)? });
        Ok(())
    }

    /// Keeps the value, and forgets where it came from.
    pub fn leave_tape(&self) {
        if !self.untracked {
            self.store(self.get().detach());
        }
    }

    pub fn grad(&self) -> Option<Self> {
        let slot = (!self.untracked).then(|| self.slot())?;
        trace::touch_grad(&slot, true);
        slot.contents().grad.clone()
    }

    pub fn set_grad(&self, grad: Option<Tensor>) -> Result<()> {
        ensure!(!self.untracked, Runtime, "`.data` has no gradient; set that of the tensor itself");
        let device = self.peek(|value| value.device().clone());
        let grad = grad.map(|grad| grad.settled_on(&device)).transpose()?;
        if let Some(grad) = &grad {
            let ty = self.peek(|value| value.ty().clone());
            ensure!(
                *grad.device() == device,
                Runtime,
                "a tensor on {device} cannot have a gradient on {}",
                grad.device()
            );
            ensure!(grad.dtype() == ty.dtype, DType, "a tensor of {ty} cannot have a gradient of {}", grad.ty());
            ensure!(*grad.ty() == ty, Value, "a tensor of {ty} cannot have a gradient of {}", grad.ty());
        }
        let grad = grad.map(|grad| grad.unshared().map(Self::new)).transpose()?;
        let slot = self.slot();
        trace::touch_grad(&slot, false);
        slot.set_grad(grad);
        Ok(())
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
            None => owner.set_grad(Some(grad)),
        }
    }
}

/// Changes.
impl Handle {
    /// `self op= other`. The result must have this tensor's shape and kind.
    pub fn update_binary(&self, op: BinaryOp, other: Operand<'_>) -> Result<()> {
        loop {
            let value = self.get();
            if let Some(other) = promoted_in_place(op, &value, other.clone())? {
                drop(value);
                return self.update(&Op::Binary(op), &[&other]);
            }
            let result = binary(op, (&value).into(), other.clone())?.astype(value.dtype())?;
            if self.still_holds(value)? {
                return self.assign(&result);
            }
        }
    }

    /// `self[key] = source`
    pub fn set_item(&self, key: &[Index], source: Operand<'_>) -> Result<()> {
        loop {
            let value = self.get();
            let Assignment { op, operands, carries_old_values } = assignment(&value, key, source.clone())?;
            if carries_old_values.then_some(value).map_or(Ok(true), |value| self.still_holds(value))? {
                return self.update(&op, &operands.iter().collect::<SmallVec<[_; 2]>>());
            }
        }
    }

    /// Whether what was computed from `value` can be stored without undoing another thread's change. It waits for room
    /// in the stream first, so that the store does not, which would let other threads run.
    fn still_holds(&self, value: Tensor) -> Result<bool> {
        value.device().stream().ticket()?;
        Ok(self.get().data.is(&value.data))
    }

    /// Takes the values of `source`, converted, moved and broadcast.
    pub fn assign(&self, source: &Tensor) -> Result<()> {
        let (value, is_state) = (self.get(), self.is_state());
        let source = source.astype(value.dtype())?.to_device(value.device())?;
        let may_fail = !matches!(&source.data, Data::Array(array) if array.buffer().is_some());
        if (is_state && may_fail && !trace::is_active())
            || (!self.untracked && dispatch::is_recorded(&[&value, &source]))
        {
            let op = Op::SliceUpdate { window: Window::whole(value.shape()), combine: Combine::Replace };
            drop(value);
            return self.update(&op, &[&source]);
        }
        // The old value has no part in this, so a poisoned handle is healed.
        self.check_writable()?;
        let source = source.detach();
        let fitted = match source.shape() == value.shape() {
            true => source.unshared(),
            false => source.broadcast_to(value.shape().clone()).and_then(|source| source.copy()),
        };
        self.store(Tensor { edge: self.tracked().edge, ..fitted.map_err(|error| error.within("copy_"))? });
        Ok(())
    }

    /// Takes another value off the tape, which may differ in dtype, shape and device.
    pub fn set_data(&self, source: &Tensor) -> Result<()> {
        let old = self.tracked().detach();
        let is_left = !self.untracked && !old.data.is(&source.data) && self.slot().contents().branch.strong_count() > 0;
        let left = is_left.then_some(old);
        self.replace_data(source)?;
        if let Some(old) = left
            && let Some(branch) = std::mem::take(&mut self.slot().contents().branch).upgrade()
        {
            branch.get_or_init(|| Self::new(old).slot);
        }
        Ok(())
    }

    fn replace_data(&self, source: &Tensor) -> Result<()> {
        let value = self.tracked();
        let source = &source.settled_on(value.device())?;
        if value.ty() == source.ty() && value.device() == source.device() {
            return self.off_tape().assign(source);
        }
        self.off_tape().check_writable()?;
        ensure!(
            source.dtype().is_float() || !value.requires_grad(),
            DType,
            "a tensor that requires a gradient must stay a float"
        );
        ensure!(self.is_leaf(), Runtime, "only a leaf can change its dtype, shape or device");
        self.store(Tensor { edge: value.edge, ..source.detach().unshared()? });
        Ok(())
    }

    fn update(&self, op: &Op, others: &[&Tensor]) -> Result<()> {
        Self::update_all(&[self], self.is_state(), op, others, |_| {})
    }

    /// Applies `op` to the handles' values and `others`, and points the handles at its results. No other thread comes
    /// between, so the old values that `see` gets are this call's alone.
    pub(crate) fn update_all(
        handles: &[&Self],
        is_state: bool,
        op: &Op,
        others: &[&Tensor],
        see: impl FnOnce(&[Tensor]),
    ) -> Result<()> {
        handles.iter().try_for_each(|handle| handle.check_writable())?;
        // Waiting lets other threads run, so it must be over before the values are read.
        let device = handles[0].peek(|value| value.device().clone());
        let bring =
            |other: &&Tensor| if lane::has_device() { other.to_device(&device) } else { other.settled_on(&device) };
        let brought = match device.is_host() && others.iter().all(|other| *other.device() == device) {
            true => Vec::new(),
            false => others.iter().map(bring).collect::<Result<_>>()?,
        };
        let ticket = device.stream().ticket()?;
        let values: SmallVec<[_; 4]> = handles.iter().map(|handle| handle.get()).collect();
        see(&values);
        let inputs: SmallVec<[_; 6]> =
            values.iter().chain(&brought).chain(others[brought.len()..].iter().copied()).collect();
        let common = placement::device_of(|| op.name(), &inputs)?;
        if *common != device {
            return Err(mixed(&device, common).within(op.name()));
        }
        let is_recorded = !handles[0].untracked && dispatch::is_recorded(&inputs);
        let is_replayed = || handles.iter().any(|handle| watch::is_replayed(handle.target()));
        if is_recorded || trace::is_active() || observe::is_on() || is_replayed() {
            drop(ticket);
            for (handle, result) in handles.iter().zip(dispatch::apply(op, &inputs)?) {
                handle.store(if is_recorded { result } else { Tensor { edge: handle.tracked().edge, ..result } });
            }
            return Ok(());
        }
        let (_span, launch) = (dispatch::span(op), dispatch::prepare(&device, op, &inputs)?);
        drop(inputs);
        drop(values);
        launch.start_update(ticket, if is_state { handles.len() } else { 0 }, |results| {
            for (handle, result) in handles.iter().zip(results) {
                handle.target().contents().value.data = Data::Array(result.clone());
            }
        })
    }

    pub(crate) fn store(&self, value: Tensor) {
        self.slot().write(value);
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        ensure!(
            !self.is_view(),
            Runtime,
            "cannot change a slice or view in place, since the tensor that it came from would not change; \
             assign into that tensor in one step (x[i, j] = v), use x.data in place of x.detach(), or clone() the view"
        );
        let is_leaf = |value: &Tensor| value.edge.as_ref().is_some_and(Edge::is_leaf);
        ensure!(
            self.untracked || !mode::is_grad_enabled() || !self.peek(is_leaf),
            Runtime,
            "cannot change a leaf that requires a gradient in place; do it under no_grad()"
        );
        Ok(())
    }
}
