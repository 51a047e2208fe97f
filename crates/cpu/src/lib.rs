//! The built-in provider: it lowers primitives and graphs to kernels.

#[macro_use]
mod dtypes;

mod compile;
mod device;
mod exposed;
mod kernel;
mod known_weights;
mod layout;
mod loan;
mod map;
mod ops;
mod packings;
mod program;
mod storage;
mod view;

pub use device::{
    MOST_HOST_DEVICES, anywhere, gains_from_bfloat16, host, host_devices, instruction_set, instruction_sets,
};
pub use exposed::Exposed;
pub use loan::Loan;
pub use storage::Access;
pub use view::{map_file, share};
