//! Freed mappings, kept for reuse within a bound.

use std::collections::{BTreeMap, VecDeque};

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;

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

/// Maps new pages, and empties the cache for them if need be. Dropping them gives them back to the operating system.
pub(super) fn fresh_mapping(bytes: usize) -> Option<MmapRaw> {
    let pages = pages::map(bytes).or_else(|_| {
        lock(&CACHE).shrink_to(0);
        pages::map(bytes)
    });
    pages.ok().map(MmapRaw::from)
}

/// Rounds up to one of eight sizes per power of two, so that similar requests share mappings.
pub(super) fn size_class(bytes: usize) -> Option<usize> {
    bytes.checked_next_multiple_of(((1 << bytes.ilog2()) / 8).max(PAGE))
}

/// Free mappings, oldest first.
struct Shelf {
    free: VecDeque<MmapRaw>,
    bytes: usize,
}

impl Shelf {
    const EMPTY: Self = Self { free: VecDeque::new(), bytes: 0 };

    /// The newest that fits, since it may still be in the processor's cache.
    fn take(&mut self, fits: impl Fn(usize) -> bool) -> Option<MmapRaw> {
        let mapping = self.free.remove(self.free.iter().rposition(|mapping| fits(mapping.len()))?)?;
        self.bytes -= mapping.len();
        Some(mapping)
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.free.iter().map(MmapRaw::len)
    }

    fn put(&mut self, mapping: MmapRaw) {
        self.bytes += mapping.len();
        self.free.push_back(mapping);
    }

    fn shrink_to(&mut self, bytes: usize) {
        while (self.bytes > bytes || self.free.len() > MOST_CACHED_BLOCKS)
            && let Some(oldest) = self.free.pop_front()
        {
            self.bytes -= oldest.len();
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
    pub fn take_block(&mut self, class: usize) -> Option<MmapRaw> {
        if let Some(exact) = self.blocks.take(|bytes| bytes == class) {
            return Some(exact);
        }
        let serves = |mapping: usize, class: usize| (class..=class.saturating_mul(2)).contains(&mapping);
        if let Some(best) = self.blocks.sizes().filter(|&bytes| serves(bytes, class)).min() {
            self.unused += best - class;
            return self.blocks.take(|bytes| bytes == best);
        }
        drop(self.blocks.take(|bytes| serves(class, bytes)));
        None
    }

    /// Keeps a freed mapping. `class` is the size class that it was taken for.
    pub fn put_block(&mut self, mapping: MmapRaw, class: usize) {
        self.unused -= mapping.len() - class;
        self.listed.remove(&mapping.as_ptr().addr());
        self.blocks.put(mapping);
        self.keep_bound();
    }

    /// If none is large enough, this frees what the new one will replace: the smaller arenas, and its size in blocks.
    pub fn take_arena(&mut self, needed: usize) -> Option<MmapRaw> {
        let arena = self.arenas.take(|bytes| bytes >= needed);
        if arena.is_none() {
            self.arenas.shrink_to(0);
            self.blocks.shrink_to(self.blocks.bytes.saturating_sub(needed));
        }
        arena
    }

    pub fn put_arena(&mut self, mapping: MmapRaw) {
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
            let take = |()| cache.take_block(class).or_else(|| fresh_mapping(class).inspect(|_| fresh += 1)).unwrap();
            [(); 3].map(take).into_iter().for_each(|mapping| cache.put_block(mapping, class));
            fresh
        };
        assert_eq!([20, 28, 24, 32, 20, 28, 24, 32].map(&mut fresh_blocks), [3, 3, 0, 3, 0, 0, 0, 0]);
        assert_eq!(cache.bytes(), 3 * 32 * PAGE);
        cache.shrink_to(0);
    }
}
