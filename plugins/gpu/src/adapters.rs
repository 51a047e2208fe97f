//! Finds the GPUs that can run Pelton's kernels, and numbers them.

use pelton_ir::{Result, bail, ensure};
use pelton_printer::wgsl::{Limits, MOST_SHARED_BYTES, MOST_THREADS};
use wgpu::{Backend, Backends, DeviceType, Features, InstanceDescriptor, InstanceFlags};

/// Indices are int64.
const FEATURES: Features = Features::SHADER_INT64;
/// Of bindings: the largest that an adapter may ask for, so that one layout suits them all.
pub const ALIGNMENT: usize = 256;
/// Some adapters allow a million, but a shader must choose among a tensor's windows one by one.
const MOST_BINDINGS: u32 = 64;

pub struct Adapter {
    pub handle: wgpu::Adapter,
    pub info: wgpu::AdapterInfo,
}

impl Adapter {
    pub fn kind(&self) -> &'static str {
        match self.info.device_type {
            DeviceType::DiscreteGpu => "discrete",
            DeviceType::IntegratedGpu => "integrated",
            DeviceType::VirtualGpu => "virtual",
            DeviceType::Other => "other",
            DeviceType::Cpu => "software",
        }
    }

    /// Those that it needs, and those that it uses if they are there.
    pub fn features(&self) -> Features {
        FEATURES | (self.handle.features() & Features::SHADER_I16)
    }

    pub fn limits(&self) -> Limits {
        let limits = self.handle.limits();
        // Metal has one table for all buffers, in which the parameters need a place too.
        let buffers = limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(1);
        Limits {
            // Shaders count a binding's bytes in 32 bits on some backends.
            binding_bytes: limits.max_storage_buffer_binding_size.min(1 << 31) as usize,
            binding_alignment: ALIGNMENT,
            bindings: limits.max_storage_buffers_per_shader_stage.min(buffers).min(MOST_BINDINGS) as usize,
            workgroups: limits.max_compute_workgroups_per_dimension as usize,
            has_16_bits: self.features().contains(Features::SHADER_I16),
        }
    }

    fn is_capable(&self) -> bool {
        let limits = self.handle.limits();
        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        self.handle.features().contains(FEATURES)
            && threads >= MOST_THREADS
            && limits.max_compute_workgroup_storage_size >= MOST_SHARED_BYTES
    }

    /// Two cards of one model are alike too, but one backend lists them both.
    fn is_another_way_to(&self, other: &Self) -> bool {
        let (this, other) = (&self.info, &other.info);
        this.backend != other.backend && (this.vendor, this.device) == (other.vendor, other.device)
    }

    fn rank(&self) -> (u8, bool) {
        let kind = match self.info.device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        };
        // Vulkan is the backend on which the tests run.
        (kind, self.info.backend != Backend::Vulkan)
    }
}

/// One for each physical device, the most promising first.
pub fn discover() -> Result<Vec<Adapter>> {
    let descriptor =
        InstanceDescriptor { flags: InstanceFlags::empty(), ..InstanceDescriptor::new_without_display_handle() };
    let handles = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(Backends::PRIMARY));
    ensure!(!handles.is_empty(), Runtime, "found no GPU; install a driver for Vulkan, Metal or DirectX 12");
    let all = handles.into_iter().map(|handle| Adapter { info: handle.get_info(), handle });
    let (mut capable, others): (Vec<_>, Vec<_>) = all.partition(Adapter::is_capable);
    if capable.is_empty() {
        let names = others.iter().map(|adapter| &*adapter.info.name).collect::<Vec<_>>().join(", ");
        let needs = format!("workgroups of {MOST_THREADS} threads that share {MOST_SHARED_BYTES} bytes");
        bail!(Runtime, "found no GPU with 64-bit integers and {needs}, only: {names}");
    }
    capable.sort_by_key(Adapter::rank);
    let mut distinct = Vec::new();
    for adapter in capable {
        if !distinct.iter().any(|earlier| adapter.is_another_way_to(earlier)) {
            distinct.push(adapter);
        }
    }
    Ok(distinct)
}
