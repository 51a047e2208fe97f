//! The functions of CUDA's driver, and a device's context.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};

use pelton_cuda_provider::libraries::open;
use pelton_ir::{Result, bail, ensure, error};

/// CUDA 12.0, as the driver numbers it.
const OLDEST_VERSION: c_int = 12000;

const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;
pub const NOT_READY: c_int = 600;

/// Any of the libraries' opaque pointers.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(pub *mut c_void);

// SAFETY: the libraries let any thread use a handle. Where calls must not overlap, their callers hold a lock.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(null_mut());
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub arguments: *const *const c_void,
    pub extra: *const *const c_void,
    pub kernel: Handle,
    pub context: Handle,
}

pelton_cuda_provider::functions! {
    struct Version {
        fn cuDriverGetVersion(*mut c_int) -> c_int;
    }
}

pelton_cuda_provider::functions! {
    pub struct Api {
        fn cuInit(c_uint) -> c_int;
        fn cuGetErrorString(c_int, *mut *const c_char) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
        fn cuDeviceGetUuid_v2(*mut [u8; 16], c_int) -> c_int;
        fn cuDeviceTotalMem_v2(*mut usize, c_int) -> c_int;
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn cuDevicePrimaryCtxRelease_v2(c_int) -> c_int;
        fn cuCtxPushCurrent_v2(Handle) -> c_int;
        fn cuCtxPopCurrent_v2(*mut Handle) -> c_int;
        fn cuCtxEnablePeerAccess(Handle, c_uint) -> c_int;
        fn cuMemGetInfo_v2(*mut usize, *mut usize) -> c_int;
        fn cuMemAlloc_v2(*mut u64, usize) -> c_int;
        fn cuMemFree_v2(u64) -> c_int;
        fn cuMemHostAlloc(*mut Handle, usize, c_uint) -> c_int;
        fn cuMemFreeHost(Handle) -> c_int;
        fn cuPointerGetAttribute(*mut c_int, c_int, u64) -> c_int;
        fn cuMemcpyAsync(u64, u64, usize, Handle) -> c_int;
        fn cuMemsetD8Async(u64, u8, usize, Handle) -> c_int;
        fn cuStreamCreate(*mut Handle, c_uint) -> c_int;
        fn cuStreamDestroy_v2(Handle) -> c_int;
        fn cuStreamWaitEvent(Handle, Handle, c_uint) -> c_int;
        fn cuEventCreate(*mut Handle, c_uint) -> c_int;
        fn cuEventDestroy_v2(Handle) -> c_int;
        fn cuEventRecord(Handle, Handle) -> c_int;
        fn cuEventQuery(Handle) -> c_int;
        fn cuModuleLoadData(*mut Handle, *const u8) -> c_int;
        fn cuModuleUnload(Handle) -> c_int;
        fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
        fn cuLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *const *const c_void, *const *const c_void) -> c_int;
        fn cuGraphCreate(*mut Handle, c_uint) -> c_int;
        fn cuGraphDestroy(Handle) -> c_int;
        fn cuGraphAddKernelNode_v2(*mut Handle, Handle, *const Handle, usize, *const KernelNode) -> c_int;
        fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> c_int;
        fn cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const KernelNode) -> c_int;
        fn cuGraphExecDestroy(Handle) -> c_int;
        fn cuGraphLaunch(Handle, Handle) -> c_int;
    }
}

/// The started driver.
pub struct Cuda {
    pub api: Api,
    /// Of the newest CUDA that it runs.
    pub major: u32,
}

impl Cuda {
    /// A failure is not kept, so that a later call can succeed.
    pub fn get() -> Result<&'static Self> {
        static STARTED: OnceLock<Cuda> = OnceLock::new();
        if let Some(cuda) = STARTED.get() {
            return Ok(cuda);
        }
        let remedy = "install NVIDIA's driver, release 525 or later; in a container, also give it the GPU (docker run --gpus all)";
        let (library, mut version) = (open("NVIDIA's driver", &["libcuda.so.1".into()], remedy)?, 0);
        // SAFETY: it writes one integer.
        unsafe { (Version::load(library, "NVIDIA's driver")?.cuDriverGetVersion)(&mut version) };
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST_VERSION,
            Runtime,
            "NVIDIA's driver is for CUDA {major}.{minor}, but 12.0 or later is needed; update it to release 525 or later"
        );
        let cuda = Self { api: Api::load(library, "NVIDIA's driver")?, major: major as u32 };
        // SAFETY: it takes no pointer.
        match unsafe { (cuda.api.cuInit)(0) } {
            NO_DEVICE => {
                bail!(Runtime, "NVIDIA's driver finds no GPU; see what nvidia-smi lists, and CUDA_VISIBLE_DEVICES")
            }
            status => cuda.check(status).map_err(|error| error!(Runtime, "{error}; see whether nvidia-smi works"))?,
        }
        Ok(STARTED.get_or_init(|| cuda))
    }

    pub fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        ensure!(status != OUT_OF_MEMORY, Memory, "the GPU is out of memory");
        let mut text = null();
        // SAFETY: it leaves null there, or a static text.
        let text = unsafe {
            (self.api.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        bail!(Runtime, "CUDA failed with error {status}: {}", text.to_string_lossy())
    }
}

/// A device's primary context, which other libraries in the process use too.
pub struct Context {
    pub cuda: &'static Cuda,
    device: c_int,
    pub handle: Handle,
}

impl Context {
    pub fn retain(index: usize) -> Result<Arc<Self>> {
        let (cuda, mut device, mut handle) = (Cuda::get()?, 0, Handle::NULL);
        // SAFETY: each writes one value.
        unsafe {
            cuda.check((cuda.api.cuDeviceGet)(&mut device, index as c_int))?;
            cuda.check((cuda.api.cuDevicePrimaryCtxRetain)(&mut handle, device))?;
        }
        Ok(Arc::new(Self { cuda, device, handle }))
    }

    /// Makes it the thread's context only for the time of `work`, since that is also other libraries' current device.
    pub fn within<R>(&self, work: impl FnOnce(&Api) -> R) -> Result<R> {
        let api = &self.cuda.api;
        // SAFETY: the context is retained.
        self.cuda.check(unsafe { (api.cuCtxPushCurrent_v2)(self.handle) })?;
        let result = work(api);
        // SAFETY: it has been pushed above.
        self.cuda.check(unsafe { (api.cuCtxPopCurrent_v2)(&mut Handle(null_mut())) }).map(|()| result)
    }

    /// Makes one call of the driver.
    pub fn call(&self, call: impl FnOnce(&Api) -> c_int) -> Result<()> {
        self.cuda.check(self.within(call)?)
    }

    /// Makes one call that gives a handle, and keeps that until `destroy` takes it.
    pub fn make(
        self: &Arc<Self>,
        create: impl FnOnce(&Api, &mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Owned> {
        let mut handle = Handle::NULL;
        self.call(|api| create(api, &mut handle)).map(|()| Owned { handle, destroy, context: Arc::clone(self) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all that was made in it holds it.
        unsafe { (self.cuda.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

pub struct Owned {
    pub handle: Handle,
    pub destroy: unsafe extern "C" fn(Handle) -> c_int,
    pub context: Arc<Context>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        _ = self.context.within(|_| unsafe { (self.destroy)(self.handle) });
    }
}
