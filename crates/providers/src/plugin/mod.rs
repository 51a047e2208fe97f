//! Providers that are shared libraries behind the C ABI.
//!
//! Trusting a plugin to keep the header's rules is the premise of every `unsafe` block here. What can be checked is.

mod arena;
mod buffer;
mod device;
mod functions;
mod instance;
mod interop;
mod library;
mod loading;
mod program;
mod status;
mod view;

pub use functions::{Answer, Datum};
pub use instance::{Instance, Options};
pub use library::Library;
pub use loading::{DEFAULT_ENTRY, open, shut_down};
