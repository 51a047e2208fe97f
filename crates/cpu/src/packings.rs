//! The packed forms of a weight: copies in the order in which a kernel reads it. They belong to the weight's memory, so
//! they end when that is freed or written over.
//!
//! A weight that is known not to change is packed at the first request, which comes when a program is compiled. Any
//! other operand is packed at the second request. So a weight that changes after each use, as in training, is never
//! packed whole, but only by the kernel, block by block and in cache.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use bytemuck::Pod;
use pelton_gemm::{PackedWeight, integer};
use pelton_ir::Convolution;
use pelton_kernels::conv::{self, winograd::Winograd};
use pelton_runtime::memory::{OutOfMemory, Scratch, unplanned};
use pelton_runtime::sync::lock;

use crate::layout::Layout;

/// Eager code keeps packed forms only of memory up to this size, so that it never holds a large model twice.
const SMALL_BYTES: usize = 128 << 10;
/// The packed forms of some memory take at most this many times its size: enough for a convolution's three methods.
const MOST_COPIES: usize = 7;
const MOST_FORMS: usize = 16;

/// What the elements are packed for.
#[derive(Clone, PartialEq)]
pub(crate) enum Role {
    /// The right factor of a matrix product, in the format of this name.
    Factor(&'static str),
    /// The filters of a direct convolution, in the format of this name.
    Filters { conv: Convolution, is_backward: bool, format: &'static str },
    /// Filters that are transformed for Winograd's method.
    Points { method: Winograd, is_backward: bool },
}

pub(crate) trait PackedForm: Any + Send + Sync {
    fn bytes(&self) -> usize;
}

impl<T: Pod + Send + Sync> PackedForm for Scratch<T> {
    fn bytes(&self) -> usize {
        size_of_val::<[T]>(self)
    }
}

impl PackedForm for PackedWeight {
    fn bytes(&self) -> usize {
        self.bytes()
    }
}

impl PackedForm for integer::Packed {
    fn bytes(&self) -> usize {
        self.bytes()
    }
}

impl PackedForm for conv::integer::Packed {
    fn bytes(&self) -> usize {
        self.bytes()
    }
}

struct Packing {
    role: Role,
    layout: Layout,
    /// This is absent while the form has only been asked for.
    packed: Option<Arc<dyn PackedForm>>,
}

#[derive(Default)]
pub(crate) struct Packings {
    /// Whether a program has read the memory, which allows packed forms whatever its size.
    expects_reuse: AtomicBool,
    /// Whether the memory holds a weight that is known not to change.
    is_known: AtomicBool,
    /// Whether the memory is given back once it is packed, so that a packed form costs nothing.
    pub replaces_memory: bool,
    /// The list is boxed, since nearly all memory has none.
    forms: OnceLock<Box<Mutex<Vec<Packing>>>>,
}

impl Packings {
    /// For a weight in a mapped file, which never changes, and is not needed once it is packed.
    pub fn at_once() -> Self {
        Self { is_known: AtomicBool::new(true), replaces_memory: true, ..Self::default() }
    }

    pub fn expect_reuse(&self) {
        self.expects_reuse.store(true, Relaxed);
    }

    pub fn mark_as_known_weight(&self) {
        self.is_known.store(true, Relaxed);
    }

    /// This must be called before the memory is written over.
    #[inline]
    pub fn clear(&self) {
        self.is_known.store(false, Relaxed);
        if let Some(forms) = self.forms.get() {
            lock(forms).clear();
        }
    }

    pub fn has(&self, layout: &Layout, role: &Role) -> bool {
        let is_it = |form: &Packing| form.role == *role && form.layout == *layout && form.packed.is_some();
        self.forms.get().is_some_and(|forms| lock(forms).iter().any(is_it))
    }

    /// Gives the packed form of a part of the memory, unless it is not worth keeping, or not yet.
    pub fn get<P: PackedForm>(
        &self,
        [part_bytes, bytes]: [usize; 2],
        layout: &Layout,
        role: Role,
        pack: impl FnOnce() -> Result<P, OutOfMemory>,
    ) -> Option<Arc<P>> {
        let is_known = self.is_known.load(Relaxed);
        if bytes > SMALL_BYTES && !is_known && !self.expects_reuse.load(Relaxed) {
            return None;
        }
        let find = |forms: &[Packing]| forms.iter().position(|form| form.role == role && form.layout == *layout);
        let kept =
            |forms: &[Packing]| forms.iter().filter_map(|form| Some(form.packed.as_ref()?.bytes())).sum::<usize>();
        let cell = self.forms.get_or_init(Box::default);
        let mut forms = lock(cell);
        let listed = find(&forms);
        if listed.is_none() {
            if forms.len() == MOST_FORMS {
                let oldest_unpacked = forms.iter().position(|form| form.packed.is_none())?;
                forms.remove(oldest_unpacked);
            }
            forms.push(Packing { role: role.clone(), layout: layout.clone(), packed: None });
            if !is_known {
                return None;
            }
        }
        if let Some(packed) = listed.and_then(|at| forms[at].packed.clone()) {
            return (packed as Arc<dyn Any + Send + Sync>).downcast().ok();
        }
        // Padding is not known beforehand, so only the last form can exceed the bound.
        if kept(&forms) + part_bytes > MOST_COPIES * bytes {
            return None;
        }
        // Packing runs on the pool, which must not be entered with a lock.
        drop(forms);
        // The form outlives this run, so it stays out of the run's arena. If memory is short, the kernel goes on
        // with the unpacked weight.
        let packed = Arc::new(unplanned(pack).ok()?);
        let mut forms = lock(cell);
        if let Some(at) = find(&forms) {
            forms[at].packed = Some(packed.clone());
        }
        Some(packed)
    }
}
