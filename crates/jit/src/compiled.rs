//! The caches of a graph: a program for each set of devices, and a bound program for each set of sizes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pelton_compiler::{Probe, Probed, add_probes};
use pelton_device::{BoundProgram, DeviceHandle};
use pelton_exec::placement::{Placed, Placement, compile};
use pelton_ir::{Bindings, Graph, Result, TensorType};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::sync::lock;
use pelton_tensor::observe::{self, FIRST_PROBE, Probing};
use pelton_tensor::placement;
use pelton_tensor::trace::TracedGraph;

/// Binding a program to its sizes again costs well under a millisecond, so few bound programs are kept.
const MOST_BINDINGS: usize = 32;
const MOST_TARGETS: usize = 64;

/// A graph, compiled for each target when that is first needed.
pub(crate) struct Compiled {
    pub graph: Arc<Graph>,
    /// The device that the graph was traced for. A call may put another in its place.
    pub main: DeviceHandle,
    pub node_devices: Vec<DeviceHandle>,
    /// The program of the latest call comes first.
    programs: Mutex<VecDeque<Arc<Targeted>>>,
}

/// Where one call runs, finds its inputs and leaves its outputs.
#[derive(Clone)]
pub(crate) struct Target {
    pub main: DeviceHandle,
    pub inputs: Vec<DeviceHandle>,
    pub outputs: Vec<DeviceHandle>,
}

/// The graph as it is compiled for one target.
pub(crate) struct Targeted {
    /// The target and the fallback devices. This is `None` if all work is on the host, whose devices share one program.
    purpose: Option<(Target, Vec<DeviceHandle>)>,
    pub placed: Placed,
    /// The callbacks that show each operation's values, if the program was compiled while an observer was set.
    probes: Option<Arc<[Probe]>>,
    recent: Mutex<VecDeque<(Bindings, Arc<Bound>)>>,
}

/// A program whose symbolic sizes have values.
pub(crate) struct Bound {
    pub program: Arc<dyn BoundProgram>,
    /// The type of each output, or `None` where one of its sizes depends on data.
    pub results: Vec<Option<TensorType>>,
}

impl Target {
    pub fn is_on_host(&self) -> bool {
        self.main.is_host() && self.inputs.iter().chain(&self.outputs).all(DeviceHandle::is_host)
    }
}

impl Targeted {
    fn serves(&self, purpose: Option<(&Target, &[DeviceHandle])>) -> bool {
        let (Some((own, own_fallbacks)), Some((target, fallbacks))) = (&self.purpose, purpose) else {
            return self.purpose.is_none() && purpose.is_none();
        };
        own.main.is(&target.main)
            && (&own.inputs, &own.outputs) == (&target.inputs, &target.outputs)
            && own_fallbacks.len() == fallbacks.len()
            && own_fallbacks.iter().zip(fallbacks).all(|(own, other)| own.is(other))
    }
}

impl Compiled {
    pub fn new(TracedGraph { graph, main, node_devices }: TracedGraph) -> Self {
        Self { graph: Arc::new(graph), main, node_devices, programs: Mutex::default() }
    }

    /// Gives the device that takes the place of a traced `device` in a call on `main`.
    pub fn moved<'a>(&self, device: &'a DeviceHandle, main: &'a DeviceHandle) -> &'a DeviceHandle {
        if *device == self.main && !(device.is_anywhere() && *main == self.main) { main } else { device }
    }

    /// Gives the program of the latest call or, before any call, the program for the traced device.
    pub fn latest(&self) -> Result<Arc<Targeted>> {
        let latest = lock(&self.programs).iter().find(|program| program.probes.is_none()).cloned();
        let [inputs, outputs] =
            [self.graph.inputs(), self.graph.outputs()].map(|values| vec![self.main.clone(); values.len()]);
        latest.map_or_else(|| self.program(&Target { main: self.main.clone(), inputs, outputs }), Ok)
    }

    pub fn cached(&self, target: &Target) -> Option<Arc<Targeted>> {
        let (fallbacks, is_observed) = ((!target.is_on_host()).then(placement::fallbacks), observe::is_on());
        let (purpose, mut programs) = (fallbacks.as_deref().map(|fallbacks| (target, fallbacks)), lock(&self.programs));
        let at = programs.iter().position(|it| it.probes.is_some() == is_observed && it.serves(purpose))?;
        programs.swap(0, at);
        Some(programs[0].clone())
    }

    /// Gives the program for a target, and compiles it if need be. The host's other threads may run meanwhile.
    pub fn program(&self, target: &Target) -> Result<Arc<Targeted>> {
        if let Some(program) = self.cached(target) {
            return Ok(program);
        }
        let (fallbacks, is_observed) = ((!target.is_on_host()).then(placement::fallbacks), observe::is_on());
        let placed = |device: &DeviceHandle| {
            if device.is_anywhere() { device.clone() } else { self.moved(device, &target.main).clone() }
        };
        let _span = profile::span(Category::Compile, || Details::named("passes"));
        let (graph, nodes, probes): (_, Vec<_>, _) = if is_observed {
            let Probed { graph, probes, origins } = add_probes(&self.graph, FIRST_PROBE)?;
            (graph.into(), origins.into_iter().map(|at| placed(&self.node_devices[at])).collect(), Some(probes.into()))
        } else {
            (self.graph.clone(), self.node_devices.iter().map(placed).collect(), None)
        };
        let (inputs, outputs) = (&target.inputs[..], &target.outputs[..]);
        let placement = Placement {
            inputs,
            outputs,
            nodes: &nodes,
            fallbacks: fallbacks.as_deref().unwrap_or(&[]),
            is_operation: false,
        };
        let placed = compile(&graph, &placement, pelton_tensor::host()?)?;
        let purpose = fallbacks.map(|fallbacks| (target.clone(), fallbacks));
        let program = Arc::new(Targeted { purpose, placed, probes, recent: Mutex::default() });
        let mut programs = lock(&self.programs);
        programs.truncate(MOST_TARGETS - 1);
        programs.push_front(program.clone());
        Ok(program)
    }

    /// Gives the bound program for a run, and adds that run to the report of the fallback that is in force.
    pub fn bind_to_run(&self, target: &Target, bindings: &Bindings) -> Result<Arc<Bound>> {
        let program = self.program(target)?;
        if program.purpose.is_some() {
            target.main.check()?;
            placement::note(&program.placed.report);
        }
        self.bind(&program, bindings)
    }

    pub fn bind(&self, targeted: &Targeted, bindings: &Bindings) -> Result<Arc<Bound>> {
        if let Some((_, bound)) = lock(&targeted.recent).iter().find(|(known, _)| known == bindings) {
            return Ok(bound.clone());
        }
        let _span = profile::span(Category::Compile, || Details::named("bind sizes"));
        let mut program = targeted.placed.program.bind(bindings)?;
        if let Some(probes) = targeted.probes.clone() {
            program = Arc::new(Probing { program, probes, bindings: bindings.clone() });
        }
        let result = |&output| {
            let ty = self.graph.type_of(output).tensor()?.bind(bindings);
            ty.check()?;
            Ok(ty.shape.iter().all(|size| size.constant().is_some()).then_some(ty))
        };
        let results = self.graph.outputs().iter().map(result).collect::<Result<_>>()?;
        let bound = Arc::new(Bound { program, results });
        let mut recent = lock(&targeted.recent);
        recent.truncate(MOST_BINDINGS - 1);
        recent.push_front((bindings.clone(), bound.clone()));
        Ok(bound)
    }
}
