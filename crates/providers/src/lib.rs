//! Devices other than the host: the plugins that bring them, and programs that are divided among them.

#![deny(unsafe_code)]

pub mod placed;
#[expect(unsafe_code, reason = "it speaks the C ABI")]
pub mod plugin;
