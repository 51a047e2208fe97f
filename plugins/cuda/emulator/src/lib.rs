//! The CUDA provider on a driver that needs no GPU. It is for tests, and is not shipped.
//!
//! It compiles the very same source with the host's C++ compiler, and does all work at once. But it refuses what a GPU
//! would get wrong: an access out of bounds, a barrier that not all threads reach, and a use of memory that nothing has
//! ordered after another stream's.
//!
//! | variable | meaning |
//! |---|---|
//! | `PELTON_EMULATED_BYTES` | the memory of each of its two devices |
//! | `PELTON_EMULATED_NVRTC` | compute capabilities, such as `75,90`, for which NVRTC must compile each kernel too |

mod blas;
mod driver;
mod kernel;
mod memory;
mod nccl;

#[unsafe(no_mangle)]
extern "C" fn pelton_plugin() -> *const pelton_abi::PeltonPlugin {
    pelton_provider::table::<pelton_cuda_provider::Cuda<driver::Emulator>>()
}
