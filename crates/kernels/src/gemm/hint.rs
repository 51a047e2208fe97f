//! Advice to the processor and the compiler, which changes no result.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

/// Asks for a cache line in L1 or L2. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch<const LEVEL: u8>(address: *const impl Sized) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        if LEVEL == 1 {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Hides how a pointer advances. Otherwise the compiler may keep, and advance, a copy for each offset from it.
#[inline(always)]
pub(super) fn opaque<T>(pointer: *const T) -> *const T {
    #[cfg(target_arch = "x86_64")]
    {
        let mut address = pointer.expose_provenance();
        // SAFETY: there is no instruction.
        unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
        std::ptr::with_exposed_provenance(address)
    }
    #[cfg(not(target_arch = "x86_64"))]
    pointer
}

/// Memory that the next piece of work will read. Tiles fetch it into L2 a little at each step, so that the wait for
/// it hides behind their arithmetic.
pub(crate) struct Upcoming<'a, T>(pub [&'a [T]; 2]);

impl<T> Upcoming<'_, T> {
    /// About as much as one core can draw from beyond L2 during a step.
    const BYTES_PER_STEP: usize = 24;
    /// More would push the present work out of L2.
    const MOST_BYTES: usize = 256 << 10;

    /// Where a tile of `steps` steps starts to fetch, and how many bytes it advances at each.
    #[inline]
    pub(super) fn take(&mut self, steps: usize) -> Option<(*const u8, usize)> {
        let rest = self.0.iter_mut().find(|rest| (1..=Self::MOST_BYTES / size_of::<T>()).contains(&rest.len()))?;
        let start = rest.as_ptr().cast();
        *rest = rest.get(steps * Self::BYTES_PER_STEP / size_of::<T>()..).unwrap_or_default();
        Some((start, Self::BYTES_PER_STEP))
    }
}
