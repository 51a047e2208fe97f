//! Working memory that each thread keeps, so that it stays in that core's cache.

use std::cell::Cell;

use bytemuck::Pod;
use pelton_runtime::memory::ALIGNMENT;

pub const WORKSPACE_BYTES: usize = 512 << 10;

thread_local! {
    static WORKSPACE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends [`WORKSPACE_BYTES`] of aligned memory with arbitrary contents.
pub fn with_workspace<T: Pod, R>(work: impl FnOnce(&mut [T]) -> R) -> R {
    let mut bytes = WORKSPACE.take();
    if bytes.is_empty() {
        bytes = vec![0; WORKSPACE_BYTES + ALIGNMENT];
    }
    let aligned = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let result = work(bytemuck::cast_slice_mut(&mut bytes[aligned..][..WORKSPACE_BYTES]));
    WORKSPACE.set(bytes);
    result
}
