//! More than one device.

mod collectives;
mod pipeline;
mod ranks;
mod shards;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    collectives::register(module)?;
    pipeline::register(module)?;
    ranks::register(module)?;
    shards::register(module)
}
