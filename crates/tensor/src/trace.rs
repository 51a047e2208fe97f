//! Running tensor operations without values, to get their graph.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pelton_device::{Array, DeviceHandle, Value};
use pelton_ir::{Graph, GraphBuilder, NodeKind, Outputs, Result, Size, Symbol, TensorType, ValueId, ensure};

use crate::tensor::Data;
use crate::{Tensor, default_device};

/// What a tensor holds in place of an array during a trace.
pub(crate) struct Traced {
    pub ty: TensorType,
    pub device: DeviceHandle,
    trace: u64,
    value: ValueId,
}

/// A graph, and the existing tensors that its function read. They are its last inputs.
pub struct Trace {
    pub graph: Arc<Graph>,
    pub captures: Vec<Tensor>,
}

#[derive(Default)]
struct Recorder {
    id: u64,
    builder: GraphBuilder,
    captures: Vec<Tensor>,
    captured: HashMap<*const Array, ValueId>,
    measured: usize,
}

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static RECORDER: RefCell<Recorder> = RefCell::default();
}

#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.get()
}

/// Calls `function` on tensors that have only these types, whose sizes may be symbolic.
pub fn trace(inputs: &[TensorType], function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>) -> Result<Trace> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    struct Stop;

    impl Drop for Stop {
        fn drop(&mut self) {
            ACTIVE.set(false);
            RECORDER.take();
        }
    }

    inputs.iter().try_for_each(TensorType::check)?;
    let device = default_device()?;
    ensure!(!ACTIVE.replace(true), Unsupported, "this thread is tracing already");
    let _stop = Stop;
    let mut recorder = Recorder { id: NEXT_ID.fetch_add(1, Relaxed), ..Recorder::default() };
    let values: Vec<_> = inputs.iter().map(|ty| recorder.builder.input(ty.clone())).collect();
    let arguments = values.into_iter().map(|value| recorder.tensor(value, device)).collect::<Result<Vec<_>>>()?;
    RECORDER.set(recorder);
    let results = function(&arguments)?;
    let mut recorder = RECORDER.take();
    let outputs = results.iter().map(|result| recorder.value(result)).collect::<Result<Vec<_>>>()?;
    Ok(Trace { graph: Arc::new(recorder.builder.finish(&outputs)), captures: recorder.captures })
}

pub(crate) fn push(kind: NodeKind, inputs: &[&Tensor], device: &DeviceHandle) -> Result<Outputs<Tensor>> {
    RECORDER.with_borrow_mut(|recorder| {
        let inputs = inputs.iter().map(|input| recorder.value(input)).collect::<Result<Vec<_>>>()?;
        recorder.builder.push(kind, &inputs)?.into_iter().map(|value| recorder.tensor(value, device)).collect()
    })
}

impl Recorder {
    fn value(&mut self, tensor: &Tensor) -> Result<ValueId> {
        if let Data::Traced(traced) = &tensor.data
            && traced.trace == self.id
        {
            return Ok(traced.value);
        }
        Ok(*self.captured.entry(Arc::as_ptr(tensor.array()?)).or_insert_with(|| {
            self.captures.push(tensor.detach());
            self.builder.input(tensor.ty().clone())
        }))
    }

    fn tensor(&self, value: ValueId, device: &DeviceHandle) -> Result<Tensor> {
        let ty = self.builder.type_of(value).tensor()?.clone();
        Ok(Data::Traced(Arc::new(Traced { ty, device: device.clone(), trace: self.id, value })).into())
    }
}

impl Tensor {
    /// One int64 as a size. Eagerly this waits; in a trace it is a new symbol.
    pub fn to_size(&self) -> Result<Size> {
        if !is_active() {
            return Ok(self.item::<i64>()?.into());
        }
        let symbol = RECORDER.with_borrow_mut(|recorder| {
            recorder.measured += 1;
            Symbol::new(&format!("#{}", recorder.measured))
        });
        push(NodeKind::Measure(symbol.clone()), &[self], self.device())?;
        Ok(symbol.into())
    }
}

impl Trace {
    /// Compiles the graph and runs it on this thread, off the tape.
    pub fn run(&self, arguments: &[Tensor]) -> Result<Vec<Tensor>> {
        let device = default_device()?;
        let (mut bindings, mut inputs) = (pelton_ir::Bindings::new(), Vec::new());
        for (position, (&input, given)) in
            self.graph.inputs().iter().zip(arguments.iter().chain(&self.captures)).enumerate()
        {
            let declared = self.graph.type_of(input).tensor()?;
            declared.bind_symbols_from(given.ty(), &mut bindings);
            let bound = declared.bind(&bindings);
            ensure!(bound == *given.ty(), Value, "input {position} must be {bound}, not {}", given.ty());
            inputs.push(given.array()?.wait()?.clone());
        }
        let outputs = device.compile(self.graph.clone())?.bind(&bindings)?.run(&mut inputs, &())?;
        Ok(outputs.into_iter().map(|Value { ty, buffer }| Array::ready(ty, device.clone(), buffer).into()).collect())
    }
}
