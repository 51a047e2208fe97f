//! Where computations run: the traits that a provider implements, and the streams that feed its devices.

#![forbid(unsafe_code)]

mod array;
mod event;
mod launch;
mod load;
mod provider;
mod registry;
mod stream;

pub use array::Array;
pub use event::Event;
pub use launch::{Launch, Operands, is_blocking, set_blocking, set_call_site_hook};
pub use load::Load;
pub use provider::{BoundProgram, Buffer, Device, Host, Program, Provider, Value};
pub use registry::{DeviceHandle, devices, register};
pub use stream::{Stream, Ticket};
