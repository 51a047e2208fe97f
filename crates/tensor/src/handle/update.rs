//! Changes in place: of a tensor that holds its own elements, and through a view.

use std::sync::Arc;

use pelton_ir::{BinaryOp, Combine, Op, Result, Window, ensure};
use smallvec::SmallVec;

use super::Handle;
use crate::autograd::Edge;
use crate::ops::{Assignment, AxisOrigins, Index, Operand, assignment, binary, promoted_in_place};
use crate::placement::mixed;
use crate::slot::Slot;
use crate::tensor::Data;
use crate::view::{History, Layout, Link};
use crate::{Tensor, dispatch, mode, observe, placement, side_thread, trace, watch};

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
        self.perform(|value| assignment(value, key, source.clone()))
    }

    /// The same for a source that may be a view of the same base.
    pub fn set_item_from(&self, key: &[Index], source: &Self) -> Result<()> {
        let Some(link) = source.link_to_base_of(self) else { return self.set_item(key, source.get().into()) };
        // `x[0] += 1` changes the view, and then assigns it to its own place.
        let place = self.index(key)?;
        let history = |link: &Link| link.history.slot().map(Arc::as_ptr);
        if place.is_alias_of(source) && place.slot().link().is_some_and(|own| history(&own) == history(&link)) {
            return Ok(());
        }
        self.set_item(key, source.to_write_into(self)?.into())
    }

    /// The value, as an operand of a change of `target`. A view of the same base gives a copy: while the view's own value
    /// lives, the base's memory cannot be changed, and all of the base would be copied.
    pub fn to_write_into(&self, target: &Self) -> Result<Tensor> {
        if self.link_to_base_of(target).is_some() { self.get().copy() } else { Ok(self.get()) }
    }

    /// The link, if this is a view of `other` or of its base.
    fn link_to_base_of(&self, other: &Self) -> Option<Arc<Link>> {
        self.slot().link().filter(|link| Arc::ptr_eq(&link.family.base(), &other.slot().place().0))
    }

    /// Applies the operation that `plan` makes for the present value.
    fn perform(&self, plan: impl Fn(&Tensor) -> Result<Assignment>) -> Result<()> {
        loop {
            let value = self.get();
            let Assignment { op, operands, carries_old_values } = plan(&value)?;
            if carries_old_values.then_some(value).map_or(Ok(true), |value| self.still_holds(value))? {
                return self.update(&op, &operands.iter().collect::<SmallVec<[_; 2]>>());
            }
        }
    }

    /// Whether what was computed from `value` can be stored without undoing another thread's change. It waits for room
    /// in the stream first, so that the store does not, which would let other threads run.
    pub(crate) fn still_holds(&self, value: Tensor) -> Result<bool> {
        value.device().stream().ticket()?;
        Ok(self.get().data.is(&value.data))
    }

    /// Takes the values of `source`, converted, moved and broadcast.
    pub fn assign(&self, source: &Tensor) -> Result<()> {
        let (value, is_state) = (self.get(), self.is_state());
        let source = source.astype(value.dtype())?.to_device(value.device())?;
        let may_fail = !matches!(&source.data, Data::Array(array) if array.buffer().is_some());
        if let Some(link) = self.slot().link_if_shared() {
            let part = source.broadcast_to(value.shape().clone()).map_err(|error| error.within("copy_"))?;
            drop(value);
            return self.write_through(&link, &link.layout, &part);
        }
        if (is_state && may_fail && !trace::is_active())
            || (!self.untracked && dispatch::is_recorded(&[&value, &source]))
        {
            let op = Op::SliceUpdate { window: Window::whole(value.shape()), combine: Combine::Replace };
            drop(value);
            return self.update(&op, &[&source]);
        }
        // The old value has no part in this, so a poisoned handle is healed.
        self.check_not_leaf()?;
        let source = source.detach();
        let fitted = match source.shape() == value.shape() {
            true => source.unshared(),
            false => source.broadcast_to(value.shape().clone()).and_then(|source| source.copy()),
        };
        self.slot().write(Tensor { edge: self.tracked().edge, ..fitted.map_err(|error| error.within("copy_"))? });
        Ok(())
    }

    /// PyTorch's `self.data = source`: it shares the elements of `source` from now on, and no longer its old ones. They
    /// may differ in dtype, shape and device. Its place on the tape stays.
    pub fn set_data(&self, source: &Self) -> Result<()> {
        if self.is_alias_of(source) {
            return Ok(());
        }
        let (slot, value, given) = (self.slot(), self.tracked(), source.get().detach());
        let new = given.settled_on(value.device())?;
        let is_alike = value.ty() == new.ty() && value.device() == new.device();
        ensure!(
            new.dtype().is_float() || !value.requires_grad(),
            DType,
            "a tensor that requires a gradient must stay a float"
        );
        ensure!(is_alike || self.is_leaf(), Runtime, "only a leaf can change its dtype, shape or device");
        let is_held = value.data.is(&new.data);
        // Another library's memory is copied, and a replay could not undo the sharing.
        let can_share = new.device() == given.device()
            && (is_held || !given.array().is_ok_and(|array| array.is_shared()))
            && !watch::is_replayed(&slot);
        trace::note_new_data(&slot);
        slot.leave_family();
        match is_alike {
            true if is_held => {}
            true => self.off_tape().assign(&new)?,
            false => slot.write(Tensor { edge: value.edge, ..new.unshared()? }),
        }
        self.share(source, false, |layout| (can_share && !layout.repeats_elements()).then(|| layout.clone()));
        if self.is_state() {
            self.mark_state();
        }
        Ok(())
    }

    pub(super) fn update(&self, op: &Op, others: &[&Tensor]) -> Result<()> {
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
        if handles.iter().any(|handle| handle.slot().link_if_shared().is_some()) {
            return Self::update_views(handles, is_state, op, others, Box::new(see));
        }
        handles.iter().try_for_each(|handle| handle.check_not_leaf())?;
        // Waiting lets other threads run, so it must be over before the values are read.
        let device = handles[0].peek(|value| value.device().clone());
        let bring = |other: &&Tensor| {
            if side_thread::device().is_some() { other.to_device(&device) } else { other.settled_on(&device) }
        };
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
                handle.slot().write(if is_recorded {
                    result
                } else {
                    Tensor { edge: handle.tracked().edge, ..result }
                });
            }
            return Ok(());
        }
        let (_span, launch) = (dispatch::span(op), dispatch::prepare(&device, op, &inputs)?);
        drop(inputs);
        drop(values);
        handles.iter().for_each(|handle| handle.target().outdate_views());
        launch.start_update(ticket, if is_state { handles.len() } else { 0 }, |results| {
            for (handle, result) in handles.iter().zip(results) {
                handle.target().contents().value.data = Data::Array(result.clone());
            }
        })
    }

    /// [`Self::update_all`] where some handle is a view.
    #[cold]
    #[expect(clippy::type_complexity, reason = "the box ends the recursion of a generic function")]
    fn update_views(
        handles: &[&Self],
        is_state: bool,
        op: &Op,
        others: &[&Tensor],
        see: Box<dyn FnOnce(&[Tensor]) + '_>,
    ) -> Result<()> {
        if let ([view], Op::SliceUpdate { window, combine: Combine::Replace }, [part]) = (handles, op, others) {
            // Only the window is written, however large the view is.
            let link = view.slot().link().expect("the caller has found a view");
            let (shape, device) = view.peek(|value| (value.shape().clone(), value.device().clone()));
            let axes: AxisOrigins = (0..shape.len()).map(Some).collect();
            let part = part.broadcast_to(window.shape())?.settled_on(&device)?;
            return view.write_through(&link, &link.layout.selected(&shape, window, &axes), &part);
        }
        let as_base = |handle: &&Self| {
            let (base, layout) = handle.slot().place();
            let is_whole = layout.is_identity(base.contents().value.shape());
            is_whole.then(|| Self::from(base).off_tape())
        };
        let is_recorded = handles[0].is_write_recorded(others);
        if let Some(bases) = handles.iter().map(as_base).collect::<Option<Vec<_>>>().filter(|_| !is_recorded) {
            let is_state = is_state || bases.iter().any(Self::is_state);
            return Self::update_all(&Vec::from_iter(&bases), is_state, op, others, see);
        }
        if let ([view], &Op::Scatter { axis, combine: Combine::Replace }, [positions, part], false) =
            (handles, op, others, is_recorded)
        {
            let ((base, layout), shape) = (view.slot().place(), view.peek(|value| value.shape().clone()));
            if let Some((op, operands)) = layout.sparse_scatter(&shape, axis, positions, &part.detach())? {
                return Self::from(base).off_tape().update(&op, &Vec::from_iter(&operands));
            }
        }
        handles.iter().filter(|_| is_state).for_each(|handle| handle.mark_state());
        loop {
            let values: Vec<_> = handles.iter().map(|handle| handle.get()).collect();
            let results = dispatch::apply(op, &values.iter().chain(others.iter().copied()).collect::<Vec<_>>())?;
            if handles[0].still_holds(values[0].clone())? {
                see(&values);
                drop(values);
                return handles.iter().zip(&results).try_for_each(|(handle, result)| handle.assign(result));
            }
        }
    }

    /// The slot whose place on the tape a recorded change would move.
    fn history_owner(&self) -> Arc<Slot> {
        let slot = self.slot().into_owned();
        slot.link().and_then(|link| link.owner().cloned()).unwrap_or(slot)
    }

    fn is_write_recorded(&self, sources: &[&Tensor]) -> bool {
        !self.untracked
            && mode::is_grad_enabled()
            && (dispatch::is_recorded(sources) || Self::from(self.history_owner()).get().requires_grad())
    }

    /// Puts `part` in the place of the elements that `layout` selects of this view's base.
    fn write_through(&self, link: &Link, layout: &Layout, part: &Tensor) -> Result<()> {
        let (base, owner) = (Self::from(link.family.base()), self.history_owner());
        if !self.is_write_recorded(&[part]) {
            return base.off_tape().put(layout, &part.detach());
        }
        ensure!(
            !matches!(link.history, History::Unrecorded(_)),
            Runtime,
            "cannot record a change of a view that was taken under no_grad(); take the view and change it in the same \
             mode, or clone() it"
        );
        Self::from(owner.clone()).check_writable()?;
        let Some(own) = owner.link() else { return base.put(layout, part) };
        // The base gets the elements alone, and the view that owns the history gets the step on the tape.
        let elements = layout.written(&link.elements_with_history(&owner, u64::MAX)?, part)?;
        let value = own.layout.read(&elements)?;
        base.off_tape().assign(&elements)?;
        owner.hold(&own, value);
        Ok(())
    }

    /// Puts `part` in the place of the elements that `layout` selects. This handle must not be a view.
    fn put(&self, layout: &Layout, part: &Tensor) -> Result<()> {
        match self.peek(|value| layout.is_identity(value.shape())) {
            true => self.assign(part),
            false => self.perform(|value| layout.assignment(value, part)),
        }
    }

    /// Takes the result of work that was recorded and checked elsewhere, with its place on the tape.
    pub(crate) fn store(&self, value: Tensor) -> Result<()> {
        let slot = self.slot();
        let Some(link) = slot.link_if_shared() else {
            slot.write(value);
            return Ok(());
        };
        let keeps_place = value.edge.as_ref().is_none_or(|new| self.tracked().edge.is_some_and(|old| old.is(new)));
        if keeps_place { self.off_tape() } else { self.clone() }.write_through(&link, &link.layout, &value)
    }

    /// Raises what a change of all its elements would.
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.check_not_leaf()?;
        self.slot().link_if_shared().map_or(Ok(()), |link| link.layout.check_writable())
    }

    fn check_not_leaf(&self) -> Result<()> {
        let is_leaf = |value: &Tensor| value.edge.as_ref().is_some_and(Edge::is_leaf);
        ensure!(
            self.untracked || !mode::is_grad_enabled() || !self.peek(is_leaf),
            Runtime,
            "cannot change a leaf that requires a gradient in place, nor a view of one; do it under no_grad()"
        );
        Ok(())
    }
}
