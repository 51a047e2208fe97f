//! The files in which Pelton stores tensors. Every reader takes any bytes, and answers bad ones with an error.

#![forbid(unsafe_code)]

pub mod checkpoint;
pub mod executable;
pub mod safetensors;
pub mod source;
