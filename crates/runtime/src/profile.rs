//! The profiler. While it is off, asking for a span costs one load.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::fork::ProcessLocal;
use crate::site::Site;
use crate::sync::lock;

/// Later ones are only counted.
pub const MOST_SPANS: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Category {
    /// Checking, recording and starting an operation.
    Dispatch,
    /// A task's time in its stream's queue. These overlap.
    Queue,
    /// A thread's wait for another.
    Wait,
    Kernel,
    Program,
    Compile,
    Copy,
    Callback,
    Collective,
    Stage,
}

#[derive(Default)]
pub struct Details {
    pub name: Cow<'static, str>,
    pub site: Option<Site>,
    /// The types of the operands and results, or the like.
    pub note: String,
    pub flops: usize,
    pub bytes: usize,
}

impl Details {
    pub fn named(name: impl Into<Cow<'static, str>>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

pub struct Span {
    pub category: Category,
    pub details: Details,
    pub row: Row,
    pub step: u64,
    pub began: Instant,
    pub ended: Instant,
}

/// A thread, with a name if it is one of ours.
#[derive(Clone)]
pub struct Row {
    pub thread: u64,
    pub name: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Recording {
    pub spans: Vec<Span>,
    pub dropped: usize,
}

static IS_ON: AtomicBool = AtomicBool::new(false);
static STEP: AtomicU64 = AtomicU64::new(0);
static NEXT_THREAD: AtomicU64 = AtomicU64::new(0);
static RECORDING: ProcessLocal<Mutex<Recording>> = ProcessLocal::new();

thread_local!(static ROW: RefCell<Row> = RefCell::new(Row { thread: NEXT_THREAD.fetch_add(1, Relaxed), name: None }));

#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub fn set_on(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
}

/// What has been recorded since the last call.
pub fn take() -> Recording {
    std::mem::take(&mut *lock(RECORDING.get()))
}

pub fn step() -> u64 {
    STEP.load(Relaxed)
}

pub fn end_step() {
    STEP.fetch_add(1, Relaxed);
}

pub fn name_row(name: &str) {
    ROW.with_borrow_mut(|row| row.name = Some(name.into()));
}

/// Times what happens until the timer is dropped.
#[inline]
#[must_use]
pub fn span(category: Category, details: impl FnOnce() -> Details) -> Option<Timer> {
    is_on().then(|| Timer::start(category, details()))
}

pub struct Timer(Box<(Category, Details, u64, Instant)>);

impl Timer {
    #[cold]
    fn start(category: Category, details: Details) -> Self {
        Self(Box::new((category, details, step(), Instant::now())))
    }
}

impl Drop for Timer {
    #[cold]
    fn drop(&mut self) {
        let (ended, (category, details, step, began)) = (Instant::now(), &mut *self.0);
        let Some(row) = ROW.try_with(|row| row.borrow().clone()).ok().filter(|_| is_on()) else { return };
        let span =
            Span { category: *category, details: std::mem::take(details), row, step: *step, began: *began, ended };
        let mut recording = lock(RECORDING.get());
        if recording.spans.len() < MOST_SPANS { recording.spans.push(span) } else { recording.dropped += 1 }
    }
}
