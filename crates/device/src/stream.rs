//! A queue of work that one thread runs in order, bounded in tasks, work and bytes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pelton_ir::{Error, Result, error};
use pelton_runtime::fork::{Pass, ProcessLocal};
use pelton_runtime::profile::{self, Category, Details, Timer};
use pelton_runtime::sync::{become_worker, is_uninterrupted, lock, wait_until};

use crate::failure::{Failure, raise_unseen_on};
use crate::schedule::guarded;
use crate::{Event, Load, callback};

const MOST_TASKS: usize = 4096;
const MOST_LOAD: Load = Load { nanoseconds: 4_000_000_000, bytes: 1 << 30 };
/// At exit, a task is taken to be endless once it has run for this long and for so many times its estimate.
const PATIENCE: (Duration, u32) = (Duration::from_secs(1), 50);
const LINGER: Duration = Duration::from_micros(100);

/// Its thread starts with the first task. After a fork, the child's stream is empty.
#[derive(Default)]
pub struct Stream {
    queue: ProcessLocal<Arc<Queue>>,
    row: OnceLock<String>,
    lingers: bool,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
    has_room: Condvar,
    /// Set by the first ticket: the profiler's name for the thread, and whether the thread lingers.
    purpose: OnceLock<(String, bool)>,
    submitted: AtomicUsize,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    /// The queued tasks and the running one.
    unfinished: usize,
    load: Load,
    /// Set at the bound and cleared at half of it, so that the producer is not woken for each task.
    is_full: bool,
    has_thread: bool,
    is_idle: bool,
    is_closed: bool,
    finished: usize,
    /// The estimate for the task that is running, or ran last.
    running: Load,
}

impl State {
    fn exceeds(&self, part_of_bound: usize) -> bool {
        self.unfinished * part_of_bound > MOST_TASKS
            || self.load.nanoseconds > MOST_LOAD.nanoseconds / part_of_bound
            || self.load.bytes > MOST_LOAD.bytes / part_of_bound
    }
}

struct Task {
    work: Box<dyn FnOnce() + Send>,
    load: Load,
    pass: Pass,
    queued: Option<Timer>,
}

/// The right to queue one task. All waiting happens in getting it, so that what follows cannot be interrupted.
pub struct Ticket {
    queue: Arc<Queue>,
    pass: Pass,
}

impl Stream {
    /// For the profiler. The first name stays.
    pub fn name(&self, owner: &str) {
        self.row.get_or_init(|| format!("{owner} stream"));
    }

    pub fn named(owner: &str) -> Self {
        let stream = Self::default();
        stream.name(owner);
        stream
    }

    /// One for many short tasks, whose thread spins for a moment before it sleeps. Waking it costs more than a task.
    pub fn lingering() -> Self {
        let mut stream = Self::default();
        stream.lingers = true;
        stream
    }

    /// Waits for room in the queue, and for any fork that is being prepared.
    pub fn ticket(&self) -> Result<Ticket> {
        let queue = self.queue.get();
        queue.purpose.get_or_init(|| (self.row.get().map_or("stream", String::as_str).into(), self.lingers));
        if callback::is_running() {
            return Ok(Ticket { queue: queue.clone(), pass: Pass::nested() });
        }
        if !is_uninterrupted() {
            wait_until(&queue.state, &queue.has_room, |state| !state.is_full)?;
        }
        Ok(Ticket { queue: queue.clone(), pass: Pass::acquire()? })
    }

    /// Waits for the work queued so far, and gives the first failure that nobody has seen.
    pub fn sync(&self) -> Result<()> {
        let state = &self.queue.get().state;
        if lock(state).unfinished > 0 {
            self.run(|| Ok(()))?;
        }
        raise_unseen_on(std::ptr::from_ref(self).addr())
    }

    /// Waits for the work queued so far, unless a task of it seems never to end, as a compiled loop may not.
    pub fn wait_patiently(&self) -> Result<()> {
        let Queue { state, has_room, .. } = &**self.queue.get();
        let (first, end) = {
            let state = lock(state);
            (state.finished, state.finished + state.unfinished)
        };
        let progress = Mutex::new((first, Instant::now()));
        Ok(wait_until(state, has_room, |state| {
            let (finished, since) = &mut *lock(&progress);
            if std::mem::replace(finished, state.finished) != state.finished {
                *since = Instant::now();
            }
            let estimate = Duration::from_nanos(state.running.nanoseconds as u64);
            state.finished >= end || since.elapsed() > PATIENCE.0 + estimate * PATIENCE.1
        })?)
    }

    /// Does slow work on the stream's thread after what is queued, so that its caller's wait can be interrupted.
    pub fn run(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        if callback::is_running() {
            return work();
        }
        let outcome = Arc::new(Event::pending());
        let signal = outcome.clone();
        self.ticket()?.started()?.submit(Load::default(), move || signal.complete(guarded(work)));
        outcome.wait()?.clone()
    }

    /// Queues work after what is queued, without waiting for it, and ignores its failure.
    pub fn enqueue(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.ticket()?.started()?.submit(Load::default(), move || drop(guarded(work)));
        Ok(())
    }

    /// Queues work on behalf of work that is running, without waiting for anything, and ignores its failure.
    pub fn post(&self, work: impl FnOnce() -> Result<()> + Send + 'static) {
        if let Ok(ticket) = (Ticket { queue: self.queue.get().clone(), pass: Pass::nested() }).started() {
            ticket.submit(Load::default(), move || drop(guarded(work)));
        }
    }

    /// Makes a failure that a later step, save or sync raises, unless the user has seen it by then.
    pub(crate) fn fail(&self, error: Error) -> Arc<Failure> {
        Failure::listed(error, std::ptr::from_ref(self).addr())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let queue = self.queue.get();
        lock(&queue.state).is_closed = true;
        queue.has_work.notify_one();
    }
}

impl Ticket {
    /// Makes sure that there is a thread to serve it.
    pub(crate) fn started(self) -> Result<Self> {
        let mut state = lock(&self.queue.state);
        if !state.has_thread {
            let queue = self.queue.clone();
            let spawned = std::thread::Builder::new().name("pelton-stream".into()).spawn(move || queue.serve());
            spawned.map_err(|reason| error!(Runtime, "cannot start a thread: {reason}"))?;
            state.has_thread = true;
        }
        drop(state);
        Ok(self)
    }

    /// `work` must not panic.
    pub(crate) fn submit(self, load: Load, work: impl FnOnce() + Send + 'static) {
        let load =
            Load { nanoseconds: load.nanoseconds.min(MOST_LOAD.nanoseconds), bytes: load.bytes.min(MOST_LOAD.bytes) };
        let task = Task {
            work: Box::new(work),
            load,
            pass: self.pass,
            queued: profile::span(Category::Queue, || Details::named("queued")),
        };
        let mut state = lock(&self.queue.state);
        state.tasks.push_back(task);
        state.unfinished += 1;
        state.load.nanoseconds += load.nanoseconds;
        state.load.bytes += load.bytes;
        state.is_full |= state.exceeds(1);
        let is_idle = std::mem::take(&mut state.is_idle);
        drop(state);
        self.queue.submitted.fetch_add(1, Relaxed);
        if is_idle {
            self.queue.has_work.notify_one();
        }
    }
}

impl Queue {
    fn serve(&self) {
        become_worker();
        let (row, lingers) = self.purpose.get().map_or(("stream", false), |(row, lingers)| (row, *lingers));
        profile::name_row(row);
        while let Some(Task { work, load, pass, queued }) = self.next() {
            drop(queued);
            work();
            let mut state = lock(&self.state);
            state.unfinished -= 1;
            state.finished += 1;
            state.load.nanoseconds -= load.nanoseconds;
            state.load.bytes -= load.bytes;
            if state.is_full && !state.exceeds(2) {
                state.is_full = false;
                self.has_room.notify_all();
            }
            let finished = state.finished;
            drop((state, pass));
            if lingers {
                let began = Instant::now();
                while self.submitted.load(Relaxed) == finished && began.elapsed() < LINGER {
                    std::hint::spin_loop();
                }
            }
        }
    }

    fn next(&self) -> Option<Task> {
        let mut state = lock(&self.state);
        while state.tasks.is_empty() && !state.is_closed {
            state.is_idle = true;
            state = self.has_work.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.tasks.pop_front().inspect(|task| state.running = task.load)
    }
}
