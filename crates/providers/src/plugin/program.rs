//! A graph that a plugin compiles for each set of sizes, and runs.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use pelton_abi::{PELTON_FAILED, PELTON_OK, PeltonProgram, PeltonRun, PeltonStatus};
use pelton_compiler::specialize;
use pelton_device::{BoundProgram, Buffer, Device, Host, Program, Value, spans, transfer};
use pelton_ir::{Bindings, Error, ErrorKind, Graph, NodeKind, Result, ValueId, ensure, error};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::site;
use pelton_runtime::sync::lock;

use super::device::PluginDevice;
use super::library::{Kind, Owned, function};
use super::status::checked;
use super::view::with_graph;

pub(super) struct PluginProgram {
    pub device: PluginDevice,
    pub graph: Arc<Graph>,
}

impl Program for PluginProgram {
    fn text(&self) -> String {
        self.graph.to_string()
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        let (graph, device) = (specialize(&self.graph, bindings)?, self.device.clone());
        Ok(Arc::new(Bound { compiled: OnceLock::new(), compiling: Mutex::default(), device, graph }))
    }
}

/// The plugin compiles it when it is first needed, which is on a stream's thread.
struct Bound {
    /// Before `device`, so that it is released before its instance.
    compiled: OnceLock<Owned<PeltonProgram>>,
    compiling: Mutex<()>,
    device: PluginDevice,
    graph: Graph,
}

impl Bound {
    /// A failure is not kept, since it may have been for want of memory.
    fn compiled(&self) -> Result<&Owned<PeltonProgram>> {
        let _alone = lock(&self.compiling);
        if let Some(compiled) = self.compiled.get() {
            return Ok(compiled);
        }
        let _span = profile::span(Category::Compile, || Details::named(format!("compile for {}", self.device.name)));
        let compiled = self.device.with(|call, device| {
            let (compile, instance, mut raw) = (function!(call, compile), self.device.instance.raw(call), null_mut());
            // SAFETY: the view outlives the call.
            with_graph(&self.graph, |graph| checked(|why| unsafe { compile(instance, device, graph, &mut raw, why) }))
                .map_err(|error| error.within(&format!("compiling for {}", self.device.name)))?;
            Ok(Owned::new(self.device.library(), call, Kind::Program, device, raw))
        })?;
        Ok(self.compiled.get_or_init(|| compiled))
    }

    /// A plugin shows no more than whole programs.
    fn details(&self) -> Details {
        let graph = &self.graph;
        let types =
            |values: &[ValueId]| Vec::from_iter(values.iter().filter_map(|&it| graph.type_of(it).tensor().ok()));
        let kernels = graph.nodes().iter().filter_map(|node| {
            let NodeKind::Op(op) = &node.kind else { return None };
            Some(spans::of_kernel(op, &types(&node.inputs), &types(&node.outputs), node.site.as_ref()))
        });
        let whole = kernels.reduce(|sum, next| Details {
            flops: sum.flops.saturating_add(next.flops),
            ..Details::named(format!("program on {}", self.device.name))
        });
        let whole = whole.unwrap_or_default();
        Details { site: whole.site.or_else(site::current), ..whole }
    }
}

impl BoundProgram for Bound {
    fn nanoseconds(&self) -> usize {
        usize::MAX
    }

    fn prepare(&self) -> Result<()> {
        self.compiled().map(drop)
    }

    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let (Self { device, graph, .. }, program) = (self, self.compiled()?);
        ensure!(inputs.len() == graph.inputs().len(), Value, "the program cannot take {} inputs", inputs.len());
        let span = profile::span(Category::Kernel, || self.details());
        let outputs = device.with(|call, _| {
            let inputs = inputs.iter().map(|input| device.raw(call, &**input)).collect::<Result<Vec<_>>>()?;
            let mut outputs = vec![null_mut(); graph.outputs().len()];
            let mut callbacks = Callbacks { graph, host, failure: None };
            let mut run = PeltonRun {
                size: size_of::<PeltonRun>(),
                inputs: inputs.as_ptr(),
                outputs: outputs.as_mut_ptr(),
                ticket: 0,
                host: (&raw mut callbacks).cast(),
                call_host,
            };
            // SAFETY: the inputs are this device's, and have the graph's types.
            let outcome = checked(|why| unsafe { function!(call, run)(program.raw(call), &mut run, why) });
            device.library().note_ticket(device.index, run.ticket);
            let buffers: Vec<_> = outputs.into_iter().map(|raw| device.adopt(call, raw, run.ticket)).collect();
            // A failure that the values cause reads as it does on any other device.
            let blamed = |error: Error| match error.kind() {
                ErrorKind::Runtime | ErrorKind::Memory | ErrorKind::Unsupported => error.within(&device.name),
                _ => error,
            };
            callbacks.failure.map_or(outcome.map_err(blamed), Err)?;
            let value = |(&output, buffer): (_, Result<_>)| {
                Ok(Value { ty: graph.type_of(output).tensor()?.clone(), buffer: buffer? })
            };
            graph.outputs().iter().zip(buffers).map(value).collect()
        })?;
        span.map_or(Ok(()), |_span| device.finish()).map(|()| outputs)
    }
}

/// The host's side of one run.
struct Callbacks<'a> {
    graph: &'a Graph,
    host: &'a dyn Host,
    failure: Option<Error>,
}

unsafe extern "C" fn call_host(
    host: *mut c_void,
    function: i64,
    arguments: *const *const c_void,
    results: *const *mut c_void,
) -> PeltonStatus {
    // SAFETY: `host` is that of the running call, whose thread this is.
    let callbacks = unsafe { &mut *host.cast::<Callbacks<'_>>() };
    // SAFETY: the plugin gives a pointer for each argument and result of the node.
    let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { callbacks.answer(function, arguments, results) }));
    match outcome.unwrap_or_else(|_| Err(error!(Runtime, "internal error, please report it: a callback panicked"))) {
        Ok(()) => PELTON_OK,
        Err(error) => {
            callbacks.failure.get_or_insert(error);
            PELTON_FAILED
        }
    }
}

impl Callbacks<'_> {
    /// # Safety
    /// The pointers lead to the elements of the node's arguments and results.
    unsafe fn answer(&self, wanted: i64, arguments: *const *const c_void, results: *const *mut c_void) -> Result<()> {
        let found = self.graph.nodes().iter().find_map(|node| match &node.kind {
            NodeKind::Callback { function, results } if *function as i64 == wanted => Some((node, *function, results)),
            _ => None,
        });
        let (node, function, types) = found.ok_or_else(|| error!(Runtime, "there is no host function {wanted}"))?;
        let cpu = &**pelton_cpu::host()?;
        let argument = |(at, &input)| {
            let ty = self.graph.type_of(input).tensor()?.clone();
            let bytes = match ty.known_bytes() {
                0 => &[],
                // SAFETY: as the caller promises.
                len => unsafe { std::slice::from_raw_parts((*arguments.add(at)).cast(), len) },
            };
            Ok(Value { buffer: cpu.upload(&ty, bytes)?, ty })
        };
        let given = node.inputs.iter().enumerate().map(argument).collect::<Result<_>>()?;
        let answers = self.host.call(function, given, types)?;
        ensure!(answers.iter().map(|answer| &answer.ty).eq(types), Value, "a host callback must give {types:?}");
        for (at, answer) in answers.iter().enumerate().filter(|(_, answer)| answer.ty.known_bytes() > 0) {
            let bytes = transfer::read(answer, cpu)?;
            // SAFETY: as the caller promises.
            unsafe { bytes.as_ptr().copy_to_nonoverlapping((*results.add(at)).cast(), bytes.len()) }
        }
        Ok(())
    }
}
