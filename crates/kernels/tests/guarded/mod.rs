//! In a test program with this module, each `Vec` begins or ends at a guard page: operands and results alike.

#![cfg(unix)]

mod pages;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use self::pages::Side;

#[global_allocator]
static ALLOCATOR: Guarding = Guarding;

struct Guarding;

/// Not in turns, which would give an operand the same side at each pass of a loop, but the same in each run of a test.
fn next_side() -> Side {
    thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
    STATE.set(STATE.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    if STATE.get() >> 63 == 0 { Side::Start } else { Side::End }
}

// SAFETY: runs of pages never overlap. A page's edge is aligned, and so is what lies a padded size before it.
unsafe impl GlobalAlloc for Guarding {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // A backtrace makes more allocations than a process may have mappings.
        if std::thread::panicking() {
            // SAFETY: as the caller promises.
            return unsafe { System.alloc(layout) };
        }
        pages::allocate(layout.pad_to_align().size(), next_side())
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        if !pages::is_guarded(memory) {
            // SAFETY: as the caller promises.
            return unsafe { System.dealloc(memory, layout) };
        }
        // SAFETY: `alloc` made it with this size.
        unsafe { pages::free(memory, layout.pad_to_align().size()) }
    }
}

#[test]
fn vectors_lie_against_guard_pages_on_both_sides() {
    for len in [1, 17, 1025, 300_001] {
        let side = |_| pages::guarded_side(vec![1f32; len].as_ptr().cast(), 4 * len).expect("it touches a guard");
        let sides: Vec<_> = (0..16).map(side).collect();
        assert!(sides.contains(&Side::Start) && sides.contains(&Side::End));
    }
}
