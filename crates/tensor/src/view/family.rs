//! Keeping views in step with their base.
//!
//! A base and its views are a family. The base's slot holds the elements. A view's slot holds the view as it was last
//! read, so reading it costs what reading any tensor does. A change of the base outdates those values, which also lets
//! go of its memory, and each view is taken again at its next reading.

use std::sync::{Arc, Mutex, Weak};

use pelton_device::Array;
use pelton_ir::Result;
use pelton_runtime::sync::{lock, uninterrupted};
use smallvec::SmallVec;

use super::Layout;
use crate::mode::Mode;
use crate::slot::Slot;
use crate::tensor::Data;
use crate::trace::Traced;
use crate::{Tensor, trace, watch};

/// A slot's part in a family.
#[derive(Clone, Default)]
pub(crate) enum Sharing {
    #[default]
    Alone,
    /// The family ends with its last view.
    Base(Weak<Family>),
    View(Arc<Link>),
}

/// How a view was taken.
pub(crate) struct Link {
    pub family: Arc<Family>,
    pub layout: Layout,
    pub history: History,
}

/// Where a view's place on the tape comes from.
#[derive(Clone)]
pub(crate) enum History {
    /// It shares only elements, like the result of `detach()`.
    Own,
    /// From that member of its family, which is the base or has a history of its own.
    Of(Arc<Slot>),
    /// The same, but it was taken under `no_grad`, and so is off the tape.
    Unrecorded(Arc<Slot>),
}

impl History {
    pub fn slot(&self) -> Option<&Arc<Slot>> {
        let (Self::Of(slot) | Self::Unrecorded(slot)) = self else { return None };
        Some(slot)
    }
}

pub(crate) struct Family(Mutex<Members>);

struct Members {
    /// Weak, so that a detached view keeps neither the base's tape nor its gradient alive.
    base: Weak<Slot>,
    /// The slot that has taken over the elements of a base that is gone.
    heir: Option<Arc<Slot>>,
    /// The views that hold a value.
    current: SmallVec<[Weak<Slot>; 2]>,
}

impl Family {
    pub fn base(&self) -> Arc<Slot> {
        loop {
            if let Some(base) = lock(&self.0).base.upgrade() {
                return base;
            }
            // Another thread is dropping it, and is about to name the heir.
            std::thread::yield_now();
        }
    }

    fn enlist(&self, view: &Arc<Slot>) {
        let views = &mut lock(&self.0).current;
        if views.len() == views.capacity() {
            views.retain(|view| view.strong_count() > 0);
            views.sort_unstable_by_key(Weak::as_ptr);
            views.dedup_by_key(|view| view.as_ptr());
            views.reserve(views.len());
        }
        views.push(Arc::downgrade(view));
    }

    /// Gives the views a new base that holds `elements`, as the old one leaves.
    pub fn inherit(self: &Arc<Self>, elements: Tensor, born: u64) {
        let heir = Slot::new(elements, born);
        heir.contents().sharing = Sharing::Base(Arc::downgrade(self));
        let members = &mut *lock(&self.0);
        (members.base, members.heir) = (Arc::downgrade(&heir), Some(heir));
    }

    /// Makes an ordinary tensor of the only view, if there is just one. The caller has one reference to the family.
    pub fn dissolve(self: &Arc<Self>) -> bool {
        let view = || lock(&self.0).current.iter().find_map(Weak::upgrade);
        Arc::strong_count(self) == 2 && !watch::is_on() && view().is_some_and(|view| view.unlink_from(self))
    }
}

impl Link {
    /// The member whose history the view has. One that has left the family since does not count.
    pub fn owner(&self) -> Option<&Arc<Slot>> {
        self.history.slot().filter(|owner| owner.is_in(&self.family))
    }

    /// The base's elements, with the history of `owner` on those that it shows.
    pub fn elements_with_history(&self, owner: &Arc<Slot>, time: u64) -> Result<Tensor> {
        let base = self.family.base().read(time);
        let Some(link) = owner.link() else { return Ok(base) };
        let own = owner.read(time);
        if own.requires_grad() { link.layout.written(&base.detach(), &own) } else { Ok(base.detach()) }
    }

    /// The view of the base's present value. `old` gives its place on the tape, if it has one of its own.
    fn take(&self, old: &Tensor, time: u64) -> Result<Tensor> {
        let _mode = Mode { grad: true, autocast: None }.enter();
        match (&self.history, self.owner()) {
            (History::Of(_), Some(owner)) => self.layout.read(&self.elements_with_history(owner, time)?)?.distinct(),
            _ => Ok(Tensor { edge: old.edge.clone(), ..self.layout.read(&self.family.base().read(time).detach())? }),
        }
    }
}

impl Slot {
    #[inline]
    pub fn link(&self) -> Option<Arc<Link>> {
        if let Sharing::View(link) = &self.contents().sharing { Some(link.clone()) } else { None }
    }

    /// The family that it is the base of, if it has views.
    #[inline]
    pub fn views(&self) -> Option<Arc<Family>> {
        if let Sharing::Base(family) = &self.contents().sharing { family.upgrade() } else { None }
    }

    /// Whether it is a view, or has any.
    pub fn is_shared(&self) -> bool {
        self.link().is_some() || self.views().is_some()
    }

    /// The slot that holds its elements, and where it has them.
    pub fn place(self: &Arc<Self>) -> (Arc<Self>, Layout) {
        self.link().map_or_else(|| (self.clone(), Layout::default()), |link| (link.family.base(), link.layout.clone()))
    }

    /// The family for a view of this slot, which is no view itself.
    pub fn family(self: &Arc<Self>) -> Arc<Family> {
        self.views().unwrap_or_else(|| {
            let members = Members { base: Arc::downgrade(self), heir: None, current: SmallVec::new() };
            let family = Arc::new(Family(Mutex::new(members)));
            self.contents().sharing = Sharing::Base(Arc::downgrade(&family));
            family
        })
    }

    fn is_in(&self, family: &Arc<Family>) -> bool {
        match &self.contents().sharing {
            Sharing::Alone => false,
            Sharing::Base(own) => own.as_ptr() == Arc::as_ptr(family),
            Sharing::View(link) => Arc::ptr_eq(&link.family, family),
        }
    }

    /// Makes it a view. It must hold that view's present value.
    pub fn join(self: &Arc<Self>, link: Link) {
        link.family.enlist(self);
        let old = std::mem::replace(&mut self.contents().sharing, Sharing::View(Arc::new(link)));
        drop(old);
    }

    /// From now on it shares its elements with no other slot.
    pub fn leave_family(self: &Arc<Self>) {
        let elements = self.read(u64::MAX).detach();
        let old = {
            let contents = &mut *self.contents();
            if contents.value.data.is_outdated() {
                contents.value.data = elements.data.clone();
            }
            std::mem::take(&mut contents.sharing)
        };
        if let Sharing::Base(family) = old {
            family.upgrade().iter().for_each(|family| family.inherit(elements.clone(), self.born));
        }
    }

    fn unlink_from(&self, family: &Arc<Family>) -> bool {
        let mut contents = self.contents();
        let is_idle = |link: &Arc<Link>| Arc::ptr_eq(&link.family, family) && Arc::strong_count(link) == 1;
        let can = matches!(&contents.sharing, Sharing::View(link) if is_idle(link));
        let old = (can && !contents.value.data.is_outdated()).then(|| std::mem::take(&mut contents.sharing));
        drop(contents);
        old.is_some()
    }

    /// The link, unless nothing else can see the elements. Such a view becomes an ordinary tensor, which is cheaper to
    /// change and holds no more memory than its own.
    pub fn link_if_shared(self: &Arc<Self>) -> Option<Arc<Link>> {
        let link = self.link()?;
        let holders = |Members { base, heir, .. }: &Members| base.strong_count() - usize::from(heir.is_some());
        let own = link.owner().is_some_and(|owner| owner.link().is_none());
        if Arc::strong_count(&link.family) > 1 || holders(&lock(&link.family.0)) > usize::from(own) {
            return Some(link);
        }
        self.leave_family();
        None
    }

    /// Called before its elements change.
    #[inline]
    pub fn outdate_views(self: &Arc<Self>) {
        self.views().iter().for_each(|family| self.outdate(family));
    }

    #[cold]
    fn outdate(self: &Arc<Self>, family: &Arc<Family>) {
        // A replay forgets what it writes, so afterwards the views hold their values again.
        let is_replayed = watch::is_replayed(self);
        let views = {
            let views = &mut lock(&family.0).current;
            if is_replayed { views.clone() } else { std::mem::take(views) }
        };
        for view in views.iter().filter_map(Weak::upgrade).filter(|view| view.is_in(family)) {
            let old = view.contents().value.clone();
            let old = if is_replayed { watch::read(&view, old, u64::MAX) } else { old };
            view.replace(Tensor { data: Data::Traced(Traced::outdated(&old)), edge: old.edge });
        }
    }

    /// Takes an outdated view again. Reading cannot fail, so an error poisons the result.
    #[cold]
    pub fn refresh(self: &Arc<Self>, old: &Tensor, time: u64) -> Tensor {
        let Some(link) = self.link() else { return old.clone() };
        let failed = |error| Array::failed(old.ty().clone(), old.device(), error).into();
        if time != u64::MAX {
            // A trace asks for the value from before it began.
            return trace::outside(|| link.take(old, time)).unwrap_or_else(failed);
        }
        loop {
            let (base, before) = (link.family.base(), link.family.base().read(time));
            match uninterrupted(|| link.take(old, time)) {
                // A wait has let another thread change the base.
                Ok(_) if !base.read(time).data.is(&before.data) => {}
                Ok(value) => return self.hold(&link, value),
                Err(error) => return failed(error),
            }
        }
    }

    /// Makes the next change of its base outdate it, if it is a view. A replay needs that, since it gives views values
    /// that they have not taken from the base.
    pub fn follow_base(self: &Arc<Self>) {
        self.link().iter().for_each(|link| link.family.enlist(self));
    }

    /// Keeps `value` as this view's present one, and returns it.
    pub fn hold(self: &Arc<Self>, link: &Link, value: Tensor) -> Tensor {
        link.family.enlist(self);
        self.replace(value.clone());
        value
    }
}
