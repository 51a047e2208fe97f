//! Kernels as CUDA C++.

mod scalar;

use pelton_ir::{Graph, Result, ensure};
use pelton_planner::Work;

pub(crate) use self::scalar::LIBRARY;
use self::scalar::{Cuda, element_type};
use crate::bodies::body;
use crate::writer::{Array, Writer, indented};

/// What every source needs before it. It must be compiled with `-default-device`, and without contracting products and
/// sums, so that a fused loop gives the bits of its steps.
pub const PRELUDE: &str = include_str!("prelude.cuh");
/// Of all the arguments of a kernel.
const MOST_ARGUMENT_BYTES: usize = 4096;

/// A kernel as text, with all that its launch needs. It takes a pointer for each array, and then the parameters.
pub struct Source {
    pub text: String,
    /// That of its function, which a profiler shows.
    pub name: String,
    pub arrays: Vec<Array>,
    pub parameters: Vec<u32>,
    pub threads: u32,
    pub blocks: u32,
}

impl Source {
    /// There is none for a library's work.
    pub fn new(work: &Work) -> Result<Option<Self>> {
        let Work::Kernel { kernel, guard } = work else { return Ok(None) };
        let mut writer = Writer::<Cuda>::new(work.reads(), work.writes());
        let (body, name) = (body(&mut writer, kernel, guard.as_ref()), format!("pelton_{}", kernel.name()));
        let Writer { parameters, arrays, shared, .. } = writer;
        let fits = 8 * arrays.len() + 4 * parameters.len() <= MOST_ARGUMENT_BYTES;
        ensure!(fits, Unsupported, "the operands have too many strided axes for one GPU kernel");
        let pointer = |(number, array): (usize, &Array)| {
            format!(
                "Global<{}{}> data{number}, ",
                if array.is_written { "" } else { "const " },
                element_type(array.dtype)
            )
        };
        let pointers: String = arrays.iter().enumerate().map(pointer).collect();
        let shared: String = shared.iter().map(|(name, ty)| format!("__shared__ {ty} {name};\n")).collect();
        let text = format!(
            "{}
            struct Parameters {{ u32 words[{}]; }};
            extern \"C\" __global__ void __launch_bounds__({}) {name}({pointers}const Parameters parameters) {{
                {shared}
                const u32 group = blockIdx.x, thread = threadIdx.x;
                {}
            }}",
            LIBRARY.declarations(&body.text),
            parameters.len(),
            body.threads,
            body.text
        );
        let (threads, blocks) = (body.threads as u32, body.workgroups as u32);
        Ok(Some(Self { text: indented(&text), name, arrays, parameters, threads, blocks }))
    }
}

/// Whether every node can run, whatever its sizes are.
pub fn supports(graph: &Graph) -> bool {
    crate::support::supports::<Cuda>(graph)
}
