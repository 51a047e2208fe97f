//! The built-in provider: it lowers primitives and graphs to kernels.

#[macro_use]
mod dtypes;

mod compile;
mod device;
mod kernel;
mod layout;
mod map;
mod ops;
mod packings;
mod program;
mod view;

pub use device::{CpuProvider, anywhere, host, instruction_set, instruction_sets};
pub use view::{map_file, share};
