//! Freed mappings, kept for reuse within a bound.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::{LIVE, PEAK};
use crate::pages::{self, PAGE};
use crate::site::Site;
use crate::sync::lock;

/// Live and cached bytes together stay under the most that was ever live, times this, plus the slack.
const FOOTPRINT_FACTOR: usize = 2;
const FOOTPRINT_SLACK: usize = 16 << 20;
const MOST_CACHED_BYTES: usize = 2 << 30;
const MOST_CACHED_BLOCKS: usize = 4096;

pub(super) static CACHE: Mutex<Cache> = Mutex::new(Cache::new());

#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub start: NonNull<u8>,
    pub bytes: usize,
}

// SAFETY: a mapping is plain memory with one owner, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// A fresh one, for which the cache is emptied if need be.
    pub fn new(bytes: usize) -> Option<Self> {
        let start = pages::map(bytes).or_else(|| {
            lock(&CACHE).shrink_to(0);
            pages::map(bytes)
        })?;
        Some(Self { start, bytes })
    }
}

/// Rounds up to one of eight sizes per power of two, so that similar requests share mappings.
pub(super) fn size_class(bytes: usize) -> Option<usize> {
    bytes.checked_next_multiple_of(((1 << bytes.ilog2()) / 8).max(PAGE))
}

/// Free mappings, oldest first.
struct Shelf {
    free: VecDeque<Mapping>,
    bytes: usize,
}

impl Shelf {
    const EMPTY: Self = Self { free: VecDeque::new(), bytes: 0 };

    /// The newest that fits, since it may still be in the processor's cache.
    fn take(&mut self, fits: impl Fn(usize) -> bool) -> Option<Mapping> {
        let mapping = self.free.remove(self.free.iter().rposition(|mapping| fits(mapping.bytes))?)?;
        self.bytes -= mapping.bytes;
        Some(mapping)
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.free.iter().map(|mapping| mapping.bytes)
    }

    fn put(&mut self, mapping: Mapping) {
        self.bytes += mapping.bytes;
        self.free.push_back(mapping);
    }

    fn shrink_to(&mut self, bytes: usize) {
        while (self.bytes > bytes || self.free.len() > MOST_CACHED_BLOCKS)
            && let Some(oldest) = self.free.pop_front()
        {
            self.bytes -= oldest.bytes;
            // SAFETY: the shelf owned this mapping, and has forgotten it.
            unsafe { pages::unmap(oldest.start, oldest.bytes) };
        }
    }
}

pub(super) struct Cache {
    blocks: Shelf,
    /// All programs share these, so there are no more of them than have been in use at once.
    arenas: Shelf,
    /// What the arenas in use have beyond their plans, and the blocks in use beyond their size classes.
    pub unused: usize,
    /// By address, the bytes and the site of each large block in use.
    pub listed: BTreeMap<usize, (usize, Option<Site>)>,
}

impl Cache {
    const fn new() -> Self {
        Self { blocks: Shelf::EMPTY, arenas: Shelf::EMPTY, unused: 0, listed: BTreeMap::new() }
    }

    pub fn bytes(&self) -> usize {
        self.blocks.bytes + self.arenas.bytes + self.unused
    }

    /// The smallest that has at most twice the size. If there is none, this frees one that the new block can stand in
    /// for, so that sizes which vary from call to call do not each keep blocks of their own.
    pub fn take_block(&mut self, class: usize) -> Option<Mapping> {
        if let Some(exact) = self.blocks.take(|bytes| bytes == class) {
            return Some(exact);
        }
        let serves = |mapping: usize, class: usize| (class..=class.saturating_mul(2)).contains(&mapping);
        if let Some(best) = self.blocks.sizes().filter(|&bytes| serves(bytes, class)).min() {
            self.unused += best - class;
            return self.blocks.take(|bytes| bytes == best);
        }
        if let Some(outgrown) = self.blocks.take(|bytes| serves(class, bytes)) {
            // SAFETY: the shelf owned this mapping, and has forgotten it.
            unsafe { pages::unmap(outgrown.start, outgrown.bytes) };
        }
        None
    }

    /// `class` is what it was taken for.
    pub fn put_block(&mut self, mapping: Mapping, class: usize) {
        self.unused -= mapping.bytes - class;
        self.listed.remove(&mapping.start.addr().get());
        self.blocks.put(mapping);
        self.keep_bound();
    }

    /// If none is large enough, this frees what the new one will replace: the smaller arenas, and its size in blocks.
    pub fn take_arena(&mut self, needed: usize) -> Option<Mapping> {
        let arena = self.arenas.take(|bytes| bytes >= needed);
        if arena.is_none() {
            self.arenas.shrink_to(0);
            self.blocks.shrink_to(self.blocks.bytes.saturating_sub(needed));
        }
        arena
    }

    pub fn put_arena(&mut self, mapping: Mapping) {
        self.arenas.put(mapping);
        self.keep_bound();
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        self.arenas.shrink_to(bytes);
        self.blocks.shrink_to((bytes - self.arenas.bytes).min(MOST_CACHED_BYTES));
    }

    fn keep_bound(&mut self) {
        let footprint = PEAK.load(Relaxed).saturating_mul(FOOTPRINT_FACTOR).saturating_add(FOOTPRINT_SLACK);
        self.shrink_to(footprint.saturating_sub(LIVE.load(Relaxed)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_vary_share_their_blocks() {
        let mut cache = Cache::new();
        let mut fresh_blocks = |pages: usize| {
            let (class, mut fresh) = (pages * PAGE, 0);
            let take = |()| cache.take_block(class).or_else(|| Mapping::new(class).inspect(|_| fresh += 1)).unwrap();
            [(); 3].map(take).into_iter().for_each(|mapping| cache.put_block(mapping, class));
            fresh
        };
        assert_eq!([20, 28, 24, 32, 20, 28, 24, 32].map(&mut fresh_blocks), [3, 3, 0, 3, 0, 0, 0, 0]);
        assert_eq!(cache.bytes(), 3 * 32 * PAGE);
        cache.shrink_to(0);
    }
}
