//! A graph that a plugin compiles, once or for each set of sizes, and runs.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use pelton_abi::{PELTON_FAILED, PELTON_KEPT, PELTON_OK, PeltonGraph, PeltonProgram, PeltonRun, PeltonStatus};
use pelton_compiler::specialize;
use pelton_device::{BoundProgram, Buffer, Device, Host, Program, Value, spans, transfer};
use pelton_ir::{Bindings, Error, Graph, Node, NodeKind, Result, ValueId, ensure, error};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::site;
use pelton_runtime::sync::lock;

use super::buffer::{Flag, PluginBuffer, access};
use super::device::PluginDevice;
use super::library::{Kind, Owned, function};
use super::status::checked;
use super::view::with_graph;

pub(super) struct PluginProgram(Arc<Compilation>);

/// The plugin compiles the graph when that is first needed, which is on a stream's thread.
struct Compilation {
    /// Before `device`, so that it is released before its instance.
    compiled: OnceLock<Owned<PeltonProgram>>,
    compiling: Mutex<()>,
    device: PluginDevice,
    graph: Arc<Graph>,
}

impl PluginProgram {
    pub fn new(device: &PluginDevice, graph: Arc<Graph>) -> Self {
        Self(Arc::new(Compilation {
            compiled: OnceLock::new(),
            compiling: Mutex::default(),
            device: device.clone(),
            graph,
        }))
    }
}

impl Program for PluginProgram {
    fn text(&self) -> String {
        self.0.graph.to_string()
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        let (graph, device) = (Arc::new(specialize(&self.0.graph, bindings)?), &self.0.device);
        let compilation =
            if device.library().table().binds_sizes { self.0.clone() } else { Self::new(device, graph.clone()).0 };
        let symbols = compilation.graph.free_symbols().iter().map(|symbol| bindings[symbol]).collect();
        Ok(Arc::new(Bound { compilation, graph, symbols }))
    }
}

impl Compilation {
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
}

struct Bound {
    compilation: Arc<Compilation>,
    /// With every size known.
    graph: Arc<Graph>,
    /// The values of the symbols of the graph that is compiled.
    symbols: Vec<i64>,
}

impl Bound {
    /// Whether its result is a view of its input, and so sees what another library writes there.
    fn is_view(&self) -> bool {
        matches!(self.graph.nodes(), [Node { kind: NodeKind::Op(op), .. }] if op.is_view())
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
            ..Details::named(format!("program on {}", self.compilation.device.name))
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
        self.compilation.compiled().map(drop)
    }

    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let (device, graph, program) = (&self.compilation.device, &*self.graph, self.compilation.compiled()?);
        ensure!(inputs.len() == graph.inputs().len(), Value, "the program cannot take {} inputs", inputs.len());
        let span = profile::span(Category::Kernel, || self.details());
        let is_view = self.is_view();
        let accesses: Vec<_> =
            inputs.iter_mut().map(|input| if is_view { PELTON_KEPT } else { access(input) }).collect();
        let sharing = if is_view { device.own(&*inputs[0])?.sharing.clone() } else { OnceLock::new() };
        let (outputs, flag) = device.with(|call, _| {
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
                accesses: accesses.as_ptr(),
                symbols: self.symbols.as_ptr(),
                with_sizes,
                flag: null_mut(),
            };
            // SAFETY: the inputs are this device's, and have the graph's types.
            let outcome = checked(|why| unsafe { function!(call, run)(program.raw(call), &mut run, why) });
            device.library().note_ticket(device.index, run.ticket);
            let buffers: Vec<_> = outputs.into_iter().map(|raw| device.adopt(call, raw, run.ticket)).collect();
            let flag = (!run.flag.is_null()).then(|| device.adopt(call, run.flag, run.ticket));
            callbacks.failure.map_or(outcome.map_err(|error| device.blamed(error)), Err)?;
            let value = |(&output, buffer): (_, Result<_>)| {
                let buffer = Arc::new(PluginBuffer { sharing: sharing.clone(), ..buffer? });
                Ok(Value { ty: graph.type_of(output).tensor()?.clone(), buffer })
            };
            Ok((graph.outputs().iter().zip(buffers).map(value).collect::<Result<Vec<_>>>()?, flag.transpose()?))
        })?;
        flag.map_or(Ok(()), |flag| host.hear(Box::new(Flag(flag))))?;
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

unsafe extern "C" fn with_sizes(
    host: *mut c_void,
    visit: unsafe extern "C" fn(*mut c_void, *const PeltonGraph) -> PeltonStatus,
    context: *mut c_void,
) -> PeltonStatus {
    // SAFETY: `host` is that of the running call, and the view outlives the visit.
    let visited = || unsafe { with_graph((*host.cast::<Callbacks<'_>>()).graph, |graph| Ok(visit(context, graph))) };
    catch_unwind(AssertUnwindSafe(visited)).ok().and_then(Result::ok).unwrap_or(PELTON_FAILED)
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
