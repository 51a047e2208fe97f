//! Loads the plugins that bring devices other than the host.

#![deny(unsafe_code)]

#[expect(unsafe_code, reason = "it speaks the C ABI")]
pub mod plugin;
