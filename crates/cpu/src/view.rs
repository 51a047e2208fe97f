//! The CPU's buffers: strided views of storage that many of them can share.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use pelton_device::{Buffer, Input};
use pelton_ir::{DType, Error, ErrorKind, Result, TensorType, ensure};
use pelton_runtime::file::{Extent, MappedFile};
use pelton_runtime::memory::OutOfMemory;

use crate::layout::{Dims, Layout, bound, dims_of};
use crate::map;
use crate::packings::{PackedForm, Packings, Role};
use crate::storage::{Access, Foreign, Storage};

pub(crate) fn out_of_memory(error: OutOfMemory) -> Error {
    Error::new(ErrorKind::Memory, error.to_string())
}

/// Tells storages apart while they live.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MemoryId(usize);

/// Immutable elements. The layout always lies within the storage.
#[derive(Clone)]
pub(crate) struct View {
    storage: Arc<Storage>,
    pub dtype: DType,
    layout: Layout,
}

/// A buffer over memory that belongs to `owner`. Strides count elements.
///
/// # Safety
/// While `owner` lives, `start` must be aligned and readable at every index of `ty`, with bools holding 0 or 1.
pub unsafe fn share(
    start: *mut u8,
    ty: &TensorType,
    strides: &[usize],
    access: Access,
    owner: Box<dyn Any + Send + Sync>,
) -> Arc<dyn Buffer> {
    let layout = Layout { dims: dims_of(&ty.shape), strides: strides.into(), offset: 0 };
    let bytes = if layout.len() == 0 { 0 } else { layout.span() * ty.dtype.bytes() };
    let foreign = Foreign { start, bytes, access, packings: Packings::default(), _owner: owner };
    Arc::new(View { storage: Arc::new(Storage::Foreign(Box::new(foreign))), dtype: ty.dtype, layout })
}

/// A buffer over the row-major elements that a file holds from `offset` on, which need not be aligned.
pub fn map_file(
    file: &Arc<MappedFile>,
    offset: usize,
    ty: &TensorType,
    packs_at_once: bool,
) -> Result<Arc<dyn Buffer>> {
    /// Less than this is not worth its pages.
    const SMALLEST_BYTES: usize = 16 << 10;
    ty.check()?;
    ty.shape.iter().try_for_each(|size| size.known().map(drop))?;
    let (range, len) = (offset..offset.saturating_add(ty.known_bytes()), file.len());
    ensure!(range.end <= len, Value, "{ty} at offset {offset} reaches beyond the end of a file of {len} bytes");
    let is_valid = ty.dtype != DType::Bool || file[range.clone()].iter().all(|&byte| byte <= 1);
    ensure!(is_valid, Value, "{ty} at offset {offset} has a byte other than 0 or 1");
    if range.len() < SMALLEST_BYTES {
        return Ok(Arc::new(crate::ops::creation::from_bytes(ty, &file[range])?));
    }
    let extent = Extent::new(file.clone(), range, ty.dtype.bytes()).map_err(out_of_memory)?;
    let packings = if packs_at_once { Packings::at_once() } else { Packings::default() };
    let storage = Arc::new(Storage::Mapped(Box::new((extent, packings))));
    Ok(Arc::new(View { storage, dtype: ty.dtype, layout: Layout::row_major(dims_of(&ty.shape)) }))
}

impl Buffer for View {
    fn is_shared(&self) -> bool {
        self.storage.is_shared()
    }

    /// A file's pages are left out, since reading them in place would keep them in memory.
    fn bytes(&self) -> Option<&[u8]> {
        let is_plain = self.layout.is_row_major() && !self.is_mapped();
        is_plain.then(|| with_bits!(self.dtype, T => bytemuck::cast_slice::<T, u8>(self.data())))
    }

    fn is_row_major(&self) -> bool {
        self.layout.is_row_major()
    }
}

impl Deref for View {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl View {
    #[inline]
    pub fn of(buffer: &dyn Buffer) -> &Self {
        (buffer as &dyn Any).downcast_ref().expect("dispatch checks that operands are on the device")
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.storage.start().wrapping_add(self.offset * self.dtype.bytes())
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The memory from the first element to the last, which the strides index.
    pub fn data<T: Pod>(&self) -> &[T] {
        assert_eq!(size_of::<T>(), self.dtype.bytes());
        // SAFETY: the layout lies within the aligned storage, which nothing writes while views of it are read.
        if self.len() == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.start().cast(), self.span()) } }
    }

    /// Some of the same elements. `layout` must come from this view's.
    pub fn viewed(&self, layout: Layout) -> Self {
        assert!(layout.len() == 0 || layout.offset + layout.span() <= self.offset + self.span());
        Self { storage: self.storage.clone(), dtype: self.dtype, layout }
    }

    /// The same bits as elements of another dtype of the same width.
    pub fn retyped(self, dtype: DType) -> Self {
        assert_eq!(dtype.bytes(), self.dtype.bytes());
        Self { dtype, ..self }
    }

    /// Each repeated element once: axes of stride 0 shrink to size 1.
    pub fn distinct(&self) -> Self {
        let dims = self.axes().map(|(len, stride)| if stride == 0 { len.min(1) } else { len }).collect();
        self.viewed(Layout { dims, ..self.layout.clone() })
    }

    /// The same values without gaps and with the axes in `order` in memory, copied only if need be.
    pub fn dense_in(&self, order: impl DoubleEndedIterator<Item = usize> + Clone) -> Result<Self> {
        if self.is_dense_in(order.clone()) { Ok(self.clone()) } else { Ok(self.copied_in(order)?.finish()) }
    }

    pub fn row_major(&self) -> Result<Self> {
        self.dense_in(0..self.rank())
    }

    pub fn copied_in(&self, order: impl DoubleEndedIterator<Item = usize>) -> Result<Output> {
        let mut copy = Output::dense(self.dtype, self.dims.clone(), order)?;
        map::copy(self, &copy.place());
        Ok(copy)
    }

    /// Copies only if strides cannot express the new dims.
    pub fn reshape(&self, dims: &[usize]) -> Result<Self> {
        match self.reshaped(dims) {
            Some(layout) => Ok(self.viewed(layout)),
            None => self.row_major()?.reshape(dims),
        }
    }

    /// Says that a program reads it, and so is likely to read it again: its packed forms are worth their memory.
    pub fn expect_reuse(&self) {
        if let Some((packings, _)) = self.storage.packings() {
            packings.expect_reuse();
        }
    }

    /// Says that it is a weight that does not change, so that it is packed at the first request.
    pub fn mark_as_known_weight(&self) {
        if let Some((packings, _)) = self.storage.packings() {
            packings.mark_as_known_weight();
        }
    }

    pub fn forget_packed(&self) {
        if let Storage::Owned { packings, .. } = &*self.storage {
            packings.clear();
        }
    }

    /// What `pack` makes of these elements, if that is kept with them. It never is for memory that others may write.
    /// `pack` is given what [`View::data`] would give.
    pub fn packed<T: Pod, P: PackedForm>(
        &self,
        role: Role,
        pack: impl FnOnce(&[T]) -> Result<P, OutOfMemory>,
    ) -> Option<Arc<P>> {
        let (packings, bytes) = self.storage.packings()?;
        packings.get([self.len() * size_of::<T>(), bytes], &self.layout, role, || match &*self.storage {
            Storage::Mapped(mapped) => {
                let part = self.offset * size_of::<T>()..(self.offset + self.span()) * size_of::<T>();
                mapped.0.read_once(part, |bytes| pack(bytemuck::cast_slice(bytes)))?
            }
            _ => pack(self.data()),
        })
    }

    pub fn is_packed(&self, role: &Role) -> bool {
        self.storage.packings().is_some_and(|(packings, _)| packings.has(&self.layout, role))
    }

    /// Whether a packed form would take the place of its pages, and so cost no memory beyond what reading it would.
    pub fn is_replaced_by_packing(&self) -> bool {
        self.storage.packings().is_some_and(|(packings, _)| packings.replaces_memory)
    }

    /// Whether it lies in a file.
    pub fn is_mapped(&self) -> bool {
        matches!(*self.storage, Storage::Mapped(_))
    }

    /// The same values in memory that no other library can write and that is in no arena, copied only if need be.
    pub fn detached(self) -> Result<Self> {
        if self.is_mapped() || self.storage.is_donated() || (self.storage.is_unplanned() && !self.storage.is_shared()) {
            return Ok(self);
        }
        let copy = self.distinct().copied_in(self.memory_order().into_iter())?.finish();
        Ok(copy.viewed(copy.broadcast_to(&self.dims)))
    }

    pub fn check_type(&self, ty: &TensorType) -> Result<()> {
        let dims = self.dims.iter().map(|&len| Some(len as i64));
        let fits = self.dtype == ty.dtype && dims.eq(ty.shape.iter().map(|size| size.constant()));
        ensure!(fits, Value, "expected {ty}, not {}", crate::ops::type_of(self, self.dtype));
        Ok(())
    }

    /// Its memory, if no other view sees that.
    pub fn sole_memory(&self) -> Option<MemoryId> {
        (self.viewers() == 1).then(|| self.memory())
    }

    #[inline]
    pub fn memory(&self) -> MemoryId {
        MemoryId(Arc::as_ptr(&self.storage).addr())
    }

    /// How many views see its memory.
    #[inline]
    pub fn viewers(&self) -> usize {
        let count = Arc::strong_count(&self.storage);
        // Pairs with the release in the drops of other views, whose reads must be over.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        count
    }

    /// Whether it is dense in memory that is ours or donated, and most of it.
    fn is_reusable(&self) -> bool {
        let bytes = match &*self.storage {
            Storage::Owned { block, .. } => block.bytes(),
            Storage::Foreign(foreign) if foreign.access == Access::Donated => foreign.bytes,
            Storage::Foreign(_) | Storage::Mapped(_) => return false,
        };
        bytes <= 2 * self.len() * self.dtype.bytes() && self.is_dense()
    }
}

/// How one view was made from another, so that the same can be done to others without working it out.
pub(crate) struct Viewing {
    from: Layout,
    to: Layout,
}

impl Viewing {
    /// None if `to` is a copy.
    pub fn between(from: &View, to: &View) -> Option<Self> {
        let is_view = from.memory() == to.memory() && from.offset <= to.offset;
        is_view.then(|| Self { from: from.layout.clone(), to: to.layout.clone() })
    }

    /// Changes the view and gives true, if it has the dims and strides that this was made from.
    #[inline]
    pub fn apply(&self, view: &mut View) -> bool {
        let fits = view.axes().eq(self.from.axes());
        if fits {
            view.layout = Layout { offset: view.offset + (self.to.offset - self.from.offset), ..self.to.clone() };
        }
        fits
    }
}

/// An input of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    view: &'a View,
    is_donated: bool,
}

impl<'a> Operand<'a> {
    #[inline]
    pub fn new(input: &Input<'a>) -> Self {
        let view = View::of(&**input.buffer());
        Self { view, is_donated: input.is_donated() && view.viewers() == 1 && view.is_reusable() }
    }

    /// A view that is not read again. Each memory in `abandoned`, which is sorted, has one more view of that kind.
    #[inline]
    pub fn last_use(view: &'a View, abandoned: &[MemoryId]) -> Self {
        let is_sole = match view.viewers() {
            1 => true,
            2 => abandoned.binary_search(&view.memory()).is_ok(),
            _ => false,
        };
        Self { view, is_donated: is_sole && view.is_reusable() }
    }

    /// Whether it is donated and lies in the memory of a program's input, which is how state is updated in place.
    pub fn is_donated_by_caller(self) -> bool {
        self.is_donated && self.viewers() > 1
    }

    /// One that must stay as it is.
    pub fn lent(view: &'a View) -> Self {
        Self { view, is_donated: false }
    }

    /// The operand's own memory as a result, if nobody else can see it.
    ///
    /// Write to it only once nothing can fail, and never while a slice from [`View::data`] of this operand lives.
    #[inline]
    pub fn reuse(self) -> Option<Output> {
        if self.is_donated {
            self.forget_packed();
        }
        self.is_donated.then(|| Output(self.view.clone()))
    }

    /// A result with the axes in `order` in memory, for a kernel that reads each element before it writes it, and the
    /// operand in that order. Where the result already holds the operand's values, there is no such operand.
    pub fn old_and_new(self, order: &[usize]) -> Result<(Option<&'a View>, Output)> {
        let order = order.iter().copied();
        Ok(match self.reuse() {
            _ if !self.is_dense_in(order.clone()) => (None, self.copied_in(order)?),
            Some(own) => (None, own),
            None => (Some(self.view), Output::dense(self.dtype, self.dims.clone(), order)?),
        })
    }

    /// A result that starts with the operand's values, in its memory order: [`Operand::reuse`], or else a copy.
    pub fn into_output(self) -> Result<Output> {
        self.reuse().map_or_else(|| self.view.copied_in(self.memory_order().into_iter()), Ok)
    }
}

impl Deref for Operand<'_> {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        self.view
    }
}

/// A dense result that is still being written. A new one holds arbitrary values.
pub(crate) struct Output(View);

impl Output {
    /// Row-major. The layout is written where it stays, since small operations would feel each move of it.
    #[inline(always)]
    pub fn of(ty: &TensorType) -> Result<Self> {
        let mut view = View { storage: Storage::owned(ty.known_bytes())?, dtype: ty.dtype, layout: Layout::default() };
        ty.shape.iter().for_each(|size| view.layout.push_axis(bound(size)));
        Ok(Self(view))
    }

    #[inline]
    pub fn row_major(dtype: DType, dims: Dims) -> Result<Self> {
        Self::new(dtype, Layout::row_major(dims))
    }

    /// With the axes in `order` from the outermost to the innermost.
    #[inline]
    pub fn dense(dtype: DType, dims: Dims, order: impl DoubleEndedIterator<Item = usize>) -> Result<Self> {
        Self::new(dtype, Layout::dense(dims, order))
    }

    #[inline]
    fn new(dtype: DType, layout: Layout) -> Result<Self> {
        Ok(Self(View { storage: Storage::owned(layout.len() * dtype.bytes())?, dtype, layout }))
    }

    /// All elements, in memory order.
    pub fn data_mut<T: Pod>(&mut self) -> &mut [T] {
        assert_eq!(size_of::<T>(), self.0.dtype.bytes());
        // SAFETY: the layout is dense within the aligned storage, which is ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.start().cast(), self.0.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        with_bits!(self.0.dtype, T => bytemuck::cast_slice_mut(self.data_mut::<T>()))
    }

    #[inline]
    pub fn place(&mut self) -> map::Place<'_> {
        // SAFETY: the layout is dense within the aligned storage, which is ours alone.
        unsafe { map::Place::new(self.0.start(), self.0.dtype, &self.0.layout) }
    }

    #[inline]
    pub fn finish(self) -> View {
        self.0
    }
}

impl Deref for Output {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        &self.0.layout
    }
}
