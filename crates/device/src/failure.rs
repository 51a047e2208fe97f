//! Late errors. Each poisons the results that depend on it, and stays on a list until somebody has seen it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pelton_ir::{Error, Result, error};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::lock;

use crate::{Stream, doubt};

/// So many unseen failures are no longer one bad batch that its program is about to notice.
const MANY: usize = 16;

/// One bad batch may cost a few updates, as of two models that share it. One that costs so many lives on in the program's
/// state, and would stop all further training.
const LASTING: usize = 4;

static ROUND: AtomicU64 = AtomicU64::new(0);
static COUNT: AtomicU64 = AtomicU64::new(0);
static UNSEEN: ProcessLocal<Mutex<Vec<Unseen>>> = ProcessLocal::new();

thread_local!(static IS_AWAITED: Cell<bool> = const { Cell::new(false) });

/// Runs `work`, which waits for the results that it gives and raises their errors itself. Any other failure of its
/// operations has no bearing on the user, and so is not listed.
pub fn awaited<R>(work: impl FnOnce() -> R) -> R {
    pelton_runtime::scoped(&IS_AWAITED, true, work)
}

/// Makes queued `work` as [`awaited`] as the code that queues it.
pub(crate) fn as_awaited_as_now(work: impl FnOnce()) -> impl FnOnce() {
    let is_awaited = IS_AWAITED.get();
    move || pelton_runtime::scoped(&IS_AWAITED, is_awaited, work)
}

/// Gives a function that makes a failure later as [`Stream::fail`] would now.
pub(crate) fn later_on(stream: &Stream) -> impl FnOnce(Error) -> Arc<Failure> + use<> {
    let (is_awaited, stream) = (IS_AWAITED.get(), std::ptr::from_ref(stream).addr());
    move |error| pelton_runtime::scoped(&IS_AWAITED, is_awaited, || Failure::listed(error, stream))
}

pub(crate) struct Failure {
    error: Error,
    /// Larger for a later one.
    number: u64,
    /// The last round whose updates it has cancelled, and how many rounds those have been.
    cancelled: Mutex<(Option<Round>, usize)>,
}

/// The updates that belong together: those of one compiled call, or the eager ones after one backward pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Round(u64);

impl Round {
    #[inline]
    pub(crate) fn present() -> Self {
        Self(ROUND.load(Relaxed))
    }

    pub(crate) fn begin() -> Self {
        Self(ROUND.fetch_add(1, Relaxed) + 1)
    }
}

struct Unseen {
    failure: Arc<Failure>,
    /// The address of the stream on which it arose.
    stream: usize,
    /// The models that have begun a step since.
    stepped: Vec<usize>,
}

impl Failure {
    /// One that is not listed, since its cause is already on its way to the user.
    pub(crate) fn new(error: Error) -> Arc<Self> {
        Arc::new(Self { error, number: COUNT.fetch_add(1, Relaxed), cancelled: Mutex::default() })
    }

    pub(crate) fn listed(error: Error, stream: usize) -> Arc<Self> {
        if IS_AWAITED.get() {
            return Self::new(error);
        }
        // Dropping a host's exception can run its code, so that happens after the lock is released.
        let mut dropped = Vec::new();
        let (failure, unseen) = (Self::new(error), &mut *lock(UNSEEN.get()));
        if unseen.len() == unseen.capacity() {
            // One that no tensor holds can only be raised from here, and the first few of those speak for the rest.
            let mut unheld = 0;
            let is_spare = |Unseen { failure, .. }: &mut Unseen| {
                unheld += usize::from(!failure.is_seen() && Arc::strong_count(failure) == 1);
                failure.is_seen() || (Arc::strong_count(failure) == 1 && unheld > MANY)
            };
            dropped.extend(unseen.extract_if(.., is_spare));
            unseen.reserve(unseen.len());
        }
        unseen.push(Unseen { failure: failure.clone(), stream, stepped: Vec::new() });
        failure
    }

    fn is_seen(&self) -> bool {
        self.error.is_seen()
    }

    pub(crate) fn peek(&self) -> Error {
        self.error.clone()
    }

    /// The error, for the user's eyes: after this only reading a result that it has poisoned raises it.
    pub(crate) fn report(&self) -> Error {
        self.error.mark_seen();
        self.error.clone()
    }

    /// Notes that state has kept its old value because of this failure. A program that has caught the failure believes
    /// that it has gone on, so it gets a new error if its updates keep being cancelled.
    pub(crate) fn cancels(&self, round: Round, stream: &Stream) {
        let is_lasting = {
            let (last, rounds) = &mut *lock(&self.cancelled);
            let is_new = last.replace(round) != Some(round);
            *rounds += usize::from(is_new);
            is_new && *rounds >= LASTING
        };
        if is_lasting && self.is_seen() {
            stream.fail(error!(
                Runtime,
                "updates keep being dropped, because they depend on a result that failed earlier; reset what carries \
                 it from step to step, such as a hidden state or a buffer of gradients. The failure was: {}",
                self.error
            ));
        }
    }

    /// The one that poisons a result which depends on both. It speaks for the other from then on, so that a bad batch
    /// is one error however many operations it has failed.
    pub(crate) fn joined(a: Arc<Self>, b: Arc<Self>) -> Arc<Self> {
        let rank = |failure: &Self| (failure.is_seen(), failure.number);
        let (first, second) = if rank(&a) <= rank(&b) { (a, b) } else { (b, a) };
        if !first.error.is_echo_of(&second.error) {
            second.error.mark_seen();
        }
        first
    }
}

/// Raises the first of the unseen failures that `is_due` picks, and takes all of those off the list.
fn raise(mut is_due: impl FnMut(&mut Unseen) -> bool) -> Result<()> {
    if COUNT.load(Relaxed) == 0 {
        return Ok(());
    }
    let taken: Vec<_> = lock(UNSEEN.get()).extract_if(.., |entry| entry.failure.is_seen() || is_due(entry)).collect();
    let first = taken.iter().find(|entry| !entry.failure.is_seen());
    first.map_or(Ok(()), |entry| Err(entry.failure.report()))
}

pub(crate) fn raise_unseen_on(stream: usize) -> Result<()> {
    doubt::settle_all();
    raise(|entry| entry.stream == stream)
}

/// Raises the first failure so far that nobody has seen. It waits for no queued work.
pub fn raise_unseen() -> Result<()> {
    doubt::settle_all();
    raise(|_| true)
}

/// Called as a step of a model begins, which any number that stays the same names. It raises a failure that was already
/// unseen at that model's step before. A newer one is left for the program to find, as when it reads the step's loss.
pub fn raise_unseen_at_step(model: usize) -> Result<()> {
    raise(|Unseen { stepped, .. }| {
        let is_overdue = stepped.contains(&model);
        stepped.extend((!is_overdue).then_some(model));
        is_overdue
    })
}

/// Called as a backward pass begins. It raises if many failures are unseen, since a training loop may have no optimizer,
/// and so no step to tell.
pub fn begin_backward() -> Result<()> {
    Round::begin();
    let count = || lock(UNSEEN.get()).iter().filter(|entry| !entry.failure.is_seen()).take(MANY).count();
    if COUNT.load(Relaxed) >= MANY as u64 && count() == MANY { raise_unseen() } else { Ok(()) }
}
