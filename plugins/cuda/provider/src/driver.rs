//! All that the provider asks of CUDA's driver, NVRTC, cuBLASLt and NCCL.

use pelton_ir::{DType, Reduction, Result};

/// In the one space of addresses that the host and all devices share.
pub type Address = u64;

#[derive(Clone)]
pub struct Properties {
    pub index: usize,
    pub name: String,
    pub uuid: [u8; 16],
    pub bytes: usize,
    /// Such as 90 for 9.0.
    pub capability: u32,
}

/// Each keeps the order of its own work.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub enum Stream {
    /// It also keeps its order with the default stream, on which most other libraries work.
    Compute,
    /// For NCCL, so that its transfers overlap with computing.
    Exchange,
    /// The handle of another library's.
    Foreign(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Space {
    Device,
    /// Memory of the host's that the device can copy to and from in the background.
    Pinned,
}

/// A launch of a kernel that takes some pointers, and then one struct of words.
pub struct Call<'a, D: Driver> {
    pub function: &'a D::Function,
    pub blocks: u32,
    pub threads: u32,
    pub pointers: &'a [Address],
    pub words: &'a [u32],
}

/// `D = op(A) op(B) + bias`, where `D` is `m` by `n` and dense, and the bias is a column. Matrices are column-major.
#[derive(Clone, Debug)]
pub struct Gemm {
    pub dtype: DType,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub operands: [Matrix; 2],
    pub has_bias: bool,
    /// Whether float32 operands may be rounded to TF32.
    pub allows_tf32: bool,
}

#[derive(Clone, Debug)]
pub struct Matrix {
    pub is_transposed: bool,
    /// From one stored column to the next, and from one matrix to the next, in elements.
    pub leading: usize,
    pub batch_stride: usize,
    /// Of the first matrix, in bytes. That of the result and the bias is 16.
    pub alignment: usize,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Collective {
    AllReduce(Reduction),
    AllGather,
    ReduceScatter,
    Broadcast {
        root: usize,
    },
    /// A sum, which only the root receives.
    Reduce {
        root: usize,
    },
    Send {
        to: usize,
    },
    Receive {
        from: usize,
    },
}

/// One call of NCCL, whose `count` of elements is that of the smaller of its buffers.
pub struct Message {
    pub collective: Collective,
    pub dtype: DType,
    pub count: usize,
    pub source: Address,
    pub target: Address,
}

/// What the ranks of a communicator find each other by.
pub type UniqueId = [u8; 128];

/// An open device. Any thread may call it. Launches, graphs and products go to the compute stream.
pub trait Driver: Sized + Send + Sync + 'static {
    type Event: Send + Sync;
    type Function: Send + Sync;
    type Graph: Send;
    type Product: Send + Sync;
    type Communicator: Send + Sync;

    fn devices() -> Result<Vec<Properties>>;

    fn open(device: &Properties) -> Result<Self>;

    fn allocate(&self, space: Space, bytes: usize) -> Result<Address>;

    /// # Safety
    /// It came from `allocate`, and all work that uses it is done.
    unsafe fn free(&self, space: Space, address: Address) -> Result<()>;

    /// Whether the byte is in this device's memory.
    fn holds(&self, address: Address) -> bool;

    /// Lets copies from another device go straight to this one, if the two are connected.
    fn reach(&self, _other: &Self) {}

    /// Lends pinned bytes to the host.
    ///
    /// # Safety
    /// They lie in a pinned allocation, and no other thread and no unfinished copy uses them.
    unsafe fn with_pinned(&self, address: Address, bytes: usize, work: &mut dyn FnMut(&mut [u8])) -> Result<()>;

    /// # Safety
    /// Both ranges lie in allocations, which stay until the copy is done. The same holds for all the work below.
    unsafe fn copy(&self, target: Address, source: Address, bytes: usize) -> Result<()>;

    /// # Safety
    /// See [`Self::copy`].
    unsafe fn clear(&self, target: Address, bytes: usize) -> Result<()>;

    /// An event that is done when the stream's work so far is.
    fn record(&self, stream: Stream) -> Result<Self::Event>;

    /// Makes the stream's later work wait for the event, which may be another device's.
    fn hold_until(&self, stream: Stream, event: &Self::Event) -> Result<()>;

    fn is_done(&self, event: &Self::Event) -> Result<bool>;

    /// All that an image depends on, apart from the source.
    fn compiler(&self) -> String;

    fn compile(&self, source: &str) -> Result<Vec<u8>>;

    /// # Safety
    /// The image came from `compile`.
    unsafe fn load(&self, image: &[u8], name: &str) -> Result<Self::Function>;

    /// # Safety
    /// The arguments suit the function.
    unsafe fn launch(&self, call: &Call<'_, Self>) -> Result<()>;

    /// Each node comes with the earlier ones that it must follow.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn graph(&self, nodes: &[(Call<'_, Self>, &[usize])]) -> Result<Self::Graph>;

    /// Changes a node's pointers, for later replays.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn patch(&self, graph: &mut Self::Graph, node: usize, call: &Call<'_, Self>) -> Result<()>;

    /// # Safety
    /// The pointers of all nodes are still valid.
    unsafe fn replay(&self, graph: &mut Self::Graph) -> Result<()>;

    /// One that the library does not have is `Unsupported`.
    fn product(&self, gemm: &Gemm) -> Result<Self::Product>;

    /// Takes `A`, `B`, the bias or 0, and `D`.
    ///
    /// # Safety
    /// They are as the product's description has them.
    unsafe fn multiply(&self, product: &Self::Product, addresses: [Address; 4]) -> Result<()>;

    fn unique_id() -> Result<UniqueId>;

    /// It returns when all ranks have called it.
    fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Self::Communicator>;

    /// On the exchange stream.
    ///
    /// # Safety
    /// See [`Self::copy`].
    unsafe fn exchange(&self, communicator: &Self::Communicator, message: &Message) -> Result<()>;
}
