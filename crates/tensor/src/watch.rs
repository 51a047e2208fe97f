//! Seeing which state a function reads, and running it again on that same state.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::Tensor;
use crate::slot::Slot;

/// The higher bits of a time tell whose clock it is from.
const TICK_BITS: u32 = 36;

static NEXT_CLOCK: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// Advances when a watch begins, which tells a function's own slots from those that were there before.
    static CLOCK: Cell<u64> = const { Cell::new(0) };
    static IS_TIMELESS: Cell<bool> = const { Cell::new(false) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static WATCHES: RefCell<Vec<Watch>> = const { RefCell::new(Vec::new()) };
}

/// Slots in the order of their first reading, with what they held then.
pub(crate) type Readings = Vec<(Weak<Slot>, Tensor)>;

struct Watch {
    began: u64,
    scope: Scope,
    readings: Readings,
    positions: HashMap<*const Slot, usize>,
}

/// What a watch does about the slots that are older than it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// It notes what each slot held when it was first read.
    Record,
    /// The function sees the given readings in their slots, and its writes to any older slot are forgotten.
    Replay,
    /// This is a replay for the slots of the given readings alone.
    Private,
}

impl Watch {
    fn sees(&self, slot: &Arc<Slot>) -> bool {
        slot.predates(self.began) && (self.scope != Scope::Private || self.positions.contains_key(&Arc::as_ptr(slot)))
    }

    fn takes(&self, slot: &Arc<Slot>) -> bool {
        self.scope != Scope::Record && self.sees(slot)
    }

    fn position(&mut self, slot: &Arc<Slot>, value: &Tensor) -> usize {
        *self.positions.entry(Arc::as_ptr(slot)).or_insert_with(|| {
            self.readings.push((Arc::downgrade(slot), value.clone()));
            self.readings.len() - 1
        })
    }
}

#[inline]
pub(crate) fn now() -> u64 {
    if IS_TIMELESS.get() { 0 } else { CLOCK.get() }
}

/// A time that is later than the birth of every slot so far.
pub(crate) fn tick() -> u64 {
    CLOCK.set(1 + if CLOCK.get() == 0 { NEXT_CLOCK.fetch_add(1, Relaxed) << TICK_BITS } else { CLOCK.get() });
    CLOCK.get()
}

impl Slot {
    /// What another thread has made is never a function's own, whenever that was.
    #[inline]
    pub fn predates(&self, time: u64) -> bool {
        self.born < time || self.born >> TICK_BITS != time >> TICK_BITS
    }
}

/// Whether this thread's reads are being recorded or replayed, which those of other threads would not be.
pub fn is_watched() -> bool {
    DEPTH.get() > 0 && WATCHES.with_borrow(|watches| watches.iter().any(|watch| watch.scope != Scope::Private))
}

/// Whether any watch is open on this thread.
pub(crate) fn is_on() -> bool {
    DEPTH.get() > 0
}

/// Runs `work`. If `is_timeless`, the slots that it makes count as older than any running function.
pub(crate) fn with_timeless<R>(is_timeless: bool, work: impl FnOnce() -> R) -> R {
    pelton_runtime::scoped(&IS_TIMELESS, is_timeless, work)
}

/// Runs `function` under a watch that begins with `readings`, and gives the readings as they are at its end.
pub(crate) fn run<R>(scope: Scope, readings: Readings, function: impl FnOnce() -> R) -> (R, Readings) {
    let positions = readings.iter().enumerate().map(|(position, (slot, _))| (slot.as_ptr(), position)).collect();
    let began = tick();
    WATCHES.with_borrow_mut(|watches| watches.push(Watch { began, scope, readings, positions }));
    DEPTH.set(DEPTH.get() + 1);
    let _end = pelton_runtime::defer(|| {
        DEPTH.set(DEPTH.get() - 1);
        WATCHES.with_borrow_mut(Vec::pop);
    });
    let result = function();
    (result, WATCHES.with_borrow_mut(|watches| std::mem::take(&mut watches[DEPTH.get() - 1].readings)))
}

/// What is seen in a slot that holds `value`, through the watches that began before `time`.
#[inline]
pub(crate) fn read(slot: &Arc<Slot>, value: Tensor, time: u64) -> Tensor {
    if DEPTH.get() == 0 { value } else { read_watched(slot, value, time) }
}

#[cold]
fn read_watched(slot: &Arc<Slot>, mut value: Tensor, time: u64) -> Tensor {
    WATCHES.with_borrow_mut(|watches| {
        for watch in watches.iter_mut().filter(|watch| watch.sees(slot) && watch.began < time) {
            let position = watch.position(slot, &value);
            if watch.scope != Scope::Record {
                value = watch.readings[position].1.clone();
            }
        }
    });
    value
}

/// Gives the value back unless a replay takes the write.
pub(crate) fn write(slot: &Arc<Slot>, value: Tensor) -> Option<Tensor> {
    if DEPTH.get() == 0 {
        return Some(value);
    }
    let replaced = WATCHES.with_borrow_mut(|watches| {
        let replay = watches.iter_mut().rfind(|watch| watch.takes(slot))?;
        let position = replay.position(slot, &value);
        Some(std::mem::replace(&mut replay.readings[position].1, value.clone()))
    });
    replaced.is_none().then_some(value)
}

/// Whether a write to the slot would go to a replay.
pub(crate) fn is_replayed(slot: &Arc<Slot>) -> bool {
    DEPTH.get() > 0 && WATCHES.with_borrow(|watches| watches.iter().any(|watch| watch.takes(slot)))
}
