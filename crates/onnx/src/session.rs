//! Running a model whose weights are fixed.
//!
//! The first run traces the graph with a symbol for each open size, and compiles that. A graph that no one program can
//! express, such as one on strings or whose ranks depend on data, is walked node by node.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pelton_compiler::round_products;
use pelton_device::{DeviceHandle, Host, Stream};
use pelton_ir::{DType, Result, Size, TensorType, ensure, error, outgrown_sizes};
use pelton_jit::{Call, Executable};
use pelton_runtime::sync::lock;
use pelton_tensor::boundary::Source;
use pelton_tensor::mode::Mode;
use pelton_tensor::placement::{Fallback, Report};
use pelton_tensor::trace::{self, Recording};
use pelton_tensor::{Handle, Tensor, gains_from_bfloat16, host};

use crate::graph::{Dimension, Driver, Model, walk};
use crate::value::{Element, Value};

const MOST_SPECIALIZATIONS: usize = 16;

/// Ends the runs that were given it.
#[derive(Clone, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn set(&self, is_set: bool) {
        self.0.store(is_set, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// One run, which its caller can stop, and which stops when its caller has gone.
struct SessionRun {
    stop: Stop,
    is_abandoned: AtomicBool,
    /// Where the outputs are wanted.
    destination: DeviceHandle,
    most_threads: usize,
}

impl Host for SessionRun {
    fn call(
        &self,
        function: usize,
        arguments: Vec<pelton_device::Value>,
        results: &[TensorType],
    ) -> Result<Vec<pelton_device::Value>> {
        ().call(function, arguments, results)
    }

    fn may_go_on(&self) -> Result<()> {
        ensure!(!self.stop.is_set() && !self.is_abandoned.load(Relaxed), Runtime, "the run was terminated");
        Ok(())
    }

    fn most_threads(&self) -> usize {
        self.most_threads
    }
}

impl Driver for SessionRun {
    /// Waiting here gives an error the name of its node.
    fn check(&self, results: &[Value]) -> Result<()> {
        results.iter().try_for_each(Value::wait)?;
        pelton_runtime::sync::poll()?;
        self.may_go_on()
    }
}

/// What a specialization needs of an input, apart from its sizes.
#[derive(Clone, PartialEq)]
enum InputKind {
    Missing,
    Absent,
    /// Such an input most often picks a branch, and the branches differ in their shapes.
    Flag(bool, usize),
    Tensor(Element, usize),
    Other,
}

impl InputKind {
    fn of(value: &Option<Value>) -> Result<Self> {
        Ok(match value {
            None => Self::Missing,
            Some(Value::Absent) => Self::Absent,
            Some(Value::Tensor(x))
                if x.dtype() == DType::Bool && x.rank() < 2 && x.shape().element_count() == Size::ONE =>
            {
                Self::Flag(x.item::<u8>()? != 0, x.rank())
            }
            Some(value @ (Value::Tensor(x) | Value::Codes(x, _))) => Self::Tensor(value.element()?, x.rank()),
            Some(_) => Self::Other,
        })
    }
}

struct Specialization {
    kinds: Vec<InputKind>,
    /// Or why there is none.
    program: Result<Arc<Program>>,
}

struct Program {
    executable: Executable,
    /// For the ports after those of the inputs.
    hidden: Vec<Handle>,
    /// The outputs, with stand-ins for their tensors.
    outputs: Vec<Value>,
}

pub struct Options {
    pub compiles: bool,
    /// Of a compiled run.
    pub most_threads: usize,
    /// In order of priority. A run may take inputs on any of them.
    pub devices: Vec<DeviceHandle>,
    /// Whether a program on the host may round the operands of its products to bfloat16, where that is faster.
    pub allows_bfloat16: bool,
}

pub struct Session {
    model: Arc<Model>,
    options: Options,
    /// By their positions, the constants in memory that their owner may write. No trace may build in their values.
    shared: Vec<(usize, Handle)>,
    /// The latest first.
    specializations: Mutex<Vec<Arc<Specialization>>>,
    compilations: AtomicUsize,
    last_obstacle: Mutex<Option<String>>,
    last_fallback: Mutex<Option<Arc<Fallback>>>,
}

impl Session {
    pub fn new(model: Arc<Model>, options: Options) -> Result<Self> {
        model.check_runnable()?;
        let (specializations, compilations, last_obstacle, last_fallback) = Default::default();
        let shared = model.constants.iter().enumerate().filter_map(|(position, constant)| match &constant.value {
            Value::Tensor(x) if x.array().is_ok_and(|array| array.is_shared()) => {
                Some((position, Handle::new(x.clone())))
            }
            _ => None,
        });
        let shared = shared.collect();
        Ok(Self { model, options, shared, specializations, compilations, last_obstacle, last_fallback })
    }

    /// The first choice, unless that is the host, which needs no other.
    fn device(&self) -> Option<&DeviceHandle> {
        self.options.devices.first().filter(|first| !first.is_host())
    }

    fn latest_program(&self) -> Option<Arc<Program>> {
        lock(&self.specializations).iter().find_map(|specialization| specialization.program.clone().ok())
    }

    /// Where the operations of the latest run went.
    pub fn placement(&self) -> Result<Report> {
        if let Some(fallback) = &*lock(&self.last_fallback) {
            return Ok(fallback.report());
        }
        self.latest_program().map_or_else(|| Ok(Report::new()), |program| program.executable.placement())
    }

    /// How often it has traced the model.
    pub fn compilations(&self) -> usize {
        self.compilations.load(Relaxed)
    }

    /// Why the latest run went node by node, if it did.
    pub fn obstacle(&self) -> Option<String> {
        lock(&self.last_obstacle).clone()
    }

    /// The latest program, as text.
    pub fn text(&self, optimized: bool) -> Result<Option<String>> {
        self.latest_program().map(|program| program.executable.text(optimized)).transpose()
    }

    /// `feed` has an entry for each of the model's inputs. It returns when the outputs are ready: on the host, or with
    /// `on_device` on the first of the session's devices.
    pub fn run(&self, feed: Vec<Option<Value>>, stop: &Stop, on_device: bool) -> Result<Vec<Value>> {
        let destination = self.device().filter(|_| on_device).unwrap_or(host()?);
        pelton_device::awaited(|| self.run_and_wait(feed, stop, destination))
    }

    fn run_and_wait(&self, feed: Vec<Option<Value>>, stop: &Stop, destination: &DeviceHandle) -> Result<Vec<Value>> {
        ensure!(
            !trace::is_active(),
            Unsupported,
            "a session cannot run inside jit; pt.onnx.load gives a module that can"
        );
        self.model.check_feed(&feed)?;
        let _mode = Mode { grad: false, autocast: None }.enter();
        let _fallback = self.device().map(|_| {
            let fallback = Fallback::new(self.options.devices[1..].to_vec());
            lock(&self.last_fallback).insert(fallback).clone().enter()
        });
        let run = Arc::new(SessionRun {
            stop: stop.clone(),
            is_abandoned: AtomicBool::new(false),
            destination: destination.clone(),
            most_threads: self.options.most_threads,
        });
        run.may_go_on()?;
        let mut untraceable = None;
        let obstacle = match self.run_compiled(&feed, &run, &mut untraceable) {
            Ok(outputs) => {
                *lock(&self.last_obstacle) = None;
                return Ok(outputs);
            }
            Err(error) if error.host().is_some() || stop.is_set() => {
                run.is_abandoned.store(true, Relaxed);
                return Err(error);
            }
            Err(error) => error,
        };
        // If the inputs are at fault, this fails too, and names the node.
        *lock(&self.last_obstacle) = Some(obstacle.to_string());
        let has_empty = feed.iter().flatten().any(|value| value.shape().is_ok_and(|shape| shape.contains(&Size::ZERO)));
        let moved = |value: Value| match self.device() {
            Some(device) => value.map_tensors(&mut |x| x.to_device(device)),
            None => Ok(value),
        };
        let feed = feed.into_iter().map(|value| value.map(moved).transpose()).collect::<Result<_>>()?;
        let outputs = walk(&self.model, self.constants(), feed, &*run)?;
        // Only ordinary inputs on which the graph works show that no trace of it can be made.
        if let Some(kinds) = untraceable.filter(|_| !has_empty) {
            self.remember(Specialization { kinds, program: Err(obstacle) });
        }
        // One that is a view of an input would change with the caller's array.
        outputs.iter().map(|output| output.map_tensors(&mut |x| x.to_device(destination)?.unshared())).collect()
    }

    fn remember(&self, specialization: Specialization) {
        let mut specializations = lock(&self.specializations);
        specializations.insert(0, Arc::new(specialization));
        specializations.truncate(MOST_SPECIALIZATIONS);
    }

    fn constants(&self) -> Vec<Value> {
        let mut values: Vec<_> = self.model.constants.iter().map(|constant| constant.value.clone()).collect();
        self.shared.iter().for_each(|(position, handle)| values[*position] = handle.get().into());
        values
    }

    fn run_compiled(
        &self,
        feed: &[Option<Value>],
        run: &Arc<SessionRun>,
        untraceable: &mut Option<Vec<InputKind>>,
    ) -> Result<Vec<Value>> {
        ensure!(self.options.compiles, Unsupported, "optimizations are turned off");
        let kinds = feed.iter().map(InputKind::of).collect::<Result<Vec<_>>>()?;
        ensure!(!kinds.contains(&InputKind::Other), Unsupported, "an input is a sequence, is sparse or holds strings");
        let arguments = feed.iter().zip(&kinds).filter_map(|pair| match pair {
            (Some(Value::Tensor(x) | Value::Codes(x, _)), InputKind::Tensor(..)) => Some(Handle::new(x.detach())),
            _ => None,
        });
        let (arguments, known): (Vec<_>, _) = (arguments.collect(), lock(&self.specializations).clone());
        let mut obstacle = None;
        for specialization in known.iter().filter(|specialization| specialization.kinds == kinds) {
            match &specialization.program {
                Ok(program) => {
                    if let Some(outputs) = program.run(&arguments, self.device(), run)? {
                        return Ok(outputs);
                    }
                }
                Err(error) => obstacle = Some(error.clone()),
            }
        }
        obstacle.map_or(Ok(()), Err)?;

        self.compilations.fetch_add(1, Relaxed);
        let outgrown = outgrown_sizes();
        let mut program = self.compile(feed, &kinds, run, true);
        if outgrown_sizes() != outgrown {
            // The formula of some size became too long, so this program is for the present sizes only.
            program = self.compile(feed, &kinds, run, false);
        }
        let program = Arc::new(program.inspect_err(|_| *untraceable = Some(kinds.clone()))?);
        self.remember(Specialization { kinds, program: Ok(program.clone()) });
        program
            .run(&arguments, self.device(), run)?
            .ok_or_else(|| error!(Runtime, "the program does not suit its own example"))
    }

    fn compile(
        &self,
        feed: &[Option<Value>],
        kinds: &[InputKind],
        run: &SessionRun,
        keeps_sizes_open: bool,
    ) -> Result<Program> {
        let (mut outputs, mut argument_count, mut symbols) = (Vec::new(), 0, HashMap::new());
        let (mut recording, mut handles) = trace::trace(|| {
            let mut traced_feed = Vec::new();
            for (position, ((port, given), form)) in self.model.inputs().iter().zip(feed).zip(kinds).enumerate() {
                let mut argument = |x: Tensor| {
                    let names = keeps_sizes_open.then(|| size_names(position, port.ty.dimensions(), &x, &mut symbols));
                    argument_count += 1;
                    Ok(trace::argument(&Handle::new(x.detach()), &names.unwrap_or_default())?.0.get())
                };
                traced_feed.push(match (given, form) {
                    (Some(value), InputKind::Tensor(..)) => Some(value.map_tensors(&mut argument)?),
                    (Some(Value::Tensor(flag)), _) => Some(trace::outside(|| flag.unshared())?.into()),
                    _ => given.clone(),
                });
            }
            outputs = walk(&self.model, self.constants(), traced_feed, run)?;
            let mut results = Vec::new();
            for output in &outputs {
                output.map_tensors(&mut |x| {
                    results.push(x.clone().into());
                    Ok(x)
                })?;
            }
            Ok(results)
        })?;
        if self.options.allows_bfloat16 && self.device().is_none() && gains_from_bfloat16() {
            self.round_products(&mut recording, &mut handles)?;
        }
        Ok(Program { executable: Executable::new(recording)?, hidden: handles.split_off(argument_count), outputs })
    }

    /// Makes the recording multiply in bfloat16, and converts the weights that it then needs in that dtype.
    fn round_products(&self, recording: &mut Recording, handles: &mut [Handle]) -> Result<()> {
        let Recording { boundary, forward, stages, .. } = recording;
        let is_shared = |at: usize| self.shared.iter().any(|(_, handle)| handle.id() == handles[at].id());
        let is_fixed =
            |source: &Source| matches!(*source, Source::Value(at) if boundary.is_fixed_weight(at) && !is_shared(at));
        let is_fixed: Vec<_> = boundary.interface.sources.iter().map(is_fixed).collect();
        forward.graph = round_products(&forward.graph, &is_fixed)?;
        forward.node_devices = vec![host()?.clone(); forward.graph.nodes().len()];
        *stages = vec![None; forward.graph.nodes().len()];
        for (&input, source) in forward.graph.inputs().iter().zip(&boundary.interface.sources) {
            let ty = forward.graph.type_of(input).tensor()?;
            if let Source::Value(at) = *source
                && boundary.interface.ports[at].ty.dtype != ty.dtype
            {
                boundary.interface.ports[at].ty = ty.clone();
                handles[at] = Handle::new(handles[at].get().astype(ty.dtype)?);
            }
        }
        Ok(())
    }
}

/// Sizes of one name share a symbol where they are equal now, and the others each get their own.
fn size_names(
    input: usize,
    declared: Option<&[Dimension]>,
    x: &Tensor,
    symbols: &mut HashMap<String, Size>,
) -> Vec<Option<String>> {
    let name = |(axis, size): (usize, &Size)| match declared.and_then(|declared| declared.get(axis)) {
        Some(Dimension::Fixed(_)) => None,
        Some(Dimension::Named(name))
            if name.starts_with(char::is_alphabetic)
                && name != "None"
                && symbols.entry(name.clone()).or_insert_with(|| size.clone()) == size =>
        {
            Some(name.clone())
        }
        _ => Some(format!("_{input}_{axis}")),
    };
    x.shape().iter().enumerate().map(name).collect()
}

impl Program {
    /// None if it was traced for other sizes.
    fn run(
        &self,
        arguments: &[Handle],
        device: Option<&DeviceHandle>,
        run: &Arc<SessionRun>,
    ) -> Result<Option<Vec<Value>>> {
        let handles: Vec<_> = arguments.iter().chain(&self.hidden).cloned().collect();
        let call = Call { host: run.clone(), device, deliver_to: Some(&run.destination), ..Call::new(&handles) };
        // Each caller has a stream of its own, so that no run waits behind another thread's.
        thread_local!(static STREAM: Stream = Stream::named("session"));
        let Ok((results, token)) = STREAM.with(|stream| self.executable.call_on(Some(stream), call))? else {
            return Ok(None);
        };
        token.wait()?;
        let mut results = results.into_iter();
        let mut next = |stand_in| Ok(results.next().unwrap_or(stand_in));
        self.outputs.iter().map(|output| output.map_tensors(&mut next)).collect::<Result<_>>().map(Some)
    }
}
