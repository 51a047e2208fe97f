//! Views across the boundary of a compiled call.
//!
//! A graph's inputs and outputs are values of their own. That is right until a function changes a tensor whose elements
//! it also reaches in another way. It is then traced again with their base as one more input, of which they are views.

use std::borrow::Cow;
use std::sync::Arc;

use pelton_ir::{Bindings, ErrorKind};

use super::{Boundary, GradChange, Mismatch, Source};
use crate::slot::Slot;
use crate::view::{Layout, Link};
use crate::{Handle, Tensor};

#[derive(Default)]
pub(crate) struct Aliases {
    pub inputs: Vec<InputView>,
    pub outputs: Vec<OutputView>,
    /// The ports whose `.data` the function assigns, so that they stop sharing their old elements.
    pub reassigned: Vec<usize>,
    /// The ports of which a reshape or `contiguous()` gave a view, as it does only for a contiguous tensor.
    pub taken_as_contiguous: Vec<usize>,
}

/// An input that the graph takes from the port `base`, where it has the same layout in every call.
pub(crate) struct InputView {
    pub input: Source,
    pub base: usize,
    pub layout: Layout,
}

/// A tensor that the function leaves as a view of another.
pub(crate) struct OutputView {
    pub view: Place,
    pub base: Place,
    pub layout: Layout,
    pub shares_history: bool,
}

/// Where the caller finds a tensor after a call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Result(usize),
    Port(Source),
}

fn handle_of(source: Source, handles: &[Handle]) -> Option<Handle> {
    match source {
        Source::Value(port) => handles.get(port).cloned(),
        Source::Grad(port) => handles.get(port)?.grad(),
    }
}

impl Boundary {
    /// Whether the graph takes any of its inputs as a view of another.
    pub fn has_input_views(&self) -> bool {
        !self.aliases.inputs.is_empty()
    }

    /// Gives the handles of a call, in which each port that stands for a base holds the present base of its views.
    pub fn with_bases<'a>(&self, handles: &'a [Handle]) -> Cow<'a, [Handle]> {
        let mut all = Cow::Borrowed(handles);
        for InputView { input, base, .. } in self.aliases.inputs.iter().filter(|view| view.base < handles.len()) {
            if let Some(view) = handle_of(*input, handles) {
                all.to_mut()[*base] = Handle::from(view.target().place().0).off_tape();
            }
        }
        all
    }
}

/// One way in which a call reaches some elements.
struct Access {
    base: *const Slot,
    link: Option<Arc<Link>>,
    port: usize,
    is_write: bool,
}

impl Access {
    fn new(handle: &Handle, port: usize, is_write: bool) -> Self {
        let link = handle.target().link();
        let base = link.as_ref().map_or_else(|| Arc::as_ptr(handle.target()), |link| Arc::as_ptr(&link.family.base()));
        Self { base, link, port, is_write }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let views = self.link.as_ref().zip(other.link.as_ref());
        (self.is_write || other.is_write) && views.is_none_or(|(a, b)| a.layout.may_overlap(&b.layout))
    }
}

impl Boundary {
    /// Finds the bases that a call shares in a way that this trace does not know of, as when the function changes one
    /// tensor and reads a view of it through another port.
    /// A trace that begins with [`share_bases`](crate::trace::share_bases) on them suits that call.
    pub fn shared_bases(&self, handles: &[Handle]) -> Vec<Handle> {
        self.conflicts(handles).into_iter().map(|(_, handle)| handle.target().place().0.into()).collect()
    }

    /// Gives, for each base of [`Self::shared_bases`], a port that reaches the base, and the tensor at that port.
    fn conflicts(&self, handles: &[Handle]) -> Vec<(usize, Handle)> {
        let is_own = |source| self.aliases.inputs.iter().all(|view| view.input != source);
        let is_misjudged = |&&at: &&usize| {
            let has_views = || self.aliases.outputs.iter().any(|view| view.base == Place::Port(Source::Value(at)));
            (self.interface.ports[at].is_written || has_views()) && !handles[at].is_contiguous()
        };
        let misjudged = self.aliases.taken_as_contiguous.iter().filter(is_misjudged);
        let misjudged = misjudged.filter(|&&at| is_own(Source::Value(at))).map(|&at| (at, handles[at].clone()));
        if !self.changes_state() {
            return misjudged.collect();
        }
        let mut accesses = Vec::with_capacity(handles.len());
        for (at, (port, handle)) in self.interface.ports.iter().zip(handles).enumerate() {
            if is_own(Source::Value(at)) {
                // A tensor that is given new `.data` leaves its views as they are.
                let is_left = self.aliases.reassigned.contains(&at) && handle.target().is_shared();
                accesses.push((Access::new(handle, at, port.is_written && !is_left), Source::Value(at)));
            }
            if let Some(grad) = port.has_grad.and_then(|_| handle.grad()).filter(|_| is_own(Source::Grad(at))) {
                accesses.push((Access::new(&grad, at, port.grad_change != GradChange::None), Source::Grad(at)));
            }
        }
        accesses.sort_unstable_by_key(|(access, _)| access.base);
        let conflict = |group: &[(Access, Source)]| {
            let clashes = |&at: &usize| group[..at].iter().any(|(other, _)| other.conflicts_with(&group[at].0));
            let (access, source) = &group[(1..group.len()).find(clashes)?];
            Some((access.port, handle_of(*source, handles)?))
        };
        accesses.chunk_by(|(a, _), (b, _)| a.base == b.base).filter_map(conflict).chain(misjudged).collect()
    }

    /// Checks that the handles share elements as those of the trace did, wherever that matters.
    pub(super) fn check_aliases(&self, handles: &[Handle]) -> Result<(), Mismatch> {
        for InputView { input, base, layout } in &self.aliases.inputs {
            let is_same = |(given, own): (Arc<Slot>, Layout)| {
                let shape = &self.interface.ports[*base].ty.shape;
                Arc::ptr_eq(&given, handles[*base].target()) && own.equals(layout, shape)
            };
            if !handle_of(*input, handles).is_some_and(|view| is_same(view.target().place())) {
                let reason = "shared other elements with the function's other tensors when it was traced";
                return Err(Mismatch::at(input.port(), ErrorKind::Value, reason));
            }
        }
        let Some((port, _)) = self.conflicts(handles).pop() else { return Ok(()) };
        let reason = "shares elements with another tensor in a way that matters here, but was traced apart from it";
        Err(Mismatch::at(port, ErrorKind::Value, reason))
    }

    /// Makes handles for the results of a call. Each tensor that the function left as a view of another becomes such a
    /// view again, since the graph gave it as a separate value.
    pub fn link_views(&self, results: Vec<Tensor>, handles: &[Handle], integers: &Bindings) -> Vec<Handle> {
        let results: Vec<_> = results.into_iter().map(Handle::new).collect();
        if self.aliases.outputs.is_empty() {
            return results;
        }
        let (handles, mut bindings) = (self.with_bases(handles), integers.clone());
        for (port, handle) in self.interface.ports.iter().zip(handles.iter()) {
            handle.peek(|value| port.ty.bind_symbols_from(value.ty(), &mut bindings));
        }
        let handle_at = |place| match place {
            Place::Result(at) => Some(results[at].clone()),
            Place::Port(source) => handle_of(source, &handles),
        };
        let device = |handle: &Handle| handle.peek(|value| value.device().clone());
        for OutputView { view, base, layout, shares_history } in &self.aliases.outputs {
            let (layout, pair) = (layout.bind(&bindings), handle_at(*view).zip(handle_at(*base)));
            // A layout with a size that depends on data cannot be bound here, so that tensor stays separate.
            if let Some((view, base)) = pair.filter(|(a, b)| device(a) == device(b) && !layout.is_symbolic()) {
                view.share(&base, *shares_history, |outer| Some(outer.then(&layout)));
            }
        }
        results
    }
}
