//! Serves work that repeats from one arena.
//!
//! A run records the blocks that its thread takes and frees, and the next run gets a plan made from that record. It is
//! followed only while every event is the planned one, so no two live blocks can overlap, whatever the work does. From
//! the first difference on, blocks come from the allocator.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use memmap2::MmapRaw;

use super::cache::{CACHE, fresh_mapping, size_class};
use super::plan::{Event, MemoryPlan};
use super::{ALLOCATIONS, Block, LIVE, Origin, OutOfMemory, add_live};
use crate::sync::lock;

/// Later events are neither recorded nor planned, which bounds the cost of a long loop.
const MOST_EVENTS: usize = 1 << 16;
/// Work that keeps leaving its plans runs without one for longer and longer: for `2^misses / 8` runs.
const MOST_MISSES: u32 = 10;

thread_local!(static CURRENT: Cell<Option<NonNull<PlannedRun>>> = const { Cell::new(None) });

/// What is known of one piece of work.
#[derive(Default)]
pub struct Planner(Mutex<State>);

#[derive(Default)]
struct State {
    /// Planned when the next run starts, since much work is run only once.
    record: Option<Vec<Event<usize>>>,
    plan: Option<Arc<MemoryPlan>>,
    misses: u32,
    runs_to_skip: usize,
    /// Whether a record is planned only if the run before took as many bytes, which `last_bytes` then holds.
    is_wary: bool,
    last_bytes: Option<usize>,
}

impl Planner {
    /// For work whose sizes depend on data. It gets a plan only once it has repeated itself, since a run that leaves
    /// its plan holds both the arena and its blocks.
    pub fn wary() -> Self {
        Self(Mutex::new(State { is_wary: true, ..State::default() }))
    }

    /// Runs `work` on the plan, if there is one, and learns from the run unless that fails.
    pub fn run<T, E>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let Some(mut run) = self.start() else { return unplanned(work) };
        let result = with_current(Some(NonNull::from(&mut run)), work);
        if result.is_ok() {
            self.learn(run);
        }
        result
    }

    /// Never waits for the lock, which after a fork may be held for ever.
    fn start(&self) -> Option<PlannedRun> {
        let plan = {
            let mut state = self.0.try_lock().ok()?;
            if state.runs_to_skip > 0 {
                state.runs_to_skip -= 1;
                return None;
            }
            if let Some(record) = state.record.take() {
                state.plan = Some(Arc::new(MemoryPlan::new(&record)));
            }
            state.plan.clone()
        };
        let arena = match &plan {
            Some(plan) if plan.bytes > 0 => Some(Arena::new(plan.bytes)?),
            _ => None,
        };
        let record = Vec::with_capacity(plan.as_ref().map_or(0, |plan| plan.events.len()));
        Some(PlannedRun { record, is_on_plan: plan.is_some(), plan, arena })
    }

    fn learn(&self, PlannedRun { record, plan, is_on_plan, .. }: PlannedRun) {
        let Ok(mut state) = self.0.try_lock() else { return };
        if plan.as_ref().is_some_and(|plan| is_on_plan && plan.events.len() == record.len()) {
            state.misses = state.misses.saturating_sub(1);
            return;
        }
        let misses = (state.misses + u32::from(plan.is_some())).min(MOST_MISSES);
        let taken = |event: &Event<usize>| if let Event::Take { bytes, .. } = *event { bytes } else { 0 };
        let (is_wary, last_bytes) = (state.is_wary, Some(record.iter().map(taken).fold(0, usize::wrapping_add)));
        let record = (!is_wary || last_bytes == state.last_bytes).then_some(record);
        *state = State { record, plan: None, misses, runs_to_skip: (1 << misses) / 8, is_wary, last_bytes };
    }
}

/// Runs `work` apart from this thread's plan: for what differs from run to run, or keeps the blocks that it takes.
#[inline]
pub fn unplanned<T>(work: impl FnOnce() -> T) -> T {
    with_current(None, work)
}

#[inline]
fn with_current<T>(run: Option<NonNull<PlannedRun>>, work: impl FnOnce() -> T) -> T {
    crate::scoped(&CURRENT, run, work)
}

/// Takes a block on behalf of this thread's run, if there is one.
#[inline]
pub(super) fn take(bytes: usize) -> Result<Block, OutOfMemory> {
    match CURRENT.get() {
        // SAFETY: a run outlives the time that it is current, and its methods neither take nor free a `Block`.
        Some(mut run) => unsafe { run.as_mut() }.take(bytes),
        None => Block::allocate(bytes),
    }
}

#[inline]
pub(super) fn note_free(block: &Block) {
    if let Some(mut run) = CURRENT.get() {
        // SAFETY: as in `take`.
        unsafe { run.as_mut() }.note_free(block);
    }
}

struct PlannedRun {
    record: Vec<Event<usize>>,
    plan: Option<Arc<MemoryPlan>>,
    arena: Option<Arc<Arena>>,
    is_on_plan: bool,
}

impl PlannedRun {
    fn take(&mut self, bytes: usize) -> Result<Block, OutOfMemory> {
        if self.record.len() == MOST_EVENTS {
            return Block::allocate(bytes);
        }
        let offset = match self.expected() {
            Some(Event::Take { bytes: planned, at }) if planned == bytes => at,
            _ => {
                self.is_on_plan = false;
                None
            }
        };
        let block = match offset.zip(self.arena.as_ref()) {
            Some((offset, arena)) => {
                // SAFETY: the plan's blocks lie within the arena.
                let allocation = unsafe { NonNull::new_unchecked(arena.start().add(offset)) };
                Block { allocation, bytes, origin: Origin::Arena(arena.clone()) }
            }
            None => Block::allocate(bytes)?,
        };
        self.record.push(Event::Take { bytes, at: block.allocation.addr().get() });
        Ok(block)
    }

    fn note_free(&mut self, block: &Block) {
        if self.record.len() == MOST_EVENTS {
            return;
        }
        let address = block.allocation.addr().get();
        let offset = match (&block.origin, &self.arena) {
            (Origin::Arena(theirs), Some(ours)) if Arc::ptr_eq(theirs, ours) => Some(address - ours.start().addr()),
            _ => None,
        };
        self.is_on_plan = self.expected() == Some(Event::Free { at: offset });
        self.record.push(Event::Free { at: address });
    }

    fn expected(&self) -> Option<Event<Option<usize>>> {
        self.plan.as_ref().filter(|_| self.is_on_plan)?.events.get(self.record.len()).copied()
    }
}

/// Live as a whole from the start of a run until the run and all its blocks are gone, and cached after that.
pub(super) struct Arena {
    /// This is `None` only while the arena is dropped.
    mapping: Option<MmapRaw>,
    bytes: usize,
}

impl Arena {
    fn new(bytes: usize) -> Option<Arc<Self>> {
        let cached = lock(&CACHE).take_arena(bytes);
        let fresh = || fresh_mapping(size_class(bytes)?).inspect(|_| _ = ALLOCATIONS.fetch_add(1, Relaxed));
        let mapping = cached.or_else(fresh)?;
        lock(&CACHE).unused += mapping.len() - bytes;
        add_live(bytes);
        Some(Arc::new(Self { mapping: Some(mapping), bytes }))
    }

    fn start(&self) -> *mut u8 {
        self.mapping.as_ref().expect("a live arena has its mapping").as_mut_ptr()
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let Some(mapping) = self.mapping.take() else { return };
        LIVE.fetch_sub(self.bytes, Relaxed);
        let mut cache = lock(&CACHE);
        cache.unused -= mapping.len() - self.bytes;
        cache.put_arena(mapping);
    }
}
