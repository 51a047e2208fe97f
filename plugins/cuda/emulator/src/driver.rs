//! The provider's needs, met on the host.

use std::collections::BTreeSet;
use std::env;
use std::sync::{Arc, LazyLock, Mutex};

use pelton_cuda_provider::Driver;
use pelton_cuda_provider::driver::{Address, Call, Collective, Gemm, Message, Properties, Space, Stream, UniqueId};
use pelton_cuda_provider::nvrtc::Nvrtc;
use pelton_ir::{DType, Result, ensure, error};
use pelton_provider::lock;

use crate::blas;
use crate::kernel::{self, Argument, Kernel};
use crate::memory::{Clock, Lane, Memory};
use crate::nccl::{self, Communicator};

const CAPABILITIES: [u32; 2] = [90, 75];
const USUAL_BYTES: usize = 1 << 34;
const NEWEST_CUDA: u32 = 13;

/// Its lock also keeps kernels from running at once.
static MEMORY: LazyLock<Mutex<Memory>> = LazyLock::new(Mutex::default);

pub struct Emulator {
    device: Properties,
    /// The real compilers that must accept each kernel too.
    witnesses: Vec<Nvrtc>,
}

pub struct Node {
    kernel: Arc<Kernel>,
    blocks: u32,
    threads: u32,
    pointers: Vec<Address>,
    words: Vec<u32>,
}

impl Node {
    fn of(&Call { function, blocks, threads, pointers, words }: &Call<'_, Emulator>) -> Self {
        Self { kernel: Arc::clone(function), blocks, threads, pointers: pointers.into(), words: words.into() }
    }
}

impl Emulator {
    fn lane(&self, stream: Stream) -> Lane {
        (self.device.index, stream)
    }

    /// Does one piece of work on a stream.
    fn on<R>(&self, stream: Stream, work: impl FnOnce(&mut Memory, Lane) -> Result<R>) -> Result<R> {
        let mut memory = lock(&MEMORY);
        memory.tick(self.lane(stream));
        work(&mut memory, self.lane(stream))
    }

    fn run(&self, node: &Node) -> Result<()> {
        self.on(Stream::Compute, |memory, lane| {
            let argument = |&pointer: &Address| {
                ensure!(
                    memory.device_of(pointer) == Some(lane.0),
                    Runtime,
                    "a kernel got memory that is not its device's"
                );
                memory.rest(pointer).map(|rest| Argument {
                    start: rest.cast(),
                    bytes: rest.len() as u64,
                    is_written: false,
                })
            };
            let mut arguments = node.pointers.iter().map(argument).collect::<Result<Vec<_>>>()?;
            // SAFETY: the memory is locked.
            unsafe { node.kernel.run(node.blocks, node.threads, &mut arguments, &node.words) }?;
            for (at, (&pointer, it)) in node.pointers.iter().zip(&arguments).enumerate() {
                let is_alone = node.pointers.iter().enumerate().all(|(other, &same)| other == at || same != pointer);
                ensure!(is_alone || !it.is_written, Runtime, "a restricted pointer that is written has an alias");
                memory.access(Some(lane), pointer, it.bytes as usize, it.is_written)?;
            }
            Ok(())
        })
    }
}

impl Driver for Emulator {
    type Event = Clock;
    type Function = Arc<Kernel>;
    /// The nodes, and the order in which they run.
    type Graph = (Vec<Node>, Vec<usize>);
    type Product = Gemm;
    type Communicator = Mutex<Communicator>;

    fn devices() -> Result<Vec<Properties>> {
        let bytes = env::var("PELTON_EMULATED_BYTES").ok().and_then(|bytes| bytes.parse().ok()).unwrap_or(USUAL_BYTES);
        let device = |index| Properties {
            index,
            name: "an emulated GPU".into(),
            uuid: [index as u8; 16],
            bytes,
            capability: CAPABILITIES[index],
        };
        Ok((0..CAPABILITIES.len()).map(device).collect())
    }

    fn open(device: &Properties) -> Result<Self> {
        let capabilities = env::var("PELTON_EMULATED_NVRTC").unwrap_or_default();
        let witness = |text: &str| {
            Nvrtc::open(NEWEST_CUDA, text.parse().map_err(|_| error!(Value, "'{text}' is no compute capability"))?)
        };
        Ok(Self {
            device: device.clone(),
            witnesses: capabilities.split_terminator(',').map(witness).collect::<Result<_>>()?,
        })
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<Address> {
        lock(&MEMORY).allocate(self.device.index, space, bytes, self.device.bytes)
    }

    unsafe fn free(&self, space: Space, address: Address) -> Result<()> {
        lock(&MEMORY).free(space, address)
    }

    fn holds(&self, address: Address) -> bool {
        lock(&MEMORY).device_of(address) == Some(self.device.index)
    }

    unsafe fn with_pinned(&self, address: Address, bytes: usize, work: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        lock(&MEMORY).access(None, address, bytes, true).map(work)
    }

    unsafe fn copy(&self, target: Address, source: Address, bytes: usize) -> Result<()> {
        self.on(Stream::Compute, |memory, lane| {
            let copy = memory.access(Some(lane), source, bytes, false)?.to_vec();
            memory.access(Some(lane), target, bytes, true).map(|target| target.copy_from_slice(&copy))
        })
    }

    unsafe fn clear(&self, target: Address, bytes: usize) -> Result<()> {
        self.on(Stream::Compute, |memory, lane| {
            memory.access(Some(lane), target, bytes, true).map(|target| target.fill(0))
        })
    }

    fn record(&self, stream: Stream) -> Result<Clock> {
        Ok(lock(&MEMORY).clock(self.lane(stream)).clone())
    }

    fn hold_until(&self, stream: Stream, event: &Clock) -> Result<()> {
        lock(&MEMORY).clock(self.lane(stream)).join(event);
        Ok(())
    }

    fn is_done(&self, event: &Clock) -> Result<bool> {
        lock(&MEMORY).host.join(event);
        Ok(true)
    }

    fn compiler(&self) -> String {
        self.witnesses.iter().map(Nvrtc::describe).chain([kernel::SHIM.into()]).collect()
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.witnesses.iter().try_for_each(|witness| witness.compile(source).map(drop))?;
        kernel::compile(source)
    }

    unsafe fn load(&self, image: &[u8], _: &str) -> Result<Arc<Kernel>> {
        // SAFETY: as the caller promises.
        unsafe { Kernel::load(image) }.map(Arc::new)
    }

    unsafe fn launch(&self, call: &Call<'_, Self>) -> Result<()> {
        self.run(&Node::of(call))
    }

    /// It always runs the last node that may run, so that a missing dependency changes the results.
    unsafe fn graph(&self, nodes: &[(Call<'_, Self>, &[usize])]) -> Result<Self::Graph> {
        let (mut followers, mut order) = (vec![Vec::new(); nodes.len()], Vec::new());
        for (at, (_, earlier)) in nodes.iter().enumerate() {
            let is_sound = earlier.iter().all(|&it| it < at) && BTreeSet::from_iter(*earlier).len() == earlier.len();
            ensure!(is_sound, Runtime, "a node's dependencies must be distinct earlier nodes");
            earlier.iter().for_each(|&it| followers[it].push(at));
        }
        let mut awaited: Vec<_> = nodes.iter().map(|(_, earlier)| earlier.len()).collect();
        let mut ready: BTreeSet<_> = (0..nodes.len()).filter(|&at| awaited[at] == 0).collect();
        while let Some(at) = ready.pop_last() {
            order.push(at);
            for &follower in &followers[at] {
                awaited[follower] -= 1;
                ready.extend((awaited[follower] == 0).then_some(follower));
            }
        }
        Ok((nodes.iter().map(|(call, _)| Node::of(call)).collect(), order))
    }

    unsafe fn patch(&self, (nodes, _): &mut Self::Graph, node: usize, call: &Call<'_, Self>) -> Result<()> {
        nodes[node] = Node::of(call);
        Ok(())
    }

    unsafe fn replay(&self, (nodes, order): &mut Self::Graph) -> Result<()> {
        order.iter().try_for_each(|&at| self.run(&nodes[at]))
    }

    fn product(&self, gemm: &Gemm) -> Result<Gemm> {
        ensure!(gemm.dtype != DType::BF16 || self.device.capability >= 80, Unsupported, "cuBLASLt lacks this product");
        blas::check(gemm).map(|()| gemm.clone())
    }

    unsafe fn multiply(&self, gemm: &Gemm, addresses: [Address; 4]) -> Result<()> {
        self.on(Stream::Compute, |memory, lane| blas::multiply(memory, lane, gemm, addresses))
    }

    fn unique_id() -> Result<UniqueId> {
        nccl::unique_id()
    }

    fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Self::Communicator> {
        Communicator::join(id, rank, size, self.device.uuid).map(Mutex::new)
    }

    unsafe fn exchange(&self, communicator: &Self::Communicator, message: &Message) -> Result<()> {
        let (mut communicator, bytes) = (lock(communicator), message.count * message.dtype.bytes());
        let source = self.on(Stream::Exchange, |memory, lane| match message.collective {
            Collective::Receive { .. } => Ok(Vec::new()),
            Collective::ReduceScatter => {
                Ok(memory.access(Some(lane), message.source, bytes * communicator.size, false)?.to_vec())
            }
            _ => Ok(memory.access(Some(lane), message.source, bytes, false)?.to_vec()),
        })?;
        let Some(result) = communicator.exchange(message, &source)? else { return Ok(()) };
        self.on(Stream::Exchange, |memory, lane| {
            memory.access(Some(lane), message.target, result.len(), true).map(|target| target.copy_from_slice(&result))
        })
    }
}
