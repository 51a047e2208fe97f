//! Finding the views that cross the boundary of a trace.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::Result;

use super::{Session, check_active, is_active, with_session};
use crate::Handle;
use crate::boundary::{InputView, OutputView, Place, Source};
use crate::slot::Slot;
use crate::tensor::Data;
use crate::trace::Traced;
use crate::view::{History, Link};

/// Makes each base an input of the trace, and each of its views that the trace uses a view of that input.
pub fn share_bases(bases: &[Handle]) -> Result<()> {
    check_active("sharing bases")?;
    for base in bases {
        if with_session(|session| session.is_shared(base)) {
            continue;
        }
        let value = super::value_before_trace(base.target()).detach();
        with_session(|session| {
            let position = session.add_stand_in(base.off_tape(), &value, value.ty().clone());
            session.shared_bases.insert(Arc::as_ptr(base.target()), position);
        });
    }
    Ok(())
}

/// Called before `.data` of a slot is assigned.
pub(crate) fn note_new_data(slot: &Arc<Slot>) {
    if is_active() {
        with_session(|session| session.aliases.reassigned.extend(session.positions.get(&Arc::as_ptr(slot))));
    }
}

/// Called where a view of this slot is a view only because the slot is contiguous.
pub(crate) fn note_contiguous(slot: &Arc<Slot>) {
    if is_active() {
        with_session(|session| {
            let ports = &mut session.aliases.taken_as_contiguous;
            let port = session.positions.get(&Arc::as_ptr(&slot.place().0)).filter(|port| !ports.contains(port));
            ports.extend(port);
        });
    }
}

impl Session {
    pub(super) fn is_shared(&self, outer: &Handle) -> bool {
        !self.shared_bases.is_empty() && self.shared_bases.contains_key(&Arc::as_ptr(&outer.target().place().0))
    }

    /// Makes the stand-in for `outer` a view of the stand-in for its base, if the trace has one.
    pub(super) fn link_to_base(&mut self, input: Source, outer: &Handle, stand_in: &Arc<Slot>) {
        if !self.is_shared(outer) {
            return;
        }
        let (base, layout) = outer.target().place();
        let base = self.shared_bases[&Arc::as_ptr(&base)];
        let family = self.stand_ins[base].slot.family();
        stand_in.join(Link { family, layout: layout.clone(), history: History::Own });
        let value = &mut stand_in.contents().value;
        value.data = Data::Traced(Traced::outdated(value));
        self.aliases.inputs.push(InputView { input, base, layout });
    }

    /// Whether the graph takes this input from its base, and so needs no output for it.
    pub(super) fn is_view_of_input(&self, input: Source) -> bool {
        let is_left = matches!(input, Source::Value(port) if self.aliases.reassigned.contains(&port));
        !is_left && self.aliases.inputs.iter().any(|view| view.input == input)
    }

    /// The slots that a caller can see after a call. The flag tells those that the function may have made views.
    pub(super) fn visible_slots(&self, results: &[Option<Handle>]) -> Vec<(Place, Arc<Slot>, bool)> {
        let mut slots = Vec::new();
        for (port, stand_in) in self.stand_ins.iter().enumerate() {
            let is_new = self.aliases.reassigned.contains(&port);
            slots.push((Place::Port(Source::Value(port)), stand_in.slot.clone(), is_new));
        }
        for (port, stand_in) in self.stand_ins.iter().enumerate() {
            let grad = stand_in.slot.contents().grad.clone();
            let is_new = |grad: &Handle| !stand_in.grad.is_first(grad);
            slots.extend(grad.map(|grad| (Place::Port(Source::Grad(port)), grad.target().clone(), is_new(&grad))));
        }
        let results = results.iter().enumerate().filter_map(|(at, result)| Some((at, result.as_ref()?)));
        slots.extend(results.map(|(at, result)| (Place::Result(at), result.target().clone(), true)));
        slots
    }
}

/// Describes each new slot that shares its elements with another, in terms of one that has all of them.
pub(super) fn output_views(slots: &[(Place, Arc<Slot>, bool)]) -> Vec<OutputView> {
    let places: Vec<_> = slots.iter().map(|(_, slot, _)| slot.place()).collect();
    // For each base: an old slot if possible, and the base itself rather than a reshaped view.
    let mut origins = HashMap::new();
    let mut whole: Vec<_> = (0..slots.len()).filter(|&at| places[at].1.only_reshapes()).collect();
    whole.sort_by_key(|&at| (slots[at].2, slots[at].1.link().is_some()));
    for at in whole {
        origins.entry(Arc::as_ptr(&places[at].0)).or_insert(at);
    }
    let history = |slot: &Arc<Slot>| match slot.link() {
        Some(link) if matches!(link.history, History::Unrecorded(_)) => None,
        link => Some(Arc::as_ptr(link.as_ref().and_then(|link| link.owner()).unwrap_or(slot))),
    };
    let describe = |(at, (view, slot, is_new)): (usize, &(Place, Arc<Slot>, bool))| {
        let (base, layout) = &places[at];
        let origin = *origins.get(&Arc::as_ptr(base)).filter(|&&origin| *is_new && origin != at)?;
        let shape = slot.contents().value.shape().clone();
        let shares_history = matches!(view, Place::Result(_)) && history(slot) == history(&slots[origin].1);
        Some(OutputView { view: *view, base: slots[origin].0, layout: layout.of_any_shape(&shape), shares_history })
    };
    slots.iter().enumerate().filter_map(describe).collect()
}
