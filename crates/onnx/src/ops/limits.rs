//! Bounds on what operators do on the host, where a few bytes of a file could otherwise ask for any amount.

use super::prelude::*;

const MOST_PARTS: usize = 1 << 20;
const MOST_STEPS: usize = 1 << 16;
const MOST_HOST_BYTES: usize = 1 << 30;

/// For a number of pieces that a tensor is cut into.
pub fn check_parts(count: &Size, what: &str) -> Result<usize> {
    at_most(MOST_PARTS, count, what)
}

/// For a number of things that each take a run of operations, which a trace writes out.
pub fn check_steps(count: &Size, what: &str) -> Result<usize> {
    at_most(MOST_STEPS, count, what)
}

fn at_most(most: usize, count: &Size, what: &str) -> Result<usize> {
    let count = trace::specialize(count)? as usize;
    ensure!(count <= most, Unsupported, "{count} {what} are over the limit of {most}");
    Ok(count)
}

/// For a result that is built on the host, whose elements take so many bytes each, and `more` in all besides.
pub fn check_room(shape: &Shape, element_bytes: usize, more: usize) -> Result<usize> {
    let count = shape.element_count().known()?;
    ensure!(
        count.saturating_mul(element_bytes).saturating_add(more) <= MOST_HOST_BYTES,
        Memory,
        "a result of shape {shape} is over the limit of {MOST_HOST_BYTES} bytes"
    );
    Ok(count)
}
