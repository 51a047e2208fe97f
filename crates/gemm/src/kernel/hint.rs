//! Advice to the processor and the compiler, which changes no result.

use bytemuck::{Pod, cast_slice};

pub(crate) const CACHE_LINE: usize = 64;

/// Hides how a pointer advances. Otherwise the compiler may keep, and advance, a copy for each offset from it.
#[inline(always)]
pub(crate) fn opaque<T>(pointer: *const T) -> *const T {
    #[cfg(target_arch = "x86_64")]
    {
        let mut address = pointer.expose_provenance();
        // SAFETY: the assembly is empty.
        unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
        std::ptr::with_exposed_provenance(address)
    }
    #[cfg(not(target_arch = "x86_64"))]
    pointer
}

/// Memory that the next piece of work will read. Tiles fetch it into L2 a little at each step, so that the wait for
/// it hides behind their arithmetic.
pub struct Upcoming<'a> {
    pub(crate) parts: [&'a [u8]; 2],
    bytes_per_step: usize,
}

impl<'a> Upcoming<'a> {
    /// The slowest pace of prefetching, which never holds up the arithmetic, and the fastest pace.
    const BYTES_PER_STEP: [usize; 2] = [24, CACHE_LINE];
    /// A larger part is not prefetched, since it would push the present work out of L2.
    const MOST_BYTES: usize = 256 << 10;

    pub fn new<T: Pod>([first, second]: [&'a [T]; 2]) -> Self {
        Self { parts: [cast_slice(first), cast_slice(second)], bytes_per_step: Self::BYTES_PER_STEP[0] }
    }

    /// The same for tiles that would otherwise wait for memory, and so lose nothing by fetching a line at each step.
    pub fn at_full_pace<T: Pod>(parts: [&'a [T]; 2]) -> Self {
        Self { bytes_per_step: Self::BYTES_PER_STEP[1], ..Self::new(parts) }
    }

    /// Makes the second part a packed panel, at a pace that fetches it while `rows` rows pass over the present one.
    pub fn expect_panel<T: Pod>(&mut self, panel: &'a [T], rows: usize) {
        /// The bytes of a panel that the widest tile reads at each step, times that tile's rows.
        const TILE_BYTES: usize = 256 * 6;
        let [least, most] = Self::BYTES_PER_STEP;
        (self.parts[1], self.bytes_per_step) =
            (cast_slice(panel), (TILE_BYTES / rows.max(1)).next_multiple_of(8).clamp(least, most));
    }

    /// Hands a tile of `steps` steps its share: where it starts to fetch, and how many bytes it advances at each step.
    #[inline]
    pub(crate) fn take(&mut self, steps: usize) -> Option<(*const u8, usize)> {
        let rest = self.parts.iter_mut().find(|rest| (1..=Self::MOST_BYTES).contains(&rest.len()))?;
        let start = rest.as_ptr().cast();
        *rest = rest.get(steps * self.bytes_per_step..).unwrap_or_default();
        Some((start, self.bytes_per_step))
    }
}
