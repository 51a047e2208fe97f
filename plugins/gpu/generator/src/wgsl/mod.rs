//! Kernels as WGSL. Sizes, strides and numbers go into a parameter block, so the text depends on structure alone.

mod arrays;
mod formula;
mod map;
mod product;
mod reduce;
mod rows;
mod scalar;
mod scan;
mod scatter;
mod support;
mod tree;
mod writer;

use std::ops::Range;

use pelton_ir::Result;

pub use self::support::supports;
use self::writer::Writer;
use crate::StorageId;
use crate::kernel::Kernel;

/// The size of the uniform block at binding 0.
pub const PARAMETER_BYTES: usize = 4096;
/// The most threads that a shader has in a workgroup.
pub const MOST_THREADS: u32 = 256;
/// Steps of arithmetic that a slow GPU does well within its watchdog's time.
pub const MOST_WORK: u64 = 1 << 33;

/// What a device allows.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// No less than the alignment.
    pub binding_bytes: usize,
    /// Of a binding's start, in bytes: a multiple of 8.
    pub binding_alignment: usize,
    /// The storage bindings of one shader.
    pub bindings: usize,
    /// Of one dispatch.
    pub workgroups: usize,
}

/// A kernel as text, with all that its dispatches need. Its entry point is `main`.
pub struct Shader {
    pub source: String,
    /// From binding 1 on.
    pub bindings: Vec<Binding>,
    pub dispatches: Vec<Dispatch>,
}

pub struct Binding {
    pub storage: StorageId,
    pub bytes: Range<usize>,
    pub is_written: bool,
}

/// A stretch of a kernel's workgroups.
pub struct Dispatch {
    /// The start of the parameter block. The rest is not read.
    pub parameters: Vec<u32>,
    pub workgroups: u32,
    /// A rough count of its steps of arithmetic.
    pub work: u64,
}

impl Shader {
    pub fn new(kernel: &Kernel, limits: &Limits) -> Result<Self> {
        let mut writer = Writer::new(kernel, limits)?;
        let main = match kernel {
            Kernel::Map(map) => map::main(&mut writer, map),
            Kernel::Reduce(reduce) => reduce::main(&mut writer, reduce),
            Kernel::Rows(rows) => rows::main(&mut writer, rows),
            Kernel::Scan(scan) => scan::main(&mut writer, scan),
            Kernel::Scatter(scatter) => scatter::main(&mut writer, scatter),
            Kernel::Product(product) => product::main(&mut writer, product),
        };
        writer.finish(&main, limits)
    }
}
