//! Memory that lies flush against a page that cannot be touched, so that one byte too many ends the process.

use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use pelton_runtime::sync::lock;

const RESERVED_BYTES: usize = 64 << 30;
/// Runs of fewer pages are kept when they are freed, which spares most system calls.
const MOST_KEPT_PAGES: usize = 256;

/// Which end of the memory touches the guard.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Start,
    End,
}

struct Region {
    start: usize,
    page: usize,
    shelves: Mutex<Shelves>,
}

struct Shelves {
    used_bytes: usize,
    /// By number of pages, the latest free run, which holds the address of the one before.
    free: [usize; MOST_KEPT_PAGES],
}

static REGION: LazyLock<Region> = LazyLock::new(|| Region {
    // SAFETY: a new mapping touches no existing memory.
    start: unsafe { forbid(null_mut(), RESERVED_BYTES, 0) },
    // SAFETY: it only reads a setting.
    page: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize,
    shelves: Mutex::new(Shelves { used_bytes: 0, free: [0; MOST_KEPT_PAGES] }),
});

unsafe fn forbid(start: *mut u8, bytes: usize, flags: i32) -> usize {
    // SAFETY: as the caller promises.
    let start =
        unsafe { libc::mmap(start.cast(), bytes, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANON | flags, -1, 0) };
    if start == libc::MAP_FAILED {
        // A panic would allocate.
        std::process::abort();
    }
    start.expose_provenance()
}

/// Null if there is no room. `bytes` is not zero.
pub fn allocate(bytes: usize, side: Side) -> *mut u8 {
    let Region { start, page, ref shelves } = *REGION;
    let (pages, mut shelves) = (bytes.div_ceil(page), lock(shelves));
    let run: *mut u8;
    if let Some(latest) = shelves.free.get_mut(pages).filter(|latest| **latest != 0) {
        run = std::ptr::with_exposed_provenance_mut(*latest);
        // SAFETY: `free` has written it there.
        *latest = unsafe { run.cast::<usize>().read() };
    } else {
        run = std::ptr::with_exposed_provenance_mut(start + shelves.used_bytes + page);
        shelves.used_bytes += (pages + 1) * page;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: these pages are reserved, and have never been given out.
        if shelves.used_bytes >= RESERVED_BYTES || unsafe { libc::mprotect(run.cast(), pages * page, access) } != 0 {
            return null_mut();
        }
    }
    if side == Side::Start { run } else { run.wrapping_add(pages * page - bytes) }
}

/// # Safety
/// `memory` came from `allocate(bytes, _)`, and is not used again.
pub unsafe fn free(memory: *mut u8, bytes: usize) {
    let (run, pages) = (memory.map_addr(|address| address - address % REGION.page), bytes.div_ceil(REGION.page));
    match lock(&REGION.shelves).free.get_mut(pages) {
        // SAFETY: the run is ours again, and begins at a page.
        Some(latest) => unsafe { run.cast::<usize>().write(std::mem::replace(latest, run.addr())) },
        // SAFETY: as above.
        None => _ = unsafe { forbid(run, pages * REGION.page, libc::MAP_FIXED) },
    }
}

pub fn is_guarded(memory: *const u8) -> bool {
    (REGION.start..REGION.start + RESERVED_BYTES).contains(&memory.addr())
}

/// The side on which the byte just outside cannot be read, if there is one.
pub fn guarded_side(start: *const u8, bytes: usize) -> Option<Side> {
    use std::os::fd::AsRawFd;
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the system checks the address, and refuses one that cannot be read.
    let is_forbidden = |address: *const u8| unsafe { libc::write(writer.as_raw_fd(), address.cast(), 1) } < 0;
    let outside = [(Side::Start, start.wrapping_sub(1)), (Side::End, start.wrapping_add(bytes))];
    outside.into_iter().find(|&(_, address)| is_forbidden(address)).map(|(side, _)| side)
}
