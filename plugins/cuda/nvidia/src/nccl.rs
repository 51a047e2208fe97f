//! Exchanges between ranks, by NCCL. It is loaded only when ranks are joined.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, OnceLock};

use pelton_cuda_provider::driver::{Collective, Message, UniqueId};
use pelton_cuda_provider::libraries::open;
use pelton_ir::{DType, Reduction, Result, bail};

use crate::cuda::{Context, Cuda, Handle, Owned};

const SUM: c_int = 0;

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
pub struct Id(UniqueId);

pelton_cuda_provider::functions! {
    pub struct Nccl {
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetUniqueId(*mut Id) -> c_int;
        fn ncclCommInitRank(*mut Handle, c_int, Id, c_int) -> c_int;
        fn ncclCommAbort(Handle) -> c_int;
        fn ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
        fn ncclAllReduce(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclReduceScatter(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclAllGather(u64, u64, usize, c_int, Handle, Handle) -> c_int;
        fn ncclBroadcast(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclReduce(u64, u64, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclSend(u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclRecv(u64, usize, c_int, c_int, Handle, Handle) -> c_int;
    }
}

impl Nccl {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Nccl> = OnceLock::new();
        if let Some(nccl) = LOADED.get() {
            return Ok(nccl);
        }
        let remedy = format!("pip install 'pelton-cuda[cu{}]' adds it", Cuda::get()?.major.min(13));
        Self::load(open("NCCL", &["libnccl.so.2".into()], &remedy)?, "NCCL").map(|nccl| LOADED.get_or_init(|| nccl))
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = Id([0; _]);
        // SAFETY: it fills the id.
        self.check(unsafe { (self.ncclGetUniqueId)(&mut id) }).map(|()| id.0)
    }

    pub fn join(&self, context: &Arc<Context>, id: &UniqueId, rank: usize, size: usize) -> Result<Owned> {
        let mut handle = Handle::NULL;
        // SAFETY: it writes the handle, and takes its device from the current context.
        let join = |_: &_| unsafe { (self.ncclCommInitRank)(&mut handle, size as c_int, Id(*id), rank as c_int) };
        self.check(context.within(join)?)?;
        // The ranks have agreed by then that all exchanges are done. Unlike destroying, aborting waits for none that has failed.
        Ok(Owned { handle, destroy: self.ncclCommAbort, context: Arc::clone(context) })
    }

    /// # Safety
    /// The message's buffers stay until it is done, and no other thread is using the communicator.
    pub unsafe fn exchange(&self, communicator: &Owned, message: &Message, stream: Handle) -> Result<()> {
        let (&Message { collective, dtype, count, source, target }, ranks) = (message, communicator.handle);
        let ty = match dtype {
            DType::I8 => 0,
            DType::U8 => 1,
            DType::I32 => 2,
            DType::U32 => 3,
            DType::I64 => 4,
            DType::U64 => 5,
            DType::F16 => 6,
            DType::F32 => 7,
            DType::F64 => 8,
            DType::BF16 => 9,
            DType::Bool | DType::I16 | DType::U16 => bail!(Unsupported, "NCCL cannot combine {dtype}"),
        };
        let operator = |reduction| match reduction {
            Reduction::Sum => SUM,
            Reduction::Prod => 1,
            Reduction::Max => 2,
            Reduction::Min => 3,
        };
        // SAFETY: as the caller promises.
        self.check(communicator.context.within(|_| unsafe {
            match collective {
                Collective::AllReduce(it) => {
                    (self.ncclAllReduce)(source, target, count, ty, operator(it), ranks, stream)
                }
                Collective::AllGather => (self.ncclAllGather)(source, target, count, ty, ranks, stream),
                Collective::ReduceScatter => (self.ncclReduceScatter)(source, target, count, ty, SUM, ranks, stream),
                Collective::Broadcast { root } => {
                    (self.ncclBroadcast)(source, target, count, ty, root as c_int, ranks, stream)
                }
                Collective::Reduce { root } => {
                    (self.ncclReduce)(source, target, count, ty, SUM, root as c_int, ranks, stream)
                }
                Collective::Send { to } => (self.ncclSend)(source, count, ty, to as c_int, ranks, stream),
                Collective::Receive { from } => (self.ncclRecv)(target, count, ty, from as c_int, ranks, stream),
            }
        })?)
    }

    pub fn check_background(&self, communicator: &Owned) -> Result<()> {
        let mut status = 0;
        // SAFETY: the communicator is live, and it writes one status.
        self.check(unsafe { (self.ncclCommGetAsyncError)(communicator.handle, &mut status) })?;
        self.check(status)
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status != 0 {
            // SAFETY: it gives a static text for any status.
            let text = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) };
            bail!(Runtime, "NCCL failed: {}; NCCL_DEBUG=WARN makes it tell more", text.to_string_lossy());
        }
        Ok(())
    }
}
