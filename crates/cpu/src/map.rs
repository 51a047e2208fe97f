//! Elementwise loops over views: broadcasting, the result's layout, and the reuse of operands.

use std::marker::PhantomData;

use bytemuck::Pod;
use pelton_ir::{DType, Result, TensorType, Window};
use pelton_kernels::strided::{self, InnerLoop, Strided};
use smallvec::SmallVec;

use crate::kernel::{Kernel, binary_run, slices_run};
use crate::layout::{Dims, Layout, dims_of};
use crate::view::{Operand, Output, View};

/// Up to this many elements, planning tiles or reusing an operand would cost more than the work.
pub(crate) const SMALL: usize = 4096;

pub(crate) type Strides = SmallVec<[isize; 5]>;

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

    fn strided(&self) -> Strided<'_> {
        Strided { start: self.start, element_bytes: self.dtype.bytes(), strides: &self.strides }
    }

    /// Runs the loop over `inputs`, which broadcast. If `reads_self`, the place's own values come first.
    fn fill(&self, reads_self: bool, inputs: &[&View], run: InnerLoop<'_>) {
        let strides: SmallVec<[Strides; 3]> = inputs.iter().map(|input| input.strides_over(&self.dims)).collect();
        let output = self.strided();
        let others = inputs.iter().zip(&strides).map(|(input, strides)| input.strided(strides));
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
pub(crate) fn signed(strides: &[usize]) -> Strides {
    strides.iter().map(|&stride| stride as isize).collect()
}

impl View {
    /// Its strides once it is broadcast to `dims`, in the form that loops take.
    #[inline]
    pub fn strides_over(&self, dims: &[usize]) -> Strides {
        signed(&self.broadcast_to(dims).strides)
    }

    /// Its memory as an operand of a loop that steps through it by these strides.
    #[inline]
    pub fn strided<'a>(&self, strides: &'a [isize]) -> Strided<'a> {
        Strided { start: self.start(), element_bytes: self.dtype.bytes(), strides }
    }
}

/// `source` broadcasts, and does not overlap the place.
pub(crate) fn copy(source: &View, place: &Place<'_>) {
    let strides = source.strides_over(&place.dims);
    // SAFETY: the shape rule has checked that the source broadcasts, and the place is ours alone.
    unsafe { strided::copy(&place.dims, place.strided(), source.strided(&strides)) }
}

/// One elementwise operation, waiting for its loop. A loop's element types must have the widths of the dtypes.
#[derive(Clone, Copy)]
pub(crate) struct Map<'a> {
    pub inputs: &'a [Operand<'a>],
    pub result: &'a TensorType,
}

impl Map<'_> {
    #[inline]
    pub fn apply(self, kernel: Kernel) -> Result<View> {
        match self.inputs {
            &[a, b] if kernel.is_mirrored => Map { inputs: &[b, a], ..self }.run(kernel.widths, kernel.run),
            _ => self.run(kernel.widths, kernel.run),
        }
    }

    /// For a loop that borrows something, and so cannot be a [`Kernel`].
    pub fn slices<A: Pod, O: Pod>(self, f: impl Fn(&[A], &mut [O]) + Sync) -> Result<View> {
        self.run(&[size_of::<O>(), size_of::<A>()], &slices_run(f))
    }

    /// `widths` has the loop's element size for the output and then for each input.
    fn run(self, widths: &[usize], run: InnerLoop<'_>) -> Result<View> {
        let Self { inputs, result } = self;
        assert!(widths.len() == 1 + inputs.len() && result.dtype.bytes() == widths[0]);
        assert!(inputs.iter().zip(&widths[1..]).all(|(input, &width)| input.dtype.bytes() == width));
        let len = result.known_elements();
        if len <= SMALL && inputs.iter().all(|input| input.row_major_len() == Some(len)) {
            let output = Output::of(result)?.finish();
            if len > 0 {
                run(
                    output.start(),
                    std::array::from_fn(|at| inputs[at.min(inputs.len() - 1)].start().cast_const()),
                    len,
                );
            }
            return Ok(output);
        }
        let dims = dims_of(&result.shape);
        let order = leading_order(inputs, &dims);
        let reused = inputs.iter().find_map(|input| input.reuse_as(result.dtype, &dims, &order));
        let mut output = reused.map_or_else(|| Output::dense(result.dtype, dims.clone(), order.iter().copied()), Ok)?;
        output.place().fill(false, &inputs.iter().map(|input| &**input).collect::<SmallVec<[_; 3]>>(), run);
        Ok(output.finish())
    }
}

/// The memory order of the first operand of full size, so that channels-last stays channels-last.
#[inline]
pub(crate) fn leading_order(inputs: &[Operand<'_>], dims: &Dims) -> Dims {
    let leader = inputs.iter().find(|input| input.dims == *dims && !input.repeats_elements());
    leader.map_or_else(|| (0..dims.len()).collect(), |leader| leader.memory_order())
}

impl Operand<'_> {
    /// [`Operand::reuse`], if the operand is laid out as such a result would be.
    #[inline]
    pub fn reuse_as(self, dtype: DType, dims: &Dims, order: &[usize]) -> Option<Output> {
        (self.dtype == dtype && self.dims == *dims && self.is_dense_in(order.iter().copied())).then(|| self.reuse())?
    }
}
