//! The CUDA provider's driver, on NVIDIA's libraries. It loads them at run time, and so builds without a toolkit.

mod blas;
mod cuda;
mod driver;
mod nccl;

#[unsafe(no_mangle)]
extern "C" fn pelton_plugin() -> *const pelton_abi::PeltonPlugin {
    pelton_provider::table::<pelton_cuda_provider::Cuda<driver::Nvidia>>()
}
