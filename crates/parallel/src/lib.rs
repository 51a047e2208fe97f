//! More than one device: shards of one computation, the stages of a pipeline, and ranks in other processes.

#![forbid(unsafe_code)]

mod averaging;
mod group;
mod pipeline;
mod ranks;
mod sharded;
mod shards;

pub use averaging::Averaging;
pub use pipeline::{Conveyor, Direction, Outcome, RoundTrips};
pub use ranks::{Ranks, Transport};
pub use sharded::execute_sharded;
pub use shards::map_shards;
