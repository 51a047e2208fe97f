//! A traced function that can be called: its graph, and how that reads and changes handles.

mod aliases;
mod backward;
mod bytes;
mod compiled;
mod homes;
mod interface;
mod staged;
mod writes;

use std::collections::HashMap;
use std::sync::Arc;

use pelton_device::{DeviceHandle, Host, ProgramLaunch, Stream, Token};
use pelton_ir::{Bindings, ErrorKind, Graph, NodeKind, Result, ensure};
use pelton_runtime::profile::{self, Category, Details};

pub(crate) use self::aliases::{Aliases, InputView, OutputView, Place};
pub(crate) use self::backward::{Backward, BackwardGraph};
pub(crate) use self::compiled::Compiled;
pub(crate) use self::homes::Homes;
pub use self::interface::{GradChange, Interface, Mismatch, Port, Source, Tracking};
pub use self::staged::{Item, Staged};
use self::writes::{Destination, Write, store_all};
use crate::autograd::Hook;
use crate::collective::{self, Communicator, Relay, has_collectives};
use crate::placement::Report;
use crate::tensor::Data;
use crate::{Handle, Tensor, mode, random, trace};

pub struct Executable {
    interface: Interface,
    aliases: Aliases,
    homes: Homes,
    forward: Compiled,
    backward: Option<Arc<Backward>>,
    /// For each port, the tensor hooks that were traced.
    hooks: Vec<Vec<Hook>>,
    /// The outputs after the results, each with the graph input that it replaces.
    writes: Vec<(Write, Option<usize>)>,
    /// For each result, the graph input that stands in for it.
    fallbacks: Vec<Option<usize>>,
    /// The fingerprint, if either pass has collectives.
    collective_name: Option<Arc<str>>,
}

/// Computes the results again eagerly, from the same handles.
pub type Rerun = Box<dyn Fn() -> Result<Vec<Tensor>> + Send + Sync>;

pub struct Call<'a> {
    /// One for each port.
    pub handles: &'a [Handle],
    /// The dynamic integer arguments.
    pub integers: Bindings,
    pub host: Arc<dyn Host + Send>,
    /// Runs it there, wherever its tensors are.
    pub device: Option<&'a DeviceHandle>,
    /// Leaves the results there, and not where they are computed.
    pub deliver_to: Option<&'a DeviceHandle>,
    /// Whether it is a mismatch that a device, `requires_grad` or a hook has changed. If not, a call with another tape
    /// is off the tape.
    pub follows_tape: bool,
    /// Serves second derivatives.
    pub rerun: Option<Rerun>,
}

impl<'a> Call<'a> {
    /// Without callbacks or dynamic integers, and on the device of its tensors.
    pub fn new(handles: &'a [Handle]) -> Self {
        let (integers, host) = (Bindings::new(), Arc::new(()));
        Self { handles, integers, host, device: None, deliver_to: None, follows_tape: false, rerun: None }
    }
}

impl Executable {
    pub(crate) fn traced(
        interface: Interface,
        aliases: Aliases,
        homes: Homes,
        forward: Compiled,
        hooks: Vec<Vec<Hook>>,
        backward: Option<Backward>,
    ) -> Result<Self> {
        let inputs: HashMap<_, _> = interface.sources.iter().copied().zip(0..).collect();
        let input_of = |source| inputs.get(&source).copied();
        let mut writes = Vec::new();
        for (at, port) in interface.ports.iter().enumerate() {
            writes.extend(port.is_written.then(|| (Write::Value(at), input_of(Source::Value(at)))));
            writes.extend(port.grad_change.has_output().then(|| (Write::Grad(at), input_of(Source::Grad(at)))));
        }
        let fallbacks = interface.fallbacks.iter().map(|port| input_of(Source::Value((*port)?))).collect();
        let graphs =
            backward.iter().flat_map(|backward| &backward.graph).map(|graph| &graph.compiled).chain([&forward]);
        let communicates = graphs.into_iter().any(|compiled| has_collectives(&compiled.graph));
        let backward = backward.map(Arc::new);
        let mut executable =
            Self { interface, aliases, homes, forward, backward, hooks, writes, fallbacks, collective_name: None };
        executable.collective_name = communicates.then(|| executable.fingerprint().map(Arc::from)).transpose()?;
        Ok(executable)
    }

    pub fn has_collectives(&self) -> bool {
        self.collective_name.is_some()
    }

    /// Whether a call changes a tensor or a gradient.
    pub fn changes_state(&self) -> bool {
        !self.writes.is_empty() || self.interface.ports.iter().any(|port| port.grad_change != GradChange::None)
    }

    /// Lets this thread's communicator answer the call's collectives, if it has any.
    fn connect(&self, call: &mut Call<'_>) -> Result<Option<Arc<dyn Communicator>>> {
        let Some(name) = self.collective_name.clone() else { return Ok(None) };
        let relay = Arc::new(Relay::new(collective::required()?, call.host.clone(), name));
        // Each side thread has a random stream of its own behind the one handle.
        let random = random::stream()?.id();
        for (port, handle) in self.interface.ports.iter().zip(call.handles).filter(|(_, handle)| handle.id() != random)
        {
            if port.is_written || port.grad_change != GradChange::None {
                relay.communicator.claim(handle)?;
            }
        }
        call.host = relay.clone();
        Ok(Some(relay.communicator.clone()))
    }

    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    pub fn has_backward(&self) -> bool {
        self.backward.is_some()
    }

    /// As traced. Outputs past those that the interface names are for the backward pass.
    pub fn graph(&self) -> &Graph {
        &self.forward.graph
    }

    /// The graph as text, followed by the backward pass if there is one.
    pub fn text(&self, optimized: bool) -> Result<String> {
        let backward = self.backward.iter().flat_map(|backward| &backward.graph).map(|graph| &graph.compiled);
        let text =
            |part: &Compiled| Ok(if optimized { part.latest()?.placed.program.text() } else { part.graph.to_string() });
        Ok([&self.forward].into_iter().chain(backward).map(text).collect::<Result<Vec<_>>>()?.join("\nbackward "))
    }

    /// The device that it was traced for.
    pub fn device(&self) -> &DeviceHandle {
        &self.forward.main
    }

    /// Where the operations of its latest call ran or, before any, where they would.
    pub fn placement(&self) -> Result<Report> {
        Ok(self.forward.latest()?.placed.report.clone())
    }

    /// Whether it has collectives or sizes that depend on data, so that a call may wait for its run.
    pub fn may_wait(&self) -> bool {
        self.has_collectives() || self.graph().nodes().iter().any(|node| matches!(node.kind, NodeKind::Measure(_)))
    }

    /// Tells whether the call's tensors suit it.
    pub fn fits(&self, call: &Call<'_>) -> Result<Result<(), Mismatch>> {
        Ok(self.inputs(call, &HashMap::new())?.map(drop))
    }

    /// Tells whether a call would go ahead, and compiles for it. It refuses sizes that cannot work.
    pub fn check(&self, call: &Call<'_>) -> Result<Result<(), Mismatch>> {
        let Inputs { values, bindings, .. } = match self.inputs(call, &HashMap::new())? {
            Ok(inputs) => inputs,
            Err(mismatch) => return Ok(Err(mismatch)),
        };
        let target = self.target(call, self.main_device(call)?, &values);
        let program = self.forward.bind(&*self.forward.program(&target)?, &bindings)?.program.clone();
        if !target.main.is_host() {
            target.main.stream().run(move || program.prepare())?;
        }
        Ok(Ok(()))
    }

    /// Starts a run and points the changed handles at its outputs, in one step that no other thread comes between.
    pub fn call(&self, call: Call<'_>) -> Result<Result<(Vec<Tensor>, Token), Mismatch>> {
        self.call_on(None, call)
    }

    /// The same, perhaps queued on another stream than the device's own.
    pub fn call_on(&self, stream: Option<&Stream>, call: Call<'_>) -> Result<Result<(Vec<Tensor>, Token), Mismatch>> {
        let handles = self.aliases.with_bases(call.handles);
        let mut call = Call { handles: &handles, ..call };
        ensure!(!trace::is_active(), Unsupported, "an executable without its function cannot be called in a trace");
        let _span = profile::span(Category::Dispatch, || Details::named("compiled call"));
        let (main, copies) = (self.main_device(&call)?, self.copies_of_shared(call.handles)?);
        let (stream, communicator) = (stream.unwrap_or(main.stream()), self.connect(&mut call)?);
        communicator.iter().try_for_each(|communicator| communicator.admit(Some(stream)))?;
        let (ticket, Inputs { values, grads, bindings, is_on_tape }, target) = loop {
            let ticket = stream.ticket()?;
            let inputs = match self.inputs(&call, &copies)? {
                Ok(inputs) => inputs,
                Err(mismatch) => return Ok(Err(mismatch)),
            };
            self.check_writes(call.handles)?;
            let target = self.target(&call, main.clone(), &inputs.values);
            if self.forward.cached(&target).is_some() {
                break (ticket, inputs, target);
            }
            // Other threads run meanwhile, so the values are read again.
            drop(ticket);
            self.forward.program(&target)?;
        };
        if let Some(model) = self.first_weight(call.handles) {
            pelton_device::raise_unseen_at_step(model.id())?;
        }
        let bound = self.forward.bind_to_run(&target, &bindings)?;
        let operand = |source: &Source| match *source {
            Source::Value(at) => values[at].array().cloned(),
            Source::Grad(at) => grads[at].as_ref().expect("the interface has checked it").get().array().cloned(),
        };
        let operands = self.interface.sources.iter().map(operand).collect::<Result<Vec<_>>>()?;
        let mut fallbacks: Vec<_> =
            self.fallbacks.iter().copied().chain(self.writes.iter().map(|write| write.1)).collect();
        fallbacks.resize(bound.results.len(), None);
        for ((fallback, ty), place) in fallbacks.iter_mut().zip(&bound.results).zip(&target.outputs) {
            fallback.take_if(|at| ty.as_ref() != Some(operands[*at].ty()) || place != operands[*at].device());
        }
        // Unless the tape needs them, the old values go now, so that the program can reuse their memory.
        let values = is_on_tape.then_some(values);
        let (program, host) = (bound.program.clone(), call.host.clone());
        let (device, places) = (&target.main, &target.outputs[..]);
        let run = ProgramLaunch { device, program, host, operands, results: &bound.results, places, fallbacks };
        self.aliases.reassigned.iter().for_each(|&port| call.handles[port].target().leave_family());
        let targets: Vec<_> =
            self.writes.iter().map(|&(write, _)| self.destination(write, call.handles, &grads)).collect();
        let (mut replaced, mut written) = (Vec::new(), Vec::new());
        let started = run.start(ticket, |outputs| (replaced, written) = self.install(call.handles, &targets, outputs));
        drop(replaced);
        let (outputs, token) = match started {
            Ok(started) => started,
            Err(error) => return store_all(written).and(Err(error)),
        };
        communicator.iter().for_each(|communicator| communicator.launched(stream, &token));
        let mut outputs: Vec<_> = outputs.into_iter().map(Tensor::from).collect();
        if let Some((backward, values)) = self.backward.clone().zip(values) {
            self.record(backward, call, values, (target.main, bindings, communicator), &mut outputs);
            for (target, output) in targets.iter().zip(&outputs[self.fallbacks.len()..]) {
                if let (Destination::Own(handle) | Destination::View(handle), true) = (target, output.requires_grad()) {
                    written.retain(|(view, _)| view.id() != handle.id());
                    written.push(((*handle).clone(), output.clone()));
                }
            }
        }
        store_all(written)?;
        outputs.truncate(self.fallbacks.len());
        Ok(Ok((outputs, token)))
    }

    /// What outlives the call must not be another library's memory.
    fn copies_of_shared(&self, handles: &[Handle]) -> Result<HashMap<usize, Data>> {
        let keeps_inputs =
            self.backward.is_some() || !self.writes.is_empty() || self.fallbacks.iter().any(Option::is_some);
        let is_shared = |handle: &Handle| handle.peek(|value| value.array().is_ok_and(|array| array.is_shared()));
        let shared = handles.iter().enumerate().filter(|(_, handle)| keeps_inputs && is_shared(handle));
        shared.map(|(position, handle)| Ok((position, handle.get().unshared()?.data))).collect()
    }

    fn inputs(&self, call: &Call<'_>, copies: &HashMap<usize, Data>) -> Result<Result<Inputs, Mismatch>> {
        let (ports, handles) = (&self.interface.ports, &*self.aliases.with_bases(call.handles));
        ensure!(handles.len() == ports.len(), Value, "needs {} tensors, not {}", ports.len(), handles.len());
        let mut values: Vec<_> = handles.iter().map(Handle::get).collect();
        copies.iter().for_each(|(&position, copy)| values[position].data = copy.clone());
        let grad = |(port, handle): (&Port, &Handle)| port.has_grad.and_then(|_| handle.grad());
        let (grads, mut bindings): (Vec<_>, _) = (ports.iter().zip(handles).map(grad).collect(), call.integers.clone());
        let (fits, tape_fits) =
            (self.interface.check(&values, &grads, &mut bindings), self.check_tape(handles, &values));
        let is_on_tape = self.backward.is_some() && tape_fits.is_ok() && mode::is_grad_enabled();
        let fits = fits.and_then(|()| self.check_aliases(handles));
        let fits = if call.follows_tape { fits.and(tape_fits).and_then(|()| self.homes.check(&values)) } else { fits };
        Ok(fits.map(|()| Inputs { values, grads, bindings, is_on_tape }))
    }

    /// Whether `requires_grad` and the hooks of these tensors are as they were traced.
    pub fn check_tape(&self, handles: &[Handle], values: &[Tensor]) -> Result<(), Mismatch> {
        for (position, (port, traced)) in self.interface.ports.iter().zip(&self.hooks).enumerate() {
            let reason = match (port.tracking, Tracking::of(&values[position])) {
                (Tracking::Off, Tracking::Leaf | Tracking::Result) => "has requires_grad, but was traced frozen",
                (Tracking::Leaf | Tracking::Result, Tracking::Off) => "is frozen, but was traced with requires_grad",
                (then, now) if then != now => "has changed between being a leaf and being a result on the tape",
                _ => {
                    let hooks = Tracking::leaf_of(&handles[position], &values[position]).map(|leaf| leaf.hooks());
                    let hooks = hooks.unwrap_or_default();
                    if hooks.len() == traced.len() && traced.iter().zip(&hooks).all(|(then, now)| then.calls(now)) {
                        continue;
                    }
                    "has other hooks than it was traced with"
                }
            };
            return Err(Mismatch::at(position, ErrorKind::Runtime, reason));
        }
        Ok(())
    }
}

struct Inputs {
    values: Vec<Tensor>,
    /// For the ports whose gradient the function looked at.
    grads: Vec<Option<Handle>>,
    bindings: Bindings,
    is_on_tape: bool,
}
