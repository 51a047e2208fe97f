//! Puts the runtime's blocks against guard pages: results, copies, packed weights and the kernels' scratch space.
//!
//! A block starts on a cache line, so it ends at the guard only if it fills its last line. The rest of that line holds
//! a filler, which must be whole when the block is freed. Blocks of 64 KiB and more do not come through here.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::Write;

use pelton_runtime::memory::ALIGNMENT;

use crate::pages::{self, Side};

#[global_allocator]
static ALLOCATOR: Guarding = Guarding;

thread_local!(static SIDE: Cell<Option<Side>> = const { Cell::new(None) });

const FILLER: u8 = 0xA5;

/// `work` must make no long string or list of bytes, which would be taken for a block.
pub fn guarding<R>(side: Side, work: impl FnOnce() -> R) -> R {
    SIDE.set(Some(side));
    let result = work();
    SIDE.set(None);
    result
}

struct Guarding;

/// The runtime asks for unaligned bytes, a cache line more than the block, and aligns them itself.
fn block_bytes(layout: Layout) -> Option<usize> {
    (layout.align() == 1 && layout.size() > ALIGNMENT).then(|| layout.size() - ALIGNMENT)
}

fn guarded_block(layout: Layout, fill: fn(Side) -> u8) -> Option<*mut u8> {
    let (bytes, side) = (block_bytes(layout)?, SIDE.get().filter(|_| !std::thread::panicking())?);
    let lines = bytes.next_multiple_of(ALIGNMENT);
    let block = pages::allocate(lines, side);
    if !block.is_null() {
        // SAFETY: both parts lie in the lines that were just allocated.
        unsafe {
            block.write_bytes(fill(side), bytes);
            block.add(bytes).write_bytes(FILLER, lines - bytes);
        }
    }
    Some(block)
}

// SAFETY: a guarded block is aligned already, so its owner never touches the spare line that it lacks.
unsafe impl GlobalAlloc for Guarding {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // A result that depends on what its memory held before then differs between the sides.
        let garbage = |side| if side == Side::Start { 0x7F } else { 0xFF };
        // SAFETY: as the caller promises.
        guarded_block(layout, garbage).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        guarded_block(layout, |_| 0).unwrap_or_else(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let Some(bytes) = block_bytes(layout).filter(|_| pages::is_guarded(block)) else {
            // SAFETY: as the caller promises.
            return unsafe { System.dealloc(block, layout) };
        };
        let lines = bytes.next_multiple_of(ALIGNMENT);
        // SAFETY: `guarded_block` has allocated and filled it.
        if unsafe { std::slice::from_raw_parts(block.add(bytes), lines - bytes) }.iter().any(|&byte| byte != FILLER) {
            _ = writeln!(std::io::stderr(), "a kernel wrote past the end of a block of {bytes} bytes");
            std::process::abort();
        }
        // SAFETY: it was allocated with this size.
        unsafe { pages::free(block, lines) };
    }
}
