//! More than one device.

pub mod collectives;
pub mod pipeline;
pub mod ranks;
pub mod shards;
