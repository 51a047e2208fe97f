//! Kernels as WGSL.

mod arrays;
mod scalar;

use std::ops::Range;

use pelton_ir::{Graph, Result, ensure};
use pelton_planner::{StorageId, Work};

pub(crate) use self::scalar::LIBRARY;
use self::scalar::Wgsl;
use crate::bodies::body;
use crate::writer::{Body, Writer, indented};

/// The size of the uniform block at binding 0.
pub const PARAMETER_BYTES: usize = 4096;
/// The most threads, and the most shared memory, that a shader has in a workgroup.
pub const MOST_THREADS: u32 = 256;
pub const MOST_SHARED_BYTES: u32 = 32 << 10;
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
    /// Whether a shader can store 16 bits at a time.
    pub has_16_bits: bool,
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
    pub fn new(work: &Work, limits: &Limits) -> Result<Self> {
        let Work::Kernel { kernel, guard } = work else { unreachable!("only a target with a library gets its work") };
        let mut writer = Writer::<Wgsl>::new(work.reads(), work.writes());
        let first_group = writer.count(0);
        let (accessors, bindings) = arrays::declare(&mut writer, limits)?;
        let Body { text, threads, workgroups, steps } = body(&mut writer, kernel, guard.as_ref());
        let fits = 4 * writer.parameters.len() <= PARAMETER_BYTES;
        ensure!(fits, Unsupported, "the operands have too many strided axes for one GPU kernel");
        let shared: String = writer.shared.iter().map(|(name, ty)| format!("var<workgroup> {name}: {ty};\n")).collect();
        let source = format!(
            "{accessors}
            @group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, {}>;
            {}
            {shared}
            @compute @workgroup_size({threads})
            fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {{
                let group = {first_group} + id.x;
                {text}
            }}",
            PARAMETER_BYTES / 16,
            LIBRARY.declarations(&format!("{accessors}{text}"))
        );
        let work = (threads * steps.max(1)) as u64;
        let most = limits.workgroups.min((MOST_WORK / work).max(1) as usize);
        let dispatch = |first: usize| {
            let workgroups = most.min(workgroups - first) as u32;
            let parameters = [&[first as u32], &writer.parameters[1..]].concat();
            Dispatch { parameters, workgroups, work: work * u64::from(workgroups) }
        };
        Ok(Self {
            source: indented(&source),
            bindings,
            dispatches: (0..workgroups).step_by(most).map(dispatch).collect(),
        })
    }
}

/// Whether every node can run, whatever its sizes are.
pub fn supports(graph: &Graph) -> bool {
    crate::support::supports::<Wgsl>(graph)
}
