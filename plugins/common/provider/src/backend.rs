//! What a provider does in its own way.

use std::sync::Arc;
use std::time::Duration;

use pelton_ir::{DType, Graph, Result, bail};
use pelton_planner::{Target, Work};

use crate::{Counters, Function};

/// Stands for all the work that a device had been given when it was made. Later ones are no lower.
pub type Ticket = u64;

/// A buffer, from a byte on.
pub struct Place<'a, B: Backend> {
    pub buffer: &'a B::Buffer,
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub struct Memory {
    /// Of one buffer.
    pub largest: usize,
    /// What the pool may keep for reuse, even if far less has ever been in use.
    pub most_idle: usize,
    /// Of the places that kernels are given.
    pub alignment: usize,
}

/// A device's part in one step of the ranks. See `PeltonExchange`.
pub struct Exchange<'a, B: Backend> {
    pub kind: &'a str,
    pub rank: usize,
    pub dtype: DType,
    /// Each is row-major, and comes with its bytes.
    pub operand: Option<(Place<'a, B>, usize)>,
    pub result: Option<(Place<'a, B>, usize)>,
    /// Keeps their memory from being used for anything else.
    pub holder: Box<dyn Send>,
}

/// An open device. It does all work in the order in which that is given, whichever thread gives it.
pub trait Backend: Sized + Send + Sync + 'static {
    const PRIORITY: i32;
    /// What it adds for Python, beside `stats`.
    const FUNCTIONS: &[Function<Self>];
    /// Whether it has the methods from [`Self::address`] on.
    const HAS_ADDRESSES: bool = false;

    /// A device before it is opened.
    type Adapter: Send + Sync;
    type Options: Default + Send + Sync;
    type Buffer: Send + Sync;
    /// Launches that are ready to run on any buffers.
    type Sequence: Send + Sync;

    /// The most promising come first.
    fn discover() -> Result<Vec<Self::Adapter>>;

    fn describe(adapter: &Self::Adapter) -> String;

    fn open(adapter: &Self::Adapter, counters: &Arc<Counters>) -> Result<Self>;

    fn set_option(options: &mut Self::Options, name: &str, value: &str) -> Result<()>;

    fn supports(graph: &Graph) -> bool;

    fn target(&self, options: &Self::Options) -> Target;

    fn memory(&self) -> Memory;

    /// With any contents.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Unfinished work may still be using them.
    fn free(&self, buffers: Vec<Self::Buffer>) -> Result<()>;

    /// `slots` has the number of each storage's place among those that [`Self::run`] will get.
    fn prepare(&self, works: &[Work], slots: &[usize], options: &Self::Options) -> Result<Self::Sequence>;

    fn run(&self, sequence: &Self::Sequence, places: &[Place<'_, Self>]) -> Result<()>;

    /// The place is the start of a buffer that holds nothing else.
    fn write(&self, place: Place<'_, Self>, bytes: &[u8]) -> Result<()>;

    /// It waits for the bytes.
    fn read(&self, place: Place<'_, Self>, bytes: &mut [u8]) -> Result<()>;

    fn ticket(&self) -> Ticket;

    /// Whether the work is done within the time, if one is given.
    fn wait(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<bool>;

    /// Also makes a stream of another library's, as DLPack numbers it, wait for the work so far.
    fn address(&self, _place: Place<'_, Self>, _stream: Option<i64>) -> Result<u64> {
        bail!(Unsupported, "this GPU's memory has no addresses")
    }

    /// A buffer that begins at an address, and is never freed. Its elements are these bytes of it.
    fn borrow(&self, _address: u64, _elements: std::ops::Range<usize>) -> Result<Self::Buffer> {
        bail!(Unsupported, "this GPU's memory has no addresses")
    }

    /// From this device or another to this one.
    fn copy(&self, _target: Place<'_, Self>, _from: &Self, _source: Place<'_, Self>, _bytes: usize) -> Result<()> {
        bail!(Unsupported, "this GPU copies only through the host")
    }

    fn exchange(&self, _exchange: Exchange<'_, Self>) -> Result<()> {
        bail!(Unsupported, "this GPU exchanges tensors only through the host")
    }
}
