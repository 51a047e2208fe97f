//! Pelton's provider for GPUs through Vulkan, Metal or DirectX 12: runs the planner's kernels as WGSL, on wgpu.

mod adapters;
mod backend;
mod batches;
mod gpu;
mod pipelines;
mod sequence;
mod transfer;

#[unsafe(no_mangle)]
extern "C" fn pelton_plugin() -> *const pelton_abi::PeltonPlugin {
    pelton_provider::table::<backend::Wgpu>()
}
