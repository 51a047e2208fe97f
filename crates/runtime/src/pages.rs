//! Whole pages from the operating system, so that giving a block back really lowers resident memory.

use std::ptr::NonNull;

use crate::memory::OutOfMemory;

pub(crate) const PAGE: usize = 4096;

/// Zeros that take no memory until they are touched, and that are never cached.
pub(crate) struct Pages {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: pages are plain memory with one owner, which hands out only raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(bytes: usize) -> Result<Self, OutOfMemory> {
        Ok(Self { start: map(bytes.max(1)).ok_or(OutOfMemory { bytes })?, bytes })
    }

    pub fn as_slice(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.bytes)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` mapped just this.
        unsafe { unmap(self.start, self.bytes.max(1)) }
    }
}

#[cfg(unix)]
pub(crate) fn map(bytes: usize) -> Option<NonNull<u8>> {
    if !crate::headroom::admits(bytes) {
        return None;
    }
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping touches no existing memory.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, kind, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    #[cfg(target_os = "linux")]
    if bytes >= 2 << 20 {
        // SAFETY: advice about our own mapping. If it is refused, small pages serve.
        unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
    }
    NonNull::new(start.cast())
}

/// # Safety
/// `start` came from `map(bytes)`, and is not used again.
#[cfg(unix)]
pub(crate) unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe { libc::munmap(start.as_ptr().cast(), bytes) };
}

#[cfg(not(unix))]
pub(crate) fn map(bytes: usize) -> Option<NonNull<u8>> {
    let layout = std::alloc::Layout::from_size_align(bytes, PAGE).ok()?;
    // SAFETY: callers never ask for zero bytes.
    NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) })
}

/// # Safety
/// `start` came from `map(bytes)`, and is not used again.
#[cfg(not(unix))]
pub(crate) unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
    // SAFETY: `map` allocated it with this layout.
    unsafe { std::alloc::dealloc(start.as_ptr(), std::alloc::Layout::from_size_align_unchecked(bytes, PAGE)) }
}
