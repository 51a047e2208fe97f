//! An executable, and the steps of one call of it.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_device::{DeviceHandle, Host, ProgramLaunch, Stream, Token};
use pelton_ir::{Bindings, Graph, NodeKind, Result, ensure};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::{pool, sync};
use pelton_tensor::boundary::{
    Boundary, Destination, GradChange, Inputs, Interface, Mismatch, Rerun, Seeds, Source, store_all,
};
use pelton_tensor::collective::{self, Communicator, Relay, has_collectives};
use pelton_tensor::placement::Report;
use pelton_tensor::trace::{self, Recording};
use pelton_tensor::{Handle, Tensor, random};

use crate::backward::{BackwardPass, SavedCall};
use crate::compiled::{Compiled, Target};

/// A traced function that can be called. It may be called from many threads at once.
pub struct Executable {
    pub boundary: Boundary,
    pub(crate) forward: Compiled,
    /// This is `None` if no output is differentiable. An error in tracing the backward pass is kept until a gradient
    /// is asked for, since the forward pass is of use without it.
    pub(crate) backward: Option<Result<Arc<BackwardPass>>>,
    /// For each node of the forward graph, the stage of a pipeline that the user has marked it with.
    pub(crate) stages: Vec<Option<usize>>,
    /// The fingerprint, if either pass has collectives. Members of a group compare it to see that they run one program.
    collective_name: Option<Arc<str>>,
}

/// The arguments and options of one call of an executable.
pub struct Call<'a> {
    /// The tensors of the call, one for each port of the interface.
    pub handles: &'a [Handle],
    /// The values of the integer arguments that were declared dynamic.
    pub integers: Bindings,
    /// The object that answers the graph's callbacks.
    pub host: Arc<dyn Host + Send>,
    /// If this is given, the call runs on that device, wherever its tensors are.
    pub device: Option<&'a DeviceHandle>,
    /// If this is given, the results go to that device, and do not stay where they are computed.
    pub deliver_to: Option<&'a DeviceHandle>,
    /// Whether the call is refused if a tensor's device, `requires_grad` or hooks differ from those of the trace. If it
    /// is not refused, a call whose `requires_grad` or hooks differ runs without being recorded on the tape.
    pub follows_tape: bool,
    /// A way to run the function eagerly, which second derivatives need.
    pub rerun: Option<Rerun>,
}

impl<'a> Call<'a> {
    /// Makes a call without callbacks or dynamic integers, which runs on the device of its tensors.
    pub fn new(handles: &'a [Handle]) -> Self {
        let (integers, host) = (Bindings::new(), Arc::new(()));
        Self { handles, integers, host, device: None, deliver_to: None, follows_tape: false, rerun: None }
    }
}

impl Executable {
    /// Makes an executable of what [`trace::trace`] has recorded. Nothing is compiled until a call needs it.
    pub fn new(Recording { boundary, forward, backward, stages }: Recording) -> Result<Self> {
        let backward = backward.map(|traced| traced.map(BackwardPass::new));
        let mut executable =
            Self { boundary, forward: Compiled::new(forward), backward, stages, collective_name: None };
        if executable.passes().any(|pass| has_collectives(&pass.graph)) {
            executable.collective_name = Some(executable.fingerprint()?.into());
        }
        Ok(executable)
    }

    /// Gives the forward pass, and then the backward pass if there is one.
    fn passes(&self) -> impl Iterator<Item = &Compiled> {
        [&self.forward].into_iter().chain(self.backward.iter().flatten().map(|backward| &backward.compiled))
    }

    pub fn has_collectives(&self) -> bool {
        self.collective_name.is_some()
    }

    /// Lets this thread's communicator answer the call's collectives, if it has any.
    fn connect(&self, call: &mut Call<'_>) -> Result<Option<Arc<dyn Communicator>>> {
        let Some(name) = self.collective_name.clone() else { return Ok(None) };
        let relay = Arc::new(Relay::new(collective::required()?, call.host.clone(), name));
        // Each member must claim the state that it changes, so that two never write one tensor. The random stream is
        // exempt, because each side thread has its own behind the one handle.
        let random = random::stream()?.id();
        for (port, handle) in
            self.interface().ports.iter().zip(call.handles).filter(|(_, handle)| handle.id() != random)
        {
            if port.is_written || port.grad_change != GradChange::None {
                relay.communicator.claim(handle)?;
            }
        }
        call.host = relay.clone();
        Ok(Some(relay.communicator.clone()))
    }

    pub fn interface(&self) -> &Interface {
        &self.boundary.interface
    }

    pub fn has_backward(&self) -> bool {
        self.backward.is_some()
    }

    /// The forward graph as it was traced. Outputs past those that the interface names are for the backward pass.
    pub fn graph(&self) -> &Graph {
        &self.forward.graph
    }

    /// The graph as text, followed by the backward pass if there is one.
    pub fn text(&self, optimized: bool) -> Result<String> {
        let text =
            |part: &Compiled| Ok(if optimized { part.latest()?.placed.program.text() } else { part.graph.to_string() });
        Ok(self.passes().map(text).collect::<Result<Vec<_>>>()?.join("\nbackward "))
    }

    /// The device that the function was traced for.
    pub fn device(&self) -> &DeviceHandle {
        &self.forward.main
    }

    /// Tells where the operations of the latest call ran or, before any call, where they would run.
    pub fn placement(&self) -> Result<Report> {
        Ok(self.forward.latest()?.placed.report.clone())
    }

    /// Whether a call may block until its run ends, as it does with collectives or sizes that depend on data.
    pub fn may_wait(&self) -> bool {
        self.has_collectives() || self.graph().nodes().iter().any(|node| matches!(node.kind, NodeKind::Measure(_)))
    }

    /// Reads the call's tensors and checks them against the trace.
    pub(crate) fn inputs(&self, call: &Call<'_>, copies: &HashMap<usize, Tensor>) -> Result<Result<Inputs, Mismatch>> {
        self.boundary.inputs(call.handles, copies, &call.integers, call.follows_tape)
    }

    /// Tells whether the call's tensors suit this executable, and compiles nothing.
    pub fn fits(&self, call: &Call<'_>) -> Result<Result<(), Mismatch>> {
        Ok(self.inputs(call, &HashMap::new())?.map(drop))
    }

    /// Tells whether a call would go ahead, and compiles the program for it. Sizes that cannot work are an error.
    pub fn check(&self, call: &Call<'_>) -> Result<Result<(), Mismatch>> {
        let Inputs { values, bindings, .. } = match self.inputs(call, &HashMap::new())? {
            Ok(inputs) => inputs,
            Err(mismatch) => return Ok(Err(mismatch)),
        };
        let target = self.target(call, self.main_device(call)?, &values);
        if self.forward.cached(&target).is_none() {
            self.compile(&target, target.main.stream(), call, &values, &bindings)?;
        }
        let program = self.forward.bind(&*self.forward.program(&target)?, &bindings)?.program.clone();
        if !target.main.is_host() {
            target.main.stream().run(move || program.prepare())?;
        }
        Ok(Ok(()))
    }

    /// Compiles the forward pass for a call, and lets the program pack the weights that no call changes.
    fn compile(
        &self,
        target: &Target,
        stream: &Stream,
        call: &Call<'_>,
        values: &[Tensor],
        sizes: &Bindings,
    ) -> Result<()> {
        let compiled = self.forward.program(target)?;
        let weight = |source: &Source| match *source {
            Source::Value(at) if self.boundary.is_fixed_weight(at) => values[at].array().ok().cloned(),
            Source::Value(_) | Source::Grad(_) => None,
        };
        let weights: Vec<_> = self.boundary.interface.sources.iter().map(weight).collect();
        // Sizes that do not suit the program are reported when the call binds them.
        if !target.is_on_host() || weights.iter().all(Option::is_none) || self.forward.bind(&compiled, sizes).is_err() {
            return Ok(());
        }
        let are_ready = weights.iter().flatten().all(|weight| weight.is_ready());
        let (sizes, most_threads) = (sizes.clone(), call.host.most_threads());
        let pack = move || {
            let buffers: Vec<_> = weights.iter().map(|weight| weight.as_ref()?.buffer().cloned()).collect();
            pool::limited(most_threads, || compiled.placed.program.pack_weights(&buffers, &sizes));
            Ok(())
        };
        if !are_ready {
            return stream.enqueue(pack);
        }
        // The ticket makes a fork wait for the packing.
        let ticket = stream.ticket()?;
        sync::without_host(move || {
            let _ticket = ticket;
            pack()
        })
    }

    /// Starts a run and points the changed handles at its outputs, in one step that no other thread comes between.
    pub fn call(&self, call: Call<'_>) -> Result<Result<(Vec<Tensor>, Token), Mismatch>> {
        self.call_on(None, call)
    }

    /// Does the same as [`Self::call`], but queues the run on `stream`, if one is given, and not on the device's own.
    pub fn call_on(&self, stream: Option<&Stream>, call: Call<'_>) -> Result<Result<(Vec<Tensor>, Token), Mismatch>> {
        let boundary = &self.boundary;
        let handles = boundary.with_bases(call.handles);
        let mut call = Call { handles: &handles, ..call };
        ensure!(!trace::is_active(), Unsupported, "an executable without its function cannot be called in a trace");
        let _span = profile::span(Category::Dispatch, || Details::named("compiled call"));
        let (main, copies) = (self.main_device(&call)?, boundary.copies_of_shared(call.handles)?);
        let (stream, communicator) = (stream.unwrap_or(main.stream()), self.connect(&mut call)?);
        communicator.iter().try_for_each(|communicator| communicator.admit(Some(stream)))?;
        let (ticket, Inputs { values, grads, bindings, is_on_tape }, target) = loop {
            let ticket = stream.ticket()?;
            let inputs = match self.inputs(&call, &copies)? {
                Ok(inputs) => inputs,
                Err(mismatch) => return Ok(Err(mismatch)),
            };
            boundary.check_writes(call.handles)?;
            let target = self.target(&call, main.clone(), &inputs.values);
            if self.forward.cached(&target).is_some() {
                break (ticket, inputs, target);
            }
            // Other threads may change the tensors while the program is compiled, so the loop reads them again.
            drop(ticket);
            self.compile(&target, stream, &call, &inputs.values, &inputs.bindings)?;
        };
        if let Some(model) = boundary.first_weight(call.handles) {
            pelton_device::raise_unseen_at_step(model.id())?;
        }
        let bound = self.forward.bind_to_run(&target, &bindings)?;
        let operand = |source: &Source| match *source {
            Source::Value(at) => values[at].array().cloned(),
            Source::Grad(at) => grads[at].as_ref().expect("the interface has checked it").get().array().cloned(),
        };
        let operands = boundary.interface.sources.iter().map(operand).collect::<Result<Vec<_>>>()?;
        let mut fallbacks: Vec<_> =
            boundary.fallbacks.iter().copied().chain(boundary.writes.iter().map(|write| write.1)).collect();
        fallbacks.resize(bound.results.len(), None);
        for ((fallback, ty), place) in fallbacks.iter_mut().zip(&bound.results).zip(&target.outputs) {
            fallback.take_if(|at| ty.as_ref() != Some(operands[*at].ty()) || place != operands[*at].device());
        }
        // Unless the tape needs them, the old values are dropped now, so that the program can reuse their memory.
        let values = is_on_tape.then_some(values);
        let (program, host) = (bound.program.clone(), call.host.clone());
        let (device, places) = (&target.main, &target.outputs[..]);
        let run = ProgramLaunch { device, program, host, operands, results: &bound.results, places, fallbacks };
        let targets = boundary.destinations(call.handles, &grads);
        let (mut replaced, mut written) = (Vec::new(), Vec::new());
        let started =
            run.start(ticket, |outputs| (replaced, written) = boundary.install(call.handles, &targets, outputs));
        drop(replaced);
        let (outputs, token) = match started {
            Ok(started) => started,
            Err(error) => return store_all(written).and(Err(error)),
        };
        communicator.iter().for_each(|communicator| communicator.launched(stream, &token));
        let mut outputs: Vec<_> = outputs.into_iter().map(Tensor::from).collect();
        if let Some((backward, values)) = self.backward.clone().zip(values) {
            let homes =
                values.iter().filter(|value| value.requires_grad()).map(|value| value.device().clone()).collect();
            let residuals = outputs[boundary.visible_outputs()..].to_vec();
            let saved = SavedCall { device: target.main, homes, bindings, host: call.host, communicator, residuals };
            let run_backward = move |seeds: Seeds<'_>| backward.as_ref().map_err(Clone::clone)?.run(&saved, seeds);
            boundary.record(call.handles, values, &mut outputs, call.rerun, run_backward);
            for (target, output) in targets.iter().zip(&outputs[boundary.fallbacks.len()..]) {
                if let (Destination::Own(handle) | Destination::View(handle), true) = (target, output.requires_grad()) {
                    written.retain(|(view, _)| view.id() != handle.id());
                    written.push(((*handle).clone(), output.clone()));
                }
            }
        }
        store_all(written)?;
        outputs.truncate(boundary.fallbacks.len());
        Ok(Ok((outputs, token)))
    }
}
