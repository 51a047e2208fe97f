//! The slots that a traced function gets in place of older ones.

use std::sync::Arc;

use pelton_ir::{Result, TensorType, ensure};

use super::{Recorder, Session, check_active, is_active, value_before_trace, with_session};
use crate::autograd::{Edge, Hook};
use crate::boundary::{Source, Tracking};
use crate::slot::Slot;
use crate::{Handle, Tensor};

pub(super) struct StandIn {
    pub outer: Handle,
    pub slot: Arc<Slot>,
    /// What it held at first.
    pub input: Tensor,
    pub tracking: Tracking,
    /// The outer leaf's hooks, as added to this one's.
    pub hooks: Vec<Hook>,
    pub grad: GradUse,
}

pub(super) enum GradUse {
    Untouched,
    /// Set before it was read, so the outer gradient does not matter.
    Overwritten,
    /// The gradient's own stand-in and first value, if there was a gradient.
    Read(Option<(Handle, Tensor)>),
}

impl GradUse {
    /// Whether this is the stand-in for the gradient that the tensor had before the call.
    pub fn is_first(&self, grad: &Handle) -> bool {
        matches!(self, Self::Read(Some((first, _))) if first.id() == grad.id())
    }
}

impl Session {
    pub(super) fn add_stand_in(&mut self, outer: Handle, value: &Tensor, ty: TensorType) -> usize {
        let position = self.stand_ins.len();
        let mut input = self.recorders[0].input(ty, value.device());
        self.sources.push(Some(Source::Value(position)));
        let (slot, tracking) = (Slot::new(input.clone(), self.began), Tracking::of(value));
        let leaf = (tracking != Tracking::Result).then(|| Edge::leaf(&slot));
        let outer_hooks = Tracking::leaf_of(&outer, value).map(|leaf| leaf.hooks()).unwrap_or_default();
        let hooks = leaf.iter().flat_map(|leaf| outer_hooks.iter().map(|hook| leaf.add_hook(hook.clone()))).collect();
        input.edge = (tracking != Tracking::Off).then(|| leaf.clone().unwrap_or_else(Edge::boundary));
        {
            let mut contents = slot.contents();
            (contents.value, contents.leaf) = (input.clone(), leaf);
        }
        self.positions.insert(Arc::as_ptr(&slot), position);
        self.link_to_base(Source::Value(position), &outer, &slot);
        self.stand_ins.push(StandIn { outer, slot, input, tracking, hooks, grad: GradUse::Untouched });
        position
    }

    fn load_grad(&mut self, slot: &Arc<Slot>, is_read: bool) {
        let Some(&position) = self.positions.get(&Arc::as_ptr(slot)) else { return };
        let StandIn { outer, input, grad: grad @ GradUse::Untouched, .. } = &mut self.stand_ins[position] else {
            return;
        };
        let outer_grad = outer.target().contents().grad.clone().filter(|_| is_read && !outer.untracked);
        let first = outer_grad.as_ref().map(|_| {
            let value = self.recorders[0].input(input.ty().clone(), input.device());
            self.sources.push(Some(Source::Grad(position)));
            (Handle::from(Slot::new(value.clone(), self.began)), value)
        });
        let stand_in = first.as_ref().map(|(handle, _)| handle.clone());
        *grad = if is_read { GradUse::Read(first) } else { GradUse::Overwritten };
        if let Some((outer, stand_in)) = outer_grad.zip(stand_in.as_ref()) {
            self.link_to_base(Source::Grad(position), &outer, stand_in.target());
        }
        slot.set_grad(stand_in);
    }

    /// Adds the stand-in that every use of an older slot gets from now on.
    pub(super) fn add_hidden_input(
        &mut self,
        slot: &Arc<Slot>,
        value: &Tensor,
        names: &[Option<String>],
    ) -> Result<usize> {
        let outer = Handle::from(slot.clone());
        let ty = self.dynamic_type(&outer, value, names)?;
        let position = self.add_stand_in(outer, value, ty);
        self.positions.insert(Arc::as_ptr(slot), position);
        Ok(position)
    }

    /// The value's type, with a symbol for each dimension that has a name. A view of a shared base has a fixed layout.
    fn dynamic_type(&mut self, outer: &Handle, value: &Tensor, names: &[Option<String>]) -> Result<TensorType> {
        let mut ty = value.ty().clone();
        let names = if self.is_shared(outer) { &[] } else { names };
        for (size, name) in ty.shape.iter_mut().zip(names) {
            if let Some(name) = name {
                *size = self.symbol(name, size.known()? as i64)?;
            }
        }
        Ok(ty)
    }
}

/// A slot of the trace's own is its own stand-in.
pub(crate) fn stand_in(slot: &Arc<Slot>) -> Arc<Slot> {
    known_stand_in(slot).unwrap_or_else(|| {
        let value = value_before_trace(slot);
        with_session(|session| {
            let position = session.add_hidden_input(slot, &value, &[]).expect("only a named axis can be refused");
            session.stand_ins[position].slot.clone()
        })
    })
}

fn known_stand_in(slot: &Arc<Slot>) -> Option<Arc<Slot>> {
    with_session(|session| match slot.predates(session.began) {
        true => session.positions.get(&Arc::as_ptr(slot)).map(|&position| session.stand_ins[position].slot.clone()),
        false => Some(slot.clone()),
    })
}

/// What the function gets for an argument, and its position. Other uses of the same handle stay apart from it.
pub fn argument(example: &Handle, names: &[Option<String>]) -> Result<(Handle, usize)> {
    check_active("an argument")?;
    let value = value_before_trace(example.target());
    let value = if example.untracked { value.detach() } else { value };
    with_session(|session| {
        let ty = session.dynamic_type(example, &value, names)?;
        let position = session.add_stand_in(example.clone(), &value, ty);
        Ok((session.stand_ins[position].slot.clone().into(), position))
    })
}

/// Makes dimensions of a hidden input dynamic, unless the trace has used it already.
pub fn declare(handle: &Handle, names: &[Option<String>]) -> Result<()> {
    check_active("a declaration")?;
    if known_stand_in(handle.target()).is_none() {
        let value = value_before_trace(handle.target());
        ensure!(names.len() == value.rank(), Value, "{} names do not suit {}", names.len(), value.ty());
        with_session(|session| session.add_hidden_input(handle.target(), &value, names))?;
    }
    Ok(())
}

/// Where the trace has this handle among its inputs, if it has used it.
pub fn position(handle: &Handle) -> Option<usize> {
    is_active().then(|| with_session(|session| session.positions.get(&Arc::as_ptr(handle.target())).copied()))?
}

/// Called before a slot's gradient is read or set. A stand-in gets its gradient only if the first use reads it.
#[inline]
pub(crate) fn touch_grad(slot: &Arc<Slot>, is_read: bool) {
    if !is_active() {
        return;
    }
    with_session(|session| {
        // A region may not run, and then the old gradient stays.
        let is_in_region = session.recorders.len() > 1;
        session.load_grad(slot, is_read || is_in_region);
        let Recorder { began, grads, .. } = session.innermost();
        if is_in_region && slot.predates(*began) && !grads.iter().any(|(known, _)| Arc::ptr_eq(known, slot)) {
            grads.push((slot.clone(), slot.contents().grad.clone()));
        }
    });
}
