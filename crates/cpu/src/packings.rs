//! Packed forms of a weight. They belong to its memory, so they end when that is freed or written over.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use bytemuck::Pod;
use pelton_ir::Convolution;
use pelton_kernels::conv::winograd::Winograd;
use pelton_runtime::memory::{OutOfMemory, Scratch};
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
    Factor { is_transposed: bool },
    Filters { conv: Convolution, is_backward: bool },
    Points { method: Winograd, is_backward: bool },
}

struct Packing {
    role: Role,
    layout: Layout,
    /// Absent until it is asked for a second time.
    packed: Option<Packed>,
}

struct Packed {
    elements: Arc<dyn Any + Send + Sync>,
    bytes: usize,
    is_planned: bool,
}

#[derive(Default)]
pub(crate) struct Packings {
    expects_reuse: AtomicBool,
    packs_at_once: bool,
    /// Boxed, since nearly all memory has none.
    forms: OnceLock<Box<Mutex<Vec<Packing>>>>,
}

impl Packings {
    /// For memory that never changes, and that is not needed once it is packed.
    pub fn at_once() -> Self {
        Self { expects_reuse: AtomicBool::new(true), packs_at_once: true, forms: OnceLock::new() }
    }

    /// Allows packed forms whatever the size.
    pub fn expect_reuse(&self) {
        self.expects_reuse.store(true, Relaxed);
    }

    /// Must be called before the memory is written over.
    #[inline]
    pub fn clear(&self) {
        if let Some(forms) = self.forms.get() {
            lock(forms).clear();
        }
    }

    /// They are packed again at their next use, and since they have outlived a run, its plan then leaves them out.
    pub fn forget_planned(&self) {
        if let Some(forms) = self.forms.get() {
            lock(forms).iter_mut().for_each(|form| drop(form.packed.take_if(|packed| packed.is_planned)));
        }
    }

    /// The packed form of a part of memory that is `bytes` long. As a rule there is none at the first request, so a
    /// weight that changes after each use, as in training, is packed by the kernel, block by block and in cache.
    pub fn get<T: Pod + Send + Sync>(
        &self,
        [part_bytes, bytes]: [usize; 2],
        layout: &Layout,
        role: Role,
        pack: impl FnOnce() -> Result<Scratch<T>, OutOfMemory>,
    ) -> Option<Arc<Scratch<T>>> {
        if bytes > SMALL_BYTES && !self.expects_reuse.load(Relaxed) {
            return None;
        }
        let find = |forms: &[Packing]| forms.iter().position(|form| form.role == role && form.layout == *layout);
        let kept = |forms: &[Packing]| forms.iter().filter_map(|form| Some(form.packed.as_ref()?.bytes)).sum::<usize>();
        let cell = self.forms.get_or_init(Box::default);
        let mut forms = lock(cell);
        let known = find(&forms);
        if known.is_none() {
            if forms.len() == MOST_FORMS {
                let oldest_unpacked = forms.iter().position(|form| form.packed.is_none())?;
                forms.remove(oldest_unpacked);
            }
            forms.push(Packing { role: role.clone(), layout: layout.clone(), packed: None });
            if !self.packs_at_once {
                return None;
            }
        }
        if let Some(packed) = known.and_then(|at| forms[at].packed.as_ref()) {
            return packed.elements.clone().downcast().ok();
        }
        // Padding is not known beforehand, so only the last form can exceed the bound.
        if kept(&forms) + part_bytes > MOST_COPIES * bytes {
            return None;
        }
        // Packing runs on the pool, which must not be entered with a lock. Without memory for it, the kernel goes on alone.
        drop(forms);
        let packed = Arc::new(pack().ok()?);
        let mut forms = lock(cell);
        if let Some(at) = find(&forms) {
            let (bytes, is_planned) = (size_of_val::<[T]>(&packed), packed.is_planned());
            forms[at].packed = Some(Packed { elements: packed.clone(), bytes, is_planned });
        }
        Some(packed)
    }
}
