//! Turns a function of elements into a loop over contiguous runs.

use bytemuck::Pod;
use pelton_kernels::strided::InnerLoop;
use pelton_simd::vectorized;

/// The loop of one elementwise operation. Its runs must have these widths, and not overlap the output.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub run: InnerLoop<'static>,
    /// The element size of the output, and then of each input.
    pub widths: &'static [usize],
    /// Whether the loop takes the operation's two operands in reverse order.
    pub is_mirrored: bool,
}

impl Kernel {
    #[inline]
    fn new<F: Fn(*mut u8, [*const u8; 3], usize) + Sync + 'static>(widths: &'static [usize], run: F) -> Self {
        // A closure that captures nothing has no size, so this neither allocates nor leaks.
        const { assert!(size_of::<F>() == 0) };
        Self { run: Box::leak(Box::new(run)), widths, is_mirrored: false }
    }

    #[inline]
    pub fn floats<const INPUTS: usize>(run: impl Fn(*mut u8, [*const u8; 3], usize) + Sync + 'static) -> Self {
        Self::new(&[4; 4][..=INPUTS], run)
    }

    #[inline]
    pub fn slices<A: Pod, O: Pod>(f: impl Fn(&[A], &mut [O]) + Sync + 'static) -> Self {
        Self::new(const { &[size_of::<O>(), size_of::<A>()] }, slices_run(f))
    }

    #[inline]
    pub fn two_slices<T: Pod>(f: impl Fn(&[T], &[T], &mut [T]) + Sync + 'static) -> Self {
        Self::new(const { &[size_of::<T>(); 3] }, move |out, [a, b, _], len| {
            // SAFETY: users check the widths, and runs do not overlap the output.
            unsafe { f(input(a, len), input(b, len), output(out, len)) }
        })
    }

    #[inline]
    pub fn unary<A: Pod, O: Pod>(f: impl Fn(A) -> O + Sync + 'static) -> Self {
        Self::slices(move |x: &[A], out: &mut [O]| {
            widest(
                if size_of::<O>() == 4 { 4 } else { size_of::<A>() },
                #[inline(always)]
                || out.iter_mut().zip(x).for_each(|(out, &x)| *out = f(x)),
            );
        })
    }

    #[inline]
    pub fn binary<A: Pod, O: Pod>(f: impl Fn(A, A) -> O + Sync + 'static) -> Self {
        Self::new(const { &[size_of::<O>(), size_of::<A>(), size_of::<A>()] }, binary_run(f))
    }

    /// The loop of `f(x, scale, zero)`.
    #[inline]
    pub fn scaled<A: Pod, O: Pod>(f: impl Fn(A, f32, f32) -> O + Sync + 'static) -> Self {
        Self::new(const { &[size_of::<O>(), size_of::<A>(), 4, 4] }, move |out, [x, scales, zeros], len| {
            // SAFETY: users check the widths, and runs do not overlap the output.
            let (out, x, scales, zeros) =
                unsafe { (output::<O>(out, len), input::<A>(x, len), input(scales, len), input(zeros, len)) };
            vectorized(
                #[inline(always)]
                || {
                    for (((out, &x), &scale), &zero) in out.iter_mut().zip(x).zip(scales).zip(zeros) {
                        *out = f(x, scale, zero);
                    }
                },
            );
        })
    }

    #[inline]
    pub fn select<T: Pod>() -> Self {
        Self::new(const { &[size_of::<T>(), 1, size_of::<T>(), size_of::<T>()] }, |out, [condition, a, b], len| {
            // SAFETY: users check the widths, and runs do not overlap the output.
            let (out, condition, a, b) =
                unsafe { (output::<T>(out, len), input::<u8>(condition, len), input(a, len), input(b, len)) };
            vectorized(
                #[inline(always)]
                || {
                    for (((out, &condition), &a), &b) in out.iter_mut().zip(condition).zip(a).zip(b) {
                        *out = std::hint::select_unpredictable(condition != 0, a, b);
                    }
                },
            );
        })
    }
}

pub(crate) fn slices_run<A: Pod, O: Pod>(
    f: impl Fn(&[A], &mut [O]) + Sync,
) -> impl Fn(*mut u8, [*const u8; 3], usize) + Sync {
    // SAFETY: users check the widths, and runs do not overlap the output.
    move |out, [x, ..], len| unsafe { f(input(x, len), output(out, len)) }
}

pub(crate) fn binary_run<A: Pod, O: Pod>(
    f: impl Fn(A, A) -> O + Sync,
) -> impl Fn(*mut u8, [*const u8; 3], usize) + Sync {
    move |out, [a, b, _], len| {
        // SAFETY: its users check the widths, and runs do not overlap the output.
        let (out, a, b) = unsafe { (output::<O>(out, len), input::<A>(a, len), input::<A>(b, len)) };
        widest(
            size_of::<A>(),
            #[inline(always)]
            || out.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = f(a, b)),
        );
    }
}

/// Only loops over the widths of float32 and bfloat16 are compiled for each instruction set, to keep the code small.
#[inline(always)]
fn widest(element_bytes: usize, work: impl FnOnce()) {
    if matches!(element_bytes, 2 | 4) { vectorized(work) } else { work() }
}

unsafe fn input<'a, T>(start: *const u8, len: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    unsafe { std::slice::from_raw_parts(start.cast(), len) }
}

unsafe fn output<'a, T>(start: *mut u8, len: usize) -> &'a mut [T] {
    // SAFETY: as the caller promises.
    unsafe { std::slice::from_raw_parts_mut(start.cast(), len) }
}
