//! Turns a record of allocations into offsets in one arena.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::ALIGNMENT;

/// In a record, `at` is a block's address. In a plan, it is the offset in the arena, or none for the allocator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Event<At> {
    Take { bytes: usize, at: At },
    Free { at: At },
}

/// Blocks that are live at once do not overlap, and all lie within `bytes`.
pub(super) struct MemoryPlan {
    pub events: Vec<Event<Option<usize>>>,
    pub bytes: usize,
}

impl MemoryPlan {
    /// Blocks that the record does not both take and free, such as results, are left to the allocator.
    pub fn new(record: &[Event<usize>]) -> Self {
        let mut freed_by = vec![None; record.len()];
        let mut live = HashMap::new();
        for (time, event) in record.iter().enumerate() {
            match *event {
                Event::Take { at, .. } => _ = live.insert(at, time),
                Event::Free { at } => live.remove(&at).into_iter().for_each(|taken| freed_by[taken] = Some(time)),
            }
        }

        let mut space = Space::default();
        let mut freed = vec![None; record.len()];
        let place = |(time, event): (usize, &Event<usize>)| match *event {
            Event::Take { bytes, .. } => {
                let at = freed_by[time].map(|end| {
                    let len = bytes.max(1).next_multiple_of(ALIGNMENT);
                    freed[end].insert((space.take(len), len)).0
                });
                Event::Take { bytes, at }
            }
            Event::Free { .. } => {
                freed[time].inspect(|&(start, len)| space.free(start, len, time));
                Event::Free { at: freed[time].map(|(start, _)| start) }
            }
        };
        let events = record.iter().enumerate().map(place).collect();
        Self { events, bytes: space.end }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hole {
    len: usize,
    freed: Reverse<usize>,
    start: usize,
}

/// Gives out the smallest hole that fits, and of equal ones the last freed, which is the likeliest to be in cache.
#[derive(Default)]
struct Space {
    by_fit: BTreeSet<Hole>,
    by_start: BTreeMap<usize, Hole>,
    end: usize,
}

impl Space {
    fn take(&mut self, len: usize) -> usize {
        let best = self.by_fit.range(Hole { len, freed: Reverse(usize::MAX), start: 0 }..).next().copied();
        let Some(hole) = best else {
            let start = self.remove_ending_at(self.end).map_or(self.end, |last| last.start);
            self.end = start + len;
            return start;
        };
        self.remove(hole.start);
        if hole.len > len {
            self.insert(Hole { start: hole.start + len, len: hole.len - len, ..hole });
        }
        hole.start
    }

    fn free(&mut self, start: usize, len: usize, time: usize) {
        let [before, after] =
            [self.remove_ending_at(start), self.remove(start + len)].map(|hole| hole.map_or(0, |hole| hole.len));
        self.insert(Hole { start: start - before, len: before + len + after, freed: Reverse(time) });
    }

    fn insert(&mut self, hole: Hole) {
        self.by_fit.insert(hole);
        self.by_start.insert(hole.start, hole);
    }

    fn remove(&mut self, start: usize) -> Option<Hole> {
        self.by_fit.take(&self.by_start.remove(&start)?)
    }

    fn remove_ending_at(&mut self, end: usize) -> Option<Hole> {
        let (&start, _) = self.by_start.range(..end).next_back().filter(|(_, hole)| hole.start + hole.len == end)?;
        self.remove(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_blocks_never_overlap_and_waste_little() {
        let mut seed = 1u64;
        let mut random = |below: usize| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) as usize % below
        };
        let (mut record, mut live) = (Vec::new(), Vec::new());
        for at in 0..5000 {
            if random(200) < live.len() {
                record.push(Event::Free { at: live.swap_remove(random(live.len())) });
            } else {
                record.push(Event::Take { bytes: random(4) * random(30_000), at });
                live.push(at);
            }
        }

        let plan = MemoryPlan::new(&record);
        let (mut ends, mut peak, mut unplanned) = (BTreeMap::new(), 0, 0);
        for event in plan.events {
            match event {
                Event::Take { bytes, at: Some(start) } => {
                    let end = start + bytes.max(1);
                    assert!(start.is_multiple_of(ALIGNMENT) && end <= plan.bytes);
                    assert!(ends.iter().all(|(&other, &other_end)| other_end <= start || end <= other));
                    ends.insert(start, end);
                    peak = peak.max(ends.iter().map(|(start, end)| end - start).sum());
                }
                Event::Take { at: None, .. } => unplanned += 1,
                Event::Free { at } => assert!(ends.remove(&at.unwrap()).is_some()),
            }
        }
        assert_eq!((ends.len(), unplanned), (0, live.len()));
        assert!(plan.bytes < peak + peak / 4, "{} for {peak}", plan.bytes);
    }
}
