use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pelton_device::{BoundProgram, DeviceHandle};
use pelton_ir::{Bindings, Graph, Result, TensorType};
use pelton_providers::placed::{self, Placed, Placement};
use pelton_runtime::sync::lock;

use crate::placement;

/// Binding again costs well under a millisecond, so few are kept.
const MOST_BINDINGS: usize = 32;
const MOST_TARGETS: usize = 64;

/// A graph, compiled for each target when that is first needed.
pub(crate) struct Compiled {
    pub graph: Arc<Graph>,
    /// The device that it was traced for. A call may put another in its place.
    pub main: DeviceHandle,
    pub node_devices: Vec<DeviceHandle>,
    /// The latest first.
    programs: Mutex<VecDeque<Arc<Targeted>>>,
}

/// Where one call runs, finds its inputs and leaves its outputs.
#[derive(Clone)]
pub(crate) struct Target {
    pub main: DeviceHandle,
    pub inputs: Vec<DeviceHandle>,
    pub outputs: Vec<DeviceHandle>,
}

pub(crate) struct Targeted {
    /// None if all is on the host, whose devices share one program.
    purpose: Option<(Target, Vec<DeviceHandle>)>,
    pub placed: Placed,
    recent: Mutex<VecDeque<(Bindings, Arc<Bound>)>>,
}

pub(crate) struct Bound {
    pub program: Arc<dyn BoundProgram>,
    /// None where a size depends on data.
    pub results: Vec<Option<TensorType>>,
}

impl Target {
    fn is_on_host(&self) -> bool {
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
    pub fn new(graph: Graph, main: DeviceHandle, node_devices: Vec<DeviceHandle>) -> Self {
        Self { graph: Arc::new(graph), main, node_devices, programs: Mutex::default() }
    }

    /// What becomes of a device of the trace in a call on `main`.
    pub fn moved<'a>(&self, device: &'a DeviceHandle, main: &'a DeviceHandle) -> &'a DeviceHandle {
        if *device == self.main && !(device.is_anywhere() && *main == self.main) { main } else { device }
    }

    /// The program of the latest call or, before any, that for the main device.
    pub fn latest(&self) -> Result<Arc<Targeted>> {
        let latest = lock(&self.programs).front().cloned();
        let [inputs, outputs] =
            [self.graph.inputs(), self.graph.outputs()].map(|values| vec![self.main.clone(); values.len()]);
        latest.map_or_else(|| self.program(&Target { main: self.main.clone(), inputs, outputs }), Ok)
    }

    pub fn program(&self, target: &Target) -> Result<Arc<Targeted>> {
        let fallbacks = (!target.is_on_host()).then(placement::fallbacks);
        let purpose = fallbacks.as_deref().map(|fallbacks| (target, fallbacks));
        {
            let mut programs = lock(&self.programs);
            if let Some(at) = programs.iter().position(|program| program.serves(purpose)) {
                programs.swap(0, at);
                return Ok(programs[0].clone());
            }
        }
        let placed = |device: &DeviceHandle| {
            if device.is_anywhere() { device.clone() } else { self.moved(device, &target.main).clone() }
        };
        let nodes: Vec<_> = self.node_devices.iter().map(placed).collect();
        let (inputs, outputs) = (&target.inputs[..], &target.outputs[..]);
        let placement = Placement { inputs, outputs, nodes: &nodes, fallbacks: fallbacks.as_deref().unwrap_or(&[]) };
        let placed = placed::compile(&self.graph, &placement)?;
        let purpose = fallbacks.map(|fallbacks| (target.clone(), fallbacks));
        let program = Arc::new(Targeted { purpose, placed, recent: Mutex::default() });
        let mut programs = lock(&self.programs);
        programs.truncate(MOST_TARGETS - 1);
        programs.push_front(program.clone());
        Ok(program)
    }

    /// For a run, which it adds to the report of the fallback that is in force.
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
        let program = targeted.placed.program.bind(bindings)?;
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
