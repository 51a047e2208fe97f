//! Shaders, compiled by the driver.

use pelton_ir::Result;
use pelton_printer::wgsl::{Binding, PARAMETER_BYTES};
use wgpu::{BindGroupLayoutEntry, BufferBindingType, BufferSize, ShaderRuntimeChecks};

use crate::gpu::Gpu;

pub struct Pipeline {
    pub handle: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    pub fn compile(gpu: &Gpu, source: &str, bindings: &[Binding]) -> Result<Self> {
        let storage = |binding: &Binding| (BufferBindingType::Storage { read_only: !binding.is_written }, None);
        let parameters = (BufferBindingType::Uniform, BufferSize::new(PARAMETER_BYTES as u64));
        let entry = |((ty, min_binding_size), binding)| BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size },
            count: None,
        };
        let entries: Vec<_> =
            [parameters].into_iter().chain(bindings.iter().map(storage)).zip(0..).map(entry).collect();
        gpu.counters.pipelines.add(1);
        gpu.attempt(|device| {
            let source = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
            let checks = ShaderRuntimeChecks { force_loop_bounding: false, ..ShaderRuntimeChecks::checked() };
            // SAFETY: only the counters that would break endless loops are left out, and the generator's loops all end.
            let module = unsafe { device.create_shader_module_trusted(source, checks) };
            let layout =
                device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
            let groups =
                wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
            let handle = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &module,
                entry_point: Some("main"),
                // Kernels write their shared memory before they read it.
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Self { handle, layout }
        })
    }
}
