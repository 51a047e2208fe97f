//! Loops over slices other than matrix products, tuned for each instruction set and threaded. Nothing here knows a tensor or a graph.

pub mod activation;
pub mod attention;
pub mod bfloat16;
pub mod conv;
pub mod cross_entropy;
pub mod float16;
pub mod fused;
pub mod look_up;
pub mod math;
pub mod norm;
pub mod number;
pub mod optimizer;
pub mod softmax;
pub mod strided;
mod tiling;

pub mod grid;
pub mod index;
pub mod lines;
pub mod max_pool;
pub mod random;
pub mod reduce;
pub mod rotary;
mod rows;
pub mod sort;
pub mod sparse;
