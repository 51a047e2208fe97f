//! A CUDA device as a backend.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pelton_ir::{Graph, Result, bail, ensure};
use pelton_planner::{Target, Work};
use pelton_provider::{Backend, Counters, Exchange, Function, Memory, Place, Ticket};

use crate::driver::{Address, Driver, Properties, Space, Stream};
use crate::kernels::Kernels;
use crate::ranks::{self, Link};
use crate::sequence::Sequence;
use crate::timeline::Timeline;
use crate::transfer::Staging;

/// A kernel's pointers and parameters share 4 KiB.
const MOST_BUFFERS: usize = 32;
/// What cuBLASLt's fastest kernels need.
const ALIGNMENT: usize = 16;
/// DLPack's number for the default stream.
const DEFAULT_STREAM: i64 = 1;

pub struct Cuda<D: Driver> {
    pub(crate) kernels: Kernels<D>,
    pub(crate) timeline: Timeline<D>,
    pub(crate) staging: Staging,
    pub(crate) link: Link<D>,
    pub(crate) counters: Arc<Counters>,
    bytes: usize,
    /// Last, so that all that it has made is gone before it.
    pub(crate) driver: D,
}

pub struct Options {
    use_tf32: bool,
    least_library_product: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { use_tf32: false, least_library_product: 1 << 29 }
    }
}

impl<D: Driver> Cuda<D> {
    /// The address of a place that the compute stream is about to use.
    pub(crate) fn locate(&self, place: &Place<'_, Self>) -> Result<Address> {
        self.link.claim(&self.driver, *place.buffer).map(|()| place.buffer + place.offset as u64)
    }

    /// Makes this device's later work wait for another's so far.
    fn follow(&self, other: &Self) -> Result<()> {
        if std::ptr::eq(self, other) {
            Ok(())
        } else {
            self.driver.hold_until(Stream::Compute, &other.driver.record(Stream::Compute)?)
        }
    }
}

impl<D: Driver> Backend for Cuda<D> {
    const PRIORITY: i32 = 20;
    const FUNCTIONS: &[Function<Self>] = &[
        Function { name: c"identity", call: ranks::identity },
        Function { name: c"invite", call: ranks::invite },
        Function { name: c"join", call: ranks::join },
    ];
    const HAS_ADDRESSES: bool = true;

    type Adapter = Properties;
    type Options = Options;
    type Buffer = Address;
    type Sequence = Sequence<D>;

    fn discover() -> Result<Vec<Properties>> {
        D::devices()
    }

    fn describe(Properties { name, capability, bytes, .. }: &Properties) -> String {
        format!("{name} (compute capability {}.{}, {} MiB)", capability / 10, capability % 10, bytes >> 20)
    }

    fn open(device: &Properties, counters: &Arc<Counters>) -> Result<Self> {
        let (kernels, timeline, staging, link) = (Kernels::new(), Timeline::new(), Staging::default(), Link::new());
        Ok(Self {
            kernels,
            timeline,
            staging,
            link,
            counters: Arc::clone(counters),
            bytes: device.bytes,
            driver: D::open(device)?,
        })
    }

    fn set_option(options: &mut Options, name: &str, value: &str) -> Result<()> {
        match (name, value.parse()) {
            ("use_tf32", Ok(flag @ 0..=1)) => options.use_tf32 = flag == 1,
            ("use_tf32", _) => bail!(Value, "the option {name} must be 0 or 1, not '{value}'"),
            ("least_library_product", Ok(count)) => options.least_library_product = count,
            ("least_library_product", _) => {
                bail!(Value, "the option {name} must be a number of multiplications, not '{value}'")
            }
            _ => bail!(Value, "unknown option '{name}'; there are device_id, use_tf32 and least_library_product"),
        }
        Ok(())
    }

    fn supports(graph: &Graph) -> bool {
        pelton_printer::cuda::supports(graph)
    }

    fn target(&self, options: &Options) -> Target {
        // With tensor cores, the library wins on smaller products.
        let least_gemm = Some(options.least_library_product / if options.use_tf32 { 8 } else { 1 });
        Target { most_buffers: MOST_BUFFERS, bounds_loops: false, least_gemm }
    }

    fn memory(&self) -> Memory {
        Memory { largest: self.bytes, most_idle: self.bytes, alignment: ALIGNMENT }
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.driver.allocate(Space::Device, bytes)
    }

    fn free(&self, buffers: Vec<Address>) -> Result<()> {
        self.wait(self.timeline.advance(), None)?;
        // SAFETY: the pool had them from `allocate`, and all work is done.
        buffers.into_iter().try_for_each(|buffer| unsafe { self.driver.free(Space::Device, buffer) })
    }

    fn prepare(&self, works: &[Work], slots: &[usize], options: &Options) -> Result<Sequence<D>> {
        Sequence::new(self, works, slots, options.use_tf32)
    }

    fn run(&self, sequence: &Sequence<D>, places: &[Place<'_, Self>]) -> Result<()> {
        let addresses = places.iter().map(|place| self.locate(place)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the places are the plan's slots, and the pool keeps the order of their uses.
        let outcome = unsafe { sequence.run(self, &addresses) };
        self.timeline.advance();
        outcome
    }

    fn write(&self, place: Place<'_, Self>, bytes: &[u8]) -> Result<()> {
        self.upload(self.locate(&place)?, bytes)
    }

    fn read(&self, place: Place<'_, Self>, bytes: &mut [u8]) -> Result<()> {
        self.download(self.locate(&place)?, bytes)
    }

    fn ticket(&self) -> Ticket {
        self.timeline.ticket()
    }

    fn wait(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<bool> {
        Ok(self.timeline.wait(&self.driver, ticket, timeout, &self.counters)?
            && self.link.wait(&self.driver, ticket, timeout)?)
    }

    fn address(&self, place: Place<'_, Self>, stream: Option<i64>) -> Result<Address> {
        let address = self.locate(&place)?;
        if let Some(stream) = stream.filter(|&stream| stream != DEFAULT_STREAM) {
            self.driver.hold_until(Stream::Foreign(stream as usize), &self.driver.record(Stream::Compute)?)?;
        }
        Ok(address)
    }

    fn borrow(&self, address: Address, elements: Range<usize>) -> Result<Address> {
        let ends = [elements.start, elements.end - 1].map(|byte| address.saturating_add(byte as u64));
        let is_held = ends.iter().all(|&end| self.driver.holds(end));
        ensure!(is_held, Value, "the {} bytes at {:#x} are not in this GPU's memory", elements.len(), ends[0]);
        Ok(address)
    }

    fn copy(&self, target: Place<'_, Self>, from: &Self, source: Place<'_, Self>, bytes: usize) -> Result<()> {
        let (target, source) = (self.locate(&target)?, from.locate(&source)?);
        if bytes > 0 {
            self.driver.reach(&from.driver);
            self.follow(from)?;
            // SAFETY: the caller holds both, and the source's device waits for the copy before it uses that memory again.
            unsafe { self.driver.copy(target, source, bytes) }?;
            from.follow(self)?;
            from.timeline.advance();
            self.timeline.advance();
        }
        Ok(())
    }

    fn exchange(&self, exchange: Exchange<'_, Self>) -> Result<()> {
        self.start_exchange(exchange)
    }
}

impl<D: Driver> Drop for Cuda<D> {
    fn drop(&mut self) {
        if self.wait(self.ticket(), None).is_ok() {
            // SAFETY: all copies are done.
            self.staging.take().into_iter().for_each(|chunk| _ = unsafe { self.driver.free(Space::Pinned, chunk) });
        }
    }
}
