//! The order of a pipeline's work. Each stage is a thread that serves one station of a conveyor.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};

use pelton_device::guarded;
use pelton_ir::{Error, Result, ensure};
use pelton_runtime::fork::generation;
use pelton_runtime::pool::spin_until;
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::sync::{lock, wait_until, without_host};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

use Direction::{Backward, Forward};

/// Items that come back through the stages, as in training.
#[derive(Clone, Copy)]
pub struct RoundTrips {
    pub count: usize,
    /// Whether the first may turn back before the last has gone through.
    pub alternate: bool,
}

/// What comes off the conveyor next.
pub enum Outcome<T> {
    Done(T),
    Failed { stage: usize, item: usize, error: Error },
    End,
}

/// Items pass the stages in order. In training each then comes back through them, and leaves at the first.
pub struct Conveyor<T> {
    /// One for each stage, and then the exit.
    stations: Vec<Station>,
    round_trips: Option<RoundTrips>,
    state: Mutex<State<T>>,
    generation: u32,
}

#[derive(Default)]
struct Station {
    changed: Condvar,
    /// Counts what may concern it, for a thread that spins before it sleeps.
    news: AtomicUsize,
}

struct State<T> {
    /// By station and direction.
    queues: Vec<[VecDeque<T>; 2]>,
    fed: usize,
    delivered: usize,
    /// No item from this one on is worked on.
    limit: usize,
    /// That of the earliest item.
    failure: Option<(usize, usize, Error)>,
}

impl<T: Send> Conveyor<T> {
    pub fn new(stages: usize, round_trips: Option<RoundTrips>) -> Self {
        let (stations, queues) = (0..=stages).map(|_| Default::default()).unzip();
        let limit = round_trips.map_or(usize::MAX, |trips| trips.count);
        let state = State { queues, fed: 0, delivered: 0, limit, failure: None };
        Self { stations, round_trips, state: Mutex::new(state), generation: generation() }
    }

    fn exit(&self) -> usize {
        self.stations.len() - 1
    }

    /// Tells whether more items would be worked on.
    pub fn feed(&self, item: T) -> bool {
        let mut state = lock(&self.state);
        state.queues[0][Forward as usize].push_back(item);
        state.fed += 1;
        let goes_on = state.fed < state.limit;
        drop(state);
        self.wake(0);
        goes_on
    }

    /// Says that no more items will be fed.
    pub fn close(&self) {
        let fed = lock(&self.state).fed;
        self.end_at(fed);
    }

    /// Each stage ends once it is done with its present item.
    pub fn stop(&self) {
        if self.generation == generation() {
            self.end_at(0);
        }
    }

    fn end_at(&self, item: usize) {
        let mut state = lock(&self.state);
        state.limit = state.limit.min(item);
        drop(state);
        (0..self.stations.len()).for_each(|station| self.wake(station));
    }

    fn wake(&self, station: usize) {
        self.stations[station].news.fetch_add(1, Relaxed);
        self.stations[station].changed.notify_one();
    }

    /// Waits for the next result. A failure comes after the results of all earlier items.
    pub fn next(&self) -> Result<Outcome<T>> {
        ensure!(
            self.generation == generation(),
            Runtime,
            "this run of the pipeline was left behind in a fork; start another"
        );
        let number = lock(&self.state).delivered;
        let item = self.take(self.exit(), Forward, number, None)?;
        let mut state = lock(&self.state);
        state.delivered += usize::from(item.is_some());
        Ok(match (item, &state.failure) {
            (Some(item), _) => Outcome::Done(item),
            (None, Some((item, stage, error))) => Outcome::Failed { stage: *stage, item: *item, error: error.clone() },
            (None, None) => Outcome::End,
        })
    }

    /// Does a stage's work, until there is none left.
    pub fn serve(&self, stage: usize, mut work: impl FnMut(Direction, T) -> Result<T>) {
        let mut unwoken = None;
        profile::name_row(&format!("stage {stage}"));
        for (direction, number) in self.schedule(stage) {
            let outcome = match self.take(stage, direction, number, unwoken.take()) {
                Ok(None) => return,
                Ok(Some(item)) => {
                    let name = format_args!("stage {stage}{}", if direction == Forward { "" } else { " backward" });
                    let details = || Details { note: format!("item {number}"), ..Details::named(name.to_string()) };
                    let _span = profile::span(Category::Stage, details);
                    guarded(|| work(direction, item))
                }
                Err(interruption) => Err(interruption),
            };
            let (station, direction) = self.after(stage, direction);
            match outcome {
                Ok(item) => lock(&self.state).queues[station][direction as usize].push_back(item),
                Err(error) => return self.fail(stage, number, error),
            }
            unwoken = Some(station);
        }
        unwoken.into_iter().for_each(|station| self.wake(station));
    }

    pub fn fail(&self, stage: usize, item: usize, error: Error) {
        let mut state = lock(&self.state);
        if state.failure.as_ref().is_none_or(|(earliest, ..)| item < *earliest) {
            state.failure = Some((item, stage, error));
        }
        drop(state);
        self.end_at(if self.round_trips.is_some() { 0 } else { item });
    }

    /// When forward and backward work alternate, a stage holds at most as many items as there are stages from it on.
    fn schedule(&self, stage: usize) -> impl Iterator<Item = (Direction, usize)> {
        let count = self.round_trips.map(|trips| trips.count);
        let lead = match self.round_trips {
            Some(RoundTrips { count, alternate: false }) => count.saturating_sub(1),
            _ => self.exit() - 1 - stage,
        };
        (0..count.map_or(usize::MAX, |count| count + lead)).flat_map(move |turn| {
            let forward = count.is_none_or(|count| turn < count).then_some((Forward, turn));
            forward.into_iter().chain(count.and(turn.checked_sub(lead)).map(|number| (Backward, number)))
        })
    }

    fn after(&self, stage: usize, direction: Direction) -> (usize, Direction) {
        match direction {
            Forward if self.round_trips.is_some() && stage + 1 == self.exit() => (stage, Backward),
            Forward => (stage + 1, Forward),
            Backward => stage.checked_sub(1).map_or((self.exit(), Forward), |earlier| (earlier, Backward)),
        }
    }

    /// None if the item will not come. Another station is woken first, but only when it can have the host's lock.
    fn take(&self, station: usize, direction: Direction, number: usize, unwoken: Option<usize>) -> Result<Option<T>> {
        let is_decided =
            |state: &mut State<T>| number >= state.limit || !state.queues[station][direction as usize].is_empty();
        let Station { changed, news } = &self.stations[station];
        let seen = news.load(Relaxed);
        if is_decided(&mut lock(&self.state)) {
            unwoken.into_iter().for_each(|other| self.wake(other));
        } else {
            without_host(|| {
                unwoken.into_iter().for_each(|other| self.wake(other));
                spin_until(|| news.load(Relaxed) != seen);
            });
            wait_until(&self.state, changed, is_decided)?;
        }
        let mut state = lock(&self.state);
        Ok(if number < state.limit { state.queues[station][direction as usize].pop_front() } else { None })
    }
}
