//! A bounded caching allocator. A fresh large block costs a page fault every 4 KiB, so freed ones are kept for reuse.

mod cache;
mod plan;
mod planner;
mod small;

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use memmap2::MmapRaw;

use self::cache::{CACHE, fresh_mapping, size_class};
use self::planner::Arena;
pub use self::planner::{Planner, unplanned};
pub use self::small::SmallCache;
use crate::site::{self, Site};
use crate::sync::lock;

pub const ALIGNMENT: usize = 64;
/// Smaller blocks come from the system's allocator, which caches them well.
const SMALLEST_MAPPED: usize = 64 << 10;
/// From here on, a block remembers the site that its thread had entered.
pub const SMALLEST_LISTED: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("cannot allocate {bytes} bytes; use smaller tensors or free some")]
pub struct OutOfMemory {
    pub bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stats {
    pub live_bytes: usize,
    /// The most that was live since the start or [`reset_peak`].
    pub peak_bytes: usize,
    pub cached_bytes: usize,
    /// How many blocks have been taken from the allocator, cached or not. An arena counts only when it is made.
    pub allocations: usize,
}

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

pub fn stats() -> Stats {
    Stats {
        live_bytes: LIVE.load(Relaxed),
        peak_bytes: PEAK.load(Relaxed),
        cached_bytes: lock(&CACHE).bytes(),
        allocations: ALLOCATIONS.load(Relaxed),
    }
}

pub fn reset_peak() {
    PEAK.store(LIVE.load(Relaxed), Relaxed);
}

/// Gives all cached blocks and idle arenas back to the operating system.
pub fn empty_cache() {
    lock(&CACHE).shrink_to(0);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only releases pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The bytes and the site of so many of the largest live blocks.
pub fn largest(count: usize) -> Vec<(usize, Option<Site>)> {
    let mut blocks: Vec<_> = lock(&CACHE).listed.values().cloned().collect();
    blocks.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    blocks.truncate(count);
    blocks
}

/// Over a fork, so that the child does not find it held by a thread that it lacks.
#[cfg(unix)]
pub(crate) fn hold_lock(is_held: bool) {
    use std::cell::Cell;
    use std::sync::MutexGuard;
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, cache::Cache>>> = const { Cell::new(None) });
    let _ = HELD.try_with(|held| held.set(is_held.then(|| lock(&CACHE))));
}

#[inline]
fn add_live(bytes: usize) {
    let live = LIVE.fetch_add(bytes, Relaxed) + bytes;
    if live > PEAK.load(Relaxed) {
        PEAK.fetch_max(live, Relaxed);
    }
}

/// Aligned by hand, because the system's aligned allocation is several times slower than its plain one.
fn small_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes + ALIGNMENT, 1).expect("a small size is a valid layout")
}

/// Owned memory, aligned to [`ALIGNMENT`], with arbitrary contents.
pub struct Block {
    allocation: NonNull<u8>,
    bytes: usize,
    origin: Origin,
}

/// Where a block's memory goes back to.
enum Origin {
    Heap,
    Cache(MmapRaw),
    Arena(Arc<Arena>),
}

// SAFETY: a block is plain memory with one owner; it hands out only raw pointers.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    pub fn new(bytes: usize) -> Result<Self, OutOfMemory> {
        planner::take(bytes)
    }

    #[inline]
    fn allocate(bytes: usize) -> Result<Self, OutOfMemory> {
        let (start, origin) = if bytes < SMALLEST_MAPPED {
            // SAFETY: the layout is never empty.
            (unsafe { std::alloc::alloc(small_layout(bytes)) }, Origin::Heap)
        } else {
            let mapping = Self::map(bytes).ok_or(OutOfMemory { bytes })?;
            (mapping.as_mut_ptr(), Origin::Cache(mapping))
        };
        let allocation = NonNull::new(start).ok_or(OutOfMemory { bytes })?;
        add_live(bytes);
        ALLOCATIONS.fetch_add(1, Relaxed);
        Ok(Self { allocation, bytes, origin })
    }

    fn map(bytes: usize) -> Option<MmapRaw> {
        let class = size_class(bytes)?;
        let cached = lock(&CACHE).take_block(class);
        let mapping = cached.or_else(|| fresh_mapping(class))?;
        if bytes >= SMALLEST_LISTED {
            lock(&CACHE).listed.insert(mapping.as_ptr().addr(), (bytes, site::entered()));
        }
        Some(mapping)
    }

    /// Whether it lies in an arena, all of which it keeps alive. What must outlast a run is better copied.
    #[inline]
    pub fn is_planned(&self) -> bool {
        matches!(self.origin, Origin::Arena(_))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.as_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT))
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        planner::note_free(self);
        if self.is_planned() {
            return;
        }
        LIVE.fetch_sub(self.bytes, Relaxed);
        if let Origin::Cache(mapping) = std::mem::replace(&mut self.origin, Origin::Heap) {
            lock(&CACHE).put_block(mapping, size_class(self.bytes).expect("it was mapped for this class"));
        } else {
            // SAFETY: `allocate` made it with this layout.
            unsafe { std::alloc::dealloc(self.allocation.as_ptr(), small_layout(self.bytes)) };
        }
    }
}

/// A kernel's working memory: a slice of numbers with arbitrary starting values.
pub struct Scratch<T> {
    block: Block,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        Ok(Self { block: Block::new(len.saturating_mul(size_of::<T>()))?, element: PhantomData })
    }

    pub fn zeroed(len: usize) -> Result<Self, OutOfMemory> {
        let mut scratch = Self::new(len)?;
        scratch.fill(T::zeroed());
        Ok(scratch)
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned and ours, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.block.as_ptr().cast(), self.block.bytes / size_of::<T>()) }
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.block.as_ptr().cast(), self.block.bytes / size_of::<T>()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pages::PAGE;

    #[test]
    fn blocks_are_aligned_and_writable_to_their_end() {
        for bytes in [0, 1, 63, 4097, SMALLEST_MAPPED - 1, SMALLEST_MAPPED, 3 << 20] {
            let mut scratch = Scratch::<u8>::new(bytes).unwrap();
            scratch.fill(7);
            assert_eq!((scratch.len(), scratch.as_ptr().addr() % ALIGNMENT), (bytes, 0));
        }
    }

    #[test]
    fn size_classes_waste_at_most_an_eighth() {
        for bytes in (SMALLEST_MAPPED..1 << 30).step_by(1_234_567) {
            let class = size_class(bytes).unwrap();
            assert!(class >= bytes && class - bytes <= bytes / 8 && class.is_multiple_of(PAGE));
        }
    }

    #[test]
    fn an_impossible_request_is_an_error() {
        for bytes in [1 << 60, usize::MAX] {
            assert_eq!(Block::new(bytes).err(), Some(OutOfMemory { bytes }));
        }
    }
}
