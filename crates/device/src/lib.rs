//! Where computations run: the traits that a provider implements, and the streams that feed its devices.

#![forbid(unsafe_code)]

pub mod spans;
pub mod transfer;

mod array;
mod callback;
mod doubt;
mod event;
mod failure;
mod interop;
mod launch;
mod load;
mod promise;
mod provider;
mod registry;
mod run;
mod schedule;
mod stream;

pub use array::Array;
pub use callback::{as_callback, is_running as is_in_callback, may_wait};
pub use doubt::Verdict;
pub use event::Event;
pub use failure::{awaited, begin_backward, raise_unseen, raise_unseen_at_step};
pub use interop::{Interop, Location, Owner};
pub use launch::{Launch, run_short};
pub use load::Load;
pub use promise::promise;
pub use provider::{BoundProgram, Buffer, Device, Host, Input, Program, Value};
pub use registry::{DeviceHandle, devices};
pub use run::{ProgramLaunch, Token};
pub use schedule::{as_own_stream, guarded, is_blocking, on_device_streams, set_blocking};
pub use stream::{Stream, Ticket};
