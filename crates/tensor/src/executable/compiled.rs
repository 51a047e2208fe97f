use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use pelton_device::{BoundProgram, DeviceHandle, Program};
use pelton_ir::{Bindings, Graph, Result, TensorType};
use pelton_runtime::sync::lock;

use crate::default_device;

/// Binding again costs well under a millisecond, so few are kept.
const MOST_BINDINGS: usize = 32;

/// A graph, compiled when it is first needed, with its latest bindings.
pub(crate) struct Compiled {
    pub graph: Arc<Graph>,
    program: OnceLock<Arc<dyn Program>>,
    recent: Mutex<VecDeque<(Bindings, Arc<Bound>)>>,
}

pub(crate) struct Bound {
    pub device: &'static DeviceHandle,
    pub program: Arc<dyn BoundProgram>,
    /// None where a size depends on data.
    pub results: Vec<Option<TensorType>>,
}

impl Compiled {
    pub fn new(graph: Graph) -> Self {
        Self { graph: Arc::new(graph), program: OnceLock::new(), recent: Mutex::default() }
    }

    pub fn program(&self) -> Result<&Arc<dyn Program>> {
        if let Some(program) = self.program.get() {
            return Ok(program);
        }
        let program = default_device()?.compile(self.graph.clone())?;
        Ok(self.program.get_or_init(|| program))
    }

    pub fn bind(&self, bindings: &Bindings) -> Result<Arc<Bound>> {
        if let Some((_, bound)) = lock(&self.recent).iter().find(|(known, _)| known == bindings) {
            return Ok(bound.clone());
        }
        let program = self.program()?.bind(bindings)?;
        let result = |&output| {
            let ty = self.graph.type_of(output).tensor()?.bind(bindings);
            ty.check()?;
            Ok(ty.shape.iter().all(|size| size.constant().is_some()).then_some(ty))
        };
        let results = self.graph.outputs().iter().map(result).collect::<Result<_>>()?;
        let bound = Arc::new(Bound { device: default_device()?, program, results });
        let mut recent = lock(&self.recent);
        recent.truncate(MOST_BINDINGS - 1);
        recent.push_front((bindings.clone(), bound.clone()));
        Ok(bound)
    }
}
