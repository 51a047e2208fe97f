//! Which of a device's work is done. A ticket costs nothing: an event is recorded only when somebody asks about one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pelton_ir::Result;
use pelton_provider::{Counters, Ticket, lock};

use crate::driver::{Driver, Stream};

/// A wait spins for so long, since a nap would take longer than most steps. Then it naps.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

pub struct Timeline<D: Driver> {
    issued: AtomicU64,
    reached: AtomicU64,
    /// Events of the compute stream, each after the work of its ticket.
    marks: Mutex<VecDeque<(Ticket, Arc<D::Event>)>>,
}

impl<D: Driver> Timeline<D> {
    pub fn new() -> Self {
        Self { issued: AtomicU64::new(0), reached: AtomicU64::new(0), marks: Mutex::default() }
    }

    /// Called after work has been given to the device.
    pub fn advance(&self) -> Ticket {
        self.issued.fetch_add(1, SeqCst) + 1
    }

    pub fn ticket(&self) -> Ticket {
        self.issued.load(SeqCst)
    }

    /// An event after the ticket's work. Asking for it at once keeps later work out of a later wait.
    pub fn mark(&self, driver: &D, ticket: Ticket) -> Result<(Ticket, Arc<D::Event>)> {
        let mut marks = lock(&self.marks);
        if let Some(mark) = marks.iter().find(|(marked, _)| *marked >= ticket) {
            return Ok(mark.clone());
        }
        let mark = (self.ticket(), Arc::new(driver.record(Stream::Compute)?));
        marks.push_back(mark.clone());
        Ok(mark)
    }

    pub fn wait(&self, driver: &D, ticket: Ticket, timeout: Option<Duration>, counters: &Counters) -> Result<bool> {
        if ticket <= self.reached.load(SeqCst) {
            return Ok(true);
        }
        let (marked, event) = self.mark(driver, ticket)?;
        if !wait_for(driver, &event, timeout)? {
            return Ok(false);
        }
        counters.waits.add(usize::from(timeout != Some(Duration::ZERO)));
        self.reached.fetch_max(marked, SeqCst);
        lock(&self.marks).retain(|(other, _)| *other > marked);
        Ok(true)
    }
}

/// Whether the event is done within the time, if one is given.
pub fn wait_for<D: Driver>(driver: &D, event: &D::Event, timeout: Option<Duration>) -> Result<bool> {
    let began = Instant::now();
    while !driver.is_done(event)? {
        match began.elapsed() {
            waited if timeout.is_some_and(|timeout| waited >= timeout) => return Ok(false),
            waited if waited < SPIN => std::thread::yield_now(),
            _ => std::thread::sleep(NAP),
        }
    }
    Ok(true)
}
