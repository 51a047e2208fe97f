//! A wgpu device as a backend.

use std::sync::Arc;
use std::time::Duration;

use pelton_ir::{Graph, Result, bail};
use pelton_planner::{Target, Work};
use pelton_printer::wgsl::{self, Limits};
use pelton_provider::{Answer, Backend, Cache, Counters, Datum, Function, Memory, Place, Registry, Ticket};
use wgpu::BufferUsages;

use crate::adapters::{ALIGNMENT, Adapter, discover};
use crate::batches::Batches;
use crate::gpu::Gpu;
use crate::pipelines::Pipeline;
use crate::sequence::Sequence;

const MOST_PIPELINES: usize = 2048;
const MOST_IDLE_BYTES: usize = 1 << 30;

pub struct Wgpu {
    pub gpu: Gpu,
    pub batches: Batches,
    /// By their source.
    pub pipelines: Cache<String, Pipeline>,
    limits: Limits,
}

/// They can only lower a device's limits.
#[derive(Default)]
pub struct Options {
    max_binding_bytes: Option<usize>,
    max_workgroups: Option<usize>,
}

impl Wgpu {
    fn limits(&self, options: &Options) -> Limits {
        let binding_bytes = self.limits.binding_bytes.min(options.max_binding_bytes.unwrap_or(usize::MAX));
        Limits {
            binding_bytes,
            workgroups: self.limits.workgroups.min(options.max_workgroups.unwrap_or(usize::MAX)),
            ..self.limits
        }
    }
}

impl Backend for Wgpu {
    const PRIORITY: i32 = 10;
    const FUNCTIONS: &[Function<Self>] = &[Function { name: c"adapter_info", call: adapter_info }];

    type Adapter = Adapter;
    type Options = Options;
    type Buffer = wgpu::Buffer;
    type Sequence = Sequence;

    fn discover() -> Result<Vec<Adapter>> {
        discover()
    }

    fn describe(adapter: &Adapter) -> String {
        format!("{} ({}, {})", adapter.info.name, adapter.kind(), adapter.info.backend)
    }

    fn open(adapter: &Adapter, counters: &Arc<Counters>) -> Result<Self> {
        let gpu = Gpu::open(adapter, counters)?;
        Ok(Self { batches: Batches::new(&gpu), pipelines: Cache::new(MOST_PIPELINES), limits: adapter.limits(), gpu })
    }

    fn set_option(options: &mut Options, name: &str, value: &str) -> Result<()> {
        let (option, least) = match name {
            "max_binding_bytes" => (&mut options.max_binding_bytes, ALIGNMENT),
            "max_workgroups" => (&mut options.max_workgroups, 1),
            _ => bail!(Value, "unknown option '{name}'; there are device_id, max_binding_bytes and max_workgroups"),
        };
        match value.parse() {
            Ok(number) if number >= least => *option = Some(number),
            _ => bail!(Value, "the option {name} must be an integer of at least {least}, not '{value}'"),
        }
        Ok(())
    }

    fn supports(graph: &Graph) -> bool {
        wgsl::supports(graph)
    }

    fn target(&self, _: &Options) -> Target {
        Target { most_buffers: self.limits.bindings, bounds_loops: true, least_gemm: None }
    }

    fn memory(&self) -> Memory {
        let largest = self.gpu.device.limits().max_buffer_size as usize / ALIGNMENT * ALIGNMENT;
        Memory { largest, most_idle: MOST_IDLE_BYTES, alignment: ALIGNMENT }
    }

    fn allocate(&self, bytes: usize) -> Result<wgpu::Buffer> {
        self.gpu.buffer(bytes as u64, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    /// The driver gets a buffer back only when the commands that use it have finished.
    fn free(&self, buffers: Vec<wgpu::Buffer>) -> Result<()> {
        drop(buffers);
        self.batches.finish()
    }

    fn prepare(&self, works: &[Work], slots: &[usize], options: &Options) -> Result<Sequence> {
        Sequence::new(self, works, slots, &self.limits(options))
    }

    fn run(&self, sequence: &Sequence, places: &[Place<'_, Self>]) -> Result<()> {
        sequence.run(self, places)
    }

    fn write(&self, place: Place<'_, Self>, bytes: &[u8]) -> Result<()> {
        self.upload(place, bytes)
    }

    fn read(&self, place: Place<'_, Self>, bytes: &mut [u8]) -> Result<()> {
        self.download(place, bytes)
    }

    fn ticket(&self) -> Ticket {
        self.batches.ticket()
    }

    fn wait(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<bool> {
        self.batches.wait(ticket, timeout)
    }
}

fn adapter_info(registry: &Registry<Wgpu>, arguments: &[Datum]) -> Result<Answer> {
    let adapter = registry.adapter(Datum::device(arguments)?)?;
    let (info, limits) = (&adapter.info, adapter.limits());
    Ok(vec![
        ("name", Datum::Text(info.name.clone())),
        ("kind", Datum::Text(adapter.kind().into())),
        ("backend", Datum::Text(info.backend.to_string())),
        ("driver", Datum::Text(format!("{} {}", info.driver, info.driver_info).trim().into())),
        ("max_buffer_bytes", Datum::Number(adapter.handle.limits().max_buffer_size)),
        ("max_binding_bytes", Datum::Number(limits.binding_bytes as u64)),
        ("max_bindings", Datum::Number(limits.bindings as u64)),
        ("max_workgroups", Datum::Number(limits.workgroups as u64)),
    ])
}
