//! Views: handles that show elements of another, so that a change through either reaches both.

mod family;
mod layout;

use std::sync::Arc;

use pelton_ir::{Result, Shape, Size};

pub(crate) use self::family::{History, Link, Sharing};
pub(crate) use self::layout::Layout;
use crate::ops::{Index, Selection};
use crate::tensor::Data;
use crate::{Handle, Tensor, mode, trace};

impl Handle {
    /// `self[key]`, which is a view unless the key has a tensor.
    pub fn index(&self, key: &[Index]) -> Result<Self> {
        let value = self.get();
        let selection = Selection::new(value.shape(), key)?;
        self.derive(selection.read(&value)?, |layout| {
            selection.basic().map(|(window, origins)| layout.selected(value.shape(), window, origins))
        })
    }

    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let value = self.get();
        self.derive(value.permute(order)?, |layout| Some(layout.permuted(value.shape(), order)))
    }

    pub fn broadcast_to(&self, shape: &Shape) -> Result<Self> {
        let value = self.get();
        self.derive(value.broadcast_to(shape.clone())?, |layout| Some(layout.broadcast(value.shape(), shape)))
    }

    /// A view wherever NumPy and PyTorch give one, and otherwise a tensor of its own. One size may be -1.
    pub fn reshape(&self, shape: Shape) -> Result<Self> {
        trace::note_contiguous(&self.slot());
        self.reshape_as_view_if(shape, Layout::has_strides_as)
    }

    /// A reshape that is always a view.
    pub fn view(&self, shape: Shape) -> Result<Self> {
        self.reshape_as_view_if(shape, |_, _| true)
    }

    fn reshape_as_view_if(&self, shape: Shape, is_view: fn(&Layout, &Shape) -> bool) -> Result<Self> {
        let value = self.get();
        let reshaped = value.reshape_inferring(shape)?;
        let shape = reshaped.shape().clone();
        self.derive(reshaped, |layout| is_view(layout, &shape).then(|| layout.reshaped(value.shape(), &shape)))
    }

    /// A view of all elements, off the tape.
    #[must_use]
    pub fn detach(&self) -> Self {
        let view = Self::new(self.get().detach());
        view.share(self, false, |layout| Some(layout.clone()));
        view
    }

    pub fn is_contiguous(&self) -> bool {
        self.slot().link().is_none_or(|link| self.peek(|value| link.layout.is_contiguous(value.shape())))
    }

    /// Whether `contiguous()` would give this same tensor in PyTorch. If so, its memory becomes row-major as well.
    pub fn make_contiguous(&self) -> Result<bool> {
        let (slot, value) = (self.slot(), self.get());
        trace::note_contiguous(&slot);
        if !self.is_contiguous() {
            return Ok(false);
        }
        let Data::Array(array) = &value.data else { return Ok(true) };
        if array.buffer().is_some_and(|buffer| buffer.is_row_major()) {
            return Ok(true);
        }
        if array.is_shared() {
            return Ok(false);
        }
        let copy = value.detach().copy()?;
        if self.still_holds(value.clone())? {
            slot.replace(Tensor { data: copy.data, ..value });
        }
        Ok(true)
    }

    /// A handle to `value`, which is a view of this one if `step` gives its layout.
    fn derive(&self, value: Tensor, step: impl FnOnce(&Layout) -> Option<Layout>) -> Result<Self> {
        let is_empty = value.shape().contains(&Size::ZERO);
        let view = Self::new(value.distinct()?);
        view.share(self, true, |layout| if is_empty { None } else { step(layout) });
        Ok(view)
    }

    /// Makes this handle, which holds a view's value already, a view of `source`. `step` gets the layout of `source`.
    pub(crate) fn share(&self, source: &Self, shares_history: bool, step: impl FnOnce(&Layout) -> Option<Layout>) {
        let source = source.slot();
        let link = source.link();
        let Some(layout) = step(link.as_ref().map_or(&Layout::default(), |link| &link.layout)) else { return };
        let history = match link.as_ref().map(|link| &link.history) {
            _ if !shares_history => History::Own,
            Some(History::Of(owner)) if !mode::is_grad_enabled() => History::Unrecorded(owner.clone()),
            Some(history @ (History::Of(_) | History::Unrecorded(_))) => history.clone(),
            _ if mode::is_grad_enabled() => History::Of(source.as_ref().clone()),
            _ => History::Unrecorded(source.as_ref().clone()),
        };
        let family = link.map_or_else(|| source.family(), |link| link.family.clone());
        self.slot().join(Link { family, layout, history });
    }

    /// Whether both show the same elements of one base, in the same arrangement.
    pub fn is_alias_of(&self, other: &Self) -> bool {
        let ((base, own), (other_base, other)) = (self.slot().place(), other.slot().place());
        let shape = base.contents().value.shape().clone();
        Arc::ptr_eq(&base, &other_base) && own.equals(&other, &shape)
    }
}
