//! Loops over slices, tuned for each instruction set and threaded. Nothing here knows a tensor or a graph.

pub mod activation;
pub mod conv;
pub mod gemm;
pub mod isa;
pub mod math;
pub mod number;
pub mod simd;
pub mod strided;
