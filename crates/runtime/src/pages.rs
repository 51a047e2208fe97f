//! Whole pages from the operating system, so that giving a block back really lowers resident memory.

use memmap2::MmapMut;

use crate::memory::OutOfMemory;

pub(crate) const PAGE: usize = 4096;

/// Maps zeros that take no memory until they are touched.
pub(crate) fn map(bytes: usize) -> Result<MmapMut, OutOfMemory> {
    #[cfg(unix)]
    if !crate::headroom::admits(bytes) {
        return Err(OutOfMemory { bytes });
    }
    let pages = MmapMut::map_anon(bytes).map_err(|_| OutOfMemory { bytes })?;
    #[cfg(target_os = "linux")]
    if bytes >= 2 << 20 {
        // If the system refuses huge pages, small ones serve.
        _ = pages.advise(memmap2::Advice::HugePage);
    }
    Ok(pages)
}
