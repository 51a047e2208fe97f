//! Loops over slices, tuned for each instruction set and threaded. Nothing here knows a tensor or a graph.

pub mod gemm;
pub mod isa;
