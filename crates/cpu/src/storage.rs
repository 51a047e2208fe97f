//! The memory behind views, and who else may write it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use pelton_ir::Result;
use pelton_runtime::file::Extent;
use pelton_runtime::memory::Block;

use crate::packings::Packings;
use crate::view::out_of_memory;

pub(crate) enum Storage {
    Owned {
        block: Block,
        packings: Packings,
        /// How many other libraries may write it now.
        loans: AtomicU32,
    },
    /// A part of a file. Its packed forms take its place in memory.
    Mapped(Box<(Extent, Packings)>),
    Foreign(Box<Foreign>),
}

/// Memory of another library.
pub(crate) struct Foreign {
    pub start: *mut u8,
    pub bytes: usize,
    pub access: Access,
    pub packings: Packings,
    pub _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: we write the memory only as we do our own, through its sole view, and its owner may go to any thread.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

/// Who may write another library's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Its owner, between our calls, and whoever we pass it on to.
    Writable,
    /// Its owner alone.
    ReadOnly,
    /// Nobody, for as long as we hold it.
    Frozen,
    /// One run of a program, which may leave any of its results there. Nobody else uses it meanwhile.
    Donated,
}

impl Storage {
    #[inline]
    pub fn owned(bytes: usize) -> Result<Arc<Self>> {
        let block = Block::new(bytes).map_err(out_of_memory)?;
        Ok(Arc::new(Self::Owned { block, packings: Packings::default(), loans: AtomicU32::new(0) }))
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        match self {
            Self::Owned { block, .. } => block.as_ptr(),
            Self::Mapped(mapped) => mapped.0.as_ptr().cast_mut(),
            Self::Foreign(foreign) => foreign.start,
        }
    }

    /// Whether another library may write it between our calls.
    #[inline]
    pub fn is_shared(&self) -> bool {
        match self {
            Self::Owned { loans, .. } => loans.load(Acquire) > 0,
            Self::Mapped(_) => false,
            Self::Foreign(foreign) => foreign.access != Access::Frozen,
        }
    }

    pub fn is_donated(&self) -> bool {
        matches!(self, Self::Foreign(foreign) if foreign.access == Access::Donated)
    }

    /// Memory of ours that lies in no arena.
    pub fn is_unplanned(&self) -> bool {
        matches!(self, Self::Owned { block, .. } if !block.is_planned())
    }

    /// The packed forms, and the size of the memory that they are made from. Shared memory has none.
    #[inline]
    pub fn packings(&self) -> Option<(&Packings, usize)> {
        match self {
            _ if self.is_shared() => None,
            Self::Owned { block, packings, .. } => Some((packings, block.bytes())),
            Self::Mapped(mapped) => Some((&mapped.1, mapped.0.bytes())),
            Self::Foreign(foreign) => Some((&foreign.packings, foreign.bytes)),
        }
    }
}
