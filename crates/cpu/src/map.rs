//! Elementwise loops over views: broadcasting, the result's layout, and the reuse of operands.

use std::marker::PhantomData;

use bytemuck::Pod;
use pelton_ir::{DType, Result, TensorType, Window};
use pelton_kernels::simd::vectorized;
use pelton_kernels::strided::{self, Run, Strided};
use smallvec::SmallVec;

use crate::layout::{Dims, Layout, dims_of};
use crate::view::{Operand, Output, View};

/// Up to this many elements, planning tiles or reusing an operand would cost more than the work.
const SMALL: usize = 4096;

type Strides = SmallVec<[isize; 5]>;

/// Elements that may be written, each at one index only. Unlike a view's, its strides can be negative.
pub(crate) struct Place<'a> {
    start: *mut u8,
    dtype: DType,
    dims: Dims,
    strides: Strides,
    borrow: PhantomData<&'a mut [u8]>,
}

impl Place<'_> {
    /// # Safety
    /// The layout's elements from `start` on must be aligned, distinct, and writable for the place's lifetime.
    #[inline]
    pub unsafe fn new(start: *mut u8, dtype: DType, layout: &Layout) -> Self {
        Self { start, dtype, dims: layout.dims.clone(), strides: signed(&layout.strides), borrow: PhantomData }
    }

    /// The window must have passed the shape rule.
    pub fn within(mut self, window: &Window) -> Self {
        for (axis, span) in window.iter().enumerate() {
            let [start, len] = [&span.start, &span.len].map(|size| size.constant().expect("a bound size") as isize);
            if len > 0 {
                let last = start + (len - 1) * span.step as isize;
                assert!(start.min(last) >= 0 && start.max(last) < self.dims[axis] as isize);
                self.start = self.start.wrapping_offset(start * self.strides[axis] * self.dtype.bytes() as isize);
            }
            self.dims[axis] = len as usize;
            self.strides[axis] *= if len > 1 { span.step as isize } else { 1 };
        }
        self
    }

    /// Runs the loop over `inputs`, which broadcast. If `reads_self`, the place's own values come first.
    fn fill(&self, reads_self: bool, inputs: &[&View], run: Run<'_>) {
        let strides: SmallVec<[Strides; 3]> =
            inputs.iter().map(|input| signed(&input.broadcast_to(&self.dims).strides)).collect();
        let strided = |start, dtype: DType, strides| Strided { start, element_bytes: dtype.bytes(), strides };
        let output = strided(self.start, self.dtype, &self.strides);
        let others = inputs.iter().zip(&strides).map(|(input, strides)| strided(input.start(), input.dtype, strides));
        let inputs: SmallVec<[_; 3]> = reads_self.then_some(output).into_iter().chain(others).collect();
        // SAFETY: the shape rule has checked that the inputs broadcast. One that shares the place's memory is an
        // operand that was reused whole, and so has the same layout.
        unsafe { strided::map(&self.dims, output, &inputs, run) }
    }

    /// Replaces each element by `f` of it and of the element of `other`.
    pub fn combine<T: Pod>(&self, other: &View, f: impl Fn(T, T) -> T + Sync) {
        assert_eq!([self.dtype.bytes(), other.dtype.bytes()], [size_of::<T>(); 2]);
        self.fill(true, &[other], &binary_run(f));
    }
}

#[inline]
fn signed(strides: &[usize]) -> Strides {
    strides.iter().map(|&stride| stride as isize).collect()
}

/// `source` broadcasts, and does not overlap the place.
pub(crate) fn copy(source: &View, place: &Place<'_>) {
    let bytes = source.dtype.bytes();
    assert_eq!(bytes, place.dtype.bytes());
    // SAFETY: runs hold `len` elements, and do not overlap.
    place.fill(false, &[source], &|out, [x, ..], len| unsafe { out.copy_from_nonoverlapping(x, len * bytes) });
}

/// One elementwise operation, waiting for its loop. A loop's element types must have the widths of the dtypes.
#[derive(Clone, Copy)]
pub(crate) struct Map<'a> {
    pub inputs: &'a [Operand<'a>],
    pub result: &'a TensorType,
}

impl Map<'_> {
    pub fn unary<A: Pod, O: Pod>(self, f: impl Fn(A) -> O + Sync) -> Result<View> {
        self.slices(|x: &[A], out: &mut [O]| {
            widest(
                size_of::<A>().min(size_of::<O>()),
                #[inline(always)]
                || out.iter_mut().zip(x).for_each(|(out, &x)| *out = f(x)),
            );
        })
    }

    pub fn binary<A: Pod, O: Pod>(self, f: impl Fn(A, A) -> O + Sync) -> Result<View> {
        self.run(&[size_of::<O>(), size_of::<A>(), size_of::<A>()], &binary_run(f))
    }

    pub fn select<T: Pod>(self) -> Result<View> {
        self.run(&[size_of::<T>(), 1, size_of::<T>(), size_of::<T>()], &|out, [condition, a, b], len| {
            // SAFETY: `run` has checked the widths, and runs do not overlap the output.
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

    pub fn slices<A: Pod, O: Pod>(self, f: impl Fn(&[A], &mut [O]) + Sync) -> Result<View> {
        // SAFETY: `run` has checked the widths, and runs do not overlap the output.
        self.run(&[size_of::<O>(), size_of::<A>()], &|out, [x, ..], len| unsafe { f(input(x, len), output(out, len)) })
    }

    pub fn unary_kernel(self, kernel: unsafe fn(*const f32, *mut f32, usize)) -> Result<View> {
        // SAFETY: runs hold `len` floats.
        self.run(&[4, 4], &|out, [x, ..], len| unsafe { kernel(x.cast(), out.cast(), len) })
    }

    pub fn binary_kernel(self, kernel: unsafe fn(*const f32, *const f32, *mut f32, usize)) -> Result<View> {
        // SAFETY: runs hold `len` floats.
        self.run(&[4, 4, 4], &|out, [a, b, _], len| unsafe { kernel(a.cast(), b.cast(), out.cast(), len) })
    }

    /// `widths` has the loop's element size for the output and then for each input.
    fn run(self, widths: &[usize], run: Run<'_>) -> Result<View> {
        let Self { inputs, result } = self;
        let dtypes = std::iter::once(result.dtype).chain(inputs.iter().map(|input| input.dtype));
        assert!(dtypes.map(DType::bytes).eq(widths.iter().copied()));
        let dims = dims_of(&result.shape);
        let len = dims.iter().product();
        if len <= SMALL && inputs.iter().all(|input| input.len() == len && input.is_row_major()) {
            let output = Output::row_major(result.dtype, dims)?.finish();
            if len > 0 {
                run(
                    output.start(),
                    std::array::from_fn(|at| inputs[at.min(inputs.len() - 1)].start().cast_const()),
                    len,
                );
            }
            return Ok(output);
        }
        // The first operand of full size sets the memory order, so that channels-last stays channels-last.
        let mut whole = inputs.iter().filter(|input| input.dims == dims && !input.repeats_elements());
        let order = whole.clone().next().map_or_else(|| (0..dims.len()).collect(), |leader| leader.memory_order());
        let reused = whole.find_map(|input| {
            (input.dtype == result.dtype && input.is_dense_in(order.iter().copied())).then(|| input.reuse())?
        });
        let mut output = reused.map_or_else(|| Output::dense(result.dtype, dims.clone(), order.iter().copied()), Ok)?;
        output.place().fill(false, &inputs.iter().map(|input| &**input).collect::<SmallVec<[_; 3]>>(), run);
        Ok(output.finish())
    }
}

fn binary_run<A: Pod, O: Pod>(f: impl Fn(A, A) -> O + Sync) -> impl Fn(*mut u8, [*const u8; 3], usize) + Sync {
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
