//! The provider's needs, in calls of the libraries.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::ptr::{self, null};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use pelton_cuda_provider::Driver;
use pelton_cuda_provider::driver::{Address, Call, Gemm, Message, Properties, Space, Stream, UniqueId};
use pelton_cuda_provider::nvrtc::Nvrtc;
use pelton_ir::{Result, ensure};
use pelton_provider::lock;

use crate::blas::{self, Blas};
use crate::cuda::{Context, Cuda, Handle, KernelNode, NOT_READY, Owned};
use crate::nccl::Nccl;

const ATTRIBUTE_CAPABILITY: [c_int; 2] = [75, 76];
const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_int = 2;
/// A stream with the first flag keeps its order with the default stream, and one with the second does not.
const STREAM_DEFAULT: c_uint = 0;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
/// Left free once ranks are joined. NCCL allocates when two of them first meet, and cannot try that again.
const BYTES_FOR_NCCL: usize = 256 << 20;

pub struct Nvidia {
    context: Arc<Context>,
    index: usize,
    compute: Owned,
    exchange: Owned,
    nvrtc: Nvrtc,
    blas: Blas,
    communicator: OnceLock<Weak<Mutex<Owned>>>,
}

pub struct Function {
    handle: Handle,
    _module: Owned,
}

pub struct Graph {
    executable: Owned,
    /// Its nodes name those of the executable, so it must stay.
    _graph: Owned,
    nodes: Vec<Handle>,
}

impl Nvidia {
    fn stream(&self, stream: Stream) -> Handle {
        match stream {
            Stream::Compute => self.compute.handle,
            Stream::Exchange => self.exchange.handle,
            Stream::Foreign(handle) => Handle(ptr::with_exposed_provenance_mut(handle)),
        }
    }
}

/// Gives `work` the launch as the driver takes it, with the address of each argument.
fn with_node<R>(call: &Call<'_, Nvidia>, work: impl FnOnce(&KernelNode) -> R) -> R {
    let pointers = call.pointers.iter().map(|pointer| ptr::from_ref(pointer).cast());
    let arguments: Vec<*const c_void> = pointers.chain([call.words.as_ptr().cast()]).collect();
    work(&KernelNode {
        function: call.function.handle,
        grid: [call.blocks, 1, 1],
        block: [call.threads, 1, 1],
        shared_bytes: 0,
        arguments: arguments.as_ptr(),
        extra: null(),
        kernel: Handle::NULL,
        context: Handle::NULL,
    })
}

impl Driver for Nvidia {
    type Event = Owned;
    type Function = Function;
    type Graph = Graph;
    type Product = blas::Product;
    type Communicator = Arc<Mutex<Owned>>;

    fn devices() -> Result<Vec<Properties>> {
        let (cuda, mut count) = (Cuda::get()?, 0);
        let api = &cuda.api;
        // SAFETY: it writes one integer.
        cuda.check(unsafe { (api.cuDeviceGetCount)(&mut count) })?;
        let properties = |index: c_int| {
            let (mut device, mut name, mut uuid, mut bytes, mut digits) = (0, [0u8; 256], [0; 16], 0, [0; 2]);
            // SAFETY: each pointer leads to room for what is written there.
            unsafe {
                cuda.check((api.cuDeviceGet)(&mut device, index))?;
                cuda.check((api.cuDeviceGetName)(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
                cuda.check((api.cuDeviceGetUuid_v2)(&mut uuid, device))?;
                cuda.check((api.cuDeviceTotalMem_v2)(&mut bytes, device))?;
                for (digit, attribute) in digits.iter_mut().zip(ATTRIBUTE_CAPABILITY) {
                    cuda.check((api.cuDeviceGetAttribute)(digit, attribute, device))?;
                }
            }
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
            Ok(Properties { index: index as usize, name, uuid, bytes, capability: (10 * digits[0] + digits[1]) as u32 })
        };
        let devices = (0..count).map(properties).collect::<Result<Vec<_>>>()?;
        // A missing library is best told when the device is asked for, and keeps the provider off the list of those that work.
        if let Some(newest) = devices.iter().map(|device| device.capability).max() {
            Nvrtc::open(cuda.major, newest)?;
            blas::Api::open(cuda.major)?;
        }
        Ok(devices)
    }

    fn open(device: &Properties) -> Result<Self> {
        let context = Context::retain(device.index)?;
        let cuda = context.cuda;
        // SAFETY: it writes the handle.
        let stream =
            |flags| context.make(|api, it| unsafe { (api.cuStreamCreate)(it, flags) }, cuda.api.cuStreamDestroy_v2);
        let (compute, exchange) = (stream(STREAM_DEFAULT)?, stream(STREAM_NON_BLOCKING)?);
        let (nvrtc, blas) = (Nvrtc::open(cuda.major, device.capability)?, Blas::open(&context)?);
        Ok(Self { context, index: device.index, compute, exchange, nvrtc, blas, communicator: OnceLock::new() })
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<Address> {
        let (mut address, mut pinned, mut free) = (0, Handle::NULL, 0);
        if space == Space::Device && self.communicator.get().is_some() {
            // SAFETY: it writes two sizes.
            self.context.call(|api| unsafe { (api.cuMemGetInfo_v2)(&mut free, &mut 0) })?;
            ensure!(free >= bytes + BYTES_FOR_NCCL, Memory, "the GPU is out of memory");
        }
        // SAFETY: each writes one pointer.
        self.context.call(|api| unsafe {
            match space {
                Space::Device => (api.cuMemAlloc_v2)(&mut address, bytes),
                Space::Pinned => (api.cuMemHostAlloc)(&mut pinned, bytes, 0),
            }
        })?;
        Ok(if space == Space::Device { address } else { pinned.0.expose_provenance() as Address })
    }

    unsafe fn free(&self, space: Space, address: Address) -> Result<()> {
        // SAFETY: as the caller promises.
        self.context.call(|api| unsafe {
            match space {
                Space::Device => (api.cuMemFree_v2)(address),
                Space::Pinned => (api.cuMemFreeHost)(Handle(ptr::with_exposed_provenance_mut(address as usize))),
            }
        })
    }

    fn holds(&self, address: Address) -> bool {
        let has = |attribute, expected| {
            let mut found = -1;
            // SAFETY: both attributes are of 32 bits. It refuses an address that CUDA does not know.
            self.context.call(|api| unsafe { (api.cuPointerGetAttribute)(&mut found, attribute, address) }).is_ok()
                && found == expected
        };
        has(POINTER_MEMORY_TYPE, MEMORY_TYPE_DEVICE) && has(POINTER_DEVICE_ORDINAL, self.index as c_int)
    }

    fn reach(&self, other: &Self) {
        if self.index != other.index {
            // SAFETY: both contexts are retained. If it fails, as it does the second time, copies still work.
            _ = self.context.call(|api| unsafe { (api.cuCtxEnablePeerAccess)(other.context.handle, 0) });
        }
    }

    unsafe fn with_pinned(&self, address: Address, bytes: usize, work: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        // SAFETY: as the caller promises.
        work(unsafe { std::slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), bytes) });
        Ok(())
    }

    unsafe fn copy(&self, target: Address, source: Address, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises. The driver tells from the addresses which way the bytes go.
        self.context.call(|api| unsafe { (api.cuMemcpyAsync)(target, source, bytes, self.compute.handle) })
    }

    unsafe fn clear(&self, target: Address, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        self.context.call(|api| unsafe { (api.cuMemsetD8Async)(target, 0, bytes, self.compute.handle) })
    }

    fn record(&self, stream: Stream) -> Result<Owned> {
        // SAFETY: the event and the stream are of this context. An event may be destroyed while it is waited for.
        unsafe {
            let event = self.context.make(
                |api, it| (api.cuEventCreate)(it, EVENT_DISABLE_TIMING),
                self.context.cuda.api.cuEventDestroy_v2,
            )?;
            self.context.call(|api| (api.cuEventRecord)(event.handle, self.stream(stream))).map(|()| event)
        }
    }

    fn hold_until(&self, stream: Stream, event: &Owned) -> Result<()> {
        // SAFETY: the event is live. DLPack makes the consumer answer for its stream.
        self.context.call(|api| unsafe { (api.cuStreamWaitEvent)(self.stream(stream), event.handle, 0) })
    }

    fn is_done(&self, event: &Owned) -> Result<bool> {
        // SAFETY: the event is live.
        match self.context.within(|api| unsafe { (api.cuEventQuery)(event.handle) })? {
            // After a failure of the network, the event would never be done.
            NOT_READY => match self.communicator.get().and_then(Weak::upgrade).as_deref().map(Mutex::try_lock) {
                Some(Ok(communicator)) => Nccl::get()?.check_background(&communicator).map(|()| false),
                _ => Ok(false),
            },
            status => self.context.cuda.check(status).map(|()| true),
        }
    }

    fn compiler(&self) -> String {
        self.nvrtc.describe()
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.nvrtc.compile(source)
    }

    unsafe fn load(&self, image: &[u8], name: &str) -> Result<Function> {
        let (name, mut handle) = (CString::new(name).expect("a kernel's name has no zero byte"), Handle::NULL);
        // SAFETY: as the caller promises. PTX from NVRTC ends with a zero.
        unsafe {
            let module = self
                .context
                .make(|api, it| (api.cuModuleLoadData)(it, image.as_ptr()), self.context.cuda.api.cuModuleUnload)?;
            self.context.call(|api| (api.cuModuleGetFunction)(&mut handle, module.handle, name.as_ptr()))?;
            Ok(Function { handle, _module: module })
        }
    }

    unsafe fn launch(&self, call: &Call<'_, Self>) -> Result<()> {
        with_node(call, |&KernelNode { function, arguments, .. }| {
            let Call { blocks, threads, .. } = *call;
            // SAFETY: as the caller promises. The driver copies the arguments before it returns.
            self.context.call(|api| unsafe {
                (api.cuLaunchKernel)(function, blocks, 1, 1, threads, 1, 1, 0, self.compute.handle, arguments, null())
            })
        })
    }

    unsafe fn graph(&self, calls: &[(Call<'_, Self>, &[usize])]) -> Result<Graph> {
        let (Self { context, .. }, mut nodes) = (self, Vec::with_capacity(calls.len()));
        // SAFETY: as the caller promises. No other thread knows the graph yet.
        unsafe {
            let graph = context.make(|api, it| (api.cuGraphCreate)(it, 0), context.cuda.api.cuGraphDestroy)?;
            for (call, earlier) in calls {
                let (earlier, mut node) = (earlier.iter().map(|&at| nodes[at]).collect::<Vec<_>>(), Handle::NULL);
                let first = if earlier.is_empty() { null() } else { earlier.as_ptr() };
                with_node(call, |it| {
                    context.call(|api| (api.cuGraphAddKernelNode_v2)(&mut node, graph.handle, first, earlier.len(), it))
                })?;
                nodes.push(node);
            }
            let executable = context.make(
                |api, it| (api.cuGraphInstantiateWithFlags)(it, graph.handle, 0),
                context.cuda.api.cuGraphExecDestroy,
            )?;
            Ok(Graph { executable, _graph: graph, nodes })
        }
    }

    unsafe fn patch(&self, graph: &mut Graph, node: usize, call: &Call<'_, Self>) -> Result<()> {
        let (executable, node) = (graph.executable.handle, graph.nodes[node]);
        with_node(call, |it| {
            // SAFETY: as the caller promises. Replays that have been started keep the old arguments.
            self.context.call(|api| unsafe { (api.cuGraphExecKernelNodeSetParams_v2)(executable, node, it) })
        })
    }

    unsafe fn replay(&self, graph: &mut Graph) -> Result<()> {
        // SAFETY: as the caller promises.
        self.context.call(|api| unsafe { (api.cuGraphLaunch)(graph.executable.handle, self.compute.handle) })
    }

    fn product(&self, gemm: &Gemm) -> Result<blas::Product> {
        self.blas.product(gemm)
    }

    unsafe fn multiply(&self, product: &blas::Product, addresses: [Address; 4]) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.blas.multiply(product, addresses, self.compute.handle) }
    }

    fn unique_id() -> Result<UniqueId> {
        Nccl::get()?.unique_id()
    }

    fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Self::Communicator> {
        let communicator = Arc::new(Mutex::new(Nccl::get()?.join(&self.context, id, rank, size)?));
        _ = self.communicator.set(Arc::downgrade(&communicator));
        Ok(communicator)
    }

    unsafe fn exchange(&self, communicator: &Self::Communicator, message: &Message) -> Result<()> {
        // SAFETY: as the caller promises, and the lock keeps other threads out.
        unsafe { Nccl::get()?.exchange(&lock(communicator), message, self.exchange.handle) }
    }
}
